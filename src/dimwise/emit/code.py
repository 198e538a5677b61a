"""What the code printers have in common: names, temporaries and the order of evaluation.

The code is a flat list of assignments, however deep the expression. A temporary that belongs to a
branch is computed only when that branch is taken: `t1 = x//d if t0 else 0`.
"""

from collections.abc import Mapping
from typing import Any, Final, final

from dimwise.emit.sharing import count_uses, is_lazy, operands_of, sure_sets
from dimwise.errors import InputError, LimitError
from dimwise.expr.limits import MAX_TEXT
from dimwise.expr.node import AND, BOOL, OR, PARTIAL, SYMBOL, WHERE, Expr
from dimwise.expr.precedence import (
    ADDITIVE,
    CONDITIONAL,
    CONJUNCTION,
    DISJUNCTION,
    MULTIPLICATIVE,
    NEGATION,
    PRIMARY,
)
from dimwise.expr.printer import Printer
from dimwise.expr.traversal import postorder

# Compilers recurse over syntax trees, so long chains are bracketed and deep text is cut up.
MAX_CHAIN: Final = 32
_MAX_NESTING: Final = 60
_SHORT_TEXT: Final = 32
"""Inside a branch, repeating this much text reads better than a conditional temporary."""

_OPEN: Final = 0
_FORM: Final = 1
_ENTER: Final = 2
_TAKE: Final = 3


@final
class Code:
    """Run `lines`; then each of `results` is the value of one expression."""

    def __init__(
        self, lines: list[str], results: list[str], names: dict[Expr, str], helpers: str
    ) -> None:
        self.lines = lines
        self.results = results
        self.names = names
        self.helpers = helpers

    @property
    def result(self) -> str:
        if len(self.results) != 1:
            raise InputError(f"this code has {len(self.results)} results: use .results")
        return self.results[0]

    def __str__(self) -> str:
        return "\n".join(self.lines + self.results)

    def __repr__(self) -> str:
        return f"Code(lines={self.lines!r}, results={self.results!r})"


@final
class Piece:
    """The text of one operand of `where`, `and` or `or`."""

    def __init__(self, text: str, precedence: int, nesting: int) -> None:
        self.text = text
        self.precedence = precedence
        self.nesting = nesting

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else "(" + self.text + ")"


@final
class _Branch:
    """Code that runs only if its parent does and `condition` has the value `wanted`."""

    def __init__(
        self, parent: _Branch | None, condition: Piece, sure: int, *, wanted: bool
    ) -> None:
        self.parent = parent
        self.condition = condition
        self.wanted = wanted
        self.sure = sure
        self.guard = ""
        self.printed: list[Expr] = []


class CodePrinter(Printer):
    """Prints Python's control flow. One printer prints one `Code`."""

    def __init__(self, names: Mapping[Any, str] | None, prefix: str, *, share: bool) -> None:
        super().__init__()
        if not prefix.isidentifier() or not prefix.isascii():
            raise InputError(f"{prefix[:80]!r} cannot begin a name: use letters, digits and _")
        self.given = {} if names is None else names
        self.prefix = prefix
        self.share = share
        self.names: dict[Expr, str] = {}
        self.lines: list[str] = []
        self.needed: set[str] = set()
        # The nodes that have text in the code, operands first. Used as an ordered set.
        self.printed: dict[Expr, None] = {}
        self._taken: set[str] = set()
        self._count = 0
        self._length = 0
        self._uses: dict[Expr, int] = {}
        self._nesting: dict[Expr, int] = {}
        self._tracked: list[Expr] = []
        self._sure: dict[Expr, int] = {}
        self._pieces: list[Piece] = []
        self._branch = _Branch(None, Piece("", PRIMARY, 0), 0, wanted=True)

    # What a language overrides, besides the forms.

    def safe_name(self, name: str) -> str:
        """`name`, changed if the language or the printed code has another use for it."""
        raise NotImplementedError

    def helpers(self) -> str:
        """The text that defines what is `needed`."""
        raise NotImplementedError

    def may_run_early(self, e: Expr) -> bool:
        """Whether `e` is harmless to compute where its branch is not taken."""
        return not e.flags & PARTIAL

    def repeated_operands(self, e: Expr) -> list[Expr]:
        """The operands that the form of `e` prints more than once."""
        return []

    def is_worth_naming(self, e: Expr) -> bool:
        return len(e.args) > 0

    def statement(self, name: str, sort: int, text: str) -> str:
        return f"{name} = {text}"

    def choice(self, condition: Piece, a: Piece, b: Piece) -> tuple[str, int]:
        test, chosen = condition.within(DISJUNCTION), a.within(DISJUNCTION)
        return f"{chosen} if {test} else {b.within(DISJUNCTION)}", CONDITIONAL

    def connective(self, op: int, pieces: list[Piece]) -> tuple[str, int]:
        text = (" and " if op == AND else " or ").join([p.within(NEGATION) for p in pieces])
        return text, CONJUNCTION if op == AND else DISJUNCTION

    def negated(self, text: str) -> str:
        """The opposite of a name or of bracketed text."""
        return "not " + text

    def lazy_form(self, e: Expr, pieces: list[Piece]) -> tuple[str, int]:
        if e.op == WHERE:
            return self.choice(pieces[0], pieces[1], pieces[2])
        return self.connective(e.op, pieces)

    # Forms

    def form(self, e: Expr) -> tuple[str, int]:
        if e.op != SYMBOL:
            return super().form(e)
        text = self.names[e]
        return text, PRIMARY if text.isidentifier() or _is_postfix(text) else 0

    def polynomial(self, terms: list[Expr], coefs: list[int], const: int) -> tuple[str, int]:
        if len(terms) <= MAX_CHAIN:
            return super().polynomial(terms, coefs, const)
        parts: list[str] = []
        for start in range(0, len(terms), MAX_CHAIN):
            end = start + MAX_CHAIN
            last = const if end >= len(terms) else 0
            parts.append(f"({super().polynomial(terms[start:end], coefs[start:end], last)[0]})")
        return chained(parts, " + "), ADDITIVE

    def product(self, e: Expr) -> tuple[str, int]:
        factors = sorted([self.operand(factor, PRIMARY) for factor in e.args])
        return chained(factors, "*"), MULTIPLICATIVE

    def applied(self, function: str, args: list[Expr]) -> tuple[str, int]:
        return function + "(" + ", ".join([self.texts[arg] for arg in args]) + ")", PRIMARY

    # The order of evaluation

    def code(self, roots: list[Expr]) -> Code:
        order = postorder(roots)
        self._name_symbols([node for node in order if node.op == SYMBOL])
        if self.share:
            self._plan(roots, order)
        for root in roots:
            self._branch.sure |= self._sure.get(root, 0)
        for node in self._members(self._branch.sure) + roots:
            self._print(node)
        return Code(self.lines, [self.texts[root] for root in roots], self.names, self.helpers())

    def _name_symbols(self, symbols: list[Expr]) -> None:
        symbols.sort(key=lambda symbol: (symbol.name, symbol.hash))
        for text in self.given.values():
            self._taken.update(
                "".join([c if c.isalnum() or c == "_" else " " for c in text]).split()
            )
        clashing: list[Expr] = []
        for symbol in symbols:
            given = self.given.get(symbol, self.given.get(symbol.name))
            if given is not None:
                self.names[symbol] = given
            elif symbol.name in self._taken or self.safe_name(symbol.name) != symbol.name:
                clashing.append(symbol)
            else:
                self.names[symbol] = symbol.name
                self._taken.add(symbol.name)
        for symbol in clashing:
            name = self.safe_name(symbol.name)
            while name in self._taken:
                name += "_"
            self.names[symbol] = name
            self._taken.add(name)

    def _plan(self, roots: list[Expr], order: list[Expr]) -> None:
        uses = self._uses = count_uses(roots, order)
        branches = False
        for node in order:
            branches = branches or is_lazy(node)
            for operand in self.repeated_operands(node):
                uses[operand] += 1
        if branches:
            self._tracked = [
                node
                for node in order
                if uses.get(node, 0) > 1 and node.args and not self.may_run_early(node)
            ]
        if self._tracked:
            self._sure = sure_sets(order, self._tracked)

    def _members(self, bits: int) -> list[Expr]:
        members: list[Expr] = []
        while bits != 0:
            position = bits.bit_length() - 1
            members.append(self._tracked[position])
            bits ^= 1 << position
        return members[::-1]

    def _print(self, root: Expr) -> None:
        stack = [(_OPEN, root, 0)]
        while stack:
            action, node, index = stack.pop()
            if action == _FORM:
                self._finish(node)
            elif action == _TAKE:
                self._take(node, index)
            elif action == _ENTER:
                stack.append((_OPEN, node.args[index], 0))
                for member in reversed(self._enter(node, index)):
                    stack.append((_OPEN, member, 0))
            elif node not in self.texts:
                stack.append((_FORM, node, 0))
                if is_lazy(node):
                    for position in range(len(node.args) - 1, 0, -1):
                        stack.append((_TAKE, node, position))
                        stack.append((_ENTER, node, position))
                    stack.append((_TAKE, node, 0))
                    stack.append((_OPEN, node.args[0], 0))
                else:
                    for operand in reversed(operands_of(node)):
                        stack.append((_OPEN, operand, 0))

    def _enter(self, node: Expr, index: int) -> list[Expr]:
        """Opens the branch of an operand, and gives the shared nodes to print first in it."""
        outer = self._branch
        is_else = node.op == WHERE and index == 2
        sure = self._sure.get(node.args[index], 0) | outer.sure
        condition = self._pieces[-2 if is_else else -1]
        self._branch = _Branch(outer, condition, sure, wanted=not is_else and node.op != OR)
        return self._members(sure ^ outer.sure)

    def _take(self, node: Expr, index: int) -> None:
        arg = node.args[index]
        self._pieces.append(Piece(self.texts[arg], self.precedences[arg], self._nesting[arg]))
        # The branch of an operand of `and` or `or` holds those of the later operands.
        if node.op == WHERE and index > 0:
            self._leave()
        elif index == len(node.args) - 1:
            for _ in range(index):
                self._leave()

    def _leave(self) -> None:
        for node in self._branch.printed:
            del self.texts[node]
        assert self._branch.parent is not None
        self._branch = self._branch.parent

    def _finish(self, node: Expr) -> None:
        operands = operands_of(node)
        nesting = 0
        if is_lazy(node):
            pieces = self._pieces[-len(operands) :]
            del self._pieces[-len(operands) :]
            text, precedence = self.lazy_form(node, pieces)
            for piece in pieces:
                nesting = max(nesting, piece.nesting)
        else:
            text, precedence = self.form(node)
            for operand in operands:
                nesting = max(nesting, self._nesting[operand])
        nesting += min(len(operands), MAX_CHAIN)
        if len(text) > MAX_TEXT or self._length > 20 * MAX_TEXT:
            raise LimitError(f"the code is too long; the limit is about {MAX_TEXT} characters")
        self._length += len(text) + 100
        local = self._branch.parent is not None and operands and not self.may_run_early(node)
        repeats = self._uses.get(node, 0) > 1 and self.is_worth_naming(node)
        if (repeats and (not local or len(text) > _SHORT_TEXT)) or (
            self.share and nesting > _MAX_NESTING
        ):
            guard = self._guard(self._branch) if local else ""
            text, precedence, nesting = self._assign(node.sort, text, precedence, guard), PRIMARY, 0
        self.printed[node] = None
        self.texts[node] = text
        self.precedences[node] = precedence
        self._nesting[node] = nesting
        if local:
            self._branch.printed.append(node)

    def _assign(self, sort: int, text: str, precedence: int, guard: str) -> str:
        name = ""
        while not name or name in self._taken or self.safe_name(name) != name:
            name = f"{self.prefix}{self._count}"
            self._count += 1
        if guard:
            test, value = Piece(guard, NEGATION, 0), Piece(text, precedence, 0)
            text = self.choice(test, value, Piece("0", PRIMARY, 0))[0]
        self.lines.append(self.statement(name, sort, text))
        return name

    def _guard(self, branch: _Branch) -> str:
        """Text that is true just when the branch is taken. Names the conditions that it needs."""
        pending: list[_Branch] = []
        while branch.parent is not None and not branch.guard:
            pending.append(branch)
            branch = branch.parent
        guard = branch.guard
        for inner in reversed(pending):
            condition = inner.condition
            if guard or not condition.text.isidentifier():
                condition.text = self._assign(BOOL, condition.text, condition.precedence, guard)
                condition.precedence, condition.nesting = PRIMARY, 0
            if inner.wanted:
                guard = condition.text
            elif guard:
                guard = self._assign(BOOL, self.negated(condition.text), NEGATION, guard)
            else:
                guard = self.negated(condition.text)
            inner.guard = guard
        return guard


def chained(parts: list[str], sign: str) -> str:
    """The parts joined by an associative operator, in brackets where the chain would be long."""
    while len(parts) > MAX_CHAIN:
        starts = range(0, len(parts), MAX_CHAIN)
        parts = ["(" + sign.join(parts[start : start + MAX_CHAIN]) + ")" for start in starts]
    return sign.join(parts)


def folded(function: str, parts: list[str]) -> str:
    """An associative function of two arguments applied to all the parts, as a balanced tree."""
    if len(parts) == 1:
        return parts[0]
    half = (len(parts) + 1) // 2
    return f"{function}({folded(function, parts[:half])}, {folded(function, parts[half:])})"


def _is_postfix(text: str) -> bool:
    """Whether text such as `x.size(0)` or `sizes[i + 1]` can be an operand without brackets."""
    depth = 0
    for character in text:
        if character in "([":
            depth += 1
        elif character in ")]":
            depth -= 1
        elif depth == 0 and not character.isalnum() and character not in "._":
            return False
    return text[:1].isalpha() or text[:1] == "_"
