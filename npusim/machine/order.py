"""An order of a kernel's instructions that respects its pipes, its flags and its cores' waits."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence

from npusim.isa.code import Code
from npusim.isa.instructions import (
    PIPES,
    Barrier,
    CrossFlag,
    Instruction,
    SetCrossFlag,
    SetFlag,
    SyncAll,
    WaitFlag,
)


def legal_order(stream: Sequence[Instruction]) -> tuple[list[int], list[int]]:
    """The places in the stream in an order that could run, and the waits that never end.

    This is program order, except that a pipe is held while its flag is still to be set.
    """
    held: dict[str, deque[int]] = {pipe: deque() for pipe in PIPES}
    flags: Counter[tuple[str, str, int]] = Counter()
    order: list[int] = []
    for place, instruction in enumerate(stream):
        if isinstance(instruction, Barrier) and any(held.values()):
            break
        held[instruction.pipe].append(place)
        awake = [instruction.pipe]
        while awake:
            queue = held[awake.pop()]
            while queue:
                head = stream[queue[0]]
                if isinstance(head, WaitFlag):
                    if not flags[head.key]:
                        break
                    flags[head.key] -= 1
                elif isinstance(head, SetFlag):
                    flags[head.key] += 1
                    awake.append(head.dst)
                order.append(queue.popleft())
    return order, sorted(queue[0] for queue in held.values() if queue)


def linked_cores(code: Code) -> list[range]:
    """The cores in sets that no cross-core flag leaves."""
    size = code.cores if code.flags_reach_all else 1 + code.vectors
    return [range(first, first + size) for first in range(0, code.cores, size)]


class Interleaving:
    """An order for linked cores, whose streams are each in a legal order.

    It yields a core with the places that it can run next, or None when all are at a sync_all.
    """

    def __init__(self, code: Code, streams: Mapping[int, Sequence[Instruction]]) -> None:
        self.code, self.streams = code, streams
        self.at = dict.fromkeys(streams, 0)  # once it has ended, short of the end means stuck
        self.sets: Counter[tuple[int, object]] = Counter()  # by core and flag
        self.waits: Counter[tuple[int, object]] = Counter()
        self._stops = {
            core: deque(i for i, x in enumerate(stream) if isinstance(x, CrossFlag | SyncAll))
            if code.syncs
            else deque()
            for core, stream in streams.items()
        }

    def __iter__(self) -> Iterator[tuple[int, range] | None]:
        while True:
            before = dict(self.at)
            for core, start in before.items():
                self.at[core] = self._next_stop(core)
                if self.at[core] > start:
                    yield core, range(start, self.at[core])
            if self.at != before:
                continue
            waiting = [self.streams[core][place] for core, place in self.stuck().items()]
            if sum(type(x) is SyncAll for x in waiting) < len(self.streams):
                return
            yield None
            for stops in self._stops.values():
                stops.popleft()

    def stuck(self) -> dict[int, int]:
        return {core: at for core, at in self.at.items() if at < len(self.streams[core])}

    def lacking(self, core: int, wait: CrossFlag) -> list[int]:
        """The cores that have yet to set the flag for this wait."""
        done = self.waits[core, wait.key]
        senders = self.code.senders(core, wait.scope)
        return [sender for sender in senders if self.sets[sender, wait.key] <= done]

    def _next_stop(self, core: int) -> int:
        stops, stream = self._stops[core], self.streams[core]
        while stops:
            flag = stream[stops[0]]
            if isinstance(flag, SetCrossFlag):
                self.sets[core, flag.key] += 1
            elif isinstance(flag, CrossFlag) and not self.lacking(core, flag):
                self.waits[core, flag.key] += 1
            else:
                return stops[0]
            stops.popleft()
        return len(stream)
