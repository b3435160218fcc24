"""The forward convolution, and the transposed one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from npusim.base.errors import ArgumentError
from npusim.isa.dtypes import promote
from npusim.isa.spec import (
    TensorSpec,
    from_logical,
    logical_shape,
)
from npusim.ops.kernels import library
from npusim.ops.kernels.conv_shape import ConvShape
from npusim.ops.kernels.lowering import Lowering
from npusim.ops.kernels.tensor import Tensor

from ..arguments import Ints, Padding, ints, per_axis
from ..basic import cast_like, require_activation
from ..op import Call, Value
from .arguments import ConvOp, require_weight, smallest_input
from .backward import ConvolutionBackward


@dataclass(frozen=True)
class Convolution(ConvOp):
    """The forward convolution, in 1-D, 2-D or 3-D."""

    inputs = ("x", "w")
    optional = ("bias",)
    outputs = ("y",)
    stride: Ints = 1
    padding: Padding = 0
    dilation: Ints = 1
    groups: int = 1
    cube_math_type: str | int = "keep_dtype"

    def _checked(self, x: Tensor, w: Tensor, bias: Any) -> ConvShape:
        require_activation("x", x, (3, 4, 5))
        require_weight(w, len(x.shape))
        _require_bias(bias, w.shape[0])
        return self._shape(x.shape, w.shape, self.groups)

    def infer(self, x: TensorSpec, w: TensorSpec, bias: Any = None) -> Sequence[TensorSpec]:
        shape = self._checked(Tensor("x", x), Tensor("w", w), bias)
        return [from_logical(shape.y, promote(x.dtype, w.dtype), x.format)]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return _gradients(self, call)

    def _lower(
        self, lowering: Lowering, x: Tensor, w: Tensor, bias: Any = None
    ) -> Sequence[Tensor]:
        case = self._case(lowering, self._checked(x, w, bias), x=x, w=w)
        case.make_2d()
        model = from_logical(case.shape.y, case.types.promoted, case.given["x"].spec.format)
        if x.is_empty or w.is_empty:
            y = library.fill(lowering, model)
            y = library.add_bias(lowering, y, bias, 1) if bias else y
        else:
            y = case.forward(case.shape, case.operand("x"), case.operand("w"), model, bias=bias)
        return (case.restore_rank(library.result(lowering, y, model)),)


def _require_bias(bias: Any, filters: int) -> None:
    if bias is not None and bias.shape != (filters,):
        raise ArgumentError(f"bias has shape {bias.shape}, but there are {filters} output channels")


def _gradients(op: ConvOp, call: Call, **transposed: Any) -> Sequence[Value | None]:
    mask = (*call.needed, False)[:3]
    backward = ConvolutionBackward(
        op.stride,
        op.padding,
        op.dilation,
        op.groups,
        op.cube_math_type,
        output_mask=mask,
        **transposed,
    )
    found = backward(call.dy[0], *call.x[:2]) if any(mask) else (None,) * 3
    return [dx and cast_like(dx, x) for dx, x in zip(found, call.x, strict=False)]


@dataclass(frozen=True)
class ConvolutionTranspose(ConvOp):
    """w is [Ci, Co/G, ...]. It runs as the input gradient of the convolution that it reverses."""

    inputs = ("x", "w")
    optional = ("bias",)
    outputs = ("y",)
    _routed = True
    stride: Ints = 1
    padding: Padding = 0
    dilation: Ints = 1
    groups: int = 1
    cube_math_type: str | int = "keep_dtype"
    output_padding: Ints = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(output_padding=ints("output_padding", self.output_padding, 0))

    @property
    def reverse(self) -> "ConvolutionBackward":
        arguments = self.stride, self.padding, self.dilation, self.groups, self.cube_math_type
        return ConvolutionBackward(*arguments, output_mask=(True, False, False))

    def infer(self, x: TensorSpec, w: TensorSpec, bias: Any = None) -> Sequence[TensorSpec]:
        image, weight = Tensor("x", x), Tensor("w", w)
        require_activation("x", image, (3, 4, 5))
        require_weight(weight, len(x.shape))
        _require_bias(bias, weight.shape[1] * self.groups)
        geometry = self._geometry(image.shape, weight.shape, self.groups)
        extra = per_axis("output_padding", self.output_padding, geometry.rank)
        sizes = map(int.__add__, smallest_input(geometry._replace(output=image.shape[2:])), extra)
        shape = (image.shape[0], weight.shape[1] * self.groups, *sizes)
        if min(shape[2:]) < 1:
            raise ArgumentError(f"padding is {self.padding}, which leaves an output of {shape[2:]}")
        checker = replace(self.reverse, transposed=True, output_padding=self.output_padding)
        checker._transposed_shape(shape, image.shape, weight.shape)
        return [from_logical(shape, promote(x.dtype, w.dtype), x.format)]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return _gradients(self, call, transposed=True, output_padding=self.output_padding)

    def _lower(
        self, lowering: Lowering, x: Tensor, w: Tensor, bias: Any = None
    ) -> Sequence[Tensor]:
        (spec,) = self.infer(x.spec, w.spec, bias)
        shape = self._geometry(logical_shape(spec), w.shape, self.groups)
        # The gradient's kernels read only the shape and the format of the reversed input.
        y = self.reverse._backward(
            lowering, shape._replace(output=x.shape[2:]), x, Tensor("", spec), w
        )[0]
        assert y is not None
        return [
            library.result(lowering, library.add_bias(lowering, y, bias, 1), spec) if bias else y
        ]
