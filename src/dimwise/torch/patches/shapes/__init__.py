"""Patches that keep torch's own shape code from guarding where the result is the same."""

PATCHES = [
    "rule_dispatch",
    "zero_one",
    "python_values",
    "math_domains",
    "retry",
    "layouts",
    "memory_formats",
    "contiguity",
    "aliasing",
    "views",
    "broadcasting",
    "slices",
    "padding",
    "pooling",
    "convolution",
    "empty_tensors",
    "sequences",
    "distances",
    "operators",
    "short_circuits",
]
