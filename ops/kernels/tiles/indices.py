"""The symbolic index of `core.grid` or `core.loop`, with which a body is traced once for many.

An index holds its value for every item of the grid, and its slope in each loop around it. Where
the kernel needs a plain number, it gets that of the item being traced. The trace then holds only
for the items that would have given the same.
"""

import operator
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError


class Scope:
    """Item `at` is being traced. `equivalent` says which items have so far gone the same way."""

    def __init__(self, at: int) -> None:
        self.at = at
        self.equivalent: Any = True
        self.counts: list[Any] = []  # of each loop, by its number

    def fix(self, values: Any) -> int:
        if np.ndim(values):
            self.equivalent = self.equivalent & (values == values[self.at])
        return int(values[self.at] if np.ndim(values) else values)


def _plain(function: Callable[[Any, Any], Any]) -> Callable[["Index", Any], Any]:
    """For an operator that a loop's index has no part in."""

    def apply(self: "Index", other: Any) -> Any:
        if not isinstance(other, Integral):
            return function(int(self), other)
        return Index(self.scope, function(self.fixed_in_loops(), values_of(other)))

    return apply


def _fixed(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    """For an operator that takes the plain number of the item being traced."""

    def apply(self: "Index", *others: Any) -> Any:
        return function(*others, int(self)) if reflected else function(int(self), *others)

    return apply


@Integral.register  # so that a tile takes it as an operand
class Index:
    __array_ufunc__ = None

    def __init__(self, scope: Scope, values: Any, slopes: Mapping[int, int] = {}) -> None:
        self.scope, self.values = scope, values
        self.slopes = {loop: slope for loop, slope in slopes.items() if slope}

    def fixed_in_loops(self) -> Any:
        if self.slopes:
            raise ArgumentError(
                "the index of core.loop takes only + - and *, and goes only into slices and "
                "core.indices; for a number or a branch, use core.steps"
            )
        return self.values

    @property
    def first(self) -> int:
        """For the item being traced, in each loop's first iteration."""
        return int(self.values[self.scope.at] if np.ndim(self.values) else self.values)

    def ends(self) -> tuple["Index", "Index"]:
        """Its least and its greatest value over the loops."""
        reach = [slope * (self.scope.counts[loop] - 1) for loop, slope in self.slopes.items()]
        low, high = (sum(pick(own, 0) for own in reach) for pick in (np.minimum, np.maximum))
        return Index(self.scope, self.values + low), Index(self.scope, self.values + high)

    def __index__(self) -> int:
        return self.scope.fix(self.fixed_in_loops())

    def __bool__(self) -> bool:
        return bool(self.scope.fix(self.fixed_in_loops() != 0))

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return str(self.first)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Integral):
            return int(self) + other
        if not isinstance(other, Index):
            return Index(self.scope, self.values + other, self.slopes)
        loops = self.slopes.keys() | other.slopes.keys()
        slopes = {at: self.slopes.get(at, 0) + other.slopes.get(at, 0) for at in loops}
        return Index(self.scope, self.values + other.values, slopes)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Index) and not self.slopes and not other.slopes:
            return Index(self.scope, self.values * other.values)
        if isinstance(other, Index):
            return self * int(other) if self.slopes else other * int(self)
        if not isinstance(other, Integral):
            return int(self) * other
        slopes = {loop: slope * int(other) for loop, slope in self.slopes.items()}
        return Index(self.scope, self.values * other, slopes)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__, __mod__ = _plain(operator.floordiv), _plain(operator.mod)
    __lt__, __le__, __eq__ = _plain(operator.lt), _plain(operator.le), _plain(operator.eq)
    __gt__, __ge__, __ne__ = _plain(operator.gt), _plain(operator.ge), _plain(operator.ne)
    __and__ = __rand__ = _plain(operator.and_)
    __or__ = __ror__ = _plain(operator.or_)
    __xor__ = __rxor__ = _plain(operator.xor)
    __truediv__, __rtruediv__ = _fixed(operator.truediv), _fixed(operator.truediv, reflected=True)
    __lshift__, __rlshift__ = _fixed(operator.lshift), _fixed(operator.lshift, reflected=True)
    __rshift__, __rrshift__ = _plain(operator.rshift), _fixed(operator.rshift, reflected=True)
    __pow__, __rpow__ = _fixed(pow), _fixed(pow, reflected=True)
    __rfloordiv__ = _fixed(operator.floordiv, reflected=True)
    __rmod__, __rdivmod__ = _fixed(operator.mod, reflected=True), _fixed(divmod, reflected=True)
    __round__, __invert__ = _fixed(round), _fixed(operator.invert)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __abs__(self) -> "Index":
        return Index(self.scope, abs(self.fixed_in_loops()))

    def __pos__(self) -> "Index":
        return self


def values_of(number: Any) -> Any:
    return number.fixed_in_loops() if isinstance(number, Index) else number


def first_of(number: Any) -> int:
    return number.first if isinstance(number, Index) else int(number)


def ends_of(part: slice, size: int) -> tuple[Any, Any]:
    return 0 if part.start is None else part.start, size if part.stop is None else part.stop


def looked_up(table: Any, index: Any) -> Any:
    """An entry of an array of integers. For a grid's index, it is symbolic too."""
    found = table[values_of(index)]
    return Index(index.scope, found) if isinstance(index, Index) else int(found)


def divided(number: Any, by: int) -> Any:
    """For a number that is a multiple of `by` in every iteration."""
    if not isinstance(number, Index):
        return number // by
    slopes = {loop: slope // by for loop, slope in number.slopes.items()}
    return Index(number.scope, number.values // by, slopes)
