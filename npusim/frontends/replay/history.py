"""What L2 holds for each kernel of a profile. Tensors have no names there, so sizes stand in."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import count
from typing import NamedTuple

from npusim.isa.chip import Chip
from npusim.machine.l2 import L2, Lines, Traffic

from .footprints import touched
from .launch import Launch, Stored
from .rebuilding import uses_cube
from .routing import with_routing

_RECENT = 8  # kernels, within which a tensor that was read may be read again, or be reused
_ALIKE = 16  # tensors of one size that are kept in mind
_STEPS = 8  # shares that are told apart
_EARLIER = "what ran before the profile"


class Warmth(NamedTuple):
    """L2 as a kernel finds it."""

    held: tuple[float, ...]  # the share of each input
    dirty: float  # the share of the lines that it will push out
    has_code: bool


class _Known(NamedTuple):
    name: int
    nbytes: int
    is_result: bool  # whether a kernel of the profile wrote it
    time: int = 0  # the number of the kernel that last touched it
    reader: str = ""  # that kernel's type, unless it wrote it


class History:
    """An input is taken for a tensor of its size that awaits its reader, or that was just read.

    Any other is cold. Kernels of one type in a row, such as an optimiser's, each have their own.
    An output takes the memory of a result of its size that was just read, as allocators have it.
    """

    def __init__(self, capacity: int, dirty: float) -> None:
        self._l2, self._names = L2(capacity), count()
        self._l2.hold(_EARLIER, Lines(capacity, capacity * dirty))
        self._now = 0
        self._known: dict[int, list[_Known]] = defaultdict(list)  # by size, the latest last

    def next(self, launch: Launch) -> Warmth:
        self._now += 1
        # A profile is a part of a loop, so what ran before it had the same kernels.
        has_code = self._l2.fetch((launch.type, launch.inputs)) or _EARLIER in self._l2.lines
        reads = [self._source(tensor, launch.type) for tensor in launch.inputs]
        writes = [self._target(tensor) for tensor in launch.outputs] or _updated(reads)
        tensors = {own.name: own for own in (*reads, *writes)}
        read, written = ({own.name for own in side} for side in (reads, writes))
        absent = {
            name: max(own.nbytes - self._l2.lines.get(name, Lines()).nbytes, 0)
            for name, own in tensors.items()
        }
        # Our kernel's outputs are never in L2, so what it pushes out for those that are is clean.
        needed = sum(absent[own.name] for own in reads) + sum(own.nbytes for own in writes)
        dirty = self._pushed_out(sum(absent.values()), tensors) / max(needed, 1)
        self._l2.serve(
            {
                name: Traffic(size, size * (name in read), size * (name in written))
                for name, size, *_ in tensors.values()
            }
        )
        for name, own in tensors.items():
            reader = "" if name in written else launch.type
            is_result = own.is_result or name in written
            self._known[own.nbytes].append(_Known(name, own.nbytes, is_result, self._now, reader))
        held = (1 - absent[own.name] / own.nbytes if own.nbytes else 0 for own in reads)
        return Warmth(tuple(map(_rounded, held)), _rounded(dirty), has_code)

    def _source(self, tensor: Stored, kind: str) -> _Known:
        def suits(own: _Known) -> bool:
            return not own.reader or own.reader != kind and self._now - own.time <= _RECENT

        return self._taken(tensor.nbytes, suits)

    def _target(self, tensor: Stored) -> _Known:
        def suits(own: _Known) -> bool:
            return own.is_result and bool(own.reader) and self._now - own.time <= _RECENT

        return self._taken(tensor.nbytes, suits)

    def _taken(self, nbytes: int, suits: Callable[[_Known], bool]) -> _Known:
        """The latest of that size that suits and is still in L2, or else a new one."""
        known = self._known[nbytes]
        del known[:-_ALIKE]
        for place in reversed(range(len(known))):
            if known[place].name in self._l2.lines and suits(known[place]):
                return known.pop(place)
        return _Known(next(self._names), nbytes, False)

    def _pushed_out(self, nbytes: float, own: Collection[Hashable]) -> float:
        """The dirty bytes among so many of the oldest."""
        dirty = 0.0
        for name, lines in self._l2.lines.items():
            if nbytes <= 0:
                break
            if name not in own and lines.nbytes:
                dirty += lines.dirty * min(1, nbytes / lines.nbytes)
                nbytes -= lines.nbytes
        return dirty


def _updated(reads: list[_Known]) -> list[_Known]:
    """A kernel with no recorded output is an optimiser's: it writes all but the gradient."""
    largest = max((own.nbytes for own in reads), default=0)
    return [own for own in reads if own.nbytes == largest][:-1]


def _rounded(share: float) -> float:
    return round(share * _STEPS) / _STEPS


def with_warmth(launches: Sequence[Launch], chip: Chip) -> list[tuple[Launch, Warmth]]:
    launches = list(with_routing(launches))
    used = list(map(touched, launches))
    read = sum(tensor.nbytes for launch in used for tensor in launch.inputs)
    written = sum(tensor.nbytes for launch in used for tensor in launch.outputs)
    history = History(chip.l2.size, dirty=written / max(read + written, 1))
    completed = (
        _completed(launch, launches[place + 1 : place + 200])
        for place, launch in enumerate(launches)
    )
    return [(launch, history.next(touched(launch))) for launch in completed]


def _completed(launch: Launch, later: Sequence[Launch]) -> Launch:
    """A kernel that prepares another's tensor has no shapes of its own, or not the right ones."""
    if later and launch.type.lower().endswith(("memset", "atomicaddrclean")):
        # No cast adds to its output: one in between prepares an operand of the cube.
        users = (other for other in later if later[0].type != "Cast" or uses_cube(other.type))
        outputs = next(users, launch).outputs
        smallest = min((tensor.size for tensor in outputs), default=0)
        return launch._replace(inputs=(), outputs=tuple(t for t in outputs if t.size == smallest))
    if launch.inputs or launch.outputs:
        return launch
    if "genmask" in launch.type.lower():
        users = (other for other in later if "domask" in other.type.lower())
        return launch._replace(outputs=next(users, launch).inputs[1:2])
    return launch
