"""A profile's kernel while it is rebuilt from the shapes that the profile records."""

from collections.abc import Sequence
from math import prod
from typing import Any

from npusim.base.errors import ArgumentError
from npusim.isa.spec import TensorSpec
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

    def beside(self, stored: Stored, shape: Sizes) -> Expr:
        """An input that broadcasts to `shape`, even if its format has other axes."""
        try:
            broadcast(stored.shape, shape)
        except ArgumentError:
            if stored.size == prod(shape):
                return self.x(stored, shape)
            if len(shape) > 3 and stored.size == shape[-4] * shape[-1]:  # a bias, beside fractals
                return self.x(stored, (shape[-4], 1, 1, shape[-1]))
            raise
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
