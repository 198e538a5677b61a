"""Edits the C++ source of one of Inductor's loop nests, which has one `omp for` directive."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._inductor.codegen.cpp_utils import INDEX_TYPE, cexpr_index

_THROWING_STATEMENT = re.compile(r"TORCH_CHECK|\bthrow\b")
ERROR_VARIABLES = ["has_failed", "first_error"]
"""The C++ variables that `declare_error_variables` declares."""


def print_index(expression: Any) -> str:
    """Returns the C++ text of the sympy `expression`."""
    return str(cexpr_index(expression))  # type: ignore[no-untyped-call]


class LoopNestSource:
    """The lines of a loop nest, as strings or Inductor's deferred lines."""

    def __init__(self, buffer: Any, depth: int) -> None:
        """Refers to the lines of `buffer`, in which `depth` collapsed loops are parallel."""
        self.buffer = buffer
        self._lines = buffer._lines
        texts = [str(getattr(line, "line", line)).strip() for line in self._lines]
        self.may_throw = any(map(_THROWING_STATEMENT.search, texts))
        (directive,) = [i for i, text in enumerate(texts) if text.startswith("#pragma omp for")]
        self._lines[directive] += " nowait"  # The region ends with a barrier of its own.
        headers = [i for i in range(directive, len(texts)) if texts[i].startswith("for(")]
        self._header_index = headers[depth - 1]
        self._indent = self._lines[self._header_index].partition("for(")[0]

    def split_into_blocks(self, loop: Any, block_size: int) -> None:
        """Makes the last parallel `loop` step by `block_size`, around a serial loop in a block."""
        start, size = f"{loop.var}_start", print_index(loop.size)
        offset, step = print_index(loop.offset), print_index(loop.steps)
        end = f"std::min<{INDEX_TYPE}>({start} + {block_size}, {size})"
        opening, index = f"{self._indent}for({INDEX_TYPE}", loop.var
        self._lines[self._header_index : self._header_index + 1] = [
            f"{opening} {start}={offset}; {start}<{size}; {start}+={block_size})",
            f"{opening} {index}={start}; {index}<{end}; {index}+={step})",
        ]

    def catch_errors(self) -> None:
        """Stores the first exception of the parallel loop, which would terminate the process."""
        end_index = self._lines.index(self._indent + "}", self._header_index)
        handler = "if (!has_failed.exchange(true)) first_error = std::current_exception();"
        self._lines.insert(end_index + 1, f"{self._indent}}} catch (...) {{ {handler} }}")
        opening = "if (!has_failed.load(std::memory_order_relaxed)) try {"
        self._lines.insert(self._header_index + 1, self._indent + opening)

    def limit_thread_count(self, thread_count: int) -> None:
        """Limits a region without a `num_threads` clause to `thread_count` threads."""
        for index, line in enumerate(self._lines):
            if isinstance(line, str) and line.strip() == "#pragma omp parallel":
                self._lines[index] += (
                    f" num_threads(std::min(omp_get_max_threads(), {thread_count}))"
                )


@contextmanager
def declare_error_variables(code: Any) -> Iterator[None]:
    """Declares the variables of `catch_errors` in `code`, and rethrows after the block."""
    code.writelines(["std::atomic<bool> has_failed{false};", "std::exception_ptr first_error;"])
    yield
    code.writeline("if (first_error) std::rethrow_exception(first_error);")
