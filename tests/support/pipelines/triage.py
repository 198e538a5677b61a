"""Decides which differences from eager are faults. The package's docstring lists the rules."""

from support.pipelines.verdicts import (
    BUILD,
    CORRECT,
    CRASHED,
    EAGER_RAISES,
    REJECTED,
    WRONG,
    Outcome,
)

MISSING = Outcome(None)
# (stage, the plug-in's verdict, stock torch's verdict) on an input that program.module() rejects.
ALLOWED_OUT_OF_RANGE = [
    ("aoti", REJECTED, CORRECT),
    ("decomposed", REJECTED, CORRECT),
    ("executorch", WRONG, REJECTED),
    ("onnx", REJECTED, CORRECT),
]
FAULT, OUT_OF_RANGE, SHARED = "fault", "outside the program's range", "in stock torch too"


def get_outcome(outcomes, call):
    """Returns the outcome of `call`, which is the build's if that failed before the call."""
    is_unbuilt = outcomes[BUILD].verdict != CORRECT and "layout" not in call.stage
    return outcomes.get(call, outcomes[BUILD] if is_unbuilt else MISSING)


def is_guard_dropped_by_stock_onnx(call, stock_outcomes):
    """Whether stock torch guards against `call`, and fails only because it builds no ONNX model."""
    stock_program = stock_outcomes.get(call._replace(stage="program"), MISSING)
    stock_example = get_outcome(stock_outcomes, call._replace(trial_index=0))
    return call.stage == "onnx" and stock_program.verdict == stock_example.verdict == REJECTED


def classify_difference(call, plugin_outcomes, stock_outcomes):
    """Returns FAULT, OUT_OF_RANGE or SHARED for a call at which the plug-in differs from eager."""
    verdict, detail = get_outcome(plugin_outcomes, call)
    stock_verdict = get_outcome(stock_outcomes, call).verdict
    if call == BUILD:  # a rejected build is judged by the calls that stock torch gets right
        is_detected = detail != CRASHED or stock_verdict != WRONG
        return FAULT if verdict == WRONG and is_detected else SHARED
    if rejection := plugin_outcomes.get(call._replace(stage="program"), MISSING).detail:
        is_operator_check = "Guard failed" not in rejection and "Runtime assertion" not in rejection
        is_unchecked = call.stage == "executorch" or (
            is_operator_check and stock_verdict == REJECTED
        )
        is_allowed = (call.stage, verdict, stock_verdict) in ALLOWED_OUT_OF_RANGE
        is_allowed |= verdict == WRONG and is_guard_dropped_by_stock_onnx(call, stock_outcomes)
        if is_allowed or (detail == EAGER_RAISES and is_unchecked):
            return OUT_OF_RANGE
    is_fault = stock_verdict == CORRECT or (verdict, stock_verdict) == (WRONG, REJECTED)
    return FAULT if is_fault else SHARED
