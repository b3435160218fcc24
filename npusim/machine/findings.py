"""What the checker reports, and how it names an instruction."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from npusim.base.errors import Error
from npusim.isa.chip import Chip
from npusim.isa.code import Kernel
from npusim.isa.control_flow import Reader, nominal
from npusim.isa.disassembler import instruction_text
from npusim.isa.instructions import Instruction, Seat


@dataclass(frozen=True)
class Finding:
    """`kind`: race, deadlock, flag left set, unwritten, overflow, misaligned, invalid or strict."""

    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class CheckError(Error):
    """The checker found faults in a program that was to be run."""


def stamp_of(core: int, place: int) -> int:
    """Names one instruction. Later ones of a core have higher stamps."""
    return core << 32 | place


def core_of(stamp: int) -> int:
    return stamp >> 32


class Streams:
    """The instructions of some cores of a kernel."""

    def __init__(
        self, kernel: Kernel, chip: Chip, cores: Iterable[int], read: Reader = nominal
    ) -> None:
        self.kernel, self.code, self.chip, self._read = kernel, kernel.code, chip, read
        self.of = {core: kernel.code.stream(core, read) for core in cores}
        self.orders: dict[int, list[int]] = {}  # each core's places, in an order that could run

    def instruction(self, stamp: int) -> Instruction:
        return self.of[core_of(stamp)][stamp & 0xFFFFFFFF]

    def in_order(self, cores: Iterable[int]) -> dict[int, list[Instruction]]:
        return {core: [self.of[core][place] for place in self.orders[core]] for core in cores}

    def seat(self, stamp: int) -> Seat:
        return Seat(self.code.unit_of(core_of(stamp)), self.code.vectors)

    def describe(self, stamp: int) -> str:
        core, place, code = core_of(stamp), stamp & 0xFFFFFFFF, self.code
        origins = code.origins(core, self._read)
        origin = origins[place] if origins else f"instruction {place}"
        text = instruction_text(self.instruction(stamp), self.kernel.tensors)
        return f"{origin} ({code.name}, core {core}): {text}"

    def distinct(self) -> Iterator[tuple[Instruction, int]]:
        """Each instruction once for each kind of core, with its first stamp."""
        seen: dict[str, set[Instruction]] = {}
        for core, stream in self.of.items():
            known = seen.setdefault(self.code.unit_of(core), set())
            for place, instruction in enumerate(stream):
                if instruction not in known:
                    known.add(instruction)
                    yield instruction, stamp_of(core, place)
