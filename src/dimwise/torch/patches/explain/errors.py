"""Adds the model's line, a failing size and a fix to torch's shape errors, keeping their types.

The replacement of `prettify_results` can go once torch can suggest a Dim with a single value.
"""

import functools
from contextvars import ContextVar
from typing import Any

from torch._dynamo.exc import UserError, UserErrorType
from torch.export import _trace
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, DimConstraints, ShapeEnv

from dimwise.torch.diagnostics.constraint_errors import explain_export_error, explain_marked_dims
from dimwise.torch.diagnostics.data_dependent_errors import explain_data_dependence
from dimwise.torch.diagnostics.error_handling import suppress_diagnostic_errors
from dimwise.torch.install.patch_set import PatchSet

_EXPORT_PARAMETERS = ("mod", "args", "kwargs", "dynamic_shapes")
_export_envs: ContextVar[dict[str, Any] | None] = ContextVar("export_envs", default=None)
"""The first "checked" and the first "violated" ShapeEnv of the export in progress.

torch does not expose the ShapeEnv of a failed export. If export is retried, the error of the first
attempt is raised.
"""


def _is_constraint_violation(error: Exception) -> bool:
    """Returns whether `error` reports that the guards violate `dynamic_shapes`."""
    if isinstance(error, UserError):
        return error.error_type == UserErrorType.CONSTRAINT_VIOLATION
    return isinstance(error, ConstraintViolationError) or "user-specified ranges" in str(error)


def _set_message(error: Any, message: str) -> None:
    """Replaces the text of `error` by `message`."""
    error.args = (message,)
    if isinstance(error, UserError):
        error.msg = error.message = message


def _register_export_patches(patches: PatchSet) -> None:
    """Adds the replacements that explain a failed `torch.export.export` to `patches`."""
    original_export = patches.original(_trace, "_export")
    process_inputs = patches.original(_trace, "_process_export_inputs")
    original_prettify = patches.original(DimConstraints, "prettify_results")

    @functools.wraps(original_export)
    def _export(*positional: Any, **keywords: Any) -> Any:
        """Returns torch's program for `positional` and `keywords`.

        It adds the causes and valid `dynamic_shapes` to a constraint violation.
        """
        envs: dict[str, Any] = {}
        with _export_envs.set(envs):
            try:
                return original_export(*positional, **keywords)
            except (UserError, ConstraintViolationError, ValueError) as error:
                if envs and _is_constraint_violation(error):
                    with suppress_diagnostic_errors():
                        arguments = dict(zip(_EXPORT_PARAMETERS, positional)) | keywords
                        model, *inputs = map(arguments.get, _EXPORT_PARAMETERS)
                        args, kwargs, _, shapes, _ = process_inputs(model, *inputs)
                        env = envs.get("violated", envs["checked"])
                        text = explain_export_error(error.args[0], env, model, args, kwargs, shapes)
                        _set_message(error, text)
                raise

    patches.set(_trace, "_export", _export)

    @patches.replace(DimConstraints)
    def prettify_results(
        self: Any,
        original_signature: Any,
        dynamic_shapes: Any,
        constraint_violation_error: Any,
        forced_specializations: Any,
    ) -> Any:
        """Returns torch's message, or `forced_specializations` if a single-valued Dim fails.

        `original_signature`, `dynamic_shapes` and `constraint_violation_error` are as in torch's
        original.
        """
        arguments = original_signature, dynamic_shapes, constraint_violation_error
        try:
            return original_prettify(self, *arguments, forced_specializations)
        except AssertionError as error:
            if "Cannot create Dim" not in str(error):
                raise
            return "".join(
                f"\n  - the guards specialize {name} to {value}."
                for name, value in forced_specializations.items()
            )


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements that extend torch's shape error messages to `patches`."""
    original_make_error = patches.original(ShapeEnv, "_make_data_dependent_error")
    original_produce_guards = patches.original(ShapeEnv, "produce_guards_verbose")

    @patches.replace(ShapeEnv)
    def _make_data_dependent_error(
        self: Any, expr: Any, unhinted_expr: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns torch's error for `expr`, with `unhinted_expr` explained after its summary.

        `args` and `kwargs` are as in torch's original.
        """
        error = original_make_error(self, expr, unhinted_expr, *args, **kwargs)
        with suppress_diagnostic_errors():
            summary, separator, details = error.args[0].partition("\n\n")
            explanation = explain_data_dependence(self, unhinted_expr)
            _set_message(error, summary + separator + explanation + details)
        return error

    @patches.replace(ShapeEnv)
    def produce_guards_verbose(self: Any, placeholders: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns torch's guards, and explains a violated `mark_dynamic` on `placeholders`.

        In export, it only records this ShapeEnv. `args` and `kwargs` are as in torch's original.
        """
        if (envs := _export_envs.get()) is not None:
            envs.setdefault("checked", self)
        try:
            return original_produce_guards(self, placeholders, *args, **kwargs)
        except ConstraintViolationError as error:
            if envs is not None:
                envs.setdefault("violated", self)
            else:
                with suppress_diagnostic_errors():
                    causes = explain_marked_dims(self, placeholders, kwargs.get("input_contexts"))
                    _set_message(error, error.args[0] + causes)
            raise

    _register_export_patches(patches)
