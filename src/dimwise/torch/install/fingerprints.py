"""Fingerprints: a hash of the source of each function of torch that the plug-in depends on."""

import hashlib
import inspect
import json
import linecache
import re
from collections.abc import Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import CodeType
from typing import Any

from dimwise.torch.install.code_objects import walk_code

FINGERPRINT_PATH = Path(__file__).with_name("fingerprints.json")


def get_source(member: Any) -> str | None:
    """Returns the source of the function or property `member`; None for a class or C code."""
    function: Any = member.fget if isinstance(member, property) else member
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return None
    return _read_source(function.__code__, function.__code__.co_filename)


@cache
def _read_source(code: CodeType, path: str) -> str | None:
    """Returns the source of `code`, or None. Code from another file `path` can compare equal."""
    # `inspect.getsource` tokenizes, which would make installation a quarter of a second slower.
    lines = linecache.getlines(path)
    last_line = max(line or 0 for nested in walk_code(code) for _, _, line in nested.co_lines())
    body = lines[code.co_firstlineno - 1 : last_line]
    if not body:
        return None
    # Which closing lines have bytecode depends on the version of Python.
    is_inside = re.compile(rf"\s*$|\s*[#)]| {{{len(body[0]) - len(body[0].lstrip()) + 1}}}").match
    return "".join([*body, *takewhile(is_inside, lines[last_line:])])


def compute_fingerprint(member: Any) -> str:
    """Returns a hash of the source of `member`, without indentation and comment lines."""
    return _hash_source(get_source(member) or "")


@cache
def _hash_source(source: str) -> str:
    """Returns the fingerprint of the text `source`."""
    lines = (line.strip() for line in source.splitlines())
    code = "\n".join(line for line in lines if line and not line.startswith("#"))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


@cache
def load_tested_releases() -> dict[str, dict[str, str]]:
    """Returns, for each tested release of torch, the fingerprints by qualified name."""
    table: dict[str, dict[str, str]] = json.loads(FINGERPRINT_PATH.read_bytes())
    return table


def find_changed_members(members: Mapping[str, Any]) -> list[str]:
    """Returns the names in `members` that have recorded fingerprints and match none of them."""
    releases = load_tested_releases().values()
    return [
        name
        for name, member in members.items()
        if (recorded := [release[name] for release in releases if name in release])
        and compute_fingerprint(member) not in recorded
    ]
