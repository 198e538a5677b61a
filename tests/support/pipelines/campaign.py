"""Fuzzes a range of seeds on one back end, under the hash seed of this process."""

import itertools
import json
import logging
import os
import sys
import warnings
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import dimwise.torch
from support.pipelines.backends import BACKENDS, configure_backend
from support.pipelines.generated_code import find_regressions, measure_code
from support.pipelines.parallel_kernels import force_parallel_kernels
from support.pipelines.size_limits import compare_versions, generate_limit_program
from support.pipelines.triage import FAULT, classify_difference, get_outcome
from support.pipelines.verdicts import (
    BUILD,
    CORRECT,
    CRASHED,
    REJECTED,
    WRONG,
    Call,
    Outcome,
    judge_programs,
)
from support.pipelines.workers import Worker
from support.tensor_programs import Program, Trial, generate_large_program, generate_program

MAX_STOCK_RECOMPILES = 3
WARM_UP_PROGRAM = Program(
    seed=1,
    source="def f(x):\n    return x.t().softmax(0) + 1,",
    parameters="x",
    ranges={"n": (2, 9), "m": (2, 9)},
    trials=[Trial({"n": 3, "m": 4}, (1, 1, 1))],
)


class Campaign:
    """`find_faults` yields a report for each fault, and counts all verdicts in `tally`."""

    def __init__(self, backend_name, code_interval=0):
        self.backend_name, self.backend = backend_name, BACKENDS[backend_name]
        self.code_interval = code_interval if self.backend.generates_kernels else 0
        self.plugin_worker, self.stock_worker = Worker(has_plugin=True), Worker(has_plugin=False)
        self.tally = Counter()

    def find_faults(self, seeds):
        with (
            configure_backend(self.backend_name),
            dimwise.torch.enabled(check=True),
            closing(self.plugin_worker),
            closing(self.stock_worker),
            ExitStack() as stack,
        ):
            self._warm_up()
            stack.enter_context(force_parallel_kernels(self.backend_name))
            programs = (generate_program(s, is_exported=self.backend.is_exported) for s in seeds)
            if self.backend.bundle_size > 1:
                programs = filter(self._is_decomposable, programs)
            for bundle in itertools.batched(programs, self.backend.bundle_size, strict=False):
                self.tally["programs"] += len(bundle)
                yield from self._compare_results(bundle, self.tally)
                if self.code_interval and bundle[0].seed % self.code_interval == 0:
                    yield from self._compare_code(generate_large_program(bundle[0].seed))
                    if self.backend.device == "cuda":
                        yield from self._compare_versions(generate_limit_program(bundle[0].seed))

    def _warm_up(self):
        """Fills torch's imports and caches before the workers fork, and checks the back end."""
        name = "export" if self.backend_name == "aoti" else self.backend_name
        outcomes = dict(judge_programs(name, [WARM_UP_PROGRAM]))
        if any(outcome.verdict != CORRECT for outcome in outcomes.values()):
            raise RuntimeError(f"back end {name} fails on the warm-up program: {outcomes}")

    def _is_decomposable(self, program):
        """Whether stock torch decomposes `program`. One that it does not would fail its bundle."""
        outcomes = self.stock_worker.collect_results(judge_programs, "export", [program], [0])
        return get_outcome(outcomes, Call("decomposed", 0, 0)).verdict == CORRECT

    def _run_stock(self, programs, outcomes, differences):
        """Returns stock torch's outcomes for the calls that the plug-in does not get right."""
        trial_indices = None
        if not self.backend.is_exported and BUILD not in differences:
            trial_indices = sorted(
                {*range(programs[0].traced_count), *(call.trial_index for call in differences)}
            )
        arguments = judge_programs, self.backend_name
        stock = self.stock_worker.collect_results(*arguments, programs, trial_indices)
        if "Constraints violated" in outcomes[BUILD].detail and stock[BUILD].verdict == CORRECT:
            programs = [replace(p, source=p.source.replace("7.5", "7")) for p in programs]
            stock = self.stock_worker.collect_results(*arguments, programs)
        return stock

    def _compare_results(self, programs, tally):
        outcomes = self.plugin_worker.collect_results(judge_programs, self.backend_name, programs)
        tally.update(f"{c.stage}: {o.verdict}" for c, o in outcomes.items() if c != BUILD)
        matches = [c for c, outcome in outcomes.items() if outcome == (CORRECT, "") and c != BUILD]
        tally["programs with a result equal to eager's"] += len({c.program_index for c in matches})
        if any(call != BUILD and outcome.detail == CRASHED for call, outcome in outcomes.items()):
            outcomes[BUILD] = Outcome(CORRECT)  # the call is judged, not the unfinished build
        wrong = [call for call, outcome in outcomes.items() if outcome.verdict == WRONG]
        differences = wrong + [c for c, outcome in outcomes.items() if outcome.verdict == REJECTED]
        if not differences:
            return
        if not self.backend.is_exported:
            differences = differences[:MAX_STOCK_RECOMPILES]
        stock = self._run_stock(programs, outcomes, differences)
        if outcomes[BUILD].verdict == REJECTED:
            differences += [call for call in stock if call not in outcomes]
        faults = []
        for call in differences:
            if (kind := classify_difference(call, outcomes, stock)) == FAULT:
                faults.append(call)
            else:
                tally[f"{call.stage}: {get_outcome(outcomes, call).verdict}, {kind}"] += 1
        if not faults:
            return
        self.plugin_worker.close()  # a wrong kernel may have corrupted its memory
        if len(programs) > 1:  # another program of the bundle may be the cause
            indices = {call.program_index for call in faults}
            for index, program in enumerate(programs):
                if index in indices or BUILD in differences:
                    yield from self._compare_results([program], Counter())
            return
        call, program = faults[0], programs[0]
        verdict, detail = get_outcome(outcomes, call)
        title = f"{call.stage} is {verdict}, stock torch is {get_outcome(stock, call).verdict}"
        yield self._report_fault(program, f"{title}: {detail}", call.trial_index)

    def _compare_code(self, program):
        arguments = measure_code, program, self.backend.device
        plugin = self.plugin_worker.collect_results(*arguments)
        stock = self.stock_worker.collect_results(*arguments)
        if "summary" not in stock:
            self.tally["generated code: rejected by stock torch"] += 1
            return
        self.tally["generated code: compared"] += 1
        if "summary" not in plugin:
            title = f"code generation fails: {plugin.get('error', 'the process crashed')}"
        elif fields := find_regressions(plugin["summary"], stock["summary"]):
            title = f"worse {', '.join(fields)}: {plugin['summary']}; stock {stock['summary']}"
        else:
            return
        yield self._report_fault(program, title, len(program.trials) - 1)

    def _compare_versions(self, program):
        results = self.plugin_worker.collect_results(compare_versions, program)
        for index in range(len(program.trials)):
            tally, fault = results.get(index, ({}, "the process crashed"))
            self.tally.update(tally)
            if fault:
                yield self._report_fault(program, fault, index)
                return

    def _report_fault(self, program, title, trial_index):
        self.tally["faults"] += 1
        options = ["ranges"] if self.backend.is_exported else ["dynamic", "has_gradients"]
        options += ["is_channels_last", "is_size_oblivious"]
        command = f"python -m support.pipelines {self.backend_name} {program.seed} 1"
        command += f" --hash-seeds {os.environ.get('PYTHONHASHSEED', 'random')}"
        command += f" --code-interval {self.code_interval}"
        return "\n".join(
            [
                f"FAULT {self.backend_name} {program.seed}: {title}",
                program.source.rstrip(),
                ", ".join(f"{name}={getattr(program, name)}" for name in options),
                *(f"traced: {trial}" for trial in program.trials[: program.traced_count]),
                f"failed: {program.trials[trial_index]}",
                f"reproduce: {command}\n",
            ]
        )


def main(backend_name, first_seed, count, code_interval, tally_path):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    campaign = Campaign(backend_name, int(code_interval))
    for report in campaign.find_faults(range(int(first_seed), int(first_seed) + int(count))):
        print(report, flush=True)
    Path(tally_path).write_text(json.dumps(+campaign.tally))


if __name__ == "__main__":
    main(*sys.argv[1:])
