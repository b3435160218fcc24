"""What the convolution ops share: their arguments, and the checks that shapes fit together."""

from npusim.base.errors import ArgumentError, whole
from npusim.isa.spec import (
    ACTIVATION_FORMATS,
    ceil_div,
)
from npusim.ops.kernels.conv_shape import ConvShape
from npusim.ops.kernels.lowering import Lowering
from npusim.ops.kernels.strides import Sizes
from npusim.ops.kernels.tensor import Tensor

from ..arguments import Ints, Padding, ints, pad_pairs, padding, per_axis
from ..op import FloatOp
from ..precision import math_type
from .case import ConvCase


class ConvOp(FloatOp):
    _takes = "images"
    stride: Ints
    padding: Padding
    dilation: Ints
    groups: int
    cube_math_type: str | int

    def __post_init__(self) -> None:
        self._set(
            stride=ints("stride", self.stride, 1),
            padding=padding("padding", self.padding),
            dilation=ints("dilation", self.dilation, 1),
            groups=whole("groups", self.groups, 1),
            cube_math_type=math_type(self.cube_math_type),
        )

    def _geometry(self, x: Sizes, w: Sizes, groups: int) -> ConvShape:
        """The forward convolution of these channels-first shapes, its output not yet checked."""
        rank = len(x) - 2
        stride = per_axis("stride", self.stride, rank)
        dilation = per_axis("dilation", self.dilation, rank)
        before, after = pad_pairs("padding", self.padding, rank)
        shape = ConvShape(
            batch=x[0],
            channels=x[1],
            filters=w[0],
            groups=groups,
            input=x[2:],
            output=(),
            kernel=w[2:],
            stride=stride,
            dilation=dilation,
            before=before,
            after=after,
        )
        output = (max(0, n) for n in map(ceil_div, shape.unstrided_output, stride))
        return shape._replace(output=tuple(output))

    def _shape(self, x: Sizes, w: Sizes, groups: int, dy: Sizes | None = None) -> ConvShape:
        if w[0] % groups or x[1] % groups:
            raise ArgumentError(
                f"groups is {groups}, but must divide the {x[1]} input and the {w[0]} output "
                "channels"
            )
        if x[1] != w[1] * groups:
            raise ArgumentError(
                f"x {x} has {x[1]} channels, but w {w} with groups {groups} takes {w[1] * groups}"
            )
        shape = self._geometry(x, w, groups)
        if not all(shape.output) and all(shape.input):
            raise ArgumentError(
                f"x {x} is too small for {shape.describe()}; pad it more, or use a smaller kernel"
            )
        if dy is not None and dy != shape.y:
            raise ArgumentError(
                f"dy has shape {dy}, but x {x} and w {w} with {shape.describe()} give {shape.y}"
            )
        return shape

    def _case(self, lowering: Lowering, shape: ConvShape, **tensors: Tensor) -> ConvCase:
        if "w" in tensors:
            tensors["w"] = lowering.regroup(tensors["w"], shape.groups)
        at_least = self._at_least(lowering, [tensor.dtype for tensor in tensors.values()])
        return ConvCase(lowering, shape, str(self.cube_math_type), tensors, at_least)

    def _at_least(self, lowering: Lowering, dtypes: list[str]) -> str:
        """A type that the inputs are promoted with, before the math type applies."""
        return ""


def require_weight(w: Tensor, rank: int) -> None:
    if len(w.shape) != rank:
        raise ArgumentError(
            f"w has shape {w.spec.shape}, but must have {rank} axes like the other inputs"
        )
    if w.spec.format in (*ACTIVATION_FORMATS.values(), "FRACTAL_NZ"):
        raise ArgumentError(f"w is {w.spec.format}, but must be plain or FRACTAL_Z")


def smallest_input(shape: ConvShape) -> Sizes:
    sides = zip(shape.output, shape.stride, shape.before, shape.after, shape.reach, strict=True)
    return tuple(
        (n - 1) * stride - before - after + reach for n, stride, before, after, reach in sides
    )
