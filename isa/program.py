"""Program: a listing that can be printed and saved."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

from npusim.base import markup
from npusim.base.files import PathLike, replacing

from .code import Kernel, Listing, lifetimes
from .disassembler import instruction_text, program_lines
from .spec import TensorSpec
from .stream import written

_MOST_LISTED = 50  # kernels in a notebook
_MOST_LINES = 40


@dataclass(frozen=True, eq=False, repr=False)
class Program(Listing):
    """The result of `lower`, `Builder.build` or `load_program`. `str` gives its assembly text."""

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

    def _repr_html_(self) -> str:
        """Its tensors and kernels, and the start of the first kernels' assembly text."""
        roles = dict.fromkeys(self.input_names, "input")
        roles |= {name: "output" for name in self.output_names if name}
        specs = ((name, role, self.tensors[name]) for name, role in roles.items())
        tensors = [(name, role, s.shape, s.dtype, s.format) for name, role, s in specs]
        kernels = [
            (k.name, k.unit, k.cores, k.route or "", *map(_pairs, (k.tensors, k.code.tiling)))
            for k in self.kernels[:_MOST_LISTED]
        ]
        caption = f"{len(self.kernels)} kernels for {self.chip.name}"
        return "".join(
            [
                markup.table("tensors", ["name", "role", "shape", "type", "format"], tensors),
                markup.table(
                    caption, ["kernel", "unit", "cores", "route", "on", "tiling"], kernels
                ),
                *(
                    markup.folded(f"{kernel.name}, core 0", markup.preformatted(_start(kernel)))
                    for kernel in self.kernels[:_MOST_LISTED]
                ),
            ]
        )


def _pairs(named: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={value}" for key, value in named.items())


def _start(kernel: Kernel) -> str:
    """With the body of a loop once."""
    some = list(islice(written(kernel.code.sample(0)), _MOST_LINES + 1))
    lines = [instruction_text(x, kernel.tensors) for x in some[:_MOST_LINES]]
    return "\n".join(lines + ["..."] * (len(some) > _MOST_LINES))
