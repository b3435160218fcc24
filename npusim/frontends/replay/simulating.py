"""Timing a profile's kernels, each as one launch of ours."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from npusim.base.errors import Error
from npusim.isa.chip import Chip, launch_cycles, vectors_per_cube
from npusim.isa.code import Listing
from npusim.isa.spec import ceil_div
from npusim.machine.l2 import L2, Lines, Traffic
from npusim.machine.launch import with_launch
from npusim.machine.timing import Timer, cycles_alone, require_steps
from npusim.ops.kernels.lowering import Lowering
from npusim.traces import KernelResult

from .footprints import touched
from .history import Warmth
from .profile import Launch
from .rebuilding import rebuild, unit_of
from .site import Logical, Site


class Rebuilt(NamedTuple):
    program: Listing
    inferred: str
    cores: int  # that are launched, whether or not they all get work; 0 if lowering chose them


class Rebuilder:
    """A kernel is launched on the cores that it had, unless its unit is in `all_cores`."""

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
        unit = unit_of(launch.type)
        blocks = 0 if unit in self._all_cores else launch.cores
        chip = _held_to(self.chip, unit, blocks) if blocks else self.chip
        lowering = Lowering(chip, cycles_alone, fractal=True)
        site = Site(launch, lowering, self._logical)
        rebuild(site)
        program = Listing(lowering.chip, lowering.tensors, (), (), tuple(lowering.kernels))
        require_steps(program)
        return Rebuilt(program, "; ".join(site.notes), min(blocks, getattr(self.chip, unit).cores))


def _held_to(chip: Chip, unit: str, blocks: int) -> Chip:
    """The cores that finish as soon as so many equal blocks do, which run in waves.

    Their launch is paid whatever we make of them, so lowering has no reason to leave one idle.
    """
    cores = ceil_div(blocks, ceil_div(blocks, getattr(chip, unit).cores))
    changes = {f"launch.{kind}_core_ns": 0 for kind in ("cube", "vector", "cold")}
    if unit == "cube":
        vectors = min(cores * vectors_per_cube(chip), chip.vector.cores)
        return chip.replace(changes | {"cube.cores": cores, "vector.cores": vectors})
    cubes = min(ceil_div(cores, vectors_per_cube(chip)), chip.cube.cores)
    return chip.replace(changes | {"cube.cores": cubes, "vector.cores": cores})


def timed(launch: Launch, rebuilt: Rebuilt, warmth: Warmth, timer: Timer) -> list[KernelResult]:
    """Each of our tensors stands for the recorded one that is nearest in size."""
    program = rebuilt.program
    uses: dict[str, Traffic] = {}
    for kernel in reversed(program.kernels):
        uses |= timer.traffic(kernel, program.tensors)
    capacity = timer.chip.l2.size
    pairs = zip(touched(launch).inputs, warmth.held, strict=True)
    recorded = [(tensor.nbytes, share) for tensor, share in pairs]
    own = _lines(uses, recorded)
    total = sum(lines.nbytes for lines in own.values())
    l2, kept = L2(capacity), min(1.0, capacity / max(total, 1))
    rest = capacity - total * kept
    l2.hold("", Lines(rest, rest * warmth.dirty))
    for name, lines in own.items():
        l2.hold(name, Lines(lines.nbytes * kept, lines.nbytes * kept * warmth.dirty))
    for kernel in program.kernels if warmth.has_code else ():
        l2.fetch(timer.binary(kernel, program.tensors))
    first, *others = (timer.time(kernel, program.tensors, l2) for kernel in program.kernels)
    if rebuilt.cores:
        unit = unit_of(launch.type)
        cycles = launch_cycles(timer.chip, unit, rebuilt.cores, cold=not warmth.has_code)
        first = with_launch(first, timer.chip, round(cycles))
    return [first, *others]


def _lines(uses: Mapping[str, Traffic], recorded: list[tuple[int, float]]) -> dict[str, Lines]:
    found = {}
    for name, use in sorted(uses.items(), key=lambda item: -item[1].size):
        if not use.written and recorded:
            nearest = min(recorded, key=lambda tensor: abs(tensor[0] - use.size))
            recorded.remove(nearest)
            found[name] = Lines(use.size * nearest[1])
    return found
