"""An instruction as several that have one loop each, of at most 255 repeats."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Instruction, Vcast, Vtranspose
from npusim.isa.instructions.vector import MAX_REPEATS, VECTOR
from npusim.isa.limits import loops_of
from npusim.isa.memory import Address
from npusim.isa.operands import copied
from npusim.isa.spec import BLOCK, ceil_div, round_up

from ..loops import chunks

_BLOCKS = VECTOR // BLOCK


class Scratch:
    """Bytes of UB that only the vector pipe touches, and so need no flags."""

    def __init__(self, start: int, stop: int) -> None:
        self._start, self._stop = start, stop

    @property
    def nbytes(self) -> int:
        return self._stop - self._start

    def take(self, nbytes: int) -> Address:
        address, self._start = Address("ub", self._start), self._start + round_up(nbytes, BLOCK)
        assert self._start <= self._stop, "the generator left too little scratch"
        return address

    def rest(self) -> "Scratch":
        return Scratch(self._start, self._stop)


class Operand(NamedTuple):
    """Of a vector instruction."""

    start: Address
    stride: int = BLOCK
    step: int = 0

    @classmethod
    def of(cls, x: Any, name: str) -> "Operand":
        return cls(getattr(x, name), getattr(x, f"{name}_stride"), getattr(x, f"{name}_step"))


class Extent(NamedTuple):
    """The blocks that an instruction goes over."""

    blocks: int
    repeats: int

    def dense(self, start: Address) -> Operand:
        return Operand(start, BLOCK, self.blocks * BLOCK)

    def is_dense(self, operand: Operand) -> bool:
        along = self.blocks == 1 or operand.stride == BLOCK
        return along and (self.repeats == 1 or operand.step == self.blocks * BLOCK)

    def make(self, kind: type, operands: Sequence[Operand], *arguments: Any) -> Any:
        """`arguments` stand between its addresses and its counts."""
        starts, strides, steps = zip(*operands, strict=True)
        return kind(*starts, *arguments, *self, *strides, *steps)


def parts(
    x: Any, operands: Sequence[Operand], most: int, one_loop: bool = True
) -> Iterator[tuple[Extent, list[Operand]]]:
    """The instruction's extent in parts of at most `most` blocks."""
    width, height = _BLOCKS * MAX_REPEATS, MAX_REPEATS
    if one_loop and x.repeats >= ceil_div(x.blocks, _BLOCKS):
        width = _BLOCKS
    elif one_loop:
        height = 1
    width = min(width, most, x.blocks)
    for down in chunks(x.repeats, min(height, most // width)):
        for along in chunks(x.blocks, width):
            moved = [
                o._replace(start=o.start + (down.start * o.step + along.start * o.stride))
                for o in operands
            ]
            yield Extent(len(along), len(down)), moved


def cut(x: Any) -> list[Instruction]:
    """The longest loop is kept. A reduction is never cut, as its results lie side by side."""
    loops = loops_of(x)
    if max(loops) <= MAX_REPEATS and sum(count > 1 for count in loops) <= 1:
        return [x]
    kept = loops.index(max(loops))
    found = [x]
    for number, (size, unit, moves) in enumerate(_axes(x)):
        most = unit * (MAX_REPEATS if number == kept else 1)
        found = [part for whole in found for part in cut_along(whole, size, most, moves)]
    return found


def _axes(x: Any) -> list[tuple[str, int, dict[str, int]]]:
    """For each loop: its operand, what a repeat takes of that, and each address's bytes a unit."""
    if isinstance(x, Vcast):
        sizes = {"dst": SIZES[x.dtype], "src": SIZES[x.src_dtype]}
        return [("count", VECTOR // max(sizes.values()), sizes)]
    names = [name for name in ("dst", "src", "a", "b", "index") if hasattr(x, name)]
    axes = [("repeats", 1, {name: getattr(x, f"{name}_step") for name in names})]
    if isinstance(x, Vtranspose):
        size, (rows, cols) = SIZES[x.dtype], x.square
        axes.append(("rows", rows, {"dst": size, "src": x.src_stride}))
        axes.append(("cols", cols, {"dst": x.dst_stride, "src": size}))
    elif x.pipe == "vector" and hasattr(x, "blocks"):
        axes.append(("blocks", _BLOCKS, {name: getattr(x, f"{name}_stride") for name in names}))
    return axes


def cut_along(x: Any, size: str, most: int, moves: dict[str, int]) -> Iterator[Any]:
    total = getattr(x, size)
    if total <= most:
        yield x
        return
    for start in range(0, total, most):
        part = copied(x)
        setattr(part, size, min(most, total - start))
        for name, nbytes in moves.items():
            setattr(part, name, getattr(x, name) + start * nbytes)
        yield part
