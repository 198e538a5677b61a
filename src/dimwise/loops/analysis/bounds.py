"""Proves each access in range, finds an overrun, or guards the access with a check."""

from dataclasses import dataclass, field, replace
from typing import Literal

from dimwise.expr.logic import all_of, at_least, negation
from dimwise.expr.node import TRUE, Expr
from dimwise.index.context import Context
from dimwise.loops.analysis.accesses import depends_on_data, within
from dimwise.loops.analysis.scopes import (
    Branch,
    Frames,
    blocks_of,
    holds,
    inside,
    with_block,
)
from dimwise.loops.errors import circumstances
from dimwise.loops.ir import values
from dimwise.loops.ir.nodes import (
    Alloc,
    Apply,
    Block,
    Buffer,
    Check,
    Checked,
    Const,
    Load,
    Loop,
    Program,
    Statement,
    Store,
    Value,
)
from dimwise.loops.ir.printer import PythonPrinter
from dimwise.loops.ir.walk import with_operand
from dimwise.shapes.domain import defined


@dataclass(frozen=True)
class Finding:
    """The outcome for one access, divisor or shape. An overrun has `sizes` and `iteration`."""

    subject: str
    problem: str
    status: Literal["proved", "overrun", "unproved"]
    sizes: dict[str, int] = field(default_factory=dict)
    iteration: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.status != "overrun":
            return f"{self.subject}: {'proved safe' if self.status == 'proved' else 'not proved'}"
        return f"{self.subject} {self.problem}{circumstances(self.iteration, self.sizes)}"


class BoundsChecker:
    """`findings` has one entry for each access, and `body` checks those that are not proved."""

    def __init__(self, program: Program, ctx: Context) -> None:
        self.ctx = ctx
        self.sizes = [size.name for size in program.sizes]
        self.printer = PythonPrinter()
        self.findings: list[Finding] = []
        self.body = self._block(program.body, ())

    def _block(self, block: Block, frames: Frames) -> Block:
        result: list[Statement] = []
        for statement in block:
            if statement.operand is not None:
                checks: list[Check] = []
                value = self._value(statement.operand, frames, (), checks)
                statement = with_operand(statement, value)
                result += checks
            result += self._checks(statement, frames)
            for name, frame, inner in blocks_of(statement):
                with inside(self.ctx, frame) as live:
                    inner = self._block(inner, (*frames, frame)) if live else ()
                statement = with_block(statement, name, inner)
            result.append(statement)
        return tuple(result)

    def _value(self, value: Value, frames: Frames, guards: Frames, before: list[Check]) -> Value:
        """Adds the checks that always run to `before`. The others go into the value."""
        if isinstance(value, Apply):
            args = []
            for position, arg in enumerate(value.args):
                needs = values.guard(value, position)
                inner = guards if needs is None else (*guards, Branch(value.args[0], needs))
                args.append(self._value(arg, frames, inner, before))
            return value if tuple(args) == value.args else replace(value, args=tuple(args))
        if isinstance(value, Const):
            return value
        if isinstance(value, Load):
            checks = self._access(value.buffer, value.indices, frames, guards)
        else:
            checks = self._divisors((value.expr,), frames, guards)
        if checks and guards:
            return Checked.of(value, checks)
        before += checks
        return value

    def _checks(self, statement: Statement, frames: Frames) -> list[Check]:
        """In the order of evaluation, so that a check computes nothing that is itself unchecked."""
        checks: list[Check] = []
        if isinstance(statement, Store):
            checks += self._access(statement.buffer, statement.indices, frames, ())
        elif isinstance(statement, Loop):
            checks += self._divisors((statement.start, statement.stop), frames, ())
        elif isinstance(statement, Alloc) and statement.buffer.shape:
            shape = statement.buffer.shape
            checks += self._divisors(shape, frames, ())
            claim = all_of([at_least(extent, 0) for extent in shape])
            if not holds(self.ctx, claim):
                subject = f"the shape of {statement.buffer.name}"
                checks += self._require(claim, subject, "is negative", frames, ())
        return checks

    def _divisors(self, exprs: tuple[Expr, ...], frames: Frames, guards: Frames) -> list[Check]:
        checks = []
        for e in exprs:
            if (claim := defined(e)) is not TRUE:
                subject = self.printer.engine.text(e)
                checks += self._require(claim, subject, "divides by zero", frames, guards)
        return checks

    def _access(
        self, buffer: Buffer, indices: tuple[Expr, ...], frames: Frames, guards: Frames
    ) -> list[Check]:
        if not indices:
            return []
        checks = self._divisors(indices, frames, guards)
        claim, subject = within(indices, buffer.shape), self.printer.element(buffer, indices)
        return checks + self._require(claim, subject, "is out of range", frames, guards)

    def _require(
        self, claim: Expr, subject: str, problem: str, frames: Frames, guards: Frames
    ) -> list[Check]:
        ctx, point = self.ctx, None
        with inside(ctx, *guards) as live:
            if not live or holds(ctx, claim):
                self.findings.append(Finding(subject, problem, "proved"))
                return []
            if not depends_on_data((*frames, *guards), (claim,)):
                point = ctx.witness(negation(claim))
        if point is None:
            self.findings.append(Finding(subject, problem, "unproved"))
        else:
            sizes = {name: point.get(name, 0) for name in self.sizes}
            loops = [frame.var.name for frame in frames if isinstance(frame, Loop)]
            iteration = {name: point.get(name, 0) for name in loops}
            self.findings.append(Finding(subject, problem, "overrun", sizes, iteration))
        return [Check(claim, f"{subject} {problem}")]
