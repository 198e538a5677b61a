"""The shapes that common operations give, for plain and symbolic sizes alike.

A rule's precondition becomes a guard, or a runtime assert where it depends on data. If it fails in
the traced run, the rule raises `ShapeError`.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from dimwise.errors import ContradictionError
from dimwise.expr.api import ceil_div, maximum, minimum, prod, summation, where
from dimwise.shapes.branching import guard_or_false, guard_or_true, statically_known_true
from dimwise.shapes.errors import ShapeError
from dimwise.shapes.values import SymValue


def _outcome(claim: Any) -> bool | None:
    """The claim's truth in the traced run, without a guard; None if it depends on data."""
    return claim.hint if isinstance(claim, SymValue) else bool(claim)


def _holds(claim: Any) -> bool:
    """Guards on a claim only if it holds: the caller's other ways do not rely on its failing."""
    return _outcome(claim) is True and bool(claim)


def _require(claim: Any, problem: str, *operands: object) -> None:
    outcome = _outcome(claim)
    if outcome and claim:
        return
    message = problem.format(*operands)
    if outcome is not None:
        bool(claim)  # the caller may catch the error and go on
        raise ShapeError(message)
    try:
        claim.env.check(claim, message)
    except ContradictionError:
        raise ShapeError(message) from None


def _simplified(size: Any) -> Any:
    return size.env.simplify(size) if isinstance(size, SymValue) else size


def broadcast_shapes(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    """The shape that they all broadcast to. Sizes that depend on data are asserted to be equal."""
    result: list[Any] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            result[axis] = _broadcast(result[axis], shape[axis])
    return tuple(result)


def _broadcast(a: Any, b: Any) -> Any:
    ways = [(a == b, b if isinstance(a, SymValue) and isinstance(b, int) else a)]
    ways += [(a == 1, b), (b == 1, a)]
    for test in (statically_known_true, _holds):
        for claim, size in ways:
            if test(claim):
                return size
    for claim, size in ways:
        if _outcome(claim) is None:
            _require(claim, "sizes {} and {} do not broadcast", a, b)
            return size
    bool((a == b) | (a == 1) | (b == 1))  # the caller may catch the error and go on
    raise ShapeError(f"sizes {a} and {b} do not broadcast")


def reshape_shape(shape: Sequence[Any], target: Sequence[Any]) -> tuple[Any, ...]:
    """`target`, with a size of -1 worked out from the number of elements in `shape`."""
    problem = "cannot reshape {} to {}"
    sizes = list(target)
    inferred = [axis for axis, size in enumerate(sizes) if guard_or_false(size == -1)]
    _require(len(inferred) <= 1, problem + ": only one size may be -1", shape, target)
    given = [size for axis, size in enumerate(sizes) if axis not in inferred]
    for size in given:
        _require(size >= 0, problem + ": a size is negative", shape, target)
    count, known = prod(shape), prod(given)
    if not inferred:
        _require(count == known, problem, shape, target)
        return tuple(sizes)
    for size in given:
        _require(size != 0, problem + ": -1 is ambiguous beside a size of 0", shape, target)
    _require(count % known == 0, problem, shape, target)
    sizes[inferred[0]] = _simplified(count // known)
    return tuple(sizes)


def slice_extent(
    size: Any, start: Any = None, stop: Any = None, step: Any = None
) -> tuple[Any, Any]:
    """The first index and the length of `[start:stop:step]`, as Python has them.

    Only the sign of the step is guarded, so one trace serves slices that are clamped and not.
    """
    step = 1 if step is None else step
    forward = guard_or_true(step > 0)
    _require(step > 0 if forward else step < 0, "the step of a slice is {}", step)
    low, high = (0, size) if forward else (-1, size - 1)
    first = _position(start, size, low, high, low if forward else high)
    end = _position(stop, size, low, high, high if forward else low)
    length = ceil_div(end - first, step) if forward else ceil_div(first - end, -step)
    return _simplified(first), _simplified(maximum(length, 0))


def _position(index: Any, size: Any, low: Any, high: Any, default: Any) -> Any:
    if index is None:
        return default
    if isinstance(index, int) and index >= sys.maxsize:  # how graphs spell "to the end"
        return high
    return _simplified(where(index < 0, maximum(index + size, low), minimum(index, high)))


def slice_length(size: Any, start: Any = None, stop: Any = None, step: Any = None) -> Any:
    """The length of `[start:stop:step]`."""
    return slice_extent(size, start, stop, step)[1]


def concatenate_shapes(shapes: Iterable[Sequence[Any]], axis: int = 0) -> tuple[Any, ...]:
    """The shape of arrays joined along an axis."""
    shapes = list(shapes)
    _require(len(shapes) > 0, "there is nothing to concatenate")
    first = shapes[0]
    rank = len(first)
    _require(-rank <= axis < rank, "{} has no axis {}", first, axis)
    axis %= rank
    problem = "cannot concatenate {} and {} along axis {}"
    for shape in shapes[1:]:
        _require(len(shape) == rank, problem, first, shape, axis)
        for other in range(rank):
            if other != axis:
                _require(shape[other] == first[other], problem, first, shape, axis)
    return (*first[:axis], summation([shape[axis] for shape in shapes]), *first[axis + 1 :])


def _window(kernel: Any, stride: Any, padding: Sequence[Any], dilation: Any) -> Any:
    """The stretch of input that one application of a kernel spans."""
    for name, value in (("kernel", kernel), ("stride", stride), ("dilation", dilation)):
        _require(value >= 1, "the {} must be positive, not {}", name, value)
    for value in padding:
        _require(value >= 0, "the padding must not be negative, as {} is", value)
    return dilation * (kernel - 1) + 1


def conv_length(
    size: Any, kernel: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1
) -> Any:
    """The length of a convolution's output. `padding` is for each side, or a pair."""
    before, after = padding if isinstance(padding, Sequence) else (padding, padding)
    window, padded = _window(kernel, stride, (before, after), dilation), size + before + after
    _require(padded >= window, "a kernel spanning {} does not fit in {}", window, padded)
    return (padded - window) // stride + 1


def conv_transpose_length(
    size: Any,
    kernel: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    output_padding: Any = 0,
) -> Any:
    """The length of a transposed convolution's output."""
    window = _window(kernel, stride, (padding, output_padding), dilation)
    length = (size - 1) * stride + window - 2 * padding + output_padding
    _require(length >= 1, "the output of a transposed convolution would have length {}", length)
    return length


def pool_length(
    size: Any,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    """The length of a pooling's output. The stride defaults to the kernel."""
    stride = kernel if stride is None else stride
    window = _window(kernel, stride, (padding,), dilation)
    _require(2 * padding <= kernel, "the padding {} is over half the kernel {}", padding, kernel)
    if not ceil_mode:
        return conv_length(size, kernel, stride, padding, dilation)
    # The last window may overhang, but must not start in the padding.
    windows = ceil_div(size + 2 * padding - window, stride) + 1
    length = _simplified(minimum(windows, ceil_div(size + padding, stride)))
    _require(length >= 1, "a kernel spanning {} does not fit in {}", window, size + 2 * padding)
    return length


def contiguous_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    """Row-major strides, in elements. As in torch, an empty axis counts as 1. It adds no guard."""
    strides: list[Any] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        size = shape[axis]
        extent = size if statically_known_true(size >= 1) else maximum(size, 1)
        strides[axis - 1] = strides[axis] * extent
    return tuple(strides)
