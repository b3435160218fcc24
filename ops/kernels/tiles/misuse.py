"""Python's own errors about tiles, tensors and `core`, in the tile language's words."""

import re

from ..compiler import maths
from ..compiler.expr import Expr

_TILE = "a tile takes + - * /, comparisons, slices, T, to, sum, mean, max, min, argmax and argmin"
_CORE = "core has share, steps, grid, loop, load, store, matmul, indices, index, count and chip"
_ELSEWHERE = {
    "astype": "tile.to(dtype)",
    "transpose": "tile.T",
    "matmul": "core.matmul(a, b)",
    "dot": "core.matmul(a, b)",
}
# By a pattern in a TypeError that names one of our classes.
_ADVICE = {
    r"for @.*'Expr'": "tiles have no @; use core.matmul(a, b)",
    r"'Expr' object does not support item assignment": (
        "a tile cannot be assigned to; make a new one with maths.where, or store its parts"
    ),
    r"'(Expr|Slice)' does not support ufuncs": "NumPy does not take tiles; use npusim.ops.maths",
    r"'(Expr|Slice)' has no len": "tiles and tensors have no len(); use .shape",
    r"Expr\.\w+\(\) got .* '(keepdims?|dim)'": (
        "a tile's reductions take only `axis`, and always keep it, with size 1"
    ),
}


def misuse(error: Exception) -> str | None:
    """None if the error is about something else, and so is an ordinary bug."""
    if isinstance(error, AttributeError):
        return _missing(error.obj, error.name or "")
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, str(error)):
            return advice
    return f"{error}; {_TILE}" if re.search(r"\bExpr\b", str(error)) else None


def _missing(owner: object, name: str) -> str | None:
    if isinstance(owner, Expr):
        other = f"maths.{name}(tile)" if callable(vars(maths).get(name)) else _ELSEWHERE.get(name)
        return f"a tile has no {name}; " + (f"use {other}" if other else _TILE)
    if type(owner).__module__.startswith(__package__) and hasattr(type(owner), "share"):
        return f"core has no {name}; {_CORE}"
    return None
