"""A bias that a cube kernel starts its sums from. It goes from L1 through the bias table."""

from typing import NamedTuple

from npusim.isa.chip import Chip
from npusim.isa.core import Core
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Copy
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, N0, ceil_div, round_up

_L1_SHARE = 4  # a bias takes at most this part of L1


class Bias(NamedTuple):
    """`total` elements, in a row of `width` for each block of groups."""

    dtype: str
    total: int
    width: int

    @property
    def pitch(self) -> int:
        return round_up(self.width * SIZES[self.dtype], BLOCK)

    @property
    def nbytes(self) -> int:
        return ceil_div(self.total, self.width) * self.pitch

    def fits(self, chip: Chip) -> bool:
        return SIZES[self.dtype] > 1 and self.nbytes * _L1_SHARE <= chip.l1.size - 1024

    def load(self, core: Core) -> Address:
        start, row = core.alloc("l1", self.nbytes), self.width * SIZES[self.dtype]
        rows, rest = divmod(self.total * SIZES[self.dtype], row)
        if rows:
            core.emit(Copy(start, Address("bias"), row, rows, self.pitch, row))
        if rest:
            core.emit(Copy(start + rows * self.pitch, Address("bias", rows * row), rest))
        return start


def beside(bias: Bias | None, chip: Chip) -> Chip:
    """The chip that the bias leaves to the tiles."""
    if bias is None:
        return chip
    l1 = chip.l1.model_copy(update={"size": chip.l1.size - bias.nbytes})
    return chip.model_copy(update={"l1": l1})


def fits_table(bias: Bias | None, chip: Chip, columns: int) -> bool:
    return bias is None or round_up(columns, N0) * 4 <= chip.cube.bias_size
