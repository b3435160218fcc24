"""MTE1: loads from L1 into the cube's operand buffers.

A matrix in L1, L0A or L0B lies in column blocks, [cols / C0][rows][C0]. In L0 its rows are padded
with zeros to a multiple of 16, so that each block is a stack of fractals.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import gcd
from typing import ClassVar

import numpy as np

from npusim.base.caches import cached
from npusim.base.errors import ArgumentError

from ..chip import Chip
from ..dtypes import SIZES, Array
from ..memory import Address, Memories, Region
from ..spec import BLOCK, FRACTAL, N0, ceil_div, round_up
from .base import Cost, Path, Recurring, require_dtype, require_memory

MAX_WINDOW = 255  # load3d's kernel, padding and dilation
MAX_STRIDE = 63
_ZEROS = 2**40


@dataclass(slots=True, eq=False)
class _Load(Recurring):
    dst: Address
    src: Address
    dtype: str

    @property
    def pipe(self) -> str:
        return "mte1"

    def check_operands(self, chip: Chip) -> None:
        require_memory("dst", self.dst, "l0a", "l0b")
        require_memory("src", self.src, "l1")
        require_dtype(self.dtype)

    def traffic(self) -> list[tuple[str, int]]:
        (target,) = self.writes()  # im2col reads a pixel as often as it writes it
        return [(memory, target.runs * target.nbytes) for memory in ("l1", self.dst.memory)]

    def _cost(self, chip: Chip, issues: int, per_issue: float, per_fractal: float) -> Cost:
        (target,), memory = self.writes(), self.dst.memory
        link = chip.l1_to_l0a if memory == "l0a" else chip.l1_to_l0b
        nbytes = target.nbytes * target.runs
        extra = per_issue * issues + per_fractal * (nbytes // FRACTAL)
        return Cost(link.startup + nbytes / link.rate + extra, issues, Path("l1", memory), nbytes)


def _gatherer(
    memories: Memories, load: _Load, dst: int, src: int, index: Array, cols: int | None
) -> Callable[[], None]:
    """Loads the blocks of L1 that `index` counts from byte `src`, as [row][column block].

    With `cols`, so many of the columns become the rows of the tile.
    """
    size, tiles = SIZES[load.dtype], memories.tiles[load.dst.space]
    element, c0 = memories.element(size), BLOCK // size
    take = memories.spaces["l1"][src:].view(element).reshape(-1, c0).take
    rows = round_up(cols or 0, N0)
    place = dst, rows * len(index) * size if cols else index.size * BLOCK
    gathered = tiles.room(place, element, index.size * c0).reshape(*index.shape, c0)
    tile = gathered.reshape(len(index), -1)
    tile = tile[:, :rows].T if cols else tile
    spare = tile[cols:] if cols and cols < rows else None

    def gather() -> None:
        take(index, 0, gathered, "clip")
        if spare is not None:
            spare.fill(0)
        tiles.put(place, tile)

    return gather


def _padded(index: Array, rows: int, blocks: int) -> Array:
    """Padding points past the end of L1, which clips to its block of zeros."""
    whole = np.full((*index.shape[:-2], rows, blocks), _ZEROS)
    whole[..., : index.shape[-2], : index.shape[-1]] = index
    return whole


@dataclass(slots=True, eq=False)
class Load2d(_Load):
    """Load a rows x cols matrix, or its transpose, into L0A or L0B.

    `src_pitch` and `dst_pitch` are the bytes between column blocks; `dst_pitch` 0 packs them.
    """

    mnemonic: ClassVar[str] = "load2d"
    rows: int
    cols: int
    src_pitch: int
    transpose: bool = False
    dst_pitch: int = 0
    repeats: int = 1
    dst_step: int = 0
    src_step: int = 0

    def reads(self) -> tuple[Region, ...]:
        c1 = ceil_div(self.cols * SIZES[self.dtype], BLOCK)
        loops = (self.repeats, self.src_step), (c1, self.src_pitch)
        return (Region(self.src, self.rows * BLOCK, loops),)

    def writes(self) -> tuple[Region, ...]:
        rows, cols = (self.cols, self.rows) if self.transpose else (self.rows, self.cols)
        run, c1 = round_up(rows, N0) * BLOCK, ceil_div(cols * SIZES[self.dtype], BLOCK)
        loops = (self.repeats, self.dst_step), (c1, self.dst_pitch or run)
        return (Region(self.dst, run, loops),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        _, run, ((repeats, step), (blocks, pitch)) = self.writes()[0]
        c0, cols = BLOCK // SIZES[self.dtype], self.cols if self.transpose else None
        first = min(0, (repeats - 1) * self.src_step)
        first += min(0, (ceil_div(self.cols, c0) - 1) * self.src_pitch)
        source = (self.rows, self.cols, c0, self.src_pitch, repeats, self.src_step, first)
        index = _matrix_index(*source, self.transpose)
        load = partial(_gatherer, memories, self, src=self.src.offset + first, cols=cols)
        if (repeats == 1 or step == run) and (blocks == 1 or pitch == repeats * run):
            joined = index.reshape(-1, index.shape[-1]) if cols else index.reshape(len(index), -1)
            return load(self.dst.offset, index=joined)
        # The column blocks do not make one matrix, so each is a tile.
        parts = [
            load(
                self.dst.offset + repeat * step + block * pitch,
                index=index[block, repeat] if cols else index[:, block, repeat, None],
            )
            for repeat, block in product(range(repeats), range(blocks))
        ]
        return lambda: [part() for part in parts]

    def cost(self, chip: Chip) -> Cost:
        # Single fractals go by the hardware's own repeat; larger matrices take an instruction each.
        single = self.rows <= N0 and self.cols * SIZES[self.dtype] <= BLOCK
        issues = 1 if single else self.repeats
        return self._cost(chip, issues, chip.mte.transpose_startup * self.transpose, 0)


@cached(512)
def _matrix_index(
    rows: int, cols: int, c0: int, pitch: int, repeats: int, step: int, first: int, transpose: bool
) -> Array:
    """Blocks of L1, as [row][column block][repeat]; or to transpose, as squares:

    [block of rows][repeat][row][column block].
    """
    c1 = ceil_div(cols, c0)
    repeat, row, block = np.ogrid[:repeats, :rows, :c1]
    index = (repeat * step + block * pitch - first) // BLOCK + row
    if not transpose:
        return _padded(index, round_up(rows, N0), c1).transpose(1, 2, 0).copy()
    index = _padded(index, round_up(rows, c0), ceil_div(round_up(cols, N0), c0))
    return index.reshape(repeats, -1, c0, index.shape[-1]).swapaxes(0, 1).copy()


@dataclass(slots=True, eq=False)
class Load3d(_Load):
    """Load part of the im2col matrix of an image [c1][height][width][C0], or its transpose.

    Row p of the matrix is window p, counted along rows of `out_width` windows. Its column blocks
    count through (c1, kernel row, kernel column). The load takes `rows` rows from `first_row` and
    `blocks` column blocks from `first_block`. Pixels outside the image read as zero.
    """

    mnemonic: ClassVar[str] = "load3d"
    signed: ClassVar[tuple[str, ...]] = ("first_row", "first_block", "top", "left")
    height: int
    width: int
    out_width: int
    rows: int
    blocks: int
    first_row: int = 0
    first_block: int = 0
    kernel_h: int = 1
    kernel_w: int = 1
    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1
    pad_top: int = 0
    pad_left: int = 0
    transpose: bool = False

    def reads(self) -> tuple[Region, ...]:
        taps, plane = self.kernel_h * self.kernel_w, self.height * self.width * BLOCK
        first, last = self.first_block // taps, (self.first_block + self.blocks - 1) // taps
        top, bottom = self._image_rows(taps if first < last else 0)
        if top >= bottom:
            return ()
        row = self.width * BLOCK
        start = self.src + (first * plane + top * row)
        return (Region(start, (bottom - top) * row, ((last - first + 1, plane),)),)

    def _image_rows(self, all_taps: int) -> tuple[int, int]:
        """The first row that the windows touch, and one past the last."""
        first_tap = 0 if all_taps else self.first_block % (self.kernel_h * self.kernel_w)
        last_tap = first_tap + (all_taps or self.blocks) - 1
        top, bottom = (
            window // self.out_width * self.stride_h
            + tap // self.kernel_w * self.dilation_h
            - self.pad_top
            for window, tap in (
                (self.first_row, first_tap),
                (self.first_row + self.rows - 1, last_tap),
            )
        )
        return max(top, 0), min(bottom + 1, self.height)

    def writes(self) -> tuple[Region, ...]:
        c0 = BLOCK // SIZES[self.dtype]
        rows, c1 = self.rows, self.blocks
        if self.transpose:
            rows, c1 = self.blocks * c0, ceil_div(self.rows, c0)
        return (Region(self.dst, c1 * round_up(rows, N0) * BLOCK),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        size, taps = SIZES[self.dtype], self.kernel_h * self.kernel_w
        c0, (plane, tap) = BLOCK // size, divmod(self.first_block, taps)
        index = _im2col_index(
            (self.height, self.width, self.out_width),
            (self.first_row, self.rows, c0 if self.transpose else N0, tap, self.blocks),
            (self.kernel_h, self.stride_h, self.dilation_h, self.pad_top),
            (self.kernel_w, self.stride_w, self.dilation_w, self.pad_left),
        )
        src, cols = self.src.offset + plane * self.height * self.width * BLOCK, None
        if self.transpose:
            cols = self.blocks * c0
        if cols and cols % N0:
            index = _padded(index, len(index), round_up(cols, N0) // c0)
        return _gatherer(memories, self, self.dst.offset, src, index, cols)

    def cost(self, chip: Chip) -> Cost:
        mte, link = chip.mte, chip.l1_to_l0a if self.dst.memory == "l0a" else chip.l1_to_l0b
        gathering = self._reads_per_fractal() * mte.load3d_pixel_cycles
        extra = mte.load3d_cycles + mte.load3d_stride_cycles * (self.stride_w - 1)
        return self._cost(chip, 1, 0, max(gathering - FRACTAL / link.rate, 0) + extra)

    def _reads_per_fractal(self) -> float:
        """L1 gives 8 adjacent pixels at a time, a stride that is no power of 2 only one.

        A fractal whose windows span several rows of the image takes one more read for each.
        """
        stride, width = self.stride_w, self.out_width
        along = min(2 * stride, N0) if stride & (stride - 1) == 0 else N0
        if self.rows <= width or width % N0 == 0:
            return along
        breaks = (N0 - gcd(width, N0)) / width  # the ends of rows within a fractal, on average
        return min(along + breaks + min(breaks, 1), N0 + 2)

    def check_operands(self, chip: Chip) -> None:
        _Load.check_operands(self, chip)
        for name in ("kernel_h", "kernel_w", "dilation_h", "dilation_w", "pad_top", "pad_left"):
            _require_range(name, getattr(self, name), MAX_WINDOW)
        for name in ("stride_h", "stride_w"):
            _require_range(name, getattr(self, name), MAX_STRIDE)
        for name in ("height", "width", "out_width", "first_row", "first_block"):
            _require_range(name, getattr(self, name), 2**31)


def _require_range(name: str, value: int, most: int) -> None:
    if not 0 <= value <= most:
        raise ArgumentError(f"{name} is {value}, but load3d takes 0 to {most}")


@cached(512)
def _im2col_index(
    image: tuple[int, ...], part: tuple[int, ...], down: tuple[int, ...], across: tuple[int, ...]
) -> Array:
    """The pixel of each [row][column block]."""
    (height, width, out_width), (first_row, rows, multiple, first_block, count) = image, part
    window_y, window_x = np.divmod(first_row + np.arange(round_up(rows, multiple)), out_width)
    plane, tap = np.divmod(
        np.arange(first_block, first_block + count)[:, None], down[0] * across[0]
    )
    y = window_y * down[1] + (tap // across[0] * down[2] - down[3])
    x = window_x * across[1] + (tap % across[0] * across[2] - across[3])
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    inside[:, rows:] = False
    return np.where(inside, (plane * height + y) * width + x, _ZEROS).T.copy()
