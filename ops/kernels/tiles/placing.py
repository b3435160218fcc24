"""Where each buffer lies. Double buffering is a longer life: an iteration early, or one late."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

from npusim.isa.chip import Chip, buffer_size
from npusim.isa.memory import ALIGNMENT
from npusim.isa.spec import BLOCK, round_up

from ..loops import DoesNotFit
from .tasks import Buffer, Task

_SMALL = 32  # buffers of at most this part of a memory lie at its top, to keep the gaps whole
_WORKSPACE_SLOTS = 2  # for which a workspace's tile is left alone, so that no writer waits


@dataclass(slots=True, eq=False)
class _Life:
    """In batches. It is in use from `start` to `end`, and would like `early` to `late`."""

    buffer: Buffer
    start: int
    end: int
    early: int
    late: int
    fills: Hashable = None  # the sites that ask for that
    drains: Hashable = None
    is_firm: bool = False  # whether the user has counted its buffers


class Placed(NamedTuple):
    used: Mapping[str, int]  # bytes of each memory
    overlaps: bool  # whether every load into L1 and UB has its second buffer


def place(
    batches: Sequence[Sequence[Task]], chip: Chip, sizes: Mapping[str, int], first: Buffer | None
) -> Placed:
    """`sizes` are of the memories that are not ours whole. `first` lay all over UB."""
    used, overlaps = {}, True
    for memory, lives in _lives(batches).items():
        size = sizes.get(memory, buffer_size(chip, memory) if memory in ALIGNMENT else 2**50)
        single: set[Hashable] = set()
        while True:
            space = _Space(memory, size, first if memory == "ub" else None)
            crowd = space.fit(lives, single)
            if not crowd:
                break
            yielding = (life for life in crowd if not life.is_firm)
            by_size = sorted(yielding, key=lambda life: (-life.buffer.nbytes, -life.start))
            now = crowd[-1].start if crowd[-1].fills in single else crowd[-1].early
            held = [life.drains for life in by_size if life.end < now and life.drains not in single]
            ahead = [
                life.fills for life in by_size if life.start > now and life.fills not in single
            ]
            if not held and not ahead:
                raise _too_large(memory, crowd, size, chip)
            single.add((held or ahead)[0])
            overlaps &= bool(held) or memory not in ("l1", "ub")
        used[memory] = _close_up([life.buffer for life in lives], space.multiple)
    return Placed(used, overlaps)


def _close_up(buffers: Sequence[Buffer], multiple: int) -> int:
    """Take out the stretches that no buffer ever uses. Gives the end of the last."""
    end = unused = 0
    for buffer in sorted(buffers, key=lambda buffer: buffer.offset):
        unused += max(buffer.offset - unused - end, 0)
        buffer.offset -= unused
        end = max(end, buffer.offset + round_up(buffer.nbytes, multiple))
    return end


def _too_large(memory: str, crowd: Sequence[_Life], size: int, chip: Chip) -> DoesNotFit:
    largest = max((life.buffer for life in crowd), key=lambda buffer: buffer.nbytes)
    needed = sum(life.buffer.nbytes for life in crowd)
    others = f", and {needed:,} with the others in use" if len(crowd) > 1 else ""
    room = f"{chip.name} has {size:,}" + (", in pieces" if needed <= size else "")
    return DoesNotFit(
        f"{largest.origin}: a tile of this shape takes {largest.nbytes:,} bytes of {memory}"
        f"{others}, but {room}; use smaller tiles"
    )


def _lives(batches: Sequence[Sequence[Task]]) -> dict[str, list[_Life]]:
    last = {b: now for now, batch in enumerate(batches) for task in batch for b in task.reads}
    slots = [batch[0].slot for batch in batches]
    lives: dict[Buffer, _Life] = {}
    filled: dict[Hashable, list[int]] = defaultdict(list)
    drained: dict[Hashable, list[_Life]] = defaultdict(list)
    for now, batch in enumerate(batches):
        for task in batch:
            spare = (task.buffers or 2) - 1
            if task.in_place:
                dying = (buffer for buffer in task.in_place if last[buffer] == now)
                task.writes[0].host = next((buffer.owner for buffer in dying), None)
            for buffer in task.writes:
                life = lives.get(buffer.owner)
                if life is None:
                    life = lives[buffer] = _Life(buffer, now, now, now, now)
                    if task.site is not None and task.pipe != "vector":
                        life.fills = task.site, buffer.memory
                        life.is_firm = bool(task.buffers)
                        filled[life.fills].append(now)
                        since = bisect_left(slots, task.slot - spare)
                        life.early = max(filled[life.fills][-1 - spare :][0], since)
                life.end = life.late = max(life.end, last.get(buffer, now))
            if task.pipe == "mte3":
                for before in drained[task.site][-spare:] if spare else ():
                    until = bisect_left(slots, slots[before.end] + 1 + spare)
                    before.late = max(before.end, min(now, until))
                life = lives[task.reads[0].owner]
                life.drains, life.is_firm = (task.site, "store"), life.is_firm or bool(task.buffers)
                drained[task.site].append(life)
    by_memory = defaultdict(list)
    for buffer, life in lives.items():
        if buffer.memory not in ALIGNMENT:
            life.late = bisect_left(slots, slots[life.end] + _WORKSPACE_SLOTS)
        by_memory[buffer.memory].append(life)
    return by_memory


class _Space:
    def __init__(self, memory: str, high: int, first: Buffer | None) -> None:
        self.on_chip, self.multiple = memory in ALIGNMENT, ALIGNMENT.get(memory, BLOCK)
        self.high = high - high % self.multiple
        self._live: list[tuple[int, int]] = []  # in the order of their offsets
        self._past: dict[tuple[int, int], Buffer] = {(-1, high + 1): first} if first else {}

    def fit(self, lives: Sequence[_Life], single: set[Hashable]) -> list[_Life]:
        """Give each its offset. If one finds no room: those that are in its way, then itself."""
        starts = [life.start if life.fills in single else life.early for life in lives]
        ending: list[tuple[int, int, tuple[int, int]]] = []
        for number in sorted(range(len(lives)), key=starts.__getitem__):
            life = lives[number]
            while ending and ending[0][0] < starts[number]:
                self._live.remove(heappop(ending)[2])
            span = self._take(life.buffer)
            if span is None:
                return [*(lives[other] for _, other, _ in ending), life]
            heappush(ending, (life.end if life.drains in single else life.late, number, span))
        return []

    def _take(self, buffer: Buffer) -> tuple[int, int] | None:
        nbytes, gaps, start = round_up(buffer.nbytes, self.multiple), [], 0
        for low, high in (*self._live, (self.high, self.high)):
            if low - start >= nbytes:
                gaps.append((low - start, start))
            start = high
        if not gaps:
            return None
        small = self.on_chip and nbytes * _SMALL <= self.high
        low = sum(gaps[-1]) - nbytes if small else min(gaps)[1]
        span = buffer.offset, high = low, low + nbytes
        insort(self._live, span)
        beneath = [past for past in self._past if past[0] < high and low < past[1]]
        buffer.follows = [self._past[past] for past in beneath]
        for past in beneath:
            if low <= past[0] and past[1] <= high:
                del self._past[past]
        self._past[span] = buffer
        return span
