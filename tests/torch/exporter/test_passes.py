"""The IR's printer and verifier, the alias analysis and the passes, on blocks built by hand."""

import pytest
import torch

import dimwise as dw
from dimwise.torch.exporter.analysis.aliasing import find_exposed_joins
from dimwise.torch.exporter.ir.nodes import Block, Conditional, Loop, Value, create_symbol
from dimwise.torch.exporter.ir.printer import format_block
from dimwise.torch.exporter.ir.rewriting import TensorType, aten, create_call
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.ir.verifier import InvalidProgramError, verify_block
from dimwise.torch.exporter.passes.flatten_conditionals import flatten_conditionals
from dimwise.torch.exporter.passes.functionalize_blocks import functionalize_blocks
from dimwise.torch.exporter.passes.merge_equal_arms import merge_equal_arms
from dimwise.torch.exporter.passes.remove_dead_code import remove_dead_code
from dimwise.torch.exporter.passes.square_diagonals import square_diagonals

N = dw.parse("n")
SCOPE = Scope({N: dw.Range(1, 20)})
FLOAT = TensorType(torch.float32, torch.device("cpu"))


def create_value(size=N):
    return Value(FLOAT, (size,))


def create_block(condition=None, scope=SCOPE):
    if condition is None:
        return Block([], [], scope)
    return Block([], [], scope.create_subset(condition), condition)


def append_call(block, target, *args, size=N):
    block.nodes.append(create_call(target, args, create_value(size)))
    return block.nodes[-1].results[0]


def append_conditional(block, arms, results, size=N):
    for arm, result in zip(arms, results, strict=True):
        arm.results = [result]
    block.nodes.append(Conditional(arms=arms, results=[create_value(size)], site="the join"))
    return block.nodes[-1].results[0]


def list_lines(block, x):
    verify_block(block, [x, N])
    return format_block(block, {x: "x"}).splitlines()


def test_verifier_rejects_value_of_ended_arm():
    x, block, arms = create_value(), create_block(), [create_block(N > 8), create_block(N <= 8)]
    inner = append_call(arms[0], aten.sin.default, x)
    append_conditional(block, arms, [inner, x])
    block.results = [inner]
    with pytest.raises(InvalidProgramError, match="branch or loop that has ended"):
        verify_block(block, [x, N])


def test_remove_dead_code_keeps_carry_that_only_the_loop_reads():
    x, block, body = create_value(), create_block(), create_block()
    carries = [create_value() for _ in range(3)]
    body.results = [
        append_call(body, aten.sin.default, carries[1]),
        append_call(body, aten.cos.default, carries[1]),
        append_call(body, aten.tan.default, carries[2]),
    ]
    results = [create_value() for _ in carries]
    loop = Loop(
        index=create_symbol("i"),
        trip_count=N,
        initial=[x] * 3,
        carries=carries,
        body=body,
        results=results,
    )
    block.nodes, block.results = [loop], results[:1]
    remove_dead_code(block)
    assert list_lines(block, x) == [
        "%0[n], %1[n] = loop i0 < n, carrying (%2, %3) from (x, x):",
        "  %4[n] = sin(%3)",
        "  %5[n] = cos(%3)",
        "  yield %4, %5",
        "return %0",
    ]


@pytest.mark.parametrize(("stop", "is_merged"), [(8, True), (6, False)])
def test_merge_equal_arms_needs_proof_of_identity(stop, is_merged):
    x, block, arms = create_value(), create_block(), [create_block(N > 8), create_block(N <= 8)]
    cropped = append_call(arms[0], aten.slice.Tensor, x, 0, 0, stop, size=dw.min(N, stop))
    block.results = [append_conditional(block, arms, [cropped, x], dw.min(N, 8))]
    merge_equal_arms(block)
    assert ("  merged:" in list_lines(block, x)) == is_merged


def test_flatten_conditionals_joins_conditions():
    x, block, outer = create_value(), create_block(), [create_block(N > 8), create_block(N <= 8)]
    inner = [create_block(test, outer[1].scope) for test in (N > 4, N <= 4)]
    nested = append_conditional(outer[1], inner, [append_call(inner[0], aten.sin.default, x), x])
    block.results = [append_conditional(block, outer, [x, nested])]
    flatten_conditionals(block)
    (node,) = block.nodes
    selected = [
        [i for i, arm in enumerate(node.arms) if arm.condition.evaluate(n=n)] for n in (9, 8, 4)
    ]
    assert selected == [[0], [1], [2]] and "    yield %1" in list_lines(block, x)


def test_functionalize_blocks_stores_written_copy():
    x, block, arms = create_value(), create_block(), [create_block(N > 8), create_block(N <= 8)]
    arms[0].nodes.append(create_call(aten.relu_.default, (x,), None))
    block.nodes = [Conditional(arms=arms)]
    functionalize_blocks(block)
    assert list_lines(block, x) == [
        "%0[n] = conditional:",
        "  if n >= 9:",
        "    %1[n] = clone(x)",
        "    relu_(%1)",
        "    yield %1",
        "  if n <= 8:",
        "    yield x",
        "copy_(x, %0)",
        "return",
    ]


@pytest.mark.parametrize("is_original_read", [False, True])
def test_write_exposes_join_only_if_original_is_read(is_original_read):
    x, block, arms = create_value(), create_block(), [create_block(N > 8), create_block(N <= 8)]
    original = append_call(block, aten.sin.default, x)
    joined = append_conditional(block, arms, [append_call(arms[0], aten.cos.default, x), original])
    block.nodes.append(create_call(aten.relu_.default, (joined,), None))
    block.results = [original if is_original_read else joined]
    assert find_exposed_joins(block, {}) == ({"the join"} if is_original_read else set())


def test_square_diagonals_slices_both_dimensions_to_the_length():
    x, block, length = Value(FLOAT, (N, dw.parse("4"))), create_block(), dw.min(N, 3)
    block.results = [append_call(block, aten.diagonal.default, x, 1, size=length)]
    square_diagonals(block)
    verify_block(block, [x, N])
    *slices, diagonal = block.nodes
    assert [call.target for call in slices] == [aten.slice.Tensor] * 2
    assert [str(size) for size in diagonal.leaves[0].shape] == [str(length)] * 2
    assert diagonal.leaves[1:] == [0, 0, 1]
