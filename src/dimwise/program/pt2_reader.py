"""Reads a .pt2 file's graph, which is JSON, without torch. Nothing is unpickled or evaluated."""

import ast
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from dimwise.errors import DimwiseError, InputError, LimitError
from dimwise.expr.node import SYMBOL, Expr
from dimwise.expr.operators import as_expr
from dimwise.program.graph import (
    CallNode,
    Graph,
    ProgramGraph,
    Tensor,
    parse_expression,
    read_ranges,
)

_SCHEMA_VERSION = 8
_MAX_JSON_BYTES = 2**30
_ELEMENT_BYTES = {
    code: size
    for size, codes in {
        1: (1, 2, 12, 29, 30, 31, 32, 33),
        2: (3, 6, 13, 28),
        4: (4, 7, 9, 34),
        8: (5, 8, 10, 35),
        16: (11,),
    }.items()
    for code in codes
}
"""The element size for each dtype code of torch's schema."""
_INFIX_OPERATORS = {
    "Add": "+",
    "Mul": "*",
    "Pow": "**",
    "Rational": "/",
    "Equality": "==",
    "Unequality": "!=",
    "LessThan": "<=",
    "StrictLessThan": "<",
    "GreaterThan": ">=",
    "StrictGreaterThan": ">",
    "ExprCondPair": ",",
}
_MALFORMED_DATA_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    OverflowError,
    AttributeError,
    RecursionError,
    zlib.error,
)


def read_pt2_file(path: str | os.PathLike[str]) -> ProgramGraph:
    """Returns the graph of the .pt2 file at `path`; raises `InputError` if it is malformed."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_archive(archive)
    except zipfile.BadZipFile, EOFError:
        raise InputError(f"{path} is not a whole archive written by torch.export.save") from None
    except DimwiseError as error:
        raise type(error)(f"cannot read {path}: {error}") from None
    except (
        *_MALFORMED_DATA_ERRORS,
        RuntimeError,
    ) as error:  # zipfile raises RuntimeError for an encrypted member
        raise InputError(f"cannot read {path}: its graph is malformed ({error!r})") from None


def _load_json_members(archive: zipfile.ZipFile, pattern: str) -> list[Any]:
    """Returns the decoded members of `archive` whose path below the root matches `pattern`."""
    members = [
        info for info in archive.infolist() if re.fullmatch(f"[^/]+/{pattern}", info.filename)
    ]
    if sum(info.file_size for info in members) > _MAX_JSON_BYTES:
        raise LimitError(f"its graph exceeds the limit of {_MAX_JSON_BYTES:,} bytes")
    return [json.loads(archive.read(info)) for info in members]


def _read_archive(archive: zipfile.ZipFile) -> ProgramGraph:
    """Returns the graph of the one program in `archive`."""
    programs = _load_json_members(archive, r"models/model\.json") or _load_json_members(
        archive, r"models/[^/]+\.json"
    )
    if len(programs) != 1:
        raise InputError(f"it holds {len(programs) or 'no'} programs saved by torch.export.save")
    program = programs[0]
    if (version := program["schema_version"]["major"]) != _SCHEMA_VERSION:
        raise InputError(f"its torch schema version is {version}; expected {_SCHEMA_VERSION}")
    module = program["graph_module"]
    graph = _read_graph(module["graph"])
    files = {
        name: f"data/{directory}/{payload['path_name']}"
        for directory in ("weights", "constants")
        for member in _load_json_members(archive, rf"data/{directory}/[^/]+_config\.json")
        for name, payload in member["config"].items()
    }
    file_sizes = {info.filename.partition("/")[2]: info.file_size for info in archive.infolist()}
    inputs: dict[str, Any] = {}
    weights: dict[str, int] = {}  # a file holds one storage, which weights may share
    for entry in module["signature"]["input_specs"]:
        ((kind, spec),) = entry.items()
        if kind == "constant_input":
            ((tag, value),) = spec["value"].items()
            inputs[spec["name"]] = None if tag == "as_none" else value
        elif kind == "user_input":
            for name in _find_value_names(spec["arg"]):
                inputs[name] = graph.tensors.get(name) or graph.scalars.get(name)
        elif kind in ("parameter", "buffer", "tensor_constant"):
            tensor, name = graph.tensors[spec["arg"]["name"]], spec[f"{kind}_name"]
            size = tensor.element_bytes * math.prod(int(n) for n in tensor.sizes if n is not None)
            file = files.get(name, name)  # the file of a fake tensor is empty
            weights[file] = max(size, file_sizes.get(file, 0), weights.get(file, 0))
    bounds = {
        text: (r["min_val"], r["max_val"]) for text, r in program["range_constraints"].items()
    }
    return ProgramGraph(
        graph,
        inputs,
        list(map(str, module["module_call_graph"][0]["signature"]["forward_arg_names"] or ())),
        sum(weights.values()),
        read_ranges(bounds),
        dict(_find_hints(module["graph"])),
        list(map(str, program.get("guards_code", ()))),
        dict(json.loads(module.get("metadata", {}).get("custom", "{}"))),
    )


def _read_graph(graph: Any) -> Graph:
    """Returns the serialized `graph` as a `Graph`."""
    tensors = {
        name: Tensor(
            [_read_scalar(size) for size in meta["sizes"]],
            [_read_scalar(stride) for stride in meta["strides"]],
            _ELEMENT_BYTES[meta["dtype"]],
            (meta["dtype"], meta["device"]),
        )
        for name, meta in graph["tensor_values"].items()
    }
    values = graph["sym_int_values"] | graph["sym_bool_values"]
    scalars = {name: _read_scalar(value) for name, value in values.items()}
    nodes = [_read_call(node) for node in graph["nodes"]]
    inputs, outputs = (list(_find_value_names(graph[key])) for key in ("inputs", "outputs"))
    return Graph(nodes, outputs, tensors, scalars, inputs)


def _read_call(node: Any) -> CallNode:
    """Returns the serialized `node` as a `CallNode`."""
    operands, bodies = {}, {}
    constants: dict[str, Any] = {}
    for index, argument in enumerate(node["inputs"]):
        name = argument["name"] or str(index)
        ((tag, value),) = argument["arg"].items()
        if tag == "as_graph":
            bodies[str(value["name"])] = _read_graph(value["graph"])
            continue
        operands[name] = list(_find_value_names(argument["arg"]))
        if tag in ("as_int", "as_bool"):
            constants[name] = int(value)
        elif tag == "as_ints":
            constants[name] = list(map(int, value))
        elif tag == "as_sym_ints":
            constants[name] = [int(n["as_int"]) if "as_int" in n else None for n in value]
    results: list[str | None] = []
    for output in node["outputs"]:
        results += list(_find_value_names(output)) or [None]
    name = str(node.get("name") or next(filter(None, results), ""))
    operator = node["target"].removeprefix("torch.ops.")
    stack = str(node["metadata"].get("stack_trace", ""))
    return CallNode(name, operator, operands, constants, results, bodies, stack)


def _find_value_names(argument: Any) -> Iterator[str]:
    """Yields the names of the values that the serialized `argument` refers to, at any depth."""
    if isinstance(argument, list):
        for item in argument:
            yield from _find_value_names(item)
    elif isinstance(argument, dict):
        for key, value in argument.items():
            yield from (
                [value]
                if key in ("name", "as_name") and type(value) is str
                else _find_value_names(value)
            )


def _find_hints(graph: Any) -> Iterator[tuple[Expr, int]]:
    """Yields each symbol of the serialized `graph` that has a hint, with that hint."""
    sizes = [size for meta in graph["tensor_values"].values() for size in meta["sizes"]]
    for size in [*sizes, *graph["sym_int_values"].values()]:
        if (hint := size.get("as_expr", {}).get("hint")) and (
            expression := _read_scalar(size)
        ) is not None:
            if expression.op == SYMBOL:
                yield expression, int(hint["as_int"])


def _read_scalar(value: Any) -> Expr | None:
    """Returns the serialized integer or boolean `value` as an expression; None if unsupported."""
    ((tag, content),) = value.items()
    if tag == "as_expr":
        return _parse_srepr(content["expr_str"])
    return as_expr(bool(content) if tag == "as_bool" else int(content))


@lru_cache(maxsize=4096)
def _parse_srepr(text: str) -> Expr | None:
    """Returns the sympy `srepr` string `text` as an expression; None if unsupported.

    torch saves `2*s0` as `Mul(Integer(2), Symbol('s0', integer=True))`.
    """
    try:
        return parse_expression(_format_infix(ast.parse(text, mode="eval").body))
    except (SyntaxError, MemoryError, *_MALFORMED_DATA_ERRORS):
        return None


def _format_infix(node: ast.expr) -> str:
    """Returns `node`, the syntax tree of an `srepr` string, as text that `parse` accepts."""
    match node:
        case ast.Name("true" | "false" as name):
            return name.title()
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], keywords):
            if not name.isidentifier() or "integer" not in [keyword.arg for keyword in keywords]:
                raise ValueError(f"{name} is not an integer symbol")
            return name
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
            return f"({float(digits)!r})"
        case ast.Call(ast.Name("Integer"), [value]):
            return f"({_format_infix(value)})"
        case ast.Call(ast.Name(name), arguments) if name in _INFIX_OPERATORS:
            return f"({f' {_INFIX_OPERATORS[name]} '.join(map(_format_infix, arguments))})"
        case ast.Call(ast.Name(name), arguments):
            return f"{name}({', '.join(map(_format_infix, arguments))})"
    return ast.unparse(node)
