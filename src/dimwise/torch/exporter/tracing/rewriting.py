"""Rewrites a function's syntax tree so that the tracer can run each of its statements again.

A block becomes a loop over the indices that a `BlockRunner` yields, in the function's own frame:

    y = f(x)              for index in (block := runtime.enter_block(INFO, parent)):
    return y                  with block:
                                  if index == 0: y = f(x)
                                  if index == 1: block.leave(RETURN, y)

A jump only stops the runners. A conditional expression, the body of a lambda and the element of a
comprehension become thunks, and calls such as `len` and `range` ask the runtime for the callee.
"""

import ast
from typing import Any

from dimwise.torch.exporter.tracing import runtime
from dimwise.torch.exporter.tracing.blocks import DELETE_INDEX, BlockInfo, BlockKind, Jump
from dimwise.torch.exporter.tracing.builtins import REPLACED_NAMES
from dimwise.torch.exporter.tracing.plan import Site
from dimwise.torch.exporter.tracing.variables import (
    NESTED_SCOPES,
    Liveness,
    Names,
    analyze_function,
    list_reads,
    list_writes,
    walk_scope,
)

_FRAME_READERS = {"locals", "vars", "eval", "exec", "dir"}
_SCOPE_BOUND = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
_EXHAUSTING_CALLEES = frozenset("sum list tuple set dict sorted min max prod extend join".split())
_JUMPS = {ast.Break: Jump.BREAK, ast.Continue: Jump.CONTINUE, ast.Return: Jump.RETURN}


def can_rewrite(function: ast.FunctionDef | ast.Lambda) -> bool:
    """Returns whether the rewritten `function` would behave as the original."""
    body = function.body if isinstance(function.body, list) else [function.body]
    names = (n.id for line in body for n in ast.walk(line) if isinstance(n, ast.Name))
    if any(name.startswith("__") and not name.endswith("__") for name in names):
        return False  # a class mangles it, so the frame has it under another name
    for node in (node for line in body for node in walk_scope(line)):
        if isinstance(node, (ast.Yield, ast.YieldFrom, ast.TryStar)):
            return False
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _FRAME_READERS:
            if not node.args or getattr(node.func, "id", "") in ("eval", "exec"):
                return False
        if any(
            type(n) in _JUMPS for line in getattr(node, "finalbody", ()) for n in walk_scope(line)
        ):
            return False
    return True


def _can_be_thunk(node: ast.AST) -> bool:
    """Returns whether the expression `node` means the same inside a lambda."""
    return not any(
        isinstance(n, _SCOPE_BOUND) or getattr(n, "id", "") == "super" for n in ast.walk(node)
    )


def _list_exhausted_operands(node: ast.AST) -> list[ast.expr]:
    """Returns the operands that `node` iterates to their end as soon as they are evaluated."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [operand, *_]):
            return [operand] * (name in _EXHAUSTING_CALLEES)
        case ast.Starred(operand) | ast.AugAssign(value=operand):
            return [operand]
    return []


def _load(name: str) -> ast.Name:
    """Returns a read of the variable `name`."""
    return ast.Name(name, ast.Load())


def _call_method(owner: ast.expr, name: str, *args: ast.expr) -> ast.Call:
    """Returns the call of the method `name` of `owner` with `args`."""
    return ast.Call(ast.Attribute(owner, name, ast.Load()), list(args), [])


def _create_lambda(body: ast.expr, *parameters: str) -> ast.Lambda:
    """Returns a lambda of `parameters` that evaluates `body`."""
    return ast.copy_location(
        ast.Lambda(ast.arguments(args=[*map(ast.arg, parameters)]), body), body
    )


class FunctionRewriter(ast.NodeTransformer):
    """Rewrites one function or lambda in place. The functions that it defines stay as they are."""

    def __init__(self) -> None:
        """Starts with no constants."""
        self.constants: dict[str, Any] = {}
        """The object for each placeholder string, which replaces it in the compiled code."""
        self._liveness = Liveness()
        self._locals: Names = frozenset()
        self._depth = 0
        self._jump_live: Names = frozenset()
        self._held_names: Names = frozenset()
        self._exhausted: set[ast.expr] = set()
        """A generator expression is lazy, so only one of these may become a loop where it is."""

    def _embed(self, value: Any) -> ast.Constant:
        """Returns a constant that evaluates to the object `value`."""
        self.constants[key := f"<dimwise {len(self.constants)}>"] = value
        return ast.Constant(key)

    def _call_runtime(self, name: str, *args: ast.expr) -> ast.Call:
        """Returns the call of the function `name` of `runtime` with `args`."""
        return _call_method(self._embed(runtime), name, *args)

    def rewrite_function(
        self, function: ast.FunctionDef | ast.Lambda, local_names: Names, shared: Names
    ) -> None:
        """Rewrites `function`, whose variables are `local_names`, and `shared` with outer ones."""
        if isinstance(function, ast.Lambda):
            function.body = self._wrap_expression(self.visit(function.body))
        else:
            function.body.append(ast.copy_location(ast.Return(None), function.body[-1]))
            self._liveness = analyze_function(function, shared)
            parameters = [
                *function.args.posonlyargs,
                *function.args.args,
                *function.args.kwonlyargs,
            ]
            self._held_names = frozenset(parameter.arg for parameter in parameters)
            self._locals = list_writes(*function.body) & local_names
            result = ast.Return(_call_method(_load("<block1>"), "get_result"))
            function.body = [
                *self._rewrite_block(function.body),
                ast.copy_location(result, function.body[-1]),
            ]
        ast.fix_missing_locations(function)

    # Expressions

    def _wrap_expression(self, node: ast.expr) -> ast.expr:
        """Returns the expression `node` as a region."""
        if not _can_be_thunk(node):
            return node
        call = self._call_runtime(
            "evaluate_region", self._embed(Site(object())), _create_lambda(node)
        )
        return ast.copy_location(call, node)

    def visit(self, node: ast.AST) -> Any:
        """Returns the rewritten `node`."""
        if isinstance(node, NESTED_SCOPES):
            return node
        self._exhausted.update(_list_exhausted_operands(node))
        self.generic_visit(node)
        match node:
            case ast.IfExp():
                return self._wrap_expression(node)
            case ast.Call(ast.Name("isinstance"), [ast.expr() as value, classes]) if not isinstance(
                value, ast.Starred
            ):
                node.args = [self._call_runtime("get_type_witness", value), classes]
            case ast.Call(callee) if (
                getattr(callee, "attr", getattr(callee, "id", "")) in REPLACED_NAMES
            ):
                node.func = ast.copy_location(self._call_runtime("resolve_callee", callee), callee)
            case ast.Subscript(
                container, ast.Name() | ast.Subscript() | ast.Call() as index, ast.Load()
            ):
                return ast.copy_location(self._call_runtime("get_item", container, index), node)
            case ast.List(items, ast.Load()) | ast.Tuple(items, ast.Load()):
                if any(isinstance(item, ast.Starred) for item in items) and not any(
                    isinstance(i, ast.Slice) for i in items
                ):
                    groups = [
                        self._call_runtime("unpack_items", i.value)
                        if isinstance(i, ast.Starred)
                        else ast.List([i], ast.Load())
                        for i in items
                    ]
                    kind = self._embed(list if isinstance(node, ast.List) else tuple)
                    return ast.copy_location(self._call_runtime("chain_items", kind, *groups), node)
            case ast.DictComp():
                node.value = self._wrap_expression(node.value)
            case ast.ListComp(generators=[first, *_]) | ast.GeneratorExp(generators=[first, *_]):
                node.elt = self._wrap_expression(node.elt)
                is_eager = isinstance(node, ast.ListComp) or node in self._exhausted
                if is_eager and _can_be_thunk(node) and not first.is_async:
                    iterable, first.iter = first.iter, _load("<items>")
                    site, function = self._embed(Site(object())), _create_lambda(node, "<items>")
                    return ast.copy_location(
                        self._call_runtime("map_items", site, function, iterable), node
                    )
        return node

    # Statements

    def _rewrite_block(
        self, body: list[ast.stmt], kind: BlockKind = BlockKind.PLAIN
    ) -> list[ast.stmt]:
        """Returns the loop that runs the statements `body`, a block of `kind`."""
        if not body:
            return []
        info = BlockInfo(
            kind,
            self._liveness.blocks[id(body)],
            self._liveness.handlers[id(body)],
            self._jump_live,
            [list_reads(line) | list_writes(line) for line in body],
            [isinstance(line, (ast.For, ast.While)) for line in body],
            self._held_names,
        )
        parent = _load(f"<block{self._depth}>") if self._depth else ast.Constant(None)
        self._depth += 1
        block, index = f"<block{self._depth}>", f"<index{self._depth}>"
        unbound = ast.Attribute(_load(block), "unbound_names", ast.Load())
        deletions: list[ast.stmt] = [
            ast.If(
                ast.Compare(ast.Constant(name), [ast.In()], [unbound]),
                [ast.Delete([ast.Name(name, ast.Del())])],
            )
            for name in sorted(self._locals)
        ]
        cases = []
        for number, line in enumerate(body):
            headers = [
                *getattr(line, "items", ()),
                *(getattr(line, k, None) for k in ("iter", "target") if isinstance(line, ast.For)),
            ]
            self._held_names |= list_reads(*headers) | list_writes(*headers)
            cases.append((number, [self._rewrite_statement(line, block)]))
            self._held_names = info.held_names
        self._depth -= 1
        dispatch: list[ast.stmt] = [
            ast.If(ast.Compare(_load(index), [ast.Eq()], [ast.Constant(number)]), lines)
            for number, lines in [*cases, (DELETE_INDEX, deletions or [ast.Pass()])]
        ]
        runner = ast.NamedExpr(
            ast.Name(block, ast.Store()),
            self._call_runtime("enter_block", self._embed(info), parent),
        )
        loop = ast.For(
            ast.Name(index, ast.Store()), runner, [ast.With([ast.withitem(_load(block))], dispatch)]
        )
        return [ast.copy_location(loop, body[0])]

    def _rewrite_statement(self, node: Any, block: str) -> ast.stmt:
        """Returns the rewritten statement `node`, whose runner is the variable `block`."""
        if type(node) in _JUMPS:
            value = self.visit(getattr(node, "value", None) or ast.Constant(None))
            jump = _call_method(_load(block), "leave_block", self._embed(_JUMPS[type(node)]), value)
            return ast.copy_location(ast.Expr(jump), node)
        if isinstance(node, (ast.For, ast.While)):
            return self._rewrite_loop(node, block)
        if not isinstance(node, (ast.If, ast.With, ast.Try, ast.Match)):
            statement: ast.stmt = self.visit(node)
            return statement
        for owner in [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]:
            for name, value in ast.iter_fields(owner):
                if name in ("body", "orelse", "finalbody"):
                    kind = BlockKind.FINALLY if name == "finalbody" else BlockKind.PLAIN
                    setattr(owner, name, self._rewrite_block(value, kind))
                elif name in ("test", "subject"):
                    setattr(owner, name, self.visit(value))
        return node

    def _rewrite_loop(self, node: ast.For | ast.While, block: str) -> ast.stmt:
        """Returns the loop `node` over an iterator of the runner `block`."""
        exit_live, outer = self._liveness.loop_exits[node], self._jump_live
        head_live = self._liveness.blocks[id(node.body)][-1]
        targets = list_writes(getattr(node, "target", None))
        carried = self._liveness.blocks[id(node.body)][0] - targets | list_reads(
            getattr(node, "test", None)
        )
        names = self._embed(
            (list_reads(node) | list_writes(node), carried, exit_live, targets, bool(node.orelse))
        )
        orelse, self._jump_live = self._rewrite_block(node.orelse), head_live
        body = self._rewrite_block(node.body, BlockKind.LOOP_BODY)
        if isinstance(node, ast.For):
            target, iterable = (
                node.target,
                self._call_runtime("iterate_loop", _load(block), names, self.visit(node.iter)),
            )
        else:
            setter = _call_method(_load(f"<block{self._depth + 1}>"), "set_loop_test", node.test)
            test: list[ast.stmt] = [
                ast.copy_location(ast.Expr(ast.copy_location(setter, node.test)), node.test)
            ]
            self._liveness.blocks[id(test)] = [head_live | carried] * 2
            self._liveness.handlers[id(test)] = self._liveness.handlers[id(node.body)]
            target, iterable = (
                ast.Name("<step>", ast.Store()),
                self._call_runtime("repeat_loop", _load(block), names),
            )
            body = [ast.If(_load("<step>"), body, self._rewrite_block(test, BlockKind.LOOP_TEST))]
        self._jump_live = outer
        header = node.iter if isinstance(node, ast.For) else node.test
        return ast.copy_location(
            ast.For(target, ast.copy_location(iterable, header), body, orelse), node
        )
