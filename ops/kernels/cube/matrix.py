"""A batch of matrices in GM, as an operand or the result of the cube."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from npusim.isa.core import Core
from npusim.isa.instructions import Instruction, Load2d
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, round_up

from ..loops import chunks, unravel
from ..strides import logical_strides
from ..tensor import Tensor
from .gemm import Blocks, Gemm, InL1, MmadLoads
from .views import View


class Matrix(View):
    """An operand as (side, k). `transposed` says that GM has k along the rows."""

    def __init__(self, tensor: Tensor, batch: Sequence[int], transposed: bool) -> None:
        spec = tensor.spec
        *strides, self.row, channel = logical_strides(spec)
        if tensor.strides is not None:
            *strides, self.row, _ = (stride * spec.itemsize for stride in tensor.strides)
        super().__init__(tensor.name, spec, channel)
        self.start = tensor.offset * spec.itemsize
        self.batch, self.transposed = batch, transposed
        self.strides = [
            stride if size > 1 else 0 for size, stride in zip(spec.shape, strides, strict=False)
        ]
        self.side, self.k = spec.shape[-2:][:: -1 if transposed else 1]

    def at(self, item: int, row: int, col: int) -> Address:
        digits = reversed(unravel(item, self.batch))
        start = sum(i * stride for i, stride in zip(digits, reversed(self.strides), strict=False))
        return self.address(self.start + start + row * self.row, col)

    def between(self, items: int) -> int:
        """The bytes from the first matrix to one so many further on."""
        return self.at(items, 0, 0).offset - self.start

    @property
    def item_bytes(self) -> int:
        """From one matrix to the next along the batch's last axis."""
        return (0, *self.strides)[-1]

    def distance(self, side: int, k: int) -> int:
        rows, cols = (k, side) if self.transposed else (side, k)
        return rows * self.row + self.across(cols)

    def unit_bytes(self, side: int) -> int:
        return (round_up(side, self.c0) if self.transposed else side) * BLOCK

    def load_tile(self, core: Core, dst: Address, what: Any, part: range) -> None:
        item, side, first = what
        part = range(first + part.start, first + part.stop)
        rows, cols = (part, side) if self.transposed else (side, part)
        src = self.at(item, rows.start, cols.start)
        self.load(core, dst, src, len(cols), len(rows) * BLOCK, ((len(rows), BLOCK, self.row),))

    def feed(self, dst: Address, held: InL1, side: int, part: range) -> Instruction:
        start = held.start + part.start
        if self.transposed:
            return Load2d(
                dst,
                held.address + start * BLOCK,
                self.dtype,
                len(part),
                side,
                held.size * BLOCK,
                True,
            )
        return Load2d(
            dst,
            held.address + start // self.c0 * side * BLOCK,
            self.dtype,
            side,
            len(part),
            side * BLOCK,
        )


class MatrixGemm(Gemm):
    """A product of such matrices. The shape of a segment is its rows and columns."""

    a: Matrix
    b: Matrix
    out: Matrix

    def mmads(self, shape: Any, a: InL1, b: InL1, size: int, blocks: Blocks) -> Iterator[MmadLoads]:
        def loads(part: range, l0a: Address, l0b: Address) -> tuple[Instruction, Instruction]:
            return self.a.feed(l0a, a, shape[0], part), self.b.feed(l0b, b, shape[1], part)

        for part in chunks(size, blocks.part(size, self.unit)):
            yield len(part), partial(loads, part)
