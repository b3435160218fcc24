"""Transfers that a chip lacks: runs that are not whole blocks, and nd2nz with a long stride."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from npusim.isa.chip import Chip
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import MNEMONICS, Copy, Nd2Nz
from npusim.isa.operands import operands
from npusim.isa.spec import BLOCK


def _ragged(x: Any, chip: Chip, _: object) -> Iterator[Any]:
    if x.dst.memory == "l1" and x.src.memory == "gm" and chip.has("nd2nz"):
        loops = x.dst_stride, x.repeats, x.dst_step, x.src_step
        yield Nd2Nz(x.dst, x.src, "uint8", x.count, x.nbytes, x.src_stride, BLOCK, *loops)
        return
    whole = x.nbytes // BLOCK * BLOCK
    if whole:
        yield replace(x, nbytes=whole)
    tail = replace(x, dst=x.dst + whole, src=x.src + whole, nbytes=x.nbytes - whole)
    yield MNEMONICS[f"{x.mnemonic}_tail"](*(getattr(tail, name) for name in operands(x.mnemonic)))


def _far_rows(x: Nd2Nz, *_: object) -> Iterator[Any]:
    """A burst for each whole block. A ragged last one needs nd2nz's zeros, row by row."""
    size = SIZES[x.dtype]
    blocks, rest = divmod(x.cols * size, BLOCK)
    for repeat in range(x.repeats):
        dst, src = x.dst + repeat * x.dst_step, x.src + repeat * x.src_step
        if blocks:
            yield Copy(
                dst, src, BLOCK, blocks, x.dst_pitch, BLOCK, x.rows, x.dst_stride, x.src_stride
            )
        dst, src = dst + blocks * x.dst_pitch, src + blocks * BLOCK
        for row in range(x.rows if rest else 0):
            ends = dst + row * x.dst_stride, src + row * x.src_stride
            yield Nd2Nz(*ends, x.dtype, rows=1, cols=rest // size, src_stride=0, dst_pitch=BLOCK)


RULES: dict[str, Callable[..., Iterator[Any]]] = {
    "copy": _ragged,
    "gather": _ragged,
    "scatter": _ragged,
    "nd2nz": _far_rows,
}
