"""Max pooling, forward: each window's maximum, and the mask of where it first occurs.

No padding is ever stored: each tap works on the windows in which it falls inside the image. That
is the same as padding with minus infinity.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product
from math import inf, prod
from typing import NamedTuple

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.core import Core
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Vcast, Vdup, Veq, Vmax, Vmul
from npusim.isa.instructions.arithmetic import Binary, Vsub
from npusim.isa.limits import vector_types
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, TensorSpec, ceil_div
from npusim.isa.stream import Offsets

from ..legalise import scratch_bytes
from ..loops import balanced, chunk, chunks, landing, strided_copy
from .planes import Patch, Planes
from .tiled import TiledKernel, fit_ub, worthwhile_cores

_INSTRUCTIONS_A_TAP = 10


class PoolAxis(NamedTuple):
    size: int
    out: int
    kernel: int
    stride: int
    pad: int  # in front

    def windows(self, tap: int, pixels: range) -> range:
        """The windows in which `tap` falls on one of `pixels`."""
        return landing(self.out, self.stride, tap - self.pad, pixels)

    def pixel(self, window: int, tap: int) -> int:
        return window * self.stride + tap - self.pad


class Grid(NamedTuple):
    """An operand of a vector instruction: pixels in UB, `across` and `down` bytes apart."""

    start: Address
    across: int
    down: int


# Each tap, the windows in which it is inside the image, and its pixel in each.
Taps = Iterator[tuple[Sequence[int], Patch, Grid]]


def grid(
    pixels: Address,
    patch: Patch,
    row: int,
    col: int,
    nbytes: int,
    steps: Sequence[int] = (1, 1),
) -> Grid:
    """Every `steps`th pixel of a patch, from (row, col)."""
    first = (row - patch.rows.start) * len(patch.cols) + col - patch.cols.start
    return Grid(pixels + first * nbytes, steps[1] * nbytes, steps[0] * len(patch.cols) * nbytes)


def mask_rows(axes: Sequence[PoolAxis], part: Patch, tap: Sequence[int]) -> Address:
    """Where `part` starts in the mask of one tap."""
    down, across = axes
    plane = (part.plane * down.kernel + tap[0]) * across.kernel + tap[1]
    return Address(
        "mask", ((plane * down.out + part.rows.start) * across.out + part.cols.start) * BLOCK
    )


class PoolKernel(TiledKernel):
    """Cuts planes of `extents` pixels into tiles: rows, columns, then taps down and across."""

    def __init__(
        self, chip: Chip, image: Planes, axes: tuple[PoolAxis, PoolAxis], extents: Sequence[int]
    ) -> None:
        self.chip, self.axes, self.extents = chip, axes, extents
        self.dtype = image.spec.dtype
        self.computed = self.dtype if self.dtype in vector_types(chip) else "float32"
        self.widens = self.computed != self.dtype
        self.pixel = image.c0 * SIZES[self.computed]  # its bytes, as it is computed
        (down, across), (height, width) = axes, extents
        touched = image.count * prod(axis.out * axis.kernel for axis in axes) * BLOCK
        # In a small plane, the waits between a tap's instructions outweigh their work.
        waits = image.count * down.kernel * across.kernel * chip.vector.dependent_cycles
        each = touched / chip.vector.binary_rate + waits
        self.cores = worthwhile_cores(
            chip, _INSTRUCTIONS_A_TAP * each + image.spec.nbytes / chip.gm_to_ub.rate
        )
        rows = balanced(height, height * image.count // self.cores)
        self.scratch, sizes = scratch_bytes(chip), [rows, width, down.kernel, across.kernel]
        self.tile, self.depth = fit_ub(
            self.name, chip, sizes, lambda *tile: self._footprint(*tile) + self.scratch
        )
        self.grid = [image.count, ceil_div(height, self.tile[0]), ceil_div(width, self.tile[1])]
        self.steps = down.kernel * across.kernel

    def period_bytes(self) -> dict[str, int]:
        mask = prod(axis.out * axis.kernel for axis in self.axes) * BLOCK
        return super().period_bytes() | {"mask": self.period * mask}

    def _footprint(self, tile: Sequence[int], depth: int) -> int:
        """The bytes of UB that a tile takes. `__init__` calls it, so set what it needs first."""
        raise NotImplementedError

    def _apply(
        self, core: Core, kind: type[Binary], dtype: str, part: Patch, *operands: Grid
    ) -> None:
        """dst = a `kind` b on each pixel of `part`."""
        rows, cols = len(part.rows), len(part.cols)
        starts, across, down = zip(*operands, strict=True)
        if all(step == cols * stride for stride, step in zip(across, down, strict=True)):
            rows, cols = 1, rows * cols
        for block in range(0, BLOCK * SIZES[dtype] // SIZES[self.dtype], BLOCK):
            dst, a, b = (start + block for start in starts)
            core.emit(kind(dst, a, b, dtype, cols, rows, *across, *down))

    def _widened(self, core: Core, pixels: Address, wide: Address, patch: Patch) -> Address:
        """Where the pixels are in the type that is computed in."""
        if self.widens:
            core.emit(Vcast(wide, pixels, self.computed, self.dtype, self._elements(patch)))
        return wide if self.widens else pixels

    def _elements(self, patch: Patch) -> int:
        return patch.pixels * BLOCK // SIZES[self.dtype]

    def _wide_bytes(self, rows: int, cols: int) -> int:
        return rows * cols * self.pixel * self.widens

    def _patch(self, plane: int, *place: int) -> Patch:
        rows, cols = map(chunk, self.extents, self.tile, place)
        return Patch(plane, rows, cols)


@cached(512)
def max_pool(chip: Chip, x: TensorSpec, y: TensorSpec, axes: tuple[PoolAxis, PoolAxis]) -> Code:
    kernel = MaxPoolKernel(chip, x, y, axes)
    return kernel.code(rows=kernel.tile[0], cols=kernel.tile[1])


class MaxPoolKernel(PoolKernel):
    """A tile is rows x cols windows. If their taps do not all fit in UB, they come in parts."""

    name = "MaxPool"

    def __init__(
        self, chip: Chip, x: TensorSpec, y: TensorSpec, axes: tuple[PoolAxis, PoolAxis]
    ) -> None:
        self.x, self.y = Planes("x", x), Planes("y", y)
        self.tensors = self.x, self.y
        super().__init__(chip, self.x, axes, [axis.out for axis in axes])

    def _reach(self, tile: Sequence[int]) -> list[int]:
        return [
            min(a.size, (n - 1) * a.stride + taps)
            for a, n, taps in zip(self.axes, tile[:2], tile[2:], strict=True)
        ]

    def _footprint(self, tile: Sequence[int], depth: int) -> int:
        reach, windows = self._reach(tile), tile[0] * tile[1] * BLOCK
        queued = self.x.buffer_bytes(*reach) + self.y.buffer_bytes(*tile[:2]) + windows
        return (
            depth * queued
            + self.x.scratch_bytes(*reach)
            + self.y.scratch_bytes(*tile[:2])
            + tile[0] * tile[1] * self.pixel
            + self._wide_bytes(*reach)
            + 2 * self._wide_bytes(*tile[:2])
        )

    def signature(self, *place: int) -> Hashable:
        tile = self._patch(*place)
        edges = [
            (len(w), min(0, a.pixel(w[0], 0)), max(0, a.pixel(w[-1], a.kernel) - a.size))
            for a, w in zip(self.axes, (tile.rows, tile.cols), strict=True)
        ]
        return self.x.lanes(tile.plane), *edges

    def corners(self, *place: int) -> Offsets:
        tile, (down, across) = self._patch(*place), self.axes
        row, col = tile.rows.start, tile.cols.start
        return {
            "x": self.x.offset(tile.plane, row * down.stride, col * across.stride),
            "y": self.y.offset(tile.plane, row, col),
            "mask": mask_rows(self.axes, tile, (0, 0)).offset,
        }

    def _parts(self, tile: Patch) -> list[tuple[Patch, Sequence[range]]]:
        """The taps in row-major parts, each with the pixels that it reaches."""
        parts: list[tuple[Patch, Sequence[range]]] = []
        for taps in product(
            *(chunks(a.kernel, n) for a, n in zip(self.axes, self.tile[2:], strict=True))
        ):
            rows, cols = (
                range(max(0, a.pixel(w[0], t[0])), min(a.size, a.pixel(w[-1], t[-1]) + 1))
                for a, w, t in zip(self.axes, (tile.rows, tile.cols), taps, strict=True)
            )
            parts.append((Patch(tile.plane, rows, cols), taps))
        return parts

    def _taps(self, tile: Patch, reach: Patch, taps: Sequence[range], pixels: Address) -> Taps:
        down, across = self.axes
        for tap in product(*taps):
            inside = (a.windows(t, range(a.size)) for a, t in zip(self.axes, tap, strict=True))
            rows, cols = (
                range(max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(inside, (tile.rows, tile.cols), strict=True)
            )
            first = down.pixel(rows.start, tap[0]), across.pixel(cols.start, tap[1])
            yield (
                tap,
                Patch(tile.plane, rows, cols),
                grid(pixels, reach, *first, self.pixel, (down.stride, across.stride)),
            )

    def start(self, core: Core) -> Callable[..., None]:
        x, y, dtype, reach = self.x, self.y, self.computed, self._reach(self.tile)
        loads = core.queue("ub", x.buffer_bytes(*reach), "mte2", "vector", self.depth)
        results = core.queue("ub", y.buffer_bytes(*self.tile[:2]), "vector", "mte3", self.depth)
        x_scratch = core.alloc("ub", x.scratch_bytes(*reach))
        y_scratch = core.alloc("ub", y.scratch_bytes(*self.tile[:2]))
        wide_x = core.alloc("ub", self._wide_bytes(*reach))
        wide_y = core.alloc("ub", self._wide_bytes(*self.tile[:2]))
        write_masks = self._mask_writer(core)

        def load(patch: Patch) -> Address:
            if loads.pushed > loads.freed:
                loads.free()
            with loads.write() as buffer:
                x.load(core, buffer, patch)
            return self._widened(
                core, x.pixels_of(core, loads.pop(), x_scratch, patch), wide_x, patch
            )

        def emit(*place: int) -> None:
            tile = self._patch(*place)
            parts, pixels, blocks = self._parts(tile), x_scratch, tile.pixels * self.pixel // BLOCK
            with results.write() as buffer:
                maxima = wide_y if self.widens else y.pixels_for(buffer, y_scratch)
                core.emit(Vdup(maxima, -inf, dtype, blocks))
                for patch, taps in parts:
                    pixels = load(patch) if patch.pixels else pixels
                    for _, part, values in self._taps(tile, patch, taps, pixels):
                        if part.pixels:
                            so_far = grid(
                                maxima, tile, part.rows.start, part.cols.start, self.pixel
                            )
                            self._apply(core, Vmax, dtype, part, so_far, so_far, values)
                self._narrow(core, y.pixels_for(buffer, y_scratch), maxima, tile)
                y.settle(core, buffer, y_scratch, tile)
            with results.read() as buffer:
                y.store(core, buffer, tile)

            def each_tap(pixels: Address) -> Taps:
                for patch, taps in parts:
                    pixels = load(patch) if patch.pixels and len(parts) > 1 else pixels
                    yield from self._taps(tile, patch, taps, pixels)

            write_masks(tile, each_tap(pixels), maxima)

        return emit

    def _narrow(self, core: Core, dst: Address, wide: Address, tile: Patch) -> None:
        if self.widens:
            core.emit(Vcast(dst, wide, self.dtype, self.computed, self._elements(tile)))

    def _mask_writer(self, core: Core) -> Callable[[Patch, Taps, Address], None]:
        """Allocate its buffers. Returns what writes a tile's masks, given its taps and maxima."""
        windows, dtype = self.tile[0] * self.tile[1], self.computed
        masks = core.queue("ub", windows * BLOCK, "vector", "mte3", self.depth)
        unclaimed = core.alloc("ub", windows * self.pixel)  # 1 until a tap has taken the maximum
        wide_mask = core.alloc("ub", self._wide_bytes(*self.tile[:2]))

        def write(tile: Patch, taps: Taps, maxima: Address) -> None:
            blocks, row = tile.pixels * self.pixel // BLOCK, len(tile.cols) * BLOCK
            core.emit(Vdup(unclaimed, 1.0, dtype, blocks))
            for tap, part, values in taps:
                with masks.write() as buffer:
                    mask = wide_mask if self.widens else buffer
                    if part.pixels < tile.pixels:
                        core.emit(Vdup(mask, 0.0, dtype, blocks))
                    if part.pixels:
                        corner = part.rows.start, part.cols.start, self.pixel
                        equal, largest = grid(mask, tile, *corner), grid(maxima, tile, *corner)
                        self._apply(core, Veq, dtype, part, equal, values, largest)
                        core.emit(Vmul(mask, mask, unclaimed, dtype, blocks))
                        core.emit(Vsub(unclaimed, unclaimed, mask, dtype, blocks))
                    self._narrow(core, buffer, mask, tile)
                with masks.read() as buffer:
                    loops = ((len(tile.rows), self.axes[1].out * BLOCK, row),)
                    strided_copy(core, mask_rows(self.axes, tile, tap), buffer, row, loops)

        return write
