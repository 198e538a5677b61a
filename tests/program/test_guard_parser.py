"""Guard source text parses to expressions."""

import pytest

from dimwise import DimwiseError, parse
from dimwise.program.guard_parser import find_sources, parse_guard


def test_sources_are_distinct_and_split_at_the_tensor_property():
    sources = find_sources("L['past'][3].stride()[2] == G['k'].n * G['k'].n")
    assert sources == [
        ("L['past'][3].stride()[2]", "L['past'][3]", "stride", 2),
        ("G['k'].n", "G['k'].n", None, 0),
    ]


def test_a_guard_parses_with_the_values_of_its_sources():
    code = "torch.sym_max(L['x'].size()[0], 1) % L['k'] == 0"
    values = dict(zip(find_sources(code), [parse("2*n"), parse("k")]))
    assert parse_guard(code, values) is parse("max(2*n, 1) % k == 0")


@pytest.mark.parametrize("code", ["L['unresolved'] > 1", "unknown_function(3) > 1"])
def test_an_unresolved_source_or_unknown_function_raises(code):
    with pytest.raises(DimwiseError):
        parse_guard(code, {})
