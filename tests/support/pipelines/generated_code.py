"""Compares Inductor's code with and without the plug-in, after the same sequence of calls.

Kernels are generated, but neither compiled nor run. For the last call, the plug-in must have no
more kernels than stock torch, the same attention kernels, no loop that lost its OpenMP pragma, and
at least half as many blocks in its largest launch grid. A C++ loop nest that chooses its
parallelism at run time must choose it if the call gives it enough work.
"""

import math
import operator
import re
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import torch
from torch._inductor import metrics
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.graph import GraphLowering

from support.pipelines.backends import compile_program
from support.pipelines.verdicts import describe_error

THREAD_COUNT, MIN_CHUNK_SIZE = 8, torch._inductor.config.cpp.min_chunk_size


class CodeSummary(NamedTuple):
    kernel_count: int
    """Generated kernels or C++ loop nests, and calls of ATen kernels."""
    parallel_loop_count: int
    attention_kernels: list
    max_block_count: int = 0
    serial_loop_count: int = 0
    """Loop nests with enough work that their run-time condition keeps serial."""


def evaluate_index(text, sizes):
    """Returns the value of Inductor's C++ expression `text`, with the variables in `sizes`."""
    text = re.sub(r"static_cast<\w+>|c10::|std::|(?<=\d)LL?\b", "", text)
    text = text.replace("&&", " and ").replace("||", " or ").replace("/", "//")
    functions = {"div_floor_integer": operator.floordiv, "div_mod": operator.mod}
    return eval(text.replace("{", "[").replace("}", "]"), functions, sizes)


def count_serial_loops(source, args):
    """Returns how many conditional nests of the kernel `source` are wrongly serial on `args`."""
    if "run_loops" not in source:
        return 0
    parameters = re.search(r"void\s+kernel\((.*?)\)", source, re.DOTALL)[1].split(",")
    sizes = {parameter.split()[-1]: arg for parameter, arg in zip(parameters, args, strict=True)}
    nests = r"auto run_loops(.*?)\n\s*if \(([^\n]*) \|\| omp_in_parallel\(\)\)"
    count = 0
    for body, condition in re.findall(nests, source, re.DOTALL):
        # The outermost loop has several iterations, and the first inner nest has the elements.
        loops = {}
        for name, size, step in re.findall(
            r"for\(int64_t (x\d+)=static[^;]*; \1<(.*); \1\+=(.*)\)", body
        ):
            if name in loops:
                break
            loops[name] = size, step
        try:
            bounds = [[evaluate_index(text, sizes) for text in loop] for loop in loops.values()]
            is_parallel = evaluate_index(condition, sizes)
        except NameError, SyntaxError:  # a size with floats or a conditional operator
            continue
        has_work = math.prod(size for size, _ in bounds) >= THREAD_COUNT * MIN_CHUNK_SIZE
        count += bool(has_work and bounds[0][0] > bounds[0][1] and not is_parallel)
    return count


def summarize_source(source):
    code = re.sub(r"^\s*# .*", "", source, flags=re.MULTILINE)
    aten_calls = re.findall(r"(?:extern_kernels|torch\.ops\.aten)\.([\w.]+)\(", code)
    return CodeSummary(
        metrics.generated_kernel_count + len(aten_calls),
        code.count("#pragma omp for"),
        sorted(name for name in aten_calls if "attention" in name),
    )


def measure_code(program, device):
    """Yields `("summary", CodeSummary)` for the last call of `program`, or `("error", message)`."""
    summaries, serial_counts = [], []

    def record_source(source):
        summaries.append(summarize_source(source))
        metrics.reset()

    def load_kernel(self, argtypes, source):
        return lambda *args: serial_counts.append(count_serial_loops(source, args))

    if device == "cuda":
        from support.cuda.emulation import record_launches
    else:
        record_launches = lambda: nullcontext([])  # noqa: E731

    metrics.reset()
    compiled = compile_program(program, "inductor", device)
    with (
        mock.patch.object(GraphLowering, "save_output_code", record_source),
        mock.patch.object(AsyncCompile, "cpp_pybinding", load_kernel),
        torch._inductor.config.patch({"cpp.threads": THREAD_COUNT, "fx_graph_cache": False}),
        record_launches() as block_counts,
    ):
        for trial_index in range(len(program.trials)):
            block_counts.clear()
            serial_counts.clear()
            try:
                compiled(*program.make_inputs(trial_index, device))
            except Exception as error:
                if trial_index == len(program.trials) - 1:  # earlier sizes may be invalid
                    yield "error", describe_error(error)
                    return
    summary = summaries[-1] if summaries else CodeSummary(0, 0, [])
    yield (
        "summary",
        summary._replace(
            max_block_count=max(block_counts, default=0), serial_loop_count=sum(serial_counts)
        ),
    )


def find_regressions(plugin, stock):
    """Returns the names of the fields in which the summary `plugin` is worse than `stock`."""
    # Fusion removes kernels together with their pragmas and grids, which is no regression.
    removed_count = max(stock.kernel_count - plugin.kernel_count, 0)
    lost_pragma_count = stock.parallel_loop_count - plugin.parallel_loop_count
    is_worse = {
        "kernel_count": plugin.kernel_count > stock.kernel_count,
        "parallel_loop_count": lost_pragma_count > removed_count,
        "serial_loop_count": plugin.serial_loop_count > 0,
        "attention_kernels": plugin.attention_kernels != stock.attention_kernels,
        "max_block_count": not removed_count and 2 * plugin.max_block_count < stock.max_block_count,
    }
    return [name for name, value in is_worse.items() if value]
