"""Max pooling, backward. A core owns a tile of dx, so overlapping windows need no atomic adds."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.core import Core
from npusim.isa.instructions import Vadd, Vcast, Vdup, Veq, Vsel
from npusim.isa.instructions.arithmetic import Vmuls
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, TensorSpec, ceil_div
from npusim.isa.stream import Offsets

from ..loops import chunks, strided_copy
from .planes import Patch, Planes
from .pool import Grid, PoolAxis, PoolKernel, grid, mask_rows

Tap = tuple[Sequence[int], Patch]  # a tap, and the windows in which it falls on the tile


@cached(512)
def max_pool_grad(
    chip: Chip, dx: TensorSpec, dy: TensorSpec, axes: tuple[PoolAxis, PoolAxis], masked: bool
) -> Code:
    """From dy and mask if `masked`, else from dy, x and y, which have the specs of dx and dy."""
    kernel = _MaxPoolGrad(chip, dx, dy, axes, masked)
    variant = "mask" if masked else "all-max" if kernel.adds else "all-max, no overlap"
    return kernel.code(variant=variant, rows=kernel.tile[0], cols=kernel.tile[1])


class _MaxPoolGrad(PoolKernel):
    def __init__(
        self,
        chip: Chip,
        dx: TensorSpec,
        dy: TensorSpec,
        axes: tuple[PoolAxis, PoolAxis],
        masked: bool,
    ) -> None:
        self.name = "MaxPoolGradWithMask" if masked else "MaxPoolGrad"
        self.masked = masked
        self.dx = Planes("dx", dx)
        self.x = Planes("x", dx)
        self.dy = Planes("dy", dy)
        self.y = Planes("y", dy)
        self.tensors = self.dx, self.x, self.dy, self.y
        self.adds = any(axis.kernel > axis.stride for axis in axes)
        self.widening = 4 // dx.itemsize  # sums are kept in float32
        super().__init__(chip, self.dx, axes, [axis.size for axis in axes])

    @property
    def _sums(self) -> bool:
        """Whether dx is summed in float32, or each term goes straight into it."""
        return self.adds or self.widens

    @property
    def _clamps(self) -> bool:
        """A select rounds nothing, so it would let an infinity past a chip that saturates."""
        return "saturate" in self.chip.features and self.dtype != "float32" and not self._sums

    def _sizes(self, tile: Sequence[int]) -> tuple[list[int], dict[str, int]]:
        """The bytes of the three queues (dx, dy with y, and x or the mask), and of the scratch."""
        pairs = list(zip(self.axes, tile[:2], tile[2:], strict=True))
        reach = [min(a.out, ceil_div(n + taps - 1, a.stride)) for a, n, taps in pairs]
        one_tap = (
            ceil_div(tile[0], self.axes[0].stride) * ceil_div(tile[1], self.axes[1].stride) * BLOCK
        )
        big, small = self.dx.buffer_bytes(*tile[:2]), self.dy.buffer_bytes(*reach)
        scratch = {"dx": self.dx.scratch_bytes(*tile[:2]), "dy": self.dy.scratch_bytes(*reach)}
        if not self.masked:
            scratch |= {"x": scratch["dx"], "y": scratch["dy"]}
        if self._sums:
            scratch |= {
                "term": one_tap * self.pixel // BLOCK,
                "wide": one_tap * self.widening,
                "sum": tile[0] * tile[1] * BLOCK * self.widening,
            }
        scratch["wide dy"] = self._wide_bytes(*reach)
        scratch["wide y"] = 0 if self.masked else self._wide_bytes(*reach)
        scratch["wide x"] = 0 if self.masked else self._wide_bytes(*tile[:2])
        return [big, small, one_tap] if self.masked else [big, 2 * small, big], scratch

    def _footprint(self, tile: Sequence[int], depth: int) -> int:
        queues, scratch = self._sizes(tile)
        return depth * sum(queues) + sum(scratch.values())

    def signature(self, *place: int) -> Hashable:
        tile = self._patch(*place)
        sides = [
            (
                len(pixels),
                pixels.start % a.stride,
                *(
                    _from(a.windows(tap, pixels), pixels.start // a.stride)
                    for tap in range(a.kernel)
                ),
            )
            for a, pixels in zip(self.axes, (tile.rows, tile.cols), strict=True)
        ]
        return self.dx.lanes(tile.plane), *sides

    def corners(self, *place: int) -> Offsets:
        tile, (down, across) = self._patch(*place), self.axes
        large = self.dx.offset(tile.plane, tile.rows.start, tile.cols.start)
        row, col = tile.rows.start // down.stride, tile.cols.start // across.stride
        small = self.dy.offset(tile.plane, row, col)
        mask = mask_rows(self.axes, Patch(tile.plane, range(row, row), range(col, col)), (0, 0))
        return {"dx": large, "x": large, "dy": small, "y": small, "mask": mask.offset}

    def _parts(self, tile: Patch) -> Iterator[tuple[Patch, list[Tap]]]:
        """The taps in parts, each with all the windows that it needs."""
        down, across = self.axes
        for part in product(chunks(down.kernel, self.tile[2]), chunks(across.kernel, self.tile[3])):
            rows = {i: w for i in part[0] if (w := down.windows(i, tile.rows))}
            cols = {j: w for j in part[1] if (w := across.windows(j, tile.cols))}
            if rows and cols:
                high, wide = (
                    range(min(w.start for w in s.values()), max(w.stop for w in s.values()))
                    for s in (rows, cols)
                )
                taps: list[Tap] = [
                    ((i, j), Patch(tile.plane, rows[i], cols[j])) for i in rows for j in cols
                ]
                yield Patch(tile.plane, high, wide), taps

    def _under(self, pixels: Address, tile: Patch, tap: Tap, nbytes: int) -> Grid:
        """The pixels of the tile on which a tap falls."""
        (down, across), ((i, j), part) = self.axes, tap
        first = down.pixel(part.rows.start, i), across.pixel(part.cols.start, j)
        return grid(pixels, tile, *first, nbytes, (down.stride, across.stride))

    def _accumulate(self, core: Core, scratch: dict[str, Address], tile: Patch, tap: Tap) -> None:
        part, pixel, term = tap[1], BLOCK * self.widening, scratch["term"]
        if self.computed != "float32":
            term = scratch["wide"]
            core.emit(Vcast(term, scratch["term"], "float32", self.dtype, self._elements(part)))
        total = self._under(scratch["sum"], tile, tap, pixel)
        terms = Grid(term, pixel, len(part.cols) * pixel)
        self._apply(core, Vadd, "float32", part, total, total, terms)

    def start(self, core: Core) -> Callable[..., None]:
        dtype, pixel, (queued, sizes) = self.computed, self.pixel, self._sizes(self.tile)
        stores = core.queue("ub", queued[0], "vector", "mte3", self.depth)
        gradients = core.queue("ub", queued[1], "mte2", "vector", self.depth)
        selectors = core.queue("ub", queued[2], "mte2", "vector", self.depth)
        scratch = {name: core.alloc("ub", nbytes) for name, nbytes in sizes.items()}

        def pixels_of(planes: Planes, buffer: Address, patch: Patch) -> Address:
            pixels = planes.pixels_of(core, buffer, scratch[planes.name], patch)
            return self._widened(core, pixels, scratch[f"wide {planes.name}"], patch)

        def from_mask(term: Grid, tap: Tap, dy: Grid) -> None:
            part, row = tap[1], len(tap[1].cols) * BLOCK
            with selectors.write() as mask:
                loops = ((len(part.rows), row, self.axes[1].out * BLOCK),)
                strided_copy(core, mask, mask_rows(self.axes, part, tap[0]), row, loops)
            with selectors.read() as mask:
                wide = self._widened(core, mask, scratch.get("wide", mask), part)
                masks = Grid(wide, pixel, len(part.cols) * pixel)
                self._apply(core, Vsel, dtype, part, term, masks, dy)

        def scatter(tile: Patch, dx: Address, x: Address | None) -> None:
            for reach, taps in self._parts(tile):
                with gradients.write() as buffer:
                    self.dy.load(core, buffer, reach)
                    if x:
                        self.y.load(core, buffer + queued[1] // 2, reach)
                with gradients.read() as buffer:
                    dy = pixels_of(self.dy, buffer, reach)
                    if self._clamps:
                        core.emit(Vmuls(dy, dy, 1.0, dtype, reach.pixels))
                    y = x and pixels_of(self.y, buffer + queued[1] // 2, reach)
                    for tap in taps:
                        part = tap[1]
                        corner = part.rows.start, part.cols.start, pixel
                        term = (
                            grid(scratch["term"], part, *corner)
                            if self._sums
                            else self._under(dx, tile, tap, pixel)
                        )
                        if x and y:
                            under = self._under(x, tile, tap, pixel)
                            self._apply(
                                core, Veq, dtype, part, term, under, grid(y, reach, *corner)
                            )
                            self._apply(
                                core, Vsel, dtype, part, term, term, grid(dy, reach, *corner)
                            )
                        else:
                            from_mask(term, tap, grid(dy, reach, *corner))
                        if self._sums:
                            self._accumulate(core, scratch, tile, tap)

        def emit(*place: int) -> None:
            tile = self._patch(*place)
            with stores.write() as buffer:
                dx = self.dx.pixels_for(buffer, scratch["dx"])
                blocks = tile.pixels * (self.widening if self._sums else 1)
                core.emit(Vdup(scratch.get("sum", dx), 0.0, dtype, blocks))
                if self.masked:
                    scatter(tile, dx, None)
                else:
                    with selectors.write() as loaded:
                        self.x.load(core, loaded, tile)
                    with selectors.read() as loaded:
                        scatter(tile, dx, pixels_of(self.x, loaded, tile))
                if self._sums:
                    core.emit(
                        Vcast(dx, scratch["sum"], self.dtype, "float32", self._elements(tile))
                    )
                self.dx.settle(core, buffer, scratch["dx"], tile)
            with stores.read() as buffer:
                self.dx.store(core, buffer, tile)

        return emit


def _from(windows: range, first: int) -> range:
    return range(windows.start - first, windows.stop - first)
