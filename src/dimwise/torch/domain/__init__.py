"""Declared sizes: the reader of `dynamic_shapes`, size sets and input generation."""
