"""For the checker: who last read and wrote each part of a memory."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from npusim.isa.dtypes import Array
from npusim.isa.instructions import Instruction
from npusim.isa.memory import Region

Spans = tuple[Array, Array]  # starts and ends
Cells = slice | Array
CorePipe = tuple[int, str]  # a core and one of its pipes
NOTHING: Spans = (np.zeros(0, int), np.zeros(0, int))
_EARLIER: CorePipe = (-1, "")  # stands for all the cores that were walked before


def spans(region: Region) -> Spans:
    start, nbytes, loops = region.merged()
    starts = np.array([start.offset])
    for count, stride in loops:
        if stride:
            starts = (starts[:, None] + np.arange(count) * stride).ravel()
    return starts, starts + nbytes


def fed_back(instruction: Instruction) -> int | None:
    """A byte that one repeat writes and a later one reads, if there is one."""
    repeats = getattr(instruction, "repeats", 1)
    for target in instruction.writes() if repeats > 1 else ():
        for source in instruction.reads():
            low, high = max(source.span[0], target.span[0]), min(source.span[1], target.span[1])
            in_place = source.start.offset == target.start.offset and source[1:] == target[1:]
            if low >= high or in_place or source.start.space != target.start.space:
                continue
            if not all(
                region.loops and region.loops[0][0] == repeats for region in (source, target)
            ):
                continue
            writer = np.full(high - low, repeats)
            places, repeat = _bytes_within(target, low, high)
            writer[places] = repeat
            places, repeat = _bytes_within(source, low, high)
            if (fed := places[writer[places] < repeat]).size:
                return low + int(fed[0])
    return None


def _bytes_within(region: Region, low: int, high: int) -> tuple[Array, Array]:
    """Each byte's place from `low`, and the iteration of the outermost loop that touches it."""
    places = np.array(region.start.offset - low)
    for count, stride in (*region.loops, (region.nbytes, 1)):
        places = places[..., None] + np.arange(count) * stride
    inside = (places >= 0) & (places < high - low)
    return places[inside], np.nonzero(inside)[0]


class Shadow:
    """Cuts a memory into cells at every edge of an access, so its size does not matter."""

    def __init__(self, accesses: Iterable[Region], written: Spans) -> None:
        by_shape = {(r.start.offset, r.nbytes, r.loops): r for r in accesses}
        found = {key: spans(region) for key, region in by_shape.items()}
        self.edges = np.unique(np.concatenate([*written, *(e for s in found.values() for e in s)]))
        self._cells = {key: self._cover(runs) for key, runs in found.items()}
        self.written = np.zeros(max(len(self.edges) - 1, 0), bool)
        self.written[self._cover(written)] = True
        # By (kind of access, core_pipe): the stamp of the last such access to each cell.
        self._last: dict[tuple[str, CorePipe], Array] = {}

    def _cover(self, runs: Spans) -> Cells:
        low, high = (np.searchsorted(self.edges, edge) for edge in runs)
        if len(low) == 1:
            return slice(int(low[0]), int(high[0]))
        lengths = high - low
        cells: Array = np.repeat(high - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
        return cells

    def cells(self, region: Region) -> Cells:
        return self._cells[region.start.offset, region.nbytes, region.loops]

    def bytes_of(self, cells: Cells, chosen: Array) -> tuple[int, int]:
        """The first run of bytes among the chosen cells."""
        picked = np.unique(np.arange(len(self.written))[cells][chosen])
        run = picked[picked - picked[0] == np.arange(len(picked))]
        return int(self.edges[run[0]]), int(self.edges[run[-1] + 1])

    def conflicts(
        self, cells: Cells, kind: str, core_pipe: CorePipe, finished: Mapping[CorePipe, int]
    ) -> Iterator[tuple[str, int, tuple[int, int]]]:
        """(kind, stamp, bytes) of earlier accesses that may not have finished by this one."""
        for (other, other_pipe), stamps in self._last.items():
            if other_pipe != core_pipe and (other != kind or kind == "write"):
                latest = int(stamps[cells].max())
                if latest > finished.get(other_pipe, -1):
                    yield other, latest, self.bytes_of(cells, stamps[cells] == latest)

    def record(self, cells: Cells, kind: str, core_pipe: CorePipe, stamp: int) -> None:
        if (kind, core_pipe) not in self._last:
            self._last[kind, core_pipe] = np.full(len(self.written), -1)
        self._last[kind, core_pipe][cells] = stamp
        if kind != "read":
            self.written[cells] = True

    def next_core(self) -> None:
        """No flag orders the next cores against these, so all that came before is unfinished."""
        merged: dict[tuple[str, CorePipe], Array] = {}
        for (kind, _), stamps in self._last.items():
            merged[kind, _EARLIER] = np.maximum(stamps, merged.get((kind, _EARLIER), -1))
        self._last = merged

    def pass_barrier(self) -> None:
        self._last = {}

    def written_spans(self) -> Spans:
        steps = np.diff(np.concatenate([[0], self.written, [0]]))[: len(self.edges)]
        return self.edges[steps == 1], self.edges[steps == -1]
