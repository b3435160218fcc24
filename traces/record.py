"""What a run recorded, as data. The views read it; `Result` joins the two."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from npusim.base.errors import unknown
from npusim.isa.chip import Chip
from npusim.isa.code import STAND_IN
from npusim.isa.dtypes import Array

from .kernel import KernelResult, as_dict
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
    chip: Chip
    kernels: list[KernelResult]
    outputs: tuple[Array | None, ...] | None = None  # None for a timing-only run
    skipped: Mapping[str, int] = field(default_factory=dict)  # ops not simulated, with counts
    state: Mapping[str, Array] = field(default_factory=dict)  # what the next step goes on from
    _memory: Sequence[int] = ()  # bytes of HBM in use before the first kernel, and during each
    _network: str = ""  # what ran, in words, if it was a network
    _op: str = ""  # or if it was an op
    _inputs: str = ""  # the first few, with their types and shapes
    _advice: str = ""  # how to get the skipped ops simulated
    _routes: Callable[[], Sequence[RouteTime]] | None = None  # simulates each that applies

    @property
    def _title(self) -> str:
        return self._network or self._op or "a program"

    @property
    def cycles(self) -> int:
        return sum(kernel.cycles for kernel in self.kernels)

    @property
    def time_us(self) -> float:
        return self.cycles / self.chip.clock_mhz

    @property
    def skipped_us(self) -> float:
        """The part of `time_us` in kernels that stand in for ops that we lack."""
        return sum((k.time_us for k in self.kernels if k.name.endswith(STAND_IN)), 0.0)

    @property
    def unchecked(self) -> dict[str, float]:
        """Microseconds by kind of kernel, for the kinds never measured on this generation."""
        return trust(self.chip, self.kernels).unchecked

    @property
    def energy(self) -> dict[str, float]:
        """Joules by component: a first-order estimate."""
        totals: dict[str, float] = defaultdict(float)
        for kernel in self.kernels:
            for component, joules in kernel.energy.items():
                totals[component] += joules
        return dict(totals)

    @property
    def energy_j(self) -> float:
        return sum(kernel.energy_j for kernel in self.kernels)

    @property
    def peak_hbm_bytes(self) -> int:
        """The most that the tensors hold at one time. Each is freed after its last use."""
        return max(self._memory, default=0)

    def by(self, key: str) -> list[dict[str, Any]]:
        """Totals for each "layer", "kernel", "phase" or "bound", costliest first."""
        if not isinstance(key, str) or key not in _ATTRIBUTES:
            raise unknown("key", key, _ATTRIBUTES)
        groups = defaultdict(list)
        for kernel in self.kernels:
            groups[getattr(kernel, _ATTRIBUTES[key])].append(kernel)
        total, rows = self.cycles or 1, []
        for name, kernels in groups.items():
            cycles = sum(kernel.cycles for kernel in kernels)
            rows.append(
                {
                    key: name,
                    "kernels": len(kernels),
                    "time_us": cycles / self.chip.clock_mhz,
                    "share": cycles / total,
                    "energy_j": sum(kernel.energy_j for kernel in kernels),
                }
            )
        return sorted(rows, key=lambda row: -row["time_us"])

    def to_dict(self) -> dict[str, Any]:
        """The timing, as `npusim run --json` prints it."""
        return {
            "version": JSON_VERSION,
            "chip": self.chip.name,
            "cycles": self.cycles,
            "time_us": self.time_us,
            "peak_hbm_bytes": self.peak_hbm_bytes,
            "energy_j": self.energy_j,
            "energy": self.energy,
            "area_mm2": self.chip.area_mm2,
            "kernels": [as_dict(kernel) for kernel in self.kernels],
            "skipped": dict(self.skipped),
            "skipped_us": self.skipped_us,
            "unchecked": self.unchecked,
        }


def with_starts(result: Record) -> Iterator[tuple[int, KernelResult]]:
    start = 0
    for kernel in result.kernels:
        yield start, kernel
        start += kernel.cycles


class Span(NamedTuple):
    name: str
    start: int
    end: int


def spans(result: Record, key: str) -> Iterator[Span]:
    """Each stretch of cycles in one "phase", or in one "layer" within a phase."""
    runs = groupby(with_starts(result), lambda pair: (getattr(pair[1], key), pair[1].phase))
    for (name, _), run in runs:
        own = list(run)
        if name:
            yield Span(name, own[0][0], own[-1][0] + own[-1][1].cycles)
