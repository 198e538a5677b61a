"""Why a claim has its answer."""

from collections.abc import Callable
from typing import Any, Final, final

from dimwise.expr.node import Expr
from dimwise.expr.printer import brief
from dimwise.prove.connectivity import linked

_MAX_REPLAYED_FACTS: Final = 5000
_MAX_LISTED: Final = 12


@final
class Explanation:
    """`facts` prove an `answer` of True or False. Otherwise `true_at` and `false_at` give values,
    by name, for each outcome; either is None where the search ran out of steps."""

    def __init__(
        self,
        claim: Expr,
        answer: bool | None,
        facts: tuple[Expr, ...],
        true_at: dict[str, Any] | None,
        false_at: dict[str, Any] | None,
    ) -> None:
        self.claim: Final = claim
        self.answer: Final = answer
        self.facts: Final = facts
        self.true_at: Final = true_at
        self.false_at: Final = false_at

    def reason(self) -> str:
        if self.answer is not None:
            verdict = "always true" if self.answer else "never true"
            return f"{verdict}, given {listing(list(self.facts))}" if self.facts else verdict
        points = [
            f"{outcome} at {assignments(point)}"
            for outcome, point in (("true", self.true_at), ("false", self.false_at))
            if point is not None
        ]
        if len(points) == 2:
            return f"either: {points[0]} and {points[1]}"
        return "unknown: the search ran out of steps" + "".join([f"; {p}" for p in points])

    def __str__(self) -> str:
        return f"{brief(self.claim)} is {self.reason()}"

    def __repr__(self) -> str:
        return str(self)


def assignments(point: dict[str, Any]) -> str:
    return ", ".join([f"{name}={value}" for name, value in point.items()])


def listing(facts: list[Expr]) -> str:
    texts = [brief(fact) for fact in facts[:_MAX_LISTED]]
    if len(facts) > _MAX_LISTED:
        texts.append(f"{len(facts) - _MAX_LISTED} more facts")
    return texts[0] if len(texts) == 1 else ", ".join(texts[:-1]) + " and " + texts[-1]


def essential(facts: list[Expr], topic: Expr, suffice: Callable[[list[Expr]], bool]) -> list[Expr]:
    """Some of the facts, which together suffice: halves, quarters and so on are left out in turn.

    With a few dozen facts none of the result can be spared. With more, the effort is capped.
    """
    kept = linked(facts, topic)
    budget = _MAX_REPLAYED_FACTS
    chunk = len(kept)
    while chunk > 0:
        start = 0
        while start < len(kept) and budget > 0:
            trial = kept[:start] + kept[start + chunk :]
            budget -= len(trial) + 20
            if suffice(trial):
                kept = trial
            else:
                start += chunk
        chunk //= 2
    return kept
