"""The passes between tracing and code generation, in order.

`logging.getLogger("dimwise.torch.exporter").setLevel(logging.DEBUG)` logs the IR after each.
"""

import logging
from collections.abc import Callable, Iterable

from dimwise import Expr
from dimwise.torch.exporter.ir.nodes import Block, Value
from dimwise.torch.exporter.ir.printer import format_block
from dimwise.torch.exporter.ir.verifier import InvalidProgramError, verify_block
from dimwise.torch.exporter.passes.flatten_conditionals import flatten_conditionals
from dimwise.torch.exporter.passes.functionalize_blocks import functionalize_blocks
from dimwise.torch.exporter.passes.gather_windows import gather_windows
from dimwise.torch.exporter.passes.merge_equal_arms import merge_equal_arms
from dimwise.torch.exporter.passes.remove_dead_code import remove_dead_code
from dimwise.torch.exporter.passes.square_diagonals import square_diagonals
from dimwise.torch.exporter.passes.stack_row_writes import stack_row_writes

PASSES: tuple[Callable[[Block], None], ...] = (
    remove_dead_code,  # first, as a dead call would keep two arms from merging
    merge_equal_arms,  # before the arms are flattened into one list
    flatten_conditionals,
    square_diagonals,  # before a write to one becomes a scatter
    stack_row_writes,  # before a write in a loop becomes a copy of the whole tensor
    functionalize_blocks,  # after the merging, as it adds results and copies to the arms
    gather_windows,  # last, as it needs each block to write only to its own tensors
)
_log = logging.getLogger("dimwise.torch.exporter")


def run_passes(block: Block, inputs: dict[Value, str], sizes: Iterable[Expr]) -> None:
    """Transforms `block`, which reads the named `inputs` and `sizes`, and verifies each step."""
    defined = [*inputs, *sizes]
    for step in (None, *PASSES):
        name = "tracing" if step is None else step.__name__
        try:
            if step is not None:
                step(block)
            if _log.isEnabledFor(logging.DEBUG):
                _log.debug("after %s:\n%s", name, format_block(block, inputs))
            verify_block(block, defined)
        except InvalidProgramError as error:
            raise InvalidProgramError(f"{error} (found in {name})") from None
