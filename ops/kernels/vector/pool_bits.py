"""Max pooling whose mask has a bit for each element, as the vendor's kernel has it."""

from collections.abc import Callable, Sequence
from math import nan, prod

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.core import Core
from npusim.isa.instructions import Vcmp, Vdup
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, TensorSpec, round_up
from npusim.isa.stream import Offsets

from ..compiler.emit import Emitter
from ..loops import ravel, strided_copy
from .planes import Patch
from .pool import MaxPoolKernel, PoolAxis, Taps, grid


@cached(64)
def max_pool_bits(
    chip: Chip, x: TensorSpec, y: TensorSpec, axes: tuple[PoolAxis, PoolAxis]
) -> tuple[Code, TensorSpec]:
    """With the spec of its mask: the bits of each tile's windows, for each tap."""
    kernel = _MaxPoolBits(chip, x, y, axes)
    mask = TensorSpec((prod(kernel.grid), kernel.steps, kernel.tap_bytes), "uint8")
    return kernel.code(rows=kernel.tile[0], cols=kernel.tile[1]), mask


class _MaxPoolBits(MaxPoolKernel):
    @property
    def tap_bytes(self) -> int:
        return round_up(self.tile[0] * self.tile[1] * self.x.c0 // 8, BLOCK)

    def period_bytes(self) -> dict[str, int]:
        return super().period_bytes() | {"mask": self._mask_at(self.period, 0, 0)}

    def corners(self, *place: int) -> Offsets:
        return {**super().corners(*place), "mask": self._mask_at(*place)}

    def _mask_at(self, *place: int) -> int:
        return ravel(place, self.grid) * self.steps * self.tap_bytes

    def _footprint(self, tile: Sequence[int], depth: int) -> int:
        return super()._footprint(tile, depth) + BLOCK  # a tiny tile's bits fill a block each

    def _mask_writer(self, core: Core) -> Callable[[Patch, Taps, Address], None]:
        emit, dtype, nbytes = Emitter(self.chip), self.computed, self.tap_bytes
        masks = core.queue("ub", nbytes, "vector", "mte3", self.depth)
        unclaimed = core.alloc("ub", nbytes)
        taken = core.alloc("ub", self.tile[0] * self.tile[1] * self.pixel)

        def on_bits(op: str, *operands: Address) -> None:
            loops = [(nbytes // BLOCK, (BLOCK,) * len(operands))]
            core.stream += emit.arithmetic(op, "int32", operands, loops)

        def write(tile: Patch, taps: Taps, maxima: Address) -> None:
            blocks = tile.pixels * self.pixel // BLOCK
            place = tile.plane, tile.rows.start // self.tile[0], tile.cols.start // self.tile[1]
            core.emit(Vdup(unclaimed, -1.0, "int32", nbytes // BLOCK))
            for number, (_, part, values) in enumerate(taps):
                if part.pixels < tile.pixels:  # the padding equals nothing
                    core.emit(Vdup(taken, nan, dtype, blocks))
                if part.pixels:
                    dense = grid(taken, tile, part.rows.start, part.cols.start, self.pixel)
                    loops = [
                        (self.pixel // BLOCK, (BLOCK, BLOCK)),
                        (len(part.cols), (dense.across, values.across)),
                        (len(part.rows), (dense.down, values.down)),
                    ]
                    core.stream += emit.copy(dense.start, values.start, loops)
                with masks.write() as bits:
                    if tile.pixels < self.tile[0] * self.tile[1]:
                        core.emit(Vdup(bits, 0.0, "int32", nbytes // BLOCK))
                    core.emit(Vcmp(bits, taken, maxima, "eq", dtype, blocks))
                    on_bits("and", bits, bits, unclaimed)
                    on_bits("sub", unclaimed, unclaimed, bits)
                with masks.read() as bits:
                    dst = Address("mask", self._mask_at(*place) + number * nbytes)
                    strided_copy(core, dst, bits, nbytes, ())

        return write
