"""Lists the patches and the private APIs of torch in use, and checks them against fingerprints."""

import importlib
import pkgutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dimwise.errors import InputError
from dimwise.torch.install.fingerprints import find_changed_members, load_tested_releases
from dimwise.torch.install.patch_set import PatchSet, UnsupportedTorchError, get_qualified_name

_PACKAGES = ["tracing", "shapes", "inductor", "speed", "explain"]
"""The packages of `patches`. They apply in this order, each in the order of its `PATCHES`."""

_SYM_NODE = "torch.fx.experimental.sym_node.SymNode"
_SYMBOLIC_SHAPES = "torch.fx.experimental.symbolic_shapes"
_SHAPE_ENV = f"{_SYMBOLIC_SHAPES}.ShapeEnv"

WRAPPER_ORDER = {
    # The rules for sizes refine the engine's arithmetic and guards, so they are outside those.
    **{
        f"{_SYM_NODE}.{name}": ["tracing.arithmetic", "shapes.python_values"]
        for name in ("abs", "bitwise_xor", "ceil", "floor", "sym_log2")
    },
    **{
        f"torch.SymInt.__{name}__": ["tracing.arithmetic", "shapes.math_domains"]
        for name in ("floordiv", "mod", "rfloordiv", "rmod")
    },
    **{
        f"{_SYM_NODE}.{name}": ["tracing.guarding", "shapes.rule_dispatch"]
        for name in ("guard_bool", "guard_or_false", "guard_or_true")
    },
    f"{_SYM_NODE}.bool_": ["tracing.guarding", "shapes.rule_dispatch", "shapes.short_circuits"],
    f"{_SYMBOLIC_SHAPES}._guard_or": ["tracing.guarding", "shapes.rule_dispatch"],
    "torch._export.non_strict_utils._NonStrictTorchFunctionHandler._override": [
        "shapes.python_values",
        "shapes.recurrences",
    ],
    f"{_SHAPE_ENV}.create_symbol": ["tracing.declared_dims", "shapes.zero_one"],
    # Diagnostics are outermost, so that they describe the final guards, error or program.
    f"{_SHAPE_ENV}.produce_guards_verbose": [
        "tracing.declared_dims",
        "shapes.zero_one",
        "explain.errors",
        "explain.recompiles",
    ],
    "torch.export._trace._export": ["shapes.retry", "explain.errors", "explain.program_metadata"],
    "torch._subclasses.fake_tensor.FakeTensorMode.dispatch": [
        "shapes.memory_formats",
        "shapes.contiguity",
        "shapes.aliasing",
        "shapes.broadcasting",
    ],
}
"""The patches of each function that has several, innermost first. A test compares this table with
the patch sets that `prepare_installation` builds. A scoped patch is outside all of these."""

PRIVATE_APIS = {
    "domain": {  # Also for `diagnostics`.
        "torch.export.dynamic_shapes": """_check_dynamic_shapes _combine_args _tree_map_with_path
            _DimHint _DimHintType _IntWrapper _normalize_dynamic_shapes""",
        "torch._library.opaque_object": "is_custom_class_obj",
        "torch.fx.Node": "_rename",
    },
    "exporter": {
        "torch": "_debug_has_internal_overlap",
        "torch.SymBool": "__format__ __reduce_ex__ __repr__",
        "torch.SymFloat": "__format__ __reduce_ex__ __repr__",
        "torch.SymInt": "__format__ __hash__ __reduce_ex__ __repr__",
        "torch._C": "_set_grad_enabled",
        "torch._VF": "gru lstm rnn_relu rnn_tanh",
        "torch._dispatch.python": "enable_python_dispatcher",
        "torch._export.non_strict_utils": "_clean_dynamic_markers make_fake_inputs",
        "torch._export.non_strict_utils._NonStrictTorchFunctionHandler": "__torch_function__",
        "torch._export.passes.replace_autocast_with_hop_pass": "replace_autocast_with_hop_pass",
        "torch._export.passes.replace_set_grad_with_hop_pass": "replace_set_grad_with_hop_pass",
        "torch._export.utils": "_name_hoo_subgraph_placeholders",
        "torch._guards": "detect_fake_mode tracing",
        "torch._higher_order_ops.cond": "_merge_output cond_op",
        "torch._higher_order_ops.scan": "scan_op",
        "torch._higher_order_ops.while_loop": "while_loop_op",
        "torch._subclasses.fake_tensor.FakeTensor": "__setattr__",
        "torch._subclasses.fake_tensor.SymNumberMemoDescriptor": "__set__",
        "torch.fx.experimental.proxy_tensor": "get_proxy_slot set_proxy_slot track_tensor_tree",
        "torch._prims_common": "is_contiguous_or_false",
        "torch.export._trace": """_export_to_aten_ir_make_fx _fixup_key _ignore_backend_decomps
            _non_strict_export _strip_root create_functional_call make_fake_inputs
            produce_guards_and_solve_constraints register_buffer_assignment_hook""",
        _SYMBOLIC_SHAPES: "compute_unbacked_bindings",
        _SHAPE_ENV: """_init _maybe_evaluate_static _set_replacement _suppress_guards_tls
            _update_var_to_range create_symbol create_symintnode evaluate_expr
            guard_or_defer_runtime_assert""",
    },
    "recording": {
        "torch._export.serde.serialize": "serialize",
        "torch.export.pt2_archive._package": """_package_constants _package_payload_config
            _package_state_dict""",
    },
    "warmup": {
        "torch._dynamo.convert_frame": "FRAME_COMPILE_COUNTER",
        "torch._dynamo.eval_frame": "_debug_get_cache_entry_list skip_code",
        "torch._dynamo.utils": "orig_code_map",
        # These produce the guard text that `warmup.dynamo_guards` parses.
        "torch._dynamo.guards": "get_tensor_guard_code_part get_verbose_code_part",
        "torch._dynamo.guards.GuardManagerWrapper": """__str__ construct_manager_string
            get_guard_lines""",
    },
}
"""For each package, the space-separated private members of each module or class of torch that it
calls outside the installed patches, or replaces in a scope. Those of `domain` are checked at
installation, and the others when their package is used."""


@dataclass(frozen=True)
class Patch:
    """A module with a function `register_patches(patch_set)`, listed in its package's `PATCHES`."""

    name: str
    """The name that `install(skip=...)` accepts, such as `speed.fake_cache`."""
    is_optional: bool

    def create_patch_set(self, earlier: Sequence[PatchSet]) -> PatchSet:
        """Returns the unapplied changes of this patch, which wrap those of `earlier`."""
        patch_set = PatchSet(earlier)
        try:
            module = importlib.import_module(f"dimwise.torch.patches.{self.name}")
            module.register_patches(patch_set)
        except (ImportError, AttributeError) as error:
            raise UnsupportedTorchError(str(error)) from error
        return patch_set


@dataclass
class Installation:
    """Patch sets that are applied in order and reverted together."""

    patch_sets: list[PatchSet] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each omitted patch, by name."""

    def apply(self) -> None:
        """Applies the patch sets. After an exception, `revert` undoes the part that was applied."""
        for patch_set in self.patch_sets:
            patch_set.apply()

    def revert(self) -> None:
        """Restores torch and runs the uninstall callbacks. Ctrl-C is re-raised only after that."""
        try:
            for patch_set in reversed(self.patch_sets):
                patch_set.revert()
            for patch_set in self.patch_sets:
                patch_set.run_uninstall_callbacks()
        except KeyboardInterrupt:
            self.revert()
            raise


def list_patches() -> Iterator[Patch]:
    """Yields every patch, in the order of application."""
    for package_name in _PACKAGES:
        package = importlib.import_module(f"dimwise.torch.patches.{package_name}")
        for name in package.PATCHES:
            yield Patch(f"{package_name}.{name}", getattr(package, "OPTIONAL", False))


def resolve_private_apis(package: str) -> dict[str, Any]:
    """Returns the current value of each member in `PRIVATE_APIS[package]`, by qualified name."""
    patch_set = PatchSet()
    for path, names in PRIVATE_APIS[package].items():
        try:
            patch_set.require(pkgutil.resolve_name(path), names)
        except (ImportError, AttributeError) as error:
            raise UnsupportedTorchError(f"{path} is missing") from error
    return patch_set.dependencies


def require_declaration(package: str, owner: Any, name: str) -> None:
    """Raises `LookupError` unless `PRIVATE_APIS[package]` lists the member `name` of `owner`."""
    path = get_qualified_name(owner, name).rpartition(".")[0]
    if name not in PRIVATE_APIS[package].get(path, "").split():
        raise LookupError(f"{path}.{name} is not declared in PRIVATE_APIS[{package!r}]")


def _check_fingerprints(members: Mapping[str, Any]) -> None:
    """Raises `UnsupportedTorchError` if the source of one of `members` is not a tested one."""
    if changed := find_changed_members(members):
        raise UnsupportedTorchError(f"the source of {', '.join(changed)} differs")


def _format_unsupported(cause: Exception, dependent: str) -> str:
    """Returns the message for a torch in which `cause` prevents `dependent` from working."""
    import torch

    return (
        f"torch {torch.__version__} is not supported "
        f"(supported: {', '.join(load_tested_releases())}): {cause}, and {dependent} requires it."
    )


def check_private_apis(package: str, applied: Sequence[PatchSet] = ()) -> None:
    """Raises `UnsupportedTorchError` if a private API of `package` is missing or has changed.

    For a member that a patch set in `applied` depends on, the original is checked.
    """
    try:
        members = resolve_private_apis(package)
        for patch_set in applied:
            members |= {k: v for k, v in patch_set.dependencies.items() if k in members}
        _check_fingerprints(members)
    except UnsupportedTorchError as error:
        message = _format_unsupported(error, f"dimwise.torch.{package}")
        raise UnsupportedTorchError(message) from error


def is_tested_release() -> bool:
    """Imports torch, and returns whether its release has recorded fingerprints."""
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        releases = " or ".join(load_tested_releases())
        raise UnsupportedTorchError(f"the plug-in needs torch {releases}: {error}") from error
    return torch.__version__.partition("+")[0] in load_tested_releases()


def resolve_skipped_patches(skip: Collection[str]) -> dict[str, str]:
    """Returns the reason, by name, for each patch that `skip` names directly or by its package."""
    patches = {patch: {patch.name, patch.name.partition(".")[0]} for patch in list_patches()}
    if unknown := set(skip).difference(*patches.values()):
        known = ", ".join(patch.name for patch in patches)
        raise InputError(f"no patch is named {', '.join(sorted(unknown))}; the patches are {known}")
    return {patch.name: "on request" for patch, names in patches.items() if names & set(skip)}


def prepare_installation(skip: Collection[str]) -> Installation:
    """Returns the checked, unapplied patch sets, without the patches and packages in `skip`."""
    installation = Installation(skipped=resolve_skipped_patches(skip))
    for patch in list_patches():
        if patch.name in installation.skipped:
            continue
        try:
            patch_set = patch.create_patch_set(installation.patch_sets)
            _check_fingerprints(patch_set.dependencies)
        except UnsupportedTorchError as error:
            if not patch.is_optional:
                message = _format_unsupported(error, f"patch {patch.name!r}")
                raise UnsupportedTorchError(f"{message} No patch was applied.") from error
            installation.skipped[patch.name] = str(error)
        else:
            installation.patch_sets.append(patch_set)
    check_private_apis("domain")
    return installation
