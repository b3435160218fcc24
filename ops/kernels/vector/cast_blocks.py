"""A cast between float32 and 16 bits in NC1HWC0, where two blocks of channels are one."""

from collections.abc import Callable, Hashable
from math import prod

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.core import Core
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, N0, TensorSpec, ceil_div
from npusim.isa.stream import Offsets

from ..compiler.emit import Emitter
from ..loops import balanced, chunk, strided_copy
from .tiled import TiledKernel, fit_ub, worthwhile_cores

_TILES = 3  # on a core at the least, so that loads, work and stores overlap


def pairs_blocks(x: TensorSpec, y: TensorSpec) -> bool:
    wide, narrow = sorted((x, y), key=lambda spec: spec.c0)
    if wide.dtype != "float32" or narrow.dtype not in ("float16", "bfloat16"):
        return False
    are_blocks = (x.format, wide.c0, narrow.c0) == ("NC1HWC0", N0 // 2, N0)
    return are_blocks and wide.nbytes == 2 * narrow.nbytes > 0


@cached(256)
def cast_blocks(chip: Chip, x: TensorSpec, y: TensorSpec) -> Code:
    kernel = _CastBlocks(chip, x, y)
    return kernel.code(pixels=kernel.tile)


class _CastBlocks(TiledKernel):
    name = "Cast"
    period = 1

    def __init__(self, chip: Chip, x: TensorSpec, y: TensorSpec) -> None:
        self.chip, self.x, self.y, self.pixels = chip, x, y, prod(x.shape[2:])
        planes = x.shape[0] * ceil_div(x.shape[1], N0)
        self.cores = worthwhile_cores(chip, (x.nbytes + y.nbytes) / chip.gm_to_ub.rate)
        most = balanced(self.pixels, planes * self.pixels // (_TILES * self.cores))
        (self.tile,), self.depth = fit_ub(
            self.name, chip, [most], lambda tile, depth: (3 * depth + 2) * tile[0] * BLOCK
        )
        self.grid = [planes, ceil_div(self.pixels, self.tile)]

    def period_bytes(self) -> dict[str, int]:
        return dict(self.corners(1, 0))

    def signature(self, *place: int) -> Hashable:
        return len(chunk(self.pixels, self.tile, place[1]))

    def corners(self, *place: int) -> Offsets:
        blocks = {"x": self.x.itemsize // 2, "y": self.y.itemsize // 2}  # of each pixel
        plane, start = place[0] * self.pixels, place[1] * self.tile
        return {name: (count * plane + start) * BLOCK for name, count in blocks.items()}

    def start(self, core: Core) -> Callable[..., None]:
        x, y, vector, size = self.x, self.y, Emitter(self.chip), self.tile * BLOCK
        loads = core.queue("ub", x.itemsize // 2 * size, "mte2", "vector", self.depth)
        stores = core.queue("ub", y.itemsize // 2 * size, "vector", "mte3", self.depth)
        paired = core.alloc("ub", 2 * size)  # float32, with a pixel's two blocks side by side

        def emit(*place: int) -> None:
            at, count = self.corners(*place), len(chunk(self.pixels, self.tile, place[1]))
            run, plane = count * BLOCK, self.pixels * BLOCK
            with loads.write() as buffer:
                loops = ((x.itemsize // 2, run, plane),)
                strided_copy(core, buffer, Address("x", at["x"]), run, loops)
            with loads.read() as src, stores.write() as dst:
                if x.dtype == "float32":
                    core.stream += vector.copy(
                        paired, src, [(count, (2 * BLOCK, BLOCK)), (2, (BLOCK, run))]
                    )
                    core.stream += vector.cast(dst, paired, y.dtype, x.dtype, count * N0)
                else:
                    core.stream += vector.cast(paired, src, y.dtype, x.dtype, count * N0)
                    core.stream += vector.copy(
                        dst, paired, [(count, (BLOCK, 2 * BLOCK)), (2, (run, BLOCK))]
                    )
            with stores.read() as buffer:
                loops = ((y.itemsize // 2, plane, run),)
                strided_copy(core, Address("y", at["y"]), buffer, run, loops)

        return emit
