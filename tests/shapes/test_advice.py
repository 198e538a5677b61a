import dimwise as dw
from dimwise.shapes.error_messages import FormatOptions, advise


def test_each_outcome_has_a_witness_and_a_check():
    ctx = dw.Context()
    u = ctx.symbol("u", min=3)
    ctx.symbol("unrelated", min=0)
    assert advise(ctx, u > 3).splitlines() == [
        "It is true at u=4. If it is always true, add: env.check(u >= 4)",
        "It is false at u=3. If it is always false, add: env.check(u <= 3)",
    ]


def test_spelling_is_the_callers():
    spelling = FormatOptions("torch._check", {"a": "x.size(0)"}, {"max": "torch.sym_max"})
    assert spelling.check_of(dw.parse("max(a, b, 2) < c")) == (
        "torch._check(torch.sym_max(torch.sym_max(2, b), x.size(0)) < c)"
    )


def test_checks_are_code_that_does_not_branch():
    import math

    for text in [
        "a > 0 and (b == 1 or min(a, b) < 7)",
        "(a if b > 2 else 1) >= 3",
        "not (sqrt(a) < 2.5)",
        "int(a / b) + floor(float(a) * 0.5) == 3",
    ]:
        p = dw.parse(text)
        names = {symbol.name: symbol for symbol in p.free_symbols}
        assert eval(FormatOptions().text(p), {"dw": dw, "math": math, **names}) is p
