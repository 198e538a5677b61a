"""Ctrl-C never ends the process, and leaves a context right."""

import itertools
import subprocess
import sys

import pytest

import dimwise as dw

STATEFUL = ("context.py", "assumptions.py", "trail.py", "interrupts.py")

# No bytecode runs between the signal and the question, so a large product is first to notice it.
INTERRUPTED = """
import _thread, functools, operator, signal, dimwise as dw
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
ctx = dw.Context()
e = ctx.symbol("a", 3**200, 3**201) * ctx.symbol("b", 5**200, 5**201)
steps = [_thread.interrupt_main, functools.partial(ctx.bounds, e)]
try:
    list(map(operator.methodcaller("__call__"), steps))
    for _ in range(100):
        pass
except KeyboardInterrupt:
    assert ctx.bounds(e) == (15**200, 15**201)
    print("stopped")
"""


def test_ctrl_c_during_a_large_multiplication():
    result = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True)
    assert result.stdout == "stopped\n", result.stderr


def interrupted(events, work):
    """Whether `work` lasts until an interrupt at that many calls, lines and returns of ours."""

    def trace(frame, event, argument):
        nonlocal events
        if not frame.f_globals["__name__"].startswith("dimwise.") or frame.f_code.co_flags & 32:
            return None  # a generator that is being collected would swallow the interrupt
        events -= frame.f_code.co_filename.endswith(STATEFUL)
        if events < 0:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt as error:
        return error  # its traceback keeps the frames alive, as an interactive session does
    finally:
        sys.settrace(None)
    return None


@pytest.mark.skipif(dw.COMPILED, reason="compiled code cannot be stopped between two lines")
def test_an_interrupt_anywhere_leaves_no_scope_in_force():
    def work():
        with ctx.assuming(a >= 64, b % 4 == 0), ctx.loop("i", b):
            ctx.push()
            ctx.assume(b >= 100)
            ctx.symbol("c", min=3)
            ctx.pop()
        ctx.decide(a >= 64)

    for events in itertools.count():
        ctx = dw.Context()
        a, b = ctx.symbol("a", min=0), ctx.symbol("b", min=0)
        error = interrupted(events, work)
        assert ctx.bounds(a) == ctx.bounds(b) == ctx.bounds("abs(i)") == (0, None), events
        assert {str(fact) for fact in ctx.facts} - {"c >= 3"} == {"a >= 0", "b >= 0"}
        assert ("c" in ctx.symbols) == bool(ctx.decide("c >= 3"))
        if error is None:
            break
    assert events > 500
