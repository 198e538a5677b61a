"""Transformations of the IR, one in each file. `pipeline` lists their order."""
