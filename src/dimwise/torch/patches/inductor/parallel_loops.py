"""Makes a C++ loop nest with symbolic sizes choose its parallelism from the sizes of each call.

Inductor chooses from the traced sizes. Here its rule for static sizes is evaluated in the kernel.
No guard is added, and each version of a nest is right at every size, so facts and hints affect only
speed. Remove this patch when Inductor's `decide_parallel_depth` has a run-time form.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import sympy
from torch._inductor import config
from torch._inductor.codegen import cpp
from torch._inductor.codegen.common import BracesBuffer
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP, LocalBufferContext
from torch._inductor.utils import parallel_num_threads
from torch._inductor.virtualized import V
from torch.utils._sympy import functions

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.inductor.openmp_source import (
    ERROR_VARIABLES,
    LoopNestSource,
    declare_error_variables,
    print_index,
)

_MIN_ROW_WORK = 16384
"""The number of elements from which one row pays for a parallel region of its own."""
_DIVISIONS = functions.FloorDiv, functions.ModularIndexing, functions.Mod, functions.PythonMod
_WorkSharing: Any = cpp.WorkSharing
_NO_WORK_SHARING = SimpleNamespace(parallel=lambda _: None, single=lambda: False)
"""Replaces `WorkSharing` for a nest whose caller opens the parallel region."""


def _is_fused(nest: Any) -> bool:
    """Returns whether `nest` holds the outer loops that several inner nests share."""
    return isinstance(nest.kernel, cpp.OuterLoopFusedKernel)


def _list_loop_sizes(nest: Any) -> list[Sequence[Any]]:
    """Returns the sizes of the loops of `nest`, outermost first, once for each inner nest."""
    if _is_fused(nest):
        return [inner.kernel.call_ranges for inner in nest.kernel.inner]
    return [nest.kernel.call_ranges[-len(nest.loops) :]]


def _list_work(nest: Any, depth: int = 0) -> list[Any]:
    """Returns the distinct element counts of the inner nests of `nest`, from loop `depth` in."""
    return [*dict.fromkeys(sympy.Mul(*sizes[depth:]) for sizes in _list_loop_sizes(nest))]


def _get_min_trip_count(loops: Sequence[Any]) -> int:
    """Returns the number of iterations of `loops` if each loop of symbolic size runs once."""
    constants = [loop for loop in loops if loop.size.is_number and loop.steps.is_number]
    return math.prod(-(-int(loop.size) // int(loop.steps)) for loop in constants)


def _has_symbolic_divisor(size: Any) -> bool:
    """Returns whether `size` may divide by zero when it is evaluated outside its outer loops."""
    return any(arg.free_symbols for atom in size.atoms(*_DIVISIONS) for arg in atom.args[1:])


def _has_unordered_writes(nodes: Sequence[Any]) -> bool:
    """Returns whether one of the scheduler `nodes` may overwrite an element, as a scatter can."""
    writes = (write for node in nodes for write in node.read_writes.writes)
    return any(write.is_indirect() and write.mode is None for write in writes)


@contextmanager
def _force_parallel_depth(kernel: Any, nest: Any, start: int, depth: int) -> Iterator[None]:
    """Makes `kernel` parallelize `depth` loops of `nest` from index `start`, for one block."""
    choice = cpp.ParallelDepth(parallel_depth=depth, start_depth=start)
    decider = nest.kernel if _is_fused(nest) else kernel
    nest.max_parallel_depth = decider.decide_parallel_depth = lambda *_: choice
    try:
        yield
    finally:
        del nest.max_parallel_depth, decider.decide_parallel_depth
        for loop in nest.loops or ():
            loop.parallel, loop.collapsed = 0, False


class _NestWriter:
    """Writes the versions of a loop nest, and the conditions that select them."""

    def __init__(self, generate_loops: Callable[..., None], code: Any) -> None:
        """Writes to the buffer `code` with `generate_loops`, which is `codegen_loops_impl`."""
        self._generate_loops, self._code = generate_loops, code
        self._is_dynamic = config.cpp.dynamic_threads
        self._thread_count = max(parallel_num_threads(), 2 if self._is_dynamic else 1)
        self._threads = "omp_get_max_threads()" if self._is_dynamic else str(self._thread_count)

    def is_applicable(self, nest: Any) -> bool:
        """Returns whether the best parallelism for `nest` depends on the sizes of the call."""
        if self._thread_count == 1 or not nest.loops:
            return False
        limit = nest.max_parallel_depth()  # Its depth is 0 in the epilogue of a template.
        if not limit.parallel_depth or limit.start_depth:
            return False
        sizes = [sympy.sympify(size) for sizes in _list_loop_sizes(nest) for size in sizes]
        return any(size.free_symbols for size in sizes) and not any(
            map(_has_symbolic_divisor, sizes)
        )

    def write_versions(self, kernel: Any, nest: Any) -> None:
        """Writes `nest` of `kernel`, with a version for few long rows if it is likely to run."""
        depth = nest.max_parallel_depth().parallel_depth
        if not self._may_have_long_rows(nest, depth):
            self._write_nest(kernel, nest)
            return
        outer_loops = nest.loops[:depth]
        trip_counts = (functions.CeilDiv(loop.size, loop.steps) for loop in outer_loops)
        rows = print_index(sympy.Mul(*trip_counts))
        work = self._print_work_condition(kernel, nest, f"{rows} * {rows} * {_MIN_ROW_WORK}")
        self._code.writeline(f"if (!(2 * {rows} <= {self._threads} && {work}))")
        self._write_nest(kernel, nest)
        self._code.writeline("else")
        with self._code.indent():
            if _is_fused(nest):
                self._write_inner_nests(kernel, nest)
            else:
                self._write_parallel_reduction(kernel, nest, depth, 1)

    def _may_have_long_rows(self, nest: Any, depth: int) -> bool:
        """Returns whether the `depth` outer loops of `nest` may leave threads idle on long rows."""
        outer_loops = nest.loops[:depth]
        if depth == len(nest.loops) and not _is_fused(nest):
            return False
        if outer_loops[0].is_reduction or 2 * _get_min_trip_count(outer_loops) > self._thread_count:
            return False
        is_constant = all(loop.size.is_number for loop in outer_loops)
        if any(loop.steps != 1 for loop in outer_loops):
            # Inductor's own precondition for a parallel reduction under a vector loop.
            nests = nest.kernel.inner if _is_fused(nest) else [nest]
            kernels = [kernel for inner in nests for kernel in inner.kernel.kernels]
            if not is_constant or not all(isinstance(k, cpp.CppVecKernel) for k in kernels):
                return False
        hints = map(V.graph.sizevars.optimization_hint, _list_work(nest, depth))
        return is_constant or max(hints) >= _MIN_ROW_WORK

    def _write_nest(self, kernel: Any, nest: Any) -> None:
        """Writes one block that runs `nest` of `kernel`, in parallel if it has enough work."""
        depth = self._choose_depth(nest)
        with self._code.indent():
            if not depth:
                self._code.splice(self._generate_source(kernel, nest, 0, 0))
            elif nest.loops[0].is_reduction:
                # The serial version is first, because the other renames the accumulators.
                self._code.writeline(f"if (!({self._print_condition(kernel, nest, depth)}))")
                with self._code.indent():
                    self._code.splice(self._generate_source(kernel, nest, 0, 0))
                self._code.writeline("else")
                with self._code.indent():
                    self._write_parallel_reduction(kernel, nest, 0, depth)
            else:
                self._write_independent_loops(kernel, nest, depth)

    def _choose_depth(self, nest: Any) -> int:
        """Returns how many loops of `nest` Inductor would collapse at the smallest outer sizes."""
        limit = nest.max_parallel_depth()
        depth, min_work = 0, self._thread_count * config.cpp.min_chunk_size
        while depth < limit.parallel_depth and not limit.start_depth:
            trip_count = _get_min_trip_count(nest.loops[:depth])
            if trip_count >= 2 * self._thread_count or trip_count == self._thread_count:
                break
            if all(
                V.graph.sizevars.statically_known_lt(w, min_work) for w in _list_work(nest, depth)
            ):
                break
            depth += 1
        loops = nest.loops[:depth] if depth else []
        is_constant = all(loop.size.is_number for loop in loops)
        return 0 if is_constant and _get_min_trip_count(loops) == 1 else depth

    def _get_block_size(self, nest: Any, depth: int) -> int | None:
        """Returns the elements per parallel iteration if `depth` collapses the innermost loop.

        Collapsing that loop itself would keep the compiler from hoisting invariants out of it.
        """
        if depth < 2 or depth < len(nest.loops) or _is_fused(nest):
            return None
        step = nest.loops[-1].steps
        return int(step * max(config.cpp.min_chunk_size // step, 1)) if step.is_number else None

    def _print_work_condition(self, kernel: Any, nest: Any, minimum: str) -> str:
        """Returns C++ for whether `nest` of `kernel` has at least `minimum` elements."""
        counts = (print_index(kernel.rename_indexing(work)) for work in _list_work(nest))
        return f"({' || '.join(f'{count} >= {minimum}' for count in counts)})"

    def _print_condition(self, kernel: Any, nest: Any, depth: int) -> str:
        """Returns C++ for whether `depth` loops of `nest` of `kernel` are worth parallelizing."""
        loops = nest.loops[:depth]
        steps = [loop.steps for loop in loops]
        steps[-1] = self._get_block_size(nest, depth) or steps[-1]
        repeats = (f"{print_index(loop.size)} > {print_index(s)}" for loop, s in zip(loops, steps))
        minimum = f"{self._threads} * {config.cpp.min_chunk_size}"
        return f"{self._print_work_condition(kernel, nest, minimum)} && ({' || '.join(repeats)})"

    def _generate_source(self, kernel: Any, nest: Any, start: int, depth: int) -> Any:
        """Returns a buffer with `nest` of `kernel`, and `depth` parallel loops from `start`.

        Only a reduction gets a parallel region, which lies between its prefix and its suffix.
        """
        buffer = BracesBuffer()
        is_reduction = depth and nest.loops[start].is_reduction
        work_sharing = _WorkSharing(buffer) if is_reduction else _NO_WORK_SHARING
        with _force_parallel_depth(kernel, nest, start, depth):
            self._generate_loops(kernel, nest, buffer, work_sharing)
        return buffer

    @contextmanager
    def _prepare_parallel_source(
        self, kernel: Any, nest: Any, start: int, depth: int
    ) -> Iterator[LoopNestSource]:
        """Yields the source of `_generate_source`, and rethrows its errors after the block."""
        source = LoopNestSource(self._generate_source(kernel, nest, start, depth), depth)
        if block_size := self._get_block_size(nest, depth):
            source.split_into_blocks(nest.loops[-1], block_size)
        with ExitStack() as stack:
            if source.may_throw:
                source.catch_errors()
                stack.enter_context(declare_error_variables(self._code))
            yield source

    def _write_parallel_reduction(self, kernel: Any, nest: Any, start: int, depth: int) -> None:
        """Writes `nest` of `kernel` with `depth` parallel reduction loops from index `start`."""
        with self._prepare_parallel_source(kernel, nest, start, depth) as source:
            if not self._is_dynamic:  # The arrays of partial results have a fixed length.
                source.limit_thread_count(self._thread_count)
            self._code.splice(source.buffer)

    def _write_independent_loops(self, kernel: Any, nest: Any, depth: int) -> None:
        """Writes `nest` of `kernel` once, and calls it inside or outside a parallel region.

        `omp parallel if(...)` would cost a system call even where it is false. Outside a region,
        `omp for` runs every iteration, unless the caller of the kernel is in a region itself.
        """
        code = self._code
        with self._prepare_parallel_source(kernel, nest, 0, depth) as source:
            references = ERROR_VARIABLES if source.may_throw else []
            captures = ", &".join(["=", *references])
            # The inner closure is a local copy, which the compiler can keep in registers.
            code.writeline(f"auto run_loops = [{captures}]() {{ [{captures}]()")
            code.splice(source.buffer)
            code.writeline("(); };")
            code.writeline(
                f"if (({self._print_condition(kernel, nest, depth)}) || omp_in_parallel())"
            )
            with code.indent(), _WorkSharing(code) as region:
                region.parallel(self._thread_count)
                code.writeline("run_loops();")
            code.writeline("else run_loops();")

    def _write_inner_nests(self, kernel: Any, nest: Any) -> None:
        """Writes the fused `nest` of `kernel` with serial outer loops and parallel inner nests."""
        context = V.local_buffer_context
        buffers = context.local_buffers if isinstance(context, LocalBufferContext) else {}
        for buffer in buffers.values():
            name, layout = buffer.get_name(), buffer.get_layout()
            size = print_index(kernel.rename_indexing(sympy.Mul(*layout.size)))
            allocation = f"std::make_unique<{DTYPE_TO_CPP[layout.dtype]}[]>({size})"
            self._code.writeline(f"auto buf_{name} = {allocation};")
            self._code.writeline(f"auto {name} = buf_{name}.get();")
        with ExitStack() as stack:
            for loop in nest.loops:
                self._code.writeline(loop.lines()[-1])
                stack.enter_context(self._code.indent())
            for inner in nest.kernel.inner:
                self._write_nest(inner.kernel, inner)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of `KernelGroup.finalize_kernel` to `patches`."""
    patches.require(cpp.CppKernel, "decide_parallel_depth _gen_parallel_reduction_buffers")
    patches.require(cpp.CppKernelProxy, "codegen_loops gen_body")
    patches.require(cpp.LoopLevel, "lines")
    patches.require(cpp.LoopNest, "mark_parallel max_parallel_depth")
    patches.require(cpp.OuterLoopFusedSchedulerNode, "merge_outer_fusion_kernels")
    patches.require(cpp.WorkSharing, "parallel close")
    generate_loops = patches.original(cpp.CppKernel, "codegen_loops_impl")
    original = patches.original(cpp.KernelGroup, "finalize_kernel")

    @patches.replace(cpp.KernelGroup)
    def finalize_kernel(self: Any, new_kernel: Any, nodes: Any) -> None:
        """Adds the loops of `new_kernel`, which computes the scheduler `nodes`, to this group."""
        writer = _NestWriter(generate_loops, self.loops_code)
        nest = new_kernel.loop_nest if type(new_kernel) is cpp.CppKernelProxy else None
        if nest is None or not writer.is_applicable(nest) or _has_unordered_writes(nodes):
            original(self, new_kernel, nodes)
            return
        self.scheduled_nodes += nodes
        self.ws.close()
        writer.write_versions(new_kernel, nest)
