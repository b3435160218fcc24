"""Streams with loops, so that emitting and timing can cost less than the work does."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from .instructions import Instruction
from .memory import Address
from .operands import copied, operands

Steps = Mapping[str, int]  # bytes, by GM tensor


class Repeat(NamedTuple):
    """`body`, `turns` times. Each turn, addresses in a GM tensor move by its step."""

    body: tuple["Item", ...]
    turns: int
    steps: Steps


Item = Instruction | Repeat
LEAST_TURNS = 4  # a shorter loop is written out


def roll(
    stream: list[Any],
    turns: int,
    steps: Steps,
    emit: Callable[[int], None],
    state: Callable[[], Hashable],
) -> None:
    """Add like turns to a stream. Once the emitter's `state` comes round, the rest are a loop."""
    seen: dict[Hashable, tuple[int, int]] = {}  # the turn, and the place where it starts
    done = 0
    while turns >= LEAST_TURNS and done < turns:
        first, start = seen.setdefault(state(), (done, len(stream)))
        if period := done - first:
            repeats = (turns - first) // period
            if repeats > 1 and len(stream) > start:
                stream[start:] = [Repeat(tuple(stream[start:]), repeats, scaled(steps, period))]
            done = first + repeats * period
            break
        emit(done)
        done += 1
    for turn in range(done, turns):
        emit(turn)


def scaled(steps: Steps, times: int) -> Steps:
    return {name: step * times for name, step in steps.items() if step}


def written(items: Iterable[Item]) -> Iterator[Instruction]:
    """The instructions as they stand, with each loop's first turn only."""
    for item in items:
        if isinstance(item, Repeat):
            yield from written(item.body)
        else:
            yield item


def unrolled(items: Iterable[Item]) -> list[Instruction]:
    stream: list[Instruction] = []
    for item in items:
        if isinstance(item, Repeat):
            body = unrolled(item.body)
            moving = [(at, x) for at, x in enumerate(body) if _touches(x, item.steps)]
            for turn in range(item.turns):
                start, shift = len(stream), _shift(scaled(item.steps, turn))
                stream += body
                for at, x in moving if turn else ():
                    stream[start + at] = _relocated(x, shift)
        else:
            stream.append(item)
    return stream


def last_turn_apart(loop: Repeat) -> list[Item]:
    before = [loop._replace(turns=loop.turns - 1)] if loop.turns > 2 else loop.body
    return [*before, *shifted(loop.body, scaled(loop.steps, loop.turns - 1))]


def shifted(items: Iterable[Item], offsets: Steps) -> list[Item]:
    shift = _shift(offsets)
    return [
        item._replace(body=tuple(shifted(item.body, offsets)))
        if isinstance(item, Repeat)
        else _relocated(item, shift)
        if _touches(item, offsets)
        else item
        for item in items
    ]


def prefixed(items: Iterable[Item], prefix: str) -> list[Item]:
    """The same stream, with `prefix` before the name of every GM tensor."""

    def rename(old: Address) -> Address:
        return Address(prefix + old.space, old.offset)

    return [
        Repeat(
            tuple(prefixed(item.body, prefix)),
            item.turns,
            {prefix + name: step for name, step in item.steps.items()},
        )
        if isinstance(item, Repeat)
        else _relocated(item, rename)
        if item.reaches_gm
        else item
        for item in items
    ]


def _shift(offsets: Steps) -> Callable[[Address], Address]:
    return lambda old: Address(old.space, old.offset + offsets.get(old.space, 0))


@cache
def _addresses(mnemonic: str) -> tuple[str, ...]:
    return tuple(name for name, field in operands(mnemonic).items() if field.type is Address)


def _touches(instruction: Instruction, tensors: Steps) -> bool:
    if not instruction.reaches_gm:
        return False
    names = _addresses(instruction.mnemonic)
    return any(getattr(instruction, name).space in tensors for name in names)


def _relocated(instruction: Instruction, move: Callable[[Address], Address]) -> Instruction:
    result = instruction
    for name in _addresses(instruction.mnemonic):
        address = getattr(instruction, name)
        if address.memory == "gm":
            result = copied(result) if result is instruction else result
            setattr(result, name, move(address))
    return result
