"""One kernel in time, on SimPy, with one core for each group of equivalent cores."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from math import ceil
from operator import itemgetter
from typing import Any

import numpy as np
import simpy

from npusim.isa.chip import Chip, launch_cycles, per_cycle
from npusim.isa.code import Code, firsts_of
from npusim.isa.instructions import PIPES, Cost
from npusim.isa.instructions.base import Path
from npusim.isa.stream import Item, unrolled
from npusim.traces.kernel import CoreEvents, Events, KernelResult

from .bandwidth import SharedMemory
from .cursor import Team
from .energy import Activity, energy_of
from .findings import CheckError
from .l2 import Misses, Traffic, hbm_efficiency
from .pipes import CoreRun, CrossFlags, Shared, SyncBarrier
from .prices import Prices
from .reuse import reuse_of
from .skipping import Pace
from .work import CoreWork

Tensors = tuple[tuple[tuple[str, ...], int], ...]  # each one's names in the code, and its size


class KernelWork:
    """What a kernel's cores do, whatever L2 holds when it starts. Of its sample, unless `whole`."""

    def __init__(self, chip: Chip, code: Code, tensors: Tensors, whole: bool) -> None:
        self.chip, self.code = chip, code
        self.groups = code.groups if whole else code.sample_groups
        self.stands_for = firsts_of(self.groups)
        self.number = {local: at for at, (names, _) in enumerate(tensors) for local in names}
        self.prices = Prices(chip, self.number)
        self.moved: Counter[tuple[Path, str]] = Counter()  # bytes by path and tensor
        self.works: list[CoreWork] = []
        firsts: dict[str, tuple[int, Sequence[Item]]] = {}
        for group in self.groups:
            items = code.items(group[0]) if whole else code.sample(group[0])
            firsts.setdefault(code.unit_of(group[0]), (group[0], items))
            self.works.append(CoreWork(items, self.prices))
            self.moved.update({key: n * len(group) for key, n in self.works[-1].moved.items()})
        self.whole = whole or not any(work.is_sample for work in self.works)
        by_name = {name: self._traffic([name], size) for names, size in tensors for name in names}
        self.traffic = [self._traffic(names, size) for names, size in tensors]
        footprint = sum(use.touched for use in self.traffic)
        if footprint > chip.l2.size:
            plan, own = code.plan, firsts.values()
            streams = (plan.transfers(core) if plan.is_sampled else items for core, items in own)
            lost = self._lost(by_name, streams)
            between = 1 - chip.l2.size / footprint if code.barriers else 0
            for at, (names, size) in enumerate(tensors):
                again = max(sum(by_name[name].touched for name in names) - size, 0) * between
                total = round(sum(lost.get(name, 0) for name in names) + again)
                self.traffic[at] = self.traffic[at]._replace(lost=total)

    @cached_property
    def activity(self) -> Activity:
        """What the instructions of all the cores do."""
        counts: dict[int, int] = defaultdict(int)
        for group, work in zip(self.groups, self.works, strict=True):
            for place, count in work.counts.items():
                counts[place] += count * len(group)
        done: dict[tuple[str, str], int] = defaultdict(int)
        for place, count in sorted(counts.items()):
            for key, amount in self.prices.list[place].shape.activity:
                done[key] += amount * count
        return {key: count for key, count in done.items() if count}

    def _traffic(self, names: Sequence[str], size: int) -> Traffic:
        moved = [0, 0]
        for (path, tensor), nbytes in self.moved.items():
            moved[path.dst == "gm"] += nbytes * (tensor in names)
        return Traffic(size, *moved)

    def _lost(
        self, uses: Mapping[str, Traffic], streams: Iterable[Sequence[Item]]
    ) -> dict[str, float]:
        spare = {name: use.read + use.written - use.touched for name, use in uses.items()}
        again = {name: max(use.read, use.written) - use.touched for name, use in uses.items()}
        if not self.chip.l2.size:
            return {**again}
        lost, shared = dict.fromkeys(uses, 0.0), 1.0
        touched = {name: use.touched for name, use in uses.items()}
        for items in streams if any(spare.values()) else ():
            reuse = reuse_of(items, self.prices, touched, self.chip.l2.size)
            shared = min(shared, reuse.shared)
            for name, share in reuse.lost.items():
                lost[name] = min(lost[name] + share * touched[name], spare[name])
        return {name: own + (1 - shared) * max(again[name] - own, 0) for name, own in lost.items()}


class _Hbm:
    """A kernel's traffic to HBM, shared out over its transfers."""

    def __init__(self, work: KernelWork, misses: Misses) -> None:
        self.work, self.misses = work, misses
        self.read, self.written = sum(misses.fetched), misses.written_back
        efficiency = hbm_efficiency(work.chip, self.read, self.written)
        self.rate = per_cycle(work.chip, work.chip.hbm.bandwidth) * efficiency

    def demand(self, cost: Cost) -> tuple[int, float, float]:
        """Each transfer has its tensor's mean share of misses."""
        assert cost.path
        chip, traffic, write = self.work.chip, self.work.traffic, cost.path.dst == "gm"
        number, written = self.work.number[cost.tensor], sum(use.written for use in traffic)
        by_writes = min(self.written, written)  # the rest of the dirty lines make way for reads
        if write:
            fetched, to_hbm = 0.0, by_writes / written
        else:
            fetched = self.misses.fetched[number] / traffic[number].read
            to_hbm = fetched * (1 + (self.written - by_writes) / max(self.read, 1))
        cycles = cost.cycles + fetched * chip.hbm.latency_ns * chip.clock_mhz / 1000
        if cost.path.dst in ("l1", "l0a", "l0b"):
            cycles = max(cycles, cost.nbytes * fetched / chip.hbm.cube_core_rate)
        alone = ceil(cycles - 1e-6) or 1
        l2_rate = per_cycle(chip, chip.l2.write_bandwidth if write else chip.l2.read_bandwidth)
        return (
            alone,
            cost.nbytes * to_hbm / self.rate / alone,
            cost.wire_bytes / l2_rate / alone,
        )


class KernelRun:
    def __init__(self, work: KernelWork, misses: Misses, exact: bool, record: bool = False) -> None:
        code = self.code = work.code
        self.chip = work.chip
        self.work, self.groups = work, work.groups
        self.hbm = _Hbm(work, misses)
        self.memory = SharedMemory(simpy.Environment(), record)
        pace = None if exact else Pace(len(work.works))
        shared = Shared(
            self.memory,
            cache(self.hbm.demand),
            SyncBarrier(len(work.works)),
            CrossFlags(code, work.stands_for, self.memory.env),
            pace,
        )
        teams: dict[int, Team] = defaultdict(lambda: Team({}, {}))
        self.runs = [
            CoreRun(own, group, teams[self._team(group[0])], shared, record)
            for group, own in zip(self.groups, work.works, strict=True)
        ]
        for run in self.runs:
            run.start()
        self.memory.env.run()
        if any(run.end is None for run in self.runs):
            raise CheckError(f"deadlock: {code.name} waits for a flag that is never set")
        self.is_recorded = record and not (pace and pace.skipped)

    def _team(self, core: int) -> int:
        """The core that is timed for its cube core."""
        return self.work.stands_for[self.code.group_of(core)[0]]

    def summary(self) -> KernelResult:
        """With its code in L2."""
        code, runs, launch = self.code, self.runs, _launch(self.chip, self.code, cold=False)
        busy, waiting = self._pipes()
        paths: Counter[str] = Counter()
        for (path, _), nbytes in self.work.moved.items():
            paths[str(path)] += nbytes
        cycles = launch + max(run.end or 0 for run in runs)
        issued = sum(run.work.macs * run.cores for run in runs)
        useful = sum(run.work.useful_macs * run.cores for run in runs)
        read = sum(traffic.read for traffic in self.work.traffic)
        activity, hbm_bytes = self.work.activity, round(self.hbm.read + self.hbm.written)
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
            l2_hit_rate=max(0.0, 1 - self.hbm.read / read) if read else 1.0,
            tiling=dict(code.tiling),
            launch_cycles=launch,
            energy=energy_of(self.chip, activity, hbm_bytes, cycles / self.chip.clock_mhz),
            _activity=activity,
            _setup_cycles=max(run.work.setup for run in runs),
            _issued_macs=issued,
            _hbm_cycles=(self.hbm.read + self.hbm.written) / self.hbm.rate,
            _mean_core_cycles=sum((run.end or 0) * run.cores for run in runs) / code.cores,
        )

    def _pipes(self) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
        """Means over the cores. In a mix kernel, over the kind on which the pipe is busier."""
        kinds: dict[str, list[CoreRun]] = defaultdict(list)
        for run in self.runs:
            kinds[self.code.unit_of(run.core)].append(run)
        means = [(_mean(runs, [run.busy for run in runs]), runs) for runs in kinds.values()]
        busy, waiting = {}, {}
        for pipe in PIPES:
            busy[pipe], runs = max(((own[pipe], runs) for own, runs in means), key=itemgetter(0))
            causes = _mean(runs, [run.waiting[pipe] for run in runs])
            waiting[pipe] = {cause: cycles for cause, cycles in sorted(causes.items()) if cycles}
        return busy, {pipe: causes for pipe, causes in waiting.items() if causes}

    def events(self, launch: int, cycles: int) -> Events:
        """Of a run that was recorded, stretched to the `cycles` reported, unless it is a sample."""
        ratio = (cycles - launch) / (max(run.end or 0 for run in self.runs) or 1)
        stretch, shortened = (ratio, 1.0) if self.work.whole else (1.0, ratio)

        def cycle(at: Any) -> Any:
            return launch + np.rint(at * stretch).astype(np.int64)

        cores = []
        for group, run in zip(self.groups, self.runs, strict=True):
            stream = unrolled(run.work.items)
            numbers = {x: PIPES.index(x.pipe) for x in set(stream)}
            pipes = np.fromiter(map(numbers.__getitem__, stream), np.int8, len(stream))
            times = np.empty((len(stream), 2))
            for pipe, log in enumerate(run.times):
                times[pipes == pipe] = np.fromiter(chain.from_iterable(log), float).reshape(-1, 2)
            spans = cycle(np.array([(at, at + n) for at, n in run.issuing if n]).reshape(-1, 2))
            cores.append(
                CoreEvents(
                    cores=tuple(group),
                    unit=self.code.unit_of(group[0]),
                    items=run.work.items,
                    stream=stream,
                    pipes=pipes,
                    start=cycle(times[:, 0]),
                    end=cycle(times[:, 1]),
                    issuing=list(map(tuple, spans.tolist())),
                )
            )
        changes, shares = np.array(self.memory.hbm_load).reshape(-1, 2).T
        load = zip(cycle(changes).tolist(), (shares * self.hbm.rate).tolist(), strict=True)
        return Events(cores, list(load), shortened)


def _launch(chip: Chip, code: Code, cold: bool) -> int:
    cycles: float = launch_cycles(chip, code.unit, code.cores // (1 + code.vectors), cold)
    return round(cycles)


def started_cold(result: KernelResult, chip: Chip, code: Code) -> KernelResult:
    """The same run, after its cores have fetched their code from HBM."""
    return with_launch(result, chip, _launch(chip, code, cold=True))


def with_launch(result: KernelResult, chip: Chip, launch: int) -> KernelResult:
    cycles = result.cycles - result.launch_cycles + launch
    time_us = cycles / chip.clock_mhz
    energy = energy_of(chip, result._activity, result.hbm_bytes, time_us)
    return replace(result, cycles=cycles, time_us=time_us, launch_cycles=launch, energy=energy)


def _mean(runs: Sequence[CoreRun], cycles: Sequence[Mapping[str, int]]) -> dict[str, float]:
    totals: dict[str, int] = defaultdict(int)
    for run, own in zip(runs, cycles, strict=True):
        for key, count in own.items():
            totals[key] += count * run.cores
    cores = sum(run.cores for run in runs)
    return {key: count / cores for key, count in totals.items()}
