"""Makes arms and loop bodies write only to their own tensors, as torch's operators require.

A block that writes to an earlier tensor writes to a copy and returns it. The copy is then stored:

    if p: add_(x, 1)    becomes    y = (if p: c = clone(x); add_(c, 1); yield c  else: yield x)
                                   copy_(x, y)
"""

from dataclasses import replace

from dimwise.torch.exporter.analysis.aliasing import (
    Storages,
    is_conditional_copy,
    list_written_values,
)
from dimwise.torch.exporter.analysis.liveness import list_free_values
from dimwise.torch.exporter.ir.nodes import Block, Call, Conditional, Loop, Node, Value, walk_nodes
from dimwise.torch.exporter.ir.rewriting import (
    Substitution,
    aten,
    create_call,
    is_metadata_mutation,
)
from dimwise.torch.exporter.ir.verifier import InvalidProgramError


def functionalize_blocks(block: Block) -> None:
    """Rewrites each conditional and loop in the program `block` that writes to an outer tensor."""
    _rewrite_block(block, block, set(list_free_values([block])))


def _rewrite_block(block: Block, program: Block, inputs: set[Value]) -> None:
    """Rewrites `block`, innermost nodes first. It is in `program`, which has `inputs`."""
    nodes: list[Node] = []
    for node in block.nodes:
        nodes.append(node)
        for inner in node.blocks:
            _rewrite_block(inner, program, inputs)
            _isolate_metadata(inner, inputs)
        if writes := list_written_values([node] if node.blocks else []):
            nodes += _copy_written_values(node, writes, Storages(program.nodes))
    block.nodes = nodes


def _isolate_metadata(block: Block, inputs: set[Value]) -> None:
    """Makes `block` transpose or detach in place only its own view of an outer tensor."""
    for index, node in reversed([*enumerate(block.nodes)]):
        if isinstance(node, Call) and is_metadata_mutation(node.target):
            if (operand := node.leaves[0]) in inputs:
                raise InvalidProgramError(f"a branch or loop applies {node.target} to an input")
            if operand in list_free_values([block]):
                node.leaves[0] = replace(operand)
                block.nodes.insert(
                    index, create_call(aten.alias.default, (operand,), node.leaves[0])
                )


def _copy_written_values(
    node: Node, writes: list[tuple[Call, Value]], storages: Storages
) -> list[Node]:
    """Redirects the `writes` of `node` to copies. Returns the calls that store those afterwards."""
    stores: list[Node] = []
    calls = [call for call in walk_nodes([node]) if isinstance(call, Call) and call.aliases]
    for base, writer in {storages.find_base(value): call for call, value in writes}.items():
        operands = [
            value for value in list_free_values(node.blocks) if storages.find_base(value) is base
        ]
        if not operands:
            continue
        needs_strides = any(
            is_conditional_copy(c) and storages.find_base(c.leaves[0]) is base for c in calls
        )
        source = operands[0] if len(operands) == 1 and not needs_strides else base
        if isinstance(node, Loop) and source in node.carries:
            _write_to_copy(node.body, source, source, operands, storages)
            continue
        result = Value(source.example, source.shape)
        if isinstance(node, Loop):
            index, carry = len(node.carries), replace(result)
            copy = _write_to_copy(node.body, source, carry, operands, storages)
            for values, value in (
                (node.initial, source),
                (node.carries, carry),
                (node.body.results, copy),
                (node.results, result),
            ):
                values.insert(index, value)
        elif isinstance(node, Conditional):
            for arm in node.arms:
                is_written = any(
                    storages.find_base(v) is base for _, v in list_written_values(arm.nodes)
                )
                copy = (
                    _write_to_copy(arm, source, source, operands, storages)
                    if is_written
                    else source
                )
                arm.results.append(copy)
            node.results.append(result)
        stores.append(create_call(aten.copy_.default, (source, result), None))
        stores[-1].meta, stores[-1].modes = writer.meta, writer.modes
    return stores


def _write_to_copy(
    block: Block, source: Value, holder: Value, operands: list[Value], storages: Storages
) -> Value:
    """Returns a copy of `holder` that `block` now uses for `source` and its views `operands`."""
    copy = Value(source.example, source.shape)
    substitution, prefix = Substitution({source: copy}), list[Node]()

    def rebuild_view(value: Value) -> None:
        """Appends the calls that derive `value` from the copy."""
        if value not in substitution.values:
            call, viewed = storages.views[value]
            if is_metadata_mutation(call.target) or call.bindings:
                raise InvalidProgramError(f"a branch or loop writes to the result of {call.target}")
            rebuild_view(viewed)
            prefix.append(replace(call, results=[replace(result) for result in call.results]))
            substitution.values.update(zip(call.results, prefix[-1].results))

    for operand in operands:
        rebuild_view(operand)
    block.nodes[:0] = prefix
    substitution.replace_in_block(block)
    block.nodes.insert(0, create_call(aten.clone.default, (holder,), copy))
    return copy
