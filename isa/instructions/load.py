"""MTE1: loads from L1 into the cube's operand buffers.

A matrix in L1, L0A or L0B lies in column blocks, [cols / C0][rows][C0]. In L0 its rows are padded
with zeros to a multiple of 16, so that each block is a stack of fractals.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from math import gcd
from typing import ClassVar

import numpy as np

from npusim.base.errors import ArgumentError

from ..chip import Chip
from ..dtypes import SIZES, Array
from ..memory import Address, Memories, Region
from ..spec import BLOCK, FRACTAL, N0, ceil_div, round_up
from .base import Cost, Recurring, require_dtype, require_memory

MAX_WINDOW = 255  # load3d's kernel, padding and dilation
MAX_STRIDE = 63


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
        return Cost(link.startup + nbytes / link.rate + extra, issues, f"l1>{memory}", nbytes)


def _turned(target: Array, source: Array, cols: int) -> list[tuple[Array, Array]]:
    """Views that transpose [repeats][c1][rows][C0]: whole squares of C0, and the edges."""
    repeats, _, rows, c0 = source.shape
    pairs = []
    for k1, k_count, k0 in (0, rows // c0, c0), (rows // c0, 1, rows % c0):
        for n1, n_count, n0 in (0, cols // c0, c0), (cols // c0, 1, cols % c0):
            if k_count * k0 * n_count * n0:
                into = target[:, k1 : k1 + k_count, n1 * c0 : n1 * c0 + n_count * n0, :k0]
                taken = source[:, n1 : n1 + n_count, k1 * c0 : k1 * c0 + k_count * k0, :n0]
                squares = taken.reshape(repeats, n_count, k_count, k0, n0).transpose(0, 2, 1, 4, 3)
                pairs.append((into.reshape(squares.shape), squares))
    return pairs


def _copier(target: Array, pairs: list[tuple[Array, Array]]) -> Callable[[], None]:
    padded = sum(into.size for into, _ in pairs) < target.size

    def copy() -> None:
        if padded:
            target.fill(0)
        for into, taken in pairs:
            into[...] = taken

    return copy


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
        size = SIZES[self.dtype]
        source = memories.region(self.reads()[0], size)
        target = memories.region(self.writes()[0], size)
        source = source.reshape(*source.shape[:2], -1, BLOCK // size)
        target = target.reshape(*target.shape[:2], -1, BLOCK // size)
        if self.transpose:
            return _copier(target, _turned(target, source, self.cols))
        return _copier(target, [(target[:, :, : self.rows], source)])

    def cost(self, chip: Chip) -> Cost:
        # Single fractals go by the hardware's own repeat; larger matrices take an instruction each.
        single = self.rows <= N0 and self.cols * SIZES[self.dtype] <= BLOCK
        issues = 1 if single else self.repeats
        return self._cost(chip, issues, chip.mte.transpose_startup * self.transpose, 0)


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
        first = self.src.offset // BLOCK + plane * self.height * self.width
        pixels = memories.spaces["l1"].view(f"u{size}").reshape(-1, c0)[first:]
        target = memories.region(self.writes()[0], size)
        if not self.transpose:
            return partial(pixels.take, index, 0, target.reshape(self.blocks, -1, c0), "clip")
        target = target.reshape(ceil_div(self.rows, c0), -1, c0)
        spare, squares = target[:, self.blocks * c0 :], target[:, : self.blocks * c0]
        squares = squares.reshape(-1, self.blocks, c0, c0).transpose(1, 0, 3, 2)

        def turn() -> None:
            spare.fill(0)
            squares[...] = pixels.take(index, 0, mode="clip").reshape(squares.shape)

        return turn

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


@lru_cache(maxsize=512)
def _im2col_index(
    image: tuple[int, ...], part: tuple[int, ...], down: tuple[int, ...], across: tuple[int, ...]
) -> Array:
    """Each [column block][row]'s pixel. Padding points past the end, which clips to zeros."""
    (height, width, out_width), (first_row, rows, multiple, first_block, count) = image, part
    window_y, window_x = np.divmod(first_row + np.arange(round_up(rows, multiple)), out_width)
    plane, tap = np.divmod(
        np.arange(first_block, first_block + count)[:, None], down[0] * across[0]
    )
    y = window_y * down[1] + (tap // across[0] * down[2] - down[3])
    x = window_x * across[1] + (tap % across[0] * across[2] - across[3])
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    inside[:, rows:] = False
    return np.where(inside, (plane * height + y) * width + x, 2**40)
