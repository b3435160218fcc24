"""Instructions across lanes that a chip lacks: wide transposes, broadcasts and reductions."""

from collections.abc import Callable, Iterator
from typing import Any

from npusim.isa.chip import Chip
from npusim.isa.dtypes import FLOATS, SIZES
from npusim.isa.instructions import MNEMONICS, Vbrcb, Vcopy, Vdup, Vreduce, Vtranspose
from npusim.isa.instructions.shuffle import ScalarTranspose
from npusim.isa.instructions.vector import MAX_REPEATS, VECTOR
from npusim.isa.limits import widest_transpose
from npusim.isa.operands import operands
from npusim.isa.spec import BLOCK, ceil_div, round_up

from ..loops import chunks
from .cutting import Scratch, cut_along

_WORDS = BLOCK // 4
_FOLDS = {"sum": "vadd", "prod": "vmul", "max": "vmax", "min": "vmin"}


def _pitch(nbytes: int) -> int:
    """An odd number of blocks spreads rows over the banks."""
    return round_up(nbytes, BLOCK) | BLOCK


def _transpose_in_parts(x: Vtranspose, chip: Chip, scratch: Scratch) -> Iterator[Any]:
    """Of elements too wide for the chip, by transposes of their parts, such as 16-bit halves.

    The first two steps make a row for each part of a row's elements. The third takes those rows
    in turn, and so joins the parts again.
    """
    size, unit = SIZES[x.dtype], widest_transpose(chip)
    count, least, dtype = size // unit, BLOCK // size, f"int{8 * unit}"

    def sizes_for(rows: int, cols: int) -> tuple[int, int]:
        return count * cols * _pitch(rows * unit), count * rows * _pitch(cols * unit)

    rows, cols = x.rows, x.cols
    while sum(sizes_for(rows, cols)) > scratch.nbytes and max(rows, cols) > least:
        half = 1 << (max(rows, cols) - 1).bit_length() - 1
        rows, cols = (half, cols) if rows >= cols else (rows, half)
    first, second = sizes_for(rows, cols)
    if first + second > scratch.nbytes:
        yield ScalarTranspose(*(getattr(x, name) for name in operands(x.mnemonic)))
        return
    repeats = min(x.repeats, scratch.nbytes // (first + second))
    columns, parted = scratch.take(repeats * first), scratch.take(repeats * second)
    down, across, pieces = _pitch(rows * unit), _pitch(cols * unit), [x]
    for axis, most, moves in (
        ("repeats", repeats, {"dst": x.dst_step, "src": x.src_step}),
        ("rows", rows, {"dst": size, "src": x.src_stride}),
        ("cols", cols, {"dst": x.dst_stride, "src": size}),
    ):
        pieces = [piece for whole in pieces for piece in cut_along(whole, axis, most, moves)]
    for piece in pieces:
        r, c, n = piece.rows, piece.cols, piece.repeats
        yield Vtranspose(
            columns, piece.src, dtype, r, count * c, down, x.src_stride, n, first, x.src_step
        )
        for part in range(count):
            ends = parted + part * across, columns + part * down
            yield Vtranspose(*ends, dtype, c, r, count * across, count * down, n, second, first)
        yield Vtranspose(
            piece.dst, parted, dtype, count * r, c, x.dst_stride, across, n, x.dst_step, second
        )


def _broadcast(x: Vbrcb, *_: object) -> Iterator[Any]:
    """The transpose of a block's worth of rows that are all the same."""
    rows = BLOCK // SIZES[x.dtype]
    yield Vtranspose(
        x.dst, x.src, x.dtype, rows, x.count, BLOCK, 0, x.repeats, x.dst_step, x.src_step
    )


def _reduce_words(x: Vreduce, chip: Chip, scratch: Scratch) -> Iterator[Any]:
    """Each run is folded into one block. Those are transposed, and folded across."""
    assert SIZES[x.dtype] == 4 and not x.index
    width = _WORDS if x.span == "block" else VECTOR // 4
    # An instruction has one loop: over its repeats, or over the runs of a single one.
    runs, step, last = x.repeats, x.src_step, x.count
    if x.count > width:
        assert x.repeats == 1
        runs, step = ceil_div(x.count, width), width * 4
        last = x.count - (runs - 1) * width
    each = 2 * BLOCK if chip.has("full_vector") else 6 * BLOCK  # with what the transpose takes
    most = max(min(scratch.nbytes // each, MAX_REPEATS) // _WORDS, 1) * _WORDS
    folded = scratch.take(most * BLOCK)
    transposed = (
        folded if most == _WORDS else scratch.take(most * BLOCK)
    )  # a square is transposed in place
    fold: Any = MNEMONICS[_FOLDS[x.op]]
    for part in chunks(runs, most):
        count, src = len(part), x.src + part.start * step
        full = count - (x.count > width and part.stop == runs and last < width)
        yield Vdup(folded, _neutral(x.op, x.dtype), x.dtype, count)
        for own, length in ((range(full), min(x.count, width)), (range(full, count), last)):
            for lanes in chunks(length, _WORDS) if own else ():
                to, at = folded + own.start * BLOCK, src + (own.start * step + lanes.start * 4)
                layout = BLOCK, BLOCK, BLOCK, BLOCK, BLOCK, step
                yield fold(to, to, at, x.dtype, 1, len(own), *layout, len(lanes) % _WORDS)
        blocks = ceil_div(count, _WORDS)
        yield Vtranspose(transposed, folded, x.dtype, count, _WORDS, blocks * BLOCK, BLOCK)
        for rows in (4, 2, 1):
            yield fold(
                transposed, transposed, transposed + rows * blocks * BLOCK, x.dtype, rows * blocks
            )
        yield Vcopy(x.dst + part.start * 4, transposed, blocks)


def _neutral(op: str, dtype: str) -> float:
    largest = float("inf") if dtype in FLOATS else 2.0**31 - 1
    lowest = -largest if dtype in FLOATS else -largest - 1
    return {"sum": 0.0, "prod": 1.0, "max": lowest, "min": largest}[op]


RULES: dict[str, Callable[..., Iterator[Any]]] = {
    "vtranspose": _transpose_in_parts,
    "vbrcb": _broadcast,
    "vreduce": _reduce_words,
}
