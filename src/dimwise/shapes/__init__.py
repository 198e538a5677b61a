"""Hints, guards, runtime asserts and upper bounds, for any tracer."""
