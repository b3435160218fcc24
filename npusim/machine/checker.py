"""Proves that a program's numbers do not depend on its timing, and that it fits its chip."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from npusim.base.errors import ArgumentError
from npusim.isa.chip import Chip
from npusim.isa.code import Kernel
from npusim.isa.disassembler import instruction_text
from npusim.isa.dtypes import Array
from npusim.isa.instructions import SetCrossFlag, SyncAll, WaitCrossFlag
from npusim.isa.program import Program

from .control import TRIED_COUNTS, control_faults, with_count
from .findings import CheckError, Finding, Streams, stamp_of
from .hazards import hazards
from .order import Interleaving, legal_order, linked_cores
from .shadow import NOTHING, Spans, fed_back
from .strict import beyond_hardware

MOST_FINDINGS = 20


def require_clean(findings: Iterable[Finding]) -> None:
    if report := "\n".join(map(str, islice(findings, MOST_FINDINGS))):
        raise CheckError(report)


def misfits(program: Program, chip: Chip) -> Iterator[Finding]:
    """What stops the program from running on the chip at all."""
    for kernel in program.kernels:
        code = kernel.code
        for unit in ("cube", "vector"):
            used, available = len(code.cores_of(unit)), getattr(chip, unit).cores
            if used > available:
                yield Finding(
                    "invalid",
                    f"{code.name} runs on {used} {unit} cores, but {chip.name} has {available}; "
                    "lower it for this chip",
                )
        if code.vectors and "coupled" in chip.features:
            yield Finding("invalid", f"{code.name} is a mix kernel, but {chip.name} has no groups")
        for core, *_ in code.groups:
            yield from _operands(program, Streams(kernel, chip, [core]))


def _whole(program: Program, name: str) -> tuple[Array, Array]:
    return np.array([0]), np.array([program.tensors[name].nbytes])


def faults(program: Program, chip: Chip, strict: bool = False) -> Iterator[Finding]:
    """Every fault, kernel by kernel. Where operands are wrong, nothing else is looked for."""
    if program.chip is not chip and (unfit := list(islice(misfits(program, chip), MOST_FINDINGS))):
        yield from unfit
        return
    written, read_only = dict.fromkeys(program.tensors, NOTHING), program.read_only
    written |= {name: _whole(program, name) for name in program.given}
    for kernel in program.kernels:
        if not kernel.cores:  # a transfer between chips fills its results
            filled = (name for local, name in kernel.tensors.items() if local.startswith("dst"))
            written |= {name: _whole(program, name) for name in filled}
            continue
        streams = Streams(kernel, chip, range(kernel.cores))
        if fatal := _fatal(program, streams):
            yield from fatal
            return
        found = False
        for finding in _unordered(streams, read_only, written, strict):
            found = True
            yield finding
        if kernel.code.reads_control and not found:
            yield from _at_other_counts(program, kernel, chip, strict)
    for output in filter(None, program.output_names):
        (starts, ends), size = written[output], program.tensors[output].nbytes
        if missing := size - int((ends - starts).sum()):
            first = int(ends[0]) if len(starts) and starts[0] == 0 else 0
            yield Finding(
                "unwritten",
                f"{missing} bytes of output {output} are never written, from byte {first}",
            )


def _fatal(program: Program, streams: Streams) -> list[Finding]:
    return (
        list(islice(_operands(program, streams), MOST_FINDINGS))
        or list(control_faults(streams.kernel) if streams.code.reads_control else ())
        or list(_deadlocks(streams))
        or list(_cross_deadlocks(streams))
    )


def _unordered(
    streams: Streams, read_only: set[str], written: dict[str, Spans], strict: bool
) -> Iterator[Finding]:
    yield from _chained_repeats(streams)
    yield from hazards(streams, read_only, written, strict)
    if strict:
        yield from beyond_hardware(streams)


def _at_other_counts(
    program: Program, kernel: Kernel, chip: Chip, strict: bool
) -> Iterator[Finding]:
    """What is on the chip must be in order however often a loop runs. GM is left to the values."""
    for count in TRIED_COUNTS:
        streams = Streams(kernel, chip, range(kernel.cores), with_count(count))
        found = (
            list(_operands(program, streams, bounded=False))
            or list(_deadlocks(streams))
            or list(_cross_deadlocks(streams))
            or list(_unordered(streams, set(program.tensors), {}, strict))
        )
        for finding in found:
            yield Finding(finding.kind, f"with a trip count of {count}, {finding.message}")
        if found:
            return


def _operands(program: Program, streams: Streams, bounded: bool = True) -> Iterator[Finding]:
    """Unless `bounded`, an access may pass the end of its tensor."""
    tensors, read_only = streams.kernel.tensors, program.read_only
    sizes = {local: program.tensors[name].nbytes for local, name in tensors.items()}
    sizes = sizes if bounded else dict.fromkeys(sizes, 2**62)
    for instruction, stamp in streams.distinct():
        try:
            instruction.validate(streams.chip, streams.seat(stamp), sizes)
            for region in instruction.writes():
                if tensors.get(region.start.space) in read_only:
                    raise ArgumentError(f"{region.start.space} is an input: read-only")
        except ArgumentError as error:
            kind, _, message = str(error).partition(": ")
            if kind not in ("overflow", "misaligned"):
                kind, message = "invalid", str(error)
            yield Finding(kind, f"{message}\n  {streams.describe(stamp)}")


def _chained_repeats(streams: Streams) -> Iterator[Finding]:
    """The vector unit starts a repeat before the last has ended, so none may feed another."""
    for instruction, stamp in streams.distinct():
        if instruction.pipe == "vector" and (byte := fed_back(instruction)) is not None:
            yield Finding(
                "race",
                f"a repeat reads byte {byte} of ub, which an earlier repeat writes\n  "
                f"{streams.describe(stamp)}\n  fix: make each repeat an instruction, or write "
                "elsewhere",
            )


def _deadlocks(streams: Streams) -> Iterator[Finding]:
    for core, stream in streams.of.items():
        streams.orders[core], stuck = legal_order(stream)
        if stuck:
            waits = "".join(f"\n  {streams.describe(stamp_of(core, place))}" for place in stuck)
            flag = instruction_text(stream[stuck[0]], {}).replace("wait_flag", "set_flag")
            yield Finding(
                "deadlock", f"these wait for ever{waits}\n  fix: put `{flag}` before the first"
            )

    barriers = {
        core: [place for place, x in enumerate(stream) if isinstance(x, SyncAll)]
        for core, stream in streams.of.items()
        if streams.code.syncs
    }
    if len(set(map(len, barriers.values()))) > 1:
        few, many = (pick(barriers, key=lambda c: len(barriers[c])) for pick in (min, max))
        where = streams.describe(stamp_of(many, barriers[many][len(barriers[few])]))
        yield Finding("deadlock", f"core {few} never comes to\n  {where}\n  fix: add it there")


def _cross_deadlocks(streams: Streams) -> Iterator[Finding]:
    """The first endless wait for another core, with the line at which that core falls short."""
    for cores in linked_cores(streams.code) if streams.code.syncs else ():
        order = Interleaving(streams.code, streams.in_order(cores))
        for _ in order:
            pass
        stuck = order.stuck()
        for core, at in stuck.items():
            wait = order.streams[core][at]
            if isinstance(wait, WaitCrossFlag):
                sender = order.lacking(core, wait)[0]
                yield Finding(
                    "deadlock",
                    f"core {core} waits for ever on flag {wait.id} (scope {wait.scope}): core "
                    f"{sender} sets it only {order.waits[core, wait.key]} times\n  "
                    f"{streams.describe(stamp_of(core, streams.orders[core][at]))}\n  "
                    f"{_falls_short(streams, sender, stuck.get(sender), wait)}\n  fix: give each "
                    f"wait its `set_cross_flag id={wait.id} scope={wait.scope}` on core {sender}, "
                    "before that core waits in turn",
                )
                return


def _falls_short(streams: Streams, core: int, stuck: int | None, wait: WaitCrossFlag) -> str:
    stream, order = streams.of[core], streams.orders[core]
    if stuck is not None:
        return f"which waits at {streams.describe(stamp_of(core, order[stuck]))}"
    sets = [i for i, x in enumerate(stream) if isinstance(x, SetCrossFlag) and x.key == wait.key]
    if sets:
        return f"which sets it for the last time at {streams.describe(stamp_of(core, sets[-1]))}"
    if stream:
        return f"which ends at {streams.describe(stamp_of(core, len(stream) - 1))}"
    return "which has no instructions"
