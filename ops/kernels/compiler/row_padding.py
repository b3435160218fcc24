"""Rows that are picked by index, padded to whole blocks so that no burst is ragged.

Padding and unpadding are passes of their own, which pay if many rows are picked.
"""

from math import gcd, prod
from typing import NamedTuple

from npusim.isa.chip import Chip, launch_cycles, per_cycle
from npusim.isa.dtypes import SIZES
from npusim.isa.spec import BLOCK, TensorSpec, round_up

from ..lowering import Lowering
from ..strides import Sizes
from ..tensor import Tensor
from .access import Access, access
from .expr import load
from .shuffling import Way, shuffled

_PASSES = 3  # that padding adds; each has a launch


class RowPadding(NamedTuple):
    """The axes from `cut` on make a row of `width` elements, which is padded to `pitch`."""

    cut: int
    width: int
    pitch: int

    def shape(self, shape: Sizes) -> Sizes:
        return (*shape[: self.cut], self.pitch)

    def indices(self, index: Access) -> Access:
        """For the padded rows."""
        last = index.axes[-1]._replace(size=1, stride=0)
        return index._replace(axes=(*index.axes[: self.cut], last))

    def _padding(self, chip: Chip, source: Access, result: Tensor) -> list[Way]:
        rows = source.reshape((*source.shape[: self.cut], self.width))
        place = result.sliced(self.cut, range(self.width))
        return shuffled(chip, "Pad", [(load(rows), place)], result) if rows else []

    def can_pad(self, chip: Chip, source: Access) -> bool:
        result = Tensor("", TensorSpec(self.shape(source.shape), source.dtype))
        return bool(self._padding(chip, source, result))

    def padded(self, lowering: Lowering, source: Access) -> Tensor:
        """The padding holds copies of other elements."""
        result = lowering.new(TensorSpec(self.shape(source.shape), source.dtype))
        self._padding(lowering.chip, source, result)[0](lowering)
        return result

    def unpadded(self, lowering: Lowering, source: Tensor, shape: Sizes) -> Tensor:
        rows = load(access(source.sliced(self.cut, range(self.width))))
        result = lowering.new(TensorSpec(rows.shape, rows.dtype))
        shuffled(lowering.chip, "Slice", [(rows, result)], result)[0](lowering)
        return result.view(shape)


def row_padding(
    chip: Chip, table: TensorSpec, axis: int, index: Access, picked: Sizes, copies: int
) -> RowPadding | None:
    """If it takes less than the ragged bursts. The table is copied `copies` times for it."""
    varying = [at for at, own in enumerate(index.axes) if own.size > 1 and own.stride]
    cut, size = max([axis, *varying]) + 1, SIZES[table.dtype]
    if cut == len(picked) or size not in (2, 4) or table.shape[cut:] != picked[cut:]:
        return None
    width, bursts, cores = prod(picked[cut:]), prod(picked[:cut]), chip.vector.cores
    padding = RowPadding(cut, width, round_up(width, BLOCK // size))
    saved = bursts * (1 - gcd(BLOCK, width * size) / BLOCK) * chip.mte.ragged_burst_cycles / cores
    moved = (bursts + copies * prod(table.shape[:cut])) * 2 * padding.pitch * size
    spent = moved / per_cycle(chip, chip.hbm.bandwidth)
    spent += _PASSES * launch_cycles(chip, "vector", cores)
    # A padded row is the larger, so what can be padded from one can be unpadded too.
    whole = access(Tensor("", TensorSpec((2, padding.pitch), table.dtype)))
    fits = RowPadding(1, padding.pitch, padding.pitch).can_pad
    return padding if spent < saved and fits(chip, whole) else None
