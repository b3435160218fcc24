"""The time: kernels one after another, each on SimPy with one core for each group of like cores."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from math import ceil
from operator import itemgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import simpy

from npusim.base import limits
from npusim.base.errors import ArgumentError
from npusim.isa.chip import Chip, launch_cycles, per_cycle
from npusim.isa.code import Code, Kernel, Listing, lifetimes
from npusim.isa.instructions import PIPES, Cost
from npusim.isa.spec import TensorSpec
from npusim.isa.stream import Item
from npusim.traces.kernel import CoreEvents, Events, KernelResult

from .bandwidth import SharedMemory
from .energy import Activity, energy_of
from .findings import CheckError
from .l2 import L2, Misses, Traffic, hbm_efficiency
from .pipes import CoreRun, CoreWork, CrossFlags, Meeting
from .prices import Prices
from .reuse import lost_shares

Tensors = tuple[tuple[tuple[str, ...], int], ...]  # each one's names in the code, and its size


class _Timed(NamedTuple):
    traffic: list[Traffic]
    results: dict[Misses, KernelResult]


_timed: WeakKeyDictionary[Code, dict[tuple[Chip, Tensors], _Timed]] = WeakKeyDictionary()


def require_steps(program: Listing) -> None:
    for code in (kernel.code for kernel in program.kernels):
        for what, count, most in (
            ("tiles", code.tiles, limits.TILES_PER_CORE),
            ("mmads", code.mmads, limits.MMADS_PER_CORE),
        ):
            if count > most:
                raise ArgumentError(
                    f"{code.name} would take {count:,} {what} on a core; the limit is {most:,}. "
                    "Use a smaller batch, larger buffers or another route"
                )


def time_program(
    program: Listing, chip: Chip, warm: bool, kernel_done: Callable[[], None]
) -> list[KernelResult]:
    l2 = L2(chip.l2.size)
    if warm:  # an allocator hands out recently used memory, so the outputs' lines are there too
        names = (name for name in (*program.input_names, *program.output_names) if name)
        l2.preload({name: program.tensors[name].nbytes for name in names})
    timer, results = Timer(chip), []
    for kernel, _, dead in lifetimes(program):
        results.append(timer.time(kernel, program.tensors, l2))
        for name in dead:
            l2.drop(name)
        kernel_done()
    return results


class Timer:
    """Times kernels on a chip. One that misses L2 as it did before is not played again."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._work = lru_cache(maxsize=64)(partial(KernelWork, chip))
        self._replays: dict[object, Callable[[], Events]] = {}

    def traffic(self, kernel: Kernel, specs: Mapping[str, TensorSpec]) -> dict[str, Traffic]:
        """By the program's names for the tensors."""
        names, tensors = _tensors(kernel, specs)
        return dict(zip(names, self._known(kernel.code, tensors).traffic, strict=True))

    def _known(self, code: Code, tensors: Tensors) -> _Timed:
        known = _timed.setdefault(code, {})
        if (self.chip, tensors) not in known:
            known[self.chip, tensors] = _Timed(self._work(code, tensors).traffic, {})
        return known[self.chip, tensors]

    def time(self, kernel: Kernel, specs: Mapping[str, TensorSpec], l2: L2) -> KernelResult:
        code, (names, tensors) = kernel.code, _tensors(kernel, specs)
        traffic, results = self._known(code, tensors)
        misses = l2.serve(dict(zip(names, traffic, strict=True)))
        if misses not in results:
            results[misses] = KernelRun(self._work(code, tensors), misses).summary()
        replay = partial(_events, self.chip, code, tensors, misses)
        events = self._replays.setdefault((code, tensors, misses), replay)
        return replace(
            results[misses], layer=kernel.layer, phase=kernel.phase, _kernel=kernel, _events=events
        )


def cycles_alone(
    chip: Chip, kernels: Sequence[Kernel], tensors: Mapping[str, TensorSpec], warm: Sequence[str]
) -> int:
    """For lowering, to choose between ways of doing the same work."""
    used = {name: tensors[name] for kernel in kernels for name in kernel.tensors.values()}
    listing = Listing(chip, used, tuple(name for name in warm if name in used), (), tuple(kernels))
    require_steps(listing)
    return sum(result.cycles for result in time_program(listing, chip, True, lambda: None))


def _tensors(kernel: Kernel, specs: Mapping[str, TensorSpec]) -> tuple[list[str], Tensors]:
    aliases = defaultdict(list)
    for local, name in kernel.tensors.items():
        aliases[name].append(local)
    return list(aliases), tuple((tuple(own), specs[name].nbytes) for name, own in aliases.items())


def _events(chip: Chip, code: Code, tensors: Tensors, misses: Misses) -> Events:
    """Per-instruction times are not kept: a trace plays the kernel again."""
    return KernelRun(KernelWork(chip, code, tensors), misses, record=True).events()


class KernelWork:
    """What a kernel's cores do, whatever L2 holds when it starts."""

    def __init__(self, chip: Chip, code: Code, tensors: Tensors) -> None:
        self.chip, self.code, self.groups = chip, code, code.groups()
        self.prices = Prices(chip)
        self.number = {local: at for at, (names, _) in enumerate(tensors) for local in names}
        self.moved: Counter[tuple[str, str]] = Counter()  # bytes by path and tensor
        self.works: list[CoreWork] = []
        firsts: dict[str, Sequence[Item]] = {}
        for group in self.groups:
            items = (code.looped or code.stream)(group[0])
            firsts.setdefault(code.unit_of(group[0]), items)
            self.works.append(CoreWork(items, self.prices))
            self.moved.update({key: n * len(group) for key, n in self.works[-1].moved.items()})
        by_name = {name: self._traffic([name], size) for names, size in tensors for name in names}
        self.traffic = [self._traffic(names, size) for names, size in tensors]
        footprint = sum(use.touched for use in self.traffic)
        if footprint > chip.l2.size:
            lost = self._lost(by_name, firsts.values())
            between = 1 - chip.l2.size / footprint if code.meetings else 0
            for at, (names, size) in enumerate(tensors):
                again = max(sum(by_name[name].touched for name in names) - size, 0) * between
                total = round(sum(lost.get(name, 0) for name in names) + again)
                self.traffic[at] = self.traffic[at]._replace(lost=total)

    def _traffic(self, names: Sequence[str], size: int) -> Traffic:
        moved = [0, 0]
        for (path, tensor), nbytes in self.moved.items():
            moved[_is_write(path)] += nbytes * (tensor in names)
        return Traffic(size, *moved)

    def _lost(
        self, uses: Mapping[str, Traffic], streams: Iterable[Sequence[Item]]
    ) -> dict[str, float]:
        spare = {name: use.read + use.written - use.touched for name, use in uses.items()}
        if not self.chip.l2.size:
            return {name: max(use.read, use.written) - use.touched for name, use in uses.items()}
        lost: dict[str, float] = {}
        touched = {name: use.touched for name, use in uses.items()}
        for items in streams if any(spare.values()) else ():
            for name, share in lost_shares(items, self.prices, touched, self.chip.l2.size).items():
                lost[name] = min(lost.get(name, 0) + share * touched[name], spare[name])
        return lost


def _is_write(path: str) -> bool:
    return path.endswith(">gm")


class KernelRun:
    def __init__(self, work: KernelWork, misses: Misses, record: bool = False) -> None:
        code, chip = self.code, self.chip = work.code, work.chip
        self.work, self.misses, self.groups = work, misses, work.groups
        self.launch = round(launch_cycles(chip, code.unit, code.cores // (1 + code.vectors)))
        self.hbm_read, self.hbm_written = sum(misses.fetched), misses.written_back
        efficiency = hbm_efficiency(chip, self.hbm_read, self.hbm_written)
        self.hbm_rate = per_cycle(chip, chip.hbm.bandwidth) * efficiency
        self.memory = SharedMemory(simpy.Environment(), record)
        demand, meeting = cache(self._demand), Meeting(len(work.works))
        cross = CrossFlags(code, self.memory.env)
        self.runs = [
            CoreRun(own, group, self.memory, demand, meeting, cross, record)
            for group, own in zip(self.groups, work.works, strict=True)
        ]
        self.memory.env.run()
        if any(run.end is None for run in self.runs):
            raise CheckError(f"deadlock: {code.name} waits for a flag that is never set")

    def _demand(self, cost: Cost) -> tuple[int, float, float]:
        """Each transfer has its tensor's mean share of misses."""
        chip, traffic, write = self.chip, self.work.traffic, _is_write(cost.path)
        number, written = self.work.number[cost.tensor], sum(use.written for use in traffic)
        by_writes = min(self.hbm_written, written)  # the rest of the dirty lines make way for reads
        if write:
            fetched, to_hbm = 0.0, by_writes / written
        else:
            fetched = self.misses.fetched[number] / traffic[number].read
            to_hbm = fetched * (1 + (self.hbm_written - by_writes) / max(self.hbm_read, 1))
        cycles = cost.cycles + fetched * chip.hbm.latency_ns * chip.clock_mhz / 1000
        if cost.path.startswith("gm>l"):
            cycles = max(cycles, cost.nbytes * fetched / chip.hbm.cube_core_rate)
        alone = ceil(cycles - 1e-6) or 1
        l2_rate = per_cycle(chip, chip.l2.write_bandwidth if write else chip.l2.read_bandwidth)
        return (
            alone,
            cost.nbytes * to_hbm / self.hbm_rate / alone,
            cost.wire_bytes / l2_rate / alone,
        )

    def summary(self) -> KernelResult:
        code, runs = self.code, self.runs
        busy, waiting = self._pipes()
        paths: Counter[str] = Counter()
        for (path, _), nbytes in self.work.moved.items():
            paths[path] += nbytes
        cycles = self.launch + max(run.end or 0 for run in runs)
        issued = sum(run.work.macs * run.cores for run in runs)
        useful = sum(run.work.useful_macs * run.cores for run in runs)
        read = sum(traffic.read for traffic in self.work.traffic)
        activity, hbm_bytes = self._activity(), round(self.hbm_read + self.hbm_written)
        return KernelResult(
            name=code.name,
            layer="",
            unit=code.unit,
            cores=code.cores,
            cycles=cycles,
            time_us=cycles / self.chip.clock_mhz,
            macs=useful if code.macs is None else code.macs,
            busy=busy,
            waiting=waiting,
            bytes=dict(sorted(paths.items())),
            hbm_bytes=hbm_bytes,
            l2_hit_rate=max(0.0, 1 - self.hbm_read / read) if read else 1.0,
            tiling=dict(code.tiling),
            launch_cycles=self.launch,
            energy=energy_of(self.chip, activity, hbm_bytes, cycles / self.chip.clock_mhz),
            _activity=activity,
            _setup_cycles=max(run.work.setup for run in runs),
            _issued_macs=issued,
            _hbm_cycles=(self.hbm_read + self.hbm_written) / self.hbm_rate,
            _mean_core_cycles=sum((run.end or 0) * run.cores for run in runs) / code.cores,
        )

    def _pipes(self) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
        """Means over the cores. In a mix kernel, over the kind on which the pipe is busier."""
        kinds: dict[str, list[CoreRun]] = defaultdict(list)
        for run in self.runs:
            kinds[self.code.unit_of(run.core)].append(run)
        waits = {run: run.waiting() for run in self.runs}
        means = [(_mean(runs, lambda run: run.busy), runs) for runs in kinds.values()]
        busy, waiting = {}, {}
        for pipe in PIPES:
            busy[pipe], runs = max(((own[pipe], runs) for own, runs in means), key=itemgetter(0))
            causes = _mean(runs, lambda run, pipe=pipe: waits[run][pipe])  # type: ignore[misc]
            waiting[pipe] = {cause: cycles for cause, cycles in sorted(causes.items()) if cycles}
        return busy, {pipe: causes for pipe, causes in waiting.items() if causes}

    def _activity(self) -> Activity:
        """What the instructions of all the cores did."""
        counts: Counter[int] = Counter()
        for run in self.runs:
            counts.update({place: n * run.cores for place, n in enumerate(run.work.counts)})
        done: Counter[tuple[str, str]] = Counter()
        for place, count in counts.items():
            instruction = self.work.prices.samples[place]
            for memory, nbytes in instruction.traffic():
                done["bytes", memory] += nbytes * count
            dtype, operations = instruction.operations()
            done[instruction.pipe, dtype] += (
                self.work.prices.list[place].cost.macs or operations
            ) * count
        return dict(+done)

    def events(self) -> Events:
        cores = [
            self._core_events(group, run) for group, run in zip(self.groups, self.runs, strict=True)
        ]
        load = [(self.launch + at, share * self.hbm_rate) for at, share in self.memory.hbm_load]
        return Events(cores, load)

    def _core_events(self, group: Sequence[int], run: CoreRun) -> CoreEvents:
        stream = self.code.stream(group[0])
        logs = dict(zip(PIPES, map(iter, run.times), strict=True))
        times = [next(logs[instruction.pipe]) for instruction in stream]
        start, end = np.array(times, np.int64).reshape(-1, 2).T + self.launch
        issuing = [(self.launch + at, self.launch + at + n) for at, n in run.issuing if n]
        return CoreEvents(tuple(group), self.code.unit_of(group[0]), stream, start, end, issuing)


def _mean(runs: Sequence[CoreRun], of: Callable[[CoreRun], Mapping[str, int]]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for run in runs:
        totals.update({key: cycles * run.cores for key, cycles in of(run).items()})
    cores = sum(run.cores for run in runs)
    return {key: cycles / cores for key, cycles in totals.items()}
