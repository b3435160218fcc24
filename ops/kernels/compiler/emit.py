"""Vector instructions for any nest of loops over blocks, within the hardware's limits.

An instruction takes up to 255 repeats of up to 8 blocks. A loop here is its count, and the stride
of each operand in bytes, the destination first.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations, product
from math import gcd, prod
from typing import NamedTuple

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import (
    MNEMONICS,
    Instruction,
    Vbrcb,
    Vcast,
    Vcmp,
    Vcopy,
    Vdup,
    Vreduce,
    Vselect,
)
from npusim.isa.instructions.vector import MAX_REPEATS, VECTOR
from npusim.isa.limits import lacking
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, ceil_div, round_up

from ..loops import chunks
from ..strides import Sizes
from .forms import WORDS

VectorLoop = tuple[int, Sizes]
FOLDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
OWN = "own "  # keeps the name of a user's instruction apart from those of our ops
_BLOCKS = VECTOR // BLOCK  # in a repeat
_LANES = _BLOCKS * WORDS
_EXPOSED = 0.5  # of an instruction's issue; the rest passes while longer ones run


class NestPart(NamedTuple):
    """One instruction's part of a nest."""

    offsets: Sizes
    blocks: int
    repeats: int
    strides: Sizes
    steps: Sizes


def merged(loops: Iterable[VectorLoop]) -> list[VectorLoop]:
    """The same nest in the fewest loops, the destination's innermost first."""
    result: list[VectorLoop] = []
    for count, strides in sorted((x for x in loops if x[0] > 1), key=lambda x: abs(x[1][0])):
        if result and strides == tuple(result[-1][0] * stride for stride in result[-1][1]):
            result[-1] = result[-1][0] * count, result[-1][1]
        else:
            result.append((count, strides))
    return result


def loop_offsets(loops: Sequence[VectorLoop], operands: int) -> list[Sizes]:
    """Each operand's offset at every iteration of a nest."""
    found = [(0,) * operands]
    for count, strides in loops:
        found = [
            tuple([at + iteration * stride for at, stride in zip(start, strides, strict=True)])
            for start in found
            for iteration in range(count)
        ]
    return found


@cached(8192)
def _nest_parts(
    loops: tuple[VectorLoop, ...], issue: float, wait: float, bank_groups: int
) -> list[NestPart]:
    """The cheapest choice of a loop for the blocks and one for the repeats.

    Instructions that take turns along the same rows each `wait` for the one before.
    """
    operands = len(loops[0][1])
    once = (1, (0,) * operands)
    nest = merged(loops) or [(1, (BLOCK,) * operands)]
    total = prod(count for count, _ in nest)

    def cycles(choice: tuple[VectorLoop, VectorLoop]) -> float:
        (blocks, strides), (repeats, _) = choice
        if repeats == 1:
            issues = ceil_div(blocks, _BLOCKS * MAX_REPEATS)
        else:
            issues = ceil_div(blocks, _BLOCKS) * ceil_div(repeats, MAX_REPEATS)
        crowd = max(gcd(stride // BLOCK, bank_groups) if stride else 1 for stride in strides)
        stall = ceil_div(min(blocks, _BLOCKS) * crowd, bank_groups)
        work = 2 * stall * ceil_div(blocks, _BLOCKS) * repeats
        waits = (ceil_div(blocks, _BLOCKS) - 1) * wait if repeats > 1 else 0
        return total / (blocks * repeats) * (issues * issue + waits + work)

    choices = [(loop, once) for loop in nest] + list(permutations(nest, 2))
    inner, outer = min(choices, key=cycles)
    rest = [loop for loop in nest if loop is not inner and loop is not outer]
    width = _BLOCKS * MAX_REPEATS if outer is once else _BLOCKS
    return [
        NestPart(
            tuple(
                at + blocks.start * stride + repeats.start * step
                for at, stride, step in zip(start, inner[1], outer[1], strict=True)
            ),
            len(blocks),
            len(repeats),
            inner[1],
            outer[1],
        )
        for start, blocks, repeats in product(
            loop_offsets(rest, operands), chunks(inner[0], width), chunks(outer[0], MAX_REPEATS)
        )
    ]


class Emitter:
    """Each method gives the instructions for one operation. Operands are in UB."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def _over(
        self, operands: Sequence[Address], loops: Sequence[VectorLoop]
    ) -> Iterator[tuple[list[Address], NestPart]]:
        chip = self.chip
        costs = (
            _EXPOSED * chip.scalar.issue_cycles,
            chip.vector.dependent_cycles,
            chip.ub.bank_groups,
        )
        for part in _nest_parts(tuple(loops), *costs):
            yield [start + at for start, at in zip(operands, part.offsets, strict=True)], part

    def arithmetic(
        self,
        op: str,
        dtype: str,
        operands: Sequence[Address],
        loops: Sequence[VectorLoop],
        scalar: float | None = None,
    ) -> list[Instruction]:
        """`op` is a mnemonic without its v, or a user's after OWN."""
        kind: type = MNEMONICS[op.removeprefix(OWN) if op.startswith(OWN) else "v" + op]
        scalars = () if scalar is None else (scalar,)
        return [
            kind(*at, *scalars, dtype, s.blocks, s.repeats, *s.strides, *s.steps)
            for at, s in self._over(operands, loops)
        ]

    def copy(self, dst: Address, src: Address, loops: Sequence[VectorLoop]) -> list[Instruction]:
        return [
            Vcopy(at[0], at[1], s.blocks, s.repeats, *s.strides, *s.steps)
            for at, s in self._over((dst, src), loops)
        ]

    def fill(
        self, dst: Address, value: float, dtype: str, loops: Sequence[VectorLoop]
    ) -> list[Instruction]:
        return [
            Vdup(at[0], float(value), dtype, s.blocks, s.repeats, *s.strides, *s.steps)
            for at, s in self._over((dst,), loops)
        ]

    def select(
        self,
        mode: str,
        dtypes: tuple[str, str],
        operands: Sequence[Address],
        bits: Address,
        loops: Sequence[VectorLoop],
    ) -> list[Instruction]:
        """dst = x where a `mode` b, else y. `dtypes` are those of a and of dst."""
        found: list[Instruction] = []
        for (dst, a, b, x, y), (_, blocks, repeats, strides, steps) in self._over(operands, loops):
            tested = (*strides[1:3], *steps[1:3])
            chosen = (strides[0], *strides[3:], steps[0], *steps[3:])
            found.append(Vcmp(bits, a, b, mode, dtypes[0], blocks, repeats, *tested))
            found.append(Vselect(dst, bits, x, y, dtypes[1], blocks, repeats, *chosen))
        return found

    def cast(
        self, dst: Address, src: Address, dtype: str, old: str, count: int, rounding: str = ""
    ) -> list[Instruction]:
        each = (MAX_REPEATS - 1) * VECTOR // max(SIZES[dtype], SIZES[old])
        return [
            Vcast(
                dst + part.start * SIZES[dtype],
                src + part.start * SIZES[old],
                dtype,
                old,
                len(part),
                rounding,
            )
            for part in chunks(count, each)
        ]

    def spread(
        self, dst: Address, src: Address, dtype: str, count: int, rows: int = 1, pitch: int = 0
    ) -> list[Instruction]:
        """A block for each of `count` 4-byte elements in each row."""
        if pitch == count * 4:
            count, rows = count * rows, 1
        height, width = (MAX_REPEATS, count) if count <= WORDS else (1, WORDS * MAX_REPEATS)
        return [
            Vbrcb(
                dst + (down.start * count + across.start) * BLOCK,
                src + (down.start * pitch + across.start * 4),
                dtype,
                len(across),
                len(down),
                count * BLOCK,
                pitch,
            )
            for down, across in product(chunks(rows, height), chunks(count, width))
        ]

    def fold(
        self,
        op: str,
        dtype: str,
        dst: Address,
        src: Address,
        axis: tuple[int, int],
        others: Sequence[tuple[int, int]],
    ) -> list[Instruction]:
        """Halve an axis of (count, stride), from src to dst, which have the same layout."""
        (count, stride), half = axis, axis[0] // 2
        loops = [(n, (step,) * 3) for n, step in ((half, stride), *others)]
        found = self.arithmetic(FOLDS[op], dtype, (dst, src, src + (count - half) * stride), loops)
        if count % 2 and dst.offset != src.offset:
            middle = [(n, (step,) * 2) for n, step in ((1, stride), *others)]
            found += self.copy(dst + half * stride, src + half * stride, middle)
        return found

    def across(
        self,
        op: str,
        dtype: str,
        dst: Address,
        src: Address,
        count: int,
        rows: Sequence[tuple[int, int]],
        scratch: Sequence[Address],
    ) -> list[Instruction]:
        """Reduce `count` lanes of each row to a block of dst. `rows` are the outermost first.

        The scratch is one buffer like src, one an eighth of its width, and one like dst.
        """
        (folded, sums, packed), found = scratch, []
        while count > _LANES:
            target = sums if src.offset == sums.offset else folded
            halved = self._halve(op, dtype, target, src, count, rows)
            spare = folded if src.offset == sums.offset else sums
            summed, dense = self._by_blocks(op, dtype, spare, src, count, rows)
            has_blocks = not lacking(summed[0], self.chip)
            if has_blocks and self._cycles(summed) <= 2 * self._cycles(halved):
                found += summed
                src, count, rows = spare, ceil_div(count, WORDS), dense
            else:
                found += halved
                src, count = target, ceil_div(count // WORDS, 2) * WORDS
        (height, (_, step)), *rest = _with_dense(rows, BLOCK) or [(1, (BLOCK, 0))]
        for (to, at), part in product(loop_offsets(rest, 2), chunks(height, MAX_REPEATS)):
            first = src + (at + part.start * step)
            found.append(Vreduce(packed, first, op, "repeat", dtype, count, len(part), step))
            found.append(Vbrcb(dst + (to + part.start * BLOCK), packed, dtype, len(part)))
        return found

    def _halve(
        self,
        op: str,
        dtype: str,
        dst: Address,
        src: Address,
        count: int,
        rows: Sequence[tuple[int, int]],
    ) -> list[Instruction]:
        blocks, ragged = divmod(count, WORDS)
        found = self.fold(op, dtype, dst, src, (blocks, BLOCK), rows)
        if ragged:
            loops = [(n, (step,) * 2) for n, step in rows]
            found += self.join_first(op, dtype, dst, src + blocks * BLOCK, ragged, loops)
        return found

    def join_first(
        self,
        op: str,
        dtype: str,
        dst: Address,
        src: Address,
        count: int,
        rows: Sequence[VectorLoop],
    ) -> list[Instruction]:
        """Fold the first `count` elements of a block of src into dst, for each row."""
        kind: type = MNEMONICS["v" + FOLDS[op]]
        (height, (to_step, step)), *rest = sorted(merged(rows), reverse=True) or [(1, (0, 0))]
        layout = BLOCK, BLOCK, BLOCK, to_step, to_step, step
        found = []
        for (to, at), part in product(loop_offsets(rest, 2), chunks(height, MAX_REPEATS)):
            total, tail = dst + (to + part.start * to_step), src + (at + part.start * step)
            found.append(kind(total, total, tail, dtype, 1, len(part), *layout, count))
        return found

    def _by_blocks(
        self,
        op: str,
        dtype: str,
        dst: Address,
        src: Address,
        count: int,
        rows: Sequence[tuple[int, int]],
    ) -> tuple[list[Instruction], list[tuple[int, int]]]:
        """An element for each block of each row, and the rows that they are then in."""
        pitch = round_up(ceil_div(count, WORDS), WORDS) * 4
        nest = _with_dense(rows, pitch)
        dense = [(prod(n for n, _ in nest), pitch)]
        if nest and count % _LANES == 0 and nest[0][1][1] == count * 4:
            count *= nest.pop(0)[0]
        found: list[Instruction] = [
            Vreduce(
                dst + (to + part.start // WORDS * 4),
                src + (at + part.start * 4),
                op,
                "block",
                dtype,
                len(part),
            )
            for (to, at), part in product(
                loop_offsets(nest, 2), chunks(count, _LANES * MAX_REPEATS)
            )
        ]
        return found, dense

    def _cycles(self, instructions: Sequence[Instruction]) -> float:
        first = instructions[0].cost(self.chip)
        return len(instructions) * (first.cycles + _overhead(self.chip))


def _overhead(chip: Chip) -> float:
    """What one more instruction costs."""
    return max(chip.scalar.issue_cycles, chip.vector.dependent_cycles)


def _with_dense(rows: Sequence[tuple[int, int]], pitch: int) -> list[VectorLoop]:
    """Loops from `rows` to a destination whose rows lie `pitch` apart."""
    loops = []
    for count, stride in reversed(rows):
        loops.append((count, (pitch, stride)))
        pitch *= count
    return merged(loops)
