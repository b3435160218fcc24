"""Exact int64 arithmetic on a vector unit of 32 bits: each number is a low and a high word.

A value that is known to fit int32, such as a position or a count of booleans, stays in one word.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from typing import TYPE_CHECKING

import numpy as np

from npusim.base.errors import ArgumentError

from . import expr  # which turns to this module for its int64 operands
from .access import Access

if TYPE_CHECKING:
    from ..strides import Sizes
    from .expr import Expr

    Words = tuple[Expr, Expr]

_SIGN = -(2**31)  # adding it turns the order of unsigned words into that of signed ones
_EXACT_IN_FLOAT = 2**24
_MAGNITUDES = {"bool": 1, "int8": 2**7, "uint8": 2**8, "int16": 2**15}
_RESHAPING = ("squeeze", "expand")


@dataclass(frozen=True, eq=False)
class _Joined:
    """The view of interleaved words as int64. It keeps them for the arithmetic that follows."""

    low: Expr
    high: Expr

    def __call__(self, pairs: Access) -> Access | None:
        return pairs.joined()


def joined(low: Expr, high: Expr) -> Expr:
    place = expr.Expr("table", (), (2,), "int32", np.arange(2, dtype=np.int32))
    pairs = expr.where(place.eq(0), *(word.reshape((*word.shape, 1)) for word in (low, high)))
    shape = pairs.shape[:-1]
    return expr.Expr(
        "view", (pairs,), shape, "int64", _Joined(*(w.expand(shape) for w in (low, high)))
    )


def constant(value: int) -> Expr:
    value = min(max(value, -(2**63)), 2**63 - 1)
    low = (value - _SIGN) % 2**32 + _SIGN
    if low == value:
        return expr.constant(value).to("int64")
    return joined(expr.constant(low), expr.constant(value >> 32))


def _reshaped(part: Expr, like: Expr) -> Expr:
    return part.expand(like.shape) if like.op == "expand" else part.reshape(like.shape)


def narrowed(x: Expr) -> Expr | None:
    """The same values in int32, if they were widened from it."""
    if x.dtype != "int64":
        return x.wide()
    if x.op in _RESHAPING:
        inner = narrowed(x.args[0])
        return None if inner is None else _reshaped(inner, x)
    return x.args[0] if x.op == "cast" and x.args[0].dtype == "int32" else None


def magnitude(root: Expr) -> int:
    """A bound on the size of an integer expression's values, from its types and constants."""

    @cache
    def bound(x: Expr) -> int:
        most = _MAGNITUDES.get(x.dtype, 2**31 if x.dtype == "int32" else 2**63)
        if x.is_float or x.dtype in _MAGNITUDES:
            return most
        if x.op in ("const", "table"):
            return int(np.abs(np.asarray(x.detail, np.float64)).max(initial=0))
        if x.op in (*_RESHAPING, "cast", "take", "view") and not isinstance(x.detail, _Joined):
            return min(most, bound(x.args[0])) if x.args[0].dtype != "int64" else most
        if x.op == "select":
            return max(map(bound, x.args[2:]))
        if x.op == "reduce":
            terms = x.args[0].size // x.size if x.detail == "sum" else 1
            return min(most, bound(x.args[0]) * terms)
        if x.op in ("add", "sub", "mul", "max", "min", "adds", "muls", "maxs", "mins"):
            second = bound(x.args[1]) if len(x.args) > 1 else int(abs(float(x.detail)))
            return min(most, _grown(x.op, bound(x.args[0]), second))
        return most

    return bound(root)


def _grown(op: str, a: int, b: int) -> int:
    return a * b if op.startswith("mul") else a + b if op.startswith(("add", "sub")) else max(a, b)


def _is_stored(x: Expr) -> bool:
    """Whether it comes from GM as it is, so that the hardware's own casts can take it."""
    while x.op in _RESHAPING:
        (x,) = x.args
    return x.op != "cast" and not isinstance(x.detail, _Joined)


def words(x: Expr) -> Words:
    if (own := narrowed(x)) is not None:
        return own, expr.constant(-(own.detail < 0)) if own.op == "const" else own >> 31
    if x.op in _RESHAPING:
        low, high = words(x.args[0])
        return _reshaped(low, x), _reshaped(high, x)
    if isinstance(x.detail, _Joined):
        return x.detail.low, x.detail.high
    if x.op == "cast":
        return _from_float(x.args[0].wide())
    both = _in_gm(x)
    return both.slice(-1, 0, 1).reshape(x.shape), both.slice(-1, 1, 2).reshape(x.shape)


def _in_gm(x: Expr) -> Expr:
    return expr.Expr("view", (x,), (*x.shape, 2), "int32", Access.split)


def pairs(x: Expr) -> Expr | None:
    """As int32 with a last axis of 2, in which it is moved. None for the result of a cast."""
    if x.op in (*_RESHAPING, "take"):
        inner = _in_gm(x.args[0]) if x.op == "take" else pairs(x.args[0])
        if inner is None:
            return None
        if x.op == "take":
            index, (axis, *options) = x.args[1], x.detail
            return inner.take(axis, index.reshape((*index.shape, 1)), *options)
        return inner.expand((*x.shape, 2)) if x.op == "expand" else inner.reshape((*x.shape, 2))
    if isinstance(x.detail, _Joined):
        return x.args[0]
    return None if x.op == "cast" else _in_gm(x)


def converted(x: Expr, dtype: str) -> Expr:
    if (own := narrowed(x)) is not None:
        return own.to(dtype)
    step = "int32" if dtype.removeprefix("u").startswith("int") else "float32"
    if _is_stored(x):
        return expr.Expr("cast", (x,), x.shape, step, "").to(dtype)
    return (words(x)[0] if step == "int32" else _to_float(words(x))).to(dtype)


def _to_float(x: Words) -> Expr:
    low, high = x
    carried = high.to("float32") + (low < 0).to("float32")  # as the low word is read as signed
    return carried * 2.0**32 + low


def _from_float(x: Expr) -> Words:
    def word(whole: Expr) -> Expr:
        return expr.where(whole >= 2.0**31, whole - 2.0**32, whole).to("int32")

    size = expr.rounded(abs(x), "trunc")
    high = expr.rounded(size * 2.0**-32, "trunc")
    found = word(size - high * 2.0**32), word(high)
    return _chosen(x < 0, _subtract(words(constant(0)), found), found)


def _chosen(test: Expr, a: Words, b: Words) -> Words:
    return expr.where(test, a[0], b[0]), expr.where(test, a[1], b[1])


def _carry(below: Expr, above: Expr) -> Expr:
    return (below + _SIGN < above + _SIGN).to("int32")


def _add(a: Words, b: Words) -> Words:
    low = a[0] + b[0]
    return low, a[1] + b[1] + _carry(low, a[0])


def _subtract(a: Words, b: Words) -> Words:
    return a[0] - b[0], a[1] - b[1] - _carry(a[0], b[0])


def _unsigned_right(word: Expr, bits: int) -> Expr:
    return word >> bits & (1 << 32 - bits) - 1


def _multiply(a: Words, b: Words) -> Words:
    """What the low words' product carries into the high word comes from their 16-bit halves."""
    (a0, a1), (b0, b1) = ((word & 0xFFFF, _unsigned_right(word, 16)) for word in (a[0], b[0]))
    first = a1 * b0 + _unsigned_right(a0 * b0, 16)
    second = a0 * b1 + (first & 0xFFFF)
    carried = a1 * b1 + _unsigned_right(first, 16) + _unsigned_right(second, 16)
    return a[0] * b[0], carried + a[0] * b[1] + a[1] * b[0]


def _compare(mode: str, a: Words, b: Words) -> Expr:
    tied = a[1].eq(b[1])
    return expr.compare(mode, *(expr.where(tied, low + _SIGN, high) for low, high in (a, b)))


_BINARY: dict[str, Callable[[Words, Words], Words]] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "max": lambda a, b: _chosen(_compare("gt", a, b), a, b),
    "min": lambda a, b: _chosen(_compare("lt", a, b), a, b),
    "and": lambda a, b: (a[0] & b[0], a[1] & b[1]),
    "or": lambda a, b: (a[0] | b[0], a[1] | b[1]),
}


def binary(op: str, a: Expr, b: Expr) -> Expr:
    x, y = narrowed(a), narrowed(b)
    if op == "mul" and y is not None and y.op == "const" and y.detail == 1:
        return a
    if x is not None and y is not None:
        grows = op in ("add", "sub", "mul")
        if not grows or _grown(op, magnitude(x), magnitude(y)) < 2**31:
            return expr.binary(op, x, y).to("int64")
    return joined(*_BINARY[op](words(a), words(b)))


def compare(mode: str, a: Expr, b: Expr) -> Expr:
    x, y = narrowed(a), narrowed(b)
    if x is not None and y is not None:
        return expr.compare(mode, x, y)
    # Rounding to float32 keeps any number on its side of a small one.
    if any(own is not None and magnitude(own) < _EXACT_IN_FLOAT for own in (x, y)):
        return expr.compare(mode, a.to("float32"), b.to("float32"))
    return _compare(mode, words(a), words(b))


def where(test: Expr, a: Expr, b: Expr) -> Expr:
    x, y = narrowed(a), narrowed(b)
    if x is not None and y is not None:
        return expr.where(test, x, y).to("int64")
    return joined(*_chosen(test, words(a), words(b)))


def _left(x: Words, bits: int) -> Words:
    low, high = x
    if bits >= 32:
        return expr.constant(0).expand(low.shape), low << bits - 32
    return (low << bits, high << bits | _unsigned_right(low, 32 - bits)) if bits else x


def _right(x: Words, bits: int) -> Words:
    low, high = x
    if bits >= 32:
        return high >> bits - 32, high >> 31
    return (_unsigned_right(low, bits) | high << 32 - bits, high >> bits) if bits else x


def shifted(x: Expr, bits: int, left: bool) -> Expr:
    return joined(*(_left if left else _right)(words(x), bits))


def reduced(op: str, x: Expr, axes: Sizes) -> Expr:
    own, count = narrowed(x), x.count(axes)
    if own is not None and (op != "sum" or magnitude(own) * count < 2**31):
        found: Expr = getattr(own, op)(axes)
        return found.to("int64")
    low, high = words(x)
    if op != "sum":
        top = getattr(high, op)(axes)
        among = expr.where(high.eq(top), low + _SIGN, expr.identity(op, "int32"))
        return joined(getattr(among, op)(axes) + _SIGN, top)
    # The low words are summed in pieces of so few bits that no sum overflows.
    bits = 31 - count.bit_length()
    if bits < 1:
        raise ArgumentError(f"an int64 sum of {count:,} elements is too long; the limit is 2**30")
    total = high.sum(axes)
    sums = [(expr.constant(0), total)]
    for start in range(0, 32, bits):
        piece = low >> start & (1 << min(bits, 32 - start)) - 1
        sums.append(_left((piece.sum(axes), expr.constant(0)), start))
    return joined(*reduce(_add, sums))
