"""A change of layout as boxes: nests of strided loops that together cover the result once."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from npusim.isa.spec import (
    BLOCK,
    N0,
    WEIGHT_FORMATS,
    TensorSpec,
    ceil_div,
    logical_shape,
    packing,
    round_up,
)

from ..loops import CopyLoop
from ..strides import dense_strides, logical_strides


class Box(NamedTuple):
    """Copies an element in each iteration of the loops, or writes the fill value if `src` is None.

    With `pad` = (before, after), the last loop is dense in the result and has zeros around it.
    With `blocked`, each dense run of the source starts a block, and may be read to its end.
    """

    dst: int
    src: int | None
    loops: tuple[CopyLoop, ...]
    pad: tuple[int, int] = (0, 0)
    blocked: bool = False

    @property
    def elements(self) -> int:
        *outer, last = (count for count, _, _ in self.loops)
        return prod(outer) * (last + sum(self.pad))


def strided(
    shape: Sequence[int], src: Sequence[int], itemsize: int, offset: int = 0
) -> tuple[Box, ...]:
    """A dense result from a source with any strides."""
    loops = zip(shape, dense_strides(shape, itemsize), src, strict=True)
    return (Box(0, offset, (*loops, (1, itemsize, itemsize))),)


def between(src: TensorSpec, dst: TensorSpec) -> tuple[Box, ...]:
    """Between two plain formats, or between a plain and a fractal one."""
    if dst.is_fractal:
        return tuple(box for box in _packing(src, dst) if box.elements)
    if not src.is_fractal:
        loops = zip(logical_shape(src), logical_strides(dst), logical_strides(src), strict=True)
        return (Box(0, 0, (*loops, (1, 0, 0))),)
    whole_blocks = src.format != "FRACTAL_Z_C04" and src.c0 * src.itemsize >= BLOCK
    return tuple(
        Box(
            box.src,
            box.dst + box.pad[0] * src.itemsize,
            tuple((n, b, a) for n, a, b in box.loops),
            blocked=whole_blocks and not box.pad[0],
        )
        for box in _packing(dst, src)
        if box.src is not None and box.elements
    )


def off_diagonal(spec: TensorSpec) -> tuple[Box, ...]:
    """Everything in a grouped FRACTAL_Z tensor that belongs to no group."""
    size, holes = spec.itemsize, []
    for box in _packing(TensorSpec(spec.shape, spec.dtype), spec):
        if box.src is None:
            holes.append(box)
        else:
            (before, after), (*outer, (count, _, _)) = box.pad, box.loops
            for start, length in ((0, before), (before + count, after)):
                holes.append(Box(box.dst + start * size, None, (*outer, (length, size, 0))))
    return tuple(box for box in holes if box.elements)


def _packing(plain: TensorSpec, fractal: TensorSpec) -> Iterator[Box]:
    src, dst, shape = logical_strides(plain), logical_strides(fractal), fractal.shape
    loops = list(zip(shape, dst, src, strict=True))
    if fractal.format == "FRACTAL_Z_C04":
        yield from _c04(loops, fractal)
    elif fractal.format in WEIGHT_FORMATS.values():
        yield from _grouped(loops, fractal)
    elif fractal.format == "FRACTAL_NZ":
        *batch, rows, cols = loops
        yield from _channels(0, 0, (*batch, rows), cols, 0, fractal)
        blocks = (ceil_div(cols[0], fractal.c0), cols[1], 0)
        spare = round_up(rows[0], N0) - rows[0]
        yield _zeros(rows[0] * rows[1], (*batch, blocks, (spare, rows[1], 0)), fractal)
    else:
        yield from _channels(0, 0, (loops[0], *loops[2:]), loops[1], 0, fractal)


def _zeros(dst: int, loops: tuple[CopyLoop, ...], fractal: TensorSpec) -> Box:
    return Box(dst, None, (*loops, (fractal.c0, fractal.itemsize, 0)))


def _channels(
    dst: int,
    src: int,
    outer: tuple[CopyLoop, ...],
    channels: CopyLoop,
    first: int,
    fractal: TensorSpec,
) -> Iterator[Box]:
    """Channels placed from number `first` on: a partial block, whole blocks, a partial block."""
    (count, pitch, stride), c0, done = channels, fractal.c0, 0
    size = fractal.itemsize
    lanes = min(c0, BLOCK // size)  # the vector unit pads only to the end of a block
    while done < count:
        block, before = divmod(first + done, c0)
        width = min(c0 - before, count - done)
        blocks = (count - done) // c0 if width == c0 else 1
        loops = (*outer, (blocks, pitch, c0 * stride), (width, size, stride))
        start = dst + block * pitch
        low, high = before // lanes * lanes, round_up(before + width, lanes)
        yield Box(
            start + low * size, src + done * stride, loops, (before - low, high - before - width)
        )
        for skipped, length in ((0, low), (high, c0 - high)):
            yield Box(start + skipped * size, None, (*outer, (length, size, 0)))
        done += blocks * width


def _grouped(loops: list[CopyLoop], fractal: TensorSpec) -> Iterator[Box]:
    (filters, row, src_row), channels, *taps = loops
    e, blocks, c1, n1 = packing(fractal)
    co = filters // fractal.groups
    ci = channels[0]
    pitch = channels[1]
    block = fractal.nbytes // blocks
    for slot in range(e):
        present = ceil_div(fractal.groups - slot, e)  # the last block may lack this slot
        start, rows = slot * co * row, (co, row, src_row)
        outer = ((present, block, e * co * src_row), rows, *taps)
        yield from _channels(start, slot * co * src_row, outer, channels, slot * ci, fractal)
        low, high = slot * ci // fractal.c0, ceil_div((slot + 1) * ci, fractal.c0)
        yield _zeros(start, (*outer, (low, pitch, 0)), fractal)
        yield _zeros(start + high * pitch, (*outer, (c1 - high, pitch, 0)), fractal)
        absent = ((blocks - present, block, 0), rows, *taps, (c1, pitch, 0))
        yield _zeros(start + present * block, absent, fractal)
    spare = ((blocks, block, 0), (n1 * N0 - e * co, row, 0), *taps, (c1, pitch, 0))
    yield _zeros(e * co * row, spare, fractal)


def _c04(loops: list[CopyLoop], fractal: TensorSpec) -> Iterator[Box]:
    (co, row, src_row), (ci, _, src_channel), (height, _, _), (width, pitch, src_tap) = loops
    size, slots, taps = fractal.itemsize, fractal.c0 // 4, height * width
    blocks = ceil_div(taps, slots)
    for slot in range(slots):
        present, start = ceil_div(taps - slot, slots), slot * 4 * size
        outer = ((present, pitch, slots * src_tap), (co, row, src_row))
        yield Box(start, slot * src_tap, (*outer, (ci, size, src_channel)), (0, 4 - ci))
        absent = ((blocks - present, pitch, 0), (co, row, 0), (4, size, 0))
        yield Box(start + present * pitch, None, absent)
    yield _zeros(co * row, ((blocks, pitch, 0), (round_up(co, N0) - co, row, 0)), fractal)
