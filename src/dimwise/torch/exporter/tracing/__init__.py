"""Runs a model on fake tensors, and records its operations and control flow as IR."""
