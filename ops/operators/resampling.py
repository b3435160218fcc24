"""Average pools, resizing, mirrored padding and flips: each output is a weighted sum of inputs.

They go one axis at a time. A table says which inputs each output takes and with what weights, and
the gradient is the same with the table transposed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError, shown, whole
from npusim.isa.dtypes import Array

from ..kernels.compiler.expr import Expr
from ..kernels.lowering import Lowering
from ..kernels.strides import Sizes
from ..kernels.taps import Taps, on_planes, picks, resampled
from ..kernels.tensor import Tensor
from .arguments import (
    Ints,
    Padding,
    as_tuple,
    axes_of,
    choice,
    flag,
    ints,
    number,
    pad_pairs,
    padding,
    per_axis,
)
from .op import Call, Value
from .vector_op import VectorOp

_CUBIC = -0.75  # PyTorch's constant in Keys's cubic convolution
_LONGEST_TABLE = 2**24


def _runs(starts: Array, stops: Array, divisors: Array) -> Taps:
    places = starts[:, None] + np.arange((stops - starts).max(initial=1))
    inside = places < stops[:, None]
    return Taps(np.where(inside, places, 0), inside / divisors[:, None])


def cubic_weights(distances: Array, a: float) -> Array:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distances - (a + 3)) * distances**2 + 1
    far = (((distances - 5) * distances + 8) * distances - 4) * a
    return np.where(distances <= 1, near, np.where(distances < 2, far, 0))


def require_short(outputs: int, taps: int = 1) -> None:
    if outputs * taps > _LONGEST_TABLE:
        raise ArgumentError(
            f"{outputs:,} outputs of {taps} taps along one axis are past the limit of "
            f"{_LONGEST_TABLE:,}"
        )


class _ByTables(VectorOp):
    def tables(self, shape: Sizes) -> dict[int, Taps]:
        """By axis, for an input of this shape."""
        raise NotImplementedError

    def compute(self, x: Expr) -> Expr:
        return resampled(x, self.tables(x.shape))

    def launch(
        self, lowering: Lowering, inputs: Sequence[Any], wanted: Sequence[object] = ()
    ) -> list[Tensor | None]:
        found = on_planes(lowering, self.label, inputs[0], self.tables(inputs[0].shape))
        return [found] if found else super().launch(lowering, inputs, wanted)


class Resampling(_ByTables):
    inputs = ("x",)
    outputs = ("y",)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [ResamplingGrad(self, call.x[0].shape)(call.dy[0])]


@dataclass(frozen=True)
class ResamplingGrad(_ByTables):
    inputs = ("dy",)
    outputs = ("dx",)
    op: Resampling
    shape: Sizes

    @property
    def label(self) -> str:
        return f"{self.op.label}Grad"

    def tables(self, shape: Sizes) -> dict[int, Taps]:
        forward = self.op.tables(self.shape)
        return {axis: taps.transposed(self.shape[axis]) for axis, taps in forward.items()}


def _spatial(shape: Sizes) -> Sizes:
    if len(shape) < 3 or not all(shape[2:]):
        raise ArgumentError(f"x has shape {shape}, but must have a batch, channels and pixels")
    return shape[2:]


@dataclass(frozen=True)
class AvgPool(Resampling):
    """In 1-D to 3-D, with PyTorch's arguments."""

    kernel_size: Ints
    stride: Ints | None = None
    padding: Padding = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor: int | None = None

    def __post_init__(self) -> None:
        self._set(
            kernel_size=ints("kernel_size", self.kernel_size, 1),
            stride=None if self.stride is None else ints("stride", self.stride, 1),
            padding=padding("padding", self.padding),
            ceil_mode=flag("ceil_mode", self.ceil_mode),
            count_include_pad=flag("count_include_pad", self.count_include_pad),
            divisor=None if self.divisor is None else whole("divisor", self.divisor, 1),
        )

    def tables(self, shape: Sizes) -> dict[int, Taps]:
        sizes, tables = _spatial(shape), {}
        kernel = per_axis("kernel_size", self.kernel_size, len(sizes))
        stride = per_axis("stride", self.stride or kernel, len(sizes))
        pads = pad_pairs("padding", self.padding, len(sizes))
        for axis, (n, k, s, before, after) in enumerate(
            zip(sizes, kernel, stride, *pads, strict=True)
        ):
            count = windows(n, k, s, before, after, self.ceil_mode)
            require_short(count, min(k, n))
            starts = np.arange(count) * s - before
            stops = np.minimum(starts + k, n + after)
            inside = starts.clip(0, n), stops.clip(0, n)
            divisors = stops - starts if self.count_include_pad else inside[1] - inside[0]
            if self.divisor:
                divisors = np.full(count, 1 if axis else self.divisor)
            tables[axis + 2] = _runs(*inside, divisors)
        return tables


@dataclass(frozen=True)
class WindowSum(Resampling):
    """Sums of dilated windows along the last axes, which are padded with zeros.

    `size` is the number of windows along each, and `before` the padding in front.
    """

    size: Sizes
    kernel_size: Sizes
    stride: Sizes
    before: Sizes
    dilation: Sizes

    def places(self, axis: int) -> Array:
        """[window][tap], along the pooled axis of this number. Some lie in the padding."""
        require_short(self.size[axis], self.kernel_size[axis])
        starts = np.arange(self.size[axis]) * self.stride[axis] - self.before[axis]
        return starts[:, None] + np.arange(self.kernel_size[axis]) * self.dilation[axis]

    def tables(self, shape: Sizes) -> dict[int, Taps]:
        tables = {}
        for axis in range(-len(self.size), 0):
            places = self.places(axis)
            inside = (places >= 0) & (places < shape[axis])
            tables[axis + len(shape)] = Taps(np.where(inside, places, 0), inside.astype(float))
        return tables


def windows(size: int, reach: int, stride: int, before: int, after: int, ceil_mode: bool) -> int:
    """How many windows fit. With `ceil_mode`, a last one that starts inside the image counts."""
    spare = size + before + after - reach
    count = spare // stride + 1
    if ceil_mode and spare % stride and count * stride < size + before:
        count += 1
    if count < 1 or max(before, after) >= reach:
        raise ArgumentError(
            f"a window of {reach} must fit the input of {size} with its padding {(before, after)}, "
            "and be larger than the padding"
        )
    return count


@dataclass(frozen=True)
class AdaptiveAvgPool(Resampling):
    size: Ints = 1

    def __post_init__(self) -> None:
        self._set(size=ints("size", self.size, 1))

    def tables(self, shape: Sizes) -> dict[int, Taps]:
        sizes, tables = _spatial(shape), {}
        for axis, (n, out) in enumerate(
            zip(sizes, per_axis("size", self.size, len(sizes)), strict=True)
        ):
            require_short(out + n)
            starts, stops = np.arange(out) * n // out, -(-np.arange(1, out + 1) * n // out)
            tables[axis + 2] = _runs(starts, stops, stops - starts)
        return tables


@dataclass(frozen=True)
class Resize(Resampling):
    """As torch's interpolate: "nearest", "nearest-exact", "linear" or "cubic" on every axis.

    `scales`, if given, place the samples, rather than the ratios of the sizes.
    """

    size: Ints
    mode: str = "nearest"
    align_corners: bool = False
    scales: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.scales, tuple | list | None):
            raise ArgumentError(f"scales is {shown(self.scales)}, but must have one for each axis")
        self._set(
            size=ints("size", self.size, 1),
            mode=choice("mode", self.mode, ("nearest", "nearest-exact", "linear", "cubic")),
            align_corners=flag("align_corners", self.align_corners),
            scales=self.scales and tuple(number("a scale", s, 1e-9) for s in self.scales),
        )

    def tables(self, shape: Sizes) -> dict[int, Taps]:
        sizes = _spatial(shape)
        outputs = per_axis("size", self.size, len(sizes))
        scales: Sequence[float | None] = self.scales or [None] * len(sizes)
        if len(scales) != len(sizes):
            raise ArgumentError(
                f"scales is {scales}, but x {shape} has {len(sizes)} axes to resize"
            )
        return dict(enumerate(map(self._taps, sizes, outputs, scales), 2))

    def _taps(self, size: int, out: int, scale: float | None) -> Taps:
        require_short(out)
        ratio, at = np.float32(1 / scale if scale else size / out), np.arange(out, dtype=np.float32)
        if self.mode.startswith("nearest"):
            source = (at + np.float32(0.5) * (self.mode != "nearest")) * ratio
            return picks(np.minimum(source.astype(int), size - 1))
        source = (at + 0.5) * ratio - 0.5
        if self.align_corners:
            source = at * np.float32((size - 1) / max(out - 1, 1))
        source = source.clip(0) if self.mode == "linear" else source
        first, reach = np.floor(source).astype(int), np.arange(2 if self.mode == "linear" else 4)
        places = first[:, None] + reach - (self.mode == "cubic")
        far = np.abs(places - source[:, None].astype(float))
        weights = 1 - far
        if self.mode == "cubic":
            weights = cubic_weights(far, _CUBIC)
        return Taps(places.clip(0, size - 1), weights)


@dataclass(frozen=True)
class MirrorPad(Resampling):
    """`pads` has the begin and the end of every axis. `mode` is "reflect", "edge" or "wrap"."""

    pads: Padding
    mode: str = "reflect"

    def __post_init__(self) -> None:
        self._set(
            pads=padding("pads", self.pads, None),
            mode=choice("mode", self.mode, ("reflect", "edge", "wrap")),
        )

    def tables(self, shape: Sizes) -> dict[int, Taps]:
        tables, mode = {}, self.mode
        sides = zip(shape, *pad_pairs("pads", self.pads, len(shape)), strict=True)
        for axis, (size, before, after) in enumerate(sides):
            if before or after:
                whole("an axis with its pads", size and size + before + after, 1, _LONGEST_TABLE)
                places = np.pad(np.arange(size), (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
                tables[axis] = picks(places[max(-before, 0) : len(places) + min(after, 0)])
        return tables


@dataclass(frozen=True)
class Flip(Resampling):
    axes: Ints

    def __post_init__(self) -> None:
        self._set(axes=as_tuple(ints("axes", self.axes, None)))

    def tables(self, shape: Sizes) -> dict[int, Taps]:
        axes = axes_of("axes", self.axes, shape)
        return {axis: picks(np.arange(shape[axis])[::-1]) for axis in axes}
