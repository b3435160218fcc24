"""The ops that give a convolution's gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import SIZES
from npusim.isa.spec import (
    CHANNELS_LAST,
    TensorSpec,
    from_logical,
    logical_shape,
)
from npusim.ops.kernels import library
from npusim.ops.kernels.conv_shape import ConvShape
from npusim.ops.kernels.lowering import Lowering
from npusim.ops.kernels.strides import Sizes
from npusim.ops.kernels.tensor import Tensor

from ..arguments import Ints, Padding, as_tuple, flag, ints, per_axis
from ..basic import require_activation
from .arguments import ConvOp, require_weight, smallest_input
from .routes import lower_gradients


@dataclass(frozen=True)
class ConvolutionBackward(ConvOp):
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
        expected = (x[0], w[1] * self.groups, *map(int.__add__, smallest_input(shape), extra))
        if dy != expected:
            raise ArgumentError(
                f"dy has shape {dy}, but x {x} and w {w}, transposed with {shape.describe()}, "
                f"give {expected}"
            )
        return shape

    def _checked(self, dy: Tensor, x: Tensor, w: Tensor) -> ConvShape:
        require_activation("x", x, (3, 4, 5))
        require_activation("dy", dy, (len(x.shape),))
        require_weight(w, len(x.shape))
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
        case.kernels = "Conv3D" if "2d_as_3d" in lowering.chip.routes else case.kernels
        case.make_2d()
        channel = len(dy.shape) - 1 if dy.spec.format in CHANNELS_LAST else 1
        db = (
            library.sum_over(lowering, dy, [a for a in range(len(dy.shape)) if a != channel])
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

    def _at_least(self, lowering: Lowering, dtypes: list[str]) -> str:
        """The vendor computes a transposed convolution's dx in float32, if it is all there is.

        That holds for float8_e4m3fn, and for an 8-bit type beside another type.
        """
        alone = self.transposed and self.output_mask == (True, False, False)
        mixed = len(set(dtypes)) > 1 and any(SIZES[dtype] == 1 for dtype in dtypes)
        widens = alone and (mixed or "float8_e4m3fn" in dtypes)
        return "float32" if widens and "float32" in lowering.chip.cube.dtypes else ""


@dataclass(frozen=True)
class Conv2DBackpropInput(ConvOp):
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
        require_weight(w, 4)
        if self.input_size is None:
            sizes = smallest_input(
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
class Conv2DBackpropFilter(ConvOp):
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
