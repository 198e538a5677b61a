"""Counts and records the queries that the plug-in answers."""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from dimwise import Context
from dimwise.errors import DimwiseError
from dimwise.expr.node import Expr
from dimwise.queries.log import QueryLog


class CrossCheckError(DimwiseError, AssertionError):
    """Plain evaluation contradicts an answer. This is a bug in dimwise."""


@dataclass(frozen=True)
class Summary:
    """Counts of distinct queries. A repeated query is answered from a cache and not counted."""

    questions: int
    decided: int
    guards_avoided: int
    """Predicates on input sizes that needed more than interval arithmetic, plus pruned guards."""
    fallbacks: dict[str, int]
    """The number of fallbacks to torch, by cause."""
    checked: int
    """Evaluations that confirmed an answer, if cross-checking is on."""
    skipped: dict[str, str]
    """The patches that are not applied, each with the reason."""
    functions: list[Any]
    """Each compiled function, with its graphs and the cause of each recompile."""

    def __str__(self) -> str:
        """Returns a line of counts, then the skipped patches and the compiled functions."""
        causes = "; ".join(f"{count} for {cause}" for cause, count in self.fallbacks.items())
        counts = (
            f"{self.decided} of {self.questions} questions decided, "
            f"{self.guards_avoided} guards avoided, {sum(self.fallbacks.values())} fallbacks"
            + (f" ({causes})" if causes else "")
            + (f", answers confirmed at {self.checked} points" if self.checked else "")
        )
        skipped = [f"skipped {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join([counts, *skipped, *map(str, self.functions)])


class QueryStatistics:
    """The mutable counters behind `Summary`, the query log and the cross-checking flag."""

    def __init__(self) -> None:
        """Starts with zero counts, no log and no cross-checking."""
        self.log: QueryLog | None = None
        self.is_checking = False
        self.reset()

    def reset(self) -> None:
        """Clears the counters, and keeps the log and the cross-checking flag."""
        self.query_count = self.decided = self.guards_avoided = self.checked = 0
        self.fallbacks: Counter[str] = Counter()
        self.skipped: dict[str, str] = {}
        self.functions: dict[Any, Any] = {}

    def create_summary(self) -> Summary:
        """Returns a snapshot of the counters."""
        return Summary(
            self.query_count,
            self.decided,
            self.guards_avoided,
            dict(self.fallbacks.most_common()),
            self.checked,
            dict(self.skipped),
            deepcopy(list(self.functions.values())),
        )

    def record_fallback(self, error: DimwiseError) -> None:
        """Counts a fallback to torch under the message of `error`."""
        self.fallbacks[str(error).partition(", as in")[0][:80]] += 1

    def record_query(self, context: Context, kind: str, expression: Expr, *, decided: bool) -> None:
        """Counts a query of `kind` on `expression` as `decided` or not; logs it with `context`."""
        self.query_count += 1
        self.decided += decided
        if self.log is not None:
            self.log.record(context, kind, expression)


statistics = QueryStatistics()
