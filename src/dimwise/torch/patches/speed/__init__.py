"""Patches that only save time. Each is skipped if the installed torch is incompatible with it."""

OPTIONAL = True
PATCHES = [
    "fake_cache",
    "size_nodes",
    "graph_code",
    "onnx_rules",
    "float_inputs",
    "stacks",
    "index_memoization",
    "scheduler_dependencies",
    "offsets",
]
