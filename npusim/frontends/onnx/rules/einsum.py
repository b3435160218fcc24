"""ONNX's Einsum, as batches of products from left to right."""

import re
from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any

from npusim import ops
from npusim.base.errors import shown
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.op import Value

from ...shaping import expand, reshape
from ..site import Invalid, Rule, Site

Term = tuple[Value, list[str]]  # a tensor, and a letter for each of its axes
_LETTERS = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def _letters(text: str, rank: int | None, spare: int = 0) -> list[str] | None:
    """The axes of an ellipsis are numbered from the last, as they broadcast."""
    if not (found := _LETTERS.fullmatch(text)):
        return None
    spare = spare if rank is None else rank - len(found[1] + found[3])
    letters = [*found[1], *map(str, range(-spare if found[2] else 0, 0)), *found[3]]
    return letters if rank in (None, len(letters)) else None


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[Any], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms: list[Any] = [_letters(*pair) for pair in zip(left.split(","), ranks, strict=False)]
    counts = Counter(letter for term in terms for letter in term or ())
    if not arrow:
        right = "..." + "".join(sorted(k for k in counts if k.isalpha() and counts[k] == 1))
    result = _letters(right, None, sum(not letter.isalpha() for letter in counts))
    fits = left.count(",") + 1 == len(ranks) and None not in terms
    if not fits or result is None or len(counts.keys() & result) < len(result):
        raise Invalid(
            f"equation is {shown(equation)}, but must name the {' and '.join(map(str, ranks))} "
            "axes of its inputs, and some of those once each for its result"
        )
    return terms, result


def _arranged(term: Term, *groups: Sequence[str]) -> Any:
    """Each group of letters becomes one axis."""
    x, letters = term
    order = [letters.index(letter) for group in groups for letter in group]
    sizes = [prod(x.shape[letters.index(letter)] for letter in group) for group in groups]
    return reshape(x if order == sorted(order) else ops.Permute(order)(x), sizes)


def _diagonal(x: Value, letters: list[str]) -> Term:
    """Without repeated letters."""
    for letter in [letter for letter, count in Counter(letters).items() if count > 1]:
        own = [axis for axis, other in enumerate(letters) if other == letter]
        rest = [axis for axis in range(len(letters)) if axis not in own]
        size = x.shape[own[0]]
        if any(x.shape[axis] != size for axis in own):
            raise Invalid(f"{letter} names the axes {own} of {x.shape}, which must be equal")
        flat = reshape(ops.Permute(rest + own)(x), (*(x.shape[a] for a in rest), size ** len(own)))
        x = ops.Slice(-1, step=sum(size**power for power in range(len(own))))(flat)
        letters = [*(letters[axis] for axis in rest), letter]
    return x, letters


def _summed(term: Term, needed: set[str]) -> Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in needed]
    kept = [letter for letter in letters if letter in needed]
    return cast_to(ops.ReduceSum(axes)(x), x.dtype) if axes else x, kept


def _product(a: Term, b: Term, needed: set[str], sizes: dict[str, int]) -> Term:
    a, b = _summed(a, {*needed, *b[1]}), _summed(b, {*needed, *a[1]})
    shared = [letter for letter in a[1] if letter in b[1]]
    batch, inner = ([k for k in shared if (k in needed) == kept] for kept in (True, False))
    rows, columns = ([letter for letter in own if letter not in shared] for _, own in (a, b))
    left, right = _arranged(a, batch, rows, inner), _arranged(b, batch, inner, columns)
    y = (ops.MatMul() if inner else ops.Mul())(left, right)
    letters = batch + rows + columns
    return reshape(y, [sizes[letter] for letter in letters]), letters


def _einsum(n: Site) -> Any:
    letters, result = _parsed(n.get("equation", ""), [len(entry.shape) for entry in n.inputs])
    summed = Counter(k for own in letters for k in set(own) if k not in result)
    on_cube = max(summed.values(), default=0) > 1
    given = [n.for_cube(place) if on_cube else n.x(place) for place in range(len(letters))]
    terms = list(map(_diagonal, given, letters))
    sizes: dict[str, int] = {}
    for letter, size in (pair for x, own in terms for pair in zip(own, x.shape, strict=True)):
        if 1 != size != sizes.get(letter, 1) != 1:
            raise Invalid(f"its inputs give the axis {letter} the sizes {sizes[letter]} and {size}")
        sizes[letter] = sizes.get(letter, 1) if size == 1 else size
    total, *rest = [(expand(x, [sizes[letter] for letter in own]), own) for x, own in terms]
    while rest:
        term, *rest = rest
        total = _product(total, term, {*result, *(k for _, own in rest for k in own)}, sizes)
    return _arranged(_summed(total, set(result)), *([letter] for letter in result))


RULES: dict[str, Rule] = {"Einsum": _einsum}
