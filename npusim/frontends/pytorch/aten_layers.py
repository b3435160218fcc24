"""ATen's layers, which the chip runs as whole kernels: products, norms, pools and losses."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import torch

from npusim import ops
from npusim.isa.dtypes import FLOATS, SIZES, WIDE_FLOATS
from npusim.ops.graph.backward import gradients_through
from npusim.ops.kernels.strides import Sizes
from npusim.ops.operators import batch_norm, norms
from npusim.ops.operators.arguments import as_tuple, per_axis
from npusim.ops.operators.losses import NllLossGrad
from npusim.ops.operators.op import Value
from npusim.ops.operators.pooling import ceil_padding
from npusim.ops.operators.reductions import IntegerMatMul
from npusim.ops.operators.resampling import Resampling, ResamplingGrad
from npusim.ops.operators.selection import WindowMax, pool_by_planes, unpool
from npusim.ops.operators.vector_op import gradient_of

from ..shaping import reshape, source
from .aten import pad_pairs
from .site import Rule, Site, backward_of, by_name

_REDUCTIONS = ("none", "mean", "sum")  # by ATen's number
_PLAIN_RECIPES = {0, 1}  # a scale for the tensor, or for each row


def _matmul(site: Site, a: Value, b: Value, bias: Value | None = None) -> Any:
    a = a if len(a.shape) > 1 else reshape(a, (1, *a.shape))
    b = b if len(b.shape) > 1 else reshape(b, (*b.shape, 1))
    if a.dtype not in FLOATS:
        product = reshape(IntegerMatMul()(a, b), site.shape)
        return product if bias is None else ops.Add()(product, bias)
    return reshape(ops.MatMul(cube_math_type=site.math)(a, b, bias), site.shape)


def _add_matmul(site: Site, start: Value, a: Value, b: Value, beta: float, alpha: float) -> Any:
    if (beta, alpha) == (1, 1) and len(b.shape) > 1 and start.shape == b.shape[-1:]:
        return _matmul(site, a, b, start)
    product = _matmul(site, a, b)
    if a.dtype not in FLOATS:
        beta, alpha = int(beta), int(alpha)
    if not beta:
        return product if alpha == 1 else ops.Mul()(product, alpha)
    return ops.Add(alpha)(start if beta == 1 else ops.Mul()(start, beta), product)


def _integer_matmul(site: Site, a: Value, b: Value) -> Any:
    if a.dtype == "int8":
        return ops.IntMatMul()(a, b)
    # The cube takes no uint8, so 128 is taken off, and given back through b's column sums.
    shifted = ops.Cast("int8")(ops.Sub()(ops.Cast("int32")(a), 128))
    return ops.Add(128)(ops.IntMatMul()(shifted, b), ops.ReduceSum(0, dtype="int32")(b))


def _weight_only_matmul(site: Site, x: Value, w: Value, scales: Value) -> Any:
    return ops.QuantMatMul(True, x.dtype, cube_math_type=site.math)(x, w, scales)


def _scaled_matmul(
    site: Site, a: Value, b: Value, a_scale: Value, b_scale: Value, *rest: Any
) -> Any:
    """With one scale for each operand, or one for each row and column."""
    bias, result_scale = (*rest, None, None)[:2]
    sides = (a_scale, a.shape[0]), (b_scale, b.shape[1])
    if any(own.dtype != "float32" or prod(own.shape) not in (1, n) for own, n in sides):
        return NotImplemented
    if a.dtype != b.dtype:  # the cube takes one type, and float16 holds both
        a = ops.Cast("float16")(a)
    if result_scale is None or SIZES[site.dtype] > 1:  # PyTorch scales only an 8-bit result
        return ops.QuantMatMul(dtype=site.dtype)(a, b, b_scale, a_scale, bias)
    product = ops.QuantMatMul()(a, b, b_scale, a_scale, bias)
    return ops.Cast(site.dtype)(ops.Div()(product, reshape(result_scale, ())))


def _scaled_by_recipes(site: Site, a: Value, b: Value, *given: Any) -> Any:
    """`F.scaled_mm`, which has a list of scales, one of recipes and one of swizzles a side."""
    a_scales, a_recipes, _, b_scales, b_recipes, _, bias, _, summed = given[:9]
    is_plain = len(a_scales) == len(b_scales) == 1 and {*a_recipes, *b_recipes} <= _PLAIN_RECIPES
    if not is_plain or list(summed) not in ([], [1, 0]):
        return NotImplemented
    return _scaled_matmul(site, a, b, a_scales[0], b_scales[0], bias)


def _grouped_matmul(
    site: Site, a: Value, b: Value, ends: Any = None, bias: Any = None, *_: Any
) -> Any:
    """The ends cut the axis that only one operand has, or else the summed one."""
    if bias is not None or site.dtype != a.dtype or SIZES[a.dtype] == 1:
        return NotImplemented
    flip, ranks = ops.Permute((1, 0)), (len(a.shape), len(b.shape))
    if ranks == (3, 3):
        return _matmul(site, a, b)
    if ranks == (2, 2):
        return ops.GroupedOuter(cube_math_type=site.math)(flip(a), b, ends)
    if ranks == (2, 3):
        return ops.GroupedMatMul(cube_math_type=site.math)(a, b, ends)
    return flip(ops.GroupedMatMul(True, cube_math_type=site.math)(flip(b), a, ends))


def _convolution(site: Site, x: Value, w: Value, bias: Any, *given: Any) -> Any:
    if x.dtype not in FLOATS:  # the cube takes no integers
        return NotImplemented
    stride, padding, dilation, transposed, extra, groups = given[:6]
    arguments = stride, padding, dilation, groups, site.math
    op = ops.ConvolutionTranspose(*arguments, extra) if transposed else ops.Convolution(*arguments)
    return op(x, w, bias)


def backward_op(math: str, *given: Any) -> ops.ConvolutionBackward:
    stride, padding, dilation, transposed, extra, groups, mask = given
    return ops.ConvolutionBackward(
        stride,
        padding,
        dilation,
        groups,
        cube_math_type=math,
        transposed=transposed,
        output_padding=extra if transposed else 0,
        output_mask=mask,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )


def _batch_norm(site: Site, x: Value, weight: Any, bias: Any, *given: Any) -> Any:
    """The running statistics are given back, or changed where they are, or not there at all."""
    running = given[:2] if len(given) > 3 else (None, None)
    training = len(given) != 4 and given[-3]
    y, mean, rstd, *new = ops.BatchNorm(training, *given[-2:])(x, weight, bias, *running)
    if not training:  # PyTorch then gives statistics without elements
        mean, rstd = (source(site.draft, ops.Fill(s.shape, 0, s.dtype)) for s in site.specs[1:3])
    if len(site.specs) == 5:
        return y, mean, rstd, *(new if training else running)
    site.changed |= {place: value for place, value in enumerate(new, 3) if value}
    return y, mean, rstd


def _batch_norm_backward(site: Site, dy: Value, x: Value, weight: Any, *given: Any) -> Any:
    old_mean, old_var, mean, rstd, training, eps, _ = given
    if not training:
        mean, rstd = batch_norm.evaluation_statistics(old_mean, old_var, eps)
    return batch_norm.BatchNormGrad(training)(dy, x, mean, rstd, weight)


def _layer_norm_backward(site: Site, dy: Value, x: Value, shape: Sizes, *given: Any) -> Any:
    mean, rstd, weight, _, _ = given
    dx = norms.LayerNormXBackprop(len(shape))(dy, x, rstd, mean, weight)
    return dx, *norms.LayerNormBetaGammaBackprop(len(shape))(dy, x, rstd, mean)


def _nll_loss(site: Site, x: Value, target: Value, weight: Any, kind: int, ignored: int) -> Any:
    return ops.NllLoss(_REDUCTIONS[kind], ignored)(x, target, weight)


def _nll_loss_backward(site: Site, dy: Value, x: Value, target: Value, *given: Any) -> Any:
    weight, kind, ignored, total = given
    return NllLossGrad(_REDUCTIONS[kind], ignored, shape=x.shape)(dy, total, target, weight)


def _loss_backward(op: ops.VectorOp, dy: Value, *inputs: Any) -> Value:
    return gradient_of(op, 0, dy, dy.spec, inputs)


def _batched(x: Value, rank: int) -> Any:
    """With a batch axis, which PyTorch's pools can do without."""
    return reshape(x, (1, *x.shape)[-rank - 2 :])


def _max_pool(rank: int) -> Rule:
    def rule(site: Site, x: Value, *given: Any) -> Any:
        kernel = per_axis("kernel_size", given[0], rank)
        stride, before, dilation = (per_axis("window", v or kernel, rank) for v in given[1:4])
        y, places = WindowMax(site.shape[-rank:], kernel, stride, before, dilation)(x)
        if max(dilation) == 1 and x.dtype in WIDE_FLOATS:
            # The chip's kernels keep a mask instead, and the places go unless the model uses them.
            pads, first = tuple(pad for pad in before for _ in "be"), len(site.draft.nodes)
            pads = ceil_padding(x.shape[-rank:], kernel, stride, pads) if given[4] else pads
            y = reshape(pool_by_planes(_batched(x, rank), kernel, stride, pads), site.shape)
            site.pools[places.name] = site.draft.nodes[first:], x.name, y.name
        return y, places

    return rule


def _max_pool_backward(rank: int) -> Rule:
    def rule(site: Site, dy: Value, x: Value, *given: Any) -> Any:
        places = given[-1]
        if places.name not in site.pools:
            return unpool(dy, places, x.shape, rank)
        nodes, pooled, result = site.pools[places.name]
        return gradients_through(site.draft, nodes, {result: dy}, [pooled])[pooled]

    return rule


def _resampling(name: str, rank: int, make: Callable[..., Resampling]) -> dict[str, Rule]:
    """The rules for an op and for its backward, which has x or its shape beside the arguments."""

    def forward(site: Site, x: Value, *given: Any) -> Any:
        if site.overload == "vec":
            return NotImplemented
        image = _batched(x, rank)
        op = _placed(make(image, *given), image.shape, site.tensors[0])
        picks = isinstance(op, ops.MirrorPad) or "nearest" in name
        # Weights are floats, and would round an integer.
        return reshape(op(image), site.shape) if picks or x.dtype in FLOATS else NotImplemented

    def backward(site: Site, dy: Value, *given: Any) -> Any:
        arguments = given[1:] if isinstance(given[0], Value) else (given[0], *given[2:])
        image, shape = _batched(dy, rank), (1, *site.shape)[-rank - 2 :]
        op = _placed(make(image, *(arguments or [dy.shape[-rank:]])), shape, None)
        return reshape(ResamplingGrad(op, shape)(image), site.shape)

    return {name: forward, f"{name}_backward": backward}


def _resize(mode: str) -> Callable[..., Resampling]:
    def make(_: Value, size: Sizes, *given: Any) -> Resampling:
        corners, scales = (False, given) if mode.startswith("nearest") else (given[0], given[1:])
        return ops.Resize(size, mode, corners, scales if all(scales) else None)

    return make


def _placed(op: Resampling, shape: Sizes, x: Any) -> Resampling:
    """Some of PyTorch's kernels ignore a scale that keeps or doubles the size.

    `x` is PyTorch's input, whose layout picks the forward kernel, or None for the backward one.
    """
    if not isinstance(op, ops.Resize) or not op.scales:
        return op
    old, new = shape[2:], as_tuple(op.size)
    ratios: Sizes = ()
    if op.mode == "linear" or (op.mode == "cubic" and x is None and old == new):
        ratios = (1,)
    elif op.mode == "nearest":
        small = len(new) == 2 and sum(new) <= 128
        channels_last = x is not None and len(new) > 1 and x.movedim(1, -1).is_contiguous()
        ratios = (1, 2) if x is None or small or (channels_last and shape[1] > 3) else ()
    axes = zip(old, new, op.scales, strict=True)
    return replace(op, scales=[b / a if b / a in ratios else scale for a, b, scale in axes])


def _signed(rule: Rule) -> Rule:
    """For an average pool, whose last argument is a divisor of either sign."""

    def signed(site: Site, *given: Any) -> Any:
        if given[-1] is None or given[-1] > 0:
            return rule(site, *given)
        found = rule(site, *given[:-1], -given[-1])
        return found if found is NotImplemented else ops.Neg()(found)

    return signed


def _resampling_rules(rank: int) -> dict[str, Rule]:
    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    makers: dict[str, Callable[..., Resampling]] = {
        "avg_pool": lambda _, kernel, stride, *rest: ops.AvgPool(kernel, stride or None, *rest),
        "_adaptive_avg_pool": lambda _, size: ops.AdaptiveAvgPool(size),
        "upsample_nearest": _resize("nearest"),
        "_upsample_nearest_exact": _resize("nearest-exact"),
        f"upsample_{linear}": _resize("linear"),
        "upsample_bicubic": _resize("cubic"),
        "reflection_pad": lambda x, pads: ops.MirrorPad(pad_pairs(x, pads), "reflect"),
        "replication_pad": lambda x, pads: ops.MirrorPad(pad_pairs(x, pads), "edge"),
    }
    rules: dict[str, Rule] = {}
    for name, make in makers.items():
        rules |= _resampling(f"{name}{rank}d", rank, make)
    return {name: _signed(rule) if name.startswith("avg") else rule for name, rule in rules.items()}


_RULES: dict[str, Rule] = {
    "mm bmm mv dot vdot": lambda s, a, b, *_: _matmul(s, a, b),
    "addmm baddbmm addmv": _add_matmul,
    "_int_mm": _integer_matmul,
    "_weight_int8pack_mm": _weight_only_matmul,
    "_scaled_mm": _scaled_matmul,
    "_scaled_mm_v2": _scaled_by_recipes,
    "_grouped_mm": _grouped_matmul,
    "convolution _convolution": _convolution,
    "convolution_backward": lambda s, dy, x, w, _, *given: backward_op(s.math, *given)(dy, x, w),
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional "
    "_native_batch_norm_legit_no_training": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "native_layer_norm": lambda s, x, shape, w, b, eps: ops.LayerNorm(len(shape), eps)(x, w, b),
    "native_layer_norm_backward": _layer_norm_backward,
    "native_group_norm": lambda s, x, w, b, *rest: ops.GroupNorm(*rest[-2:])(x, w, b),
    "native_group_norm_backward": lambda s, *given: norms.GroupNormGrad(given[8])(*given[:5]),
    "_softmax": lambda s, x, axis, _: ops.Softmax(axis)(x),
    "_safe_softmax": lambda s, x, axis, _: ops.Softmax(axis, safe=True)(x),
    "_log_softmax": lambda s, x, axis, _: ops.LogSoftmax(axis)(x),
    "_softmax_backward_data": backward_of(lambda axis, _: ops.Softmax(axis), True),
    "_log_softmax_backward_data": backward_of(lambda axis, _: ops.LogSoftmax(axis), True),
    "nll_loss_forward nll_loss2d_forward": _nll_loss,
    "nll_loss_backward nll_loss2d_backward": _nll_loss_backward,
    "mse_loss": lambda s, x, target, kind: ops.MseLoss(_REDUCTIONS[kind])(x, target),
    "mse_loss_backward": lambda s, dy, x, target, kind: _loss_backward(
        ops.MseLoss(_REDUCTIONS[kind]), dy, x, target
    ),
    "binary_cross_entropy": lambda s, *given: ops.BinaryCrossEntropy(_REDUCTIONS[given[3]])(
        *given[:3]
    ),
    "binary_cross_entropy_backward": lambda s, *given: _loss_backward(
        ops.BinaryCrossEntropy(_REDUCTIONS[given[4]]), *given[:4]
    ),
    "binary_cross_entropy_with_logits": lambda s, x, target, weight, positive, kind: (
        NotImplemented
        if positive
        else ops.BinaryCrossEntropy(_REDUCTIONS[kind], True)(x, target, weight)
    ),
    **{f"max_pool{rank}d_with_indices": _max_pool(rank) for rank in (2, 3)},
    **{f"max_pool{rank}d_with_indices_backward": _max_pool_backward(rank) for rank in (2, 3)},
    **{name: rule for rank in (1, 2, 3) for name, rule in _resampling_rules(rank).items()},
}
RULES = by_name(_RULES)
# These take the statistics in float32, as their forward ops left them, whatever PyTorch's type.
TAKE_ANY_TYPE = {f"native_{kind}_norm_backward" for kind in ("batch", "layer", "group")}
