"""A stream whose addresses and trip counts come from GM, as the fixed one that a core runs.

Numbers resolve it with the tensors' values, and timing with the nominal ones.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from npusim.base import limits
from npusim.base.errors import ArgumentError

from .instructions import AddBase, EndLoop, Instruction, Loop, ScalarRead, SetBase, SyncAll
from .stream import shifted

Reader = Callable[[ScalarRead], int]  # gives a set_base's row, or a loop's iterations


class Resolved(NamedTuple):
    stream: list[Instruction]
    places: Sequence[int]  # of each instruction, in the stream as it was written


def nominal(x: ScalarRead) -> int:
    assert isinstance(x, SetBase | Loop)
    return x.nominal


def resolved(written: Sequence[Instruction], read: Reader = nominal) -> Resolved:
    ends, bases = loop_ends(written), dict[str, int]()

    def run(start: int, stop: int) -> Iterator[tuple[Instruction, int]]:
        place = start
        while place < stop:
            (x,) = shifted([written[place]], bases)
            assert isinstance(x, Instruction)
            yield x, place
            if isinstance(x, SetBase):
                bases[x.tensor.space] = read(x) * x.row_stride
            elif isinstance(x, AddBase):
                bases[x.tensor.space] = bases.get(x.tensor.space, 0) + x.step
            elif isinstance(x, Loop):
                for _ in range(read(x)):
                    yield from run(place + 1, ends[place] + 1)
                place = ends[place]
            place += 1

    pairs = list(run(0, len(written)))
    return Resolved([x for x, _ in pairs], [place for _, place in pairs])


def loop_ends(written: Sequence[Instruction]) -> dict[int, int]:
    """For the place of each loop, that of its end_loop."""
    ends, around = {}, []
    for place, x in enumerate(written):
        if isinstance(x, Loop):
            around.append(place)
        elif isinstance(x, EndLoop):
            ends[around.pop()] = place
    return ends


def require_structure(written: Sequence[Instruction], origins: Sequence[str]) -> None:
    """Refuse a stream that cannot be resolved."""
    around: list[tuple[str, int]] = []  # each open loop's line, and the most times its body runs
    longest = 0
    for x, origin in zip(written, origins, strict=True):
        times = around[-1][1] if around else 1
        longest += times
        if why := _misplaced(x, len(around)):
            raise ArgumentError(f"{origin}: {why}")
        if longest > limits.INSTRUCTIONS_IN_LOOPS and around:
            raise ArgumentError(
                f"{around[-1][0]}: with `most` iterations, the core would run over "
                f"{limits.INSTRUCTIONS_IN_LOOPS:,} instructions; use a smaller `most`"
            )
        if isinstance(x, Loop):
            around.append((origin, times * max(x.most, x.nominal, 1)))
        elif isinstance(x, EndLoop):
            around.pop()
    if around:
        raise ArgumentError(f"{around[-1][0]}: the loop has no end_loop; add one after its body")


def _misplaced(x: Instruction, depth: int) -> str:
    if isinstance(x, EndLoop) and not depth:
        return "end_loop has no loop before it"
    if isinstance(x, Loop) and depth == limits.LOOP_DEPTH:
        return f"loops nest at most {limits.LOOP_DEPTH} deep"
    if isinstance(x, SyncAll) and depth:
        return "sync_all is in a loop, whose count may differ from core to core; move it out"
    if isinstance(x, SetBase | AddBase) and x.tensor.offset:
        return f"tensor is {x.tensor}, but {x.mnemonic} takes a whole tensor, with no offset"
    return ""
