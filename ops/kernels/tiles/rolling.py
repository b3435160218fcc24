"""Loops in a scheduled kernel: iterations that came out the same but for their GM addresses."""

from collections.abc import Hashable, Sequence
from typing import Any

from npusim.isa.instructions import Instruction
from npusim.isa.memory import Address
from npusim.isa.operands import copied, values_of
from npusim.isa.stream import Item, Repeat, gm_operands

Block = Sequence[Sequence[Instruction]]  # one iteration's instructions, for each core of a team
_LONGEST_PERIOD = 24  # iterations after which buffers and flags come round
_LEAST_REPEATS = 4


def rolled(blocks: Sequence[Block]) -> list[list[Item]]:
    """The cores' streams. They have the same loops, so timing can skip ahead in all at once."""
    streams: list[list[Item]] = [[] for _ in blocks[0]]
    numbers: dict[Hashable, int] = {}
    is_long = len(blocks) >= 2 * _LEAST_REPEATS
    shapes = [numbers.setdefault(_shape(block), len(numbers)) for block in blocks if is_long]
    places = [_places(block) for block in blocks if is_long]
    at = 0
    while at < len(blocks):
        periods = range(1, min(_LONGEST_PERIOD, (len(shapes) - at) // _LEAST_REPEATS) + 1)
        runs = ((_repeats(shapes, places, at, period), period) for period in periods)
        count, period = max(runs, key=lambda run: run[0] * run[1], default=(1, 1))
        if count < _LEAST_REPEATS:
            count = period = 1
        for member, stream in enumerate(streams):
            body = [x for block in blocks[at : at + period] for x in block[member]]
            if count > 1 and body:
                later = [
                    x for block in blocks[at + period : at + 2 * period] for x in block[member]
                ]
                stream.append(Repeat(tuple(map(_stepping, body, later)), count))
            else:
                stream += body
        at += count * period
    return streams


def _shape(block: Block) -> Hashable:
    return tuple(tuple(map(_without_offsets, stream)) for stream in block)


def _without_offsets(x: Instruction) -> Hashable:
    if x.reaches_gm:
        x, names = copied(x), gm_operands(x)
        for name in names:
            setattr(x, name, Address(getattr(x, name).space))
    return values_of(x.mnemonic)(x)


def _places(block: Block) -> list[int]:
    moves = (x for stream in block for x in stream if x.reaches_gm)
    return [getattr(x, name).offset for x in moves for name in gm_operands(x)]


def _repeats(shapes: Sequence[int], places: Sequence[list[int]], start: int, period: int) -> int:
    """How often the blocks from `start` come round, with each address moving by one step."""
    at = start + period
    while at < len(shapes) and shapes[at] == shapes[at - period]:
        if at >= start + 2 * period:
            triples = zip(places[at - 2 * period], places[at - period], places[at], strict=True)
            if any(a + c != 2 * b for a, b, c in triples):
                break
        at += 1
    count = (at - start) // period
    return count if count >= _LEAST_REPEATS else 1 if period == 1 else 0


def _stepping(x: Any, later: Any) -> Instruction:
    found: Instruction = copied(x) if x.reaches_gm else x
    for name in gm_operands(x) if x.reaches_gm else ():
        first, second = getattr(x, name), getattr(later, name)
        setattr(found, name, Address(first.space, first.offset, (second.offset - first.offset,)))
    return found
