"""Op, and `lower`, which turns one into a Program."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.isa.dtypes import canonical
from npusim.isa.errors import ArgumentError, shown
from npusim.isa.files import PathLike
from npusim.isa.program import Program
from npusim.isa.spec import TensorSpec

from .cube.plan import read_wishes
from .graph import Graph, Tensor


class Op:
    """An operator with its arguments. Subclasses are frozen dataclasses."""

    inputs: ClassVar[tuple[str, ...]] = ("a",)
    outputs: ClassVar[tuple[str, ...]] = ("b",)
    _routed: ClassVar[bool] = False

    def _lower(self, graph: Graph, *tensors: Tensor) -> Sequence[Tensor | None]:
        raise NotImplementedError

    def _set(self, **values: Any) -> None:
        """Store normalised arguments, which a frozen dataclass would refuse."""
        vars(self).update(values)


def input_specs(op: Op, given: Sequence[object]) -> tuple[TensorSpec, ...]:
    """The specs of an op's inputs, given as specs or as arrays."""
    if not isinstance(op, Op):
        raise ArgumentError(
            f"op is {shown(op)}, but must be an op such as ops.ConvolutionBackward()"
        )
    if len(given) != len(op.inputs):
        raise ArgumentError(
            f"{type(op).__name__} takes {len(op.inputs)} inputs "
            f"({', '.join(op.inputs) or 'none'}), not {len(given)}"
        )
    return tuple(map(spec_of, op.inputs, given))


def spec_of(name: str, value: object) -> TensorSpec:
    if isinstance(value, np.ndarray | np.generic):
        return TensorSpec(value.shape, canonical(value.dtype.name, f"the dtype of {name}"))
    if not isinstance(value, TensorSpec):
        raise ArgumentError(
            f"{name} is a {type(value).__name__}, but must be a NumPy array or a TensorSpec"
        )
    return value


def lower(
    op: Op,
    *specs: TensorSpec,
    chip: PathLike | Chip = "ascend910b2",
    route: str | None = None,
    tiling: object = None,
) -> Program:
    """The program that computes `op` on `chip` for inputs of these specs.

    `route` forces a named route of a convolution's backward. `tiling` bounds the tiles of the cube
    kernels, with any of the keys m, n, k, k_l1, resident, split_k and cores.
    """
    specs = input_specs(op, specs)
    if route is not None and not op._routed:
        raise ArgumentError(f"route is {shown(route)}, but {type(op).__name__} has no routes")
    graph = Graph(load_chip(chip), route, read_wishes(tiling))
    results = op._lower(graph, *map(graph.new, specs, op.inputs))
    if tiling and not any(kernel.code.unit == "cube" for kernel in graph.kernels):
        raise ArgumentError(
            f"tiling is {shown(tiling)}, but {type(op).__name__} runs no cube kernel here"
        )
    named = [(name, tensor) for name, tensor in zip(op.outputs, results, strict=True) if tensor]
    renamed = {tensor.name: name for name, tensor in named}
    tensors = {renamed.get(name, name): spec for name, spec in graph.tensors.items()}
    tensors |= {name: tensor.spec for name, tensor in named}
    kernels = tuple(
        replace(
            kernel,
            tensors={local: renamed.get(name, name) for local, name in kernel.tensors.items()},
        )
        for kernel in graph.kernels
    )
    outputs = tuple(
        name if tensor else None for name, tensor in zip(op.outputs, results, strict=True)
    )
    return Program(graph.chip, tensors, op.inputs, outputs, kernels, lowered=True)
