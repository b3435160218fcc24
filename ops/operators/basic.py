"""The ops that move, convert or sum one tensor on the vector cores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from npusim.base.errors import ArgumentError, whole
from npusim.isa.dtypes import canonical
from npusim.isa.spec import WEIGHT_FORMATS, TensorSpec, format_name

from ..kernels import library
from ..kernels.compiler import maths
from ..kernels.compiler.access import has_strides
from ..kernels.compiler.expr import Expr, full
from ..kernels.compiler.partition import evaluate
from ..kernels.lowering import Lowering
from ..kernels.strides import inverse
from ..kernels.tensor import Tensor
from .arguments import (
    Ints,
    Padding,
    as_tuple,
    ints,
    number,
    pad_pairs,
    padding,
    per_axis,
    permutation,
)
from .op import Call, FloatOp, Op, Value
from .vector_op import VectorOp

_LARGEST_FLOAT8 = 448.0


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


def _refractal(lowering: Lowering, result: Tensor, source: Tensor) -> Tensor:
    """A fractal input gives a fractal result, where the format can still hold it."""
    if not source.spec.is_fractal:
        return result
    try:
        spec = TensorSpec(result.shape, result.dtype, source.spec.format, groups=source.spec.groups)
    except ArgumentError:
        return result
    return library.converted_like(lowering, result, spec)


@dataclass(frozen=True)
class TransData(Op):
    """The same tensor in another format. `groups` is that of the FRACTAL_Z side."""

    format: str
    groups: int = 1

    def __post_init__(self) -> None:
        self._set(format=format_name(self.format), groups=whole("groups", self.groups, 1))

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor]:
        (a,) = tensors
        if self.format not in WEIGHT_FORMATS.values():
            a = lowering.regroup(a, self.groups) if self.groups > 1 else a
        return (
            library.fresh(
                lowering, "TransData", library.to_format(lowering, a, self.format, self.groups), a
            ),
        )


@dataclass(frozen=True)
class Cast(VectorOp):
    """The same tensor in another type. Floats round to nearest, and are cut to integers."""

    _takes = "as stored"
    dtype: Any

    def __post_init__(self) -> None:
        self._set(dtype=canonical(self.dtype))

    def compute(self, a: Expr) -> Expr:
        if self.dtype == "float8_e4m3fn" != a.dtype:  # which has no infinity to overflow to
            a = maths.clamp(a.to("float32"), -_LARGEST_FLOAT8, _LARGEST_FLOAT8)
        return a.to(self.dtype)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [cast_like(call.dy[0], call.x[0])]

    def _lower(self, lowering: Lowering, a: Tensor) -> Sequence[Tensor | None]:
        if a.strides is not None or lowering.fractal and has_strides(a.spec):
            return super()._lower(lowering, a)
        return (
            library.fresh(lowering, "Cast", library.cast(lowering, a, self.dtype, self.compute), a),
        )


def cast_to(value: Value, dtype: str) -> Any:
    return value if value.dtype == dtype else Cast(dtype)(value)


def cast_like(value: Value, model: Value | None) -> Any:
    """None if there is no model."""
    return None if model is None else cast_to(value, model.dtype)


@dataclass(frozen=True)
class Transpose(Op):
    """As numpy.transpose."""

    perm: Sequence[int]

    def __post_init__(self) -> None:
        self._set(perm=as_tuple(ints("perm", self.perm, None)))

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor]:
        (a,) = tensors
        perm = permutation("perm", self.perm, a.spec.shape)
        return (
            _refractal(lowering, library.transpose(lowering, library.plain(lowering, a), perm), a),
        )

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [Transpose(inverse(permutation("perm", self.perm, call.x[0].shape)))(call.dy[0])]


@dataclass(frozen=True)
class Tile(Op):
    """As numpy.tile."""

    reps: Ints

    def __post_init__(self) -> None:
        self._set(reps=ints("reps", self.reps, 0))

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor]:
        (a,), reps = tensors, as_tuple(self.reps)
        source = library.plain(lowering, a)
        source = source.view((1,) * (len(reps) - len(a.shape)) + source.spec.shape)
        return (
            _refractal(
                lowering,
                library.tile(lowering, source, (1,) * (len(a.shape) - len(reps)) + reps),
                a,
            ),
        )


@dataclass(frozen=True)
class Fill(Op):
    """A tensor full of `value`."""

    inputs = ()
    shape: Ints
    value: float
    dtype: Any

    def __post_init__(self) -> None:
        self._set(
            shape=as_tuple(ints("shape", self.shape, 0)),
            value=number("value", self.value),
            dtype=canonical(self.dtype),
        )
        if not self._is_long:
            self._set(value=float(self.value))

    @property
    def _is_long(self) -> bool:
        """Whether it is an integer past those that an instruction's scalar holds."""
        return self.dtype == "int64" and isinstance(self.value, int) and abs(self.value) > 2**53

    def infer(self) -> Sequence[TensorSpec]:
        return [TensorSpec(self.shape, self.dtype)]

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor]:
        if self._is_long:
            return evaluate(lowering, self.label, [full(as_tuple(self.shape), self.value, "int64")])
        return (library.fill(lowering, TensorSpec(self.shape, self.dtype), self.value),)


@dataclass(frozen=True)
class Dilation(FloatOp):
    """The pixels `dilations` apart with zeros between, then padded; negative `pads` crop."""

    _takes = "images"
    dilations: Ints
    pads: Padding = 0

    def __post_init__(self) -> None:
        self._set(
            dilations=ints("dilations", self.dilations, 1), pads=padding("pads", self.pads, None)
        )

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor]:
        (a,) = tensors
        require_activation("a", a, (3, 4, 5))
        rank = len(a.shape) - 2
        spacing = per_axis("dilations", self.dilations, rank)
        before, after = pad_pairs("pads", self.pads, rank)
        sizes = [
            max((n - 1) * d + 1, 0) + b + e
            for n, d, b, e in zip(a.shape[2:], spacing, before, after, strict=True)
        ]
        if min(sizes) < 0:
            raise ArgumentError(
                f"pads is {self.pads}, which crops {a.shape[2:]} to {tuple(sizes)}; crop less"
            )
        if rank > 1:
            return (
                library.converted_like(
                    lowering, library.dilate(lowering, a, spacing, before, sizes), a.spec
                ),
            )
        row = a.view((*a.shape[:2], 1, a.shape[2]))
        spread = library.converted_like(
            lowering,
            library.dilate(lowering, row, (1, *spacing), (0, *before), (1, *sizes)),
            row.spec,
        )
        return (spread.view((*a.shape[:2], *sizes), a.spec.format),)
