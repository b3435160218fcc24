"""What every instruction tells the executor, the timing engine, the checker and the assembler."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from math import gcd
from typing import ClassVar, NamedTuple

from npusim.base.errors import ArgumentError, shown, unknown

from ..chip import Chip, buffer_size
from ..dtypes import SIZES
from ..memory import ALIGNMENT, BIAS_TABLE, SCALE_TABLES, Address, Memories, Region
from ..spec import BLOCK, round_up

PIPES = ("scalar", "cube", "vector", "mte1", "mte2", "mte3", "fixpipe")
MNEMONICS: dict[str, type["Instruction"]] = {}


class Seat(NamedTuple):
    """The core that an instruction is given to."""

    unit: str  # "cube" or "vector"
    vectors: int = 0  # the vector cores of its group, in a mix kernel


class Path(NamedTuple):
    """The memories that a transfer goes between."""

    src: str
    dst: str

    def __str__(self) -> str:
        return f"{self.src}>{self.dst}"


class Cost(NamedTuple):
    """What an instruction takes when it has the chip to itself and hits in L2."""

    cycles: float
    issues: int = 1  # hardware instructions that the scalar unit issues for it
    path: Path | None = None
    nbytes: int = 0
    tensor: str = ""  # the GM tensor that it reads or writes
    wire_bytes: int = 0  # whole L2 lines moved
    macs: int = 0  # padding included
    useful_macs: int = 0
    address_lists: int = 0  # that the scalar unit fills for it
    indices: int = 0  # that it reads, and turns into addresses

    def scalar_cycles(self, chip: Chip) -> float:
        scalar = chip.scalar
        preparing = self.address_lists * scalar.address_list_cycles
        return self.issues * scalar.issue_cycles + preparing + self.indices * scalar.index_cycles


@dataclass(slots=True, eq=False)
class Instruction:
    mnemonic: ClassVar[str]
    # Operands that may be zero or negative. Every other number is a count, from 1 up.
    signed: ClassVar[tuple[str, ...]] = ("stride", "step", "pitch")
    reaches_gm: ClassVar[bool] = False  # whether an operand may be in GM

    def __init_subclass__(cls) -> None:
        if "mnemonic" in vars(cls):
            MNEMONICS[cls.mnemonic] = cls

    @property
    def pipe(self) -> str:
        raise NotImplementedError

    def reads(self) -> tuple[Region, ...]:
        return ()

    def writes(self) -> tuple[Region, ...]:
        return ()

    def execute(self, memories: Memories) -> None:
        """Apply the instruction's effect on memory."""

    def cost(self, chip: Chip) -> Cost:
        raise NotImplementedError

    def check_operands(self, chip: Chip) -> None:
        """Refuse operands that this instruction, or this chip, does not take."""

    @property
    def update(self) -> str:
        """How it changes what it writes, such as "add float16". Two alike commute, but writes."""
        return "write"

    def traffic(self) -> list[tuple[str, int]]:
        """The bytes that it reads or writes, by memory."""
        return [(r.start.memory, r.runs * r.nbytes) for r in (*self.reads(), *self.writes())]

    def operations(self) -> tuple[str, int]:
        """The type that it computes in, and the elements that it works on."""
        return "", 0

    def validate(self, chip: Chip, seat: Seat, sizes: dict[str, int]) -> None:
        """Refuse the instruction if that core cannot run it on tensors of these sizes."""
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) is int and value < 1 and not field.name.endswith(self.signed):
                raise ArgumentError(f"{field.name} is {value}, but must be at least 1")
        self.check_operands(chip)
        require_pipe(self.pipe, chip, seat)
        for region in (*self.reads(), *self.writes()):
            _check_region(region, chip, seat, sizes)
        for region in self.writes():
            low, high = region.span
            if region.runs * region.nbytes > high - low:
                raise ArgumentError(f"the runs written from {region.start} overlap; widen a stride")


@dataclass(slots=True, eq=False)
class Recurring(Instruction):
    """An on-chip instruction that tile loops run again and again, so its views are kept."""

    def prepare(self, memories: Memories) -> Callable[[], object]:
        """What applies the instruction's effect on memory."""
        raise NotImplementedError

    def execute(self, memories: Memories) -> None:
        known = memories.prepared
        effect = known.get(self)
        if effect is None:
            if len(known) > 4096:
                known.clear()
            effect = known[self] = self.prepare(memories)
        effect()


def pipes_of(chip: Chip, unit: str) -> tuple[str, ...]:
    missing = set() if "fixpipe" in chip.features else {"fixpipe"}
    if "coupled" not in chip.features:
        missing |= {"vector"} if unit == "cube" else {"cube", "mte1", "fixpipe"}
    return tuple(pipe for pipe in PIPES if pipe not in missing)


def require_pipe(pipe: str, chip: Chip, seat: Seat) -> None:
    if pipe not in PIPES:
        raise unknown("pipe", pipe, PIPES)
    if pipe not in pipes_of(chip, seat.unit):
        raise ArgumentError(f"a {seat.unit} core of {chip.name} has no {pipe} pipe")


def buffers_of(chip: Chip, seat: Seat) -> tuple[str, ...]:
    """Those that it can reach. In a mix kernel, UB is a vector core's and L1 the cube core's."""
    features = set(chip.features)
    if "coupled" in features or seat.unit == "cube" and {"l0c_to_ub", "ub_to_l1"} & features:
        return tuple(ALIGNMENT)
    if seat.unit == "vector":
        return ("ub", "l1") if seat.vectors and "ub_to_l1" in features else ("ub",)
    return ("l1", "l0a", "l0b", "l0c", BIAS_TABLE, *[*SCALE_TABLES.values()] * chip.has("mx"))


def _check_region(region: Region, chip: Chip, seat: Seat, sizes: dict[str, int]) -> None:
    space, memory = region.start.space, region.start.memory
    if memory == "gm":
        if space not in sizes:
            raise unknown("tensor", space, sizes)
        size = sizes[space]
    else:
        if memory not in buffers_of(chip, seat):
            raise ArgumentError(f"a {seat.unit} core of {chip.name} has no path to {memory}")
        size, multiple = buffer_size(chip, memory), ALIGNMENT[memory]
        if region.start.offset % multiple:
            raise ArgumentError(f"misaligned: {region.start} is not a multiple of {multiple} bytes")
        for count, stride in region.loops:
            if count > 1 and stride % multiple:
                raise ArgumentError(
                    f"misaligned: a stride of {stride} in {memory} is not a multiple of {multiple}"
                )
    low, high = region.span
    if low < 0 or high > size:
        raise ArgumentError(
            f"overflow: bytes {low} to {high} are out of bounds of {space}, which has {size}"
        )
    if region.runs * region.nbytes > max(1024 * size, 2**24):
        raise ArgumentError(f"overflow: {region.runs} runs from {region.start} are too many")


def require_memory(name: str, address: Address, *memories: str) -> None:
    if address.memory not in memories:
        raise ArgumentError(f"{name} is {address}, but must be in {' or '.join(memories)}")


def require_feature(chip: Chip, feature: str, what: str) -> None:
    if feature not in chip.features:
        raise ArgumentError(f"{chip.name} has no {what} (the chip feature {feature})")


def require_dtype(dtype: str, name: str = "dtype") -> None:
    if dtype not in SIZES:
        raise ArgumentError(f"{name} is {shown(dtype)}, but must be one of {', '.join(SIZES)}")


def _ragged_ends(region: Region) -> float:
    """How many bursts meet inside a block, as a mean over the alignments that they allow."""
    grain = gcd(BLOCK, region.nbytes, *(stride for count, stride in region.loops if count > 1))
    return (region.runs - 1) * (1 - grain / BLOCK)


def gm_cost(
    chip: Chip, link: str, path: Path, region: Region, issues: int, atomic: bool = False
) -> Cost:
    """The cost of moving a GM region over one of the chip's links.

    L2 moves whole lines, so a short or unaligned run wastes the rest of its lines. The waste is
    the mean over the alignments that the strides allow; it does not depend on the address.
    """
    line, bursts = chip.l2.line, region.runs
    run, runs, align = region.nbytes, 1, line
    for stride, count in sorted([(abs(s), n) for n, s in region.loops if n > 1]):
        if runs == 1 and 0 < stride < run + line:  # no line fits in the gap
            run += (count - 1) * stride
        else:
            runs *= count
            align = gcd(align, stride)
    nbytes = bursts * region.nbytes
    wire = max(nbytes, runs * (round_up(run, align) + line - align))
    port = getattr(chip, link)
    cycles = max(wire / port.rate, bursts) * (chip.mte.atomic_factor if atomic else 1)
    if "ub" in link:  # the others convert as they move
        cycles += _ragged_ends(region) * chip.mte.ragged_burst_cycles
    return Cost(port.startup + cycles, issues, path, nbytes, region.start.space, wire)
