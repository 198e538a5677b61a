"""Constructors, evaluation, substitution, printing and pickling agree with plain Python."""

import pickle

import dimwise as dw
from support.random_cases import (
    LANDMARKS,
    NAMES,
    UNDEFINED,
    function_of,
    fuzz,
    integer,
    parsed,
    predicate,
    real,
    same,
)


def any_text(choices):
    return choices.pick(integer, integer, predicate, real)(choices, choices.between(1, 4))


def some_points(choices):
    small = [[choices.between(-9, 9) for _ in NAMES] for _ in range(4)]
    large = [choices.pick(*LANDMARKS) + choices.between(-2, 2) for _ in NAMES]
    return [*small, large, [large[0], 3, -2], [0, 0, 0], [1, 0, -1], [-5, 7, 3], [11, -4, 2]]


@fuzz(1500)
def test_normal_form_keeps_the_value(choices):
    points, text = some_points(choices), any_text(choices)
    if (e := parsed(text)) is None:
        return
    original, printed = function_of(text), function_of(str(e))
    for point in points:
        if (expected := original(point)) is not UNDEFINED:
            values = dict(zip(NAMES, point))
            assert same(e.evaluate(values), expected), (e, point)
            assert same(printed(point), expected), (e, point)
            assert same(e.substitute(values).constant(), expected), (e, point)


@fuzz(1000)
def test_text_and_pickles_give_back_the_same_node(choices):
    if (e := parsed(any_text(choices))) is not None:
        assert dw.parse(str(e)) is e
        assert pickle.loads(pickle.dumps(e)) is e


@fuzz(500)
def test_substitution_is_composition(choices):
    points, inner, outer = some_points(choices), integer(choices, 2), any_text(choices)
    e, replacement = parsed(outer), parsed(inner)
    if e is None or replacement is None:
        return
    for point in points:
        value = function_of(inner)(point)
        expected = UNDEFINED if value is UNDEFINED else function_of(outer)([value, *point[1:]])
        if expected is not UNDEFINED:
            assert same(e.substitute(a=replacement).evaluate(dict(zip(NAMES, point))), expected)
