"""A join or a loop accounts for each side effect, with no help from the fallback to whole paths."""

import contextlib
import io
import os
import queue
import threading
from collections import defaultdict
from contextvars import ContextVar
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from dimwise import DimwiseError
from dimwise.torch.exporter import api

pytestmark = pytest.mark.usefixtures("plugin")
counter = 0
large_array = np.zeros(1 << 20)
package = ModuleType("package")
package.settings = ModuleType("package.settings")
thread_state = threading.local()
context_scale = ContextVar("context_scale")


@pytest.fixture(autouse=True)
def disable_fallback(monkeypatch):
    build_program = api.build_program

    def build_with_joins(tracer):
        assert tracer.is_converting
        return build_program(tracer)

    monkeypatch.setattr(api, "build_program", build_with_joins)


def add_one():
    global counter
    counter += 1


def add_ten():
    global counter
    counter += 10


def write_global_in_two_functions(x):
    global counter
    counter = 0
    if x.shape[0] > 2:
        add_one()
        add_ten()
    result, counter = x + counter, 0
    return result


def write_attribute_of_submodule(x):
    package.settings.scale = 1
    if x.shape[0] > 2:
        package.settings.scale += 1
    return x * package.settings.scale


class Registry:
    items = None


def append_to_rebound_class_attribute(x):
    Registry.items = []
    if x.shape[0] > 2:
        Registry.items.append(1)
    result, Registry.items = x + len(Registry.items), None
    return result


class Options:
    def __init__(self, size):
        self.mode = "short"
        if size > 2:
            self.mode = "long"


def branch_in_constructor(x):
    return x + len(Options(x.shape[0]).mode)


class Scaler:
    def __init__(self, outputs):
        self.outputs, self.mode = outputs, "short"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.outputs.append(len(self.mode))


def write_context_manager(x):
    outputs = []
    with Scaler(outputs) as scaler:
        if x.shape[0] > 2:
            scaler.mode = "long"
    return x * outputs[0]


def write_item_of_running_loop(x):
    items = []
    for group in (items, items):
        x = x + len(group)
        if x.shape[0] > 2:
            group.append(1)
    return x


def write_dict_key(x):
    table = {Options(0): 1}
    if x.shape[0] > 2:
        next(iter(table)).mode = "long"
    return x + len(next(iter(table)).mode)


class Scale(float):
    pass


def select_float_subclass(x):
    scale = Scale(2) if x.shape[0] > 2 else Scale(3)
    return x * float(scale)


def select_default_factory(x):
    table = defaultdict(lambda: 2) if x.shape[0] > 2 else defaultdict(lambda: 3)
    return x * table["missing"]


def draw_from_numpy_generator(x):
    generator = np.random.default_rng(0)
    if x.shape[0] > 2:
        x = x + generator.random()
    return x * generator.random()


def write_text_buffer(x):
    buffer = io.StringIO()
    if x.shape[0] > 2:
        buffer.write("long")
    return x + len(buffer.getvalue())


def write_queue(x):
    items = queue.Queue()
    if x.shape[0] > 2:
        items.put(1)
    return x + items.qsize()


def write_thread_local(x):
    thread_state.scale = 1
    if x.shape[0] > 2:
        thread_state.scale = 2
    return x * thread_state.scale


def write_context_variable(x):
    context_scale.set(1)
    if x.shape[0] > 2:
        context_scale.set(2)
    return x * context_scale.get()


def set_default_dtype(x):
    if x.shape[0] > 2:
        torch.set_default_dtype(torch.float64)
    scale = torch.finfo(torch.get_default_dtype()).bits
    torch.set_default_dtype(torch.float32)
    return x * scale


def unpack_before_pop(x):
    stack = [1, 2]
    if x.shape[0] > 2:
        x = x + len([*stack, stack.pop()])
    return x


def rebind_before_generator_runs(x):
    scale = 1
    rows = (row * scale for row in x)
    scale = 2
    return sum(rows)


def append_with_alias_in_tuple(x):
    outputs = []
    holder = (outputs,)
    for row in x:
        outputs.append(row)
    return x * len(holder[0])


def extend_aliased_list(x):
    outputs = alias = []
    outputs += [row * 2 for row in x]
    return x * len(alias)


def carry_aliased_list(x):
    first = second = [x[0]]
    for row in x:
        first[0] = first[0] + row
        first = second = [second[0] * 2]
    return second[0]


def compare_symbolic_tuple(x):
    return x + (tuple(range(x.shape[0])) == (0, 1, 2))


def check_type_of_symbolic_tuple(x):
    return x + isinstance(x.unbind(0), tuple) + 2 * isinstance(x.unbind(0), list)


class Accumulator:
    @staticmethod
    def add_rows(x):
        __total = x[0]
        for row in x:
            __total = __total + row
            result = __total
        return result


def carry_mangled_variable(x):
    return Accumulator.add_rows(x)


def write_large_array(x):
    large_array[5] = 0
    if x.shape[0] > 2:
        large_array[5] += 1
    result, large_array[5] = x + float(large_array[5]), 0
    return result


def write_environment_variable(x):
    os.environ["DIMWISE_TEST_SCALE"] = "1"
    if x.shape[0] > 2:
        os.environ["DIMWISE_TEST_SCALE"] += "0"
    return x * int(os.environ.pop("DIMWISE_TEST_SCALE"))


def write_global_by_key(x):
    globals()["keyed" + "_scale"] = 1
    if x.shape[0] > 2:
        globals()["keyed" + "_scale"] += 1
    return x * globals().pop("keyed" + "_scale")


class ErrorFilter:
    def __enter__(self):
        return self

    def __exit__(self, *error):
        return True


def raise_in_suppressing_context(x):
    result = x * 2 if x.shape[0] > 2 else x
    with ErrorFilter():
        if x[0, 0] > 0:
            raise KeyError
        result = x * 3
    return result


def raise_to_aliased_handler(x):
    errors = (KeyError,)
    try:
        if x[0, 0] > 0:
            raise KeyError
    except errors:
        return x * 2
    return x * 3


def catch_division_by_signed_size(x):
    offset = 0
    with contextlib.suppress(ZeroDivisionError):
        offset += 6 // (x.shape[0] - 3)
    return x + offset


def check_exact_types(x):
    return x + (type(x.shape[0]) is int) + 2 * (type(x.unbind(0)) is tuple)


def map_symbolic_list(x):
    return torch.stack(pytree.tree_map_only(torch.Tensor, torch.sin, [row * 2 for row in x]))


@pytest.mark.parametrize(
    "function",
    [
        write_large_array,
        write_environment_variable,
        write_global_by_key,
        raise_in_suppressing_context,
        raise_to_aliased_handler,
        catch_division_by_signed_size,
        check_exact_types,
        map_symbolic_list,
        write_global_in_two_functions,
        write_attribute_of_submodule,
        append_to_rebound_class_attribute,
        branch_in_constructor,
        write_context_manager,
        write_item_of_running_loop,
        write_dict_key,
        select_float_subclass,
        select_default_factory,
        draw_from_numpy_generator,
        write_text_buffer,
        write_queue,
        write_thread_local,
        write_context_variable,
        set_default_dtype,
        unpack_before_pop,
        rebind_before_generator_runs,
        append_with_alias_in_tuple,
        extend_aliased_list,
        carry_aliased_list,
        compare_symbolic_tuple,
        check_type_of_symbolic_tuple,
        carry_mangled_variable,
    ],
)
def test_side_effect_equals_eager(model, function):
    module = model(function)
    program = module.export(torch.randn(3, 4), {0: Dim("n", min=2, max=4)})
    module.check(program, [(2, 4), (3, 4), (4, 4)] * 3)


def test_caught_division_by_a_signed_size_with_a_wide_range(model):
    module = model(catch_division_by_signed_size)
    program = module.export(torch.randn(6, 4), {0: Dim("n", min=1, max=100)})
    module.check(program, [(n, 4) for n in range(1, 12)])


def test_stack_of_no_selected_rows_raises_at_run_time(model):
    module = model(lambda x: torch.stack([row.sin() for row in x[x[:, 0] > 0]]))
    run = module.export(torch.ones(3, 4), {0: Dim("n", min=2, max=40)}).module()
    x = torch.tensor([[1.0], [-1.0], [2.0]]).expand(3, 4).contiguous()
    torch.testing.assert_close(run(x), module(x))
    with pytest.raises(RuntimeError):
        run(-x.abs())


def test_failure_on_data_that_the_model_catches_is_refused(model):
    def pair_selected_rows(x):
        rows = x[x[:, 0] > 0]
        with contextlib.suppress(RuntimeError):
            rows = rows.reshape(rows.shape[0] // 2, 8)
        return rows.sum()

    with pytest.raises(DimwiseError, match="would catch"):
        model(pair_selected_rows).export(torch.ones(4, 4), {0: Dim("n", min=2, max=40)})
