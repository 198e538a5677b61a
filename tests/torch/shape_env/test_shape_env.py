import copy
import math
import operator
import pickle
import random

import pytest
import sympy
import torch
from torch._dynamo.source import LocalSource
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    guard_or_false,
    guard_or_true,
    statically_known_true,
)
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from support.scale import SEED, cases
from support.torch_models import size

INTEGER_OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
INTEGER_OPERATIONS += [
    torch.sym_min,
    torch.sym_max,
    lambda a, b: abs(a) - b,
    lambda a, b: -a + (b & 3),
]
INTEGER_OPERATIONS += [lambda a, b: math.floor(a / 4) + math.ceil(b * 0.5)]
INTEGER_OPERATIONS += [lambda a, b: torch.sym_sum([a, b])]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.fixture
def env(plugin):
    return ShapeEnv()


def make_random_function(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        choice = rng.choice([0, 1, 2, 0, 1, None, None])
        number = rng.choice([2, 3, 4, 6, 12, -3, -1, 1])
        return lambda sizes: number if choice is None else sizes[choice]
    apply = rng.choice(INTEGER_OPERATIONS[:5] if rng.random() < 0.6 else INTEGER_OPERATIONS)
    left, right = make_random_function(rng, depth - 1), make_random_function(rng, depth - 1)
    return lambda sizes: apply(left(sizes), right(sizes))


def evaluate_branches(predicates, sizes):
    return [bool(compare(left(sizes), right(sizes))) for compare, left, right in predicates]


@pytest.mark.fuzz
def test_sizes_that_pass_the_guards_take_the_same_branches(plugin):
    rng, accepted_count = random.Random(SEED), 0
    for _ in range(cases(120)):
        env, hints = ShapeEnv(), [rng.randint(2, 9) for _ in range(3)]
        sizes = [size(env, name, hint) for name, hint in zip("abc", hints)]
        predicates = [
            (rng.choice(COMPARISONS), make_random_function(rng, 2), make_random_function(rng, 1))
            for _ in range(3)
        ]
        value = make_random_function(rng, 3)
        try:
            expected, _ = evaluate_branches(predicates, hints), value(hints)
        except ZeroDivisionError:
            continue
        result = value(sizes)
        assert evaluate_branches(predicates, sizes) == expected
        code = env.produce_guards_expression(sizes)
        sympy_form = pickle.loads(pickle.dumps(sympy.sympify(result)))
        for _ in range(30):
            other = [rng.choice([hint, rng.randint(2, 14)]) for hint in hints]
            try:
                if code and not env.evaluate_guards_expression(code, other):
                    continue
                actual, number = evaluate_branches(predicates, other), value(other)
            except ZeroDivisionError:
                continue
            assert actual == expected, (code, other)
            point = {s.node._expr: sympy.Integer(v) for s, v in zip(sizes, other)}
            assert sympy_form.xreplace(point).doit() == number, (sympy_form, point)
            accepted_count += other != hints
    assert accepted_count > 100


def test_proved_predicate_adds_no_guard(env):
    n = size(env, "n", 20)
    assert n // 2 + (n + 1) // 2 == n
    assert n % 8 == 4
    assert n % 4 == 0
    assert not n % 2
    assert len(env.guards) == 1


def test_guard_is_not_used_to_eliminate_itself(env):
    n, m = size(env, "n", 16), size(env, "m", 20)
    assert n % 8 == 0 and n // 8 * 8 == n and torch.sym_max(1, m - n) == m - n
    code = env.produce_guards_expression([n, m])
    assert env.evaluate_guards_expression(code, [8, 9])
    assert not env.evaluate_guards_expression(code, [12, 20])
    assert not env.evaluate_guards_expression(code, [16, 16])


def test_suppressed_guard_adds_no_fact(env):
    n = size(env, "n", 20)
    with env.suppress_guards():
        assert n > 10
    assert not env.guards and not statically_known_true(n > 10)
    assert n > 10
    assert len(env.guards) == 1


def test_new_facts_decide_previously_unknown_queries(env):
    u = env.create_unbacked_symint()
    positive = u > 0
    assert not guard_or_false(positive) and guard_or_true(positive)
    torch._check(u >= 5)
    assert guard_or_false(positive) and not guard_or_true(u == 2)


def test_irrelevant_unbacked_symbol_is_eliminated_from_a_guard(env):
    n, u = size(env, "n", 20), env.create_unbacked_symint()
    torch._check(u >= 0)
    assert guard_or_false((u >= 0) & (n > 10))
    assert [guard.expr.free_symbols for guard in env.guards] == [{n.node.expr}]


def test_replacements_apply_to_expr_but_not_to_the_raw_form(env):
    n, m = size(env, "n", 6), size(env, "m", 6)
    area, quotient = n * m, n // 2 // (m - 9)
    raw = area.node._expr
    assert n == m
    assert area.node._expr == raw and area.node.expr == n.node.expr**2
    assert m == 6
    assert area.node.maybe_as_int() == 36 and quotient.node.expr == -1


def test_replacements_apply_to_facts(env):
    n, u, v = size(env, "n", 6), env.create_unbacked_symint(), env.create_unbacked_symint()
    torch._check(u < v)
    assert not statically_known_true(n < v)
    torch._check(u == n)
    assert statically_known_true(n < v)


def test_retracted_fact_is_not_used(env):
    n = size(env, "n", 16)
    predicate, half = n % 8 == 0, n // 2
    with env.patch_source_specialization(LocalSource("n"), lambda x: x == 16):
        assert statically_known_true(predicate) and half.node.maybe_as_int() == 8
        assert predicate
    assert not statically_known_true(predicate) and half.node.maybe_as_int() is None
    assert predicate
    assert len(env.guards) == 1


def test_direct_writes_to_ranges_are_observed(env):
    n = size(env, "n", 16)
    small = n < 100
    assert not statically_known_true(small)
    env.var_to_range[n.node.expr] &= ValueRanges(0, 64)
    assert statically_known_true(small)
    env.var_to_range[n.node.expr] = ValueRanges(2, int_oo)
    assert not statically_known_true(small)


def test_an_implied_check_still_narrows_the_range(env):
    u, v = env.create_unbacked_symint(), env.create_unbacked_symint()
    torch._check(u <= v)
    torch._check(v <= 100)
    torch._check(u <= 100)
    assert env.var_to_range[u.node.expr].upper == 100
    assert env.bound_sympy((v - v % 8).node.expr).upper == 96


def test_options_of_static_evaluation(env):
    n, u = size(env, "n", 16), env.create_unbacked_symint()
    assert n % 8 == 0
    s, d, evaluate = n.node.expr, u.node.expr, env._maybe_evaluate_static
    even = (n % 2 == 0).node.expr
    assert evaluate(even) is sympy.true and evaluate(even, axioms=()) is None
    assert evaluate(d > 3, axioms=(d > s + 1,)) is sympy.true and evaluate(d > 3) is None
    assert evaluate(s < 9, axioms=(), var_to_range=((s, ValueRanges(2, 8)),)) is sympy.true
    assert evaluate(s + 1, compute_hint=True) == 17 and evaluate(s + 1) is None
    assert evaluate(d > s, unbacked_only=True).free_symbols == {d, s}
    assert evaluate((n % 4).node.expr) == 0
    evaluate.cache_clear()


def test_truncation_is_division_for_sizes_only(env):
    n, u = size(env, "n", 7), env.create_unbacked_symint()
    assert statically_known_true(torch.sym_int(n / 2) == n // 2)
    assert not statically_known_true(torch.sym_int(u / 2) == u // 2)
    torch._check(u >= 0)
    assert not statically_known_true(torch.sym_int(u / 2) == u // 2)
    assert torch.sym_int(u / 2) == u // 2
    assert env.var_to_range[u.node.expr].upper == 2**48


def test_float_symbols_are_guarded_and_checked(env):
    source = LocalSource("f")
    symbol = env.create_unspecified_symbol(0.25, source, DimDynamic.DYNAMIC)
    f = env.create_symfloatnode(symbol, hint=0.25, source=source)
    assert f == f and not env.guards
    assert f * 2.0 + 1.0 < 2.0
    assert torch._sym_cos(f) > 0.5
    code = env.produce_guards_expression([f])
    assert [env.evaluate_guards_expression(code, [x]) for x in (0.3, 0.6, -2.0)] == [1, 0, 0]
    unknown = env.create_unbacked_symfloat()
    torch._check(unknown >= 0.5)
    assert not unknown < 0.5


def test_nested_tensor_sizes_fall_back_to_torch(plugin):
    rows = [torch.randn(2, 3), torch.randn(4, 3)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged)
    compiled = torch.compile(lambda x: x.sin() * x.shape[2], backend="aot_eager", dynamic=True)
    torch.testing.assert_close(compiled(nested).values(), nested.values().sin() * 3)
    assert "the size of a nested tensor" in plugin.summary().fallbacks


def test_copies_have_no_reference_to_dimwise(env):
    value = env.create_unbacked_symint() // 2 + 1
    assert b"dimwise" not in pickle.dumps(env.var_to_range)
    copied = copy.copy(value.node)
    assert type(copied) is SymNode and copied.expr == value.node.expr


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_tracers_record_each_operation(plugin, pre_dispatch):
    def function(x):
        n = total = x.shape[0]
        for step in range(400):
            total = (total + step) % (n + 7)
        return x.new_zeros(torch.sym_max(n - 5, 1)) + (-n * 1 + n) + total * 0.5

    graph = make_fx(function, tracing_mode="symbolic", pre_dispatch=pre_dispatch)(torch.randn(9))
    for rows in (8, 11, 30):
        torch.testing.assert_close(graph(torch.randn(rows)), function(torch.randn(rows)))
