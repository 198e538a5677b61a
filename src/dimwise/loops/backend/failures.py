"""The ways in which compiled code may stop, and the C that stops it."""

from dataclasses import dataclass
from typing import Final

RECORDER: Final = """\
/* Records the first failure: its number, then the variables in scope. */
__attribute__((cold)) static void dw_fail(int64_t *fault, int count, const int64_t *values) {
    if (__sync_bool_compare_and_swap(fault, 0, values[0]))
        for (int k = 1; k < count; k++) fault[k] = values[k];
}"""


@dataclass(frozen=True)
class Failure:
    """An error to raise, and the variables whose values the code reports with it."""

    error: type[Exception]
    message: str
    variables: tuple[str, ...]


class Failures:
    """`escape` is the statement that leaves the code that is being printed."""

    def __init__(self) -> None:
        self.all: list[Failure] = []
        self.escape = "return;"

    def stop(
        self, errors: list[tuple[type[Exception], str]], variables: dict[str, str], which: str = ""
    ) -> str:
        """A block that records an error and leaves. Among several, `which` counts from 1.

        `variables` maps names to their spellings in C.
        """
        number = f"{len(self.all)} + {which}" if which else str(len(self.all) + 1)
        self.all += [Failure(error, message, tuple(variables)) for error, message in errors]
        record = f"(int64_t[]){{{', '.join([number, *variables.values()])}}}"
        return f"{{ dw_fail(dw_fault, {1 + len(variables)}, {record}); {self.escape} }}"
