"""Generates and compiles the Python code of a graph once, until a pass changes the graph.

ExecuTorch does both after every pass, and for every existing partition each time it creates
another. Dynamic shapes create more partitions. Remove this patch when FX caches unchanged code.

Saves 12% of lowering a 12-layer Llama to ExecuTorch (CPU time, running each call both ways).
"""

import os
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter, is_
from types import CodeType
from typing import Any

from torch.fx import graph, graph_module

from dimwise.torch.install.patch_set import PatchSet

_get_printed_attributes = attrgetter("name", "op", "target", "_args", "_kwargs", "type")
"""Any change to a node replaces one of these objects, because its arguments are immutable."""


def _take_snapshot(nodes: Any) -> list[object]:
    """Returns the objects that determine the code of `nodes`, for comparison by identity."""
    parts: list[object] = []
    for node in nodes:
        parts += _get_printed_attributes(node)
        parts += node, node.meta.get("is_wrapped")
    return parts


def _is_cacheable(codegen: Any, options: dict[str, Any]) -> bool:
    """Returns whether `codegen` with `options` reads only the nodes, and no metadata or hook."""
    if any(options.values()) or "FX_GRAPH_SHOW_META" in os.environ:
        return False
    return type(codegen) is graph.CodeGen and codegen._body_transformer is None


@lru_cache(128)
def _compile_source(source: str) -> CodeType:
    """Returns the code object for `source`, with an empty filename."""
    return compile(source, "", "exec", dont_inherit=True)


def _replace_filename(code: CodeType, filename: str) -> CodeType:
    """Returns a copy of `code`, and of its nested code objects, that reports `filename`."""
    constants = [
        _replace_filename(c, filename) if isinstance(c, CodeType) else c for c in code.co_consts
    ]
    return code.replace(co_filename=filename, co_consts=tuple(constants))


class _CachedCode:
    """The last generated code of a graph. It becomes None when the graph is copied or pickled."""

    def __init__(self, snapshot: list[object], code: Any) -> None:
        """Stores `code` with the `snapshot` of the graph that it was generated from."""
        self.snapshot, self.code = snapshot, code

    def __reduce__(self) -> Any:
        """Returns a reduction that unpickles as None."""
        return type(None), ()


def register_patches(patches: PatchSet) -> None:
    """Adds the cached code generation and compilation of FX graphs to `patches`."""
    patches.require(graph.CodeGen, "_gen_python_code")
    original_code = patches.original(graph.Graph, "python_code")

    @patches.replace(graph.Graph)
    def python_code(self: Any, root_module: str, *args: Any, **kwargs: Any) -> Any:
        """Returns the cached code for `root_module` if no node has changed."""
        if args or root_module != "self" or not _is_cacheable(self._codegen, kwargs):
            return original_code(self, root_module, *args, **kwargs)
        snapshot, cached = (
            [self._codegen._func_name, *_take_snapshot(self.nodes)],
            vars(self).get("last_code"),
        )
        if (
            cached is None
            or len(cached.snapshot) != len(snapshot)
            or not all(map(is_, cached.snapshot, snapshot))
        ):
            cached = self.last_code = _CachedCode(snapshot, original_code(self, root_module))
        return replace(cached.code, globals=cached.code.globals.copy())

    @patches.replace(graph_module)
    def _exec_with_source(src: str, globals: dict[str, Any], co_fields: Any = None) -> None:
        """Executes `src` in `globals`, reusing the code object of an identical source."""
        filename = graph_module._loader.cache(src, globals, co_fields)
        exec(_replace_filename(_compile_source(src), filename), globals)
