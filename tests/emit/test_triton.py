"""Runs the printed code on a model of Triton's integer rules, as its documentation gives them."""

import operator
import random
from types import SimpleNamespace

import pytest

import dimwise as dw
from support.programs import NAMES, fitting_int64, value_at
from support.scale import SEED, cases

a, b, c = (dw.parse(name) for name in NAMES)


class Lane:
    """One element of a tensor: it has a width, must not overflow it, and truncates."""

    def __init__(self, value, bits):
        self.value, self.bits = int(value), bits
        assert bits == 1 or -(2 ** (bits - 1)) <= value < 2 ** (bits - 1), "overflow"

    def __neg__(self):
        return 0 - self


def lane(x):
    return x if isinstance(x, Lane) else Lane(x, 32 if -(2**31) <= x < 2**31 else 64)


def binary(function, compares=False):
    def apply(x, y):
        bits = max(z.bits for z in (x, y) if isinstance(z, Lane))
        x, y = (z if isinstance(z, Lane) else Lane(z, bits) for z in (x, y))
        return Lane(function(x.value, y.value), 1 if compares else bits)

    return apply


def truncated(x, d):
    return abs(x) // abs(d) * (1 if (x < 0) == (d < 0) else -1)


RULES = {name: getattr(operator, f"__{name}__") for name in "add sub mul and or xor".split()}
RULES |= {"floordiv": truncated, "mod": lambda x, d: x - d * truncated(x, d)}
RULES |= {"lshift": operator.lshift, "rshift": operator.rshift}
for name, rule in RULES.items():
    setattr(Lane, f"__{name}__", binary(rule))
    setattr(Lane, f"__r{name}__", lambda x, y, rule=rule: binary(rule)(y, x))
for name in "lt le gt ge eq ne".split():
    setattr(Lane, f"__{name}__", binary(getattr(operator, name), compares=True))

TL = SimpleNamespace(
    int32=32,
    int64=64,
    cast=lambda x, bits: Lane(lane(x).value, bits),
    full=lambda shape, x, bits: Lane(x, bits),
    where=lambda p, x, y: binary(lambda x, y: x if lane(p).value else y)(lane(x), lane(y)),
    minimum=lambda x, y: binary(min)(lane(x), lane(y)),
    maximum=lambda x, y: binary(max)(lane(x), lane(y)),
)


def run(code, values):
    namespace = {"tl": TL, **dict(zip(NAMES, values))}
    exec("\n".join(code.lines), namespace)
    return lane(eval(code.result, namespace)).value


@pytest.mark.fuzz
def test_code_equals_python_on_tensors_and_on_constants():
    for e, point, ctx in fitting_int64(random.Random(SEED), cases(400)):
        for code in [dw.to_triton(e, ctx), dw.to_triton(e)]:
            for values in [[lane(value) for value in point], point]:
                assert run(code, values) == value_at(e, point), (str(e), point)


def test_a_guarded_division_never_divides_by_zero():
    code = dw.to_triton(dw.where(b != 0, a // b, 7))
    assert run(code, [lane(-5), lane(0), lane(0)]) == 7
    assert run(code, [lane(-5), lane(2), lane(0)]) == -3


def test_forms():
    ctx = dw.Context()
    n, x = ctx.symbol("n", min=1, max=4096), ctx.symbol("x", min=0, max=10**6)
    assert dw.to_triton(x // n + x % 3, ctx).result == "x % 3 + x//n"
    assert dw.to_triton((x - n) // 4, ctx).result == "(x - n) >> 2"
    assert dw.to_triton(x * n, ctx).result == "tl.cast(n, tl.int64)*tl.cast(x, tl.int64)"
    assert dw.to_triton(x / n, ctx).result == "tl.cast(x, tl.float64)/tl.cast(n, tl.float64)"
    with pytest.raises(dw.InputError, match=r"2\*\*53"):
        dw.to_triton(a / b)
