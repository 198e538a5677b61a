import copy
import gc
import math
import operator
import os
import pickle
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest

import dimwise as dw
from dimwise.expr import integers, node
from dimwise.expr.limits import MAX_DEPTH

a, b, c = map(dw.parse, "abc")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("(a + b)*(a - b)", "a**2 - b*b"),
        ("a*b//b", "a"),
        ("(a*b + c) % b", "c % b"),
        ("(48*a + 241)//16", "3*a + 15"),
        ("(a//2 + 1)//3", "(a + 2)//6"),
        ("(a + 1)*(b + 1)*c // ((a + 1)*(c + 2))", "(b + 1)*c // (c + 2)"),
        ("(64*(a + 1)) % (31*(a + 1))", "2*a + 2"),
        ("(a + (8 - a % 8) % 8) // ((a + -a % 8)//8)", "8"),
        ("CeilDiv(a, 4)", "(a + 3)//4"),
        ("a & 7", "a % 8"),
        ("a & -8", "a // 8 * 8"),
        ("a >> 3", "a // 8"),
        ("max(a, max(b, 3), 2, a)", "max(3, b, a)"),
        ("2*a < 2*b + 1", "b >= a"),
        ("not a < b", "a >= b"),
        ("a//4 >= 2", "a > 7"),
        ("a < 2.5", "a <= 2"),
        ("2*a == 2*b + 1", "False"),
        ("a > 0 and b > 0", "(b > 0) & (a > 0)"),
    ],
)
def test_equal_spellings_are_one_node(left, right):
    assert dw.parse(left) is dw.parse(right)


def test_a_negative_divisor_does_not_merge_with_an_inner_division():
    assert (a // 2 // -3).evaluate(a=7) == -1
    assert (a // -6).evaluate(a=7) == -2


def test_operators_match_the_parser():
    assert -a + 2 * b - 3 is dw.parse("-a + 2*b - 3")
    assert divmod(7, a) == (dw.parse("7//a"), dw.parse("7 % a"))
    assert (2**a, 1 << a) == (dw.parse("2**a"),) * 2
    assert ((a > 0) & ~(b == 1) | False) is dw.parse("a > 0 and b != 1")
    assert math.ceil(a / 3) is dw.parse("ceil(a / 3)")
    assert round(0.5 * a, 2) is dw.parse("RoundDecimal(0.5*ToFloat(a), 2)")
    assert math.trunc(dw.sqrt(abs(a))) is dw.parse("int(sqrt(Abs(a)))")
    assert dw.where(a > b, a, 0) is dw.parse("a if a > b else 0")
    assert dw.sum([a, a, 1]) is 2 * a + 1
    assert dw.prod([a, 2, b]) is 2 * a * b
    assert dw.min([a, b]) is dw.min(b, a)
    assert a + np.int64(3) is a + 3


def test_plain_numbers_stay_plain():
    results = [dw.min(3, 2), dw.sum([]), dw.ceil_div(-7, 2), dw.where(False, 1, 2), dw.log2(8)]
    assert results == [2, 0, -3, 2, 3.0]
    assert [type(result) for result in results] == [int, int, int, int, float]


def test_floats_are_not_reassociated():
    x = dw.Context().symbol("x", real=True)
    assert ((x + 1e16) - 1e16).evaluate(x=1.0) == 0.0
    assert math.trunc(a / b).evaluate(a=2**53 + 1, b=1) == 2**53


def test_an_exact_quotient_keeps_the_sign_of_zero():
    assert 4 * a / 2 is dw.to_float(2 * a)
    assert math.copysign(1, (4 * a / -2).evaluate(a=0)) == -1


def test_only_constants_convert():
    assert (bool(a - a == 0), int(a - a + 3), [1, 2][a - a]) == (True, 3, 1)
    for convert in (bool, int, range):
        with pytest.raises(TypeError, match=r"ctx\.decide"):
            convert(a + 1)


def test_division_by_the_constant_zero_raises():
    for divide in (lambda: a // 0, lambda: a % (b - b), lambda: a / 0):
        with pytest.raises(ZeroDivisionError) as caught:
            divide()
        assert isinstance(caught.value, dw.DimwiseError)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a // b if b != 0 else 5", 5),
        ("b != 0 and a % b == 0", False),
        ("b == 0 or a//b > 0", True),
    ],
)
def test_an_operand_that_is_not_reached_may_be_undefined(text, expected):
    assert dw.parse(text).evaluate(a=1, b=0) == expected
    assert dw.parse(text).substitute(b=0).constant() == expected


def test_substitution_is_simultaneous():
    assert (a - 2 * b).substitute({a: b, "b": a}) is b - 2 * a
    assert (a * c + b).free_symbols == (a, b, c)
    with pytest.raises(dw.SortError):
        (a + 1).substitute(a=0.5)
    with pytest.raises(dw.InputError, match="no value was given for b"):
        (a + b).evaluate(a=1)


def test_expressions_are_keys_and_copy_to_themselves():
    table = {a + 1: "one", a > b: "two", 1: "three"}
    assert (table[1 + a], table[b < a]) == ("one", "two")
    assert copy.deepcopy([a // b])[0] is a // b
    assert (a == None) is False  # noqa: E711


def test_a_pickle_of_format_1_opens():
    rows = [
        ("symbol", 0, [], [1], 0, "a"),
        ("const", 0, [], [], 4, ""),
        ("mod", 0, [0, 1], [1], 0, ""),
        ("sum", 0, [0, 2], [2, -1], 5, ""),
        ("call", 2, [3], [], 0, "float"),
    ]
    stored = b"cdimwise.expr.storage\nload\n" + pickle.dumps((1, rows), 0)[:-1] + b"R."
    assert pickle.loads(stored) is dw.parse("float(2*a - a % 4 + 5)")


def test_unused_nodes_are_freed():
    watched = weakref.ref(a * 123_456 + b // 977)
    gc.collect()
    assert watched() is None
    before = len(node._table)
    for k in range(before + 30_000):
        a + (10_000 + k)
    assert len(node._table) < 2 * before + 10_000


def test_a_product_of_many_sums_is_not_multiplied_out():
    ctx = dw.Context()
    product = 1
    for k in range(30):
        product = product * (ctx.symbol(f"v{k}", min=0) + 1)
    assert len(str(product)) < 20_000
    assert dw.parse(str(product)) is product
    assert product.evaluate({f"v{k}": 1 for k in range(30)}) == 2**30
    assert ctx.decide(product >= 1) is True


@pytest.mark.parametrize(
    "step",
    [
        lambda x, y: dw.max(x // y + 1, x % 7 + y),
        lambda x, y: dw.where(x > y, x - y, x + 1),
        lambda x, y: math.ceil(x * 1.5) % 1000 + x // 2 + 1,
        lambda x, y: (x + 1) * (x + y) % 1009 + 1,
    ],
)
def test_a_deep_shared_graph_costs_only_its_nodes(step):
    ctx = dw.Context()
    e, y, value = ctx.symbol("x", min=1), ctx.symbol("y", min=1), 5
    for _ in range(1000):
        e, value = step(e, y), step(value, 3)
    assert e.evaluate(x=5, y=3) == value
    assert e.substitute(y=3).evaluate(x=5) == value
    assert pickle.loads(pickle.dumps(e)) is e
    assert ctx.decide(e == value + 1) is not True
    assert ctx.simplify(e).evaluate(x=5, y=3) == value
    assert ctx.bounds(e).upper is None or ctx.bounds(e).upper >= value
    with pytest.raises(dw.LimitError):
        str(e)


def test_deep_predicates():
    p, expected = a > 0, True
    for k in range(1000):
        p, expected = p ^ (b > k), expected ^ (400 > k)
    assert (~p).evaluate(a=1, b=400) is not expected
    assert dw.Context().decide(p) is None


def test_limits():
    with pytest.raises(dw.LimitError, match="exponent"):
        a**100_000
    with pytest.raises(dw.LimitError, match="bits"):
        a * 2**20_000
    with pytest.raises(dw.LimitError, match="nested"):
        e = a
        for _ in range(MAX_DEPTH):
            e = dw.max(e + 1, b)


def test_an_integer_among_floats_is_a_constant_once_substituted():
    assert int(dw.parse("max(0.0, n)").substitute(n=2**53 + 1)) == 2**53 + 1


@pytest.mark.parametrize("seed", range(4))
def test_a_long_sum_in_any_order_has_each_term_once(seed):
    rng = random.Random(seed)
    names = [dw.parse(f"v{k}") for k in range(900)]
    parts = [(rng.choice(names), rng.randint(-2, 2)) for _ in range(4000)]
    expected = dict.fromkeys(sorted(names, key=node.hash_of), 0)
    for name, coef in parts:
        expected[name] += coef
    e = dw.sum(coef * name for name, coef in parts)
    found = [(term.name, coef) for term, coef in zip(e.args, e.coefs)]
    assert found == [(name.name, coef) for name, coef in expected.items() if coef]
    assert e - dw.sum(coef * name for name, coef in parts[1:]) is parts[0][0] * parts[0][1]


def test_no_cache_of_a_node_leads_back_to_it():
    """Compiled nodes are hidden from the cycle collector, so they would never be freed."""

    def nodes():
        names = [dw.parse(f"short_lived{k}") for k in range(70)]
        x, y, z = names[:3]
        p = (x < y) & ((y < z) | (x % 3 == z))
        assert ~~p is p
        grown = dw.sum(names[1:]) + x
        assert grown + dw.max(grown, 0) is not grown
        dw.Context().bounds(x * (y % z) - x * y + dw.parse("int(1.5*short_lived0)"))
        return [weakref.ref(name) for name in names]

    gc.disable()
    try:
        assert not any(name() is not None for name in nodes())
    finally:
        gc.enable()


FREED_DEEP_DOWN = """
import dimwise as dw
for depth in range(30, 110):
    ctx = dw.Context()
    with ctx.assuming("a*b <= 99", "a >= 2", "b >= 2"):
        nest = [ctx, ctx.parse(f"a + {depth}*b"), ctx.bounds("a*b - a")]
    del ctx
    for _ in range(depth):
        nest = [nest]
"""


def test_freeing_deep_inside_other_objects_corrupts_no_memory():
    checked = {**os.environ, "PYTHONMALLOC": "debug"}
    assert subprocess.run([sys.executable, "-c", FREED_DEEP_DOWN], env=checked).returncode == 0


@pytest.mark.parametrize("bits", [0, 1, 29, 30, 31, 32, 60, 61, 62, 63, 64, 200])
def test_word_arithmetic_is_pythons(bits):
    edges = [sign * (2**k + step) for k in range(66) for step in (-1, 0) for sign in (1, -1)]
    for x in (2**bits - 1, 2**bits, 1 - 2**bits, -(2**bits)):
        assert [integers.mul(x, y) for y in edges] == [x * y for y in edges]
        assert [integers.gcd(x, y) for y in edges] == [math.gcd(x, y) for y in edges]


def test_interning_survives_a_collision_with_a_node_that_dies():
    large = next(k for k in range(2**70, 2**71) if node._fingerprint(k) < 2**59)
    small = node._fingerprint(large)
    colliding, kept = a + large, a + small
    assert kept.hash == colliding.hash + 1 and kept is a + small and colliding is a + large
    del colliding
    for k in range(len(node._table) + 10_000):  # sweeps the table
        a + (10_000 + k)
    assert kept is a + small and (a + large).const == large and kept is a + small


@pytest.mark.parametrize("seed", range(4))
def test_a_long_node_is_the_same_however_it_is_built(seed):
    rng = random.Random(seed)
    names = [dw.parse(f"v{k}") for k in range(400)]
    odd = [7, names[3], a // b, a * b + names[5] % 3 + 1, 2**70 * b, -names[9]]
    for join, at_once in ((operator.add, dw.sum), (dw.max, dw.max), (dw.min, dw.min)):
        built = [(names[0], [names[0]])]
        for name in names[1:]:
            e, parts = built[-1] if rng.random() < 0.9 else rng.choice(built[-5:])
            part = rng.choice(odd) if rng.random() < 0.03 else name
            if join is operator.add and rng.random() < 0.2:
                built.append((e - part, [*parts, -part]))
            else:
                built.append(
                    (join(e, part) if rng.random() < 0.8 else join(part, e), [*parts, part])
                )
        for e, parts in rng.sample(built, 40):
            assert e is at_once(parts)
            fresh = node.Expr(e.op, e.sort, e.args, e.coefs, e.const, "", 0, e.hash)
            assert (e.depth, e.flags) == (fresh.depth, fresh.flags)
