"""Defines the versions of a Triton kernel in Inductor's wrapper, and launches the right one.

A Python wrapper gets a `KernelDispatcher` under the kernel's name, which compiles all but the first
version on demand. An AOTInductor package contains every version, and selects one with `if`.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import sympy
from torch._inductor import codecache, config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.cpp_wrapper_gpu import CppWrapperGpu
from torch._inductor.codegen.triton import TritonKernel, TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, SymbolicCallArg
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.utils import Placeholder
from torch._inductor.virtualized import V

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.inductor.triton import launcher
from dimwise.torch.patches.inductor.triton.narrowing import INT32_MAX
from dimwise.torch.patches.inductor.triton.versions import (
    KernelVersion,
    build_versions,
    evaluate_bound,
)

_CPP_MULTIPLIER = """\
const int64_t divisor{0} = std::max<int64_t>(1, {1});
int64_t shift{0} = 31;
while ((1LL << (shift{0} - 31)) < divisor{0}) ++shift{0};
const int64_t multiplier{0} = ((1LL << shift{0}) - 1) / divisor{0} + 1 - (1LL << 32);"""
"""`launcher.compute_multiplier` in C++, for the index and the text of a divisor."""

_module_keys: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""Each live `KernelDispatcher`, with the cache key of its module."""


def _can_have_versions(kernel: Any) -> bool:
    """Returns whether `kernel` is a plain one, in a wrapper that can select among versions."""
    if (
        type(kernel) is not TritonKernel
        or kernel._in_multi_kernel
        or kernel.args.workspace_args
        or kernel.uses_tma
        or config.benchmark_kernel
        or not config.triton.divisible_by_16
    ):
        return False
    # Vectorization changes the order of a sum, which these settings promise to keep.
    is_ordered = config.deterministic or config.batch_invariant or config.numerics != "default"
    if is_ordered and kernel.features.is_reduction():
        return False
    wrapper, device_type = V.graph.wrapper_code, V.graph.get_current_device_or_throw().type
    if isinstance(wrapper, CppWrapperGpu):
        is_package = V.graph.aot_mode and config.triton.autotune_at_compile_time
        return bool(is_package) and device_type == "cuda"
    # A Python module that is tuned at compile time must compile nothing when it runs.
    is_lazy = (
        wrapper.defines_triton_kernels_as_code() and not config.triton.autotune_at_compile_time
    )
    return is_lazy and device_type in ("cuda", "cpu")


def _list_parameters(kernel: Any) -> list[str]:
    """Returns the names of the arguments that a launch of `kernel` passes."""
    names = [parameter.name for parameter in kernel.args.python_argdefs()[0]]
    return names + [f"{tree.prefix}numel" for tree in kernel.active_range_trees()]


def _list_conditions(version: KernelVersion) -> list[str]:
    """Returns the conditions of `version` on single arguments, as both Python and C++."""
    conditions = [f"{name} % {step} == 0" for name, step in version.multiples]
    for name in version.int32_arguments:
        conditions += [f"{name} >= 0", f"{name} <= {INT32_MAX}"]
    return conditions


def _generate_selector(versions: list[KernelVersion], parameters: list[str]) -> str:
    """Returns the source of the `select_version` of a dispatcher, which takes `parameters`."""
    lines = [f"lambda {', '.join(parameters)}: ("]
    for index, version in enumerate(versions):
        conditions = _list_conditions(version) + [f"{b} <= {INT32_MAX}" for b in version.bounds]
        suffix = f" if {' and '.join(conditions)} else" if conditions else ""
        lines.append(f"    ({index}, [{', '.join(version.divisors)}]){suffix}")
    return "\n".join([*lines, ")"])


def _define_dispatcher(kernel: Any, versions: list[KernelVersion], first_name: str) -> str:
    """Defines the dispatcher of `kernel`, whose first version is `first_name`; returns its name."""
    wrapper, parameters = V.graph.wrapper_code, _list_parameters(kernel)
    first_index = len(parameters) - len(kernel.args.sizevars) - len(kernel.active_range_trees())
    selector = _generate_selector(versions, parameters[first_index:])
    device_type = V.graph.get_current_device_or_throw().type
    # The first version may be defined later in the module, and is a future until that has loaded.
    kernels = [f"lambda: {first_name}"]
    for index, version in enumerate(versions[1:], 1):
        name = f"{first_name}_version{index}"
        source = version.source.replace(str(Placeholder.DESCRIPTIVE_NAME), name)
        source = source.replace(str(Placeholder.KERNEL_NAME), name).replace("#pragma CMT", "#")
        kernels.append(f"({name!r}, '''\n{source.strip()}\n''', {device_type!r})")
    definition = f"KernelDispatcher({first_index}, {selector}, [{', '.join(kernels)}])"
    # Subgraphs share this table with the root graph.
    if "KernelDispatcher" not in wrapper.src_to_kernel:
        wrapper.src_to_kernel["KernelDispatcher"] = "KernelDispatcher"
        wrapper.get_root_graph().header.splice(inspect.getsource(launcher).split('"""\n', 1)[1])
    if definition not in wrapper.src_to_kernel:
        name = f"{first_name}_dispatcher{len(wrapper.src_to_kernel)}"
        wrapper.src_to_kernel[definition] = name
        wrapper.define_kernel(name, definition)
    return str(wrapper.src_to_kernel[definition])


def _generate_cpp_condition(version: KernelVersion) -> str:
    """Returns the condition of `version` in C++, or "true".

    Bounds are computed in `double`, which cannot overflow. True division only increases them.
    """
    conditions = _list_conditions(version)
    for bound in version.bounds:
        bound = re.sub(r"\b(ks\d+|\w+numel)\b", r"double(\1)", bound)
        conditions.append(f"{bound.replace('//', '/').replace('max', 'fmax')} <= {INT32_MAX}")
    return " && ".join(conditions) or "true"


def _generate_cpp_launch(kernel: Any, versions: dict[str, KernelVersion], name: str) -> None:
    """Writes C++ that launches one of `versions`, by kernel name, for `kernel` with the `name`."""
    wrapper: Any = V.graph.wrapper_code
    sizevars = V.graph.sizevars
    wrapper.write_triton_header_once()
    _, call_args, _, arg_types = kernel.args.python_argdefs()
    kernel.add_numel_to_call_args(name, call_args, arg_types)
    wrapper.writeline("{")
    hints = {}
    for parameter, value in zip(_list_parameters(kernel), call_args, strict=True):
        size = value.inner_expr if isinstance(value, SymbolicCallArg) else value
        if isinstance(size, sympy.Expr) and size.is_integer:
            size = sizevars.remove_precomputed_replacements(size)
            hints[parameter] = sizevars.optimization_hint(size)
            (text,), _ = wrapper.prepare_triton_wrapper_args([value], [type(value)])
            wrapper.writeline(f"[[maybe_unused]] const int64_t {parameter} = {text};")
    for index, (version_name, version) in enumerate(versions.items()):
        keyword = "} else if" if index else "if"
        wrapper.writeline(f"{keyword} ({_generate_cpp_condition(version)}) {{")
        multipliers = []
        for divisor_index, divisor in enumerate(version.divisors):
            for line in _CPP_MULTIPLIER.format(divisor_index, divisor).splitlines():
                wrapper.writeline(line)
            # Autotuning launches each version at the hints.
            examples = launcher.compute_multiplier(evaluate_bound(divisor, hints))
            multipliers += [
                SymbolicCallArg(sympy.Symbol(f"{prefix}{divisor_index}"), sympy.Integer(example))
                for prefix, example in zip(("multiplier", "shift"), examples)
            ]
        wrapper.generate_kernel_call(
            version_name,
            [*call_args, *multipliers],
            arg_types=[*arg_types, *map(type, multipliers)],
            triton_meta=version.triton_meta,
            inductor_meta=kernel.inductor_meta,
        )
    wrapper.writeline("}}")


@contextmanager
def compile_all_versions() -> Iterator[None]:
    """Compiles every version of the kernels in the Inductor modules that run in the block."""
    for dispatcher in [*_module_keys]:
        dispatcher.get_launch.cache_clear()
    yield
    items = [*_module_keys.items()]
    used_keys = {key for dispatcher, key in items if dispatcher.get_launch.cache_info().currsize}
    used = [dispatcher for dispatcher, key in items if key in used_keys]
    for dispatcher in used:
        dispatcher.start_compilation()
    for dispatcher in used:
        dispatcher.finish_compilation()


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements that define and launch the versions of a kernel to `patches`."""
    patches.require(TritonKernel, "codegen_kernel add_numel_to_call_args")
    patches.require(TritonKernel, "iteration_ranges_codegen_header")
    patches.require(PythonWrapperCodegen, "generate_example_arg_value generate_kernel_call")
    patches.require(PythonWrapperCodegen, "define_kernel defines_triton_kernels_as_code")
    patches.require(CppWrapperGpu, "prepare_triton_wrapper_args")
    patches.require(SizeVarAllocator, "remove_precomputed_replacements")
    patches.require(CachingAutotuner, "use_first_config")
    patches.require(AsyncCompile, "triton")
    original_define = patches.original(TritonScheduling, "define_kernel")
    original_call = patches.original(TritonKernel, "call_kernel")
    original_load = patches.original(codecache, "_reload_python_module")

    @patches.replace(codecache)
    def _reload_python_module(key: str, *args: Any, **kwargs: Any) -> Any:
        """Returns the generated module with the cache `key`, and records its dispatchers."""
        module = original_load(key, *args, **kwargs)
        if dispatcher_type := vars(module).get("KernelDispatcher"):
            values = vars(module).values()
            _module_keys.update({value: key for value in values if type(value) is dispatcher_type})
        return module

    @patches.replace(TritonScheduling)
    def define_kernel(self: Any, src_code: str, node_schedule: Any, kernel: Any) -> Any:
        """Defines the versions of `kernel`, and returns a name that is valid at every size."""
        versions = build_versions(kernel, src_code) if _can_have_versions(kernel) else []
        if not versions:
            return original_define(self, src_code, node_schedule, kernel)
        name = original_define(self, versions[0].source, node_schedule, kernel)
        if len(versions) == 1 and not versions[0].divisors:
            return name
        if not V.graph.cpp_wrapper:
            return _define_dispatcher(kernel, versions, name)
        kernel.dimwise_versions = {
            original_define(self, version.source, node_schedule, kernel): version
            for version in versions
        }
        return [*kernel.dimwise_versions][-1]

    @patches.replace(TritonKernel)
    def call_kernel(self: Any, name: str, *args: Any, **kwargs: Any) -> None:
        """Writes the launch of the kernel `name`, or in C++ the selection of its version."""
        if versions := getattr(self, "dimwise_versions", None):
            _generate_cpp_launch(self, versions, name)
        else:
            original_call(self, name, *args, **kwargs)
