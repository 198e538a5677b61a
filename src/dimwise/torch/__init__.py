"""The PyTorch plug-in: `install()` makes torch do its symbolic shape arithmetic with dimwise."""

import importlib
from typing import TYPE_CHECKING, Any

from dimwise.torch.install.api import enabled, install, is_installed, summary, uninstall
from dimwise.torch.install.patch_set import UnsupportedTorchError
from dimwise.torch.install.statistics import CrossCheckError, Summary

if TYPE_CHECKING:
    from dimwise.torch.diagnostics.dim_suggestions import SuggestedDims, suggest_dims
    from dimwise.torch.diagnostics.report import Report, report
    from dimwise.torch.exporter.api import export
    from dimwise.torch.exporter.path_plot import plot_paths
    from dimwise.torch.exporter.paths import CoverageError, Path, paths
    from dimwise.torch.recording.dispatcher import UnsupportedCallError
    from dimwise.torch.recording.exported_calls import ExportedCalls, export_calls
    from dimwise.torch.recording.recorded_calls import RecordedCalls
    from dimwise.torch.recording.recorder import record_calls
    from dimwise.torch.verification.api import VerificationError, verify
    from dimwise.torch.warmup.api import warm_up

# These are loaded on first use, so that importing this package does not import torch.
_LAZY_MODULES = {
    "CoverageError": "exporter.paths",
    "Path": "exporter.paths",
    "VerificationError": "verification.api",
    "paths": "exporter.paths",
    "plot_paths": "exporter.path_plot",
    "export": "exporter.api",
    "record_calls": "recording.recorder",
    "RecordedCalls": "recording.recorded_calls",
    "export_calls": "recording.exported_calls",
    "ExportedCalls": "recording.exported_calls",
    "UnsupportedCallError": "recording.dispatcher",
    "verify": "verification.api",
    "warm_up": "warmup.api",
    "Report": "diagnostics.report",
    "report": "diagnostics.report",
    "SuggestedDims": "diagnostics.dim_suggestions",
    "suggest_dims": "diagnostics.dim_suggestions",
}

__all__ = [
    "CoverageError",
    "CrossCheckError",
    "ExportedCalls",
    "Path",
    "RecordedCalls",
    "Report",
    "SuggestedDims",
    "Summary",
    "UnsupportedCallError",
    "UnsupportedTorchError",
    "VerificationError",
    "enabled",
    "export",
    "export_calls",
    "install",
    "is_installed",
    "paths",
    "plot_paths",
    "record_calls",
    "report",
    "suggest_dims",
    "summary",
    "uninstall",
    "verify",
    "warm_up",
]


def __getattr__(name: str) -> Any:
    """Imports and returns the public object `name`."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    """Returns the public names."""
    return sorted(__all__)
