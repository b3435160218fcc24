"""Forward convolution and the input gradient: im2col of an activation, times the weights."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from operator import getitem
from typing import Any

from npusim.base.caches import cached
from npusim.base.frozen import ByArguments
from npusim.isa.chip import Chip, cube_sides
from npusim.isa.code import Code
from npusim.isa.core import Core, Queue
from npusim.isa.instructions import Instruction, Load2d, Load3d
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, N0, TensorSpec, ceil_div, round_up
from npusim.isa.stream import Offsets

from ..conv_shape import ConvShape
from ..loops import chunk, chunks, middle, ravel, unravel
from .bias import Bias, beside, fits_table
from .equivalence import Equivalence, last_differs, lengths
from .gemm import Axis, Blocks, Gemm, InL1, MmadLoads, Segment, tile_sides
from .skeleton import cube_code
from .tiler import choose, fits_l0
from .tiling import TilingRequest
from .views import Activation, Weights
from .windows import (
    Side,
    SlidingWindow,
    backward,
    forward,
    im2col,
    load_image,
    pixel_equivalence,
    rectangle,
    rectangles,
    span,
    tap_parts,
)

Slides = Sequence[Sequence[SlidingWindow]]  # for depth, height and width, each phase's
_Tile = tuple[Sequence[SlidingWindow], list[range], range]


class _Phases(ByArguments):
    """A phase is a slide along each axis."""

    def __init__(self, slides: Slides) -> None:
        self.slides, self._counts = slides, list(map(len, slides))
        self.count = prod(self._counts)
        taps = [[len(slide.taps) for slide in axis] for axis in slides]
        self.kernel = [max(1, *axis) for axis in taps]  # the most taps of any
        self.evenness = prod(max(sum(axis), 1) / len(axis) for axis in taps) / prod(self.kernel)
        self.fullest = ravel([axis.index(max(axis)) for axis in taps], self._counts)

    def __getitem__(self, number: int) -> list[SlidingWindow]:
        return list(map(getitem, self.slides, unravel(number, self._counts)))

    def signature(self, number: int) -> Hashable:
        return tuple((len(s.outputs), len(s.taps), s.pad) for s in self[number])


@cached(512)
def convolution(
    name: str,
    chip: Chip,
    dtype: str,
    shape: ConvShape,
    specs: tuple[TensorSpec, ...],
    gradient: bool,
    macs: int,
    request: TilingRequest,
    count: int,
    bias: Bias | None = None,
) -> Sequence[Code]:
    """y from x, or if `gradient` dx from dy. `specs` are those of dst, src and w."""
    dst, src = Activation("dst", specs[0]), Activation("src", specs[1])
    weights = Weights("w", specs[2], shape.groups, shape.filters, shape.channels)
    depth, height, width = shape.axes()
    if gradient:
        # Phases across would scatter single elements into a channels-first dx.
        ways = (
            [False, True]
            if shape.stride[-1] > 1 and (dst.blocked or dst.channel == dst.size)
            else [False]
        )
        options = [
            (backward(*depth, True), backward(*height, True), backward(*width, phased))
            for phased in ways
        ]
    else:
        options = [(forward(*depth, True), forward(*height, True), forward(*width, False))]
    problem = partial(_Convolution, shape, dst, src, weights, gradient)
    room = beside(bias, chip)

    def gemms(request: TilingRequest) -> Iterator[Gemm]:
        for phases in (_Phases(tuple(map(tuple, option))) for option in options):
            for pixels, taps, n in _tiles(room, phases, src.c0, weights, gradient, request):
                if fits_table(bias, chip, n):
                    yield problem(phases, pixels, taps, n)

    plans = choose(name, room, dtype, gemms, request, count)
    return [cube_code(name, chip, dtype, plan, macs, bias) for plan in plans]


def _unit_bytes(
    slides: Slides, pixels: Sequence[int], taps: Sequence[int], n: int, c0: int
) -> tuple[int, int]:
    """L1 bytes for one block of summed channels, of the image and of the weights."""
    image = prod(
        axis[0].length(size, count)
        for axis, size, count in zip(slides[1:], pixels, taps, strict=True)
    )
    return image * BLOCK, prod(taps) * round_up(n, c0) * BLOCK


def _tiles(
    chip: Chip, phases: _Phases, c0: int, weights: Weights, gradient: bool, request: TilingRequest
) -> Iterator[tuple[tuple[int, int], tuple[int, int], int]]:
    """Candidates: the rows and columns of pixels, of taps, and the result's channels."""
    slides, kernel = phases.slides, phases.kernel[1:]
    height, width = (len(axis[0].outputs) for axis in slides[1:])
    widest = [max(axis, key=lambda slide: slide.pad) for axis in slides[1:]]
    tiny = [rectangle(height, width, most) for most in (8, 4, 2, 1)]
    made = weights.channels if gradient else weights.filters
    sides = tile_sides(made, request.n, max(N0, c0), cube_sides(chip)[1])
    for shapes in (rectangles(height, width, request.m), tiny):
        found = False
        for pixels, n in product(shapes, sides):
            if not fits_l0(chip, prod(pixels), n):
                continue
            for taps in tap_parts(*kernel):
                buffers = 2 if prod(taps) > 1 else 1
                if buffers * sum(_unit_bytes(slides, pixels, taps, n, c0)) <= chip.l1.size and all(
                    map(SlidingWindow.suits_load3d, widest, pixels, taps)
                ):
                    found = True
                    yield pixels, taps, n
                    break
        if found:
            return


@cached(32)
def _gathering(room: Chip, dtype: str, rows: int, width: int, stride: int) -> float:
    """What a column block of so many rows of windows takes more by load3d than by load2d."""
    ends = Address("l0a"), Address("l1"), dtype
    gathered = Load3d(*ends, 1, 1, width, rows * width, blocks=1, stride_w=stride)
    plain = Load2d(*ends, rows * width, cols=1, src_pitch=0)
    return gathered.cost(room).cycles - plain.cost(room).cycles


class _Convolution(Gemm):
    """Axes: group block, phase, image, pixels, result channels.

    The sum runs over taps and channels.
    """

    out: Activation

    def __init__(
        self,
        shape: ConvShape,
        dst: Activation,
        src: Activation,
        weights: Weights,
        gradient: bool,
        phases: _Phases,
        pixels: tuple[int, int],
        taps: tuple[int, int],
        n: int,
    ) -> None:
        self.operands, self.out = (src, weights), dst
        self.src = src
        self.weights = weights
        self.gradient = gradient
        self.phases, slides = phases, phases.slides
        self.tile, self.taps, self.m, self.n = (1, *pixels), (1, *taps), prod(pixels), n
        flip = -1 if gradient else 1
        self.length, self.made = (weights.channels, weights.filters)[
            ::flip
        ]  # channels in a group block
        self.all_summed, self.all_made = (shape.channels, shape.filters)[::flip]
        self.grid = [
            ceil_div(len(axis[0].outputs), size)
            for axis, size in zip(slides, self.tile, strict=True)
        ]
        self.axes = [
            Axis(weights.blocks, "ab"),
            Axis(phases.count, "ab", phases.evenness),
            Axis(shape.batch, "a"),
            Axis(prod(self.grid), "a"),
            Axis(ceil_div(self.made, n), "b"),
        ]
        self.segments_per_tile = prod(map(ceil_div, phases.kernel, self.taps))
        self.unit, self.unit_blocks = src.c0, prod(taps)
        self.a_bytes, self.b_bytes = _unit_bytes(slides, pixels, taps, n, src.c0)
        self._last: tuple[Sequence[int], _Tile | None] = (), None

    def typical(self) -> Sequence[int]:
        return 0, self.phases.fullest, 0, middle(self.grid), 0

    def equivalence(self) -> Sequence[Equivalence]:
        src, dst, weights, n = self.src, self.out, self.weights, self.n
        across = {
            weights.name: weights.across(n) if self.gradient else n * weights.filter,
            dst.name: dst.across(n),
        }
        return [
            Equivalence(last_differs(self.all_made, self.made)),
            Equivalence(self.phases.signature),
            Equivalence(steps={src.name: src.image, dst.name: dst.image}),
            pixel_equivalence(self.phases.slides, self.tile, self.taps, src, dst),
            Equivalence(partial(lengths, (self.made, self.all_made % self.made), n), across),
        ]

    def _tile(self, place: Sequence[int]) -> _Tile:
        """The slide and the windows along each axis, and the result's channels within the block."""
        last, tile = self._last  # a tile is asked for by its extent, its segments and its store
        if tile is None or place != last:
            slides, digits = self.phases[place[1]], unravel(place[3], self.grid)
            windows = list(map(chunk, [len(s.outputs) for s in slides], self.tile, digits))
            made = chunk(min(self.made, self.all_made - place[0] * self.made), self.n, place[4])
            self._last = place, (tile := (slides, windows, made))
        return tile

    def feed_cycles(self, chip: Chip, blocks: int) -> float:
        (_, rows, width), stride = self.tile, self.phases.slides[2][0].stride
        cycles = super().feed_cycles(chip, blocks)
        cycles += _gathering(chip, self.src.dtype, rows, width, stride if width > 1 else 1)
        if self.gradient and self.n > N0:  # each tap of the weights is transposed on its own
            cycles += chip.mte.transpose_startup / max(blocks // self.unit_blocks, 1)
        return cycles

    def steps_in_sum(self, elements: int) -> Offsets:
        src, weights = self.src, self.weights
        summed = elements * weights.filter if self.gradient else weights.across(elements)
        return {src.name: src.across(elements), weights.name: summed}

    def bias_place(self, place: Sequence[int]) -> tuple[int, int]:
        return place[0], place[4] * self.n

    def extent(self, place: Sequence[int]) -> tuple[int, int]:
        _, windows, made = self._tile(place)
        return prod(map(len, windows)), len(made)

    def segments(self, place: Sequence[int]) -> Iterator[Segment]:
        block, (slides, windows, made) = place[0], self._tile(place)
        length = min(self.length, self.all_summed - block * self.length)
        parts = [
            [
                (found, slide.taps[p.start : p.stop])
                for p in chunks(len(slide.taps), taps)
                if (found := span(slide, own, p))
            ]
            for slide, own, taps in zip(slides, windows, self.taps, strict=True)
        ]
        for (deep, zs), (down, ys), (across, xs) in product(*parts):
            a = tuple(place[:4]), deep.pixels.start, down, across, (zs, ys, xs)
            yield Segment(a, (block, made, zs, ys, xs), (down.side, across.side, len(made)), length)

    def load_a(self, core: Core, dst: Address, what: Any, part: range) -> None:
        (block, _, image, _), z, down, across, _ = what
        first = block * self.length
        load_image(
            core,
            dst,
            view=self.src,
            image=image,
            channels=range(first + part.start, first + part.stop),
            z=z,
            down=down,
            across=across,
        )

    def load_b(self, core: Core, dst: Address, what: Any, part: range) -> None:
        block, made, zs, ys, xs = what
        if self.gradient:  # in GM's order, for long bursts; load2d reverses the taps
            self.weights.load_taps(core, dst, block, part, made, zs.start, ys[::-1], xs[::-1])
        else:
            self.weights.load_taps(core, dst, block, made, part, zs.start, ys, xs)

    def mmads(self, shape: Any, a: InL1, b: InL1, size: int, blocks: Blocks) -> Iterator[MmadLoads]:
        down, across, _ = shape
        taps, c0 = down.taps * across.taps, self.unit
        whole = blocks._replace(most=blocks.most // taps)  # blocks of channels, with all their taps
        for channels in chunks(size, whole.part(size, c0)):
            for part in chunks(taps, blocks.part(taps, 1)):
                yield (
                    ceil_div(len(channels), c0) * len(part) * c0,
                    partial(self._feed, shape, a, b, channels, part),
                )

    def _feed(
        self,
        shape: tuple[Side, Side, int],
        a: InL1,
        b: InL1,
        channels: range,
        part: range,
        l0a: Address,
        l0b: Address,
    ) -> tuple[Instruction, Instruction]:
        (down, across, n), c0, dtype = shape, self.unit, self.src.dtype
        taps, count = down.taps * across.taps, ceil_div(len(channels), c0) * len(part)
        first = (a.start + channels.start) // c0 * taps + part.start
        image = im2col(
            l0a,
            a.address,
            dtype,
            down,
            across,
            rows=range(down.windows * across.windows),
            blocks=range(first, first + count),
            transpose=False,
        )
        if not self.gradient:
            src = b.address + ((b.start + channels.start) // c0 * taps + part.start) * n * BLOCK
            return image, Load2d(l0b, src, dtype, n, count * c0, n * BLOCK)
        tap, block = b.size * BLOCK, round_up(n, N0) * BLOCK
        src = b.address + ((taps - 1 - part.start) * tap + (b.start + channels.start) * BLOCK)
        return image, Load2d(
            l0b,
            src,
            dtype,
            rows=len(channels),
            cols=n,
            src_pitch=taps * tap,
            transpose=True,
            dst_pitch=len(part) * block,
            repeats=len(part),
            dst_step=block,
            src_step=-tap,
        )

    def store(
        self, core: Core, staging: Queue | None, src: Address, place: Sequence[int], atomic: bool
    ) -> None:
        (slides, windows, made), out = self._tile(place), self.out
        zs, ys, xs = (
            slide.outputs[own.start : own.stop] for slide, own in zip(slides, windows, strict=True)
        )
        row = round_up(len(made), N0) * 4
        loops = (len(ys), ys.step * out.row, len(xs) * row), (len(xs), xs.step * out.col, row)
        dst = out.at(place[2], place[0] * self.made + made.start, zs.start, ys.start, xs.start)
        out.store(core, staging, dst, src, len(made), loops, atomic)
