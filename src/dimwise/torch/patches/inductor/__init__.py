"""Patches in Inductor, which reasons about sizes and indices as sympy expressions."""

PATCHES = [
    "lowering",
    "concatenation",
    "reindexing",
    "stride_order",
    "blocks",
    "static_queries",
    "entry_checks",
    "hints",
    "indices",
    "layouts",
    "nearest",
    "parallel_loops",
    "ranges",
    "small_hints",
    "strides",
    "subgraph_asserts",
    "tails",
    "triton.dispatch",
]
