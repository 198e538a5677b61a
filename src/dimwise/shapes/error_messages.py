"""What to tell someone whose program branches on a question that nothing settles."""

from typing import Any, Final, final

from dimwise.expr.infix import EQUAL, GREATER_EQUAL, LESS
from dimwise.expr.logic import negation
from dimwise.expr.node import AND, CALL, NOT, OR, SYMBOL, WHERE, ZERO, Expr
from dimwise.expr.operators import as_expr, binary
from dimwise.expr.precedence import BITWISE_AND, BITWISE_OR, PRIMARY, SHIFT
from dimwise.expr.printer import Printer, brief
from dimwise.expr.traversal import symbols_of
from dimwise.index.context import Context
from dimwise.prove.explanation import assignments
from dimwise.shapes.errors import DataDependentError

_MAX_SHOWN: Final = 12
_MAX_TEXT: Final = 2000
_FUNCTIONS: Final = {
    **{name: "dw." + name for name in ("min", "max", "where", "sqrt", "exp", "log", "log2")},
    **{name: "math." + name for name in ("floor", "ceil")},
    "float": "dw.to_float",
    "int": "math.trunc",
    "not": "~",
}


@final
class FormatOptions(Printer):
    """Prints code that builds a value again without branching on it.

    `check` names the function that asserts a fact. `names` gives, by a symbol's name, the user's
    text for it, such as `x.size(0)`. `functions` replaces the spellings of `min`, `max`, `where`,
    `not`, `float`, `int`, `floor`, `ceil`, `sqrt`, `exp`, `log` and `log2`.
    """

    def __init__(
        self,
        check: str = "env.check",
        names: dict[str, str] | None = None,
        functions: dict[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.check = check
        self.names = names or {}
        self.functions = {**_FUNCTIONS, **(functions or {})}

    def form(self, e: Expr) -> tuple[str, int]:
        text, precedence = self._unabridged(e)
        return text if len(text) <= _MAX_TEXT else text[:300] + " ... " + text[-80:], precedence

    def _unabridged(self, e: Expr) -> tuple[str, int]:
        if e.op == SYMBOL:
            return self.names.get(e.name, e.name), PRIMARY
        if e.op == AND or e.op == OR:
            sign, precedence = (" & ", BITWISE_AND) if e.op == AND else (" | ", BITWISE_OR)
            return sign.join([self.operand(arg, SHIFT) for arg in e.args]), precedence
        if e.op == WHERE or e.op == NOT:
            name = self.functions["where" if e.op == WHERE else "not"]
            return f"{name}({', '.join([self.texts[arg] for arg in e.args])})", PRIMARY
        text, precedence = super().form(e)
        name = text.partition("(")[0]
        if precedence != PRIMARY or name not in self.functions:
            return text, precedence
        if e.op == CALL and len(e.args) == 1:
            return self.functions[name] + text[len(name) :], PRIMARY
        # Some libraries' min and max take only two operands.
        operands = sorted([self.texts[arg] for arg in e.args])
        opening = (self.functions[name] + "(") * (len(operands) - 1)
        return opening + operands[0] + "".join([f", {other})" for other in operands[1:]]), PRIMARY

    def check_of(self, p: Expr) -> str:
        """The call that makes `p` a fact."""
        return f"{self.check}({self.text(p)})"


def example(ctx: Context, p: Expr) -> dict[str, Any] | None:
    """Values, by name, that meet `p` and the facts: for its symbols and those nearest to them."""
    point = ctx.prover.find_point(p)
    if point is None:
        return None
    shown: dict[str, Any] = {}
    for topic in [p] + ctx.prover.related_facts(p, _MAX_SHOWN):
        for symbol in symbols_of(topic):
            if len(shown) < _MAX_SHOWN:
                shown[symbol.name] = point.value(symbol)
    return {name: shown[name] for name in sorted(shown)}


def advise(ctx: Context, claim: Expr, spelling: FormatOptions | None = None) -> str:
    """Two lines: for each outcome of the claim, a point that has it and the check that picks it."""
    spelling = spelling or FormatOptions()
    lines: list[str] = []
    for outcome, p in (("true", claim), ("false", negation(claim))):
        point = example(ctx, p)
        if point is None:
            seen = f"No point was found where it is {outcome}."
        else:
            named = {spelling.names.get(name, name): value for name, value in point.items()}
            seen = f"It is {outcome} at {assignments(named)}."
        lines.append(f"{seen} If it is always {outcome}, add: {spelling.check_of(p)}")
    return "\n".join(lines)


def data_dependent_error(
    ctx: Context, e: Expr, size_like: set[Expr], *, needs_value: bool
) -> DataDependentError:
    """The error for a branch on `e`, or for `int(e)` or `float(e)` if `needs_value`."""
    blamed = sorted([symbol.name for symbol in symbols_of(e) if symbol not in ctx.prover.hints])
    names = ", ".join(blamed[:_MAX_SHOWN]) + (", ..." if len(blamed) > _MAX_SHOWN else "")
    cause = f"depends on data: there is no hint for {names}, and the facts do not settle it."
    if not needs_value:
        lines = [f"Whether {brief(e)} {cause}", advise(ctx, e)]
        lines.append("If one outcome is right for all data, use guard_or_false or guard_or_true.")
        if any(symbol in size_like for symbol in symbols_of(e)):
            lines.append("To ignore sizes of 0 and 1, use guard_size_oblivious.")
        return DataDependentError("\n".join(lines))
    lines = [f"The value of {brief(e)} {cause}"]
    value = _some_value(ctx, e)
    if value is not None:
        lines.append(f"It may be {value}, for one. Whether {brief(e)} == {value}:")
        lines.append(advise(ctx, binary(EQUAL, e, as_expr(value))))
    lines.append("To keep it symbolic, use dw.min, dw.max and dw.where, and no int() or range().")
    return DataDependentError("\n".join(lines))


def _some_value(ctx: Context, e: Expr) -> Any:
    for comparison in (GREATER_EQUAL, LESS):
        point = ctx.prover.find_point(binary(comparison, e, ZERO))
        if point is not None:
            return point.value(e)
    return None
