"""Specialized versions of Inductor's Triton kernels, and the choice among them at launch.

`narrowing` and `alignment` read a kernel's source alone, so their results are valid wherever their
conditions on the kernel's arguments hold. `versions` removes the conditions that enforced facts
prove, and `dispatch` generates the code that tests the others. `masks` simplifies every version.
"""
