"""The convolution ops: their arguments, and the checks that their shapes fit together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from npusim.base.errors import ArgumentError, shown, whole
from npusim.isa.dtypes import promote
from npusim.isa.spec import (
    ACTIVATION_FORMATS,
    CHANNELS_LAST,
    TensorSpec,
    ceil_div,
    from_logical,
    logical_shape,
)

from .. import steps
from ..arguments import Ints, Padding, as_tuple, flag, ints, pad_pairs, padding, per_axis
from ..lowering import Lowering
from ..op import Call, FloatOp, Value
from ..operators.basic import cast_like, require_activation
from ..precision import math_type
from ..shapes import ConvShape
from ..strides import Sizes
from ..tensor import Tensor
from .case import Case
from .routes import lower_gradients


class _Conv(FloatOp):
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
        stride, dilation = (
            per_axis("stride", self.stride, rank),
            per_axis("dilation", self.dilation, rank),
        )
        shape = ConvShape(
            x[0],
            x[1],
            w[0],
            groups,
            x[2:],
            (),
            w[2:],
            stride,
            dilation,
            *pad_pairs("padding", self.padding, rank),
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

    def _case(self, lowering: Lowering, shape: ConvShape, **tensors: Tensor) -> Case:
        if "w" in tensors:
            tensors["w"] = lowering.regroup(tensors["w"], shape.groups)
        return Case(lowering, shape, str(self.cube_math_type), **tensors)


def _require_weight(w: Tensor, rank: int) -> None:
    if len(w.shape) != rank:
        raise ArgumentError(
            f"w has shape {w.spec.shape}, but must have {rank} axes like the other inputs"
        )
    if w.spec.format in (*ACTIVATION_FORMATS.values(), "FRACTAL_NZ"):
        raise ArgumentError(f"w is {w.spec.format}, but must be plain or FRACTAL_Z")


@dataclass(frozen=True)
class Convolution(_Conv):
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
        _require_weight(w, len(x.shape))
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
            y = steps.fill(lowering, model)
            y = steps.add_bias(lowering, y, bias, 1) if bias else y
        else:
            y = case.forward(case.shape, case.operand("x"), case.operand("w"), model, bias=bias)
        return (case.restore_rank(steps.result(lowering, y, model)),)


def _require_bias(bias: Any, filters: int) -> None:
    if bias is not None and bias.shape != (filters,):
        raise ArgumentError(f"bias has shape {bias.shape}, but there are {filters} output channels")


def _gradients(op: _Conv, call: Call, **transposed: Any) -> Sequence[Value | None]:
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
class ConvolutionTranspose(_Conv):
    """w is [Ci, Co/G, ...]. It runs as the input gradient of the convolution that it reverses."""

    inputs = ("x", "w")
    optional = ("bias",)
    outputs = ("y",)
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
        _require_weight(weight, len(x.shape))
        _require_bias(bias, weight.shape[1] * self.groups)
        geometry = self._geometry(image.shape, weight.shape, self.groups)
        extra = per_axis("output_padding", self.output_padding, geometry.rank)
        sizes = map(int.__add__, _smallest_input(geometry._replace(output=image.shape[2:])), extra)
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
        return [steps.result(lowering, steps.add_bias(lowering, y, bias, 1), spec) if bias else y]


@dataclass(frozen=True)
class ConvolutionBackward(_Conv):
    """The gradients of a convolution, as torch.ops.aten.convolution_backward gives them."""

    inputs = ("dy", "x", "w")
    outputs = ("dx", "dw", "db")
    _routed = True
    stride: Ints = 1
    padding: Padding = 0
    dilation: Ints = 1
    groups: int = 1
    cube_math_type: str | int = "keep_dtype"
    transposed: bool = False
    output_padding: Ints = 0
    output_mask: Sequence[bool] = (True, True, True)
    deterministic: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.output_mask, tuple | list) or len(self.output_mask) != 3:
            raise ArgumentError(
                f"output_mask is {shown(self.output_mask)}, but must be three booleans, for dx, "
                "dw and db"
            )
        self._set(
            transposed=flag("transposed", self.transposed),
            output_padding=ints("output_padding", self.output_padding, 0),
            output_mask=tuple(flag("an entry of output_mask", on) for on in self.output_mask),
            deterministic=flag("deterministic", self.deterministic),
        )
        if any(as_tuple(self.output_padding)) and not self.transposed:
            raise ArgumentError(
                f"output_padding is {self.output_padding}, but must be 0 unless transposed=True"
            )

    def _transposed_shape(self, dy: Sizes, x: Sizes, w: Sizes) -> ConvShape:
        if x[1] != w[0] or w[0] % self.groups:
            raise ArgumentError(
                f"x {x} has {x[1]} channels, which must equal the first axis of w {w} and divide "
                f"into groups {self.groups}"
            )
        shape = self._geometry(dy, w, self.groups)._replace(output=x[2:])
        extra = per_axis("output_padding", self.output_padding, shape.rank)
        if any(e >= max(s, d) for e, s, d in zip(extra, shape.stride, shape.dilation, strict=True)):
            raise ArgumentError(
                f"output_padding is {self.output_padding}, but must be less than the stride or "
                "the dilation"
            )
        expected = (x[0], w[1] * self.groups, *map(int.__add__, _smallest_input(shape), extra))
        if dy != expected:
            raise ArgumentError(
                f"dy has shape {dy}, but x {x} and w {w}, transposed with {shape.describe()}, "
                f"give {expected}"
            )
        return shape

    def _checked(self, dy: Tensor, x: Tensor, w: Tensor) -> ConvShape:
        require_activation("x", x, (3, 4, 5))
        require_activation("dy", dy, (len(x.shape),))
        _require_weight(w, len(x.shape))
        if self.transposed:
            return self._transposed_shape(dy.shape, x.shape, w.shape)
        return self._shape(x.shape, w.shape, self.groups, dy.shape)

    def infer(self, dy: TensorSpec, x: TensorSpec, w: TensorSpec) -> Sequence[TensorSpec | None]:
        self._checked(Tensor("dy", dy), Tensor("x", x), Tensor("w", w))
        specs = x, w, TensorSpec(logical_shape(dy)[1:2], dy.dtype)
        return [spec if on else None for spec, on in zip(specs, self.output_mask, strict=True)]

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor | None]:
        return self._backward(lowering, self._checked(*tensors), *tensors)

    def _backward(
        self, lowering: Lowering, shape: ConvShape, dy: Tensor, x: Tensor, w: Tensor
    ) -> Sequence[Tensor | None]:
        case = self._case(lowering, shape, dy=dy, x=x, w=w)
        case.transposed, case.deterministic = self.transposed, self.deterministic
        if self._widens_fp8(case):
            case.types = case.types._replace(stored="float32", cube="float32")
        case.kernels = "Conv3D" if "2d_as_3d" in lowering.chip.routes else case.kernels
        case.make_2d()
        channel = len(dy.shape) - 1 if dy.spec.format in CHANNELS_LAST else 1
        db = (
            steps.sum_over(lowering, dy, [a for a in range(len(dy.shape)) if a != channel])
            if self.output_mask[2]
            else None
        )
        wanted = {
            "d" + name: case.given[name].spec
            for name, on in zip("xw", self.output_mask, strict=False)
            if on
        }
        found = {name: case.restore_rank(t) for name, t in lower_gradients(case, wanted).items()}
        return found.get("dx"), found.get("dw"), db

    def _widens_fp8(self, case: Case) -> bool:
        """The vendor computes a transposed convolution's dx in float32, if it is all there is."""
        return (
            self.transposed
            and self.output_mask == (True, False, False)
            and case.types.promoted == "float8_e4m3fn"
            and "float32" in case.lowering.chip.cube.dtypes
        )


def _smallest_input(shape: ConvShape) -> Sizes:
    sides = zip(shape.output, shape.stride, shape.before, shape.after, shape.reach, strict=True)
    return tuple(
        (n - 1) * stride - before - after + reach for n, stride, before, after, reach in sides
    )


@dataclass(frozen=True)
class Conv2DBackpropInput(_Conv):
    """dx alone.

    `input_size` defaults to the smallest that fits; w may be [G, Co/G, Ci/G, kh, kw].
    """

    inputs = ("dy", "w")
    outputs = ("dx",)
    _routed = True
    input_size: Ints | None = None
    stride: Ints = 1
    padding: Padding = 0
    dilation: Ints = 1
    groups: int = 1
    cube_math_type: str | int = "keep_dtype"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            input_size=None if self.input_size is None else ints("input_size", self.input_size, 0)
        )

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor]:
        (dy, w), groups = tensors, self.groups
        require_activation("dy", dy, (4,))
        if len(w.shape) == 5 and w.spec.format in ("ND", "NCDHW"):
            if groups not in (1, w.shape[0]) or not w.shape[0]:
                raise ArgumentError(f"groups is {groups}, but the 5-D w {w.shape} has {w.shape[0]}")
            groups, w = w.shape[0], w.view((w.shape[0] * w.shape[1], *w.shape[2:]))
        _require_weight(w, 4)
        if self.input_size is None:
            sizes = _smallest_input(
                self._geometry(dy.shape, w.shape, groups)._replace(output=dy.shape[2:])
            )
            if min(sizes) < 1:
                raise ArgumentError(
                    f"padding is {self.padding}, which leaves an input of {sizes}; give input_size"
                )
        else:
            sizes = as_tuple(self.input_size)
        x = (
            sizes
            if len(sizes) == 4
            else (dy.shape[0], w.shape[1] * groups, *per_axis("input_size", sizes, 2))
        )
        case = self._case(lowering, self._shape(x, w.shape, groups, dy.shape), dy=dy, w=w)
        model = from_logical(x, case.types.promoted, dy.spec.format)
        return (lower_gradients(case, {"dx": model}, special=False)["dx"],)


@dataclass(frozen=True)
class Conv2DBackpropFilter(_Conv):
    """dw alone, in float32. For NHWC inputs it is [Co, kh, kw, Ci/G]."""

    inputs = ("dy", "x")
    outputs = ("dw",)
    _routed = True
    kernel_size: Ints
    stride: Ints = 1
    padding: Padding = 0
    dilation: Ints = 1
    groups: int = 1
    cube_math_type: str | int = "keep_dtype"
    deterministic: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            kernel_size=ints("kernel_size", self.kernel_size, 1),
            deterministic=flag("deterministic", self.deterministic),
        )

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor]:
        dy, x = tensors
        require_activation("dy", dy, (4,))
        require_activation("x", x, (4,))
        w = (dy.shape[1], x.shape[1] // self.groups, *per_axis("kernel_size", self.kernel_size, 2))
        case = self._case(lowering, self._shape(x.shape, w, self.groups, dy.shape), dy=dy, x=x)
        case.deterministic = self.deterministic
        c0 = TensorSpec((), case.types.stored).c0
        model = from_logical(
            w, "float32", "FRACTAL_Z" if x.spec.is_fractal else x.spec.format, self.groups, c0
        )
        return (lower_gradients(case, {"dw": model}, special=False)["dw"],)
