"""Compares each launched version of a Triton kernel with Inductor's own, at sizes of any magnitude.

Both run on Triton's interpreter for a few blocks of the grid, without memory: a load returns a hash
of its address. They must access the same addresses and store the same values.
"""

import itertools
import math
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import Placeholder
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import TensorHandle, _get_np_dtype, interpreter_builder

from dimwise.torch.patches.inductor.triton import dispatch
from support.cuda.emulation import alias_on_host, record_launches
from support.triton_interpreter import check_signature, convert_arguments

MAX_LOOP_ITERATIONS = 64


class Launch(NamedTuple):
    """A launch that was compared."""

    version_index: int
    is_narrow: bool
    """Whether every size has 32 bits."""
    divisibilities: dict
    """The declared divisibility of each size that has one."""


def _trace_accesses(autotuner, args, config, grid):
    """Returns the memory accesses of the first, middle and last blocks of `grid`."""
    blocks = [*itertools.product(*(sorted({0, count // 2, count - 1}) for count in grid))]
    trace = []

    def record_access(pointers, mask, values):
        selected = np.broadcast_to(mask.data, pointers.data.shape)
        trace.append((pointers.data[selected].tobytes(), values[selected].tobytes()))

    def load_values(pointers, mask, other, *_):
        dtype = _get_np_dtype(pointers.get_element_ty())
        # An integer may be an index, for which only 0 is sure to be valid.
        values = (pointers.data % 251 * (np.dtype(dtype).kind == "f")).astype(dtype)
        record_access(pointers, mask, values)
        values = np.where(mask.data, values, 0 if other is None else other.data).astype(dtype)
        return TensorHandle(values, pointers.get_element_ty())

    def store_values(pointers, values, mask, *_):
        record_access(pointers, mask, values.data)
        return values

    def select_block(index, *_):
        interpreter_builder.grid_dim, interpreter_builder.grid_idx = grid, blocks[index]

    with mock.patch.multiple(
        interpreter_builder,
        create_masked_load=load_values,
        create_masked_store=store_values,
        create_atomic_rmw=lambda _, *operands: store_values(*operands),
        set_grid_idx=select_block,
    ):
        try:
            autotuner.fn[len(blocks),](*convert_arguments(autotuner, args), **config.kwargs)
        except InterpreterError:  # such as a device assert, which must fail in both kernels
            trace.append("error")
    return trace


def _load_kernel(source):
    for placeholder in Placeholder:
        source = source.replace(str(placeholder), "original_kernel")
    return PyCodeCache.load(source).original_kernel


@contextmanager
def compare_kernel_versions():
    """Skips kernels as `record_launches` does, and yields a list of each compared `Launch`.

    The block must be inside `emulate_cuda`. A difference raises `AssertionError`.
    """
    build_versions, launches, original_sources = dispatch.build_versions, [], {}

    def build_labelled_versions(kernel, source):
        key = original_sources.setdefault(source, len(original_sources))
        return [
            version._replace(
                source=version.source.replace(
                    "inductor_meta={", f"inductor_meta={{'label': {key, index}, "
                )
            )
            for index, version in enumerate(build_versions(kernel, source))
        ]

    def compare_launch(autotuner, *args, stream=None):
        check_signature(autotuner, args)
        config, signature = autotuner.configs[0], autotuner.triton_meta["signature"]
        grid = autotuner._interpret_args_grid(args, config)[1]
        loop_length = dict(zip(signature, args)).get("r0_numel", 0)
        is_long = loop_length > MAX_LOOP_ITERATIONS * config.kwargs.get("R0_BLOCK", math.inf)
        if "label" not in autotuner.inductor_meta or 0 in grid or is_long:
            return
        key, version_index = autotuner.inductor_meta["label"]
        original, args = _load_kernel([*original_sources][key]), [*map(alias_on_host, args)]
        extra_count = len(signature) - len(original.triton_meta["signature"])
        expected = _trace_accesses(original, args[: len(args) - extra_count], config, grid)
        is_equal = _trace_accesses(autotuner, args, config, grid) == expected
        assert is_equal, f"{autotuner.fn.__name__} differs from Inductor's own kernel"
        if "error" in expected:
            return
        divisibilities = {
            name: dict(attributes)["tt.divisibility"]
            for (index,), attributes in autotuner.triton_meta["configs"][0].items()
            if "ptr" not in (name := [*signature][index])
        }
        launches.append(Launch(version_index, "i64" not in signature.values(), divisibilities))

    with (
        record_launches(),
        mock.patch.object(dispatch, "build_versions", build_labelled_versions),
        mock.patch.object(CachingAutotuner, "run", compare_launch),
    ):
        yield launches
