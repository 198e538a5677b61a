"""Finds, in a function's syntax tree, the variables that are live before each statement."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

type Names = frozenset[str]
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
NESTED_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def list_reads(*nodes: ast.AST | None) -> Names:
    """Returns the variables that `nodes` may read or delete."""
    names: set[str] = set()
    for node in filter(None, nodes):
        if isinstance(node, ast.Name):
            names.update([node.id] * (not isinstance(node.ctx, ast.Store)))
            continue
        inner = list_reads(*ast.iter_child_nodes(node))
        if isinstance(node, _COMPREHENSIONS):
            inner -= list_writes(*(generator.target for generator in node.generators))
            inner |= list_reads(node.generators[0].iter)
        elif isinstance(node, ast.AugAssign):
            inner |= list_writes(node.target)
        names |= inner
    return frozenset(names)


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yields `node` and its descendants, without those of nested functions and comprehensions."""
    yield node
    if not isinstance(node, (*NESTED_SCOPES, *_COMPREHENSIONS)):
        for child in ast.iter_child_nodes(node):
            yield from walk_scope(child)


def list_writes(*nodes: ast.AST | None) -> Names:
    """Returns the variables that `nodes` assign or define."""
    parts = [part for node in filter(None, nodes) for part in walk_scope(node)]
    stored = [p.id for p in parts if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Store)]
    return frozenset(
        stored + [p.name for p in parts if isinstance(p, (ast.FunctionDef, ast.ClassDef))]
    )


@dataclass
class Liveness:
    """The result of a backward data-flow analysis of one function.

    A join deletes a variable that differs and is not live, so an error here raises in the model.
    """

    blocks: dict[int, list[Names]] = field(default_factory=dict)
    """By the id of a list of statements, the variables that are live before each and at its end."""
    loop_exits: dict[ast.AST, Names] = field(default_factory=dict)
    """The variables that are live after each loop, or in its `else`."""
    handlers: dict[int, Names] = field(default_factory=dict)
    """By the id of a list of statements, the variables that an enclosing `try` may read."""

    def analyze_block(
        self, body: list[ast.stmt], live: Names, jumps: tuple[Names, Names], handled: Names
    ) -> Names:
        """Returns the variables that are live before `body`, given those `live` after it.

        `jumps` has those at the targets of `break` and `continue`, and `handled` those of handlers.
        """
        sets = [live | handled]
        for statement in reversed(body):
            sets.append(self._analyze_statement(statement, sets[-1], jumps, handled) | handled)
        self.blocks[id(body)], self.handlers[id(body)] = sets[::-1], handled
        return sets[-1]

    def _analyze_statement(
        self, node: ast.stmt, live: Names, jumps: tuple[Names, Names], handled: Names
    ) -> Names:
        """As `analyze_block`, for the one statement `node`."""

        def analyze(body: list[ast.stmt], after: Names = live, extra: Names = frozenset()) -> Names:
            """Analyzes the nested `body`, with `after` live at its end and `extra` throughout."""
            return self.analyze_block(body, after, jumps, handled | extra)

        match node:
            case ast.Break() | ast.Continue():
                return jumps[isinstance(node, ast.Continue)]
            case ast.Return() | ast.Raise():
                return list_reads(node)
            case ast.If(test, body, orelse):
                return list_reads(test) | analyze(body) | analyze(orelse)
            case ast.For() | ast.While():
                self.loop_exits[node] = head = live | analyze(node.orelse)
                target = getattr(node, "target", None)
                head |= list_reads(target, getattr(node, "test", None))
                for _ in range(2):  # the second pass has the variables that one iteration passes on
                    head |= self.analyze_block(
                        node.body, head, (live, head), handled
                    ) - list_writes(target)
                return head | list_reads(getattr(node, "iter", None))
            case ast.Try(body, handlers, orelse, finalbody):
                after, cleanup = analyze(finalbody), list_reads(*finalbody)
                caught = cleanup.union(
                    *(analyze(h.body, after, cleanup) | list_reads(h.type) for h in handlers)
                )
                return analyze(body, analyze(orelse, after, cleanup), caught)
            case ast.With(items, body):  # Any context manager may suppress an error.
                return list_reads(*items) | analyze(body, live, live)
            case ast.Match(subject, cases):
                reads = list_reads(subject, *(c.guard for c in cases), *(c.pattern for c in cases))
                return reads.union(live, *(analyze(case.body) for case in cases))
            case ast.Assign(targets):
                return live - list_writes(*targets) | list_reads(node)
            case ast.AnnAssign(target, value=ast.expr()):
                return live - list_writes(target) | list_reads(node)
        return live | list_reads(node)


def analyze_function(function: ast.FunctionDef, shared: Names) -> Liveness:
    """Returns the liveness in `function`, whose `shared` variables are those of enclosing ones."""
    nested = [n for line in function.body for n in ast.walk(line) if isinstance(n, NESTED_SCOPES)]
    parameters = [{a.arg for a in ast.walk(n) if isinstance(a, ast.arg)} for n in nested]
    captured = shared.union(*(list_reads(n) - own for n, own in zip(nested, parameters)))
    liveness, empty = Liveness(), frozenset[str]()
    liveness.analyze_block(function.body, empty, (empty, empty), captured)
    return liveness
