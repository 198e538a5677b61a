"""A compiled kernel, as a function of NumPy arrays."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from numbers import Real
from operator import index
from struct import Struct
from typing import Any, Final

import numpy as np
from numpy import ndarray

from dimwise.loops.backend import toolchain
from dimwise.loops.backend.addresses import Rivals, interleaved, locate, may_be_misaligned
from dimwise.loops.backend.arguments import Array, Binder
from dimwise.loops.backend.c_program import Bounds, CProgram, generate
from dimwise.loops.errors import ArgumentError, circumstances
from dimwise.loops.ir.dtypes import BOOL, FLOATS, I32, I64, NUMPY_NAMES, itemsize
from dimwise.loops.ir.nodes import Buffer, Program

_MAX_CALLS: Final = 1024
_MAX_OVERLAP_WORK: Final = 100_000


def _integer(name: str, value: Any) -> int:
    try:
        return index(value)
    except TypeError:
        raise ArgumentError(f"{name} must be an integer, not {type(value).__name__}") from None


def _scalar(param: Buffer, value: Any) -> float:
    if param.dtype in FLOATS and isinstance(value, (float, Real)):
        return float(value)
    if param.dtype is BOOL and isinstance(value, (bool, np.bool_)):
        return bool(value)
    if param.dtype in (I32, I64):
        number, limit = _integer(param.name, value), 1 << (8 * itemsize(param.dtype) - 1)
        if -limit <= number < limit:
            return number
    raise ArgumentError(f"{param.name} must be a number of type {param.dtype.value}, not {value!r}")


def _span(array: Array) -> range:
    """The bytes that an array reaches, counted from its first element."""
    if not array.size:
        return range(0)
    ends = [step * (extent - 1) for step, extent in zip(array.strides, array.shape)]
    return range(sum(e for e in ends if e < 0), sum(e for e in ends if e > 0) + array.itemsize)


def _overlap(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


@dataclass(frozen=True, slots=True)
class _Variant:
    """The kernel as compiled for some range of sizes."""

    code: CProgram
    function: Callable[[bytes], None]
    # The type of the array in which the code records a failure; None if it cannot fail.
    record: Any


def _variant(code: CProgram) -> _Variant:
    function = toolchain.load(code.text + code.entry)[code.entry_name]
    function.restype = None
    lengths = [1 + len(failure.variables) for failure in code.failures]
    return _Variant(code, function, ctypes.c_int64 * max(lengths) if lengths else None)


@dataclass(frozen=True, slots=True)
class _Call:
    """All that is the same in calls with the same shapes, strides, dtypes and given sizes."""

    key: list[object]
    # Packs the sizes, which it holds, and then the addresses and scalars that it is given.
    pack: Callable[..., bytes]
    rivals: Rivals
    variant: _Variant
    sizes: dict[str, int]


class CompiledKernel:
    """Call it with the arrays and scalars, and with any size that they leave open by keyword.

    The full list of parameters, as the Python function takes it, works too.
    """

    def __init__(self, program: Program, bounds: Bounds) -> None:
        code = generate(program, bounds)
        self.source = code.text
        self._program = program
        self._bounds = bounds
        self._variants = [_variant(code)]
        self._binder = Binder(program)
        self._calls: dict[object, _Call] = {}
        self._latest: _Call | None = None
        self._data_names = [buffer.name for buffer in program.buffers]
        self._scalars = [buffer for buffer in program.buffers if buffer.scalar]
        self._written = [k for k, is_written in enumerate(self._binder.written) if is_written]
        # How many positional arguments are the arrays and nothing else.
        self._only_arrays = -1 if self._scalars else len(self._binder.arrays)

    def __call__(self, /, *arrays: Any, **named: Any) -> None:
        key: list[object] = []
        values = named
        if named or len(arrays) != self._only_arrays:
            values = self._by_name(arrays, named)
            arrays = tuple([values[buffer.name] for buffer in self._binder.arrays])
            key += self._given_sizes(values).items()
        fields = locate(arrays, ndarray, key)
        if len(fields) < len(arrays):
            name, kind = self._name(len(fields)), type(arrays[len(fields)])
            raise ArgumentError(f"{name} must be a NumPy array, not {kind.__name__}")
        call = self._latest
        if call is None or call.key != key:
            call = self._latest = self._calls.get(tuple(key)) or self._prepare(key, arrays, values)
        if may_be_misaligned(fields):
            self._check_alignment(arrays, fields)
        for k in self._written:
            if not arrays[k].flags.writeable:
                raise ArgumentError(f"{self._name(k)} is written, but the array is read-only")
        for a, b in interleaved(fields, call.rivals):
            if _overlap(arrays[a], arrays[b]):
                raise ArgumentError(
                    f"{self._name(a)} and {self._name(b)} overlap in memory, and one is written"
                )
        for param in self._scalars:
            fields.append(_scalar(param, values[param.name]))
        variant = call.variant
        if variant.record is None:
            variant.function(call.pack(*fields))
            return
        record = variant.record()
        variant.function(call.pack(*fields, ctypes.addressof(record)))
        if record[0]:
            failure = variant.code.failures[record[0] - 1]
            iteration = dict(zip(failure.variables, record[1:]))
            raise failure.error(failure.message + circumstances(iteration, call.sizes))

    def _check_alignment(self, arrays: tuple[Array, ...], addresses: list[int]) -> None:
        for position, (array, address) in enumerate(zip(arrays, addresses)):
            if array.size and address % array.itemsize:
                raise ArgumentError(f"{self._name(position)} is not aligned in memory: copy it")

    def _name(self, position: int) -> str:
        return self._binder.arrays[position].name

    def _given_sizes(self, values: dict[str, Any]) -> dict[str, int]:
        names = [size.name for size in self._program.sizes if size.name in values]
        return {name: _integer(name, values[name]) for name in names}

    def _variant_for(self, sizes: dict[str, int]) -> _Variant:
        values = {size.symbol: sizes[size.name] for size in self._program.sizes}
        for variant in self._variants:
            if variant.code.assumptions.hold(values):
                return variant
        variant = _variant(generate(self._program, self._bounds, values))
        self._variants.append(variant)
        return variant

    def _prepare(self, key: list[object], arrays: tuple[Any, ...], values: dict[str, Any]) -> _Call:
        binder = self._binder
        sizes = binder.bind(list(arrays), self._given_sizes(values))
        spans = [_span(array) for array in arrays]
        rivals = [
            (a, b, spans[a].start - spans[b].stop, spans[a].stop - spans[b].start)
            for a, b in combinations(range(len(arrays)), 2)
            if binder.written[a] or binder.written[b]
        ]
        variant = self._variant_for(sizes)
        pack = partial(Struct(variant.code.entry_format).pack, *sizes.values())
        if len(self._calls) >= _MAX_CALLS:
            self._calls.clear()
        call = self._calls[tuple(key)] = _Call(key, pack, rivals, variant, sizes)
        return call

    def _by_name(self, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        everything = [param.name for param in self._program.params]
        order = everything if len(args) > len(self._data_names) else self._data_names
        values = dict(zip(order, args))
        unexpected = [name for name in named if name in values or name not in everything]
        values.update(named)
        missing = [name for name in self._data_names if name not in values]
        if unexpected or missing or len(args) > len(order):
            problem = f"{len(args)} are too many" if len(args) > len(order) else ""
            problem = f"{missing[0]} is missing" if missing else problem
            problem = f"{unexpected[0]} is unknown or given twice" if unexpected else problem
            raise ArgumentError(
                f"{self._program.name} takes ({', '.join(self._data_names)}); {problem}"
            )
        return values

    def empty(self, name: str, /, **sizes: int) -> Array:
        """A new array with the dtype, shape and strides that a parameter has at these sizes."""
        buffer = next((array for array in self._binder.arrays if array.name == name), None)
        if buffer is None:
            raise ArgumentError(f"{self._program.name} has no array named {name!r}")
        shape, strides = (
            [e.evaluate(sizes) for e in part] for part in (buffer.shape, buffer.layout())
        )
        if any(extent < 0 for extent in shape):
            raise ArgumentError(f"{name} would have the shape {tuple(shape)}")
        ends = [stride * (extent - 1) for stride, extent in zip(strides, shape) if 0 not in shape]
        memory = np.empty(1 + sum(map(abs, ends)), NUMPY_NAMES[buffer.dtype])
        first = memory[-sum(end for end in ends if end < 0) :]
        steps = [stride * memory.itemsize for stride in strides]
        return np.lib.stride_tricks.as_strided(first, shape, steps)
