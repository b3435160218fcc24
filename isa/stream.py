"""Streams with loops, so that emitting and timing can cost less than the work does."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import cache
from typing import NamedTuple

from .instructions import Instruction
from .memory import Address
from .operands import operands


class Repeat(NamedTuple):
    """`body`, `turns` times. Each turn, addresses in a GM tensor move by its step, in bytes."""

    body: tuple["Item", ...]
    turns: int
    steps: Mapping[str, int]


Item = Instruction | Repeat


def unrolled(items: Iterable[Item], offsets: Mapping[str, int] | None = None) -> list[Instruction]:
    moved = offsets or {}
    stream: list[Instruction] = []

    def shift(address: Address) -> Address:
        return address + moved.get(address.space, 0)

    for item in items:
        if isinstance(item, Repeat):
            for turn in range(item.turns):
                further = {name: moved.get(name, 0) + turn * n for name, n in item.steps.items()}
                stream += unrolled(item.body, {**moved, **further})
        else:
            stream.append(_relocated(item, shift) if moved else item)
    return stream


def prefixed(items: Iterable[Item], prefix: str) -> list[Item]:
    """The same stream, with `prefix` before the name of every GM tensor."""
    return [
        Repeat(
            tuple(prefixed(item.body, prefix)),
            item.turns,
            {prefix + name: step for name, step in item.steps.items()},
        )
        if isinstance(item, Repeat)
        else _relocated(item, lambda old: Address(prefix + old.space, old.offset))
        for item in items
    ]


@cache
def _addresses(mnemonic: str) -> tuple[str, ...]:
    return tuple(name for name, field in operands(mnemonic).items() if field.type is Address)


def _relocated(instruction: Instruction, move: Callable[[Address], Address]) -> Instruction:
    result = instruction
    for name in _addresses(instruction.mnemonic):
        address = getattr(instruction, name)
        if address.memory == "gm":
            result = copy(instruction) if result is instruction else result
            setattr(result, name, move(address))
    return result
