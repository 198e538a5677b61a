"""Parses the Python source text of the guards of Dynamo and of exported programs.

A guard refers to values by source: `L['x'].size()[0] % 8 == 0` has the one source
`L['x'].size()[0]`. The caller resolves each source to an expression; no text is evaluated here.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from dimwise.errors import InputError
from dimwise.expr.node import Expr
from dimwise.text.parser import parse

_ACCESSORS = r"(?:\[[^\]]*\]|\.\w+(?:\(\))?)*"
SOURCE_PATTERN = re.compile(rf"L\['(\w+)'\]({_ACCESSORS})")
"""A source rooted at a local variable. The groups are the variable and the accessors after it."""
_LOCAL_OR_GLOBAL_SOURCE = re.compile(rf"\b[LG]\['\w+'\]{_ACCESSORS}")
_TENSOR_PROPERTY = re.compile(r"(.*)\.(size|stride)\(\)\[(\d+)\]")
_MODULE_PREFIX = re.compile(r"\b(torch\._?sym_|math\.)")


class GuardSource(NamedTuple):
    """One value that a guard reads, such as `L['past'][3].size()[2]`."""

    text: str
    base: str
    """The source of the tensor, `L['past'][3]`, if `tensor_property` is set; otherwise `text`."""
    tensor_property: str | None = None
    """`size` or `stride`."""
    dim: int = 0


def find_sources(code: str) -> list[GuardSource]:
    """Returns the distinct sources in the guard text `code`, in order of appearance."""
    return [
        GuardSource(text, match[1], match[2], int(match[3]))
        if (match := _TENSOR_PROPERTY.fullmatch(text))
        else GuardSource(text, text)
        for text in dict.fromkeys(_LOCAL_OR_GLOBAL_SOURCE.findall(code))
    ]


def parse_guard(code: str, values: Mapping[GuardSource, Expr | None]) -> Expr:
    """Returns the guard text `code` as an expression, with each source replaced from `values`.

    Raises a `DimwiseError` if a source has no value, or if `code` uses unsupported syntax.
    """
    placeholders, symbols = {}, {}
    for index, source in enumerate(find_sources(code)):
        if (value := values.get(source)) is None:
            raise InputError(f"cannot parse the guard {code}: {source.text} has no symbolic value")
        placeholders[source.text] = placeholder = f"source{index}"
        symbols[placeholder] = value
    text = _LOCAL_OR_GLOBAL_SOURCE.sub(lambda match: placeholders[match[0]], code)
    return parse(_MODULE_PREFIX.sub("", text), symbols)


def format_source(text: str) -> str:
    """Returns `text` with each source in user syntax: `L['x'].size()[0]` becomes `x.shape[0]`."""
    return SOURCE_PATTERN.sub(r"\1\2", text).replace(".size()[", ".shape[")
