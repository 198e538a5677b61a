"""Expressions as Python, C and Triton code, and as fast Python functions."""
