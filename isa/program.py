"""Programs: tensors in GM, and the kernels that run on them one after another."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .chip import Chip
from .disassembler import program_lines
from .errors import ArgumentError
from .files import PathLike, replacing
from .instructions import Instruction
from .spec import TensorSpec


@dataclass(frozen=True, eq=False)
class Code:
    """What a kernel's cores run, apart from the tensors that it is launched on."""

    name: str
    unit: str  # "cube" or "vector"
    cores: int
    stream: Callable[[int], list[Instruction]]  # emits one core's instructions when asked
    # Lists the cores in groups whose streams differ only in their GM offsets.
    groups: Callable[[], Sequence[Sequence[int]]]
    macs: int | None = 0  # useful ones; None counts m x n x k of every mmad
    tiling: Mapping[str, Any] = field(default_factory=dict)
    # The busiest core's tiles loaded from GM and mmads, known before any is emitted.
    tiles: int = 0
    mmads: int = 0
    origins: Sequence[Sequence[str]] = ()  # by core, where each instruction was written


@dataclass(frozen=True, eq=False)
class Kernel:
    code: Code
    tensors: Mapping[str, str]  # the program's tensor for each name that the code uses
    layer: str = ""

    @property
    def name(self) -> str:
        return self.code.name

    @property
    def cores(self) -> int:
        return self.code.cores

    def __repr__(self) -> str:
        return f"<Kernel {self.name} on {self.cores} {self.code.unit} cores>"


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """The result of `lower`, `Builder.build` or `load_program`. `str` gives its assembly text."""

    chip: Chip
    tensors: Mapping[str, TensorSpec]
    input_names: tuple[str, ...]
    output_names: tuple[str | None, ...]
    kernels: tuple[Kernel, ...]
    lowered: bool = False  # the tests vouch for lowered programs, so `run` does not check them

    def __post_init__(self) -> None:
        require_hbm(self, self.chip)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self.tensors[name] for name in self.input_names)

    @property
    def outputs(self) -> tuple[TensorSpec | None, ...]:
        return tuple(None if name is None else self.tensors[name] for name in self.output_names)

    @property
    def workspace_bytes(self) -> int:
        """The most GM that intermediate tensors take at one time."""
        peak = live = 0
        for _, born, dead in lifetimes(self):
            live += sum(self.tensors[name].nbytes for name in born)
            peak = max(peak, live)
            live -= sum(self.tensors[name].nbytes for name in dead)
        return peak

    def save(self, path: PathLike) -> None:
        with (
            replacing(path) as temporary,
            temporary.open("w", encoding="utf-8", newline="") as file,
        ):
            file.writelines(line + "\n" for line in program_lines(self))

    def __str__(self) -> str:
        return "\n".join(program_lines(self)) + "\n"

    def __repr__(self) -> str:
        return f"<Program for {self.chip.name}: {', '.join(k.name for k in self.kernels)}>"


def lifetimes(program: Program) -> Iterator[tuple[Kernel, set[str], set[str]]]:
    """Each kernel, with the workspace tensors that it is the first and the last to use."""
    lasting = {*program.input_names, *program.output_names}
    last = {name: kernel for kernel in program.kernels for name in kernel.tensors.values()}
    seen: set[str] = set()
    for kernel in program.kernels:
        used = {name for name in kernel.tensors.values() if name not in lasting}
        yield kernel, used - seen, {name for name in used if last[name] is kernel}
        seen |= used


def gm_bytes(program: Program) -> int:
    lasting = {*program.input_names, *program.output_names}
    return program.workspace_bytes + sum(program.tensors[n].nbytes for n in lasting if n)


def require_hbm(program: Program, chip: Chip) -> None:
    require_fits("the tensors", gm_bytes(program), chip)


def require_fits(what: str, nbytes: int, chip: Chip) -> None:
    if nbytes > chip.hbm.size:
        raise ArgumentError(
            f"{what} would take {nbytes:,} bytes, but the HBM of {chip.name} has "
            f"{chip.hbm.size:,}; use a smaller batch or a larger hbm.size"
        )
