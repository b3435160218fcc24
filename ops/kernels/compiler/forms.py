"""How a value lies in UB.

One digit runs along the vector unit's lanes. A value that varies along it is in rows of lanes; one
that does not has a block for each element, so that a block stride of 0 broadcasts it.
"""

from math import prod
from typing import Literal, NamedTuple

from npusim.isa.dtypes import SIZES
from npusim.isa.spec import BLOCK, ceil_div, round_up

from ..strides import Sizes

WORDS = BLOCK // 4  # float32 or int32 elements in a block


class Form(NamedTuple):
    """Rows for the `outer` digits, each holding the `inner` ones.

    A "raw" row is a burst as GM has it. "bits" and "sums" are scratch: a bit for each lane, and an
    element for each block of lanes. With a `gap`, only every so-manieth element or row counts.
    """

    kind: Literal["lanes", "blocks", "raw", "bits", "sums"]
    outer: Sizes
    inner: Sizes
    dtype: str
    gap: int = 1


class Geometry(NamedTuple):
    """Rows are padded to `align` elements, whole blocks in every type, so that a cast is one run.

    `skew` pads rows of lanes further, so that one column of eight rows is in eight bank groups.
    """

    align: int
    skew: bool

    def length(self, form: Form, shape: Sizes) -> int:
        """The elements that a row holds."""
        if form.kind == "blocks":
            return WORDS
        count = prod([shape[digit] for digit in form.inner])
        return count * form.gap if form.kind == "raw" else count

    def rows(self, form: Form, shape: Sizes) -> int:
        rows = prod([shape[digit] for digit in form.outer])
        return rows if form.kind == "raw" else rows * form.gap

    def pitch(self, form: Form, shape: Sizes) -> int:
        """The elements from one row to the next."""
        if form.kind == "blocks":
            return WORDS
        units = ceil_div(self.length(form, shape), self.align)
        crowded = units % 4 == 0 if form.kind == "raw" else self.skew and units % 2 == 0
        return (units + (crowded and bool(form.outer))) * self.align

    def nbytes(self, form: Form, shape: Sizes) -> int:
        pitch, rows = self.pitch(form, shape), self.rows(form, shape)
        if form.kind == "bits":
            return round_up(rows * pitch // 8, BLOCK)
        if form.kind == "sums":
            return rows * round_up(ceil_div(pitch, WORDS) * 4, BLOCK)
        return round_up(rows * pitch * SIZES[form.dtype], BLOCK)

    def strides(self, form: Form, shape: Sizes) -> dict[int, int]:
        """In bytes, for each outer digit."""
        stride = self.pitch(form, shape) * SIZES[form.dtype] * (form.kind == "raw" or form.gap)
        strides = {}
        for digit in reversed(form.outer):
            strides[digit] = stride
            stride *= shape[digit]
        return strides
