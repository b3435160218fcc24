"""Kernels that read addresses and trip counts from GM: their checks, and their real streams."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from npusim.base.errors import ArgumentError, OutOfRangeError
from npusim.isa.chip import Chip
from npusim.isa.code import Code, Kernel
from npusim.isa.control_flow import Reader, loop_ends, nominal
from npusim.isa.disassembler import instruction_text
from npusim.isa.dtypes import SIZES, Array
from npusim.isa.instructions import Flag, Instruction, Loop, ScalarRead, Seat, SetFlag
from npusim.isa.memory import NAN_BYTE
from npusim.isa.spec import ceil_div

from .findings import Finding

TRIED_COUNTS = (0, 1, 2, 3)  # the third iteration is the first to follow one that followed another


def with_count(count: int) -> Reader:
    """Every loop runs so many times, or as near to that as it may."""
    return lambda x: min(max(count, x.least), x.most) if isinstance(x, Loop) else nominal(x)


def control_faults(kernel: Kernel) -> Iterator[Finding]:
    code, names = kernel.code, kernel.tensors
    texts = [code.text(core) for core in range(code.cores)]
    stored = {names.get(r.start.space) for text in texts for x in set(text) for r in x.writes()}
    for core, text in enumerate(texts):
        for place, kind, message in _faults_of(text, {n for n in names if names[n] in stored}):
            lines = code.plan.origins(core)
            origin = lines[place] if lines else f"instruction {place}"
            where = f"{origin} ({code.name}, core {core}): {instruction_text(text[place], names)}"
            why, _, fix = message.partition("; ")
            yield Finding(kind, f"{why}\n  {where}\n  fix: {fix}")
            return


def _faults_of(text: list[Instruction], stored: set[str]) -> Iterator[tuple[int, str, str]]:
    for place, x in enumerate(text):
        if isinstance(x, ScalarRead) and x.src.space in stored:
            why = f"the scalar unit reads {x.src.space}, which this kernel writes"
            yield place, "race", f"{why}; write it in an earlier kernel"
    for start, end in loop_ends(text).items():
        balance: Counter[tuple[str, str, int]] = Counter()
        for x in text[start:end]:
            if isinstance(x, Flag):
                balance[x.key] += 1 if isinstance(x, SetFlag) else -1
        for (src, dst, number), surplus in balance.items():
            if surplus:
                yield (
                    start,
                    "flag left set" if surplus > 0 else "deadlock",
                    f"an iteration does not set flag {number} from {src} to {dst} as often as it "
                    "waits for it; pair them within the body, and for a queue call prime() before "
                    "the loop and drain() after it",
                )


def steered(code: Code, gm: dict[str, Array]) -> tuple[Code, dict[str, Array]]:
    """What runs on these tensors. Other tiles than the nominal ones may need more workspace."""
    if not (found := code.plan.for_values(gm)):
        return code, gm
    own, workspaces = found
    return own, gm | {name: np.full(n, NAN_BYTE, np.uint8) for name, n in workspaces.items()}


class Values:
    """What one core reads from the tensors at the launch. That may lead out of bounds."""

    def __init__(self, code: Code, core: int, chip: Chip, gm: Mapping[str, Array]) -> None:
        self._code, self._core, self._chip, self._gm = code, core, chip, gm
        self._sizes = {name: raw.size for name, raw in gm.items()}

    def stream(self) -> list[Instruction]:
        stream = self._code.stream(self._core, self.read)
        for x in stream:
            if x.reaches_gm:
                self._validate(x)
        return stream

    def read(self, x: ScalarRead) -> int:
        self._validate(x)
        raw = self._gm[x.src.space][x.src.offset :][: SIZES[x.dtype]]
        value = int.from_bytes(raw.tobytes(), "little", signed=True)
        if value < 0:
            raise self._refusal(x, f"{x.src} is {value}, but must be at least 0")
        if not isinstance(x, Loop):
            return value
        count = ceil_div(value, x.per)
        if not x.least <= count <= x.most:
            raise self._refusal(x, f"a loop runs {count} times, but must run {x.least} to {x.most}")
        return count

    def _validate(self, x: Instruction) -> None:
        seat = Seat(self._code.unit_of(self._core), self._code.vectors)
        try:
            x.validate(self._chip, seat, self._sizes)
        except ArgumentError as error:
            raise self._refusal(x, str(error).removeprefix("overflow: ")) from None

    def _refusal(self, x: Instruction, why: object) -> OutOfRangeError:
        where = f"{self._code.name}, core {self._core}: {instruction_text(x, {})}"
        return OutOfRangeError(f"with the values that it reads from GM, {why}\n  {where}")
