"""A few rows of 16-bit floats as sums of integer terms, so that the cube can take raw weights.

Widening the weights would take longer than reading them. The terms keep 20 bits below a row's
largest element, which is far within the rounding of the 16-bit result.
"""

from typing import NamedTuple

import numpy as np

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr

MOST_ROWS = 128  # of terms; with more, widening the weights is as quick
MOST_DEPTH = 2**17  # elements of a sum that int32 surely holds


class Terms(NamedTuple):
    count: int  # type: ignore[assignment]
    bits: int  # by which each is finer than the last

    def _powers(self, sign: int = 1) -> np.ndarray:
        return np.float32(2.0) ** (sign * self.bits * np.arange(self.count, dtype=np.float32))

    def split(self, x: Expr) -> tuple[Expr, Expr]:
        """The terms as [terms, rows, k], and each row's unit. int4's are not yet packed."""
        largest = abs(x).max(1)
        exponent = maths.maximum(maths.exponent_of(largest).to("float32") + 2 - self.bits, -126.0)
        inverse = maths.power_of_two((-exponent).to("int32"))
        unit = maths.power_of_two(exponent.to("int32")) + largest * 0.0  # NaN after inf or NaN
        terms = self._of(x * inverse)
        return terms.narrowed("int8") if self.bits > 3 else terms.to("float16"), unit

    def _of(self, scaled: Expr) -> Expr:
        powers = self._powers().reshape(-1, 1, 1)
        coarser = np.concatenate([0 * powers[:1], powers[:-1]])
        fine, coarse = (round(scaled * maths.table(own)) for own in (powers, coarser))
        terms: Expr = fine - coarse * 2**self.bits
        return terms

    def joined(self, sums: Expr, unit: Expr) -> Expr:
        """From the terms' products, as [terms, rows, columns]."""
        total = (sums.to("float32") * maths.table(self._powers(-1).reshape(-1, 1, 1))).sum(0)
        return total.reshape(sums.shape[1:]) * unit


TERMS = {"int8": Terms(3, 7), "int4": Terms(7, 3)}
