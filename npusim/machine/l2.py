"""L2 as a write-back cache: what it holds of each tensor, and what a kernel sends to HBM."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from npusim.isa.chip import Chip

_STEPS = 32  # shares that are told apart, so that a repeated kernel's timing can be reused


class Traffic(NamedTuple):
    """One kernel's use of one tensor, in bytes, over all its cores."""

    size: int
    read: int
    written: int
    lost: int = 0  # that it touches again after its own other traffic has pushed them out

    @property
    def touched(self) -> int:
        return min(self.size, max(self.read, self.written))


class Lines(NamedTuple):
    nbytes: float = 0
    dirty: float = 0


class Misses(NamedTuple):
    """The bytes that a kernel moves to and from HBM."""

    fetched: tuple[int, ...]  # of each tensor
    written_back: int


class L2:
    """The least recently used lines leave first. A write reaches HBM only when its line leaves."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.lines: dict[Hashable, Lines] = {}  # the least recently used first
        self._used = 0.0

    def preload(self, sizes: Mapping[str, int]) -> None:
        """Hold the tensors in the given order, as far as they fit."""
        for name, size in sizes.items():
            self.hold(name, Lines(min(size, self.capacity - self._used)))

    def hold(self, name: Hashable, lines: Lines) -> None:
        self.drop(name)
        if lines.nbytes >= 1:
            self.lines[name] = lines
            self._used += lines.nbytes

    def fetch(self, code: Hashable) -> bool:
        """Whether a kernel's code was there. It ages like any line, but takes no room."""
        was_held = self.lines.pop(code, None) is not None
        self.lines[code] = Lines()
        return was_held

    def drop(self, name: Hashable) -> Lines:
        """A dead tensor's memory is handed out again, so its lines take new writes for nothing."""
        lines = self.lines.pop(name, Lines())
        self._used -= lines.nbytes
        return lines

    def serve(self, traffic: Mapping[Any, Traffic]) -> Misses:
        """A kernel goes through its tensors side by side."""
        fetched, own, again = [], {}, 0
        for name, use in traffic.items():
            before = self.drop(name)
            absent = use.touched * (1 - min(before.nbytes / max(use.size, 1), 1))
            own[name] = Lines(before.nbytes + absent, max(before.dirty, min(use.size, use.written)))
            fetched.append(0 if use.written else _rounded(absent, use.touched))
            fetched[-1] += use.lost if use.read else 0
            again += 0 if use.read else use.lost
        footprint = sum(lines.nbytes for lines in own.values())
        kept = min(1.0, self.capacity / max(footprint, 1))
        written_back = self._make_room(footprint * kept)
        if kept < 1:  # code goes too, though it takes no room
            self.lines.clear()
            self._used = 0.0
        for name, lines in own.items():
            written_back += lines.dirty * (1 - kept)
            self.hold(name, Lines(lines.nbytes * kept, lines.dirty * kept))
        whole = sum(use.touched for use in traffic.values())
        exact = not kept  # without a cache, every write goes through
        return Misses(
            tuple(fetched),
            again + (round(written_back) if exact else _rounded(written_back, whole)),
        )

    def _make_room(self, nbytes: float) -> float:
        """Gives the dirty bytes that leave."""
        written_back = 0.0
        while self.lines and (excess := self._used + nbytes - self.capacity) >= 1:
            name, lines = next(iter(self.lines.items()))
            share = excess / max(lines.nbytes, excess)
            written_back += lines.dirty * share
            if share == 1:
                self.drop(name)
            else:
                self.lines[name] = Lines(lines.nbytes - excess, lines.dirty * (1 - share))
                self._used -= excess
        return written_back


def _rounded(part: float, whole: int) -> int:
    return round(_STEPS * part / max(whole, 1)) * whole // _STEPS


def hbm_efficiency(chip: Chip, read: float, written: float) -> float:
    """The bus loses time turning round, in full once a third of the bytes go the other way."""
    mix = min(1.0, 3 * min(read, written) / (read + written)) if read + written else 0.0
    return chip.hbm.efficiency * (1 - mix * (1 - chip.hbm.mixed_efficiency))
