"""The ops that move, convert or sum one tensor on the vector cores."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from npusim.isa.dtypes import canonical
from npusim.isa.errors import ArgumentError, shown, whole
from npusim.isa.spec import WEIGHT_FORMATS, TensorSpec, format_name

from . import steps
from .arguments import Ints, Padding, as_tuple, ints, pad_pairs, padding, per_axis
from .graph import Graph, Tensor
from .op import Op


def require_activation(name: str, tensor: Tensor, ranks: Sequence[int]) -> None:
    if len(tensor.shape) not in ranks:
        raise ArgumentError(
            f"{name} has shape {tensor.spec.shape}, but must have {' or '.join(map(str, ranks))} "
            "axes: "
            "batch, channels and the spatial ones"
        )
    if tensor.spec.format.startswith("FRACTAL") or tensor.spec.format == "DHWCN":
        raise ArgumentError(
            f"{name} is {tensor.spec.format}, but must be channels first, channels last or "
            "(ND)C1HWC0"
        )


def _axes(name: str, value: Ints, shape: Sequence[int]) -> list[int]:
    rank, given = len(shape), as_tuple(value)
    if any(not -rank <= axis < rank for axis in given) or len(
        {axis % rank for axis in given}
    ) < len(given):
        raise ArgumentError(
            f"{name} is {shown(value)}, but shape {tuple(shape)} takes axes {-rank} to "
            f"{rank - 1}, each once"
        )
    return [axis % rank for axis in given]


def _refractal(graph: Graph, result: Tensor, source: Tensor) -> Tensor:
    """A fractal input gives a fractal result, where the format can still hold it."""
    if not source.spec.is_fractal:
        return result
    try:
        spec = TensorSpec(result.shape, result.dtype, source.spec.format, groups=source.spec.groups)
    except ArgumentError:
        return result
    return steps.like(graph, result, spec)


@dataclass(frozen=True)
class TransData(Op):
    """The same tensor in another format. `groups` is that of the FRACTAL_Z side."""

    format: str
    groups: int = 1

    def __post_init__(self) -> None:
        self._set(format=format_name(self.format), groups=whole("groups", self.groups, 1))

    def _lower(self, graph: Graph, *tensors: Tensor) -> Sequence[Tensor]:
        (a,) = tensors
        if self.format not in WEIGHT_FORMATS.values():
            a = graph.regroup(a, self.groups) if self.groups > 1 else a
        return (
            steps.fresh(graph, "TransData", steps.to_format(graph, a, self.format, self.groups), a),
        )


@dataclass(frozen=True)
class Cast(Op):
    """The same tensor in another type, rounded to nearest."""

    dtype: Any

    def __post_init__(self) -> None:
        self._set(dtype=canonical(self.dtype))

    def _lower(self, graph: Graph, *tensors: Tensor) -> Sequence[Tensor]:
        return (steps.fresh(graph, "Cast", steps.cast(graph, tensors[0], self.dtype), tensors[0]),)


@dataclass(frozen=True)
class Transpose(Op):
    """As numpy.transpose."""

    perm: Sequence[int]

    def __post_init__(self) -> None:
        self._set(perm=as_tuple(ints("perm", self.perm, None)))

    def _lower(self, graph: Graph, *tensors: Tensor) -> Sequence[Tensor]:
        (a,) = tensors
        perm = _axes("perm", self.perm, a.spec.shape)
        if len(perm) != len(a.shape):
            raise ArgumentError(
                f"perm is {self.perm}, but must name all {len(a.shape)} axes of {a.spec.shape}"
            )
        return (_refractal(graph, steps.transpose(graph, steps.plain(graph, a), perm), a),)


@dataclass(frozen=True)
class Tile(Op):
    """As numpy.tile."""

    reps: Ints

    def __post_init__(self) -> None:
        self._set(reps=ints("reps", self.reps, 0))

    def _lower(self, graph: Graph, *tensors: Tensor) -> Sequence[Tensor]:
        (a,), reps = tensors, as_tuple(self.reps)
        source = steps.plain(graph, a)
        source = source.view((1,) * (len(reps) - len(a.shape)) + source.spec.shape)
        return (
            _refractal(
                graph, steps.tile(graph, source, (1,) * (len(a.shape) - len(reps)) + reps), a
            ),
        )


@dataclass(frozen=True)
class ReduceSum(Op):
    """As numpy.sum, added up in float32. The result is plain."""

    axes: Ints

    def __post_init__(self) -> None:
        self._set(axes=ints("axes", self.axes, None))

    def _lower(self, graph: Graph, *tensors: Tensor) -> Sequence[Tensor]:
        return (steps.sum_over(graph, tensors[0], _axes("axes", self.axes, tensors[0].spec.shape)),)


@dataclass(frozen=True)
class Fill(Op):
    """A tensor full of `value`."""

    inputs = ()
    shape: Ints
    value: float
    dtype: Any

    def __post_init__(self) -> None:
        if (
            not isinstance(self.value, Real)
            or isinstance(self.value, int)
            and self.value.bit_length() > 1000
        ):
            raise ArgumentError(f"value is {shown(self.value)}, but must be a number")
        self._set(
            shape=as_tuple(ints("shape", self.shape, 0)),
            value=float(self.value),
            dtype=canonical(self.dtype),
        )

    def _lower(self, graph: Graph, *tensors: Tensor) -> Sequence[Tensor]:
        return (steps.fill(graph, TensorSpec(self.shape, self.dtype), self.value),)


@dataclass(frozen=True)
class Dilation(Op):
    """The pixels `dilations` apart with zeros between, then padded; negative `pads` crop."""

    dilations: Ints
    pads: Padding = 0

    def __post_init__(self) -> None:
        self._set(
            dilations=ints("dilations", self.dilations, 1), pads=padding("pads", self.pads, None)
        )

    def _lower(self, graph: Graph, *tensors: Tensor) -> Sequence[Tensor]:
        (a,) = tensors
        require_activation("a", a, (3, 4, 5))
        rank = len(a.shape) - 2
        spacing, (before, after) = (
            per_axis("dilations", self.dilations, rank),
            pad_pairs("pads", self.pads, rank),
        )
        sizes = [
            max((n - 1) * d + 1, 0) + b + e
            for n, d, b, e in zip(a.shape[2:], spacing, before, after, strict=True)
        ]
        if min(sizes) < 0:
            raise ArgumentError(
                f"pads is {self.pads}, which crops {a.shape[2:]} to {tuple(sizes)}; crop less"
            )
        if rank > 1:
            return (steps.like(graph, steps.dilate(graph, a, spacing, before, sizes), a.spec),)
        row = a.view((*a.shape[:2], 1, a.shape[2]))
        spread = steps.like(
            graph, steps.dilate(graph, row, (1, *spacing), (0, *before), (1, *sizes)), row.spec
        )
        return (spread.view((*a.shape[:2], *sizes), a.spec.format),)
