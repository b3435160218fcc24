"""A program as data: tensors in GM, and the kernels that run on them one after another."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from npusim.base.errors import ArgumentError
from npusim.base.frozen import Frozen

from .chip import Chip
from .control_flow import Reader, nominal, resolved
from .dtypes import Array
from .instructions import Instruction
from .plan import Plan
from .sections import Section
from .spec import TensorSpec
from .stream import Item, Offsets, unrolled

LINK = "link"  # the unit of a transfer between chips, which takes no core
STAND_IN = " (stand-in)"  # ends the name of a kernel that takes the place of an op that we lack


class Share(NamedTuple):
    """A core runs the stream of core `body`, with each tensor's addresses so much further on."""

    body: int
    offsets: Offsets


@dataclass(frozen=True)
class Code(Frozen):
    """What a kernel's cores run, apart from the tensors that it is launched on."""

    name: str
    unit: str  # "cube", "vector", or "mix" for groups of a cube core and its vector cores
    cores: int
    plan: Plan
    macs: int | None = 0  # useful ones; None counts m x n x k of every mmad
    tiling: Mapping[str, Any] = field(default_factory=dict)
    # The busiest core's tiles loaded from GM and mmads, known before any is emitted.
    tiles: int = 0
    mmads: int = 0
    syncs: bool = False  # whether its cores wait for each other, and so cannot run in turn
    barriers: int = 0  # the sync_alls of each core, if it was lowered
    vectors: int = 0  # in a mix kernel, the vector cores that follow each cube core
    flags_reach_all: bool = False  # whether a cross-core flag has the scope "all"
    reads_control: bool = False  # whether its addresses or trip counts come from GM
    halves: tuple[str, ...] = ()  # the tensors that go to L1, if all are float16 and go only there

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.name, self.plan))

    def items(self, core: int) -> Sequence[Item]:
        """What is timed, with the nominal values for all that the scalar unit reads from GM."""
        return self.stream(core) if self.reads_control else self.plan.items(core)

    def sample(self, core: int) -> Sequence[Item]:
        return self.stream(core) if self.reads_control else self.plan.sample(core)

    def text(self, core: int) -> list[Instruction]:
        """The instructions as assembly text has them."""
        return unrolled(self.plan.items(core))

    def stream(self, core: int, read: Reader = nominal) -> list[Instruction]:
        """The instructions that the core runs."""
        return resolved(self.text(core), read).stream if self.reads_control else self.text(core)

    def origins(self, core: int, read: Reader = nominal) -> Sequence[str] | None:
        """For each instruction of `stream`, the line of the user's source that it comes from."""
        lines = self.plan.origins(core)
        if lines and self.reads_control:
            return [lines[place] for place in resolved(self.text(core), read).places]
        return lines

    @cached_property
    def groups(self) -> Sequence[Sequence[int]]:
        """Of equivalent cores, whose streams differ only in their GM offsets."""
        return equivalent_cores(self.plan.signatures())

    @cached_property
    def sample_groups(self) -> Sequence[Sequence[int]]:
        """Of the cores that one sample stands for."""
        is_sampled = self.plan.is_sampled
        return equivalent_cores(self.plan.sample_signatures()) if is_sampled else self.groups

    @cached_property
    def representatives(self) -> Mapping[int, int]:
        """For each core, the first of its group."""
        return firsts_of(self.groups)

    @cached_property
    def shares(self) -> Sequence[Share]:
        """For each core. It has a body of its own if no offsets lead to it from its group's."""
        found = []
        for core, first in sorted(self.representatives.items()):
            offsets = self.plan.offsets(first, core) if core != first else None
            if offsets is None or min(offsets.values(), default=0) < 0:
                found.append(Share(core, {}))
            else:
                found.append(Share(first, offsets))
        return found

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


def firsts_of(groups: Sequence[Sequence[int]]) -> dict[int, int]:
    return {core: group[0] for group in groups for core in group}


def equivalent_cores(signatures: Sequence[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for core, signature in enumerate(signatures):
        groups.setdefault(signature, []).append(core)
    return list(groups.values())


@dataclass(frozen=True)
class Kernel:
    code: Code
    tensors: Mapping[str, str] = field(hash=False)  # the program's for each name in the code
    layer: str = ""
    phase: str = ""
    route: str | None = None  # of the convolution's gradient that it works for
    section: Section = Section()
    op: int | None = field(default=None, compare=False)  # the host launches an op's kernels at once
    recomputes: bool = False  # what the forward pass had, and did not keep

    @property
    def name(self) -> str:
        return self.code.name

    @property
    def cores(self) -> int:
        return self.code.cores

    @property
    def unit(self) -> str:
        return self.code.unit

    def __repr__(self) -> str:
        where = f"{self.cores} {self.unit} cores" if self.cores else "the links"
        return f"<Kernel {self.name} on {where}>"


class Role(NamedTuple):
    """What a tensor is to the user."""

    name: str
    kind: str
    layer: str = ""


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
    roles: Mapping[str, Role] = field(default_factory=dict)  # of a network's tensors

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listing) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(self.kernels)

    def _content(self) -> dict[str, Any]:
        constants = {name: array.tobytes() for name, array in self.constants.items()}
        return vars(self) | {"constants": constants}

    def role(self, name: str) -> Role:
        if name in self.roles:
            return self.roles[name]
        kind = "activation" if name in self.output_names else "workspace"
        return Role(name, "input" if name in self.input_names else kind)

    @property
    def given(self) -> set[str]:
        """The tensors that hold their values before the first kernel."""
        return {*self.input_names, *self.constants}

    @property
    def read_only(self) -> set[str]:
        """Those that are given, but for the inputs that are outputs too: they may be updated."""
        return {*self.input_names}.difference(self.output_names).union(self.constants)


def lifetimes(program: Listing) -> Iterator[tuple[Kernel, set[str], set[str]]]:
    """Each kernel, with the workspace tensors that it is the first and the last to use."""
    lasting = {*program.given, *program.output_names}
    last = {name: kernel for kernel in program.kernels for name in kernel.tensors.values()}
    seen: set[str] = set()
    for kernel in program.kernels:
        used = {name for name in kernel.tensors.values() if name not in lasting}
        yield kernel, used - seen, {name for name in used if last[name] is kernel}
        seen |= used


def held_sizes(program: Listing) -> dict[str, int]:
    """The bytes that each tensor takes. An output that replaces its input adds none to those."""
    sizes = {name: spec.nbytes for name, spec in program.tensors.items()}
    uses = [(name, at) for at, k in enumerate(program.kernels) for name in k.tensors.values()]
    first, last, given = dict(reversed(uses)), dict(uses), program.given
    for new, old in program.updates.items():
        if new not in given and new in first and last.get(old, 0) <= first[new]:
            sizes[new] = max(sizes[new] - sizes[old], 0)
    return sizes


def gm_bytes(program: Listing) -> int:
    """The most that is held at once, if each kernel runs once and in order."""
    sizes, unwritten = held_sizes(program), set(program.output_names) - program.given
    peak = live = sum(sizes[name] for name in program.given)
    for kernel, born, dead in lifetimes(program):
        outputs = unwritten.intersection(kernel.tensors.values())
        unwritten -= outputs
        live += sum(sizes[name] for name in (*born, *outputs) if name)
        peak = max(peak, live)
        live -= sum(sizes[name] for name in dead)
    return peak


def require_hbm(program: Listing, chip: Chip) -> None:
    require_fits("the tensors", gm_bytes(program), chip)


def require_fits(what: str, nbytes: int, chip: Chip) -> None:
    if nbytes > chip.hbm.size:
        raise ArgumentError(
            f"{what} would take {nbytes:,} bytes ({nbytes / 2**30:,.1f} GiB), but the HBM of "
            f"{chip.name} has {chip.hbm.size:,}; use a smaller batch or a larger hbm.size"
        )
