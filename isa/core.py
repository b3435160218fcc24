"""One core's instruction stream, with buffer allocation and queues that handle the flags."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from npusim.base.errors import ArgumentError, unknown, whole

from .chip import Chip, buffer_size
from .instructions import Instruction, SetFlag, Vdrain, WaitFlag
from .memory import ALIGNMENT, Address
from .spec import round_up
from .stream import Item, Offsets, Repeat, iteration, roll, written


class Queue:
    """Buffers passed between two pipes. Use `write` and `read`, or the four steps within them."""

    def __init__(
        self,
        core: "Core",
        slots: list[Address],
        ready: list[tuple[SetFlag, WaitFlag]],
        free: list[tuple[SetFlag, WaitFlag]],
    ) -> None:
        self._emit, self._slots, self._ready, self._free = core.emit, slots, ready, free
        self.depth = len(slots)
        self.pushed = self.freed = 0

    @property
    def phase(self) -> tuple[int, int]:
        """All that decides which buffers and flags come next."""
        warm = self.depth if self.pushed >= self.depth else 0
        return warm + self.pushed % self.depth, self.pushed - self.freed

    @property
    def next(self) -> Address:
        """The buffer that the producer takes next."""
        return self._slots[self.pushed % self.depth]

    def alloc(self) -> Address:
        """The producer takes the next buffer, waiting until the consumer has freed it."""
        slot = self.pushed % self.depth
        if self.pushed >= self.depth:
            self._emit(self._free[slot][1])
        return self._slots[slot]

    def push(self) -> None:
        """The producer hands its buffer over."""
        self._emit(self._ready[self.pushed % self.depth][0])
        self.pushed += 1

    def pop(self) -> Address:
        """The consumer takes the oldest buffer, waiting until it has been handed over."""
        slot = self.freed % self.depth
        self._emit(self._ready[slot][1])
        return self._slots[slot]

    def free(self) -> None:
        """The consumer gives its buffer back."""
        self._emit(self._free[self.freed % self.depth][0])
        self.freed += 1

    @contextmanager
    def write(self) -> Iterator[Address]:
        yield self.alloc()
        self.push()

    @contextmanager
    def read(self) -> Iterator[Address]:
        yield self.pop()
        self.free()

    def prime(self) -> None:
        """Release every buffer before its first use, so that the first uses are like the rest."""
        for release, _ in self._free:
            self._emit(release)
        self.pushed = self.freed = self.depth

    def drain(self) -> None:
        """Wait for every buffer, which leaves no flag of a primed queue set."""
        for _, claim in self._free:
            self._emit(claim)
        self.pushed = self.freed = 0

    def unclaimed(self) -> list[SetFlag]:
        uses = range(max(0, self.pushed - self.depth), self.freed)
        return [self._free[use % self.depth][0] for use in uses]


class Core:
    _queue: type[Queue] = Queue

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.stream: list[Instruction] = []
        self.emit: Callable[[Instruction], None] = self.stream.append
        self._used = dict.fromkeys(ALIGNMENT, 0)
        self._flags: dict[tuple[str, str], int] = defaultdict(int)
        self._queues: list[Queue] = []

    def alloc(self, memory: str, nbytes: int) -> Address:
        """Reserve `nbytes` of l1, l0a, l0b, l0c or ub for the rest of the kernel."""
        if memory not in ALIGNMENT:
            raise unknown("buffer", memory, [name for name in ALIGNMENT if " " not in name])
        start, size = self._used[memory], buffer_size(self.chip, memory)
        if start + whole("nbytes", nbytes) > size:
            raise ArgumentError(
                f"overflow: {nbytes} more bytes do not fit in {memory}, which has {size} with "
                f"{start} in use; use smaller tiles"
            )
        self._used[memory] += round_up(nbytes, ALIGNMENT[memory])
        return Address(memory, start)

    def queue(
        self, memory: str, nbytes: int, producer: str, consumer: str, depth: int = 2
    ) -> Queue:
        """`depth` buffers of `nbytes` that one pipe fills and another empties, in turn."""
        slots = [self.alloc(memory, nbytes) for _ in range(whole("depth", depth, 1, 64))]
        ready, free = self._ids(producer, consumer, depth), self._ids(consumer, producer, depth)
        self._queues.append(self._queue(self, slots, ready, free))
        return self._queues[-1]

    def take_over(self, stream: Iterable[Instruction]) -> None:
        """Keep clear of the flags and the bytes of UB that these instructions use."""
        for x in set(stream):
            if isinstance(x, SetFlag):
                for pair in ((x.src, x.dst), (x.dst, x.src)):
                    self._flags[pair] = max(self._flags[pair], x.id + 1)
            elif isinstance(x, Vdrain):
                self._used["ub"] = max(self._used["ub"], x.writes()[0].span[1])

    def _ids(self, src: str, dst: str, count: int) -> list[tuple[SetFlag, WaitFlag]]:
        first = self._flags[src, dst]
        self._flags[src, dst] += count
        if first + count > self.chip.scalar.flags:
            raise ArgumentError(
                f"the queues need {first + count} flags from {src} to {dst}, but "
                f"{self.chip.name} has {self.chip.scalar.flags}; use fewer or shallower queues"
            )
        return [_flag(src, dst, i) for i in range(first, first + count)]

    def _unclaimed(self) -> set[SetFlag]:
        return {flag for queue in self._queues for flag in queue.unclaimed()}


def repeat(core: Core, count: int, steps: Offsets, emit: Callable[[int], None]) -> None:
    """Emit iterations that differ only in their GM addresses, as a loop if that saves anything."""
    roll([core.stream], count, steps, emit, lambda: tuple([q.phase for q in core._queues]))


@cache
def _flag(src: str, dst: str, id: int) -> tuple[SetFlag, WaitFlag]:
    return SetFlag(src, dst, id), WaitFlag(src, dst, id)


def finished(core: Core) -> list[Item]:
    """The stream without the flags that would be left set, which may unroll a last iteration."""
    items, pending = list[Item](core.stream), set[Item](core._unclaimed())
    place = len(items)
    while pending and place:
        place -= 1
        item = items[place]
        if type(item) is Repeat:
            if not pending.isdisjoint(written(item.body)):
                before = (
                    [item._replace(count=item.count - 1)] if item.count > 2 else iteration(item, 0)
                )
                items[place : place + 1] = apart = [*before, *iteration(item, item.count - 1)]
                place += len(apart)
        elif item in pending:
            pending.remove(item)
            del items[place]
    return items
