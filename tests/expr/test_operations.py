"""Every operation in the tables reaches every back end, which handles it or refuses it clearly."""

import pickle

import pytest

import dimwise as dw
from dimwise.expr.functions import FUNCTIONS
from dimwise.expr.node import OP_NAMES
from support.stored import TEXTS

NODES = [node for text in [*TEXTS, "a/3 == b/2"] for node in dw.postorder(dw.parse(text))]
OPERATIONS = sorted({*OP_NAMES.values(), *FUNCTIONS} - {"call"})
POINT = {"a": 7, "b": 3, "c": 12, **{f"v{k}": k for k in range(9)}}


def example(operation):
    """The smallest whole expression with the operation: two are only ever found inside others."""
    if operation in ("group", "exact"):
        return dw.parse(TEXTS[-1] if operation == "group" else "max(0.5, a)")
    return min((n for n in NODES if n.operation == operation), key=lambda node: len(str(node)))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_engine_handles(operation):
    e = example(operation)
    value = e.evaluate(POINT)
    assert dw.parse(str(e)) is e is pickle.loads(pickle.dumps(e))
    assert e.substitute(POINT).evaluate() == value
    assert dw.to_function(e)(*[POINT[symbol.name] for symbol in e.free_symbols]) == value
    code, names = dw.to_python(e, share=False), dict(POINT)
    exec(code.helpers, names)
    assert eval(code.result, names) == value
    ctx = dw.Context()
    for name, at in POINT.items():
        ctx.symbol(name, at - 1, at + 1)
    lower, upper = ctx.bounds(e)
    assert (lower is None or lower <= value) and (upper is None or value <= upper)
    assert ctx.simplify(e).evaluate(POINT) == value


@pytest.mark.parametrize("back_end", [dw.to_c, dw.to_triton])
def test_machine_code_is_printed_or_refused(back_end):
    ctx, refused = dw.Context(), set()
    for name in POINT:
        ctx.symbol(name, 1, 20)
    for operation in OPERATIONS:
        try:
            assert back_end(example(operation), ctx).result
        except dw.InputError:
            refused.add(operation)
    also = {"round", "ffloordiv", "fmod", "fpow"} if back_end is dw.to_triton else set()
    assert refused == {"is_dense", "round_decimal", *also}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_sympy_handles(operation):
    pytest.importorskip("sympy")
    from dimwise.sympy import from_sympy, to_sympy

    e = example(operation)
    try:
        written = to_sympy(e)
    except dw.DimwiseError as error:
        assert "sympy" in str(error)
    else:
        assert from_sympy(written).evaluate(POINT) == pytest.approx(e.evaluate(POINT))
