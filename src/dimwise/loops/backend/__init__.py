"""From the IR to C, to a shared library, to a function of NumPy arrays."""
