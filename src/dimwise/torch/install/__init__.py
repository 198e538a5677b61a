"""Patch sets, their registry and fingerprints: the only way to replace a part of torch."""
