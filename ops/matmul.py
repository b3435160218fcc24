"""MatMul."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npusim.isa.errors import ArgumentError
from npusim.isa.spec import TensorSpec

from . import steps
from .arguments import flag
from .cube.matmul import matmul
from .graph import Graph, Tensor
from .op import Op
from .precision import math_type, precision


@dataclass(frozen=True)
class MatMul(Op):
    """As numpy.matmul: leading axes are a batch, and broadcast."""

    inputs = ("a", "b")
    outputs = ("c",)
    transpose_a: bool = False
    transpose_b: bool = False
    cube_math_type: str | int = "keep_dtype"

    def __post_init__(self) -> None:
        self._set(
            transpose_a=flag("transpose_a", self.transpose_a),
            transpose_b=flag("transpose_b", self.transpose_b),
            cube_math_type=math_type(self.cube_math_type),
        )

    def _lower(self, graph: Graph, *tensors: Tensor) -> Sequence[Tensor]:
        turned = self.transpose_a, self.transpose_b
        shape = product_shape(tensors[0], tensors[1], turned)
        types = precision(
            graph.chip, [tensor.dtype for tensor in tensors], str(self.cube_math_type)
        )
        model = TensorSpec(
            shape, types.promoted, "FRACTAL_NZ" if tensors[0].spec.is_fractal else None
        )
        if any(tensor.is_empty for tensor in tensors):
            return (steps.fill(graph, model),)
        a, b = (steps.cast(graph, tensor, types.stored) for tensor in tensors)
        return (steps.like(graph, multiply(graph, a, b, turned, types.cube, types.stored), model),)


def product_shape(a: Tensor, b: Tensor, turned: tuple[bool, bool]) -> tuple[int, ...]:
    left, right = a.spec.shape, b.spec.shape
    if min(len(left), len(right)) < 2:
        raise ArgumentError(f"a has shape {left} and b {right}, but each needs at least 2 axes")
    (m, k), (other, n) = left[-2:][:: -1 if turned[0] else 1], right[-2:][:: -1 if turned[1] else 1]
    if k != other:
        raise ArgumentError(
            f"a {left} gives {k} columns and b {right} gives {other} rows, which must be equal; "
            "check the shapes, transpose_a and transpose_b"
        )
    try:
        return (*np.broadcast_shapes(left[:-2], right[:-2]), m, n)
    except ValueError:
        raise ArgumentError(
            f"the batch axes of a {left} and b {right} must be equal or 1"
        ) from None


def multiply(
    graph: Graph, a: Tensor, b: Tensor, turned: tuple[bool, bool], cube: str, dtype: str
) -> Tensor:
    """The product in `dtype`: FRACTAL_NZ if `a` is, else plain."""
    direct = graph.has("nd2nz") and graph.has("fixpipe")

    def operand(tensor: Tensor) -> Tensor:
        keep_fractal = tensor.spec.format == "FRACTAL_NZ" and tensor.spec.itemsize > 1
        if not keep_fractal:
            tensor = steps.plain(graph, tensor)
            tensor = tensor.view(tensor.spec.shape)
        return (
            tensor if direct and not keep_fractal else steps.to_format(graph, tensor, "FRACTAL_NZ")
        )

    fractal, (a, b) = a.spec.is_fractal, map(operand, (a, b))
    c = graph.new(
        TensorSpec(product_shape(a, b, turned), dtype, a.spec.format if a.spec.is_fractal else None)
    )
    graph.launch(
        matmul(graph.chip, cube, a.spec, b.spec, c.spec, turned, graph.wishes), a=a, b=b, c=c
    )
    return c if fractal else steps.plain(graph, c)
