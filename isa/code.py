"""A program as data: tensors in GM, and the kernels that run on them one after another."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from npusim.base.errors import ArgumentError

from .chip import Chip
from .dtypes import Array
from .instructions import Instruction
from .spec import TensorSpec
from .stream import Item, Steps, unrolled

STAND_IN = " (stand-in)"  # ends the name of a kernel that takes the place of an op that we lack


@dataclass(frozen=True, eq=False)
class Code:
    """What a kernel's cores run, apart from the tensors that it is launched on."""

    name: str
    unit: str  # "cube", "vector", or "mix" for groups of a cube core and its vector cores
    cores: int
    items: Callable[[int], Sequence[Item]]  # emits one core's stream when asked, with its loops
    # Lists the cores in groups whose streams differ only in their GM offsets.
    groups: Callable[[], Sequence[Sequence[int]]]
    macs: int | None = 0  # useful ones; None counts m x n x k of every mmad
    tiling: Mapping[str, Any] = field(default_factory=dict)
    # The busiest core's tiles loaded from GM and mmads, known before any is emitted.
    tiles: int = 0
    mmads: int = 0
    origins: Callable[[int], Sequence[str]] | None = None  # where each instruction was written
    syncs: bool = False  # whether its cores wait for each other, and so cannot run in turn
    meetings: int = 0  # the sync_alls of each core, if it was lowered
    vectors: int = 0  # in a mix kernel, the vector cores that follow each cube core
    flags_reach_all: bool = False  # whether a cross-core flag has the scope "all"
    # How far a core's addresses in each tensor lie from a like core's, if each has one distance.
    distance: Callable[[int, int], Steps | None] | None = None
    halves: tuple[str, ...] = ()  # the tensors that go to L1, if all are float16 and go only there

    def stream(self, core: int) -> list[Instruction]:
        return unrolled(self.items(core))

    def first_alike(self) -> dict[int, int]:
        """For each core, the first of its group."""
        return {core: group[0] for group in self.groups() for core in group}

    def unit_of(self, core: int) -> str:
        if self.unit != "mix":
            return self.unit
        return "vector" if core % (1 + self.vectors) else "cube"

    def group_of(self, core: int) -> range:
        """In a mix kernel, the cube core and its vector cores; else the core alone."""
        first = core - core % (1 + self.vectors)
        return range(first, first + 1 + self.vectors)

    def number_of(self, core: int) -> int:
        """Its number among the chip's cores of its kind."""
        group, member = divmod(core, 1 + self.vectors)
        return group * self.vectors + member - 1 if member else group

    def cores_of(self, unit: str) -> list[int]:
        return [core for core in range(self.cores) if self.unit_of(core) == unit]

    def senders(self, core: int, scope: str) -> Sequence[int]:
        """The cores that must all set a cross-core flag before this one's wait ends."""
        if scope == "all":
            return self.cores_of(self.unit_of(core))
        group = self.group_of(core)
        if core == group[0]:
            return group[1:] if scope == "group" else ()
        return group[:1] if scope == "group" else group[1:]


@dataclass(frozen=True, eq=False)
class Kernel:
    code: Code
    tensors: Mapping[str, str]  # the program's tensor for each name that the code uses
    layer: str = ""
    phase: str = ""
    remake: Callable[[], Code] | None = None  # if it was lowered, lowers its code again

    def __getstate__(self) -> dict[str, Any]:
        """Lowered code is closures, which cannot be pickled. A copy remakes them when it must."""
        if self.remake is None:
            return vars(self)
        code = replace(
            self.code,
            items=partial(_ask, self.remake, "items"),
            groups=partial(_ask, self.remake, "groups"),
            origins=self.code.origins and partial(_ask, self.remake, "origins"),
            distance=self.code.distance and partial(_ask, self.remake, "distance"),
        )
        return vars(self) | {"code": code}

    @property
    def name(self) -> str:
        return self.code.name

    @property
    def cores(self) -> int:
        return self.code.cores

    def __repr__(self) -> str:
        return f"<Kernel {self.name} on {self.cores} {self.code.unit} cores>"


def _ask(remake: Callable[[], Code], name: str, *arguments: int) -> Any:
    return getattr(remake(), name)(*arguments)


@dataclass(frozen=True, eq=False, repr=False)
class Listing:
    chip: Chip
    tensors: Mapping[str, TensorSpec]
    input_names: tuple[str, ...]
    output_names: tuple[str | None, ...]
    kernels: tuple[Kernel, ...]
    lowered: bool = False  # the tests vouch for lowered programs, so `run` does not check them
    constants: Mapping[str, Array] = field(default_factory=dict)  # inputs that travel inside
    # For an output that is the new value of an input, that input: it is updated in place.
    updates: Mapping[str, str] = field(default_factory=dict)

    @property
    def given(self) -> set[str]:
        """The tensors that hold their values before the first kernel."""
        return {*self.input_names, *self.constants}


def lifetimes(program: Listing) -> Iterator[tuple[Kernel, set[str], set[str]]]:
    """Each kernel, with the workspace tensors that it is the first and the last to use."""
    lasting = {*program.given, *program.output_names}
    last = {name: kernel for kernel in program.kernels for name in kernel.tensors.values()}
    seen: set[str] = set()
    for kernel in program.kernels:
        used = {name for name in kernel.tensors.values() if name not in lasting}
        yield kernel, used - seen, {name for name in used if last[name] is kernel}
        seen |= used


def memory_in_use(program: Listing) -> list[int]:
    """The bytes of GM that are held before the first kernel, and then during each."""
    size = {name: spec.nbytes for name, spec in program.tensors.items()}
    unwritten = {name for name in program.output_names if name} - program.given
    last = {name: at for at, k in enumerate(program.kernels) for name in k.tensors.values()}
    live = sum(size[name] for name in program.given)
    held = [live]
    for at, (kernel, born, dead) in enumerate(lifetimes(program)):
        for output in unwritten.intersection(kernel.tensors.values()):
            unwritten.remove(output)
            old = program.updates.get(output)
            in_place = old is not None and last.get(old, at) <= at
            live += size[output] - (size[old] if old and in_place else 0)
        live += sum(size[name] for name in born)
        held.append(live)
        live -= sum(size[name] for name in dead)
    return held


def gm_bytes(program: Listing) -> int:
    return max(memory_in_use(program))


def require_hbm(program: Listing, chip: Chip) -> None:
    require_fits("the tensors", gm_bytes(program), chip)


def require_fits(what: str, nbytes: int, chip: Chip) -> None:
    if nbytes > chip.hbm.size:
        raise ArgumentError(
            f"{what} would take {nbytes:,} bytes ({nbytes / 2**30:,.1f} GiB), but the HBM of "
            f"{chip.name} has {chip.hbm.size:,}; use a smaller batch or a larger hbm.size"
        )
