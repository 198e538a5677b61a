"""Expressions: interned nodes in normal form, and how to build, walk, print and evaluate them."""

# `node` and the modules behind its methods refer to each other; it has to be loaded first.
from dimwise.expr import node as node
