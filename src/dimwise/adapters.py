"""How the core reads values of other libraries, whose bridges sit above it.

The package's `__init__` fills the table, so that no lower layer names a higher one.
"""

from collections.abc import Callable
from typing import Any

SIZE_READERS: dict[str, Callable[[Any], Any]] = {}
"""By the name of a library: turns one of its symbolic sizes into a `SymValue`."""
