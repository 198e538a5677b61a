"""Patches that implement SymInt arithmetic and ShapeEnv queries with the engine."""

PATCHES = [
    "arithmetic",
    "guarding",
    "query_purpose",
    "range_refinement",
    "static",
    "retracing",
    "data_asserts",
    "float_asserts",
    "declared_dims",
    "proxy_reconstruction",
    "provenance",
    "user_locals",
    "export_guards",
    "edge_verifier",
    "onnx_recurrence",
    "onnx_inputs",
    "disk_caches",
]
