"""ONNX's pools, and the windows that they share with convolutions."""

from math import prod
from typing import Any

import numpy as np

from npusim import ops
from npusim.isa.spec import ceil_div
from npusim.ops.kernels.strides import Sizes
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.op import Value
from npusim.ops.operators.pooling import ceil_padding
from npusim.ops.operators.resampling import WindowSum, windows
from npusim.ops.operators.selection import WindowMax, pool_by_planes

from ...model import poolable
from ...shaping import positions, reshape, source
from ..site import Rule, Site, widened


def window(n: Site, sizes: Sizes, kernel: Sizes) -> tuple[Sizes, Sizes, Sizes]:
    """Stride, dilation, and padding as (begin, end) of each axis."""
    rank, wanted = len(sizes), n.get("output_shape")
    auto = n.choice("auto_pad", ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""))
    stride, dilation = (tuple(n.get(name, [1] * rank)) for name in ("strides", "dilations"))
    given, extra = n.get("pads", [0] * 2 * rank), n.get("output_padding", [0] * rank)
    pads: list[int] = []
    for axis, (size, k, s, d) in enumerate(zip(sizes, kernel, stride, dilation, strict=True)):
        reach = d * (k - 1) + 1
        if n.kind == "ConvTranspose" and (wanted or auto.startswith("SAME")):
            out = wanted[axis - rank] if wanted else size * s
            total = (size - 1) * s + reach + extra[axis] - out
        elif auto.startswith("SAME"):
            total = max(0, (ceil_div(size, s) - 1) * s + reach - size)
        else:
            pads += given[axis], given[axis + rank]
            continue
        halves = (total // 2, total - total // 2)[:: 1 if auto == "SAME_UPPER" else -1]
        pads += halves if total >= 0 else (0, total)
    return stride, dilation, tuple(pads)


def _sliding(n: Site, x: Value) -> tuple[Sizes, Sizes, Sizes, Sizes, Sizes]:
    """The windows along each axis, and their kernel, stride, padding in front and dilation."""
    kernel, ceil = tuple(n.get("kernel_shape")), bool(n.get("ceil_mode"))
    stride, dilation, pads = window(n, x.shape[2:], kernel)
    axes = zip(x.shape[2:], kernel, dilation, stride, pads[::2], pads[1::2], strict=True)
    counts = tuple(windows(size, d * (k - 1) + 1, s, b, e, ceil) for size, k, d, s, b, e in axes)
    return counts, kernel, stride, pads[::2], dilation


def _max_pool(n: Site) -> Any:
    given, kernel = n.x(), tuple(n.get("kernel_shape"))
    x = poolable(given)
    stride, dilation, pads = window(n, x.shape[2:], kernel)
    y: Any
    y, places = WindowMax(*_sliding(n, x))(x) if max(dilation) > 1 or n.wanted(1) else (None, None)
    if max(dilation) == 1:
        pads = ceil_padding(x.shape[2:], kernel, stride, pads) if n.get("ceil_mode") else pads
        y = pool_by_planes(x, kernel, stride, pads)
    return cast_to(y, given.dtype), _in_tensor(n, places, x.shape) if n.wanted(1) else None


def _in_tensor(n: Site, places: Any, shape: Sizes) -> Any:
    """ONNX counts a maximum's place through the whole tensor, not through its plane."""
    sizes = shape[2:]
    if n.get("storage_order"):  # the first spatial axis runs fastest
        in_rows, places = places, 0
        for axis, size in enumerate(sizes):
            at = ops.Remainder()(ops.FloorDiv()(in_rows, prod(sizes[axis + 1 :])), size)
            places = ops.Add()(ops.Mul()(at, prod(sizes[:axis])), places)
    planes = reshape(positions(n.draft, (prod(shape[:2]),), 0), (*shape[:2], *[1] * len(sizes)))
    return ops.Add(prod(sizes))(places, planes)


def _unpool(n: Site) -> Any:
    x, kernel = n.x(), tuple(n.get("kernel_shape"))
    stride, _, pads = window(n, x.shape[2:], kernel)
    axes = zip(x.shape[2:], kernel, stride, pads[::2], pads[1::2], strict=True)
    own = (*x.shape[:2], *((size - 1) * s + k - b - e for size, k, s, b, e in axes))
    shape, flat = n.numbers(2) or own, (prod(x.shape),)
    zeros = source(n.draft, ops.Fill((prod(shape),), 0, x.dtype))
    return reshape(ops.Scatter(0)(zeros, reshape(n.x(1), flat), reshape(x, flat)), shape)


def _average_pool(n: Site) -> Any:
    x, kernel = n.x(), tuple(n.get("kernel_shape"))
    stride, dilation, pads = window(n, x.shape[2:], kernel)
    ceil, padded = bool(n.get("ceil_mode")), bool(n.get("count_include_pad"))
    if max(dilation) == 1:
        return ops.AvgPool(kernel, stride, pads, ceil, padded)(x)
    op, counts = WindowSum(*_sliding(n, x)), np.ones((), np.float32)
    for axis, size in enumerate(x.shape[2:]):
        before, after = pads[2 * axis : 2 * axis + 2] if padded else (0, 0)
        places = op.places(axis)
        counts = np.multiply.outer(counts, ((places >= -before) & (places < size + after)).sum(1))
    return cast_to(ops.Div()(op(widened(x)), n.draft.constant(counts.astype(np.float32))), x.dtype)


def _lp_pool(n: Site) -> Any:
    x, power = n.x(), n.get("p", 2)
    whole = ops.ReduceSum(tuple(range(2, len(x.shape))), True)
    total = WindowSum(*_sliding(n, x)) if n.kind == "LpPool" else whole
    return cast_to(ops.Pow()(total(ops.Pow()(ops.Abs()(widened(x)), power)), 1 / power), x.dtype)


RULES: dict[str, Rule] = {
    "MaxPool": _max_pool,
    "MaxUnpool": _unpool,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "GlobalLpPool": _lp_pool,
    "GlobalAveragePool": lambda n: ops.AdaptiveAvgPool()(n.x()),
    "GlobalMaxPool": lambda n: ops.ReduceMax(tuple(range(2, len(n.x().shape))), True)(n.x()),
}
