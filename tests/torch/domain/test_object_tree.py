"""Any object flattens without registration, and is rebuilt with its identities."""

import collections
import dataclasses
import enum
import types

import numpy
import pytest
import torch

from dimwise import InputError
from dimwise.torch.domain.memory_layout import read_memory_layout
from dimwise.torch.domain.object_tree import FlatTree, build_tree, list_differences

Pair = collections.namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "FAST EXACT")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    count: int


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def get_count(self):
        return self.count


class Output(collections.OrderedDict):
    pass


@pytest.mark.parametrize(
    "value",
    [
        Frozen(3),
        Pair(3, [None, "text", Mode.FAST]),
        types.SimpleNamespace(count=3, scale=-0.0),
        collections.defaultdict(list, key=[3]),
        collections.deque([3], maxlen=2),
        collections.UserDict(key=3),
        Output(key=3),
        torch.Size([3]),
        {3},
    ],
    ids=lambda value: type(value).__name__,
)
def test_round_trip(value):
    tree = FlatTree({"x": value})
    assert tree.leaves == [3]
    copy = build_tree(tree.structure, tree.leaves)["x"]
    assert copy is not value
    assert (type(copy), repr(copy)) == (type(value), repr(value))


def test_cycles_shared_values_and_bound_methods_refer_to_the_copy():
    tensor = torch.ones(2)
    holder = Holder(count=1, first=tensor, second=tensor)
    holder.parent, holder.callback = holder, holder.get_count
    tree = FlatTree({"x": holder, "y": (holder,)})
    roots = build_tree(tree.structure, [5, torch.zeros(3)])
    copy = roots["x"]
    assert copy.parent is copy is roots["y"][0]
    assert copy.first is copy.second
    assert copy.callback() == 5


def test_results_are_written_into_the_original_objects():
    def create_arguments():
        return {"x": Holder(items=[Holder(count=1)], old=2)}

    arguments = create_arguments()
    before, holder = FlatTree(arguments), arguments["x"]
    holder.items.pop().count = 7
    del holder.old
    after = FlatTree(arguments, before)

    other = create_arguments()
    item = other["x"].items[0]
    assert build_tree(after.structure, after.leaves, FlatTree(other).objects)["x"] is other["x"]
    assert (vars(other["x"]), item.count) == ({"items": []}, 7)


def test_differences_name_the_outermost_value():
    first = FlatTree({"x": Holder(past=None, scale=0.5)})
    second = FlatTree({"x": Holder(past=[torch.ones(1)], scale=1.5)})
    assert list_differences(first.structure, second.structure) == [
        "x.past is None; expected a value of type list of length 1",
        "x.scale is 0.5; expected 1.5",
    ]


def test_a_mutable_opaque_value_is_rejected():
    with pytest.raises(InputError, match=r"x\.table is a ndarray"):
        FlatTree({"x": Holder(table=numpy.zeros(2))})


@pytest.mark.parametrize(
    "create_view",
    [
        lambda x: x,
        lambda x: x.transpose(1, 2),
        lambda x: x[:, 2:],
        lambda x: x[:, :-2],
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x[:, :, 2:].transpose(0, 1),
    ],
)
def test_memory_layout_reproduces_strides_at_other_sizes(create_view):
    layout = read_memory_layout(create_view(torch.randn(3, 5, 4)))
    expected = create_view(torch.randn(3, 9, 6))
    actual = layout.copy_tensor(expected.contiguous(), gap=2)
    assert (actual.stride(), actual.storage_offset()) == (
        expected.stride(),
        expected.storage_offset(),
    )
    assert actual.equal(expected)
