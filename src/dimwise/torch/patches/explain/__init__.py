"""Patches that add Dim names and source lines to errors, programs and recompile records."""

OPTIONAL = True
PATCHES = ["guard_locations", "errors", "program_metadata", "recompiles"]
