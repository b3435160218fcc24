"""The Perfetto tracks above the cores: a process for each distinct rank, with its streams."""

import json
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from math import inf
from typing import Any

import numpy as np

from npusim.isa.dtypes import Array
from npusim.isa.links import STREAMS
from npusim.isa.sections import Section

from .chips import chip_label
from .kernel import COMPUTE, KernelResult, launched
from .record import Record, spans
from .schedule import Pass

_THREADS = ("kernels", "phases", "layers", "passes", "host", *STREAMS)
_RANKS_FROM = 10_000  # the process ids below are rank 0 and the cores
_MOST_PASSES = 40_000
_KERNEL_BYTES = 800  # of its slices and counters, without the names
_PASS_BYTES = 300


def event(**fields: Any) -> str:
    return json.dumps(fields, separators=(",", ":"))


class Tracks:
    def __init__(self, result: Record) -> None:
        self._result, self._mhz = result, result.chip.clock_mhz
        self.flows = count(1)
        self._named: set[tuple[int, int]] = set()
        self._stops: dict[tuple[int, int], float] = {}  # where the slices that end at a cycle do
        self._passes = sorted(result._schedule.passes, key=lambda own: own.start)[:_MOST_PASSES]
        self._computing = {
            (p.section, p.micro_batch): p for p in self._passes if p.stream == COMPUTE
        }

    @property
    def nbytes(self) -> int:
        """An upper estimate."""
        names = (2 * kernel.layer + kernel.name for kernel in self._result._schedule.shown)
        each = _KERNEL_BYTES + 300 * bool(self._result.chip.host.op_us)
        return sum(each + len(json.dumps(name)) for name in names) + _PASS_BYTES * len(self._passes)

    def left_out(self) -> str:
        schedule, notes = self._result._schedule, []
        if len(schedule.shown) < schedule.count:
            notes.append(
                "Of the micro-batches between the first and the last, one shows its kernels."
            )
        if len(self._passes) < len(schedule.passes):
            notes.append(f"Only the first {_MOST_PASSES:,} passes and sends are drawn.")
        return " ".join(notes)

    def names(self, pid: int, tid: int, process: str, thread: str) -> Iterator[str]:
        if (pid, -1) not in self._named:
            place = pid - 2 * _RANKS_FROM if pid >= _RANKS_FROM else pid or -_RANKS_FROM
            yield event(ph="M", pid=pid, name="process_name", args={"name": process})
            yield event(ph="M", pid=pid, name="process_sort_index", args={"sort_index": place})
        if (pid, tid) not in self._named:
            yield event(ph="M", pid=pid, tid=tid, name="thread_name", args={"name": thread})
        self._named |= {(pid, -1), (pid, tid)}

    def times(self, start: Array, end: Array) -> tuple[list[float], list[float]]:
        """Viewers round ts and dur to nanoseconds apart; that must not make neighbours overlap."""
        ts, stop = start / self._mhz, end / self._mhz
        room = np.rint(stop * 1000) - np.rint(ts * 1000)
        return ts.round(7).tolist(), np.minimum(stop - ts, (room + 0.499) / 1000).round(7).tolist()

    def pid(self, rank: int) -> int:
        return rank and _RANKS_FROM + rank // self._result._schedule.width

    def _seat(self, rank: int, thread: str) -> dict[str, int]:
        thread = "kernels" if thread == COMPUTE else thread
        return {"pid": self.pid(rank), "tid": 10 * self.pid(rank) + _THREADS.index(thread)}

    def _thread(self, rank: int, thread: str) -> Iterator[str]:
        process, seat = chip_label(self._result.chip), self._seat(rank, thread)
        if (seat["pid"], seat["tid"]) not in self._named:
            if (width := self._result._schedule.width) > 1:
                process = f"rank {rank}, for {width:,} x {process}"
            elif self._result.chips > 1:
                process = f"rank {rank}: {process}"
            yield from self.names(seat["pid"], seat["tid"], process, _THREADS[seat["tid"] % 10])

    def _slice(
        self, rank: int, thread: str, start: float, end: float, **about: Any
    ) -> Iterator[str]:
        """It never reaches past a phase or a layer that ends at the same cycle."""
        yield from self._thread(rank, thread)
        stop = rank, round(end)
        (ts,), (dur,) = self.times(np.array([round(start)]), np.array([round(end)]))
        if ts + dur > self._stops.get(stop, inf):
            dur = max(round(self._stops[stop] - ts - 1e-7, 7), 0.0)
        self._stops[stop] = ts + dur
        yield event(ph="X", **self._seat(rank, thread), ts=ts, dur=dur, **{"args": {}} | about)

    def _counter(self, rank: int, name: str, cycle: float, **args: float) -> str:
        return event(
            ph="C", pid=self.pid(rank), name=name, ts=round(cycle / self._mhz, 7), args=args
        )

    def overview(self) -> Iterator[str]:
        """All but the kernels themselves."""
        schedule = self._result._schedule
        yield from self._thread(0, COMPUTE)
        yield from self._all_passes(is_folded=len(schedule.shown) < schedule.count)
        for rank, group in groupby(schedule.shown, lambda kernel: kernel.rank):
            kernels = list(group)
            for key in ("phase", "layer"):
                for name, start, end in spans(kernels, key):
                    yield from self._slice(rank, f"{key}s", start, end, cat=key, name=name)
            for kernel in kernels if self._result.peak_hbm_bytes else ():
                held = round(kernel._held / 2**20, 3)
                yield self._counter(rank, "HBM in use", kernel._start, MiB=held)
            if self._result.chip.host.op_us:
                yield from self._host(rank, kernels)

    def _all_passes(self, is_folded: bool) -> Iterator[str]:
        shown = set()  # a pattern's first repeat is among the kernels
        for own in self._passes:
            at = own.start, own.end
            if own.stream == COMPUTE:
                args = {"micro-batch": own.micro_batch, "chunk": own.section.chunk}
                yield from self._slice(
                    own.rank, "passes", *at, cat="pass", name=own.label, args=args
                )
            elif is_folded and own.pattern in shown:
                yield from self._slice(own.rank, own.stream, *at, cat="kernel", name="Send")
                yield from self._arrow(
                    own.rank, own.stream, own.section, own.micro_batch, own.start
                )
            shown.add(own.pattern)

    def _arrow(
        self, rank: int, stream: str, section: Section, micro_batch: int, start: float
    ) -> Iterator[str]:
        """From a send to the pass that starts from it."""
        chunk = section.chunk + (1 if section.name == "forward" else -1)
        target: Pass | None = self._computing.get((Section(section.name, chunk), micro_batch))
        if target:
            flow = {"cat": "send", "name": "send", "id": next(self.flows)}
            begun, taken = (round(round(at) / self._mhz, 7) for at in (start, target.start))
            yield event(ph="s", **self._seat(rank, stream), ts=begun, **flow)
            yield event(ph="f", bp="e", **self._seat(target.rank, "passes"), ts=taken, **flow)

    def _host(self, rank: int, kernels: Sequence[KernelResult]) -> Iterator[str]:
        """Each op as it is launched, and how many then wait for the device."""
        op_cycles = self._result.chip.host.op_us * self._mhz
        ops = {round(kernel._launched / op_cycles): kernel for kernel in reversed(kernels)}
        last = max(ops)
        for number, kernel in sorted(ops.items()):
            at, args = ((number - 1) * op_cycles, number * op_cycles), {"layer": kernel.layer}
            yield from self._slice(rank, "host", *at, cat="launch", name=kernel.name, args=args)
        for number, kernel in sorted(ops.items(), key=lambda op: op[1]._start):
            launches = min(int((kernel._start + 0.5) // op_cycles), last)
            yield self._counter(rank, "host's queue", kernel._start, ops=max(launches - number, 0))

    def kernel(self, kernel: KernelResult, shown: str) -> Iterator[str]:
        args = {
            "layer": kernel.layer,
            "cores": kernel.cores,
            "cycles": kernel.cycles,
            "bound": kernel.bound,
            "shown": shown,
        }
        rank, at = kernel.rank, (kernel._start, kernel._start + kernel.cycles)
        yield from self._slice(rank, kernel.stream, *at, cat="kernel", name=kernel.name, args=args)
        if not kernel.cores and kernel.name == "Send":
            section = launched(kernel).section
            yield from self._arrow(rank, kernel.stream, section, kernel.micro_batch, kernel._start)
