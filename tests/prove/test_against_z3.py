"""Answers hold over all the integers, not just at the points that other tests try."""

import ast
import operator

import z3

from support.random_cases import NAMES, World, fuzz, integer, parsed, predicate

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.USub: operator.neg,
    ast.Not: z3.Not,
    ast.And: z3.And,
    ast.Or: z3.Or,
    "min": lambda a, b: z3.If(a < b, a, b),
    "max": lambda a, b: z3.If(a > b, a, b),
    "abs": lambda a: z3.If(a < 0, -a, a),
}


def translate(node, solver):
    """The Z3 term for Python syntax; adds to the solver that no divisor is 0."""
    if isinstance(node, ast.Constant):
        return z3.IntVal(node.value)
    if isinstance(node, ast.Name):
        return z3.Int(node.id)
    if isinstance(node, ast.Call):
        return OPERATORS[node.func.id](*(translate(arg, solver) for arg in node.args))
    args = [translate(n, solver) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
    if isinstance(node, ast.IfExp):
        return z3.If(*args)
    kind = type(node.ops[0] if isinstance(node, ast.Compare) else node.op)
    if kind in OPERATORS:
        return OPERATORS[kind](*args)
    x, d = args
    solver.add(d != 0)
    quotient = z3.If(d > 0, x / d, -x / -d)
    return quotient if kind is ast.FloorDiv else x - d * quotient


def assert_impossible(world, text):
    solver = z3.Solver()
    solver.set(rlimit=100_000)
    for name in NAMES:
        low, high = world.ranges[name]
        solver.add(low is None or z3.Int(name) >= low, high is None or z3.Int(name) <= high)
    for part in [*world.facts, text]:
        solver.add(translate(ast.parse(part, mode="eval").body, solver))
    assert solver.check() != z3.sat, solver.model()


@fuzz(200)
def test_decide(choices):
    world, text = World(choices, plain=True), predicate(choices, 2, plain=True)
    if (claim := parsed(text)) is not None and (answer := world.ctx.decide(claim)) is not None:
        assert_impossible(world, f"not {text}" if answer else text)


@fuzz(200)
def test_bounds(choices):
    world, text = World(choices, plain=True), integer(choices, 3, plain=True)
    if (e := parsed(text)) is not None:
        for sign, end in zip("<>", world.ctx.bounds(e)):
            if end is not None:
                assert_impossible(world, f"{text} {sign} {end}")
