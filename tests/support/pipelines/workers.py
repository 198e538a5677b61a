"""Forked processes that run the programs, because a wrong kernel can crash."""

import gc
import multiprocessing
import os
import signal

import dimwise.torch

TIMEOUT_SECONDS = 900
MAX_TASKS_PER_PROCESS = 50


class Worker:
    """Runs tasks in one child process, which is forked on demand and replaced after a crash."""

    def __init__(self, *, has_plugin):
        self.has_plugin = has_plugin
        self.process_id = None

    def collect_results(self, generator_function, *args):
        """Returns a dict of the pairs that the generator yields before it ends or crashes."""
        if self.process_id is None:
            self._start_process()
        self.connection.send((generator_function, args))
        self.task_count += 1
        results = {}
        try:
            for key, value in iter(self.connection.recv, None):
                results[key] = value
        except EOFError:
            self.close()
        if self.task_count == MAX_TASKS_PER_PROCESS:
            self.close()
        return results

    def close(self):
        """Ends the child process. The next task starts a new one."""
        if self.process_id is not None:
            os.kill(self.process_id, signal.SIGKILL)
            os.waitpid(self.process_id, 0)
            self.connection.close()
            self.process_id = None

    def _start_process(self):
        self.connection, child_connection = multiprocessing.Pipe()
        self.process_id, self.task_count = os.fork(), 0
        if self.process_id == 0:
            try:
                self.connection.close()
                self._serve_tasks(child_connection)
            finally:
                os._exit(1)
        child_connection.close()

    def _serve_tasks(self, connection):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(1, 2)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        gc.freeze()  # a collection would otherwise copy all of the parent's memory
        gc.set_threshold(100_000)
        if not self.has_plugin:
            dimwise.torch.uninstall()
        while True:
            generator_function, args = connection.recv()
            signal.alarm(TIMEOUT_SECONDS)
            for pair in generator_function(*args):
                connection.send(pair)
            signal.alarm(0)
            connection.send(None)
