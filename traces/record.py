"""What a run recorded, as data. The views read it; `Result` joins the two."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

from npusim.base.errors import unknown
from npusim.isa.area import static_watts
from npusim.isa.chip import Chip, macs_per_cycle
from npusim.isa.code import STAND_IN
from npusim.isa.dtypes import Array

from .kernel import KernelResult, as_dict, cube_type, launched
from .schedule import Schedule
from .trust import trust

JSON_VERSION = 1
_ATTRIBUTES = {"layer": "layer", "kernel": "name", "phase": "phase", "bound": "bound"}


class RouteTime(NamedTuple):
    """An op's time by itself, with one of its gradients on this route."""

    layer: str
    gradient: str
    route: str
    time_us: float
    is_taken: bool


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """With many chips, times are those of the mean chip, and the energy is that of all."""

    chip: Chip
    _schedule: Schedule
    outputs: tuple[Array | None, ...] | None = None  # None for a timing-only run
    skipped: Mapping[str, int] = field(default_factory=dict)  # ops not simulated, with counts
    state: Mapping[str, Array] = field(default_factory=dict)  # what the next step goes on from
    _network: str = ""  # what ran, in words, if it was a network
    _op: str = ""  # or if it was an op
    _inputs: str = ""  # the first few, with their types and shapes
    _advice: str = ""  # how to get the skipped ops simulated
    _routes: Callable[[], Sequence[RouteTime]] | None = None  # simulates each that applies
    _samples: int | None = None  # of the whole step
    _tokens: int | None = None

    @property
    def _title(self) -> str:
        return self._network or self._op or "a program"

    @property
    def kernels(self) -> Sequence[KernelResult]:
        """Every launch of each distinct rank, in the order in which they start."""
        return self._schedule.kernels

    def _weighted(self) -> Iterator[tuple[KernelResult, float]]:
        """Each distinct launch, with how often the mean chip runs it."""
        stages = len(self._schedule.ranks)
        return ((kernel, kernel.count / stages) for kernel in self._schedule.listed)

    @property
    def chips(self) -> int:
        return len(self._schedule.ranks) * self._schedule.width

    @property
    def cycles(self) -> int:
        return self._schedule.cycles

    @property
    def time_us(self) -> float:
        return self.cycles / self.chip.clock_mhz

    @property
    def breakdown(self) -> dict[str, float]:
        """Microseconds of compute, of communication that nothing hides, and idle."""
        return self._schedule.breakdown(*map(fmean, zip(*self._schedule.busy, strict=True)))

    @property
    def samples_per_s(self) -> float | None:
        return self._rate(self._samples)

    @property
    def tokens_per_s(self) -> float | None:
        return self._rate(self._tokens)

    def _rate(self, count: int | None) -> float | None:
        return count / self.time_us * 1e6 if count is not None and self.cycles else None

    @property
    def mfu(self) -> float:
        """The model's MACs, without recomputation, over what the cubes could do in that time."""
        cycles = sum(
            times * kernel.macs / macs_per_cycle(self.chip, cube_type(kernel))
            for kernel, times in self._weighted()
            if kernel.macs and not launched(kernel).recomputes
        )
        return cycles / self.chip.cube.cores / (self.cycles or 1)

    @property
    def skipped_us(self) -> float:
        """The part of `time_us` in kernels that stand in for ops that we lack."""
        return sum((k.time_us * n for k, n in self._weighted() if k.name.endswith(STAND_IN)), 0.0)

    @property
    def unchecked(self) -> dict[str, float]:
        """Microseconds by kind of kernel, for the kinds never measured on this generation."""
        return trust(self.chip, self._weighted()).unchecked

    @property
    def energy(self) -> dict[str, float]:
        """Joules by component: a first-order estimate."""
        totals: dict[str, float] = defaultdict(float)
        resting_us = self.time_us
        for kernel, times in self._weighted():
            resting_us -= kernel.time_us * times * bool(kernel.cores)
            for component, joules in kernel.energy.items():
                totals[component] += joules * times * self.chips
        if resting_us * self.chip.clock_mhz > 0.5:  # a kernel's own energy has its static part
            watts = static_watts(self.chip) * self.chips
            totals["static"] += watts * resting_us * 1e-6
        return dict(totals)

    @property
    def energy_j(self) -> float:
        return sum(self.energy.values())

    @property
    def peak_hbm_bytes(self) -> int:
        """The most that the tensors hold at one time. Each is freed after its last use."""
        return sum(held.bytes for held in self._schedule.held)

    def memory(self) -> list[dict[str, Any]]:
        """What the fullest chip holds at its peak, the largest first."""
        return [held._asdict() for held in self._schedule.held]

    def by(self, key: str) -> list[dict[str, Any]]:
        """Totals for each "layer", "kernel", "phase" or "bound", costliest first."""
        if not isinstance(key, str) or key not in _ATTRIBUTES:
            raise unknown("key", key, _ATTRIBUTES)
        groups = defaultdict(list)
        for kernel, times in self._weighted():
            groups[getattr(kernel, _ATTRIBUTES[key])].append((kernel, times))
        total, rows = self.cycles or 1, []
        for name, kernels in groups.items():
            cycles = sum(kernel.cycles * times for kernel, times in kernels)
            rows.append(
                {
                    key: name,
                    "kernels": sum(kernel.count for kernel, _ in kernels),
                    "time_us": cycles / self.chip.clock_mhz,
                    "share": cycles / total,
                    "energy_j": sum(k.energy_j * times for k, times in kernels) * self.chips,
                }
            )
        return sorted(rows, key=lambda row: -row["time_us"])

    def to_dict(self) -> dict[str, Any]:
        """The timing, as `npusim run --json` prints it."""
        return {
            "version": JSON_VERSION,
            "chip": self.chip.name,
            "chips": self.chips,
            "cycles": self.cycles,
            "time_us": self.time_us,
            "breakdown": self.breakdown,
            "samples_per_s": self.samples_per_s,
            "tokens_per_s": self.tokens_per_s,
            "mfu": self.mfu,
            "peak_hbm_bytes": self.peak_hbm_bytes,
            "memory": self.memory(),
            "energy_j": self.energy_j,
            "energy": self.energy,
            "area_mm2": self.chip.area_mm2,
            "kernels": [as_dict(kernel) for kernel in self._schedule.shown],
            "skipped": dict(self.skipped),
            "skipped_us": self.skipped_us,
            "unchecked": self.unchecked,
        }


def busiest_rank(result: Record) -> list[KernelResult]:
    """Its kernels, for a view that has room for one chip."""
    cycles: Counter[int] = Counter()
    for kernel in result._schedule.listed:
        cycles[kernel.rank] += kernel.cycles * kernel.count
    rank = max(cycles, key=cycles.__getitem__, default=0)
    return [kernel for kernel in result._schedule.shown if kernel.rank == rank]


class Span(NamedTuple):
    name: str
    start: int
    end: int


def spans(kernels: Iterable[KernelResult], key: str) -> Iterator[Span]:
    """Each stretch of a rank's compute in one "phase", or in one "layer" within a phase."""
    on_cores = (kernel for kernel in kernels if kernel.cores)
    for (name, *_), run in groupby(on_cores, lambda k: (getattr(k, key), k.phase, k.micro_batch)):
        own = list(run)
        if name:
            yield Span(name, own[0]._start, own[-1]._start + own[-1].cycles)
