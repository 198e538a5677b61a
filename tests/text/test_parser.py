import pytest

import dimwise as dw
from dimwise.text.function_table import VOCABULARY
from support import oracle

POINTS = [{"a": 7, "b": 2, "c": 3}, {"a": -7, "b": 3, "c": 0}, {"a": 4, "b": 1, "c": -5}]

SPELLINGS = """
-a**2 + 2**b**2 - -c
a - b - c + a*b//2*c % 5
a << b >> 1 | c ^ 5 & a
~a + +b
a < b <= c != 3
not a == b and c > 0 or a > 5
(a > 0) & ~(b > 2) | Eq(c, 0) ^ Ne(a, 4)
a if b > 2 else b if c else -1
(c or b) + (c and a)
(a > 0) + (b > 1)*2
1_000 + 0x1F + 0b11 + 0o7 + 123456789012345678901234567890
1.5e1*a + .5 + 2. + 1E-3
And(a > 0, b > 1, Not(Or(c > 4, c < 0)))
Mod(a, b) + PythonMod(a, -b) + FloorDiv(a, b) + CleanDiv(a*b, b) + CeilDiv(a, b)
ModularIndexing(a, b, 3) + Identity(a + 1)*c
Max(a, b, c) - Min(a, c) + max(a, 1.5) + min(b, 2) + Abs(a) + abs(c)
Where(a > 0, b, c) + where(c, 1, 2) + Piecewise((1, a > 5), (2, a > 0), (3, True))
IsNonOverlappingAndDenseIndicator(b, 4, 1, b) + IsNonOverlappingAndDenseIndicator(a, c)
IntTrueDiv(a, b) + FloatTrueDiv(ToFloat(a), float(b)) + FloatPow(b, a) + b**-1
PowByNatural(a, b) + BitwiseFn_bitwise_and(a, c) + BitwiseFn_bitwise_or(a, b)
BitwiseFn_bitwise_xor(a, c) + TruncToFloat(a/2) + RoundDecimal(a/3, 1) + round(25*a, -1)
TruncToInt(a/2) + int(a/3) + trunc(a/4) + FloorToInt(a/2) + floor(a/3)
CeilToInt(a/2) + ceiling(a/3) + ceil(a/4) + RoundToInt(a/2) + round(c/2)
sqrt(b) + OpaqueUnaryFn_sqrt(b) + log(b) + OpaqueUnaryFn_log(b) + log2(b) + exp(c)
OpaqueUnaryFn_log2(b) + OpaqueUnaryFn_exp(c) + min(a, oo) + (a < int_oo)
""".strip().splitlines()


@pytest.mark.parametrize("text", SPELLINGS)
def test_text_means_what_python_makes_of_it(text):
    e = dw.parse(text)
    assert dw.parse(str(e)) is e
    for point in POINTS:
        assert e.evaluate(point) == oracle.value(text, point) == oracle.value(e, point)


def test_every_function_is_covered():
    assert all(f"{name}(" in "".join(SPELLINGS) for name in VOCABULARY)
    assert {name for name in oracle.FUNCTIONS if name[0] != "_"} - set(VOCABULARY) == {
        "oo",
        "int_oo",
    }


@pytest.mark.parametrize(
    "text",
    [
        "n - n % 16",
        "s2 + s10 + 3*(s1//4) - 1",
        "2*a*b**2 - c",
        "7 - a",
        "x//4 % 3",
        "a < b",
        "a + b <= 2*c + 1",
        "min(n, 8)",
        "a if b >= 1 else -c",
    ],
)
def test_printed_text_is_what_one_would_write(text):
    assert str(dw.parse(text)) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ends too early"),
        ("a +", "ends too early"),
        ("(a", "not closed"),
        ("a)", r"unexpected '\)' at column 2"),
        ("a b", "unexpected 'b'"),
        ("a = 1", "unexpected '='"),
        ("a, b", "unexpected ','"),
        ("(a, b)", "tuple"),
        ("a if b", "'else'"),
        ("a else b", "'else'"),
        ("1 + not a", "unexpected 'not'"),
        ("2x", "not a number"),
        ("foo(a)", "unknown function 'foo'"),
        ("__import__('os')", "unknown function"),
        ("a.b", "unexpected '.'"),
        ("a[0]", r"unexpected '\['"),
        ("Mod(a)", "takes 2"),
        ("Piecewise(a, True)", "pairs"),
        ("Piecewise((a, b > 0))", "must be True"),
        ("lambda", "cannot name a symbol"),
    ],
)
def test_bad_text_names_its_fault(text, message):
    with pytest.raises(dw.InputError, match=message):
        dw.parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "(" * 200_000 + "a" + ")" * 200_000,
        "-" * 200_000 + "a",
        "9 ** 9 ** 9 ** 9",
        "1 << 10**12",
        "9" * 100_000,
        "(a + b) ** 10**9",
        "a" + " " * 10_000_000,
    ],
    ids=range(7),
)
def test_text_past_a_limit_is_refused(text):
    with pytest.raises(dw.LimitError):
        dw.parse(text)


def test_long_and_deep_text_is_read():
    assert len(dw.parse(" + ".join(f"v{k}" for k in range(20_000))).free_symbols) == 20_000
    assert dw.parse("(" * 3000 + "a" + " + 1)" * 3000) is dw.parse("a + 3000")


def test_names_can_stand_for_given_expressions():
    ctx = dw.Context()
    scale = ctx.symbol("scale", real=True)
    assert ctx.parse("scale * größe") is scale * dw.parse("größe")
    assert dw.parse("n + 1", {"n": 2}).constant() == 3
