"""The user's own names for the symbols of a trace. `snapshot` is that of the ShapeEnv `env`."""

from typing import Any

from torch._dynamo.source import ConstantSource

from dimwise.program.guard_parser import SOURCE_PATTERN, format_source
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.snapshot import ShapeEnvSnapshot


def find_dim_names(env: Any, snapshot: ShapeEnvSnapshot) -> dict[str, str]:
    """Returns the `Dim` name in `env`, such as `2*n + 1`, for each `snapshot` symbol with one."""
    names, names_by_source = {}, tables.get_dim_names(env)
    for symbol, traced in snapshot.symbols.items():
        for source in reversed(traced.sources):
            if isinstance(source, ConstantSource):  # the root of a derived Dim
                names[symbol.name] = source.name
            elif source.name in names_by_source:
                names[symbol.name] = names_by_source[source.name]
    return names


def find_symbol_names(env: Any, snapshot: ShapeEnvSnapshot) -> dict[str, str]:
    """Returns an operand for each input symbol of `snapshot`: its `Dim` in `env`, or its source."""
    sources = {
        symbol.name: format_source(traced.sources[0].name)
        for symbol, traced in snapshot.symbols.items()
        if traced.sources and SOURCE_PATTERN.fullmatch(traced.sources[0].name)
    }
    return sources | {
        symbol: name if name.isidentifier() else f"({name})"
        for symbol, name in find_dim_names(env, snapshot).items()
    }
