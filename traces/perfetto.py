"""Chrome/Perfetto JSON: each rank's tracks, a process for each core, a thread for each pipe."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError, shown, unknown
from npusim.base.files import PathLike, replacing
from npusim.isa.code import Code
from npusim.isa.disassembler import instruction_text
from npusim.isa.instructions import (
    PIPES,
    CrossFlag,
    Flag,
    Instruction,
    SetCrossFlag,
    SetFlag,
    WaitCrossFlag,
    WaitFlag,
)

from .budget import allowance
from .kernel import CoreEvents, Events, KernelResult, events, launched, replays
from .record import Record, busiest_rank
from .tracks import Tracks, event

VERSION = 1
BUDGET_BYTES = 46_000_000
_SAMPLE_BYTES = 100  # of a counter's sample


def save_trace(result: Record, path: PathLike, full: Iterable[str] | bool) -> None:
    layers = dict.fromkeys(kernel.layer for kernel in result._schedule.listed)
    if not isinstance(full, bool | Iterable):
        raise ArgumentError(f"full is {shown(full)}, but must be layer names, or True for all")
    chosen = (
        set(layers if full else ())
        if isinstance(full, bool)
        else {full}
        if isinstance(full, str)
        else set(full)
    )
    for name in chosen - set(layers):
        raise unknown("layer", name, layers)
    trace = _Trace(result, chosen)
    with replacing(path) as temporary, temporary.open("w", encoding="ascii") as file:
        file.write('{"displayTimeUnit":"ns","traceEvents":[\n')
        lines = trace.events()
        file.write(next(lines))
        while some := list(islice(lines, 4096)):
            file.write(",\n" + ",\n".join(some))
        about = {
            "version": VERSION,
            "chip": result.chip.name,
            "left_out": trace.left_out(),
            "not_simulated": dict(result.skipped),
        }
        file.write(f'\n],"otherData":{json.dumps(about)}}}\n')


def _core_bytes(group: CoreEvents) -> int:
    """An upper estimate, from one instruction of each kind."""
    samples = dict(zip(group.kinds, group.stream, strict=True))
    sizes = {
        kind: 350
        if isinstance(x, CrossFlag)
        else 250
        if isinstance(x, Flag)
        else 190 + len(instruction_text(x, {}))
        for kind, x in samples.items()
    }
    return 200 + sum(map(sizes.__getitem__, group.kinds))


def _arguments(x: Instruction, tensors: Mapping[str, str]) -> str:
    if isinstance(x, (Flag, CrossFlag)):
        return f'"id":{x.id}'
    return f'"text":{json.dumps(instruction_text(x, tensors))}'


class _Trace:
    def __init__(self, result: Record, chosen: set[str]) -> None:
        self.result, self.chosen, self.mhz = result, chosen, result.chip.clock_mhz
        self.tracks, self.kernels = Tracks(result), busiest_rank(result)  # whose cores are shown
        distinct, self.which = replays(self.kernels)
        self.recorded = [events(kernel) for kernel in distinct]
        self._bytes = {g: _core_bytes(g) for r in self.recorded for g in r.groups}
        self.sizes = [
            sum(self._bytes[g] * len(g.cores) for g in r.groups) + _SAMPLE_BYTES * len(r.hbm_load)
            for r in self.recorded
        ]
        self.allowance = self._allowance()
        self.cut = 0
        self._flows = self.tracks.flows
        self._texts: dict[Instruction, str] = {}
        # By core, kind and flag: the cycle and the place in the trace of each cross-core flag.
        self._crossings: dict[tuple[int, type, Any], list[tuple[int, str]]] = defaultdict(list)

    def _allowance(self) -> float:
        """The most bytes that any one kernel may take, for all to fit the budget."""
        sizes = (
            self.sizes[i]
            for i, k in zip(self.which, self.kernels, strict=True)
            if k.layer not in self.chosen
        )
        return allowance(sizes, BUDGET_BYTES - self.tracks.nbytes)

    def left_out(self) -> str:
        cut = (
            f"{self.cut} of {len(self.kernels)} kernels are left out in part, to stay "
            "under 50 MB: each shows its slowest core only, as far as its `shown` says. "
            "Ask for layers in full with full=[...] or --full."
        )
        return " ".join(filter(None, (cut if self.cut else "", self.tracks.left_out())))

    def events(self) -> Iterator[str]:
        yield from self.tracks.overview()
        for kernel, index in zip(self.kernels, self.which, strict=True):
            whole = kernel.layer in self.chosen or self.sizes[index] <= self.allowance
            whole &= self.recorded[index].shortened == 1
            if kernel.cores:
                yield from self._kernel(kernel, kernel._start, self.recorded[index], whole)
            else:
                yield from self.tracks.kernel(kernel, "all")
        for kernel in self.result._schedule.shown:
            if kernel.rank != self.kernels[0].rank:
                yield from self.tracks.kernel(
                    kernel, f"the cores are rank {self.kernels[0].rank}'s"
                )
        if note := self.left_out():
            yield event(ph="i", s="g", pid=0, tid=0, ts=0, name="left out", args={"note": note})

    def _kernel(
        self, kernel: KernelResult, origin: int, recorded: Events, whole: bool
    ) -> Iterator[str]:
        code, slowest, load = launched(kernel).code, recorded.slowest, recorded.hbm_load
        most = {group.cores: len(group.stream) for group in slowest}
        shown = "all"
        if not whole:
            self.cut += 1
            share = min(1, 0.95 * self.allowance / sum(map(self._bytes.__getitem__, slowest)))
            most = {cores: int(count * share) for cores, count in most.items()}
            load = [(0, kernel.hbm_bytes / kernel.cycles)]
            shown = "; ".join(
                f"core {group.cores[0]}: {most[group.cores]} of {len(group.stream)} instructions"
                for group in slowest
            )
            shown += " in a sample of its loops" * (recorded.shortened != 1)
        yield from self.tracks.kernel(kernel, shown)
        counter = f'"ph":"C","pid":{self.tracks.pid(kernel.rank)},"name":"HBM bandwidth"'
        for at, rate in [*load, (kernel.cycles, 0)]:
            ts, gbps = round((origin + at) / self.mhz, 7), round(rate * self.mhz / 1000, 3)
            yield f'{{{counter},"ts":{ts},"args":{{"GB/s":{gbps}}}}}'
        self._texts.clear()
        self._crossings.clear()
        for group in recorded.groups if whole else [g for g in slowest if most[g.cores]]:
            for core in group.cores if whole else group.cores[:1]:
                stream = group.stream if core == group.cores[0] else code.stream(core)
                yield from self._core(
                    kernel, origin, core, group, stream if whole else stream[: most[group.cores]]
                )
        yield from self._cross_arrows(code)

    def _cross_arrows(self, code: Code) -> Iterator[str]:
        """To each wait for other cores, from the last of the sets that it needed."""
        for (core, kind, flag), waits in list(self._crossings.items()):
            senders = code.senders(core, flag[0]) if kind is WaitCrossFlag else ()
            sets = [self._crossings[sender, SetCrossFlag, flag] for sender in senders]
            for (_, end), *starts in zip(waits, *filter(None, sets), strict=False):
                if starts:
                    flow = f'"cat":"flag","name":"cross flag","id":{next(self._flows)}'
                    yield f'{{"ph":"s",{max(starts)[1]},{flow}}}'
                    yield f'{{"ph":"f","bp":"e",{end},{flow}}}'

    def _core(
        self,
        kernel: KernelResult,
        origin: int,
        core: int,
        group: CoreEvents,
        stream: Sequence[Instruction],
    ) -> Iterator[str]:
        chip = self.result.chip
        unit = "" if "coupled" in chip.features else group.unit + " "
        number = launched(kernel).code.number_of(core)
        pid = 1 + number + (chip.cube.cores if unit == "vector " else 0)
        tids = {
            pipe: pid * 10 + PIPES.index(pipe)
            for pipe in ("scalar", *(x.pipe for x in dict.fromkeys(stream)))
        }
        for pipe, tid in tids.items():
            yield from self.tracks.names(pid, tid, f"{unit}core {number}", pipe)

        seats = {pipe: f'"pid":{pid},"tid":{tid}' for pipe, tid in tids.items()}
        heads = {pipe: f'{{"ph":"X",{seat},"cat":"{pipe}","name":' for pipe, seat in seats.items()}
        start, end = origin + np.array(group.issuing[: len(stream)], int).reshape(-1, 2).T
        for cycles, ts, dur in zip(
            (end - start).tolist(), *self.tracks.times(start, end), strict=True
        ):
            yield f'{heads["scalar"]}"issue","ts":{ts},"dur":{dur},"args":{{"cycles":{cycles}}}}}'

        start, end = origin + group.start[: len(stream)], origin + group.end[: len(stream)]
        flags = {kind for kind in set(map(type, stream)) if issubclass(kind, (Flag, CrossFlag))}
        is_flag = [type(x) in flags for x in stream]
        start = np.where(is_flag, end, start)  # an instant: the time spent waiting is not busy
        times = zip((end - start).tolist(), *self.tracks.times(start, end), strict=True)
        arrows, tensors = self._arrows(stream), launched(kernel).tensors
        for place, (x, (cycles, ts, dur)) in enumerate(zip(stream, times, strict=True)):
            if x not in self._texts:
                self._texts[x] = _arguments(x, tensors)
            args, at = f'"args":{{"cycles":{cycles},{self._texts[x]}}}', f'"ts":{ts}'
            yield f'{heads[x.pipe]}"{x.mnemonic}",{at},"dur":{dur},{args}}}'
            if place in arrows:
                phase = '"ph":"s"' if type(x) is SetFlag else '"ph":"f","bp":"e"'
                flow = f'"cat":"flag","name":"flag","id":{arrows[place]}'
                yield f"{{{phase},{seats[x.pipe]},{at},{flow}}}"
            elif is_flag[place] and isinstance(x, CrossFlag):
                self._crossings[core, type(x), x.key].append((end[place], f"{seats[x.pipe]},{at}"))

    def _arrows(self, stream: Sequence[Instruction]) -> dict[int, int]:
        """The flow id of each flag instruction whose partner is in the stream too."""
        sets: dict[object, deque[int]] = defaultdict(deque)
        for place, x in enumerate(stream):
            if type(x) is SetFlag:
                sets[x.key].append(place)
        arrows = {}
        for place, x in enumerate(stream):
            if type(x) is WaitFlag and sets[x.key]:
                arrows[place] = arrows[sets[x.key].popleft()] = next(self._flows)
        return arrows
