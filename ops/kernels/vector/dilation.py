"""Dilation: spread the pixels apart, with zeros between and around them."""

from collections.abc import Callable, Hashable, Sequence

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.core import Core
from npusim.isa.instructions import Vcopy, Vdup
from npusim.isa.spec import BLOCK, TensorSpec, ceil_div

from ..loops import balanced, chunk
from ..strides import as_3d
from .planes import Patch, Planes, landing
from .tiled import TiledKernel, fit_ub, transfer_cycles, worthwhile_cores


@cached(512)
def dilation(
    chip: Chip, src: TensorSpec, dst: TensorSpec, steps: tuple[int, ...], before: tuple[int, ...]
) -> Code:
    """Pixel i of src goes to i * step + before, on each spatial axis."""
    kernel = _Dilation(chip, src, dst, as_3d(steps, 1), as_3d(before, 0))
    return kernel.code(rows=kernel.rows, cols=kernel.cols)


class _Dilation(TiledKernel):
    name = "Dilation"

    def __init__(
        self,
        chip: Chip,
        src: TensorSpec,
        dst: TensorSpec,
        spacing: Sequence[int],
        before: Sequence[int],
    ) -> None:
        self.chip, self.src, self.dst = chip, Planes("src", src), Planes("dst", dst)
        self.spacing, self.before, self.tensors = spacing, before, (self.src, self.dst)
        depth, height, width = self.dst.sizes
        self.cores = worthwhile_cores(chip, transfer_cycles(chip, src.nbytes, dst.nbytes))
        wish = [balanced(height, height * depth * self.dst.count // self.cores), width]
        (self.rows, self.cols), self.depth = fit_ub(self.name, chip, wish, self._footprint)
        self.grid = [self.dst.count, depth, ceil_div(height, self.rows), ceil_div(width, self.cols)]

    def _source_tile(self, rows: int, cols: int) -> tuple[int, int]:
        return ceil_div(rows, self.spacing[1]), ceil_div(cols, self.spacing[2])

    def _footprint(self, tile: Sequence[int], depth: int) -> int:
        pairs = (self.src, self._source_tile(*tile)), (self.dst, tile)
        return sum(
            depth * planes.buffer_bytes(*size) + planes.scratch_bytes(*size)
            for planes, size in pairs
        )

    def _patches(self, plane: int, z: int, y: int, x: int) -> tuple[Patch, Patch | None, int]:
        """The tile, the part of the source that lands in it, and the pixel that it starts at."""
        _, height, width = self.dst.sizes
        tile = Patch(plane, chunk(height, self.rows, y), chunk(width, self.cols, x), z)
        within = range(z, z + 1), tile.rows, tile.cols
        slices, rows, cols = map(landing, self.src.sizes, self.spacing, self.before, within)
        if not (slices and rows and cols):
            return tile, None, 0
        top = rows.start * self.spacing[1] + self.before[1] - tile.rows.start
        left = cols.start * self.spacing[2] + self.before[2] - tile.cols.start
        return tile, Patch(plane, rows, cols, slices.start), top * len(tile.cols) + left

    def signature(self, *place: int) -> Hashable:
        tile, source, first = self._patches(*place)
        sizes = [(len(patch.rows), len(patch.cols)) for patch in (tile, source) if patch]
        return self.dst.lanes(tile.plane), first, *sizes

    def start(self, core: Core) -> Callable[..., None]:
        src, dst, small = self.src, self.dst, self._source_tile(self.rows, self.cols)
        loads = core.queue("ub", src.buffer_bytes(*small), "mte2", "vector", self.depth)
        stores = core.queue(
            "ub", dst.buffer_bytes(self.rows, self.cols), "vector", "mte3", self.depth
        )
        src_scratch = core.alloc("ub", src.scratch_bytes(*small))
        dst_scratch = core.alloc("ub", dst.scratch_bytes(self.rows, self.cols))

        def emit(*place: int) -> None:
            tile, source, first = self._patches(*place)
            with stores.write() as buffer:
                target = dst.pixels_for(buffer, dst_scratch)
                core.emit(Vdup(target, 0.0, dst.spec.dtype, tile.pixels))
                if source:
                    with loads.write() as loaded:
                        src.load(core, loaded, source)
                    with loads.read() as loaded:
                        pixels = src.pixels_of(core, loaded, src_scratch, source)
                        cols = len(source.cols)
                        across = self.spacing[2] * BLOCK
                        down = self.spacing[1] * len(tile.cols) * BLOCK
                        core.emit(
                            Vcopy(
                                target + first * BLOCK,
                                pixels,
                                blocks=cols,
                                repeats=len(source.rows),
                                dst_stride=across,
                                src_stride=BLOCK,
                                dst_step=down,
                                src_step=cols * BLOCK,
                            )
                        )
                dst.settle(core, buffer, dst_scratch, tile)
            with stores.read() as buffer:
                dst.store(core, buffer, tile)

        return emit
