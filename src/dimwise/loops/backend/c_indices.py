"""The engine's expressions as C, and the one place that decides whether they can overflow.

The decision is made on the printer's record of the final text. Sums and products wrap, which leaves
them right modulo 2**64, so only what is divided, compared, chosen or returned has to fit. An
expression in which one of those may not fit is printed in exact arithmetic.
"""

from contextlib import suppress
from typing import Final, NamedTuple

from dimwise.emit.c import CPrinter, c_name
from dimwise.emit.c_exact import ExactCPrinter, exact_call, exact_helpers
from dimwise.emit.c_helpers import c_helpers, definitions
from dimwise.errors import DivisionByZeroError, LimitError, UndefinedError
from dimwise.expr.node import BOOL, CONST, DIV, GROUP, INT, PRODUCT, SUM, SYMBOL, Expr
from dimwise.expr.polynomial import total
from dimwise.expr.precedence import PRIMARY, UNARY
from dimwise.expr.printer import brief
from dimwise.expr.traversal import symbols_of
from dimwise.index.context import Context
from dimwise.index.joining import count_divisions
from dimwise.loops.analysis.scopes import Branch, Frame, inside
from dimwise.loops.backend.failures import RECORDER, Failures
from dimwise.loops.backend.magnitudes import Magnitudes
from dimwise.loops.errors import BoundsError, IntegerOverflowError
from dimwise.loops.ir.nodes import Buffer, Check
from dimwise.loops.ir.walk import Names
from dimwise.loops.limits import INT64

_WRAPPING: Final = (SUM, PRODUCT, GROUP)


class Text(NamedTuple):
    text: str
    precedence: int = PRIMARY

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


class _Plain(NamedTuple):
    """An expression in 64 bits. It is right, modulo 2**64, if each of `exposed` fits."""

    text: Text
    exposed: list[Expr]
    helpers: set[str]


def _is_computed(e: Expr) -> bool:
    """Whether it may overflow though its operands have not."""
    return e.op in _WRAPPING or e.op == DIV


class IndexPrinter:
    """Prints under the facts of `ctx` and `frames`, and gathers the definitions that it uses."""

    def __init__(
        self, ctx: Context, names: Names, magnitudes: Magnitudes, taken: frozenset[str]
    ) -> None:
        self.ctx = ctx
        self.names = names
        self.magnitudes = magnitudes
        self.failures = Failures()
        self.frames: list[Frame] = []
        self.helpers: set[str] = set()
        self.definitions: dict[str, str] = {}
        self._taken = taken
        self._spellings: dict[str, str] = {}
        self._printed: dict[Expr, _Plain] = {}

    def name(self, name: str) -> str:
        if name not in self._spellings:
            # Most macros are in capitals, and names that start with `_` belong to the compiler.
            risky = name in self._taken or name[0] == "_" or (name.isupper() and len(name) > 2)
            safe = c_name("v_" + name if risky else name)
            self._spellings[name] = name if safe == name else self.names.fresh(safe)
        return self._spellings[name]

    def prelude(self) -> str:
        own = {**self.definitions, **({"dw_fail": RECORDER} if self.failures.all else {})}
        named = {f"dw_has_{name.removeprefix('dw_')}": f"\n{own[name]}\n" for name in sorted(own)}
        return c_helpers(self.helpers) + exact_helpers(self.helpers) + definitions(named, named)

    def stop(self, errors: list[tuple[type[Exception], str]], which: str = "") -> str:
        names = [frame.var.name for frame in self.frames if not isinstance(frame, Branch)]
        return self.failures.stop(errors, {name: self.name(name) for name in names}, which)

    def check(self, check: Check) -> str:
        condition = self.value(check.condition).text
        return f"if (!({condition})) {self.stop([(BoundsError, check.message)])}"

    # In 64 bits

    def _symbols(self, e: Expr) -> dict[Expr, str]:
        return {symbol: self.name(symbol.name) for symbol in symbols_of(e)}

    def _text(self, printer: CPrinter, e: Expr) -> Text:
        code = printer.code([e])
        if code.lines:
            return Text(f"({{ {' '.join(code.lines)} {code.result}; }})")
        return Text(code.result, printer.precedences[e])

    def _in_64_bits(self, e: Expr) -> _Plain | None:
        if e in self._printed:
            return self._printed[e]
        # Only divisions print differently under facts, so the others spare the prover's scopes.
        divides = count_divisions(e) > 0
        printer = CPrinter(self.ctx, 64, self._symbols(e), "t", share=e.depth > 2)
        try:
            with inside(self.ctx, *(self.frames if divides else ())):
                text = self._text(printer, e)
        except LimitError:
            return None
        exposed = [total(side.parts()) for side in printer.compared]
        for node in printer.printed:
            if node.sort == INT and node.op not in _WRAPPING:
                exposed += [node, *node.args]
        plain = _Plain(text, [part for part in exposed if _is_computed(part)], printer.needed)
        if not divides:
            self._printed[e] = plain
        return plain

    def plain(self, e: Expr, *, is_known_to_fit: bool = False) -> Text | None:
        """The text in 64-bit arithmetic. None if that may give a wrong value."""
        if e.op == SYMBOL:
            return Text(self.name(e.name))
        if e.op == CONST and abs(e.const) < INT64:
            return Text(str(e.const), UNARY if e.const < 0 else PRIMARY)
        found = self._in_64_bits(e)
        if found is None:
            return None
        exposed = found.exposed if is_known_to_fit or e.op not in _WRAPPING else [*found.exposed, e]
        if not self.magnitudes.are_below([self.magnitudes.of(part) for part in exposed], INT64):
            return None
        self.helpers |= found.helpers
        return found.text

    def heuristic(self, condition: Expr) -> str:
        """A condition that only chooses among equivalent code, and so may overflow."""
        found = self._in_64_bits(condition)
        self.helpers |= found.helpers if found else set()
        return found.text.text if found else "1"

    # In exact arithmetic

    def exact(self, e: Expr) -> str:
        """An operand of 128 bits, to be used within `guarded`."""
        printer = ExactCPrinter(self.ctx, self._symbols(e), "t")
        text = self._text(printer, e)
        self.helpers |= printer.needed
        return text.within(UNARY)

    def call(self, helper: str, *operands: str) -> str:
        return exact_call(helper, list(operands), self.helpers)

    def guarded(self, text: str, c_type: str, subject: str) -> Text:
        """Exact arithmetic as a value of the type. The kernel stops if a step has no result."""
        room = "128 bits"
        if c_type in ("int32_t", "int64_t"):
            text, room = self.call(f"dw_fit{c_type[3:5]}", text), f"{c_type[3:5]} bits"
        # In the order of the kinds of `dimwise.emit.c_exact`.
        errors: list[tuple[type[Exception], str]] = [
            (IntegerOverflowError, f"{subject} does not fit in {room}"),
            (DivisionByZeroError, f"{subject} divides by zero"),
            (UndefinedError, f"{subject} shifts by a negative count, or makes an integer of NaN"),
        ]
        return Text(
            f"({{ int dw_fault_kind = 0; const {c_type} dw_value = {text}; "
            f"if (dw_fault_kind) {self.stop(errors, 'dw_fault_kind')} dw_value; }})"
        )

    # In whichever is needed

    def value(self, e: Expr, *, is_known_to_fit: bool = False) -> Text:
        """An `int64_t` or a truth value."""
        return self.plain(e, is_known_to_fit=is_known_to_fit) or self.guarded(
            self.exact(e), "int" if e.sort == BOOL else "int64_t", brief(e)
        )

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> str:
        if buffer.scalar:
            return self.name(buffer.name)
        # The indices are in range by now, so the offset is that of an element in memory.
        offset, text = buffer.offset(indices), None
        if count_divisions(offset):
            simpler = offset
            with inside(self.ctx, *self.frames), suppress(DivisionByZeroError):
                simpler = self.ctx.simplify(offset)
            text = self.plain(simpler, is_known_to_fit=True)
        text = text or self.value(offset, is_known_to_fit=True)
        return f"{self.name(buffer.name)}[{text.text}]"
