"""The operators, a file for each family."""

# `npusim.ops` exports none of their ops, but a saved network may name them.
from . import selection, sorting, special

__all__ = ["selection", "sorting", "special"]
