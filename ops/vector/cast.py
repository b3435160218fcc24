"""Cast, of a flat tensor or of a blocked one whose C0 changes with the type."""

from collections.abc import Callable, Hashable
from functools import lru_cache

from npusim.isa.chip import Chip
from npusim.isa.core import Core
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Copy, Vcast, Vcopy, Vdup
from npusim.isa.memory import Address
from npusim.isa.program import Code
from npusim.isa.spec import BLOCK, ceil_div

from ..loops import balanced, chunk, strided_copy
from .tiled import TiledKernel, fit_ub, overlap_bytes, transfer_cycles, worthwhile_cores


@lru_cache(maxsize=512)
def flat_cast(chip: Chip, src: str, dst: str, count: int) -> Code:
    kernel = _FlatCast(chip, src, dst, count)
    return kernel.code(elements=kernel.tile)


@lru_cache(maxsize=512)
def blocked_cast(chip: Chip, src: str, dst: str, outer: int, channels: int, inner: int) -> Code:
    """[outer][C1][inner][C0] to the same with the C0 of the new type."""
    kernel = _BlockedCast(chip, src, dst, outer, channels, inner)
    return kernel.code(planes=kernel.planes, pixels=kernel.pixels)


class _FlatCast(TiledKernel):
    name = "Cast"

    def __init__(self, chip: Chip, src: str, dst: str, count: int) -> None:
        self.chip, self.src, self.dst, self.count = chip, src, dst, count
        loaded, stored = SIZES[src], SIZES[dst]
        self.cores = worthwhile_cores(chip, transfer_cycles(chip, count * loaded, count * stored))
        share = ceil_div(count, self.cores)
        fits = chip.ub.size // (2 * (loaded + stored))
        most = int(min(fits, overlap_bytes(chip, share * loaded) / loaded))
        self.tile = balanced(share + BLOCK, most, 256 if most >= 4096 else BLOCK)
        self.tile += -self.tile % BLOCK
        self.grid = [ceil_div(count, self.tile)]

    def signature(self, *place: int) -> Hashable:
        return len(chunk(self.count, self.tile, place[0]))

    def start(self, core: Core) -> Callable[..., None]:
        loaded, stored = SIZES[self.src], SIZES[self.dst]
        loads = core.queue("ub", self.tile * loaded, "mte2", "vector")
        stores = core.queue("ub", self.tile * stored, "vector", "mte3")

        def emit(index: int) -> None:
            part = chunk(self.count, self.tile, index)
            with loads.write() as buffer:
                core.emit(Copy(buffer, Address("src", part.start * loaded), len(part) * loaded))
            with loads.read() as source, stores.write() as target:
                core.emit(Vcast(target, source, self.dst, self.src, len(part)))
            with stores.read() as buffer:
                core.emit(Copy(Address("dst", part.start * stored), buffer, len(part) * stored))

        return emit


class _BlockedCast(TiledKernel):
    """`ratio` planes of the wide type hold the channels of one plane of the narrow type."""

    name = "Cast"

    def __init__(
        self, chip: Chip, src: str, dst: str, outer: int, channels: int, inner: int
    ) -> None:
        self.chip, self.src, self.dst, self.inner = chip, src, dst, inner
        self.wide, narrow = sorted((src, dst), key=lambda dtype: -SIZES[dtype])
        self.ratio = SIZES[self.wide] // SIZES[narrow]
        self.wide_c1 = ceil_div(channels * SIZES[self.wide], BLOCK)
        whole = self.wide_c1 % self.ratio == 0
        if whole:
            outer, self.wide_c1 = 1, outer * self.wide_c1
        self.c1 = ceil_div(self.wide_c1, self.ratio)
        elements = outer * self.c1 * inner * BLOCK // SIZES[narrow]
        self.cores = worthwhile_cores(
            chip, transfer_cycles(chip, elements * SIZES[src], elements * SIZES[dst])
        )
        most = (
            int(overlap_bytes(chip, elements * SIZES[self.wide] / self.cores))
            // (self.ratio * BLOCK)
            + 1
        )
        wish = [balanced(self.c1, most // inner) if whole else 1, balanced(inner, most)]
        (self.planes, self.pixels), self.depth = fit_ub(
            "Cast",
            chip,
            wish,
            lambda t, depth: t[0] * t[1] * BLOCK * (depth * (1 + self.ratio) + self.ratio),
        )
        self.grid = [outer, ceil_div(self.c1, self.planes), ceil_div(inner, self.pixels)]

    def signature(self, *place: int) -> Hashable:
        return place[1] == self.grid[1] - 1, len(chunk(self.inner, self.pixels, place[2]))

    def start(self, core: Core) -> Callable[..., None]:
        ratio, narrowing, plane = self.ratio, self.src == self.wide, self.inner * BLOCK
        nbytes = self.planes * self.pixels * BLOCK
        loads = core.queue("ub", nbytes * (ratio if narrowing else 1), "mte2", "vector", self.depth)
        stores = core.queue(
            "ub", nbytes * (1 if narrowing else ratio), "vector", "mte3", self.depth
        )
        joined = core.alloc("ub", nbytes * ratio)  # wide elements in the narrow tensor's order

        def emit(outer: int, block: int, run: int) -> None:
            planes, pixels = chunk(self.c1, self.planes, block), chunk(self.inner, self.pixels, run)
            wide = range(planes.start * ratio, min(planes.stop * ratio, self.wide_c1))
            row, count = (
                len(pixels) * BLOCK,
                len(planes) * len(pixels) * ratio * BLOCK // SIZES[self.wide],
            )
            ends = [
                (outer * self.wide_c1 + wide.start, len(wide)),
                (outer * self.c1 + planes.start, len(planes)),
            ]
            (src, loaded), (dst, stored) = ends if narrowing else ends[::-1]
            with loads.write() as buffer:
                start = Address("src", src * plane + pixels.start * BLOCK)
                strided_copy(core, buffer, start, row, ((loaded, row, plane),))
            with loads.read() as source, stores.write() as target:
                shape, step = (len(pixels), len(planes)), ratio * row
                if narrowing:
                    if len(wide) % ratio:
                        core.emit(Vdup(joined, 0.0, self.wide, len(pixels) * ratio))
                    for j in range(min(ratio, len(wide))):
                        core.emit(
                            Vcopy(
                                joined + j * BLOCK,
                                source + j * row,
                                *shape,
                                ratio * BLOCK,
                                BLOCK,
                                step,
                                step,
                            )
                        )
                    core.emit(Vcast(target, joined, self.dst, self.src, count))
                else:
                    core.emit(Vcast(joined, source, self.dst, self.src, count))
                    for j in range(min(ratio, len(wide))):
                        core.emit(
                            Vcopy(
                                target + j * row,
                                joined + j * BLOCK,
                                *shape,
                                BLOCK,
                                ratio * BLOCK,
                                step,
                                step,
                            )
                        )
            with stores.read() as buffer:
                start = Address("dst", dst * plane + pixels.start * BLOCK)
                strided_copy(core, start, buffer, row, ((stored, plane, row),))

        return emit
