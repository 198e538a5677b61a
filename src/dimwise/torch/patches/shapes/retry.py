"""Traces again under torch's rules where a size that only the plug-in keeps symbolic fails a trace.

Some operators have no symbolic form, and stock torch gives them a constant for the length of
`x[:10]` or for a `Dim.AUTO` size of 1. A predicate on data may also be decidable only where equal
sizes share a symbol. No other failure is retried, and each retry is counted and logged.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import convert_frame, exc
from torch.export import _trace
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from dimwise.errors import DimwiseError
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.statistics import statistics
from dimwise.torch.shape_env.tracing_mode import (
    generalized_sizes,
    is_at_declared_minimums,
    use_torch_rules,
)

_log = logging.getLogger("dimwise.torch.retry")


def _walk_context(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error`, and each error during whose handling the previous one was raised."""
    while error is not None:
        yield error
        error = error.__context__


def _trace_with_retry(trace: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Returns `trace(*args, **kwargs)`. If both attempts fail, raises the error of the first."""
    constant_count, equal_count = generalized_sizes.constant_count, generalized_sizes.equal_count
    try:
        return trace(*args, **kwargs)
    except exc.SkipFrame:
        raise
    except Exception as error:
        causes = [*_walk_context(error)]
        if is_at_declared_minimums.get() or any(isinstance(e, DimwiseError) for e in causes):
            raise
        needs_equal_sizes = generalized_sizes.equal_count > equal_count and any(
            isinstance(cause, GuardOnDataDependentSymNode) for cause in causes
        )
        if generalized_sizes.constant_count == constant_count and not needs_equal_sizes:
            raise
        try:
            with use_torch_rules():
                result = trace(*args, **kwargs)
        except Exception:
            pass
        else:
            statistics.fallbacks["a trace that needed torch's own rules for sizes"] += 1
            _log.info("traced again under torch's rules for sizes", exc_info=error)
            return result
        raise error


def register_patches(patches: PatchSet) -> None:
    """Adds the second trace to `patches`, for Dynamo and for export."""
    original_compile = patches.original(convert_frame, "compile_frame")
    original_export = patches.original(_trace, "_export")

    @patches.replace(convert_frame)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        """Returns the compiled frame for `args` and `kwargs`; retries under torch's rules."""
        return _trace_with_retry(original_compile, *args, **kwargs)

    @patches.replace(_trace)
    def _export(*args: Any, **kwargs: Any) -> Any:
        """Returns the program for `args` and `kwargs`; retries under torch's rules."""
        return _trace_with_retry(original_export, *args, **kwargs)
