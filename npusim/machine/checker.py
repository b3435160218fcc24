"""Proves that a program's numbers do not depend on its timing, and that it fits its chip."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from npusim.base.errors import ArgumentError, Error
from npusim.isa.chip import Chip
from npusim.isa.code import Kernel
from npusim.isa.disassembler import instruction_text
from npusim.isa.instructions import PIPES, Barrier, Instruction, SetFlag, SyncAll, WaitFlag
from npusim.isa.memory import BUFFERS, Region
from npusim.isa.program import Program

from .order import legal_order
from .shadow import Shadow, Spans, fed_back

MOST_FINDINGS = 20
_NOTHING: Spans = (np.zeros(0, int), np.zeros(0, int))
_VERBS = {
    "read": "reads",
    "write": "writes",
    "add": "adds to",
    "max": "takes the max with",
    "min": "takes the min with",
    "scatter": "scatters into",
}


@dataclass(frozen=True)
class Finding:
    """`kind` is race, deadlock, flag left set, unwritten, overflow, misaligned or invalid."""

    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


# A core's findings, each with what makes it the same as another; None at each sync_all.
Walk = Iterator[tuple[object, Finding] | None]


class CheckError(Error):
    """The checker found faults in a program that was to be run."""


def require_clean(findings: Iterable[Finding]) -> None:
    if report := "\n".join(map(str, islice(findings, MOST_FINDINGS))):
        raise CheckError(report)


def misfits(program: Program, chip: Chip) -> Iterator[Finding]:
    """What stops the program from running on the chip at all."""
    for kernel in program.kernels:
        code = kernel.code
        available = getattr(chip, code.unit).cores
        if code.cores > available:
            yield Finding(
                "invalid",
                f"{code.name} runs on {code.cores} {code.unit} cores, but {chip.name} has "
                f"{available}; lower it for this chip",
            )
        for core, *_ in code.groups():
            yield from _KernelCheck(program, kernel, chip, [core]).operands()


def faults(program: Program, chip: Chip) -> Iterator[Finding]:
    """Every fault, kernel by kernel. Where operands are wrong, nothing else is looked for."""
    if program.chip is not chip and (unfit := list(islice(misfits(program, chip), MOST_FINDINGS))):
        yield from unfit
        return
    written, given = dict.fromkeys(program.tensors, _NOTHING), program.given
    for name in given:
        written[name] = np.array([0]), np.array([program.tensors[name].nbytes])
    for kernel in program.kernels:
        check = _KernelCheck(program, kernel, chip, range(kernel.cores))
        fatal = list(islice(check.operands(), MOST_FINDINGS)) or list(check.deadlocks())
        if fatal:
            yield from fatal
            return
        yield from check.chained_repeats()
        yield from check.hazards(written)
    for output in filter(None, program.output_names):
        (starts, ends), size = written[output], program.tensors[output].nbytes
        if missing := size - int((ends - starts).sum()):
            first = int(ends[0]) if len(starts) and starts[0] == 0 else 0
            yield Finding(
                "unwritten",
                f"{missing} bytes of output {output} are never written, from byte {first}",
            )


def _verb(kind: str) -> str:
    access, _, dtype = kind.partition(" ")
    return f"{_VERBS[access]} {dtype}".strip()


def _accesses(instruction: Instruction) -> list[tuple[str, Region]]:
    kind = instruction.update
    return [("read", r) for r in instruction.reads()] + [(kind, r) for r in instruction.writes()]


class _KernelCheck:
    """A stamp names one instruction: its core in the high bits, its place in the low ones."""

    def __init__(self, program: Program, kernel: Kernel, chip: Chip, cores: Iterable[int]) -> None:
        self.program, self.kernel, self.chip = program, kernel, chip
        self.streams = {core: kernel.code.stream(core) for core in cores}
        self.given = program.given
        self.orders: dict[int, list[int]] = {}

    def instruction(self, stamp: int) -> Instruction:
        return self.streams[stamp >> 32][stamp & 0xFFFFFFFF]

    def describe(self, stamp: int) -> str:
        core, place, code = stamp >> 32, stamp & 0xFFFFFFFF, self.kernel.code
        origin = code.origins[core][place] if code.origins else f"instruction {place}"
        text = instruction_text(self.instruction(stamp), self.kernel.tensors)
        return f"{origin} ({code.name}, core {core}): {text}"

    def _distinct(self) -> Iterator[tuple[Instruction, int]]:
        """Each instruction once, with its first stamp."""
        seen: set[Instruction] = set()
        for core, stream in self.streams.items():
            for place, instruction in enumerate(stream):
                if instruction not in seen:
                    seen.add(instruction)
                    yield instruction, core << 32 | place

    def operands(self) -> Iterator[Finding]:
        tensors = self.kernel.tensors
        sizes = {local: self.program.tensors[name].nbytes for local, name in tensors.items()}
        for instruction, stamp in self._distinct():
            try:
                instruction.validate(self.chip, self.kernel.code.unit, sizes)
                for region in instruction.writes():
                    if tensors.get(region.start.space) in self.given:
                        raise ArgumentError(f"{region.start.space} is an input: read-only")
            except ArgumentError as error:
                kind, _, message = str(error).partition(": ")
                if kind not in ("overflow", "misaligned"):
                    kind, message = "invalid", str(error)
                yield Finding(kind, f"{message}\n  {self.describe(stamp)}")

    def chained_repeats(self) -> Iterator[Finding]:
        """The vector unit starts a repeat before the last has ended, so none may feed another."""
        for instruction, stamp in self._distinct():
            if instruction.pipe == "vector" and (byte := fed_back(instruction)) is not None:
                yield Finding(
                    "race",
                    f"a repeat reads byte {byte} of ub, which an earlier repeat writes\n  "
                    f"{self.describe(stamp)}\n  fix: make each repeat an instruction, or write "
                    "elsewhere",
                )

    def deadlocks(self) -> Iterator[Finding]:
        for core, stream in self.streams.items():
            self.orders[core], stuck = legal_order(stream)
            if stuck:
                waits = "".join(f"\n  {self.describe(core << 32 | place)}" for place in stuck)
                flag = instruction_text(stream[stuck[0]], {}).replace("wait_flag", "set_flag")
                yield Finding(
                    "deadlock", f"these wait for ever{waits}\n  fix: put `{flag}` before the first"
                )

        meetings = {
            core: [place for place, x in enumerate(stream) if isinstance(x, SyncAll)]
            for core, stream in self.streams.items()
            if self.kernel.code.syncs
        }
        if len(set(map(len, meetings.values()))) > 1:
            few, many = (pick(meetings, key=lambda c: len(meetings[c])) for pick in (min, max))
            where = self.describe(many << 32 | meetings[many][len(meetings[few])])
            yield Finding("deadlock", f"core {few} never comes to\n  {where}\n  fix: add it there")

    def hazards(self, written: dict[str, Spans]) -> Iterator[Finding]:
        accesses = {x: _accesses(x) for x in {x for s in self.streams.values() for x in s}}
        names = self.kernel.tensors
        # A kernel may know one tensor by several names.
        by_tensor: dict[str, list[Region]] = defaultdict(list)
        for local, regions in _by_space(accesses.values()).items():
            if local not in BUFFERS and names[local] not in self.given:
                by_tensor[names[local]] += regions
        tensors = {name: Shadow(regions, written[name]) for name, regions in by_tensor.items()}
        shared = {local: tensors[name] for local, name in names.items() if name in tensors}
        reported: set[object] = set()
        walks: Iterable[Walk] = (self._walk(core, shared, accesses) for core in self.streams)
        while walks:  # each core in turn, up to the place where they next meet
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
                shadow.cores_met()
            walks = paused
        written |= {name: shadow.written_spans() for name, shadow in tensors.items()}

    def _walk(
        self,
        core: int,
        shared: dict[str, Shadow],
        accesses: dict[Instruction, list[tuple[str, Region]]],
    ) -> Walk:
        own = _by_space(accesses[instruction] for instruction in set(self.streams[core]))
        shadows = shared | {s: Shadow(own[s], _NOTHING) for s in BUFFERS if s in own}
        # For each pipe, the last instruction on every pipe that is known to have finished.
        finished = {pipe: dict.fromkeys(PIPES, -1) for pipe in PIPES}
        flags: dict[tuple[str, str, int], deque[dict[str, int]]] = defaultdict(deque)
        for place in self.orders[core]:
            instruction, stamp = self.streams[core][place], core << 32 | place
            pipe = instruction.pipe
            if isinstance(instruction, SetFlag):
                flags[instruction.key].append(finished[pipe] | {pipe: stamp})
            elif isinstance(instruction, WaitFlag):
                known = flags[instruction.key].popleft()
                finished[pipe] = {p: max(last, known[p]) for p, last in finished[pipe].items()}
            elif isinstance(instruction, Barrier):
                finished = {pipe: dict.fromkeys(PIPES, stamp) for pipe in PIPES}
                if isinstance(instruction, SyncAll):
                    yield None
            for kind, region in accesses[instruction]:
                if shadow := shadows.get(region.start.space):
                    yield from self._access(shadow, kind, region, stamp, finished[pipe])
        for key, unused in flags.items():
            if unused:
                where = self.describe(unused[0][key[0]])
                wait = instruction_text(WaitFlag(*key), {})
                message = f"nothing waits for it\n  {where}\n  fix: add `{wait}`, or remove it"
                yield key, Finding("flag left set", message)

    def _access(
        self, shadow: Shadow, kind: str, region: Region, stamp: int, finished: dict[str, int]
    ) -> Iterator[tuple[object, Finding]]:
        pipe, cells = self.instruction(stamp).pipe, shadow.cells(region)
        space = self.kernel.tensors.get(region.start.space, region.start.space)
        # A flag after the latest rival often orders the earlier ones too, so name only that one.
        rivals = sorted(shadow.conflicts(cells, kind, pipe, finished), key=lambda rival: rival[1])
        for other, earlier, (low, high) in rivals[-1:]:
            first = self.instruction(earlier).pipe
            if earlier >> 32 == stamp >> 32:
                flag = f"src={first} dst={pipe} id={self._spare_id(stamp >> 32, first, pipe)}"
                fix = (
                    f"put `set_flag {flag}` after the first and `wait_flag {flag}` before the "
                    "second"
                )
            else:
                fix = (
                    "no flag orders cores: give each its own bytes, add atomically, or put a "
                    "sync_all between"
                )
            message = (
                f"{first} {_verb(other)} and {pipe} {_verb(kind)} bytes {low} to {high} of "
                f"{space} "
                f"in no fixed order\n  {self.describe(earlier)}\n  {self.describe(stamp)}\n  fix: "
                f"{fix}"
            )
            yield (space, first, other, pipe, kind), Finding("race", message)
        if kind != "write" and not shadow.written[cells].all():
            low, high = shadow.bytes_of(cells, ~shadow.written[cells])
            message = (
                f"{pipe} {_verb(kind)} bytes {low} to {high} of {space}, which nothing has written"
            )
            yield (space, pipe), Finding("unwritten", f"{message}\n  {self.describe(stamp)}")
        shadow.record(cells, kind, pipe, stamp)

    def _spare_id(self, core: int, src: str, dst: str) -> int:
        used = {x.key for x in set(self.streams[core]) if isinstance(x, SetFlag)}
        return next((i for i in range(self.chip.scalar.flags) if (src, dst, i) not in used), 0)


def _by_space(accesses: Iterable[list[tuple[str, Region]]]) -> dict[str, list[Region]]:
    regions: dict[str, list[Region]] = defaultdict(list)
    for pairs in accesses:
        for _, region in pairs:
            regions[region.start.space].append(region)
    return regions
