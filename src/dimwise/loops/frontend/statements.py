"""Reads a function's syntax tree as a program. Nothing is executed."""

import ast
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from dimwise.errors import DimwiseError, LimitError, ParseError
from dimwise.expr.division import ceildiv
from dimwise.expr.node import CONST, ONE, TRUE, ZERO, Expr
from dimwise.expr.polynomial import add, scale, subtract
from dimwise.expr.symbols import symbol
from dimwise.expr.traversal import symbols_of
from dimwise.loops.frontend.expressions import (
    OPERATORS,
    TYPES,
    ExpressionReader,
    Globals,
    elements,
    quote,
)
from dimwise.loops.frontend.mixed import NEVER, Plain, either
from dimwise.loops.ir import dtypes, values
from dimwise.loops.ir.dtypes import FLOATS, INT, DType
from dimwise.loops.ir.nodes import (
    Alloc,
    Block,
    Buffer,
    Const,
    If,
    Index,
    Let,
    Load,
    Loop,
    Program,
    Size,
    Statement,
    Store,
    Value,
)
from dimwise.loops.ir.walk import RESERVED, Names, is_long
from dimwise.loops.limits import MAX_DIMS, MAX_NESTING

_MARKS: Final = re.compile(r":\s*#\s*(parallel|vector|parallel, *vector)\s*$")
_ALLOCATORS: Final = ("empty", "zeros")
_TAKE_SIZES: Final = (*_ALLOCATORS, "range")


def read_function(function: ast.FunctionDef, lines: list[str], outside: Globals) -> Program:
    """`total = 0.0` takes its type from later lines, so those are read until the types settle."""
    types: dict[tuple[ast.stmt, str], DType] = {}
    plain: dict[tuple[ast.stmt, str], Plain] = {}
    while True:
        reader = _Reader(function, lines, outside, types, plain)
        try:
            program = reader.program()
            if not reader.retyped and not reader.widened:
                return program
        except DimwiseError as error:
            if not reader.retyped:
                kind = LimitError if isinstance(error, LimitError) else ParseError
                raise kind(f"line {reader.line}: {error}") from None
        if reader.retyped:
            plain.clear()


def _last_word(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _place(node: ast.stmt) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _always_assigned(block: list[ast.stmt]) -> list[str]:
    names = []
    for node in block:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            names.append(node.targets[0].id)
        elif isinstance(node, ast.If):
            others = set(_always_assigned(node.orelse))
            names += [name for name in _always_assigned(node.body) if name in others]
    return names


class _Reader(ExpressionReader):
    def __init__(
        self,
        function: ast.FunctionDef,
        lines: list[str],
        outside: Globals,
        types: dict[tuple[ast.stmt, str], DType],
        plain: dict[tuple[ast.stmt, str], Plain],
    ) -> None:
        self.assignments: dict[str, list[tuple[int, int]]] = {}
        self.last_mentions: dict[str, tuple[int, int]] = {}
        self.index_names: set[str] = set()
        self._scan(function)
        for places in self.assignments.values():
            places.sort()
        self.params = [arg.arg for arg in function.args.posonlyargs + function.args.args]
        super().__init__(outside, Names({*self.assignments, *self.params}))
        self.function = function
        self.lines = lines
        self.line = function.lineno
        self.types = types
        self.retyped = False
        # The Python integers that each variable may hold anywhere, and that some are known to hold
        # here. Like types, the first may widen after a line has relied on them.
        self.plain = plain
        self.plain_here: dict[str, Plain] = {}
        self.relied_on: set[tuple[ast.stmt, str]] = set()
        self.widened = False
        self.facts: list[Expr] = []
        self.sizes: set[Expr] = set()
        self.nesting = 0
        # The statement that declares each variable that is in scope, assigned yet or not.
        self.variables: dict[str, tuple[ast.stmt, Buffer]] = {}
        # The last statement of the block that first assigns a variable.
        self.homes: dict[Buffer, ast.stmt] = {}
        self.declared: set[str] = set()
        self.loop_names: set[str] = set()

    def _scan(self, function: ast.FunctionDef) -> None:
        """Notes where each name is assigned and last mentioned, and which ones index."""
        stack: list[tuple[object, bool]] = [(node, False) for node in function.body]
        while stack:
            node, indexes = stack.pop()
            if isinstance(node, ast.Name):
                place = node.lineno, node.col_offset
                if isinstance(node.ctx, ast.Store):
                    self.assignments.setdefault(node.id, []).append(place)
                if place > self.last_mentions.get(node.id, (0, 0)):
                    self.last_mentions[node.id] = place
                if indexes:
                    self.index_names.add(node.id)
            elif isinstance(node, ast.Subscript):
                stack += (node.value, indexes), (node.slice, True)
            elif isinstance(node, list):
                stack += [(item, indexes) for item in node]
            elif isinstance(node, (ast.expr, ast.stmt)):
                indexes |= isinstance(node, ast.Call) and _last_word(node.func) in _TAKE_SIZES
                stack += [(getattr(node, field), indexes) for field in node._fields]

    def program(self) -> Program:
        function, spec = self.function, self.function.args
        if spec.vararg or spec.kwarg or spec.kwonlyargs or spec.defaults:
            raise ParseError("a kernel's parameters are positional, and have no defaults")
        if len(set(self.params)) < len(self.params):
            raise ParseError("two parameters have the same name")
        for name in sorted(RESERVED.intersection([function.name, *self.params])):
            raise ParseError(f"{name} is a function or type that kernels use: choose another name")
        args = spec.posonlyargs + spec.args
        annotations = {arg.arg: self._annotation(arg) for arg in args}
        params: dict[str, Size | Buffer] = {}
        for name, node in annotations.items():
            word = _last_word(node)
            if word in ("size", "int"):
                params[name] = Size(symbol(name), word == "int")
                self.scope[name] = Index(symbol(name))
                self.sizes.add(symbol(name))
        buffers = {n: self._parameter(n, a) for n, a in annotations.items() if n not in params}
        params.update(buffers)
        self.scope.update(buffers)
        body = self.block(function.body)
        ordered = tuple(params[name] for name in self.params)
        return Program(function.name, ordered, tuple(self.facts), body)

    def _annotation(self, arg: ast.arg) -> ast.expr:
        node = arg.annotation
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            try:
                node = ast.parse(node.value.strip(), mode="eval").body
            except SyntaxError, ValueError:
                node = None
        if node is None:
            raise ParseError(f"{arg.arg} needs a type, such as size, f32 or f32[n, m]")
        return node

    def _parameter(self, name: str, node: ast.expr) -> Buffer:
        strides = None
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr == "strides" and not node.keywords:
                strides, node = self._shape(node.args), node.func.value
        if not isinstance(node, ast.Subscript):
            if strides is not None:
                raise ParseError(f"{name} has strides but no shape")
            return Buffer(name, self._dtype(node), scalar=True)
        shape = self._shape(elements(node.slice))
        if strides is not None and len(strides) != len(shape):
            raise ParseError(f"{name} has {len(shape)} dimension(s) but {len(strides)} stride(s)")
        return Buffer(name, dtypes.strong(self._dtype(node.value)), shape, strides)

    def _dtype(self, node: ast.expr) -> DType:
        found = TYPES.get(self.library_name(node)[1])
        if found is None:
            raise ParseError(f"{quote(node)} is not a type: use f32, f64, i32, i64 or bool")
        return found

    def _shape(self, nodes: list[ast.expr]) -> tuple[Expr, ...]:
        if len(nodes) > MAX_DIMS:
            raise LimitError(f"an array has more than {MAX_DIMS} dimensions")
        shape = tuple(self.integer(node) for node in nodes)
        if self.pending:
            raise ParseError("a shape is made of sizes: name an integer from data with int() first")
        return shape

    @contextmanager
    def _nested(self, levels: int = 1) -> Iterator[None]:
        saved = self.scope.copy(), self.variables.copy()
        self.nesting += levels
        if self.nesting > MAX_NESTING:
            raise LimitError(f"statements are nested more than {MAX_NESTING} levels deep")
        yield
        self.nesting -= levels
        self.scope, self.variables = saved
        self.plain_here.clear()

    def block(self, nodes: list[ast.stmt]) -> Block:
        result: list[Statement] = []
        # Each `k = int(...)` opens a `Let` that holds the rest of the block.
        opened: list[tuple[int, Expr, Value]] = []
        with self._nested():
            for node in nodes:
                self.line = node.lineno
                for statement in self._statement(node, nodes[-1]):
                    if isinstance(statement, Let) and not statement.body:
                        opened.append((len(result), statement.var, statement.value))
                        self.nesting += 1
                    else:
                        result.append(statement)
                if self.nesting > MAX_NESTING:
                    raise LimitError(f"a block reads more than {MAX_NESTING} indices from data")
        self.nesting -= len(opened)
        for position, var, value in reversed(opened):
            result[position:] = [Let(var, value, tuple(result[position:]))]
        return tuple(result)

    def _take_pending(self) -> list[tuple[Expr, Value]]:
        pending, self.pending = self.pending, []
        if self.nesting + len(pending) > MAX_NESTING:
            raise LimitError(f"a statement reads more than {MAX_NESTING} indices from data")
        return pending

    @staticmethod
    def _after(pending: list[tuple[Expr, Value]], statement: Statement) -> Statement:
        for var, value in reversed(pending):
            statement = Let(var, value, (statement,))
        return statement

    def _statement(self, node: ast.stmt, last: ast.stmt) -> Block:
        if isinstance(node, ast.Assign) and len(node.targets) == 1:
            return self._assign(node, node.targets[0], last)
        if isinstance(node, ast.AugAssign) and type(node.op) in OPERATORS:
            old = self.value(node.target)
            new = self.mixed.apply(OPERATORS[type(node.op)], old, self.value(node.value))
            if isinstance(node.target, ast.Name):
                return self._reassign(node, node.target.id, new, last)
            assert isinstance(old, Load)
            return (self._after(self._take_pending(), Store(old.buffer, old.indices, new)),)
        if isinstance(node, ast.For) and not node.orelse:
            return (self._loop(node),)
        if isinstance(node, ast.If):
            return self._branch(node)
        if isinstance(node, ast.Assert):
            return self._assert(node)
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.Pass):
            return ()
        raise ParseError(f"a kernel cannot contain {quote(node)}")

    def _assert(self, node: ast.Assert) -> Block:
        fact = self.condition(node.test)
        at_top = node in self.function.body
        if not (at_top and isinstance(fact, Index) and self.sizes >= set(symbols_of(fact.expr))):
            raise ParseError("an assert stands outside loops and branches, and is about sizes")
        if fact.expr is not TRUE:
            self.facts.append(fact.expr)
        return ()

    def _own_name(self, name: str) -> str:
        """A name for a new variable, which differs from the source's if that is taken."""
        if name in self.declared or name in self.loop_names or name in RESERVED:
            return self.names.fresh(name)
        self.declared.add(name)
        return name

    def _assign(self, node: ast.Assign, target: ast.expr, last: ast.stmt) -> Block:
        if isinstance(target, ast.Subscript):
            value = self.value(node.value)
            store = Store(*self.element(target), value)
            return (self._after(self._take_pending(), store),)
        if not isinstance(target, ast.Name):
            raise ParseError(f"a kernel cannot assign to {quote(target)}")
        name, call = target.id, node.value
        if isinstance(call, ast.Call) and self.library_name(call.func)[1] in _ALLOCATORS:
            return self._temporary(name, call)
        value = self.value(node.value)
        if name in self.scope or name in self.variables:
            return self._reassign(node, name, value, last)
        places = self.assignments[name]
        later = bisect_right(places, _place(node))
        if later == len(places) or places[later] > _place(last):
            if isinstance(value, Const) or (isinstance(value, Index) and not is_long(value.expr)):
                self.scope[name] = value
                return tuple(Let(var, value, ()) for var, value in self._take_pending())
            if value.dtype is INT and name in self.index_names:
                var = symbol(self._own_name(name))
                self.scope[name] = Index(var)
                return tuple(Let(*pair, ()) for pair in [*self._take_pending(), (var, value)])
        return self._begin(node, name, value, last)

    def _begin(self, node: ast.stmt, name: str, value: Value, last: ast.stmt) -> Block:
        alloc = self._declare(node, name, value.dtype)
        self.homes[alloc.buffer] = last
        return alloc, self._update(name, value)

    def _reassign(self, node: ast.stmt, name: str, value: Value, last: ast.stmt) -> Block:
        """An integer that its own block replaces with a float stays an integer up to there."""
        old = self.variables[name][1] if name in self.variables else None
        if old and old.dtype is INT and value.dtype in FLOATS and self.homes.get(old) is last:
            return self._begin(node, name, value, last)
        return (self._update(name, value),)

    def _declare(self, node: ast.stmt, name: str, dtype: DType) -> Alloc:
        dtype = self.types.setdefault((node, name), dtype)
        buffer = Buffer(self._own_name(name), dtype, scalar=True)
        self.variables[name] = node, buffer
        return Alloc(buffer)

    def variable(self, name: str, buffer: Buffer) -> Value:
        plain = self.plain_here.get(name)
        if plain is None and name in self.variables:
            key = self.variables[name][0], name
            self.relied_on.add(key)
            plain = self.plain.get(key)
        return self.mixed.note(Load(buffer, ()), plain or NEVER)

    def _update(self, name: str, value: Value) -> Statement:
        if name not in self.variables:
            raise ParseError(f"{name} is a parameter, array or loop variable, and cannot change")
        node, buffer = self.variables[name]
        dtype = dtypes.common(self.types.get((node, name), value.dtype), value.dtype)
        self.types[node, name] = dtype
        if dtype is not buffer.dtype:
            # This pass will be thrown away, but its later lines should see the new type.
            self.retyped = True
            object.__setattr__(buffer, "dtype", dtype)
        if dtype is not INT and not self.retyped:
            self.mixed.check_kept(name, value, dtype)
            before = self.plain.get((node, name), NEVER)
            self.plain_here[name] = self.mixed.plain(value)
            after = self.plain[node, name] = either(before, self.plain_here[name])
            self.widened |= after != before and (node, name) in self.relied_on
        self.scope[name] = buffer
        return self._after(self._take_pending(), values.store(buffer, (), value))

    def _temporary(self, name: str, call: ast.Call) -> Block:
        args = call.args + [word.value for word in call.keywords if word.arg == "dtype"]
        if not call.args or len(args) > 2 or len(args) != len(call.args) + len(call.keywords):
            raise ParseError("a temporary is made with empty(shape, dtype) or zeros(shape, dtype)")
        if name in self.scope or name in self.variables:
            raise ParseError(f"{name} is in use: give the new array a name of its own")
        shape = self._shape(args[0].elts if isinstance(args[0], ast.List) else elements(args[0]))
        dtype = dtypes.strong(self._dtype(args[1])) if len(args) == 2 else dtypes.F64
        buffer = self.scope[name] = Buffer(self._own_name(name), dtype, shape)
        if self.library_name(call.func)[1] == "empty":
            return (Alloc(buffer),)
        counters = tuple(self.names.symbol(f"z{dim}") for dim in range(len(shape)))
        fill: Statement = Store(buffer, counters, Index(ZERO))
        for var, extent in reversed(list(zip(counters, shape))):
            fill = Loop(var, ZERO, extent, (fill,))
        return Alloc(buffer), fill

    def _branch(self, node: ast.If) -> Block:
        condition = self.condition(node.test)
        pending = self._take_pending()
        # A variable that both branches assign lives on after them.
        shared = [
            name
            for name in dict.fromkeys(_always_assigned([node]))
            if name not in self.scope
            and name not in self.variables
            and self._mentioned_after(name, node)
        ]
        allocs = []
        for name in shared:
            typed = (node, name) in self.types
            allocs.append(self._declare(node, name, dtypes.F64))
            if not typed:
                del self.types[node, name]
        with self._nested(len(pending)):
            branch = If(condition, self.block(node.body), self.block(node.orelse))
        self.scope.update({name: self.variables[name][1] for name in shared})
        return *allocs, self._after(pending, branch)

    def _mentioned_after(self, name: str, node: ast.stmt) -> bool:
        return self.last_mentions.get(name, (0, 0)) > _place(node)

    def _loop(self, node: ast.For) -> Statement:
        call = node.iter
        if not (
            isinstance(node.target, ast.Name)
            and isinstance(call, ast.Call)
            and self.library_name(call.func) == ("", "range")
            and 1 <= len(call.args) <= 3
            and not call.keywords
        ):
            raise ParseError("a loop has the form `for i in range(...)`")
        name = node.target.id
        if name in self.scope or name in self.variables:
            raise ParseError(f"{name} is in use: give the loop's variable a name of its own")
        ends = [self.integer(arg) for arg in call.args]
        start, stop, step = [*([ZERO, *ends] if len(ends) == 1 else ends), ONE][:3]
        if step.op != CONST or step.const == 0:
            raise ParseError("the step of a loop is a constant other than 0")
        pending = self._take_pending()
        taken = name in self.declared or name in RESERVED
        var = index = self.names.symbol(name) if taken else symbol(name)
        if step is not ONE:
            index = add(start, scale(var, step.const))
            start, stop = ZERO, ceildiv(subtract(stop, start), step)
        with self._nested(len(pending)):
            self.scope[name] = Index(index)
            self.loop_names.add(name)
            self.plain_here.clear()
            body = self.block(node.body)
        found = _MARKS.search(self.lines[(call.end_lineno or 1) - 1][-200:])
        marks = found[1] if found else ""
        loop = Loop(var, start, stop, body, "parallel" in marks, "vector" in marks)
        return self._after(pending, loop)
