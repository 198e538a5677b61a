"""`record_calls`: observes the calls of modules, without changing them."""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dimwise import InputError
from dimwise.torch.domain.call_template import ArgumentBinder, Convention, create_identifier
from dimwise.torch.domain.object_tree import FlatTree, Structure, list_differences
from dimwise.torch.recording.call_group import CallGroup
from dimwise.torch.recording.recorded_calls import RecordedCalls

MAX_STRUCTURE_COUNT = 32
"""The most input structures of one module, which bounds the memory of a recording."""


class _ModuleRecorder:
    """Adds the calls of one module to a `RecordedCalls`."""

    def __init__(self, calls: RecordedCalls, module: Any, name: str, used_names: set[str]) -> None:
        """Prepares to add the calls of `module` to `calls`, in groups named after `name`.

        Their names are unique among `used_names`.
        """
        self._calls, self._module, self._name, self._used_names = calls, module, name, used_names
        self._binder = ArgumentBinder(module)
        self._groups: dict[Structure, CallGroup] = {}
        self._lock = threading.Lock()

    def record_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Records a call with `args` and `kwargs`, or the reason why it cannot. It never raises."""
        try:
            arguments = self._binder.bind_arguments(args, kwargs)
        except TypeError as error:
            if len(self._module._forward_pre_hooks) > 1:  # else the module raises this error
                self._calls.errors.setdefault(self._name, f"forward does not accept it: {error}")
            return
        try:
            tree = self._binder.flatten_arguments(arguments)
            with self._lock:
                if tree.structure not in self._groups and self._name not in self._calls.errors:
                    tree = self._binder.flatten_example(arguments)
                self._get_group(tree).add_call(tree.leaves, Convention(len(args), tuple(kwargs)))
        except Exception as error:
            self._calls.errors.setdefault(self._name, str(error))

    def _get_group(self, tree: FlatTree) -> CallGroup:
        """Returns the group for the structure of `tree`, which is new if there was none."""
        if (group := self._groups.get(tree.structure)) is not None:
            return group
        if len(self._groups) == MAX_STRUCTURE_COUNT:
            difference = list_differences(tree.structure, next(reversed(self._groups)))[0]
            raise InputError(
                f"the inputs have more than {MAX_STRUCTURE_COUNT} structures, and each needs its "
                f"own program ({difference}). Pass a tensor for a value that keeps changing"
            )
        name = self._name
        if self._groups:
            name = create_identifier(f"{name}_{len(self._groups)}", self._used_names)
        group = CallGroup(name, self._module, self._binder, tree)
        if peers := [g for g in self._groups.values() if g.is_peer(group)]:
            group.peers += peers
            for peer in peers:
                peer.peers.append(group)
        self._groups[tree.structure] = group
        self._calls.groups.append(group)
        return group


def _name_module(module: torch.nn.Module, first: torch.nn.Module) -> str:
    """Returns `model` for the `first` module, and else the attribute or class name of `module`."""
    paths = (path for path, submodule in first.named_modules() if submodule is module)
    if (path := next(paths, None)) is None:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(module).__name__).lower()
    name = path.rpartition(".")[2]
    return name if name.isidentifier() else path or "model"


@contextmanager
def record_calls(*modules: torch.nn.Module) -> Iterator[RecordedCalls]:
    """Yields a record of each call of `modules` in the block, with its arguments on entry.

    It keeps one example of each input structure and a summary of the sizes, so its memory does not
    grow with the number of calls. Pass the result to `export_calls`, `verify` or `warm_up`.
    """
    if not modules or not all(isinstance(module, torch.nn.Module) for module in modules):
        kinds = ", ".join(type(module).__name__ for module in modules) or "nothing"
        raise InputError(f"record_calls takes one or more torch.nn.Module, not {kinds}")
    targets = {getattr(module, "_orig_mod", module): module for module in modules}
    calls, used_names = RecordedCalls(list(targets)), set[str]()
    names = [create_identifier(_name_module(m, calls.modules[0]), used_names) for m in targets]
    recorders = {
        id(target): _ModuleRecorder(calls, module, name, used_names)
        for (module, target), name in zip(targets.items(), names)
    }

    def record_call(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Records the call of `module` with `args` and `kwargs`, unless it is traced or a copy."""
        if not torch.compiler.is_compiling() and id(module) in recorders:
            recorders[id(module)].record_call(args, kwargs)

    with ExitStack() as stack:
        for target in targets.values():
            hook = target.register_forward_pre_hook(record_call, prepend=True, with_kwargs=True)
            stack.enter_context(hook)
        yield calls
