"""Where arrays lie in memory. Every call of a kernel reads this, so the module is compiled."""

import ctypes
import sys
from typing import Any, Final

_WIDEST_ITEM: Final = 8
# NumPy's ABI puts the address of an array's data right after the object's header. This view of
# memory reads it in a tenth of the time that the buffer protocol or `array.ctypes` takes.
_WORD: Final = ctypes.sizeof(ctypes.c_size_t)
_DATA_FIELDS: Final[Any] = (ctypes.c_size_t * (sys.maxsize // _WORD)).from_address(
    object.__basicsize__
)

Rivals = list[tuple[int, int, int, int]]
"""Two arrays, and the differences of their addresses between which their bytes interleave."""


def locate(arrays: tuple[Any, ...], ndarray: type, layouts: list[object]) -> list[Any]:
    """The arrays' addresses, up to the first that is no `ndarray`. It adds to their `layouts`."""
    addresses: list[Any] = []
    for array in arrays:
        kind: Any = type(array)
        if kind is not ndarray and not issubclass(kind, ndarray):
            break
        layouts.append(array.shape)
        layouts.append(array.strides)
        layouts.append(array.dtype)
        addresses.append(_DATA_FIELDS[id(array) // _WORD])
    return addresses


def may_be_misaligned(addresses: list[int]) -> bool:
    all_bits = 0
    for address in addresses:
        all_bits |= address
    return all_bits % _WIDEST_ITEM != 0


def interleaved(addresses: list[int], rivals: Rivals) -> list[tuple[int, int]]:
    return [(a, b) for a, b, low, high in rivals if low < addresses[b] - addresses[a] < high]
