"""Max pooling and its two gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

from npusim.base.errors import ArgumentError, unknown
from npusim.isa.code import Code
from npusim.isa.spec import TensorSpec, ceil_div, from_logical

from ..kernels import library
from ..kernels.lowering import Lowering
from ..kernels.strides import Sizes
from ..kernels.tensor import Tensor
from ..kernels.vector.pool import PoolAxis, max_pool
from ..kernels.vector.pool_grad import max_pool_grad
from .arguments import Ints, Padding, as_tuple, ints, pad_pairs, padding, per_axis
from .basic import require_activation
from .op import Call, FloatOp, Value

Axes = tuple[PoolAxis, PoolAxis]


class _Pool(FloatOp):
    _takes = "images"
    kernel_size: Ints
    stride: Ints | None
    padding: Padding | str

    def __post_init__(self) -> None:
        pads = (
            self.padding.lower()
            if isinstance(self.padding, str)
            else padding("padding", self.padding)
        )
        if isinstance(pads, str) and pads not in ("same", "valid"):
            raise unknown("padding", pads, ("same", "valid", "or numbers"))
        stride = None if self.stride is None else ints("stride", self.stride, 1)
        self._set(kernel_size=ints("kernel_size", self.kernel_size, 1), stride=stride, padding=pads)

    def _axes(self, sizes: Sequence[int]) -> Axes:
        kernel = per_axis("kernel_size", self.kernel_size, 2)
        stride = kernel if self.stride is None else per_axis("stride", self.stride, 2)
        before, after = pad_pairs(
            "padding", 0 if isinstance(self.padding, str) else self.padding, 2
        )
        axes = []
        for size, k, s, first, last in zip(sizes, kernel, stride, before, after, strict=True):
            if self.padding == "same":
                total = max((ceil_div(size, s) - 1) * s + k - size, 0)
                first, last = total // 2, total - total // 2
            if max(first, last) >= k:
                raise ArgumentError(
                    f"padding is {self.padding}, but must be less than the kernel size {kernel}"
                )
            if size + first + last < k or not size:
                raise ArgumentError(
                    f"kernel_size is {kernel}, but must fit the input {tuple(sizes)} with its "
                    f"padding {self.padding}"
                )
            axes.append(PoolAxis(size, (size + first + last - k) // s + 1, k, s, first))
        return axes[0], axes[1]


def _require_image(name: str, tensor: Tensor) -> None:
    require_activation(name, tensor, (4,))
    if tensor.spec.itemsize == 1:
        raise ArgumentError(
            f"{name} is {tensor.dtype}, which the vector unit cannot compare; cast it to float16"
        )


def _require(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: str, because: str) -> None:
    if tensor.shape != shape:
        raise ArgumentError(f"{name} has shape {tensor.shape}, but {because} gives {shape}")
    if tensor.dtype != dtype:
        raise ArgumentError(f"{name} is {tensor.dtype}, but must be {dtype} like the other inputs")


def _pooled(shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    return (*shape[:2], axes[0].out, axes[1].out)


def _mask_spec(image: Tensor, axes: Axes) -> TensorSpec:
    (batch, channels, *_), (down, across) = image.shape, axes
    c0 = TensorSpec((), image.dtype).c0
    return TensorSpec(
        (batch, ceil_div(channels, c0), down.kernel, across.kernel, down.out, across.out, c0),
        image.dtype,
    )


def _result(lowering: Lowering, tensor: Tensor, model: Tensor) -> Tensor:
    return tensor if lowering.fractal else library.converted_like(lowering, tensor, model.spec)


def ceil_padding(sizes: Sizes, kernel: Sizes, stride: Sizes, pads: Sizes) -> Sizes:
    """(begin, end) of each axis, with what ceil mode adds: a last window that starts inside."""
    grown = list(pads)
    for axis, (n, k, s) in enumerate(zip(sizes, kernel, stride, strict=True)):
        before, after = pads[2 * axis : 2 * axis + 2]
        last = min(ceil_div(n + before + after - k, s), (n + before - 1) // s)
        grown[2 * axis + 1] = max(after, last * s + k - n - before)
    return tuple(grown)


def _backward(
    lowering: Lowering, model: Tensor, shape: tuple[int, ...], axes: Axes, **inputs: Tensor
) -> Tensor:
    """dx of `shape`, in the format of `model`."""
    dtype, masked = model.dtype, "mask" in inputs
    if model.is_empty:
        return lowering.new(from_logical(shape, dtype, model.spec.format))

    def make(format: str) -> Code:
        specs = (
            from_logical(shape, dtype, format),
            from_logical(_pooled(shape, axes), dtype, format),
        )
        return max_pool_grad(lowering.chip, *specs, axes, masked)

    format, code = library.plane_kernel(lowering, model, make)
    inputs = {
        name: t if name == "mask" else library.to_format(lowering, t, format)
        for name, t in inputs.items()
    }
    dx = lowering.new(from_logical(shape, dtype, format))
    lowering.launch(code, dx=dx, **inputs)
    return _result(lowering, dx, model)


@dataclass(frozen=True)
class MaxPool(_Pool):
    """The maxima, and a mask [N, C1, kh, kw, oh, ow, C0] with 1 at each window's first one."""

    inputs = ("x",)
    outputs = ("y", "mask")
    kernel_size: Ints
    stride: Ints | None = None
    padding: Padding | str = 0

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor]:
        (x,) = tensors
        _require_image("x", x)
        axes = self._axes(x.shape[2:])
        shape, mask = _pooled(x.shape, axes), lowering.new(_mask_spec(x, axes))
        if x.is_empty:
            return lowering.new(from_logical(shape, x.dtype, x.spec.format)), mask
        format, code = library.plane_kernel(
            lowering,
            x,
            lambda f: max_pool(
                lowering.chip,
                from_logical(x.shape, x.dtype, f),
                from_logical(shape, x.dtype, f),
                axes,
            ),
        )
        source = library.to_format(lowering, x, format)
        y = lowering.new(from_logical(shape, x.dtype, format))
        lowering.launch(code, x=source, y=y, mask=mask)
        return _result(lowering, y, x), mask

    def infer(self, x: TensorSpec) -> Sequence[TensorSpec]:
        image = Tensor("", x)
        _require_image("x", image)
        axes = self._axes(image.shape[2:])
        return from_logical(_pooled(image.shape, axes), x.dtype, x.format), _mask_spec(image, axes)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        op = MaxPoolGradWithMask(call.x[0].shape[2:], self.kernel_size, self.stride, self.padding)
        return [op(call.dy[0], call.y[1]) if call.needed[0] else None]


@dataclass(frozen=True)
class MaxPoolGradWithMask(_Pool):
    """Each position of each window gets dy where the mask is not zero.

    With MaxPool's mask, this is PyTorch's gradient.
    """

    inputs = ("dy", "mask")
    outputs = ("dx",)
    input_size: Ints
    kernel_size: Ints
    stride: Ints | None = None
    padding: Padding | str = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(input_size=ints("input_size", self.input_size, 0))

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor]:
        dy, mask = tensors
        _require_image("dy", dy)
        sizes = as_tuple(self.input_size)
        shape = sizes if len(sizes) == 4 else (*dy.shape[:2], *per_axis("input_size", sizes, 2))
        axes = self._axes(shape[2:])
        _require("dy", dy, _pooled(shape, axes), dy.dtype, f"pooling input_size {self.input_size}")
        _require("mask", mask, _mask_spec(dy, axes).shape, dy.dtype, "[N, C1, kh, kw, oh, ow, C0]")
        return (_backward(lowering, dy, shape, axes, dy=dy, mask=mask),)


@dataclass(frozen=True)
class MaxPoolGrad(_Pool):
    """Every position that equals its window's maximum gets the whole of dy."""

    inputs = ("dy", "x", "y")
    outputs = ("dx",)
    kernel_size: Ints
    stride: Ints | None = None
    padding: Padding | str = 0

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor]:
        dy, x, y = tensors
        for name, tensor in zip(self.inputs, tensors, strict=True):
            _require_image(name, tensor)
        axes = self._axes(x.shape[2:])
        for name, tensor in (("dy", dy), ("y", y)):
            _require(name, tensor, _pooled(x.shape, axes), x.dtype, f"pooling x {x.shape}")
        return (_backward(lowering, x, x.shape, axes, dy=dy, x=x, y=y),)
