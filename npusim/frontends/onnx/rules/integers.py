"""ONNX's integer products and convolutions, which are exact on the cube's int8."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from npusim import ops
from npusim.base.errors import ArgumentError
from npusim.ops.kernels.compiler.expr import broadcast
from npusim.ops.kernels.strides import Sizes, dense_strides
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.copies import Strided
from npusim.ops.operators.op import Value

from ...shaping import expand, reshape, swap
from ..site import Invalid, Rule, Site
from ..tensors import numpy_name
from .pools import window

_RANGES = {"int8": (-128, 127), "uint8": (0, 255)}
_SHIFT = 128  # from uint8 to int8. An operand and its zero point move together.


class Operand(NamedTuple):
    values: Value  # int8
    zero: Any  # int32 that broadcasts to them: a value, a number, or None for 0


def _type(n: Site, place: int) -> str:
    name = numpy_name(n.file_type(place))
    if name not in _RANGES:
        raise ArgumentError(f"its input {place} is {name}, but must be int8 or uint8")
    return name


def _fitted(n: Site, place: int, shape: Sizes) -> Sizes:
    """The shape in which a scale or a zero point broadcasts. `shape` has one for each channel."""
    given, is_batched = n.raw(place).shape, "MatMul" in n.kind
    if prod(given) == 1:
        return ()
    if given == (prod(shape),) or given == shape:
        return shape
    if is_batched and given == (prod(shape[-2:]),):  # the same for each matrix
        return shape[-2:]
    each = f", or one for each of {prod(shape)} channels" if prod(shape) > 1 else ""
    raise Invalid(f"its input {place} has shape {given}, but must be one number{each}")


def _operand(n: Site, place: int, zero_place: int, channels: Sizes) -> Operand:
    x, zero = n.x(place), n.raw(zero_place)
    shift = _SHIFT * (_type(n, place) == "uint8")
    # Both steps wrap, so no tensor is wider than 8 bits.
    values = cast_to(ops.Sub()(x, shift), "int8") if shift else x
    if zero is None:
        return Operand(values, -shift or None)
    if _type(n, zero_place) != x.dtype:
        raise Invalid(f"a zero point is {_type(n, zero_place)}, but its tensor is {x.dtype}")
    shape = _fitted(n, zero_place, channels)
    if not n.is_constant(zero_place):
        zero = cast_to(reshape(n.x(zero_place), shape), "int32")
        return Operand(values, ops.Sub()(zero, shift) if shift else zero)
    zero = zero.astype(np.int32).reshape(shape) - shift
    if zero.min() == zero.max():
        return Operand(values, int(zero.min()) or None)
    return Operand(values, n.draft.constant(zero))


def _on_cube(n: Site, a: Value, b: Value) -> Any:
    """With a matrix of b for each of a's, they are the groups of one kernel."""
    (m, k), (depth, columns) = a.shape[-2:], b.shape[-2:]
    if k != depth:
        raise Invalid(f"{a.shape} has {k} columns and {b.shape} {depth} rows, which must be equal")
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    count = prod(batch)
    rows = reshape(expand(a, (*batch, m, k)), (count * m, k))
    if prod(b.shape[:-2]) == 1:
        y = ops.IntMatMul()(rows, reshape(b, (k, columns)))
    else:
        matrices = reshape(expand(b, (*batch, k, columns)), (count, k, columns))
        ends = n.draft.constant(np.arange(1, count + 1, dtype=np.int32) * m)
        y = ops.QuantMatMul(dtype="int32")(rows, matrices, None, None, None, ends)
    return reshape(y, (*batch, m, columns))


def _product(n: Site, a: Operand, b: Operand) -> Any:
    """(a - p)(b - q) = a b - p Σb - q (Σa - k p), in int32, whose overflows cancel."""
    y, k = _on_cube(n, a.values, b.values), a.values.shape[-1]
    if a.zero is not None:
        y = ops.Sub()(y, ops.Mul()(ops.ReduceSum(-2, True, "int32")(b.values), a.zero))
    if b.zero is not None:
        sums = ops.ReduceSum(-1, True, "int32")(a.values)
        sums = sums if a.zero is None else ops.Add(-k)(sums, a.zero)
        y = ops.Sub()(y, ops.Mul()(sums, b.zero))
    return y


def _requantised(n: Site, sums: Value, first: Sizes, second: Sizes) -> Any:
    """The shapes are those of the two operands' scales, if they have one for each channel."""
    shapes = {place: _fitted(n, place, own) for place, own in ((1, first), (4, second), (6, ()))}
    if all(map(n.is_constant, shapes)):
        a, b, y = (n.raw(place).astype(np.float32).reshape(own) for place, own in shapes.items())
        with np.errstate(all="ignore"):
            factor = n.draft.constant(np.asarray(a * b / y))
    else:
        a, b, y = (
            reshape(cast_to(n.x(place, "float32"), "float32"), own) for place, own in shapes.items()
        )
        factor = ops.Div()(ops.Mul()(a, b), y)
    dtype, zero = _type(n, 7), reshape(n.x(7), _fitted(n, 7, ()))
    rounded = ops.Round()(ops.Mul()(sums, factor))
    return cast_to(ops.Clamp(*_RANGES[dtype])(ops.Add()(rounded, zero)), dtype)


def _places(n: Site) -> tuple[int, int, int]:
    """Of the second operand, and of both zero points."""
    return (3, 2, 5) if n.kind.startswith("QLinear") else (1, 2, 3)


def _matmul(n: Site) -> Any:
    second, a_zero, b_zero = _places(n)
    left, right = n.raw(0).shape, n.raw(second).shape
    has_rows, has_columns = len(left) > 1, len(right) > 1
    left, right = (1,) * (not has_rows) + left, right + (1,) * (not has_columns)
    by_row, by_column = (*left[:-1], 1), (*right[:-2], 1, right[-1])
    a, b = _operand(n, 0, a_zero, by_row), _operand(n, second, b_zero, by_column)
    y = _product(
        n, a._replace(values=reshape(a.values, left)), b._replace(values=reshape(b.values, right))
    )
    y = _requantised(n, y, by_row, by_column) if n.kind == "QLinearMatMul" else y
    return reshape(y, y.shape[:-2] + y.shape[-2:-1] * has_rows + y.shape[-1:] * has_columns)


def _padded(x: Operand, pads: Sizes) -> Any:
    """With the zero point, which stands for 0."""
    if not any(pads):
        return x.values
    if not isinstance(x.zero, Value):
        return ops.Pad(pads, x.zero or 0)(x.values)
    # Pad takes only a number. The difference may wrap, but the sum then wraps back.
    return ops.Add()(ops.Pad(pads)(ops.Sub()(x.values, x.zero)), x.zero)


def _channels_last(x: Value) -> Any:
    return ops.Permute((0, *range(2, len(x.shape)), 1))(x)


def _windows(n: Site, x: Operand, kernel: Sizes, is_last: bool) -> tuple[Any, Sizes]:
    """im2col, with a column for each window; and the output's batch and sides.

    A column goes through the kernel and then the channels if `is_last`, or else the other way.
    """
    batch, channels, *sizes = x.values.shape
    stride, dilation, pads = window(n, tuple(sizes), kernel)
    if min(*stride, *dilation) < 1:
        raise Invalid(f"strides is {stride} and dilations {dilation}, but each must be 1 or more")
    sizes = list(map(sum, zip(sizes, pads[::2], pads[1::2], strict=True)))
    axes = zip(sizes, kernel, stride, dilation, strict=True)
    pixels = batch, *((size - d * (k - 1) - 1) // s + 1 for size, k, s, d in axes)
    if min(pixels[1:]) < 1:
        raise Invalid(
            f"the kernel {kernel} with dilations {dilation} must fit the padded {tuple(sizes)}"
        )
    if is_last:
        padded = _padded(x._replace(values=_channels_last(x.values)), (0, 0, *pads, 0, 0))
        sample, *steps, channel = dense_strides(padded.shape, 1)
    else:
        padded = _padded(x, (0, 0, 0, 0, *pads))
        sample, channel, *steps = dense_strides(padded.shape, 1)
    taps, moves = (
        [step * by for step, by in zip(steps, own, strict=True)] for own in (dilation, stride)
    )
    depth = channels * prod(kernel)
    if is_last:
        view = Strided((*pixels, *kernel, channels), (sample, *moves, *taps, channel))(padded)
        return swap(reshape(view, (prod(pixels), depth)), 0, 1), pixels
    view = Strided((channels, *kernel, *pixels), (channel, *taps, sample, *moves))(padded)
    return reshape(view, (depth, prod(pixels))), pixels


def _convolution(n: Site) -> Any:
    """For each group, its filters times a matrix with a column for each window."""
    second, x_zero, w_zero = _places(n)
    image, weight, groups = n.raw(0).shape, n.raw(second).shape, n.get("group", 1)
    is_image = len(image) == len(weight) > 2
    if not is_image or groups < 1 or weight[0] % groups or image[1] != weight[1] * groups:
        raise Invalid(
            f"x has shape {image} and w {weight}, but with group {groups} they must be "
            "[batch, group × c, *sides] and [group × m, c, *kernel]"
        )
    filters, depth, kernel = weight[0], prod(weight[1:]), weight[2:]
    by_filter = groups, filters // groups, 1
    x, w = _operand(n, 0, x_zero, ()), _operand(n, second, w_zero, by_filter)
    # With the channels last, im2col copies long runs of bytes whatever the stride.
    is_last = groups == 1 and prod(kernel) > 1
    windows, pixels = _windows(n, x, kernel, is_last)
    weights = _channels_last(w.values) if is_last else w.values
    y = _product(
        n,
        w._replace(values=reshape(weights, (*by_filter[:2], depth))),
        x._replace(values=reshape(windows, (groups, depth, prod(pixels)))),
    )
    if n.kind == "QLinearConv":
        y = y if n.raw(8) is None else ops.Add()(y, reshape(n.x(8), by_filter))
        y = _requantised(n, y, (), by_filter)
    return swap(reshape(y, (filters, *pixels)), 0, 1)


RULES: dict[str, Rule] = {
    "MatMulInteger": _matmul,
    "QLinearMatMul": _matmul,
    "ConvInteger": _convolution,
    "QLinearConv": _convolution,
}
