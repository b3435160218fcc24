"""Number formats that the chips cannot store."""

from dataclasses import dataclass

from npusim.base.errors import ArgumentError, whole
from npusim.isa.dtypes import Array

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, where
from .arguments import number
from .arithmetic import Function
from .op import Check


@dataclass(frozen=True)
class RoundToFormat(Function):
    """To the nearest value of a narrow float, with ties to even. The result keeps x's type.

    Below 2 ** `least_exponent` the values are evenly spaced. A magnitude that rounds past `largest`
    becomes `overflow`. The gradient passes straight through, as a cast's does.
    """

    mantissa_bits: int
    least_exponent: int
    largest: float
    overflow: float

    def __post_init__(self) -> None:
        self._set(
            mantissa_bits=whole("mantissa_bits", self.mantissa_bits, 1, 21),
            least_exponent=whole("least_exponent", self.least_exponent, -64, 64),
            largest=number("largest", self.largest, 0, 2**64),
            overflow=number("overflow", self.overflow),
        )

    def formula(self, x: Expr) -> Expr:
        spare_bits = 23 - self.mantissa_bits
        size = maths.minimum(abs(x), 2.0 * self.largest)
        # Veltkamp's split keeps the leading bits, and a large addend those down to a fixed place.
        scaled = size * (2.0**spare_bits + 1)
        addend = 2.0 ** (spare_bits + self.least_exponent)
        subnormal = size < 2.0**self.least_exponent
        size = where(subnormal, size + addend - addend, scaled - (scaled - size))
        size = where(size > self.largest, self.overflow, size)
        return where(x > 0, size, where(x < 0, -size, x))

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy


@dataclass(frozen=True)
class CheckUnsigned(Check):
    """A uint64 is held as an int64, which would order and divide its upper half wrongly."""

    def verify(self, values: Array) -> None:
        if (upper := values[values < 0]).size:
            raise ArgumentError(
                f"a uint64 is {int(upper[0]) + 2**64}, but the chips hold it as int64, so it must "
                "be below 2**63"
            )
