"""Program: a listing that can be printed and saved."""

from dataclasses import dataclass

from npusim.base.files import PathLike, replacing

from .code import Listing, lifetimes, require_hbm
from .disassembler import program_lines
from .spec import TensorSpec


@dataclass(frozen=True, eq=False, repr=False)
class Program(Listing):
    """The result of `lower`, `Builder.build` or `load_program`. `str` gives its assembly text."""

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
