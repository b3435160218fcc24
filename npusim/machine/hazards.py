"""Races, reads of what nothing wrote, and flags out of step: found with vector clocks."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator

from npusim.isa.disassembler import instruction_text
from npusim.isa.instructions import (
    PIPES,
    Barrier,
    Instruction,
    SetCrossFlag,
    SetFlag,
    WaitCrossFlag,
    WaitFlag,
)
from npusim.isa.instructions.sync import CROSS_COUNT, CROSS_FLAGS
from npusim.isa.memory import BUFFERS, Region

from .findings import Finding, Streams, core_of, stamp_of
from .order import Interleaving, linked_cores
from .shadow import NOTHING, CorePipe, Shadow, Spans

Accesses = dict[Instruction, list[tuple[str, Region]]]
Clock = dict[CorePipe, int]  # the last instruction on each pipe that is known to have finished
Found = Iterator[tuple[object, Finding]]  # each with what makes it the same as another
_VERBS = {
    "read": "reads",
    "write": "writes",
    "add": "adds to",
    "max": "takes the max with",
    "min": "takes the min with",
    "scatter": "scatters into",
}


def hazards(
    streams: Streams, read_only: set[str], written: dict[str, Spans], strict: bool
) -> Iterator[Finding]:
    """`written` has what earlier kernels wrote of each tensor, and is brought up to date."""
    accesses = {x: _accesses(x) for x in {x for stream in streams.of.values() for x in stream}}
    names = streams.kernel.tensors
    by_tensor: dict[str, list[Region]] = defaultdict(list)  # one may go by several names
    for pairs in accesses.values():
        for _, region in pairs:
            if region.start.space not in BUFFERS and names[region.start.space] not in read_only:
                by_tensor[names[region.start.space]].append(region)
    tensors = {name: Shadow(regions, written[name]) for name, regions in by_tensor.items()}
    shared = {local: tensors[name] for local, name in names.items() if name in tensors}
    reported: set[object] = set()
    walks: Iterable[Iterator[tuple[object, Finding] | None]] = (
        iter(_Walk(streams, cores, shared, accesses, strict))
        for cores in linked_cores(streams.code)
    )
    while walks:  # each in turn, up to the next barrier of all the cores
        paused = []
        for walk in walks:
            for found in walk:
                if found is None:
                    paused.append(walk)
                    break
                if found[0] not in reported:  # a fault in a loop shows once
                    reported.add(found[0])
                    yield found[1]
            for shadow in tensors.values():
                shadow.next_core()
        for shadow in tensors.values():
            shadow.pass_barrier()
        walks = paused
    written |= {name: shadow.written_spans() for name, shadow in tensors.items()}


def _accesses(instruction: Instruction) -> list[tuple[str, Region]]:
    kind = instruction.update
    return [("read", r) for r in instruction.reads()] + [(kind, r) for r in instruction.writes()]


def _verb(kind: str) -> str:
    access, _, dtype = kind.partition(" ")
    return f"{_VERBS[access]} {dtype}".strip()


def _latest(*clocks: Clock) -> Clock:
    merged = dict(clocks[0])
    for clock in clocks[1:]:
        for core_pipe, stamp in clock.items():
            if stamp > merged.get(core_pipe, -1):
                merged[core_pipe] = stamp
    return merged


class _Walk:
    """Goes through linked cores in an order that could run. It yields None at each sync_all."""

    def __init__(
        self,
        streams: Streams,
        cores: range,
        tensors: dict[str, Shadow],
        accesses: Accesses,
        strict: bool,
    ) -> None:
        self.streams, self.code, self.cores = streams, streams.code, cores
        self.tensors, self.accesses, self.strict = tensors, accesses, strict
        self.finished: dict[CorePipe, Clock] = {
            (core, pipe): {} for core in cores for pipe in PIPES
        }
        # By core and flag: the sets that no wait has taken yet, and the waits so far.
        self.flags: dict[tuple[int, tuple[str, str, int]], deque[Clock]] = defaultdict(deque)
        self.waits: dict[tuple[int, object], list[int]] = defaultdict(list)
        self.crossed: dict[tuple[int, tuple[str, int]], list[tuple[int, Clock]]] = defaultdict(list)
        regions: dict[tuple[int, str], list[Region]] = defaultdict(list)
        for core in cores:
            for instruction in set(streams.of[core]):
                for _, region in accesses[instruction]:
                    if region.start.space in BUFFERS:
                        regions[self._buffer(core, instruction, region)].append(region)
        self.buffers = {buffer: Shadow(own, NOTHING) for buffer, own in regions.items()}

    def _buffer(self, core: int, instruction: Instruction, region: Region) -> tuple[int, str]:
        """Whose it is: a group shares its cube core's L1, and that core reaches into UB."""
        space = region.start.space
        if self.code.vectors:
            cube = self.code.group_of(core)[0]
            if space != "ub":
                return cube, space
            if core == cube:
                return cube + 1 + getattr(instruction, "vector_core", 0), space
        return core, space

    def __iter__(self) -> Iterator[tuple[object, Finding] | None]:
        for stretch in Interleaving(self.code, self.streams.in_order(self.cores)):
            if stretch is None:
                yield None
                for shadow in self.buffers.values():
                    shadow.pass_barrier()
                continue
            core, places = stretch
            for place in self.streams.orders[core][places.start : places.stop]:
                instruction, stamp = self.streams.of[core][place], stamp_of(core, place)
                if not self.accesses[instruction]:
                    yield from self._synchronise(core, instruction, stamp)
                for kind, region in self.accesses[instruction]:
                    space = region.start.space
                    if space in BUFFERS:
                        shadow = self.buffers[self._buffer(core, instruction, region)]
                        yield from self._access(shadow, kind, region, stamp)
                    elif space in self.tensors:
                        yield from self._access(self.tensors[space], kind, region, stamp)
        yield from self._left_set()

    def _synchronise(self, core: int, instruction: Instruction, stamp: int) -> Found:
        core_pipe, finished = (core, instruction.pipe), self.finished
        if isinstance(instruction, SetFlag):
            if self.strict:
                yield from self._set_twice(core, instruction, stamp)
            self.flags[core, instruction.key].append(finished[core_pipe] | {core_pipe: stamp})
        elif isinstance(instruction, WaitFlag):
            finished[core_pipe] = _latest(
                finished[core_pipe], self.flags[core, instruction.key].popleft()
            )
            self.waits[core, instruction.key].append(stamp)
        elif isinstance(instruction, SetCrossFlag):
            if self.strict:
                yield from self._counts_too_far(core, instruction, stamp)
            self.crossed[core, instruction.key].append(
                (stamp, finished[core_pipe] | {core_pipe: stamp})
            )
        elif isinstance(instruction, WaitCrossFlag):
            waits = self.waits[core, instruction.key]
            senders = self.code.senders(core, instruction.scope)
            sets = (self.crossed[sender, instruction.key][len(waits)][1] for sender in senders)
            known = _latest({core_pipe: stamp}, *sets)
            waits.append(stamp)
            for pipe in PIPES:
                finished[core, pipe] = _latest(finished[core, pipe], known)
        elif isinstance(instruction, Barrier):
            core_pipes = [(core, pipe) for pipe in PIPES]
            known = _latest(*(finished[own] for own in core_pipes)) | dict.fromkeys(
                core_pipes, stamp
            )
            finished.update(dict.fromkeys(core_pipes, known))

    def _set_twice(self, core: int, flag: SetFlag, stamp: int) -> Found:
        pending, waits = self.flags[core, flag.key], self.waits[core, flag.key]
        known = self.finished[core, flag.src].get((core, flag.dst), -1)
        if pending or waits and known < waits[-1]:
            other = pending[-1][core, flag.src] if pending else waits[-1]
            message = (
                "a flag is one bit, but this one may be set again before its wait has cleared it"
                f"\n  {self.streams.describe(other)}\n  {self.streams.describe(stamp)}\n  fix: use "
                f"another id, or make {flag.src} wait for a flag from {flag.dst} in between"
            )
            yield ("twice", flag.key), Finding("strict", message)

    def _receivers(self, core: int, scope: str) -> list[int]:
        return [other for other in self.cores if core in self.code.senders(other, scope)]

    def _counts_too_far(self, core: int, flag: SetCrossFlag, stamp: int) -> Found:
        needed = len(self.crossed[core, flag.key]) - CROSS_COUNT  # the wait that makes room
        for receiver in self._receivers(core, flag.scope) if needed >= 0 else ():
            waits = self.waits[receiver, flag.key]
            known = self.finished[core, flag.src].get((receiver, "scalar"), -1)
            if len(waits) <= needed or known < waits[needed]:
                message = (
                    f"a cross-core flag counts to {CROSS_COUNT}, but core {receiver} may be further"
                    f" behind\n  {self.streams.describe(stamp)}\n  fix: wait for a flag from it"
                )
                yield ("count", flag.key), Finding("strict", message)

    def _left_set(self) -> Found:
        left: list[tuple[int, Instruction]] = [
            (unused[0][core, key[0]], WaitFlag(*key))
            for (core, key), unused in self.flags.items()
            if unused
        ]
        for (core, (scope, number)), sets in self.crossed.items():
            receivers = self._receivers(core, scope)
            taken = min(len(self.waits[other, (scope, number)]) for other in receivers)
            left += [(stamp, WaitCrossFlag(number, scope)) for stamp, _ in sets[taken:][:1]]
        for stamp, wait in left:
            text = instruction_text(wait, {})
            where = self.streams.describe(stamp)
            message = f"nothing waits for it\n  {where}\n  fix: add `{text}`, or remove it"
            yield text, Finding("flag left set", message)

    def _access(self, shadow: Shadow, kind: str, region: Region, stamp: int) -> Found:
        streams, cells = self.streams, shadow.cells(region)
        pipe = streams.instruction(stamp).pipe
        core_pipe = core_of(stamp), pipe
        space = streams.kernel.tensors.get(region.start.space, region.start.space)
        # A flag after the latest rival often orders the earlier ones too, so name only that one.
        rivals = shadow.conflicts(cells, kind, core_pipe, self.finished[core_pipe])
        for other, earlier, (low, high) in sorted(rivals, key=lambda rival: rival[1])[-1:]:
            first = streams.instruction(earlier).pipe
            message = (
                f"{first} {_verb(other)} and {pipe} {_verb(kind)} bytes {low} to {high} of {space} "
                f"in no fixed order\n  {streams.describe(earlier)}\n  {streams.describe(stamp)}\n"
                f"  fix: {self._fix(earlier, stamp)}"
            )
            yield (space, first, other, pipe, kind), Finding("race", message)
        if kind != "write" and not shadow.written[cells].all():
            low, high = shadow.bytes_of(cells, ~shadow.written[cells])
            message = (
                f"{pipe} {_verb(kind)} bytes {low} to {high} of {space}, which nothing has written"
            )
            yield (space, pipe), Finding("unwritten", f"{message}\n  {streams.describe(stamp)}")
        shadow.record(cells, kind, core_pipe, stamp)

    def _fix(self, earlier: int, later: int) -> str:
        src, dst = (self.streams.instruction(stamp).pipe for stamp in (earlier, later))
        first, second = core_of(earlier), core_of(later)
        used = Counter(getattr(x, "key", None) for x in set(self.streams.of[second]))
        if first == second:
            ids = range(self.streams.chip.scalar.flags)
            flag = f"src={src} dst={dst} id={min(ids, key=lambda id: used[src, dst, id])}"
            return f"put `set_flag {flag}` after the first and `wait_flag {flag}` before the second"
        if first not in self.code.group_of(second):
            return (
                "no flag orders these cores: give each its own bytes, add atomically, or put a "
                "sync_all between"
            )
        scope = "group" if self.code.unit_of(first) != self.code.unit_of(second) else "vectors"
        flag = f"id={min(range(CROSS_FLAGS), key=lambda id: used[scope, id])} scope={scope}"
        return (
            f"one must follow the other, as with `set_cross_flag src={src} {flag}` after the first "
            f"and `wait_cross_flag {flag}` before the second"
        )
