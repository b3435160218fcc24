"""A profile's kernel while it is rebuilt from the shapes that the profile records."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any, TypeVar

from npusim.base.errors import ArgumentError
from npusim.isa.spec import TensorSpec, ceil_div
from npusim.ops.graph.layouts import handed
from npusim.ops.kernels.compiler.expr import Expr, broadcast
from npusim.ops.kernels.compiler.partition import evaluate, read
from npusim.ops.kernels.lowering import Lowering
from npusim.ops.kernels.strides import Sizes
from npusim.ops.kernels.tensor import Tensor
from npusim.ops.operators.op import Op

from .launch import Launch, Stored

# For each fractal shape, the plain one that a TransData has shown for it.
Logical = dict[tuple[str, Sizes], Sizes]
Rule = Callable[["Site"], object]
Entry = TypeVar("Entry")
SOME = 0.5  # stands for any scalar, as time does not depend on values


def by_name(table: Mapping[str, Entry]) -> dict[str, Entry]:
    """From a table whose keys each list several types."""
    return {name: entry for names, entry in table.items() for name in names.split()}


class Site:
    """A rule launches kernels on `lowering`, and says in `notes` what it had to infer."""

    def __init__(self, launch: Launch, lowering: Lowering, logical: Logical) -> None:
        self.launch, self.lowering, self.logical = launch, lowering, logical
        self.inputs, self.outputs = launch.inputs, launch.outputs
        self.notes: list[str] = []

    @property
    def math_type(self) -> str:
        return "allow_fp32_down_precision" if self.launch.hf32 else "keep_dtype"

    def x(self, stored: Stored | int, shape: Sequence[int] | None = None) -> Expr:
        """An input, by itself or by its place. Its axes are those of its storage."""
        stored = self.inputs[stored] if isinstance(stored, int) else stored
        return read(
            self.lowering.new(TensorSpec(stored.shape if shape is None else shape, stored.type))
        )

    def rows(self, place: int, width: int | None = None) -> Expr:
        """An input as a matrix. In FRACTAL_NZ, its rows are taken as if they were whole."""
        tensor = self.inputs[place]
        if width is None:
            width = tensor.shape[-1] * (tensor.shape[-4] if tensor.format == "FRACTAL_NZ" else 1)
        return self.x(tensor, (tensor.size // width, width))

    def beside(self, stored: Stored, shape: Sizes) -> Expr:
        """An input that broadcasts to `shape`, even if its format has other axes."""
        is_nz = any(t.format == "FRACTAL_NZ" for t in self.outputs) and len(shape) > 3
        options = [_as_fractals(stored.shape, shape)] if is_nz and not stored.is_fractal else []
        options.append(stored.shape)
        if stored.size == prod(shape):
            options.append(shape)
        if len(shape) > 3 and stored.size == shape[-4] * shape[-1]:  # a bias, beside fractals
            options.append((shape[-4], 1, 1, shape[-1]))
        for option in options:
            with suppress(ArgumentError):
                if broadcast(option, shape) == shape:
                    return self.x(stored, option)
        broadcast(stored.shape, shape)
        return self.x(stored)

    def give(self, *results: Expr, outputs: Sequence[Stored] | None = None) -> list[Tensor]:
        """Store results in the types of the recorded outputs, or else of the first input."""
        like = [*(self.outputs if outputs is None else outputs), *self.inputs[:1] * len(results)]
        rounded = [x.to(stored.type) for x, stored in zip(results, like, strict=False)]
        return evaluate(self.lowering, self.launch.type, rounded)

    def run(self, op: Op, *specs: TensorSpec, keep: str = "") -> Any:
        """Lower an op, and keep its kernels whose names end so: the profile lists the rest."""
        lowering, first = self.lowering, len(self.lowering.kernels)
        tensors = [handed(lowering, op, lowering.new(spec), spec) for spec in specs]
        results = op._lower(lowering, *tensors)
        lowering.kernels[first:] = [k for k in lowering.kernels[first:] if k.name.endswith(keep)]
        return results


def _as_fractals(plain: Sizes, fractal: Sizes) -> Sizes:
    """A matrix, a row or a column, such as an attention mask, in the axes of FRACTAL_NZ."""
    *batch, rows, columns = (1, 1, *plain)[min(2, len(plain)) :]
    m0, n0 = (
        block if size > 1 else 1 for size, block in zip((rows, columns), fractal[-2:], strict=True)
    )
    return *batch, ceil_div(columns, n0), ceil_div(rows, m0), m0, n0
