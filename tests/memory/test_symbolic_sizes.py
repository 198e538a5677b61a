import random

import pytest

import dimwise as dw
from dimwise.memory import Buffer, plan
from support.scale import SEED, cases


def planned_size(size, context=None):
    return plan([Buffer("x", 0, 1, size)], context=context).size


def test_the_whole_byte_count_is_bounded_under_the_facts():
    ctx = dw.Context()
    batch, length = ctx.symbol("batch", min=1, max=32), ctx.symbol("length", min=1, max=512)
    assert planned_size(4 * batch * length, ctx) == 4 * 32 * 512
    with ctx.assuming(batch * length <= 2048):
        assert planned_size(4 * batch * length, ctx) == 8192
    assert planned_size(length // batch * batch, ctx) == 512


def test_shape_env_values_bring_their_own_facts():
    env = dw.ShapeEnv()
    rows, kept = env.size("rows", hint=8, max=64), env.unbacked("kept", min=0)
    env.check(kept <= rows)
    result = plan([Buffer("all", 0, 2, 4 * rows), Buffer("kept", 1, 3, 8 * kept)])
    assert [buffer.size for buffer in result.buffers] == [256, 512]
    assert (result.size, list(env.guards)) == (768, [])


def test_a_hint_is_no_bound():
    ctx = dw.Context()
    n = ctx.symbol("n", min=0, hint=4)
    with pytest.raises(dw.InputError, match=r"buffer 'x'.*give n a maximum$"):
        planned_size(4 * n, ctx)
    with pytest.raises(dw.InputError, match="pass plan the context"):
        planned_size(4 * n)
    with pytest.raises(dw.InputError, match=r"buffer 'x'.*give rows a maximum"):
        planned_size(dw.ShapeEnv().size("rows", hint=4))


def test_sizes_that_make_no_sense():
    ctx = dw.Context()
    n = ctx.symbol("n", min=1, max=9)
    with pytest.raises(dw.InputError, match="negative"):
        planned_size(-n, ctx)
    for size in (n / 2, "8", None):
        with pytest.raises(dw.SortError):
            planned_size(size, ctx)


@pytest.mark.fuzz
def test_the_room_suffices_at_every_point():
    rng = random.Random(SEED)
    formulas = [
        lambda a, b, k: a * (k + 12 - a) + b,
        lambda a, b, k: (a * b + k - 1) // k * k,
        lambda a, b, k: a - a % k + b * (a // k),
        lambda a, b, k: (12 - a) * (b + k),
    ]
    for _ in range(cases(60)):
        top, joint, k = rng.randint(1, 12), rng.randint(1, 20), rng.randint(1, 5)
        formula = rng.choice(formulas)
        ctx = dw.Context()
        a, b = ctx.symbol("a", min=0, max=top), ctx.symbol("b", min=0, max=9)
        ctx.assume(a + b <= joint)
        points = [(x, y) for x in range(top + 1) for y in range(10) if x + y <= joint]
        assert planned_size(formula(a, b, k), ctx) >= max(formula(x, y, k) for x, y in points)
