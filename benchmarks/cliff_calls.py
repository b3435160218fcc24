"""A PyTorch call for each op that `capture` has a rule for, on a tensor of any shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


class Call(NamedTuple):
    """`function` takes x, and then what `more` makes for x."""

    function: Callable[..., Any]
    more: Callable[[Any], list[Any]] = lambda x: []
    dtype: Any = None  # of x, if it is no float
    sorts: bool = False  # or scans: it needs several passes


def _like(x: Any, *shape: int) -> Any:
    return torch.empty(shape or x.shape, dtype=x.dtype, device="meta")


def _index(*shape: int) -> Any:
    return torch.empty(shape, dtype=torch.int64, device="meta")


def _one(x: Any) -> list[Any]:
    return [_like(x)]


def _two(x: Any) -> list[Any]:
    return [_like(x), _like(x)]


def _row(x: Any) -> list[Any]:
    return [_like(x, x.shape[-1])]


def _channel(x: Any) -> list[Any]:
    return [_like(x, x.shape[1])]


def _mask(x: Any) -> list[Any]:
    return [torch.empty(x.shape, dtype=torch.bool, device="meta")]


def _rows(x: Any) -> Any:
    return x.flatten(0, -2)


def _picks(x: Any) -> list[Any]:
    return [_index(len(_rows(x)))]


def _filters(side: int) -> Callable[[Any], list[Any]]:
    return lambda x: [_like(x, x.shape[1], x.shape[1], side, side)]


def _named(module: Any, names: str, **options: Any) -> dict[str, Call]:
    return {name: Call(getattr(module, name), **options) for name in names.split()}


def _along(names: str, **options: Any) -> dict[str, Call]:
    """Along the last axis, and along an outer one."""

    def call(name: str, axis: int) -> Call:
        return Call(lambda x: getattr(torch, name)(x, axis), **options)

    return {f"{name} {axis}": call(name, axis) for name in names.split() for axis in (-1, 1)}


def _assigned(x: Any, part: Any, index: Any) -> Any:
    y = x.clone()
    y[index] = part
    return y


_MATHS = {
    **_named(torch, "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1"),
    **_named(torch, "floor isinf isnan log log10 log1p log2 logical_not neg reciprocal relu round"),
    **_named(torch, "rsqrt sgn sigmoid sign sin sinh sqrt tan tanh trunc"),
    **_named(F, "elu gelu hardsigmoid hardswish hardtanh leaky_relu silu softplus"),
    **_named(torch, "add atan2 div eq ge gt hypot le lt maximum minimum mul ne pow", more=_one),
    **_named(torch, "logical_and logical_or logical_xor rsub sub", more=_one),
    **_named(torch, "floor_divide fmod remainder", more=_one),
    **_named(torch, "addcdiv addcmul lerp", more=_two),
    **_named(torch, "bitwise_and bitwise_or bitwise_xor", more=_one, dtype=torch.int32),
    "bitwise_not": Call(torch.bitwise_not, dtype=torch.int32),
    "shift left": Call(lambda x: x << 3, dtype=torch.int32),
    "shift right": Call(lambda x: x >> 3, dtype=torch.int32),
    "add int64": Call(torch.add, _one, torch.int64),
    "add a row": Call(torch.add, _row),
    "mul by a column": Call(torch.mul, lambda x: [_like(x, *x.shape[:-1], 1)]),
    "clamp": Call(lambda x: x.clamp(-1, 1)),
    "masked_fill": Call(lambda x, mask: x.masked_fill(mask, 0), _mask),
    "where": Call(lambda x, y, mask: x.where(mask, y), lambda x: _one(x) + _mask(x)),
    "to": Call(lambda x: x.to(torch.float16 if x.dtype == torch.float32 else torch.float32)),
}
_REDUCTIONS = {
    **_along("all amax amin any argmax argmin max mean min prod sum var var_mean"),
    **_along("softmax log_softmax"),
    **_along("cumsum sort", sorts=True),
    "sum": Call(torch.sum),
    "topk": Call(lambda x: x.flatten(1).topk(min(8, x[0].numel())), sorts=True),
    "randperm": Call(lambda x: torch.randperm(x.numel()), sorts=True),
}
_COPIES = {
    **_named(torch, "clone ones_like rand_like randn_like tril triu zeros_like"),
    "arange": Call(lambda x: torch.arange(x.numel(), dtype=torch.int32)),
    "bernoulli": Call(lambda x: torch.bernoulli(x, 0.5)),
    "randint": Call(lambda x: torch.randint_like(x, 10)),
    "dropout": Call(F.dropout),
    "transpose": Call(lambda x: x.transpose(-1, -2).contiguous()),
    "permute": Call(lambda x: x.permute(0, 2, 3, 1).contiguous()),
    "swap heads": Call(lambda x: x.transpose(1, 2).contiguous()),
    "expand": Call(lambda x: x[..., None].expand(*x.shape, 2).contiguous()),
    "slice": Call(lambda x: x[..., : (x.shape[-1] + 1) // 2].contiguous()),
    "slice by twos": Call(lambda x: x[..., ::2].contiguous()),
    "select": Call(lambda x: x[:, 0].contiguous()),
    "unbind": Call(lambda x: [part.contiguous() for part in x.unbind(0)[:2]]),
    "unfold": Call(lambda x: x.flatten(-2).unfold(-1, 2, 1).contiguous()),
    "cat": Call(lambda *parts: torch.cat(parts, -1), _one),
    "cat unlike": Call(lambda *parts: torch.cat(parts, -1), lambda x: [_like(x, *x.shape[:3], 3)]),
    "cat channels": Call(lambda *parts: torch.cat(parts, 1), _one),
    "stack": Call(lambda *parts: torch.stack(parts, -1), _one),
    "slice_scatter": Call(lambda x: _assigned(x, 0, (..., slice(1)))),
    "select_scatter": Call(lambda x: _assigned(x, 0, (slice(None), 0))),
    "constant_pad": Call(lambda x: F.pad(x, (1, 1, 1, 1))),
    "reflection_pad": Call(lambda x: F.pad(x, (0, 0, 1, 1), "reflect")),
    "replication_pad": Call(lambda x: F.pad(x, (1, 1, 1, 1), "replicate")),
    "repeat": Call(lambda x: x.repeat(1, 1, 1, 2)),
    "flip": Call(lambda x: x.flip(-1)),
    "roll": Call(lambda x: x.roll(1, -1)),
}
_INDEXING = {
    "embedding": Call(lambda x, index: F.embedding(index, _rows(x)), _picks),
    "index_select": Call(lambda x, index: x.index_select(1, index), lambda x: [_index(x.shape[1])]),
    "index": Call(lambda x, index: _rows(x)[index], _picks),
    "index_put": Call(lambda x, index: _rows(x).index_put((index,), _rows(x) + 1), _picks),
    "gather": Call(lambda x, index: x.gather(-1, index), lambda x: [_index(*x.shape)]),
    "scatter": Call(lambda x, index: x.scatter(-1, index, x), lambda x: [_index(*x.shape)]),
    "scatter_add": Call(lambda x, at: x.scatter_add(-1, at, x), lambda x: [_index(*x.shape)]),
}
_LAYERS = {
    "mm": Call(torch.matmul, lambda x: [_like(x, x.shape[-1], x.shape[-1])]),
    "bmm": Call(lambda x, y: x @ y.mT, _one),
    "mv": Call(torch.matmul, _row),
    "dot": Call(lambda x, y: x.flatten() @ y.flatten(), _one),
    "addmm": Call(F.linear, lambda x: [_like(x, 64, x.shape[-1]), _like(x, 64)]),
    "convolution 1x1": Call(F.conv2d, _filters(1)),
    "convolution 3x3": Call(lambda x, w: F.conv2d(x, w, padding=1), _filters(3)),
    "attention": Call(F.scaled_dot_product_attention, _two),
    "batch_norm": Call(lambda x, w: F.batch_norm(x, None, None, w, w, True), _channel),
    "group_norm": Call(lambda x, w: F.group_norm(x, 1, w, w), _channel),
    "layer_norm": Call(lambda x, w: F.layer_norm(x, w.shape, w, w), _row),
    "rms_norm": Call(lambda x, w: F.rms_norm(x, w.shape, w), _row),
    "cross_entropy": Call(lambda x, labels: F.cross_entropy(_rows(x), labels), _picks),
    **_named(F, "mse_loss binary_cross_entropy binary_cross_entropy_with_logits", more=_one),
    "max_pool": Call(lambda x: F.max_pool2d(x, 3, 2, 1)),
    "avg_pool": Call(lambda x: F.avg_pool2d(x, 3, 1, 1)),
    "adaptive_avg_pool": Call(lambda x: F.adaptive_avg_pool2d(x, 1)),
    **{
        f"upsample {mode}": Call(lambda x, mode=mode: F.interpolate(x, scale_factor=2, mode=mode))
        for mode in ("nearest", "bilinear", "bicubic")
    },
}
CALLS: dict[str, Call] = _MATHS | _REDUCTIONS | _COPIES | _INDEXING | _LAYERS
