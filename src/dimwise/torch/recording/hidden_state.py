"""Refuses a model that passes values from one group of calls to another in its own attributes.

A program holds such an attribute as a constant, and does not assign it.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from dimwise import InputError
from dimwise.torch.domain.flat_module import FlatCall
from dimwise.torch.domain.model_state import preserve_model_state
from dimwise.torch.recording.call_group import CallGroup


def _run_reader_after_writer(reader: CallGroup, writer: CallGroup, earlier: FlatCall | None) -> Any:
    """Returns the outputs of `reader` with the attributes that the call `earlier` assigns.

    `earlier` is a call of the group `writer`. Its in-place writes are undone, as programs make
    those too.
    """
    models = reader.module, writer.module
    with preserve_model_state(models, values=True, shared=True):
        # The model may reject the values of a resized example.
        with preserve_model_state(models, values=True, attributes=False), suppress(Exception):
            with writer.enter_example_modes():
                if earlier is not None:
                    earlier.run_example()
        with reader.enter_example_modes():
            outputs = reader.create_flat_call().run_example()
        return [torch.as_tensor(value).clone() for value in outputs.values()]


def check_hidden_state(groups: Sequence[CallGroup], python_writes: Sequence[list[str]]) -> None:
    """Raises `InputError` if the outputs of one of `groups` depend on what another one assigns.

    `python_writes` has the attributes that the example of each group assigns.
    """
    for (writer, writes), (reader, _) in itertools.permutations(zip(groups, python_writes), 2):
        if not writes:
            continue
        expected = _run_reader_after_writer(reader, writer, None)
        for earlier in writer.create_flat_call(), writer.create_flat_call(is_resized=True):
            try:
                actual = _run_reader_after_writer(reader, writer, earlier)
                torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
            except Exception as error:
                raise InputError(
                    f"the calls {writer.name} assign {', '.join(writes[:3])}, and the results of "
                    f"the calls {reader.name} depend on that. A program cannot assign attributes; "
                    "keep the value in an argument, or write it in place to a registered buffer"
                ) from error
