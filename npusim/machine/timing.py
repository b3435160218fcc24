"""The time: kernels one after another, each on SimPy with one core for each group of like cores."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from math import ceil
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import simpy

from npusim.base import limits
from npusim.base.errors import ArgumentError
from npusim.isa.chip import Chip, launch_cycles, per_cycle
from npusim.isa.code import Code, Kernel, Listing, lifetimes
from npusim.isa.instructions import PIPES, Cost
from npusim.isa.spec import TensorSpec
from npusim.traces.kernel import CoreEvents, Events, KernelResult

from .bandwidth import SharedMemory
from .findings import CheckError
from .l2 import L2, Traffic, hbm_efficiency, miss_rates
from .pipes import CoreRun, CoreWork, CrossFlags, Meeting, Prices

# For each tensor: its names in the code, its size, and its bytes in L2.
Residency = tuple[tuple[tuple[str, ...], int, int], ...]
_RESIDENCY_STEPS = 64  # shares of a tensor in L2 that are told apart, so that timings can be reused
_timed: WeakKeyDictionary[Code, dict[Any, tuple[KernelResult, dict[str, Traffic]]]] = (
    WeakKeyDictionary()
)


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
    sizes = {name: spec.nbytes for name, spec in program.tensors.items()}
    l2 = L2(chip.l2.size)
    if warm:  # an allocator hands out recently used memory, so the outputs' lines are there too
        l2.preload(
            {name: sizes[name] for name in (*program.input_names, *program.output_names) if name}
        )
    results = []
    replays: dict[tuple[Code, Residency], Callable[[], Events]] = {}
    for kernel, _, dead in lifetimes(program):
        names = kernel.tensors
        held = _residency(names, sizes, l2)
        known = _timed.setdefault(kernel.code, {})
        if (chip, held) not in known:
            run = KernelRun(kernel.code, chip, held)
            known[chip, held] = run.summary(), run.traffic
        result, traffic = known[chip, held]
        l2.touch({names[n]: min(t.size, t.read + t.written) for n, t in traffic.items()})
        for name in dead:
            l2.drop(name)
        events = replays.setdefault((kernel.code, held), partial(_events, kernel.code, chip, held))
        results.append(
            replace(result, layer=kernel.layer, phase=kernel.phase, _kernel=kernel, _events=events)
        )
        kernel_done()
    return results


def cycles_alone(chip: Chip, kernels: Sequence[Kernel], tensors: Mapping[str, TensorSpec]) -> int:
    """For lowering, to choose between ways of doing the same work."""
    used = {name: tensors[name] for kernel in kernels for name in kernel.tensors.values()}
    listing = Listing(chip, used, (), (), tuple(kernels))
    require_steps(listing)
    return sum(result.cycles for result in time_program(listing, chip, False, lambda: None))


def _residency(names: Mapping[str, str], sizes: Mapping[str, int], l2: L2) -> Residency:
    aliases = defaultdict(list)
    for local, name in names.items():
        aliases[name].append(local)
    held = []
    for name, local_names in aliases.items():
        steps = round(_RESIDENCY_STEPS * l2.resident.get(name, 0) / max(sizes[name], 1))
        held.append((tuple(local_names), sizes[name], sizes[name] * steps // _RESIDENCY_STEPS))
    return tuple(held)


def _events(code: Code, chip: Chip, held: Residency) -> Events:
    """Per-instruction times are not kept: a trace plays the kernel again."""
    return KernelRun(code, chip, held, record=True).events()


class KernelRun:
    def __init__(self, code: Code, chip: Chip, held: Residency, record: bool = False) -> None:
        self.code, self.chip = code, chip
        self.groups = code.groups()
        self.launch = round(launch_cycles(chip, code.unit, code.cores // (1 + code.vectors)))
        self.prices = Prices(chip)
        self.tensor = {local: names[0] for names, _, _ in held for local in names}
        works = [CoreWork(code, group[0], self.prices) for group in self.groups]
        self.moved: Counter[tuple[str, str]] = Counter()
        for group, work in zip(self.groups, works, strict=True):
            self.moved.update({key: nbytes * len(group) for key, nbytes in work.moved.items()})
        self.traffic = {
            name: Traffic(size, self._bytes(name, False), self._bytes(name, True))
            for (name, *_), size, _ in held
        }
        self.misses = miss_rates(
            chip, self.traffic, {names[0]: nbytes for names, _, nbytes in held}
        )
        self.hbm_read, self.hbm_written = (
            sum(
                self._bytes(name, write) * rate
                for (name, w), rate in self.misses.items()
                if w == write
            )
            for write in (False, True)
        )
        efficiency = hbm_efficiency(chip, self.hbm_read, self.hbm_written)
        self.hbm_rate = per_cycle(chip, chip.hbm.bandwidth) * efficiency
        self.memory = SharedMemory(simpy.Environment(), record)
        demand, meeting = cache(self._demand), Meeting(len(works))
        cross = CrossFlags(code, self.memory.env)
        self.runs = [
            CoreRun(work, group, self.memory, demand, meeting, cross, record)
            for group, work in zip(self.groups, works, strict=True)
        ]
        self.memory.env.run()
        if any(run.end is None for run in self.runs):
            raise CheckError(f"deadlock: {code.name} waits for a flag that is never set")

    def _bytes(self, name: str, write: bool) -> int:
        return sum(
            n
            for (path, t), n in self.moved.items()
            if self.tensor.get(t) == name and path.endswith("gm") == write
        )

    def _demand(self, cost: Cost) -> tuple[int, float, float]:
        chip, write = self.chip, cost.path.endswith("gm")
        missed, cycles = cost.nbytes * self.misses[self.tensor[cost.tensor], write], cost.cycles
        if cost.path.startswith("gm>l"):
            cycles = max(cycles, missed / chip.hbm.cube_core_rate)
        alone = ceil(cycles - 1e-6) or 1
        l2_rate = per_cycle(chip, chip.l2.write_bandwidth if write else chip.l2.read_bandwidth)
        return alone, missed / self.hbm_rate / alone, cost.wire_bytes / l2_rate / alone

    def summary(self) -> KernelResult:
        code, runs = self.code, self.runs
        busy, waiting = self._pipes()
        paths: Counter[str] = Counter()
        for (path, _), nbytes in self.moved.items():
            paths[path] += nbytes
        cycles = self.launch + max(run.end or 0 for run in runs)
        issued = sum(run.work.macs * run.cores for run in runs)
        useful = sum(run.work.useful_macs * run.cores for run in runs)
        read = sum(traffic.read for traffic in self.traffic.values())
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
            hbm_bytes=round(self.hbm_read + self.hbm_written),
            l2_hit_rate=max(0.0, 1 - self.hbm_read / read) if read else 1.0,
            tiling=dict(code.tiling),
            launch_cycles=self.launch,
            _activity=self._activity(),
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
        busy, waiting = {}, {}
        for pipe in PIPES:
            means = [(_mean(runs, lambda run: run.busy)[pipe], runs) for runs in kinds.values()]
            busy[pipe], runs = max(means, key=lambda mean: mean[0])
            causes = _mean(runs, lambda run, pipe=pipe: waits[run][pipe])  # type: ignore[misc]
            waiting[pipe] = {cause: cycles for cause, cycles in sorted(causes.items()) if cycles}
        return busy, {pipe: causes for pipe, causes in waiting.items() if causes}

    def _activity(self) -> dict[tuple[str, str], int]:
        """("bytes", memory) and (pipe, type): what the instructions of all the cores did."""
        counts: Counter[int] = Counter()
        for run in self.runs:
            counts.update({place: n * run.cores for place, n in enumerate(run.work.counts)})
        done: Counter[tuple[str, str]] = Counter()
        for place, count in counts.items():
            instruction = self.prices.samples[place]
            for memory, nbytes in instruction.traffic():
                done["bytes", memory] += nbytes * count
            dtype, operations = instruction.operations()
            done[instruction.pipe, dtype] += operations * count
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
