import copy
import json
import math
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import dimwise as dw
from dimwise.shapes.values import MAX_REMEMBERED


@pytest.fixture
def env():
    return dw.ShapeEnv()


def texts(conditions):
    return [str(condition) for condition in conditions]


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def test_arithmetic_records_nothing(env):
    a, b = env.size("a", hint=7), env.size("b", hint=3, min=1)
    for f in [
        lambda a, b: (a + 2) * b - 5 * a,
        lambda a, b: divmod(-a, b)[0] + 100 % b + 100 // (a + 1),
        lambda a, b: 2**b + a**2 + (a << 1) + (a & b) + abs(b - a),
        lambda a, b: math.ceil(a / b) + round(a * 0.5),
        lambda a, b: dw.where(a > b, dw.min(a, 5), dw.sum([a, b, 1])),
        lambda a, b: (a > b) + (a == 7) + True,
        lambda a, b: (a - 1, 1 - a, a - True, a - 1.0)[3],
    ]:
        for _ in range(2):
            hint = f(a, b).hint
            assert hint == f(7, 3) and type(hint) is type(f(7, 3))
    assert env.guards == []


def test_remembered_results_are_never_mixed_up(env):
    import operator

    a, b = env.size("a", hint=7), env.size("b", hint=3)
    operators = [getattr(operator, name) for name in "add sub mul floordiv mod lt ge ne".split()]
    operands = [(a, 7), (b, 3)] + [(n, n) for n in (-2, -1, 1, 2, 3, 1 << 70)]
    for _ in range(2):
        for op in operators:
            for other, hint in operands:
                assert (op(a, other).hint, op(other, a).hint) == (op(7, hint), op(hint, 7))


def test_true_is_not_remembered_as_one(env):
    p = env.size("b", hint=8) > 4
    assert type((p & 1).hint) is int and (p & True).hint is True


def test_a_branch_is_guarded_once_with_its_line(env):
    b = env.size("b", hint=8, max=64)
    assert b < 100 and not b < 0
    assert env.guards == []
    line, _ = here(), bool(b > 4)
    assert b > 4 and b > 2 and b and not b == 3
    assert [(str(guard), guard.source) for guard in env.guards] == [("b >= 5", line)]
    assert line in repr(env.guards)
    assert env.bounds(b) == (5, 64)


def test_a_rule_blames_the_line_that_called_it(env):
    line, _ = here(), dw.broadcast_shapes([env.size(hint=3)], [env.size(hint=3)])
    assert [guard.source for guard in env.guards] == [line]


@pytest.mark.parametrize(
    ("use", "result"),
    [
        (int, 3),
        (float, 3.0),
        (lambda n: list(range(n)), [0, 1, 2]),
        (lambda n: "abcd"[n], "d"),
        (lambda n: "abcd"[:n], "abc"),
        (lambda n: [0] * n, [0, 0, 0]),
        (lambda n: f"{n:02d}", "03"),
    ],
)
def test_a_concrete_use_specializes(env, use, result):
    n = env.size("n", hint=3)
    assert use(n) == use(n) == result
    assert texts(env.guards) == ["n == 3"]
    assert dw.eval_upper_bound(2 * n) == 6 and dw.collect_free_symbols([n]) == set()


def test_guards_solve_equalities(env):
    a, b = env.size("a", hint=8), env.size("b", hint=4)
    assert a == 2 * b
    assert a % 2 == 0 and int(a - 2 * b) == 0
    assert len(env.guards) == 1
    assert str(env.simplify(a // 2)) == "b" and dw.collect_free_symbols([a, b]) == {b.expr}
    env.check(env.unbacked("u") ** 2 == b)
    assert str(env.simplify(a + 1)) == "2*b + 1"


def test_floats(env):
    z, n = env.backed_float(hint=2.5), env.size("n", hint=4)
    assert z * n > 9.5 and int(z) == 2
    check = env.compile_guards()
    assert [check(z, 4) for z in (2.4, 2.3, 3.0, math.nan, math.inf)] == [True] + [False] * 4
    assert float(z) == 2.5
    assert not env.compile_guards()(2.4, 4)
    with pytest.raises(TypeError):
        range(z)
    with pytest.raises(dw.DataDependentError):
        float(env.unbacked_float())
    assert env.unbacked_float(min=1.0) > 0.5


def test_a_nan_hint_admits_only_nan(env):
    z = env.backed_float("z", hint=math.nan)
    assert not z < 1.0 and math.isnan(float(z))
    assert env.compile_guards()(math.nan) and not env.compile_guards()(2.0)


def test_duck_sizing_and_specialization_are_off_by_default(env):
    a, b = env.size(hint=1), env.size(hint=1)
    assert not dw.statically_known_true(a == b) and not dw.statically_known_true(a == 1)
    assert env.compile_guards()(0, 5)


def test_duck_sizing():
    env = dw.ShapeEnv(duck_sizing=True)
    a, b, c = env.size("a", 8), env.size("b", 8, max=9), env.size("c", 5)
    assert b is a and c is not a
    assert dw.eval_upper_bound(a) == 9
    check = env.compile_guards()
    assert (check(3, 3, 3), check(3, 4, 3), check(10, 10, 3)) == (True, False, False)


def test_zero_one_specialization():
    env = dw.ShapeEnv(specialize_zero_one=True)
    one, n = env.size("one", 1), env.size("n", 5)
    assert str(one * n) == "n" and n != 1 and env.guards == []
    check = env.compile_guards()
    assert (check(1, 2), check(2, 2), check(1, 1)) == (True, False, False)
    assert env.bounds(env.size(hint=9, min=4)) == (4, None)
    assert env.bounds(env.size(hint=-3, min=None)) == (None, None)


def test_generated_names_and_kinds(env):
    env.size("s1", hint=1)
    made = [env.size(hint=1), env.size(hint=1), env.unbacked(), env.backed_float(hint=1)]
    assert texts([*made, env.unbacked_float()]) == ["s0", "s2", "u0", "zf0", "zuf0"]
    kind = dw.SymbolKind
    assert texts(dw.make_symbol(each, 0) for each in kind) == (
        "s0 u0 zf0 zuf0 tmp0 indirect0 ps0 i0 r0 idx0 x0 y0 view0".split()
    )
    assert list(kind) == list(range(1, 14))
    for each in kind:
        symbol = pickle.loads(pickle.dumps(dw.make_symbol(each, 0)))
        assert [other for other in kind if dw.symbol_is_type(symbol, other)] == [each]
    assert not dw.symbol_is_type(dw.Context().symbol("seq"), kind)
    assert dw.symbol_is_type(env.unbacked("seq"), [kind.FLOAT, kind.UNBACKED_INT])
    assert dw.free_symbol_is_type(made[0] // made[2], iter([kind.TMP, kind.SIZE]))
    assert not dw.free_symbol_is_type(made[0] + 1, kind.UNBACKED_INT)
    with pytest.raises(dw.SortError):
        dw.symbol_is_type(made[0] + 1, kind.SIZE)


def test_the_suggested_check_settles_the_branch():
    for choice, outcome in ((1, True), (2, False)):
        env = dw.ShapeEnv()
        b, u = env.size("b", hint=8), env.unbacked("u", min=0)
        claim = (dw.min(u, b) > 2) | (u % 4 == 1)
        with pytest.raises(dw.DataDependentError, match="no hint for u") as caught:
            bool(claim)
        line = str(caught.value).splitlines()[choice]
        point = eval(f"dict({line.partition(' at ')[2].partition('. If')[0]})")
        assert claim.expr.evaluate(point) is outcome
        exec(line.partition("add: ")[2], {"dw": dw, "env": env, "b": b, "u": u})
        assert bool(claim) is outcome and env.guards == []


def test_an_unbacked_integer_has_no_value_until_a_check_gives_it_one(env):
    u, v = env.unbacked("u", min=0), env.unbacked("v")
    b = env.size("b", hint=8)
    with pytest.raises(dw.DataDependentError, match=r"env.check\(u == 0\)"):
        range(u)
    env.check(v == u + 1)
    assert v.hint is None
    env.check(2 * u == b)
    assert (u.hint, v.hint) == (4, 5) and v > 3
    assert texts(env.guards) == ["b >= 6"]
    assert texts(dw.collect_free_symbols([v])) == ["b"]


def test_an_equality_that_does_not_isolate_a_symbol_defines_none(env):
    b, u = env.size("b", hint=8), env.unbacked("u")
    env.check(u + u // 3 == b)
    assert str(env.simplify(u)) == "u"


def test_branches_that_need_no_hint(env):
    b, u = env.size("b", hint=8), env.unbacked("u", min=0)
    assert dw.statically_known_true(u + b >= 0) and not dw.statically_known_true(b > 4)
    assert not dw.guard_or_false(u > 0) and dw.guard_or_true(u > 0)
    assert dw.guard_or_false(u >= 0) and not dw.guard_or_true(u < 0)
    assert env.guards == []
    assert dw.guard_or_false(b > 4) and not dw.guard_or_true(b > 9)
    assert texts(env.guards) == ["b >= 5", "b <= 9"]
    for f in (dw.statically_known_true, dw.guard_or_false, dw.guard_or_true):
        assert (f(True), f(False), f(1), f(0)) == (True, False, True, False)
    with pytest.raises(dw.DataDependentError):
        bool(u > 0)


def test_size_oblivious(env):
    b = env.size("b", hint=1)
    size, plain = env.unbacked(size_like=True), env.unbacked(min=0)
    assert not dw.guard_size_oblivious(size == 1) and dw.guard_size_oblivious(size <= 2**48)
    assert env.evaluate_static(size > 1) is None and env.bounds(size) == (0, None)
    assert env.evaluate_static(dw.min(size, 2), size_oblivious=True) == 2
    with pytest.raises(dw.DataDependentError):
        dw.guard_size_oblivious(plain == 1)
    assert dw.guard_size_oblivious((size != 0) & (b == 1))
    assert texts(env.guards) == ["b == 1"]
    tiny = env.unbacked(max=1, size_like=True)
    assert env.evaluate_static(tiny == 1, size_oblivious=True) is None
    assert dw.guard_size_oblivious(tiny + size >= 2)
    env.check_is_size(plain)
    assert dw.guard_size_oblivious(plain != 1)


def test_static_evaluation_of_unbacked_symbols_alone(env):
    b, u = env.size("b", hint=8), env.unbacked("u", min=0, max=3)
    int(b)
    assert env.evaluate_static(b + u // 4) == 8
    assert str(env.evaluate_static(b + u // 4, unbacked_only=True)) == "b"
    assert env.evaluate_static(u < 4, unbacked_only=True) is True
    assert env.evaluate_static(b + u, unbacked_only=True) is None
    c = env.size("c", hint=4)
    assert c % 2 == 0 and str(env.evaluate_static(c % 2, unbacked_only=True)) == "c % 2"


def test_suppressed_guards_leave_nothing_behind(env):
    b = env.size("b", hint=8)
    with pytest.raises(KeyError), env.suppress_guards():
        with env.suppress_guards():
            assert b > 4
        assert int(b) == 8
        raise KeyError
    assert env.guards == [] and not dw.statically_known_true(b > 4)
    assert b > 4 and texts(env.guards) == ["b >= 5"]
    assert int(b) == 8 and texts(env.guards) == ["b == 8"]


def test_an_answer_from_a_scope_ends_with_it(env):
    b = env.size("b", hint=8)
    with env.context.assuming(b > 6):
        assert b > 4
    assert env.guards == []
    assert b > 4 and texts(env.guards) == ["b >= 5"]


@pytest.mark.parametrize("claim", ["u == 4", "u <= 50", "u == 2*b"])
def test_a_check_in_a_scope_is_still_enforced(env, claim):
    env.size("b", hint=2), env.unbacked("u", min=0, max=100)
    with env.context.assuming("u == 4", "b == 2"):
        env.check(claim)
    assert env.runtime_asserts[-1].expr is env.value(claim).expr


def test_compiled_guards_say_what_failed(env):
    a, b = env.size("a", hint=12, max=64), env.size("min", hint=4)
    assert b != 0 and a // b > 2
    env.check(a % 2 == 0, "pairs")
    check = env.compile_guards()
    assert check(a=12, min=3) is True and check.failed(12, 3) is None
    failures = [check.failed(*point) for point in [(66, 1), (12, 0), (12, 6), (13, 1)]]
    assert texts(failures) == ["a <= 64", "min != 0", "a//min >= 3", "a % 2 == 0"]
    assert failures[3].message == "pairs"
    with pytest.raises(TypeError, match="min"):
        check(a=12)
    assert dw.ShapeEnv().compile_guards()() is True


def test_text_that_has_no_value_fails_the_guards(env):
    env.size("a", hint=12), env.size("b", hint=4)
    assert env.value("a // b > 2")
    check = env.compile_guards()
    assert check(12, 0) is False and str(check.failed(12, 0)) == "a//b >= 3"
    with pytest.raises(ZeroDivisionError):
        bool(env.value("a // (b - 4) > 0"))


def test_a_check_is_tested_before_a_guard_that_it_protects(env):
    a, b = env.size("a", hint=12), env.size("b", hint=4)
    env.check(b != 0)
    assert a // b > 2
    assert str(env.compile_guards().failed(12, 0)) == "b != 0"


def test_runtime_asserts_come_as_early_as_they_can(env):
    b, u, v = env.size("b", hint=8), env.unbacked("u", min=0), env.unbacked("v", max=9)
    for claim in (u <= v, u <= b, b % 2 == 0, u <= b + 1, u >= -1):
        env.check(claim)
    assert [(str(item.symbol), str(item)) for item in env.runtime_asserts] == [
        ("None", "b % 2 == 0"),
        ("u", "u >= 0"),
        ("u", "u <= b"),
        ("v", "v <= 9"),
        ("v", "u <= v"),
    ]


def test_an_assert_waits_for_what_protects_its_divisor(env):
    b, u, v = env.size("b", hint=8), env.unbacked("u"), env.unbacked("v", min=1)
    env.check(u >= v)
    env.check(b % u == 0)
    assert texts(env.runtime_asserts) == ["v >= 1", "v <= u", "b % u == 0"]


def test_a_failed_check_changes_nothing(env):
    b = env.size("b", hint=8, max=64)
    u = env.unbacked("u", max=b)
    before = env.runtime_asserts
    with pytest.raises(dw.ContradictionError, match=r"too many: .*u <= b"):
        env.check(u > 64, "too many")
    with pytest.raises(dw.ContradictionError, match="b=8"):
        env.check(b > 9)
    with pytest.raises(dw.ContradictionError):
        env.check(False)
    env.check(True)
    assert env.runtime_asserts == before and env.bounds(b) == (0, 64)


def test_precomputed_sizes(env):
    a, b = env.size("a", hint=6, max=10), env.size("b", hint=4, max=10)
    area = env.precompute(a * b)
    assert env.precompute(b * a) is area and str(env.precompute(a)) == "a"
    assert dw.symbol_is_type(area, dw.SymbolKind.PRECOMPUTED_SIZE)
    half = env.precompute(area // 2)
    assert list(env.precomputed) == ["ps0", "ps1"]
    assert texts(env.precomputed.values()) == ["a*b", "(a*b)//2"]
    assert str(half + 1) == "ps1 + 1" and env.expand(half + 1).expr is (a * b // 2 + 1).expr
    assert (half.hint, dw.eval_upper_bound(half)) == (12, 50)
    assert area > 5 and texts(env.guards) == ["a*b >= 6"]


def test_upper_bounds_use_every_fact(env):
    b, u = env.size("b", hint=8, max=64), env.unbacked("u", min=0)
    env.check(u <= b)
    assert (dw.eval_expr(2 * b), dw.eval_upper_bound(u * b)) == (16, 4096)
    assert dw.eval_shape([b, u, 3]) == [8, None, 3]
    assert dw.eval_shape_upper_bound((u - b, u, 3)) == [0, 64, 3]
    assert dw.collect_free_symbols([b * u, 3]) == {b.expr, u.expr}
    assert b < 20 and dw.eval_upper_bound(u) == 19
    assert len(env.guards) == 1


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("a", "give a a maximum"),
        ("a*small - b", "give a a maximum"),
        ("a + b", "give a a maximum and b a maximum"),
        ("min(a, b)", "give a a maximum or b a maximum"),
        ("u", "give c a maximum or u a maximum"),
        ("u + c", "give c a maximum"),
        ("small - v", "give v a minimum"),
    ],
)
def test_a_missing_bound_names_the_symbol(env, text, advice):
    for name in "abc":
        env.size(name, hint=4)
    env.size("small", hint=4, max=9)
    env.unbacked("u", min=0, max=env.symbols["c"])
    env.unbacked("v", max=0)
    with pytest.raises(dw.UnboundedError) as caught:
        dw.eval_upper_bound(env.value(text))
    assert str(caught.value).endswith(advice)
    assert all(f" {name} a m" in advice for name in caught.value.symbols) and caught.value.symbols


def traced():
    env = dw.ShapeEnv(duck_sizing=True)
    b, u = env.size("b", hint=8, max=64), env.unbacked("u", size_like=True)
    env.check(u <= b, "fits")
    env.check(env.unbacked("v") == 2 * b)
    assert b > 4 and env.precompute(b * b) < 1000
    return env, b


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on_by_itself(clone):
    env, _ = original = traced()
    other, b = clone(original)
    assert other.guards == env.guards and other.runtime_asserts == env.runtime_asserts
    assert other.symbols["v"].hint == 16 and other.guard_size_oblivious("u != 1")
    assert other.size("twin", hint=8).expr is b.expr and str(other.precompute(b * b)) == "ps0"
    assert b > 6
    assert env.compile_guards()(5) and not other.compile_guards()(5, 5)


def test_a_copied_value_guards_the_same_env():
    env, b = traced()
    assert copy.deepcopy([b])[0] > 6 and copy.copy(env).symbols["b"] > 7
    assert texts(env.guards)[-1] == "b >= 7"


def test_a_pickle_of_format_1_opens(request):
    env = pickle.loads(request.path.with_name("env_v1.pickle").read_bytes())
    expected = traced()[0]
    assert texts(env.guards) == texts(expected.guards)
    assert texts(env.runtime_asserts) == texts(expected.runtime_asserts)
    assert env.symbols["v"].hint == 16 and env.symbols["ps0"].hint == 64


def test_the_log_replays(tmp_path):
    path = tmp_path / "questions.jsonl"
    env = dw.ShapeEnv(log=path)
    b, u = env.size("b", hint=8, max=64), env.unbacked("u", size_like=True)
    env.check(u <= b)
    assert b % 8 == 0 and b % 4 == 0 and dw.guard_size_oblivious(u != 1)
    assert env.backed_float("z", hint=0.5, min=0) > -1
    assert dw.eval_upper_bound(u + b) == dw.eval_upper_bound(u + b) == 128
    run = [sys.executable, "-m", "dimwise", "run", str(path)]
    lines = subprocess.run(run, capture_output=True, check=True).stdout.splitlines()
    assert [json.loads(line)["answer"] for line in lines] == [None, True, True, True, [0, 128]]
    assert json.loads(path.read_text().splitlines()[0])["source"].startswith(__file__)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda env: env.size("n"), "needs a hint"),
        (lambda env: env.size(8, 8), "name is text"),
        (lambda env: env.size("n", hint=2.5), "integer"),
        (lambda env: env.size("n", hint=-1), "outside"),
        (lambda env: env.size("n", hint=9, max=8), "outside"),
        (lambda env: env.size("two words", hint=1), "identifier"),
        (lambda env: env.size("n", hint=1, max=env.symbols["b"]), "must be numbers"),
        (lambda env: env.unbacked("b"), "already"),
        (lambda env: env.unbacked("n", min=3, max=2), "cannot hold"),
        (lambda env: env.unbacked("n", max=-1, size_like=True), "cannot hold"),
        (lambda env: env.unbacked("n", min=9, max=env.symbols["b"]), "range of n"),
        (lambda env: env.check("typo > 0"), "typo was not made"),
        (lambda env: env.symbols["b"] + dw.ShapeEnv().size("b", 1), "another ShapeEnv"),
        (lambda env: dw.max(env.symbols["b"], dw.ShapeEnv().size("c", 1)), "another ShapeEnv"),
        (lambda env: env.check(dw.ShapeEnv().size("b", 1) > 0), "another ShapeEnv"),
    ],
)
def test_mistakes_are_named_and_leave_no_trace(env, mistake, message):
    env.size("b", hint=3, max=8)
    with pytest.raises(dw.DimwiseError, match=message):
        mistake(env)
    assert list(env.symbols) == ["b"] and env.runtime_asserts == []


def test_throw_away_results_are_forgotten(env):
    b = env.size("b", hint=8)
    first = weakref.ref(b + 10**9)
    for n in range(MAX_REMEMBERED + 1):
        b + n
    assert first() is None


def test_many_unbacked_symbols(env):
    b = env.size("b", hint=8, max=64)
    pieces = [env.unbacked(min=0) for _ in range(1000)]
    for piece in pieces:
        env.check(piece <= 100)
    env.check(dw.sum(pieces) == b)
    assert dw.eval_upper_bound(pieces[7]) == 64 and dw.sum(pieces) <= b
    assert len(env.runtime_asserts) == 2001


def test_threads_agree():
    def work(_):
        env = dw.ShapeEnv()
        a, b = env.size(hint=96), env.size(hint=40)
        return [bool(a % k < b // k) for k in range(1, 5)], texts(env.guards)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [work(0)] * 8


def test_threads_share_an_env(env):
    def work(k):
        size = env.size(hint=10 + k)
        return bool(size > 5), len(env.guards) > 0

    with env.suppress_guards(), ThreadPoolExecutor(8) as pool:
        assert set(pool.map(work, range(64))) == {(True, True)}
    assert sorted(texts(env.guards)) == sorted(f"s{k} >= 6" for k in range(64))
