"""The filter gradient: dy transposed, times im2col of x, summed over every pixel of the batch."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

from npusim.base.caches import cached
from npusim.isa.chip import Chip, cube_sides
from npusim.isa.code import Code
from npusim.isa.core import Core, Queue
from npusim.isa.instructions import Instruction, Load2d
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, N0, TensorSpec, ceil_div, round_up

from ..conv_shape import ConvShape
from ..loops import DoesNotFit, balanced, chunk, chunks, middle, unravel
from .equivalence import Equivalence, last_differs, lengths
from .gemm import Axis, Blocks, Gemm, InL1, MmadLoads, Segment, side_limits, tile_sides
from .skeleton import cube_code
from .tiler import choose, fits_l0
from .tiling import TilingRequest
from .views import Activation, Weights
from .windows import (
    SlidingWindow,
    forward,
    im2col,
    load_image,
    pixel_equivalence,
    rectangle,
    span,
    tap_parts,
)

Columns = tuple[int, int, int]  # a tile's channel blocks, kernel rows and kernel columns


@cached(512)
def filter_gradient(
    name: str,
    chip: Chip,
    dtype: str,
    shape: ConvShape,
    specs: tuple[TensorSpec, ...],
    request: TilingRequest,
    count: int,
) -> Sequence[Code]:
    """dw from dy and x, whose `specs` are in that order.

    With a split sum, dw must start as zeros.
    """
    if request.resident in ("a", "b"):
        raise DoesNotFit(
            f"tiling resident is {request.resident!r}, but {name} streams both operands and takes "
            "only 'none'; give it for dx alone, as {'dx': {'resident': ...}} or dx.resident=..."
        )
    dw = Weights("dw", specs[0], shape.groups, shape.filters, shape.channels)
    dy, x = Activation("dy", specs[1]), Activation("x", specs[2])
    slides = tuple(
        forward(*axis, skip)[0]
        for axis, skip in zip(shape.axes(), (True, True, False), strict=True)
    )
    kernel, c1 = (len(slides[1].taps), len(slides[2].taps)), ceil_div(dw.channels, x.c0)

    def gemms(request: TilingRequest) -> Iterator[Gemm]:
        columns = dict.fromkeys(
            _columns(c1, kernel, most // x.c0) for most in side_limits(request.n, max(N0, x.c0))
        )
        columns[1, 1, 1] = None
        for m, cols in product(
            tile_sides(dw.filters, request.m, max(N0, x.c0), cube_sides(chip)[0]), columns
        ):
            if fits_l0(chip, m, prod(cols) * x.c0):
                for pixels in _pixel_tiles(chip, slides, ceil_div(m, x.c0), cols, request):
                    yield _Filter(shape, dw, dy, x, slides, m, cols, pixels)

    plans = choose(name, chip, dtype, gemms, request, count)
    return [cube_code(name, chip, dtype, plan, shape.macs) for plan in plans]


def _columns(c1: int, kernel: tuple[int, int], most: int) -> Columns:
    """At most `most` column blocks that lie together in FRACTAL_Z."""
    if prod(kernel) <= most:
        return balanced(c1, most // prod(kernel)), *kernel
    return 1, *next(taps for taps in tap_parts(*kernel) if prod(taps) <= most)


def _l1_bytes(
    slides: Sequence[SlidingWindow], filter_blocks: int, cols: Columns, pixels: Sequence[int]
) -> tuple[int, int]:
    image = slides[1].length(pixels[0], cols[1]) * slides[2].length(pixels[1], cols[2])
    return filter_blocks * prod(pixels) * BLOCK, cols[0] * image * BLOCK


def _pixel_tiles(
    chip: Chip,
    slides: Sequence[SlidingWindow],
    filter_blocks: int,
    cols: Columns,
    request: TilingRequest,
) -> list[tuple[int, int]]:
    """The largest rectangle of pixels that fits L1, and one that starts the cube sooner."""
    height, width = len(slides[1].outputs), len(slides[2].outputs)
    most = min(
        height * width,
        chip.l1.size // (2 * BLOCK * (filter_blocks + cols[0])) or 1,
        request.k_l1 or 2**62,
    )
    while True:
        pixels = rectangle(height, width, most)
        nbytes = sum(_l1_bytes(slides, filter_blocks, cols, pixels))
        if nbytes * (2 if most > 1 else 1) <= chip.l1.size and all(
            map(SlidingWindow.suits_load3d, slides[1:], pixels, cols[1:])
        ):
            return [pixels, rectangle(height, width, most // 4)] if most >= 512 else [pixels]
        if most == 1:
            return []
        most = max(1, min(most, prod(pixels)) * 3 // 4)


def _column_signature(
    columns: Sequence[int], channels: Callable[[int], Hashable], index: int
) -> Hashable:
    block, *taps = unravel(index, columns)
    return channels(block), *taps


class _Filter(Gemm):
    """Axes: group block, filters, columns (kernel depth, channels, taps); summed: image, pixels."""

    out: Weights

    def __init__(
        self,
        shape: ConvShape,
        dw: Weights,
        dy: Activation,
        x: Activation,
        slides: Sequence[SlidingWindow],
        m: int,
        cols: Columns,
        pixels: tuple[int, int],
    ) -> None:
        self.shape, self.out, self.dy, self.x, self.slides = shape, dw, dy, x, slides
        self.m, self.n, self.tile, self.taps = m, prod(cols) * x.c0, (1, *pixels), (1, *cols[1:])
        self.operands, self.channels = (dy, x), cols[0] * x.c0
        self._kernel, self._image = [len(s.taps) for s in slides], [len(s.outputs) for s in slides]
        self.columns = [
            ceil_div(dw.channels, self.channels),
            *map(ceil_div, self._kernel, self.taps),
        ]
        self.grid = list(map(ceil_div, self._image, self.tile))
        self.axes = [
            Axis(dw.blocks, "ab"),
            Axis(ceil_div(dw.filters, m), "a"),
            Axis(prod(self.columns), "b"),
            Axis(shape.batch, "k"),
            Axis(prod(self.grid), "k"),
        ]
        # A segment is one rectangle, never cut.
        self.segments_per_tile = self.length = self.unit = 1
        self.unit_blocks = ceil_div(prod(pixels), x.c0)
        self.a_bytes, self.b_bytes = _l1_bytes(slides, ceil_div(m, x.c0), cols, pixels)

    def typical(self) -> Sequence[int]:
        return 0, 0, middle(self.columns[1:]), 0, middle(self.grid)

    def equivalence(self) -> Sequence[Equivalence]:
        shape, dw, dy, x, m = self.shape, self.out, self.dy, self.x, self.m
        in_block = partial(lengths, (dw.channels, shape.channels % dw.channels), self.channels)
        columns = partial(_column_signature, self.columns, in_block)
        down = {dy.name: dy.across(m), dw.name: m * dw.filter}
        across = {x.name: x.across(self.channels), dw.name: dw.across(self.channels)}
        return [
            Equivalence(last_differs(shape.filters, dw.filters)),
            Equivalence(partial(lengths, (dw.filters, shape.filters % dw.filters), m), down),
            Equivalence(columns, across, period=prod(self.columns[1:])),
            Equivalence(steps={x.name: x.image, dy.name: dy.image}),
            pixel_equivalence([[slide] for slide in self.slides], self.tile, self.taps, x, dy),
        ]

    def _tile(self, place: Sequence[int]) -> tuple[range, range, list[range]]:
        """The filters and channels within the group block, and the taps along each axis."""
        dw, block, (channel, *parts) = self.out, place[0], unravel(place[2], self.columns)
        filters = chunk(min(dw.filters, self.shape.filters - block * dw.filters), self.m, place[1])
        channels = chunk(
            min(dw.channels, self.shape.channels - block * dw.channels), self.channels, channel
        )
        return filters, channels, list(map(chunk, self._kernel, self.taps, parts))

    def extent(self, place: Sequence[int]) -> tuple[int, int]:
        filters, channels, taps = self._tile(place)
        return len(filters), round_up(len(channels), self.x.c0) * prod(map(len, taps))

    def segments(self, place: Sequence[int]) -> Iterator[Segment]:
        filters, channels, taps = self._tile(place)
        windows = list(map(chunk, self._image, self.tile, unravel(place[4], self.grid)))
        deep, down, across = map(span, self.slides, windows, taps)
        if deep and down and across:
            a = place[0], place[3], filters, windows
            b = place[0], place[3], channels, deep.pixels.start, down, across, place[2], place[4]
            yield Segment(a, b, (down.side, across.side, len(filters), len(channels)), 1)

    def load_a(self, core: Core, dst: Address, what: Any, part: range) -> None:
        (block, image, filters, (zs, ys, xs)), dy = what, self.dy
        src = dy.at(image, block * self.out.filters + filters.start, zs.start, ys.start, xs.start)
        rows = (len(ys), len(xs) * BLOCK, dy.row), (len(xs), BLOCK, dy.col)
        dy.load(core, dst, src, len(filters), len(ys) * len(xs) * BLOCK, rows)

    def load_b(self, core: Core, dst: Address, what: Any, part: range) -> None:
        block, image, channels, z, down, across, *_ = what
        first = block * self.out.channels
        load_image(
            core,
            dst,
            view=self.x,
            image=image,
            channels=range(first + channels.start, first + channels.stop),
            z=z,
            down=down,
            across=across,
        )

    def mmads(self, shape: Any, a: InL1, b: InL1, size: int, blocks: Blocks) -> Iterator[MmadLoads]:
        (down, across, filters, channels), dtype, c0 = shape, self.x.dtype, self.x.c0
        pixels = down.windows * across.windows
        columns = range(ceil_div(channels, c0) * down.taps * across.taps)

        def loads(part: range, l0a: Address, l0b: Address) -> tuple[Instruction, Instruction]:
            dy = Load2d(
                l0a, a.address + part.start * BLOCK, dtype, len(part), filters, pixels * BLOCK, True
            )
            return dy, im2col(l0b, b.address, dtype, down, across, part, columns, True)

        for part in chunks(pixels, blocks.part(pixels, c0)):
            yield len(part), partial(loads, part)

    def store(
        self, core: Core, staging: Queue | None, src: Address, place: Sequence[int], atomic: bool
    ) -> None:
        (filters, channels, (zs, ys, xs)), dw, c0 = self._tile(place), self.out, self.x.c0
        taps = len(ys) * len(xs)
        row = round_up(round_up(len(channels), c0) * taps, N0) * 4
        at = partial(dw.at, place[0], filters.start, z=zs.start, y=ys.start, x=xs.start)
        if dw.blocked:
            loops = ((round_up(len(filters), N0), dw.filter, row),)
            dw.by_tap.store(
                core,
                staging,
                at(channels.start),
                src,
                round_up(len(channels), c0) * taps,
                loops,
                atomic,
            )
            return
        rows = (
            (len(filters), dw.filter, row),
            (len(ys), dw.row, len(xs) * c0 * 4),
            (len(xs), dw.col, c0 * 4),
        )
        for part in chunks(len(channels), c0 if taps > 1 else len(channels)):
            dw.store(
                core,
                staging,
                at(channels.start + part.start),
                src + part.start * taps * 4,
                len(part),
                rows,
                atomic,
            )
