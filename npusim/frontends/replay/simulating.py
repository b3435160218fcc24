"""Timing a profile's kernels, each as one launch of ours."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from npusim.base.errors import Error
from npusim.isa.chip import Chip, vectors_per_cube
from npusim.isa.code import Listing
from npusim.machine.l2 import L2, Lines, Traffic
from npusim.machine.timing import Timer, cycles_alone, require_steps
from npusim.ops.kernels.lowering import Lowering
from npusim.traces import KernelResult

from .history import Warmth
from .profile import Launch
from .rebuilding import rebuild, uses_cube
from .site import Logical, Site


class Rebuilt(NamedTuple):
    program: Listing
    inferred: str


class Rebuilder:
    """A kernel gets no more cores than it had, unless its unit is in `all_cores`."""

    def __init__(self, chip: Chip, all_cores: Collection[str] = ()) -> None:
        self.chip, self._all_cores = chip, all_cores
        self._logical: Logical = {}
        self._known: dict[Launch, Rebuilt | Error] = {}

    def of(self, launch: Launch) -> Rebuilt:
        key = launch._replace(line=0, name="", time_us=0)
        if key not in self._known:
            try:
                self._known[key] = self._rebuilt(launch)
            except Error as error:
                self._known[key] = error.with_traceback(None)
        found = self._known[key]
        if isinstance(found, Error):
            raise type(found)(*found.args)
        return found

    def _rebuilt(self, launch: Launch) -> Rebuilt:
        lowering = Lowering(self._held_to(launch), cycles_alone, fractal=True)
        site = Site(launch, lowering, self._logical)
        rebuild(site)
        program = Listing(lowering.chip, lowering.tensors, (), (), tuple(lowering.kernels))
        require_steps(program)
        return Rebuilt(program, "; ".join(site.notes))

    def _held_to(self, launch: Launch) -> Chip:
        chip, unit = self.chip, "cube" if uses_cube(launch.type) else "vector"
        if unit in self._all_cores or not 0 < launch.cores < getattr(chip, unit).cores:
            return chip
        vectors = launch.cores * (vectors_per_cube(chip) if unit == "cube" else 1)
        return chip.replace({"vector.cores": vectors, f"{unit}.cores": launch.cores})


def timed(launch: Launch, program: Listing, warmth: Warmth, timer: Timer) -> list[KernelResult]:
    """Each of our tensors stands for the recorded one that is nearest in size."""
    uses: dict[str, Traffic] = {}
    for kernel in reversed(program.kernels):
        uses |= timer.traffic(kernel, program.tensors)
    capacity = timer.chip.l2.size
    recorded = [(t.nbytes, share) for t, share in zip(launch.inputs, warmth.held, strict=True)]
    own = _lines(uses, recorded)
    total = sum(lines.nbytes for lines in own.values())
    l2, kept = L2(capacity), min(1.0, capacity / max(total, 1))
    rest = capacity - total * kept
    l2.hold("", Lines(rest, rest * warmth.dirty))
    for name, lines in own.items():
        l2.hold(name, Lines(lines.nbytes * kept, lines.nbytes * kept * warmth.dirty))
    return [timer.time(kernel, program.tensors, l2) for kernel in program.kernels]


def _lines(uses: Mapping[str, Traffic], recorded: list[tuple[int, float]]) -> dict[str, Lines]:
    found = {}
    for name, use in sorted(uses.items(), key=lambda item: -item[1].size):
        if not use.written and recorded:
            nearest = min(recorded, key=lambda tensor: abs(tensor[0] - use.size))
            recorded.remove(nearest)
            found[name] = Lines(use.size * nearest[1])
    return found
