"""ONNX's layers as our ops: products, pools, norms, resizing and losses."""

from math import floor, prod
from typing import Any

from npusim import ops
from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import FLOATS, SIZES
from npusim.isa.spec import ceil_div
from npusim.ops.operators.attention import MOST_HEAD_SIZE
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.pooling import ceil_padding
from npusim.ops.operators.resampling import windows
from npusim.ops.operators.selection import WindowMax, pool_by_planes
from npusim.ops.strides import Sizes

from ..model import poolable
from ..shaping import expand, reshape, swap, triangle
from .site import Rule, Site
from .tensors import Weight


def _floats(n: Site, place: int = 0) -> Any:
    """An operand for the cube."""
    x = n.x(place)
    if x.dtype not in FLOATS and not n.context.dtype:
        raise ArgumentError(f"it is {x.dtype}, which the cube lacks; give dtype, such as float16")
    return cast_to(x, n.context.dtype or x.dtype)


def _window(n: Site, sizes: Sizes, kernel: Sizes) -> tuple[Sizes, Sizes, Sizes]:
    """Stride, dilation, and padding as (begin, end) of each axis."""
    rank, auto, wanted = len(sizes), n.get("auto_pad", "NOTSET"), n.get("output_shape")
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


def _convolution(n: Site) -> Any:
    x = _floats(n)
    w, bias = (given and cast_to(given, x.dtype) for given in (n.x(1, x.dtype), n.x(2, x.dtype)))
    stride, dilation, pads = _window(n, x.shape[2:], w.shape[2:])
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


def _max_pool(n: Site) -> Any:
    given, kernel, ceil = n.x(), tuple(n.get("kernel_shape")), bool(n.get("ceil_mode"))
    x = poolable(given)
    stride, dilation, pads = _window(n, x.shape[2:], kernel)
    if max(dilation) == 1:
        pads = ceil_padding(x.shape[2:], kernel, stride, pads) if ceil else pads
        return cast_to(pool_by_planes(x, kernel, stride, pads), given.dtype)
    axes = zip(x.shape[2:], kernel, dilation, stride, pads[::2], pads[1::2], strict=True)
    sizes = tuple(windows(size, d * (k - 1) + 1, s, b, e, ceil) for size, k, d, s, b, e in axes)
    return cast_to(WindowMax(sizes, kernel, stride, pads[::2], dilation)(x)[0], given.dtype)


def _average_pool(n: Site) -> Any:
    x, kernel = n.x(), tuple(n.get("kernel_shape"))
    stride, dilation, pads = _window(n, x.shape[2:], kernel)
    if max(dilation) > 1:
        raise ArgumentError(f"dilations is {dilation}, but an average pool takes only 1")
    ceil, padded = bool(n.get("ceil_mode")), bool(n.get("count_include_pad"))
    return ops.AvgPool(kernel, stride, pads, ceil, padded)(x)


def _product(a: Any, b: Any, turned: tuple[bool, bool], bias: Any = None) -> Any:
    """Against one matrix, all the rows of a batch are one product."""
    if len(b.shape) > 2 or turned[0]:
        return ops.MatMul(*turned)(a, b, bias)
    y = ops.MatMul(*turned)(reshape(a, (prod(a.shape[:-1]), a.shape[-1])), b, bias)
    return reshape(y, (*a.shape[:-1], y.shape[-1]))


def _matmul(n: Site) -> Any:
    a, weight = _floats(n), n.raw(1)
    if type(weight) is Weight and len(weight.shape) == 2:
        if table := n.context.source.tied_to(weight):
            return _product(a, n.context.value(table, a.dtype), (False, True))
        # Exporters turn a Linear's weight round; in training it is stored [n, k].
        if weight.name not in n.draft.specs:
            n.draft.orders[weight.name] = (1, 0)
        return _product(a, swap(n.x(1, a.dtype), 0, 1), (False, True))
    b = cast_to(n.x(1, a.dtype), a.dtype)
    rows, columns = len(a.shape) > 1, len(b.shape) > 1
    y = _product(
        reshape(a, (1,) * (not rows) + a.shape),
        reshape(b, b.shape + (1,) * (not columns)),
        (False, False),
    )
    return reshape(y, y.shape[:-2] + y.shape[-2:-1] * rows + y.shape[-1:] * columns)


def _gemm(n: Site) -> Any:
    a, turned = _floats(n), (bool(n.get("transA")), bool(n.get("transB")))
    b, start = cast_to(n.x(1, a.dtype), a.dtype), n.x(2, a.dtype)
    alpha, beta = n.get("alpha", 1.0), n.get("beta", 1.0)
    if start and (alpha, beta) == (1, 1) and start.shape == (b.shape[-2 if turned[1] else -1],):
        return _product(a, b, turned, cast_to(start, a.dtype))
    y = _product(a, b, turned)
    y = y if alpha == 1 else ops.Mul()(y, alpha)
    return ops.Add(beta)(y, start) if start else y


def _einsum(n: Site) -> Any:
    """Of two operands, as a batch of products."""
    left, arrow, result = n.get("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != 2 or not arrow or "." in left or any(len(set(t)) < len(t) for t in terms):
        raise ArgumentError(
            f"equation is {shown(n.get('equation'))}, but must have two operands and a result, "
            "without ... or a repeated letter"
        )
    a, b = _floats(n), _floats(n, 1)
    size = dict(zip(terms[0], a.shape, strict=True)) | dict(zip(terms[1], b.shape, strict=True))
    shared = [letter for letter in terms[0] if letter in terms[1]]
    batch, summed = ([k for k in shared if (k in result) == kept] for kept in (True, False))
    rows, columns = ([letter for letter in term if letter not in shared] for term in terms)

    def grouped(x: Any, term: str, *groups: list[str]) -> Any:
        moved = ops.Permute([term.index(letter) for group in groups for letter in group])(x)
        return reshape(moved, [prod(size[letter] for letter in group) for group in groups])

    y = ops.MatMul()(
        grouped(a, terms[0], batch, rows, summed), grouped(b, terms[1], batch, summed, columns)
    )
    order = batch + rows + columns
    return ops.Permute(list(map(order.index, result)))(reshape(y, [size[k] for k in order]))


def _attention(n: Site) -> Any:
    q, k, v, mask = *(_floats(n, place) for place in range(3)), n.x(3)
    windowed = max(n.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0
    if any(entry is not None for entry in n.inputs[4:]) or n.get("softcap") or windowed:
        raise ArgumentError("a cache of keys, a window and a soft cap are not read")
    flat = len(q.shape) == 3
    if flat:
        heads = n.get("q_num_heads"), n.get("kv_num_heads"), n.get("kv_num_heads")
        q, k, v = (
            swap(reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 1, 2)
            for x, count in zip((q, k, v), heads, strict=True)
        )
    causal, scale = bool(n.get("is_causal")), n.get("scale", q.shape[-1] ** -0.5)
    fits = max(q.shape[-1], v.shape[-1]) <= MOST_HEAD_SIZE and SIZES[q.dtype] > 1
    if fits and (mask is None or mask.dtype == "bool" or mask.dtype in FLOATS):
        y = ops.Attention(causal, scale)(q, k, v, mask)[0]
    else:
        y = _attention_in_parts(q, k, v, mask, causal, scale)
    return reshape(swap(y, 1, 2), (y.shape[0], y.shape[2], y.shape[1] * y.shape[3])) if flat else y


def _attention_in_parts(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float) -> Any:
    k, v = (_for_each_head(x, q.shape[1]) for x in (k, v))
    scores = ops.Mul()(ops.MatMul(transpose_b=True)(q, k), scale)
    seen = triangle(ops.Compare("eq")(scores, scores), 0, False) if causal else None
    for own in filter(None, (mask, seen)):
        scores = (
            ops.Where()(own, scores, -float("inf"))
            if own.dtype == "bool"
            else ops.Add()(scores, own)
        )
    return ops.MatMul()(ops.Softmax(safe=True)(scores), v)


def _for_each_head(x: Any, heads: int) -> Any:
    batch, groups, *rest = x.shape
    if groups == heads:
        return x
    spread = expand(reshape(x, (batch, groups, 1, *rest)), (batch, groups, heads // groups, *rest))
    return reshape(spread, (batch, heads, *rest))


def _scales(n: Site, *places: int) -> list[Any]:
    """A norm's stay in float32."""
    return [n.x(place, "float32") for place in places]


def _batch_norm(n: Site) -> Any:
    training = bool(n.get("training_mode") or any(n.outputs[1:]))
    buffers = [entry for entry in n.inputs[3:5] if type(entry) is Weight]
    if n.context.mode == "inference":  # in evaluation mode, unless its statistics are read
        training = any(map(n.context.source.is_read, n.outputs[1:]))
    if n.context.mode == "step" and not training and len(buffers) == 2:
        n.note("its batch norms are exported for inference, but the step trains them")
        training = True
    for buffer in buffers:
        n.context.master(buffer, learnt=False)
    op = ops.BatchNorm(training, 1 - n.get("momentum", 0.9), n.get("epsilon", 1e-5))
    y, mean, rstd, *running = op(n.x(), *_scales(n, 1, 2, 3, 4))
    if training:
        n.draft.outputs |= {old.name: new.name for old, new in zip(buffers, running, strict=False)}
    return y, *running, mean, rstd


def _layer_norm(n: Site) -> Any:
    x = n.x()
    shape = x.shape[n.get("axis", -1) :]
    weight, bias = (s and expand(s, shape) for s in _scales(n, 1, 2))
    if n.kind == "RMSNormalization":
        return ops.RmsNorm(len(shape), n.get("epsilon", 1e-5))(x, weight)[0]
    return ops.LayerNorm(len(shape), n.get("epsilon", 1e-5))(x, weight, bias)


def _group_norm(n: Site) -> Any:
    x = n.x()
    op = ops.GroupNorm(n.get("num_groups", x.shape[1]), n.get("epsilon", 1e-5))
    return op(x, *_scales(n, 1, 2))[0]


def _softmax(kind: Any) -> Rule:
    def rule(n: Site) -> Any:
        x, axis = n.x(), n.get("axis", -1 if n.opset >= 13 else 1)
        if n.opset >= 13 or axis % len(x.shape) == len(x.shape) - 1:
            return kind(axis)(x)
        rows = reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))  # as it was before opset 13
        return reshape(kind()(rows), x.shape)

    return rule


def _as_pytorch(n: Site, mode: str, places: str, old: Sizes, new: list[int]) -> bool:
    if n.get("antialias") or n.get("exclude_outside") or n.get("cubic_coeff_a", -0.75) != -0.75:
        return False
    if mode != "nearest":
        return places in ("half_pixel", "align_corners") or (
            places == "pytorch_half_pixel"
            and all(b > 1 or a == 1 for a, b in zip(old, new, strict=True))
        )
    rounding = n.get("nearest_mode", "floor" if n.opset < 11 else "round_prefer_floor")
    if places == "half_pixel" and rounding == "round_prefer_floor":  # the same, but for ties
        return all(b % a == 0 for a, b in zip(old, new, strict=True))
    return (places, rounding) in (("asymmetric", "floor"), ("half_pixel", "round_prefer_ceil"))


def _resize(n: Site) -> Any:
    x, old = n.x(), n.kind == "Upsample" or n.opset < 11
    axes = [axis % len(x.shape) for axis in n.get("axes", range(len(x.shape)))]
    scales, sizes = n.numbers(1 if old else 2, "scales"), n.numbers(3)
    if sizes and (policy := n.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        ratios = [size / x.shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        ratio = (min if policy == "not_larger" else max)(ratios)
        sizes = [int(x.shape[axis] * ratio + 0.5) for axis in axes]
    sizes = sizes or [floor(x.shape[a] * scale) for a, scale in zip(axes, scales, strict=True)]
    shape = [dict(zip(axes, sizes, strict=True)).get(a, size) for a, size in enumerate(x.shape)]
    if not scales and len(shape) > 3 and shape[1] == x.shape[1]:
        shape[0] = x.shape[0]  # the batch, whichever the export had
    mode = n.get("mode", "nearest")
    places = "asymmetric" if old else n.get("coordinate_transformation_mode", "half_pixel")
    if not _as_pytorch(n, mode, places, x.shape, shape):
        n.note(f"a {mode} Resize with {places} coordinates takes its samples as PyTorch does")
    mode = "nearest-exact" if mode == "nearest" and places != "asymmetric" else mode
    kept = 2 * (len(shape) > 2 and tuple(shape[:2]) == x.shape[:2])
    given = scales[kept:] if scales and len(scales) == len(shape) else None
    op = ops.Resize(shape[kept:], mode, places == "align_corners", given)
    return reshape(op(reshape(x, (1,) * (2 - kept) + x.shape)), shape)


def _class_loss(n: Site) -> Any:
    loss = ops.NllLoss(n.get("reduction", "mean"), n.get("ignore_index", -100))
    if n.kind == "NegativeLogLikelihoodLoss":
        return loss(*n.all())[0]
    log_chances = ops.LogSoftmax(1)(n.x())
    return loss(log_chances, *n.all()[1:])[0], log_chances


RULES: dict[str, Rule] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Attention": _attention,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda n: ops.AdaptiveAvgPool()(n.x()),
    "GlobalMaxPool": lambda n: ops.ReduceMax(tuple(range(2, len(n.x().shape))), True)(n.x()),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _layer_norm,
    "InstanceNormalization": _group_norm,
    "GroupNormalization": _group_norm,
    "Softmax": _softmax(ops.Softmax),
    "LogSoftmax": _softmax(ops.LogSoftmax),
    "Resize": _resize,
    "Upsample": _resize,
    "NegativeLogLikelihoodLoss": _class_loss,
    "SoftmaxCrossEntropyLoss": _class_loss,
}
