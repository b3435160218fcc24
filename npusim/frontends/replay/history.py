"""What L2 holds for each kernel of a profile. Tensors have no names there, so sizes stand in."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from npusim.isa.chip import Chip
from npusim.machine.l2 import L2, Lines, Traffic

from .profile import Launch, Stored

_RECENT = 2  # kernels, within which a tensor of the right size is taken for the same one
_STEPS = 8  # shares that are told apart


class Warmth(NamedTuple):
    """L2 as a kernel finds it."""

    held: tuple[float, ...]  # the share of each input
    dirty: float  # the share of the lines that it will push out


class _Known(NamedTuple):
    name: str
    time: int  # the number of the kernel that last touched it
    reader: str  # that kernel's type, unless it wrote it


class History:
    """An input is taken for a tensor of its size that was just touched. Any other is cold.

    Kernels of one type in a row, such as an optimiser's, each have their own tensors.
    """

    def __init__(self, capacity: int) -> None:
        self._l2, self._names = L2(capacity), count()
        self._l2.hold("the last step's", Lines(capacity, capacity / 2))
        self._now = 0
        self._known: dict[int, list[_Known]] = defaultdict(list)  # by size, the latest last

    def next(self, launch: Launch) -> Warmth:
        self._now += 1
        reads = [self._source(tensor, launch.type) for tensor in launch.inputs]
        writes = [str(next(self._names)) for _ in launch.outputs]
        names = list(zip((*reads, *writes), (*launch.inputs, *launch.outputs), strict=True))
        held = [
            min(self._l2.lines.get(name, Lines()).nbytes / max(tensor.nbytes, 1), 1)
            for name, tensor in names
        ]
        taken = sum(t.nbytes * (1 - share) for (_, t), share in zip(names, held, strict=True))
        dirty = self._dirty_share(taken, reads)
        traffic = {
            name: Traffic(t.nbytes, *((0, t.nbytes) if name in writes else (t.nbytes, 0)))
            for name, t in names
        }
        self._l2.serve(traffic)
        for name, tensor in names:
            reader = "" if name in writes else launch.type
            self._known[tensor.nbytes].append(_Known(name, self._now, reader))
        return Warmth(tuple(map(_rounded, held[: len(reads)])), _rounded(dirty))

    def _source(self, tensor: Stored, kind: str) -> str:
        known = self._known[tensor.nbytes]
        known[:] = [own for own in known if self._now - own.time <= _RECENT]
        found = next((own for own in reversed(known) if own.reader != kind), None)
        if found is None:
            return str(next(self._names))
        known.remove(found)
        return found.name

    def _dirty_share(self, nbytes: float, own: Sequence[str]) -> float:
        leaving = dirty = 0.0
        for name, lines in self._l2.lines.items():
            part = 0 if name in own else min(lines.nbytes, nbytes - leaving)
            leaving, dirty = leaving + part, dirty + lines.dirty * part / lines.nbytes
            if leaving >= nbytes:
                break
        return dirty / max(leaving, 1)


def _rounded(share: float) -> float:
    return round(share * _STEPS) / _STEPS


def with_warmth(launches: Sequence[Launch], chip: Chip) -> list[tuple[Launch, Warmth]]:
    history = History(chip.l2.size)
    completed = (
        _completed(launch, launches[place + 1 : place + 200])
        for place, launch in enumerate(launches)
    )
    return [(launch, history.next(launch)) for launch in completed]


def _completed(launch: Launch, later: Sequence[Launch]) -> Launch:
    """A kernel that prepares another's tensor has no shapes of its own, or not the right ones."""
    if later and launch.type.lower().endswith(("memset", "atomicaddrclean")):
        outputs = later[0].outputs
        smallest = min((tensor.size for tensor in outputs), default=0)
        return launch._replace(inputs=(), outputs=tuple(t for t in outputs if t.size == smallest))
    if launch.inputs or launch.outputs:
        return launch
    if "genmask" in launch.type.lower():
        users = (other for other in later if "domask" in other.type.lower())
        return launch._replace(outputs=next(users, launch).inputs[1:2])
    return launch
