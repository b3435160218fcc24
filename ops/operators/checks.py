"""Conditions on values, without which a run's numbers would be wrong."""

from dataclasses import dataclass

import numpy as np

from npusim.base.errors import ArgumentError, OutOfRangeError, shown
from npusim.isa.dtypes import FLOATS, Array

from .op import Check

# How far the chip's float may lie from the host's, by its size in bytes.
_ROUNDING = {1: 0.25, 2: 2e-2, 4: 1e-4}


@dataclass(frozen=True)
class CheckValue(Check):
    """The model read this number while it was captured, at the line `where`."""

    value: float
    where: str

    def verify(self, values: Array) -> None:
        found = values.item()
        if values.dtype.name in FLOATS:
            rounding = _ROUNDING[values.itemsize]
            same = np.isclose(float(found), self.value, rounding, rounding**2, equal_nan=True)
        else:
            same = found == self.value
        if not same:
            raise ArgumentError(
                f"{self.where} read {shown(self.value)} when the step was captured, but these "
                f"values give {shown(found)}; capture it again with them"
            )


@dataclass(frozen=True)
class CheckTrue(Check):
    message: str

    def verify(self, values: Array) -> None:
        if not values.all():
            raise ArgumentError(self.message)


@dataclass(frozen=True)
class CheckFirstStep(Check):
    """The count of earlier steps is 0."""

    message: str

    def verify(self, values: Array) -> None:
        if values.any():
            raise ArgumentError(self.message)


@dataclass(frozen=True)
class CheckIndex(Check):
    """Each index is from `least` to `size` - 1, or is the one that is `ignored`."""

    size: int
    least: int = 0
    ignored: int | None = None

    def verify(self, values: Array) -> None:
        wide = values[values != self.ignored].astype(np.int64)
        if (outside := wide[(wide < self.least) | (wide >= self.size)]).size:
            raise OutOfRangeError(
                f"an index is {outside[0]}, but must be from {self.least} to {self.size - 1}"
            )


@dataclass(frozen=True)
class CheckDivisor(Check):
    def verify(self, values: Array) -> None:
        if not values.all():
            raise ArgumentError("an integer is divided by zero; the divisor must not be 0")


@dataclass(frozen=True)
class CheckInt32(Check):
    def verify(self, values: Array) -> None:
        if (outside := values[values != values.astype(np.int32)]).size:
            raise ArgumentError(
                f"an input has the value {outside[0]}, but a tile kernel loads int64 as int32, so "
                "it must be from -2**31 to 2**31 - 1"
            )
