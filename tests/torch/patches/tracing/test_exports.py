"""Models that upstream `torch.export` rejects although the fact it needs is provable."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim

import dimwise.torch


class Case(NamedTuple):
    module: nn.Module
    args: tuple[Tensor, ...]
    dynamic_shapes: Any
    other_args: tuple[Tensor, ...]


class Transitive(nn.Module):
    """a < b and b < c imply a < c."""

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        a, b, c = sizes.tolist()
        torch._check(a < b)
        torch._check(b < c)
        return x + 1 if a < c else x - 1


class NonEmptySegment(nn.Module):
    """end - start >= 3 implies end != start."""

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        start, end = sizes.tolist()
        torch._check(start >= 0)
        torch._check(end - start >= 3)
        return x + 1 if end != start else x - 1


class Divisor(nn.Module):
    """A multiple of 8 is a multiple of 4."""

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        n = sizes.item()
        torch._check(n >= 0)
        torch._check(n % 8 == 0)
        return x + 1 if n % 4 == 0 else x - 1


class MinBound(nn.Module):
    """min(a, b) <= a."""

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        a, b = sizes.tolist()
        torch._check(a >= 0)
        torch._check(b >= 0)
        return x + 1 if torch.sym_min(a, b) <= a else x - 1


class RingBuffer(nn.Module):
    """position % capacity < capacity for a positive capacity."""

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        position, capacity = sizes.tolist()
        torch._check(position >= 0)
        torch._check(capacity >= 1)
        return x + 1 if position % capacity < capacity else x - 1


class FlatIndex(nn.Module):
    """0 <= i < h and 0 <= j < w imply i * w + j < h * w."""

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        i, j, h, w = sizes.tolist()
        torch._check(i >= 0)
        torch._check(j >= 0)
        torch._check(i < h)
        torch._check(j < w)
        return x + 1 if i * w + j < h * w else x - 1


class CircularPad(nn.Module):
    """Rounding an unaligned n >= 4 up to a multiple of 8 adds between 1 and n elements."""

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        n = sizes.item()
        torch._check(n >= 4)
        torch._check(n % 8 != 0)
        row = x.new_ones(1, 1, n).cumsum(2)
        return F.pad(row, (0, (n + 7) // 8 * 8 - n), mode="circular")


class FirstHalf(nn.Module):
    """n // 2 <= n."""

    def forward(self, x: Tensor) -> Tensor:
        return x[: x.shape[0] // 2] * 2


class CropToBlocks(nn.Module):
    """8 * (n // 8) <= n."""

    def forward(self, x: Tensor) -> Tensor:
        return x[: x.shape[0] // 8 * 8].view(-1, 8)


class PadToBlocks(nn.Module):
    """n + (8 - n % 8) % 8 is a multiple of 8."""

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, (8 - x.shape[0] % 8) % 8)).view(-1, 8).sum(1)


class Deinterleave(nn.Module):
    """n // 2 + (n + 1) // 2 == n."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[::2], x[1::2]]) + x


class DownUpSkip(nn.Module):
    """n <= 2 * ((n + 1) // 2): the crop before a U-Net skip connection."""

    def forward(self, x: Tensor) -> Tensor:
        return x[::2].repeat_interleave(2)[: x.shape[0]] + x


def make_unbacked_case(module: type[nn.Module], first: Any, second: Any) -> Callable[[], Case]:
    def make_inputs(sizes: Any) -> tuple[Tensor, Tensor]:
        return torch.randn(4), torch.tensor(sizes)

    return lambda: Case(module(), make_inputs(first), None, make_inputs(second))


def make_backed_case(module: type[nn.Module]) -> Callable[[], Case]:
    shapes = ({0: Dim("n", min=16, max=512)},)
    return lambda: Case(module(), (torch.randn(20),), shapes, (torch.randn(37),))


CASES: dict[str, Callable[[], Case]] = {
    "transitive": make_unbacked_case(Transitive, [2, 5, 9], [0, 1, 2]),
    "non_empty_segment": make_unbacked_case(NonEmptySegment, [2, 9], [0, 3]),
    "divisor": make_unbacked_case(Divisor, 16, 40),
    "min_bound": make_unbacked_case(MinBound, [16, 8], [3, 9]),
    "ring_buffer": make_unbacked_case(RingBuffer, [17, 3], [4, 9]),
    "flat_index": make_unbacked_case(FlatIndex, [2, 3, 4, 5], [0, 6, 1, 7]),
    "circular_pad": make_unbacked_case(CircularPad, 17, 4),
    "first_half": make_backed_case(FirstHalf),
    "crop_to_blocks": make_backed_case(CropToBlocks),
    "pad_to_blocks": make_backed_case(PadToBlocks),
    "deinterleave": make_backed_case(Deinterleave),
    "down_up_skip": make_backed_case(DownUpSkip),
}


@pytest.mark.parametrize("name", CASES)
def test_exports_and_equals_eager(plugin, name):
    case = CASES[name]()
    program = torch.export.export(case.module, case.args, dynamic_shapes=case.dynamic_shapes)
    for args in (case.args, case.other_args):
        torch.testing.assert_close(program.module()(*args), case.module(*args))


def test_the_checks_that_a_proof_used_still_run(plugin):
    case = CASES["transitive"]()
    program = torch.export.export(case.module, case.args)
    for retraced in (program, program.run_decompositions()):
        for sizes in ([5, 2, 9], [2, 9, 5]):
            with pytest.raises(RuntimeError, match="Runtime assertion failed"):
                retraced.module()(torch.randn(4), torch.tensor(sizes))


def test_node_stack_traces_match_upstream_torch():
    layers, traces = nn.Sequential(nn.Linear(4, 4), Deinterleave(), nn.ReLU()), []
    for skip in [], ["speed.stacks"]:
        with dimwise.torch.enabled(skip=skip):
            graph = torch.export.export(layers, (torch.ones(4, 4),)).graph
        traces.append([node.stack_trace for node in graph.nodes])
    assert traces[0] == traces[1] and "torch.cat([x[::2]" in str(traces[0])
