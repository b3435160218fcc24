"""Sliding windows along one axis, and the part of an image that a tile of them needs in L1."""

from collections.abc import Hashable, Iterator, Sequence
from math import gcd
from typing import NamedTuple

from npusim.base.caches import cached
from npusim.isa.core import Core
from npusim.isa.instructions import Clear, Load3d
from npusim.isa.instructions.load import MAX_STRIDE, MAX_WINDOW
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, ceil_div

from ..loops import balanced, chunk, chunks, unravel
from .equivalence import Equivalence
from .gemm import side_limits
from .views import Activation


class SlidingWindow(NamedTuple):
    """Tap t of window j reads place j*stride + t*dilation - pad of the source.

    The source's `size` pixels lie `spread` places apart, with zeros between them.
    """

    outputs: range  # the result's pixel for each window
    taps: range  # the weight's index for each tap
    size: int
    stride: int
    dilation: int
    pad: int
    spread: int = 1
    skip: bool = False  # a tile of one tap leaves the pixels between windows in GM

    def reach(self, windows: int, taps: int) -> int:
        return (windows - 1) * self.stride + (taps - 1) * self.dilation + 1

    def length(self, windows: int, taps: int) -> int:
        """The most places that so many windows and taps take in L1."""
        if self.skip and taps == 1:
            return windows
        return min(self.reach(windows, taps), (self.size - 1) * self.spread + 1)

    def suits_load3d(self, windows: int, taps: int) -> bool:
        padded = self.pad + self.spread > MAX_WINDOW
        return (
            (windows == 1 or self.stride <= MAX_STRIDE or (self.skip and taps == 1))
            and (taps == 1 or (taps <= MAX_WINDOW and self.dilation <= MAX_WINDOW))
            and not (padded and self.reach(windows, taps) > MAX_WINDOW)
        )


def forward(
    size: int, out: int, kernel: int, stride: int, dilation: int, pad: int, skip: bool
) -> list[SlidingWindow]:
    return [SlidingWindow(range(out), range(kernel), size, stride, dilation, pad, 1, skip)]


def backward(
    size: int, out: int, kernel: int, stride: int, dilation: int, pad: int, phased: bool
) -> list[SlidingWindow]:
    """The input gradient as stride-1 windows over dy, with the taps reversed.

    Either dy is spread by the stride, or each phase of dx takes the taps that land on it.
    """
    if not phased:
        taps = range(kernel - 1, -1, -1)
        return [
            SlidingWindow(
                range(size), taps, out, 1, dilation, dilation * (kernel - 1) - pad, stride
            )
        ]
    common, slides = gcd(stride, dilation), []
    last = {(tap * dilation - pad) % stride: tap for tap in range(kernel)}
    for phase in range(min(stride, size)):
        tap = last.get(phase, -1)
        taps, shift = range(tap, -1, -stride // common), (tap * dilation - pad - phase) // stride
        slides.append(
            SlidingWindow(
                range(phase, size, stride), taps, out, 1, dilation // common, shift if taps else 0
            )
        )
    return slides


class Side(NamedTuple):
    """One axis of an image in L1, as load3d is told of it."""

    length: int
    windows: int
    taps: int
    stride: int
    dilation: int
    pad: int


class Span(NamedTuple):
    pixels: range  # of the source
    spread: int
    side: Side


@cached(8192)
def span(slide: SlidingWindow, windows: range, taps: range) -> Span | None:
    """What some windows and taps read, or None if that is only padding."""
    count, stride, spread = len(windows), slide.stride, slide.spread
    low = windows.start * stride + taps.start * slide.dilation - slide.pad
    if slide.skip and len(taps) == 1:
        pad = max(0, ceil_div(-low, stride))
        pixels = range(low + pad * stride, min(low + count * stride, slide.size), stride)
        return Span(pixels, 1, Side(len(pixels), count, 1, 1, 1, pad)) if pixels else None
    high = low + slide.reach(count, len(taps))
    pixels = range(max(0, ceil_div(low, spread)), min(slide.size, ceil_div(high, spread)))
    if not pixels:
        return None
    steps = stride if count > 1 else 1, slide.dilation if len(taps) > 1 else 1
    return Span(
        pixels,
        spread,
        Side((len(pixels) - 1) * spread + 1, count, len(taps), *steps, pixels.start * spread - low),
    )


def load_image(
    core: Core,
    dst: Address,
    view: Activation,
    image: int,
    channels: range,
    z: int,
    down: Span,
    across: Span,
) -> None:
    """Into L1 as [channel block][rows][cols][C0]. Padding is never loaded."""
    row = across.side.length * BLOCK
    pitch = down.side.length * row
    if across.spread > 1:
        core.emit(Clear(dst, ceil_div(len(channels), view.c0) * pitch))
    rows = (len(down.pixels), row, down.pixels.step * view.row)
    cols = (len(across.pixels), across.spread * BLOCK, across.pixels.step * view.col)
    src = view.at(image, channels.start, z, down.pixels.start, across.pixels.start)
    view.load(core, dst, src, len(channels), pitch, (rows, cols))


def im2col(
    dst: Address,
    src: Address,
    dtype: str,
    down: Side,
    across: Side,
    rows: range,
    blocks: range,
    transpose: bool,
) -> Load3d:
    return Load3d(
        dst,
        src,
        dtype,
        height=down.length,
        width=across.length,
        out_width=across.windows,
        rows=len(rows),
        blocks=len(blocks),
        first_row=rows.start,
        first_block=blocks.start,
        kernel_h=down.taps,
        kernel_w=across.taps,
        stride_h=down.stride,
        stride_w=across.stride,
        dilation_h=down.dilation,
        dilation_w=across.dilation,
        pad_top=down.pad,
        pad_left=across.pad,
        transpose=transpose,
    )


def rectangle(height: int, width: int, most: int) -> tuple[int, int]:
    """Whole rows if `most` pixels hold one, else part of a row."""
    return (
        (balanced(height, most // width), width)
        if width <= most
        else (1, balanced(width, most, 16 if most >= 16 else 1))
    )


def rectangles(height: int, width: int, wish: int | None) -> list[tuple[int, int]]:
    return list(dict.fromkeys(rectangle(height, width, most) for most in side_limits(wish, 1)))


def tap_parts(height: int, width: int) -> Iterator[tuple[int, int]]:
    """Ever smaller parts of a kernel, each a run of its taps in row-major order."""
    rows, cols = height, width
    while True:
        yield rows, cols
        if rows > 1:
            rows = balanced(height, rows * 3 // 4)
        elif cols > 1:
            cols = balanced(width, cols * 3 // 4)
        else:
            return


def pixel_equivalence(
    slides: Sequence[Sequence[SlidingWindow]],
    tile: Sequence[int],
    taps: Sequence[int],
    source: Activation,
    result: Activation,
) -> Equivalence:
    """Of the tiles of a (depth, height, width) grid, equivalent ones touch the same borders."""
    counts = [ceil_div(len(axis[0].outputs), size) for axis, size in zip(slides, tile, strict=True)]
    kinds: dict[Hashable, int] = {}
    known: dict[tuple[int, int], int] = {}

    def kind(axis: int, index: int) -> int:
        if (axis, index) not in known:
            sides = (_sides(slide, tile[axis], index, taps[axis]) for slide in slides[axis])
            known[axis, index] = kinds.setdefault((axis, *sides), index)
        return known[axis, index]

    def signature(index: int) -> Hashable:
        return tuple(map(kind, range(3), unravel(index, counts)))

    inner = 2 if counts[2] > 1 else 1 if counts[1] > 1 else 0
    slide, size = slides[inner][0], tile[inner]
    steps = {
        source.name: size * slide.stride * source.strides[inner],
        result.name: size * slide.outputs.step * slide.spread * result.strides[inner],
    }
    return Equivalence(signature, steps, counts[inner], slide.spread)


def _sides(slide: SlidingWindow, size: int, index: int, taps: int) -> Hashable:
    windows = chunk(len(slide.outputs), size, index)
    spans = [span(slide, windows, part) for part in chunks(len(slide.taps), taps) if windows]
    return len(windows), *(found and found.side for found in spans)
