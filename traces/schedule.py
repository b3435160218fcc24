"""Where a run's kernels were placed, as data: on which rank and stream, and when.

The first and the last micro-batch are placed kernel by kernel. Those between repeat one pattern,
which is kept once.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple, overload

from npusim.base.units import size_text
from npusim.isa.sections import Section

from .kernel import KernelResult, moved

MOST_SPELT_OUT = 20_000  # kernels; the views of a longer run show each pattern once
KINDS = ("weight", "gradient", "optimizer", "activation", "workspace", "input", "cache")


class Held(NamedTuple):
    """A tensor in the HBM, with its copies for the micro-batches that are under way."""

    name: str
    kind: str
    bytes: int
    layer: str


def by_kind(held: Sequence[Held]) -> dict[str, int]:
    """Bytes, the most first."""
    totals = {kind: sum(own.bytes for own in held if own.kind == kind) for kind in KINDS}
    return {kind: n for kind, n in sorted(totals.items(), key=lambda item: -item[1]) if n}


def kinds_text(held: Sequence[Held]) -> str:
    return ", ".join(f"{kind} {size_text(nbytes)}" for kind, nbytes in by_kind(held).items())


@dataclass(frozen=True, eq=False)
class Pattern:
    """Kernels whose starts, and the bytes that they hold, count from those of a pass."""

    kernels: Sequence[KernelResult]
    lags: Sequence[float]  # their starts after the host's, if the device has to wait for it


class Pass(NamedTuple):
    """One section of one micro-batch. Without a pattern, its kernels were placed one by one."""

    rank: int
    stream: str
    section: Section
    micro_batch: int
    start: float  # cycles
    end: float
    pattern: Pattern | None = None
    host: float = 0  # when the host began to launch it
    held: Sequence[int] = ()  # bytes by kind, as it starts

    @property
    def label(self) -> str:
        return f"{self.section.name} {self.micro_batch}"

    def kernel(self, number: int, clock_mhz: float) -> KernelResult:
        assert self.pattern
        own = self.pattern.kernels[number]
        start = max(self.start + own._start, self.host + self.pattern.lags[number])
        at = start, self.host + own._launched, list(map(add, self.held, own._holding))
        return moved(own, clock_mhz, *at, micro_batch=self.micro_batch)


@dataclass(frozen=True, eq=False)
class Schedule:
    """Only the first rank of each pipeline stage is placed. It stands for `width` chips."""

    clock_mhz: float
    cycles: int
    placed: list[KernelResult]
    passes: Sequence[Pass] = ()
    ranks: Sequence[int] = (0,)
    width: int = 1
    # For each rank, the cycles of compute, and of the communication that no compute hides.
    busy: Sequence[tuple[float, float]] = ((0, 0),)
    ops: int = 0  # that the busiest host launches
    held: Sequence[Held] = ()  # by the fullest chip, at its peak

    @cached_property
    def folded(self) -> dict[Pattern, list[KernelResult]]:
        """Each pattern's kernels, where they first run, with their `count`."""
        repeats: dict[Pattern, list[Pass]] = {}
        for own in self.passes:
            if own.pattern:
                repeats.setdefault(own.pattern, []).append(own)
        return {
            pattern: [
                replace(passes[0].kernel(number, self.clock_mhz), count=len(passes))
                for number in range(len(pattern.kernels))
            ]
            for pattern, passes in repeats.items()
        }

    @cached_property
    def listed(self) -> list[KernelResult]:
        """With each pattern's kernels once."""
        folded = [kernel for own in self.folded.values() for kernel in own]
        return sorted(self.placed + folded, key=_in_order) if folded else self.placed

    @cached_property
    def kernels(self) -> Sequence[KernelResult]:
        if not any(own.pattern for own in self.passes):
            return self.placed
        return Launches(self) if self.count > MOST_SPELT_OUT else list(Launches(self))

    @property
    def shown(self) -> Sequence[KernelResult]:
        """In a view."""
        return self.listed if self.count > MOST_SPELT_OUT else self.kernels

    @cached_property
    def count(self) -> int:
        return sum(kernel.count for kernel in self.listed)

    def breakdown(self, compute: float, communication: float) -> dict[str, float]:
        """In microseconds, for a chip that is busy for so many cycles."""
        compute = min(compute, self.cycles)
        communication = min(communication, self.cycles - compute)
        idle = self.cycles - compute - communication
        mhz = self.clock_mhz
        return {"compute": compute / mhz, "communication": communication / mhz, "idle": idle / mhz}

    def with_kernels(self, change: Callable[[KernelResult], KernelResult]) -> "Schedule":
        patterns = {own.pattern for own in self.passes if own.pattern}
        new = {old: Pattern(list(map(change, old.kernels)), old.lags) for old in patterns}
        passes = [own._replace(pattern=own.pattern and new[own.pattern]) for own in self.passes]
        return replace(self, placed=list(map(change, self.placed)), passes=passes)


def _in_order(kernel: KernelResult) -> tuple[int, int]:
    return kernel.rank, kernel._start


class Launches(Sequence[KernelResult]):
    """Every launch, rank by rank. There may be millions, so each is made when it is asked for."""

    def __init__(self, schedule: Schedule) -> None:
        self._clock_mhz = schedule.clock_mhz
        parts: list[tuple[tuple[int, float], Any]] = [(_in_order(k), k) for k in schedule.placed]
        parts += [((own.rank, own.start), own) for own in schedule.passes if own.pattern]
        self._parts = [part for _, part in sorted(parts, key=lambda pair: pair[0])]
        sizes = (len(p.pattern.kernels) if isinstance(p, Pass) else 1 for p in self._parts)  # type: ignore[union-attr]
        self._firsts = [0, *accumulate(sizes)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __iter__(self) -> Iterator[KernelResult]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, place: int) -> KernelResult: ...
    @overload
    def __getitem__(self, place: slice) -> list[KernelResult]: ...
    def __getitem__(self, place: int | slice) -> Any:
        chosen = range(len(self))[place]
        if isinstance(chosen, range):
            return [self[at] for at in chosen]
        at = bisect_right(self._firsts, chosen) - 1
        part = self._parts[at]
        is_pass = isinstance(part, Pass)
        return part.kernel(chosen - self._firsts[at], self._clock_mhz) if is_pass else part

    def __eq__(self, other: object) -> bool:
        is_as_long = isinstance(other, Sequence) and len(self) == len(other)
        return is_as_long and all(a == b for a, b in zip(self, other, strict=True))  # type: ignore[call-overload]

    def __repr__(self) -> str:
        return f"<{len(self):,} kernels>"
