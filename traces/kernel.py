"""What one kernel did, and what bounds it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from npusim.isa.code import Kernel
from npusim.isa.dtypes import Array
from npusim.isa.instructions import PIPES, Barrier, CrossFlag, Flag, Instruction
from npusim.isa.stream import Item, written

COMPUTE = "compute"  # the stream of the kernels that run on the cores
_INSTANT = Flag, CrossFlag, Barrier
_PATHS_OF = {
    "mte1": ("l1>",),
    "mte2": ("gm>",),
    "mte3": ("ub>",),
    "fixpipe": ("l0c>",),
}


@dataclass(frozen=True, eq=False)
class CoreEvents:
    """When each instruction ran on the first of some equivalent cores, from the kernel's start."""

    cores: tuple[int, ...]
    unit: str
    items: Sequence[Item]  # the stream with its loops
    stream: Sequence[Instruction]
    pipes: Array  # of each instruction, by its place in PIPES
    start: Array
    end: Array
    issuing: list[tuple[int, int]]  # when the scalar pipe was busy

    @cached_property
    def kinds(self) -> list[type[Instruction]]:
        return list(map(type, self.stream))

    @cached_property
    def work(self) -> Array:
        """The places of the instructions that take time, which flags and barriers do not."""
        lasts = {kind: not issubclass(kind, _INSTANT) for kind in set(self.kinds)}
        return np.flatnonzero(np.fromiter(map(lasts.__getitem__, self.kinds), bool))

    def work_by_pipe(self) -> dict[str, Array]:
        found = {name: self.work[self.pipes[self.work] == n] for n, name in enumerate(PIPES)}
        return {name: places for name, places in found.items() if len(places)}


class Events(NamedTuple):
    groups: list[CoreEvents]
    hbm_load: list[tuple[int, float]]  # (cycle, bytes per cycle from then on)
    # Of a kernel too long to record, this is a sample of its loops, so many times shorter.
    shortened: float = 1.0

    @property
    def slowest(self) -> list[CoreEvents]:
        """That of each kind of core."""
        by_end = sorted(self.groups, key=lambda group: (group.end.max(initial=0), -group.cores[0]))
        return sorted({group.unit: group for group in by_end}.values(), key=lambda g: g.unit)


@dataclass(frozen=True)
class KernelResult:
    """One launch. Times by pipe are in cycles, as a mean over the cores used.

    In a mix kernel, that is over the kind of core on which the pipe is busier.
    """

    name: str
    layer: str
    unit: str
    cores: int
    cycles: int
    time_us: float
    macs: int  # useful ones
    busy: dict[str, float] = field(repr=False)
    waiting: dict[str, dict[str, float]] = field(repr=False)  # by pipe, then by what it waited for
    bytes: dict[str, int] = field(repr=False)  # by path, such as "gm>l1", over all cores
    hbm_bytes: int = field(repr=False)
    l2_hit_rate: float = field(repr=False)  # of the bytes read
    tiling: dict[str, Any] = field(repr=False)
    launch_cycles: int = field(repr=False)
    _issued_macs: int = field(repr=False)
    _hbm_cycles: float = field(repr=False)
    _mean_core_cycles: float = field(repr=False, compare=False)
    phase: str = ""  # forward, backward or optimizer, in a network
    route: str | None = None  # of the convolution's gradient that it works for
    rank: int = 0  # the chip's number
    stream: str = COMPUTE
    start_us: float = 0.0
    micro_batch: int = field(default=0, repr=False)
    count: int = field(default=1, repr=False)  # of launches that it stands for, in a folded list
    _start: int = field(default=0, repr=False)  # in cycles
    _launched: float = field(default=0, repr=False)  # the cycle at which the host had launched it
    # Bytes of HBM in use as it runs, by the kind of tensor.
    _holding: Sequence[int] = field(default=(), repr=False, compare=False)
    _setup_cycles: int = field(default=0, repr=False)  # of the core that has the longest
    energy: dict[str, float] = field(default_factory=dict, repr=False)  # joules, by component
    _activity: Mapping[tuple[str, str], int] = field(default_factory=dict, repr=False)
    _kernel: Kernel | None = field(default=None, repr=False, compare=False)
    _events: Callable[..., Events] | None = field(default=None, repr=False, compare=False)
    _keeps_events: bool = field(default=False, repr=False, compare=False)

    @property
    def energy_j(self) -> float:
        return sum(self.energy.values())

    @property
    def _held(self) -> int:
        return sum(self._holding)

    @property
    def padding_share(self) -> float:
        """The share of the cube's work that went to padding and to inserted zeros."""
        return max(0.0, 1 - self.macs / self._issued_macs) if self._issued_macs else 0.0

    @property
    def bound(self) -> str:
        """launch, uneven cores, HBM, cube, vector, scalar, links, or a path such as "gm>l1"."""
        if not self.cores:
            return "latency" if 2 * self.launch_cycles >= self.cycles else self._transfer_bound
        body = self.cycles - self.launch_cycles
        pipe = max(self.busy, key=self.busy.__getitem__)
        if self.launch_cycles >= body:
            return "launch"
        if self._hbm_cycles >= 0.75 * body and pipe not in ("cube", "vector"):
            return "HBM"
        if self._mean_core_cycles < 0.7 * body:
            return "uneven cores"
        paths = [path for path in self.bytes if path.startswith(_PATHS_OF.get(pipe, ()))]
        return max(paths, key=self.bytes.__getitem__, default=pipe)

    @property
    def _transfer_bound(self) -> str:
        return "HBM" if self._hbm_cycles + 1 >= self.cycles - self.launch_cycles else "links"

    @cached_property
    def peak_buffers(self) -> dict[str, int]:
        """The highest byte that a core touches in each on-chip buffer."""
        peaks: dict[str, int] = {}
        for instruction in self._instructions():
            for region in instruction.writes():
                if region.start.memory != "gm":
                    peaks[region.start.memory] = max(
                        peaks.get(region.start.memory, 0), region.span[1]
                    )
        return dict(sorted(peaks.items()))

    def _instructions(self) -> Iterator[Instruction]:
        code = launched(self).code
        if self._keeps_events:  # which spares emitting it again
            streams: Iterable[Sequence[Item]] = (group.items for group in events(self).groups)
        else:
            streams = (code.sample(group[0]) for group in code.sample_groups)
        for stream in streams:
            yield from set(written(stream))


def launched_as(
    result: KernelResult, kernel: Kernel, replay: Callable[..., Events]
) -> KernelResult:
    about = {"layer": kernel.layer, "phase": kernel.phase, "route": kernel.route}
    return _changed(result, **about, _kernel=kernel, _events=replay)


def moved(
    result: KernelResult,
    mhz: float,
    start: float,
    launched: float,
    held: Sequence[int],
    **others: int,
) -> KernelResult:
    """At its place in a schedule."""
    times = {"_start": round(start), "start_us": round(start) / mhz, "_launched": launched}
    return _changed(result, **times, **others, _holding=held)


def _changed(result: KernelResult, **changes: Any) -> KernelResult:
    """As `replace`, in a tenth of its time, which counts in a step of thousands of kernels."""
    changed = object.__new__(KernelResult)
    vars(changed).update(vars(result), **changes)
    return changed


def launched(result: KernelResult) -> Kernel:
    assert result._kernel is not None
    return result._kernel


def cube_type(result: KernelResult) -> str:
    """In which it multiplies, if it does."""
    return next((dtype for pipe, dtype in result._activity if pipe == "cube"), "")


def replays(kernels: Sequence[KernelResult]) -> tuple[list[KernelResult], list[int]]:
    """The distinct launches among `kernels`, and which of them each one repeats."""
    distinct = {kernel._events: kernel for kernel in kernels}
    number = {key: index for index, key in enumerate(distinct)}
    return list(distinct.values()), [number[kernel._events] for kernel in kernels]


def events(result: KernelResult, whole: bool = False) -> Events:
    """Of a very long kernel they are those of a sample, unless `whole`."""
    assert result._events is not None
    return result._events(launched(result).code, whole)


def recording_once() -> Callable[[KernelResult], KernelResult]:
    """Makes kernels keep their events, for several views in a row."""
    kept = cache(lambda replay: replay and cache(replay))
    return lambda kernel: replace(kernel, _events=kept(kernel._events), _keeps_events=True)


def as_dict(result: KernelResult) -> dict[str, Any]:
    names = [f.name for f in fields(result) if not f.name.startswith("_")]
    return {name: getattr(result, name) for name in (*names, "bound", "padding_share", "energy_j")}
