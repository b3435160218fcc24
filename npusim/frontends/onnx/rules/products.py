"""ONNX's convolutions and matrix products."""

from math import prod
from typing import Any

from npusim import ops
from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import SIZES

from ...shaping import reshape, swap
from ..site import Rule, Site
from ..tensors import UNREADABLE, Frozen, Weight, is_float
from .pools import window


def _convolution(n: Site) -> Any:
    x = n.for_cube()
    w, bias = n.like(1, x), n.like(2, x)
    stride, dilation, pads = window(n, x.shape[2:], w.shape[2:])
    if n.kind == "Conv":
        return ops.Convolution(stride, pads, dilation, n.get("group", 1))(x, w, bias)
    # An output that is larger than the windows reach has more at its far ends.
    given = n.get("output_padding", [0] * len(stride))
    extra = [own + max(-end, 0) for own, end in zip(given, pads[1::2], strict=True)]
    inside = [min(more, max(s, d) - 1) for more, s, d in zip(extra, stride, dilation, strict=True)]
    pads = tuple(max(pad, 0) for pad in pads)
    op = ops.ConvolutionTranspose(stride, pads, dilation, n.get("group", 1), output_padding=inside)
    if inside == extra:
        return op(x, w, bias)
    ends = [pad for more, own in zip(extra, inside, strict=True) for pad in (0, more - own)]
    y = ops.Pad([0] * 4 + ends)(op(x, w))
    return ops.Add()(y, reshape(bias, (*bias.shape, *[1] * len(stride)))) if bias else y


def _product(n: Site, a: Any, b: Any, transposed: tuple[bool, bool], bias: Any = None) -> Any:
    """Against one matrix, all the rows of a batch are one product."""
    if len(b.shape) > 2 or transposed[0]:
        return ops.MatMul(*transposed)(a, b, bias)
    rows = reshape(a, (prod(a.shape[:-1]), a.shape[-1]))
    w, scale = n.context.quantised.get(b.name, (None, None))
    by_column = (b.shape[0], 1) if transposed[1] else (1, b.shape[1])
    if scale and scale.shape in ((), by_column) and SIZES[a.dtype] > 1:
        # The scales can follow the sum, so nothing needs the dequantised matrix.
        y = ops.QuantMatMul(transposed[1], a.dtype)(rows, w, scale, None, bias)
    else:
        y = ops.MatMul(*transposed)(rows, b, bias)
    return reshape(y, (*a.shape[:-1], y.shape[-1]))


def _tied_table(n: Site, weight: Weight) -> Weight | None:
    weights = n.context.source.weights
    for table, tied in weights.ties(weight) if n.context.mode != "alone" else ():
        if tied:
            return table
        doubt = (
            f"only their values tell whether {shown(weight.name)} is tied to the embedding "
            f"{shown(table.name)}"
        )
        if tied is None and n.context.mode == "step" and weight.name in weights.stored:
            raise ArgumentError(f"{doubt}, whose external data {UNREADABLE}")
        if tied is None:
            n.note(f"{doubt}; without them, they are taken for two weights")
    return None


def _matmul(n: Site) -> Any:
    a, weight = n.for_cube(), n.raw(1)
    if type(weight) in (Weight, Frozen) and len(weight.shape) == 2 and is_float(weight.kind):
        if table := _tied_table(n, weight):
            return _product(n, a, n.context.value(table, a.dtype), (False, True))
        # Exporters transpose a Linear's weight; in training it is stored [n, k].
        if weight.name not in n.draft.specs:
            n.draft.orders[weight.name] = (1, 0)
        return _product(n, a, swap(n.x(1, a.dtype), 0, 1), (False, True))
    b = n.like(1, a)
    rows, columns = len(a.shape) > 1, len(b.shape) > 1
    y = _product(
        n,
        reshape(a, (1,) * (not rows) + a.shape),
        reshape(b, b.shape + (1,) * (not columns)),
        (False, False),
    )
    return reshape(y, y.shape[:-2] + y.shape[-2:-1] * rows + y.shape[-1:] * columns)


def _gemm(n: Site) -> Any:
    a, transposed = n.for_cube(), (bool(n.get("transA")), bool(n.get("transB")))
    alpha, beta = n.get("alpha", 1.0), n.get("beta", 1.0)
    b, start = n.like(1, a), n.like(2, a) if beta else None
    if start and (alpha, beta) == (1, 1) and start.shape == (b.shape[-2 if transposed[1] else -1],):
        return _product(n, a, b, transposed, start)
    if a.dtype == "float16" and abs(alpha) < 1:  # the product alone might overflow
        a, alpha = ops.Mul()(a, alpha), 1
    y = _product(n, a, b, transposed)
    y = y if alpha == 1 else ops.Mul()(y, alpha)
    return ops.Add(beta)(y, start) if start else y


RULES: dict[str, Rule] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "MatMul": _matmul,
    "Gemm": _gemm,
}
