"""Programs as C with OpenMP."""

from dataclasses import dataclass
from typing import Final, Literal

from dimwise.emit.c import c_name
from dimwise.errors import InputError
from dimwise.expr.division import floordiv
from dimwise.expr.logic import at_least, less
from dimwise.expr.node import CONST, ONE, PARTIAL, ZERO, Expr, constant
from dimwise.expr.polynomial import add, key_of, key_scale, multiply, product, scale, shift
from dimwise.expr.precedence import COMPARISON, SHIFT, UNARY
from dimwise.expr.printer import brief
from dimwise.loops.analysis.accesses import estimate
from dimwise.loops.analysis.bounds import BoundsChecker
from dimwise.loops.analysis.scopes import Branch, context_of
from dimwise.loops.backend.c_indices import IndexPrinter
from dimwise.loops.backend.c_values import TAKEN_NAMES, ValuePrinter, c_type
from dimwise.loops.backend.failures import Failure
from dimwise.loops.backend.magnitudes import Assumptions, Magnitudes, greatest, planned_sizes
from dimwise.loops.backend.tuning import tune
from dimwise.loops.errors import BoundsError
from dimwise.loops.ir.dtypes import BOOL, FLOATS, I64, itemsize
from dimwise.loops.ir.nodes import (
    Alloc,
    Block,
    Buffer,
    If,
    Let,
    Loop,
    Prefetch,
    Program,
    Size,
    Store,
)
from dimwise.loops.ir.values import assigned, cost
from dimwise.loops.ir.walk import (
    Names,
    allocated,
    binders,
    mentions_any,
    perfect_nest,
)
from dimwise.loops.limits import INT64

type Bounds = Literal["report", "check", "trust"]

# GCC would take `sqrt` for `pow(x, 0.5)` in vectors, and the two differ at -inf and -0.
_NO_POWER_RULES: Final = ("-fno-builtin-pow", "-fno-builtin-powf")
REQUIRED_FLAGS: Final = ("-std=c11", "-fwrapv", "-ffp-contract=off", *_NO_POWER_RULES)
_PACKED: Final = {"P": "void *", "d": "double", "q": "int64_t"}
_MAX_STACK_ELEMENTS: Final = 256
# With fewer operations than this, waking other threads costs more than it saves.
_MIN_PARALLEL_WORK: Final = 1_000_000
_MAX_REPEATED_STATEMENTS: Final = 40
_MAX_THREADED_EXTENT: Final = constant(1 << 32)
_UNKNOWN_EXTENT: Final = constant(32)

_HEAP: Final = """#include <stdlib.h>
static inline void dw_release(void *variable) { free(*(void **)variable); }
#define DW_SCOPED __attribute__((cleanup(dw_release)))"""


@dataclass(frozen=True, eq=False)
class CProgram:
    """The function in `text` takes the kernel's parameters, then room for a failure if one can be.

    `entry` defines a function that calls it. Its one argument, which Python passes much faster than
    many, holds the sizes, arrays, scalars and that room, as `struct` packs `entry_format`.
    """

    text: str
    entry: str
    entry_name: str
    entry_format: str
    failures: list[Failure]
    assumptions: Assumptions


def generate(program: Program, bounds: Bounds, sizes: dict[Expr, int] | None = None) -> CProgram:
    """Code whose assumptions hold at usual sizes, and at these."""
    if bounds not in ("report", "check", "trust"):
        raise InputError(f"bounds is 'report', 'check' or 'trust', not {bounds!r}")
    ctx = context_of(program)
    if bounds != "trust":
        checker = BoundsChecker(program, ctx)
        overruns = [str(finding) for finding in checker.findings if finding.status == "overrun"]
        if overruns and bounds == "report":
            raise BoundsError(
                "; ".join(list(dict.fromkeys(overruns))[:5])
                + ". Fix the index, or rule these sizes out with an assert"
            )
        program = program.with_body(checker.body)
    names = Names.of(program)
    planned = planned_sizes(sizes or {size.symbol: 0 for size in program.sizes})
    out = IndexPrinter(ctx, names, Magnitudes(planned), TAKEN_NAMES)
    return _Generator(program, out).run(tune(program.body, names))


def _preconditions(assumptions: Assumptions) -> str:
    """For those who build the text themselves, and so do without the checks before a call."""
    lines = [
        f"\n       {ascii(brief(bound))[1:-1]} < 2**{limit.bit_length() - 1}"
        for bound, limit in assumptions.limits.items()
    ]
    return "\n   The magnitudes of the sizes must satisfy:" + "".join(lines) if lines else ""


def _packing(param: Size | Buffer | None) -> str:
    if param is None or (isinstance(param, Buffer) and not param.scalar):
        return "P"
    return "d" if isinstance(param, Buffer) and param.dtype in FLOATS else "q"


def _is_on_heap(buffer: Buffer) -> bool:
    count = product(list(buffer.shape))
    return count.op != CONST or count.const > _MAX_STACK_ELEMENTS


def _work(block: Block, varying: set[Expr]) -> tuple[Expr, float]:
    """About how many operations the block takes: a count known beforehand, and a factor."""
    amounts: dict[Expr, float] = {ONE: 0}
    for statement in block:
        count, factor = _work(statement.inner, varying)
        factor += 1 + cost(statement.operand)
        if isinstance(statement, Loop):
            extent = statement.extent
            if extent.flags & PARTIAL or mentions_any(extent, varying):
                extent = _UNKNOWN_EXTENT
            if extent.op == CONST:
                factor *= extent.const
            else:
                count = multiply(count, key_of(extent) if key_scale(extent) == 1 else extent)
            factor = min(factor / statement.step, _MIN_PARALLEL_WORK)
        amounts[count] = amounts.get(count, 0) + factor
    return max(amounts.items(), key=lambda amount: estimate(amount[0]) * amount[1])


class _Generator:
    def __init__(self, program: Program, out: IndexPrinter) -> None:
        self.program = program
        self.out = out
        self.lines: list[str] = []
        self.depth = 1
        self.failures = out.failures
        # Whether a loop around this place has already chosen to use threads, or not to.
        self.is_parallel_settled = False
        self.labels = 0

    def run(self, body: Block) -> CProgram:
        params = [self._parameter(param, body) for param in self.program.params]
        self.block(body)
        if self.failures.all:
            params.append("int64_t *dw_fault")
        function = "dimwise_" + c_name(self.program.name)
        assumptions = self.out.magnitudes.assumptions
        text = (
            f"/* Generated by dimwise. Build with {' '.join(REQUIRED_FLAGS)} -fopenmp."
            f"{_preconditions(assumptions)} */\n"
            f"{self.out.prelude()}\nvoid {function}({', '.join(params) or 'void'}) {{\n"
        )
        text += "".join(line + "\n" for line in self.lines) + "}\n"
        return CProgram(text, *self._entry(function), self.failures.all, assumptions)

    def _entry(self, function: str) -> tuple[str, str, str]:
        name = "dw_entry_" + function
        buffers = sorted(self.program.buffers, key=lambda buffer: buffer.scalar)
        packed: list[Size | Buffer | None] = [*self.program.sizes, *buffers]
        room = [None] if self.failures.all else []
        codes = {param: _packing(param) for param in packed + room}
        places = {param: f"f{k}" for k, param in enumerate(codes)}
        fields = "".join(f"{_PACKED[code]} {places[param]}; " for param, code in codes.items())
        args = ", ".join(f"a.{places[param]}" for param in [*self.program.params, *room])
        unpack = f"struct {{ {fields}}} a; __builtin_memcpy(&a, packed, sizeof a);"
        text = f"\nvoid {name}(const void *packed) {{\n    {unpack}\n    {function}({args});\n}}\n"
        return text, name, "".join(codes.values()) + "0q"

    def _parameter(self, param: Size | Buffer, body: Block) -> str:
        name = self.out.name(param.name)
        if isinstance(param, Size):
            return f"int64_t {name}"
        if param.scalar:
            return f"{c_type(param.dtype)} {name}"
        is_written = any(param in statement.writes for statement in body)
        return f"{'' if is_written else 'const '}{c_type(param.dtype)} *restrict {name}"

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def open(self, text: str) -> None:
        self.line(f"{text} {{".lstrip())
        self.depth += 1

    def otherwise(self) -> None:
        self.depth -= 1
        self.open("} else")

    def close(self) -> None:
        self.depth -= 1
        self.line("}")

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Store):
                buffer = statement.buffer
                value = ValuePrinter(self.out).value(
                    assigned(statement.value, buffer.dtype), buffer.dtype
                )
                self.line(f"{self.out.element(buffer, statement.indices)} = {value};")
            elif isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, If):
                self._branch(statement)
            elif isinstance(statement, Let):
                self._let(statement, needs_braces=len(block) > 1)
            elif isinstance(statement, Alloc):
                self._alloc(statement.buffer)
            elif isinstance(statement, Prefetch):
                element = self.out.element(statement.buffer, statement.indices)
                self.line(f"__builtin_prefetch(&{element});")
            else:
                self.line(self.out.check(statement))

    def _alloc(self, buffer: Buffer) -> None:
        kind, name = c_type(buffer.dtype), self.out.name(buffer.name)
        count = product(list(buffer.shape))
        if buffer.scalar:
            self.line(f"{kind} {name} = 0;")
        elif not _is_on_heap(buffer):
            self.line(f"{kind} {name}[{max(1, count.const)}];")
        else:
            self.out.definitions["dw_release"] = _HEAP
            size = self.out.value(shift(scale(count, itemsize(buffer.dtype)), 1)).text
            self.line(f"DW_SCOPED {kind} *{name} = malloc({size});")
            stop = self.out.stop([(MemoryError, f"there is no memory for {buffer.name}")])
            self.line(f"if (!{name}) {stop}")

    def _let(self, let: Let, *, needs_braces: bool) -> None:
        if needs_braces:
            self.open("")
        printer = ValuePrinter(self.out)
        self.line(f"const int64_t {self.out.name(let.var.name)} = {printer.value(let.value, I64)};")
        self.out.magnitudes.define(let.var, printer.integers.bound(let.value))
        self.out.frames.append(let)
        self.block(let.body)
        self.out.frames.pop()
        if needs_braces:
            self.close()

    def _branch(self, branch: If) -> None:
        self.open(f"if ({ValuePrinter(self.out).value(branch.condition, BOOL)})")
        for outcome, block in ((True, branch.body), (False, branch.orelse)):
            if block and not outcome:
                self.otherwise()
            self.out.frames.append(Branch(branch.condition, outcome))
            self.block(block)
            self.out.frames.pop()
        self.close()

    def _loop(self, loop: Loop) -> None:
        header = self._header(loop)
        if header is None:
            self._far_loop(loop)
        else:
            self._scheduled(loop, header, "")

    def _scheduled(self, loop: Loop, header: str, opening: str) -> None:
        """With threads if it may have them and has enough work. `opening` begins each iteration."""
        if not loop.parallel or self.is_parallel_settled:
            self._serial(loop, header, opening)
            return
        count, factor = _work((loop,), binders((loop,)))
        test = at_least(count, int(_MIN_PARALLEL_WORK / max(factor, 0.01)))
        data = {frame.var for frame in self.out.frames if isinstance(frame, Let)}
        # Threads go on after a failure, so a wild extent from data would keep them busy for ever.
        is_wild = mentions_any(loop.extent, data)
        condition = self.out.heuristic(test)
        if is_wild:
            limit = self.out.value(less(loop.extent, _MAX_THREADED_EXTENT))
            condition = f"({condition}) && {limit.within(COMPARISON)}"
        # A region that is turned off still costs half a microsecond, so short loops come twice.
        if loop.length > _MAX_REPEATED_STATEMENTS and not is_wild:
            self._threaded(loop, header, f" if (parallel: {condition})", opening)
            return
        self.open(f"if ({condition})")
        self._threaded(loop, header, "", opening)
        self.otherwise()
        self.is_parallel_settled = True
        self._serial(loop, header, opening)
        self.is_parallel_settled = False
        self.close()

    def _header(self, loop: Loop) -> str | None:
        """None unless the ends, and the distance between them that OpenMP computes, fit 64 bits."""
        out = self.out
        start, stop = out.plain(loop.start), out.plain(loop.stop)
        if start is None or stop is None:
            return None
        if loop.start is not ZERO or loop.step > 1:
            span = add(out.magnitudes.of(loop.start), out.magnitudes.of(loop.stop))
            if not out.magnitudes.are_below([shift(span, loop.step)], INT64):
                return None
        name = out.name(loop.var.name)
        step = f"{name}++" if loop.step == 1 else f"{name} += {loop.step}"
        return f"for (int64_t {name} = {start.text}; {name} < {stop.within(SHIFT)}; {step})"

    def _far_loop(self, loop: Loop) -> None:
        """A loop whose ends may be any integers. It counts its rounds, which must fit 64 bits."""
        out, name = self.out, self.out.name(loop.var.name)
        rounds = floordiv(shift(loop.extent, loop.step - 1), constant(loop.step))
        self.open(f"if ({out.value(less(loop.start, loop.stop)).text})")
        if out.plain(loop.stop) is None:
            self.line(f"(void){out.value(shift(loop.stop, -1)).within(UNARY)}; /* must fit */")
        first, count, counter = (f"dw_{word}_{name}" for word in ("first", "rounds", "round"))
        self.line(f"const int64_t {first} = {out.value(loop.start).text};")
        self.line(f"const int64_t {count} = {out.value(rounds).text};")
        header = f"for (int64_t {counter} = 0; {counter} < {count}; {counter}++)"
        step = f"{loop.step}*" * (loop.step > 1)
        opening = f"const int64_t {name} = {first} + {step}{counter};"
        self._scheduled(loop, header, opening)
        self.close()

    def _enter(self, loop: Loop, header: str, opening: str = "") -> None:
        magnitudes = self.out.magnitudes
        magnitudes.define(loop.var, greatest([magnitudes.of(loop.start), magnitudes.of(loop.stop)]))
        self.out.frames.append(loop)
        self.open(header)
        if opening:
            self.line(opening)

    def _leave(self) -> None:
        self.out.frames.pop()
        self.close()

    def _body(self, loop: Loop) -> bool:
        """Prints it, and says whether it may stop the kernel."""
        before = len(self.failures.all)
        self.block(loop.body)
        return len(self.failures.all) > before

    def _pragma(self, position: int, text: str) -> None:
        """What a pragma may ask for is known only once the loop's body is printed."""
        self.lines.insert(position, "    " * self.depth + "#pragma omp " + text)

    def _serial(self, loop: Loop, header: str, opening: str) -> None:
        position = len(self.lines)
        self._enter(loop, header, opening)
        may_fail = self._body(loop)
        self._leave()
        if _suits_lanes(loop) and not may_fail:
            self._pragma(position, "simd")

    def _threaded(self, loop: Loop, header: str, condition: str, opening: str) -> None:
        position, nest = len(self.lines), [loop]
        self._enter(loop, header, opening)
        for inner in () if opening else _collapsible(loop)[1:]:
            if (inner_header := self._header(inner)) is None:
                break
            self._enter(inner, inner_header)
            nest.append(inner)
        # A thread cannot return, so a failure skips to the next iteration.
        self.labels += 1
        label, first = f"dw_next_{self.labels}", len(self.lines)
        self.is_parallel_settled, self.failures.escape = True, f"goto {label};"
        may_fail = self._body(nest[-1])
        self.is_parallel_settled, self.failures.escape = False, "return;"
        if may_fail:
            body = self.lines[first:]
            del self.lines[first:]
            self.line("{")
            self.lines += ["    " + line for line in body]
            self.line("}")
            self.line(f"{label}:;")
        for _ in nest:
            self._leave()
        lanes = " simd" * (_suits_lanes(loop) and not may_fail)
        clause = f" collapse({len(nest)})" if len(nest) > 1 else lanes
        self._pragma(position, f"parallel for{clause}{condition}")
        if may_fail:
            self.line("if (dw_fault[0]) return;")


def _suits_lanes(loop: Loop) -> bool:
    return loop.vector and all(buffer.scalar for buffer in allocated(loop.body))


def _collapsible(loop: Loop) -> list[Loop]:
    """The leading parallel loops of a nest whose ranges OpenMP can compute beforehand."""
    nest = [loop]
    for inner in perfect_nest(loop)[1:]:
        ends, outer = (inner.start, inner.stop), {each.var for each in nest}
        if not inner.parallel or any(e.flags & PARTIAL or mentions_any(e, outer) for e in ends):
            break
        nest.append(inner)
    return nest
