"""Shape evaluation and memory planning for ExecuTorch's `to_executorch`."""

from dimwise.executorch.config import backend_config
from dimwise.executorch.loops import LoopPass
from dimwise.executorch.planning import MemoryPlanner
from dimwise.executorch.remainders import FloorRemainderPass
from dimwise.executorch.shapes import UpperBoundShapePass
from dimwise.torch.patches.tracing.edge_verifier import register_extrema_operators

__all__ = [
    "FloorRemainderPass",
    "LoopPass",
    "MemoryPlanner",
    "UpperBoundShapePass",
    "backend_config",
]

register_extrema_operators()  # `dimwise.torch.export` writes them too, and needs no plug-in
