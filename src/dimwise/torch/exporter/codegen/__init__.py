"""Turns the IR into FX graphs and an `ExportedProgram`."""
