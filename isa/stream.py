"""Streams with loops, so that emitting and timing can cost less than the work does."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .instructions import Instruction
from .memory import Address
from .operands import address_operands, copied

Offsets = Mapping[str, int]  # bytes, by GM tensor


class Repeat(NamedTuple):
    """`body`, `count` times. Each GM address in it has its own step for this loop."""

    body: tuple["Item", ...]
    count: int  # type: ignore[assignment]


class Weighted(NamedTuple):
    """In a sample of a stream, which is only timed: instructions that stand for `weight` such."""

    body: tuple["Item", ...]
    weight: int


class Steady(NamedTuple):
    """In a sample: `count` more iterations of work on the chip, which the last ones have begun."""

    body: tuple["Item", ...]
    count: int  # type: ignore[assignment]

    @property
    def reaches_gm(self) -> bool:
        return False


Item = Instruction | Repeat | Weighted | Steady
NESTS = (Repeat, Weighted, Steady)
LEAST_ITERATIONS = 4  # a shorter loop is written out


def roll(
    streams: Sequence[list[Any]],
    count: int,
    steps: Offsets,
    emit: Callable[[int], None],
    state: Callable[[], Hashable],
) -> None:
    """Add iterations that differ only by `steps` to the streams of cores that work together.

    Once the emitter's `state` comes round, the rest are a loop.
    """
    seen: dict[Hashable, tuple[int, list[int]]] = {}  # the iteration, and where it starts
    done = 0
    while count >= LEAST_ITERATIONS and done < count:
        first, starts = seen.setdefault(state(), (done, list(map(len, streams))))
        if period := done - first:
            repeats = (count - first) // period
            for stream, start in zip(streams, starts, strict=True):
                if repeats > 1 and len(stream) > start:
                    stream[start:] = [loop_of(stream[start:], repeats, scaled(steps, period))]
            done = first + repeats * period
            break
        emit(done)
        done += 1
    for iteration in range(done, count):
        emit(iteration)


def loop_of(body: Sequence[Item], count: int, steps: Offsets) -> Repeat:
    """In which each tensor has one step. It takes the body's GM instructions for its own."""
    for x in written(body):
        for name in gm_operands(x) if x.reaches_gm else ():
            old = getattr(x, name)
            setattr(x, name, Address(old.space, old.offset, (*old.steps, steps.get(old.space, 0))))
    return Repeat(tuple(body), count)


def scaled(steps: Offsets, times: int) -> Offsets:
    return {name: step * times for name, step in steps.items() if step}


def written(items: Iterable[Any]) -> Iterator[Instruction]:
    """The instructions as they stand, with each loop's first iteration only."""
    for item in items:
        if type(item) in NESTS:
            yield from written(item.body)
        else:
            yield item


def unrolled(items: Iterable[Any]) -> list[Instruction]:
    """What a sample has weighted comes once."""
    stream: list[Instruction] = []
    for item in items:
        if type(item) is Weighted:
            stream += item.body  # type: ignore[arg-type]
            continue
        if type(item) is not Repeat:
            stream.append(item)
            continue
        body = unrolled(item.body)
        moving = [(at, x) for at, x in enumerate(body) if x.reaches_gm]
        for number in range(item.count):
            start, move = len(stream), _innermost_at(number)
            stream += body
            for at, x in moving:
                stream[start + at] = _relocated(x, move)
    return stream


def _innermost_at(number: int) -> Callable[[Address], Address]:
    return lambda old: Address(old.space, old.offset + number * old.steps[0], old.steps[1:])


def iteration(loop: Repeat, number: int) -> list[Item]:
    """Of a loop that lies in no other."""

    def move(old: Address) -> Address:
        return Address(old.space, old.offset + number * old.steps[-1], old.steps[:-1])

    return _moved(loop.body, move)


def shifted(items: Iterable[Item], offsets: Offsets) -> list[Item]:
    if not offsets:
        return list(items)
    return _moved(items, lambda old: old + offsets.get(old.space, 0))


def prefixed(items: Iterable[Item], prefix: str) -> list[Item]:
    """The same stream, with `prefix` before the name of every GM tensor."""
    return _moved(items, lambda old: Address(prefix + old.space, old.offset, old.steps))


def _moved(items: Iterable[Any], move: Callable[[Address], Address]) -> list[Item]:
    return [
        item._replace(body=tuple(_moved(item.body, move)))
        if type(item) in NESTS
        else _relocated(item, move)
        if item.reaches_gm
        else item
        for item in items
    ]


def gm_operands(x: Instruction) -> list[str]:
    return [name for name in address_operands(x.mnemonic) if getattr(x, name).memory == "gm"]


def _relocated(instruction: Instruction, move: Callable[[Address], Address]) -> Instruction:
    result = copied(instruction)
    for name in gm_operands(instruction):
        setattr(result, name, move(getattr(instruction, name)))
    return result
