"""ONNX's Attention, and the ops for its rotary positions and its cache."""

from functools import reduce
from math import inf
from typing import Any

from npusim import ops
from npusim.isa.dtypes import FLOATS, SIZES
from npusim.ops.operators.attention import MOST_HEAD_SIZE
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.op import Value

from ...shaping import expand, positions, reshape, swap
from ..site import Invalid, Rule, Site
from .sequences import stacked


def _by_heads(n: Site, x: Value, attribute: str) -> Any:
    """As [batch, heads, length, size]."""
    if len(x.shape) == 4:
        return x
    heads = n.get(attribute, 0)
    if heads < 1 or x.shape[-1] % heads:
        raise Invalid(f"{attribute} is {heads}, but must divide the last axis of {x.shape}")
    return swap(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def _as_given(n: Site, y: Value) -> Any:
    batch, heads, length, size = y.shape
    return y if len(n.raw(0).shape) == 4 else reshape(swap(y, 1, 2), (batch, length, heads * size))


def _attention(n: Site) -> Any:
    q = _by_heads(n, n.for_cube(0), "q_num_heads")
    k, v = (_by_heads(n, n.for_cube(place), "kv_num_heads") for place in (1, 2))
    past = n.raw(4).shape[2] if n.raw(4) is not None else 0
    if past:
        k, v = ops.Concat(2)(n.like(4, k), k), ops.Concat(2)(n.like(5, v), v)
    scale, size = n.get("scale", q.shape[-1] ** -0.5), max(q.shape[-1], v.shape[-1])
    fused = size <= MOST_HEAD_SIZE and SIZES[q.dtype] > 1 and not (n.get("softcap") or n.wanted(3))
    # The kernel's own causal mask starts at the first key.
    causal = bool(n.get("is_causal")) and fused and not past and n.raw(6) is None
    mask = _mask(n, q, k.shape[2], past, causal)
    if fused:
        return _as_given(n, ops.Attention(causal, scale)(q, k, v, mask)[0]), k, v, None
    stages = _stages(n, q, _for_each_head(k, q.shape[1]), mask, scale)
    y = ops.MatMul()(stages[-1], _for_each_head(v, q.shape[1]))
    shown = n.within("qk_matmul_output_mode", n.get("qk_matmul_output_mode", 0), len(stages))
    return _as_given(n, y), k, v, stages[shown]


def _stages(n: Site, q: Value, k: Value, mask: Any, scale: float) -> list[Any]:
    """The scores: scaled, capped, masked, and as probabilities."""
    # A 16-bit product might overflow before it is scaled.
    scores = capped = ops.MatMul(transpose_b=True)(ops.Mul()(q, scale), k)
    if (cap := n.get("softcap", 0.0)) > 0:
        capped = ops.Mul()(ops.Tanh()(ops.Div()(scores, cap)), cap)
    masked = _masked(capped, mask) if mask else capped
    return [scores, capped, masked, cast_to(ops.Softmax(safe=True)(masked), q.dtype)]


def _masked(scores: Value, mask: Value) -> Any:
    return ops.Where()(mask, scores, -inf) if mask.dtype == "bool" else ops.Add()(scores, mask)


def _mask(n: Site, q: Value, keys: int, past: int, causal_in_kernel: bool) -> Any:
    """The node's own, with all else that hides a key from a query."""
    mask = n.x(3, q.dtype)
    if mask and mask.dtype not in ("bool", *FLOATS):
        mask = cast_to(mask, q.dtype)
    if mask and n.opset >= 24 and mask.shape and mask.shape[-1] < keys:
        pads = [0] * (2 * len(mask.shape) - 1) + [keys - mask.shape[-1]]
        mask = ops.Pad(pads, 0 if mask.dtype == "bool" else -inf)(mask)
    left, right = (n.get(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if n.get("is_causal") and not causal_in_kernel else right
    if max(left, right) < 0 and n.raw(6) is None:
        return mask
    key, offset, seen = positions(n.draft, (1, keys), 1), past, []
    if n.raw(6) is not None:
        filled = reshape(n.x(6), (*n.raw(6).shape, 1, 1, 1))
        offset = past or ops.Sub()(filled, q.shape[2])
        seen.append(ops.Compare("lt")(key, filled))
    ahead = ops.Sub()(key, ops.Add()(positions(n.draft, (q.shape[2], 1), 0), offset))
    seen += [ops.Compare("ge")(ahead, -left)] if left >= 0 else []
    seen += [ops.Compare("le")(ahead, right)] if right >= 0 else []
    if mask and mask.dtype != "bool":
        return _masked(mask, reduce(ops.Bitwise("and"), seen))
    return reduce(ops.Bitwise("and"), filter(None, (*seen, mask)))


def _for_each_head(x: Value, heads: int) -> Any:
    batch, groups, *rest = x.shape
    if groups == heads:
        return x
    spread = expand(reshape(x, (batch, groups, 1, *rest)), (batch, groups, heads // groups, *rest))
    return reshape(spread, (batch, heads, *rest))


def _rotary(n: Site) -> Any:
    x = _by_heads(n, n.x(), "num_heads")
    width = n.get("rotary_embedding_dim") or x.shape[-1]
    tables = [n.like(place, x) for place in (1, 2)]
    if n.raw(3) is not None:
        tables = [ops.IndexSelect(0)(table, n.x(3)) for table in tables]
    if 2 * tables[0].shape[-1] != width:
        raise Invalid(f"cos_cache has {tables[0].shape[-1]} columns, but must have {width // 2}")
    cos, sin = (reshape(table, (*table.shape[:-2], 1, *table.shape[-2:])) for table in tables)
    if n.get("interleaved"):
        a, b = (ops.Slice(-1, start, width, 2)(x) for start in (0, 1))
    else:
        a, b = ops.Slice(-1, 0, width // 2)(x), ops.Slice(-1, width // 2, width)(x)
    parts = [
        ops.Sub()(ops.Mul()(a, cos), ops.Mul()(b, sin)),
        ops.Add()(ops.Mul()(a, sin), ops.Mul()(b, cos)),
    ]
    if n.get("interleaved"):
        parts = [reshape(stacked(n, parts, -1), (*x.shape[:-1], width))]
    parts += [ops.Slice(-1, width)(x)] if width < x.shape[-1] else []
    return _as_given(n, ops.Concat(-1)(*parts) if len(parts) > 1 else parts[0])


def _update_cache(n: Site) -> Any:
    cache, axis = n.x(), n.axis(-2)
    update = n.like(1, cache)
    places = positions(n.draft, (update.shape[axis], *[1] * len(update.shape[axis + 1 :])), 0)
    if n.raw(2) is not None:
        places = ops.Add()(places, reshape(n.x(2), (cache.shape[0], *[1] * len(cache.shape[1:]))))
    if n.choice("mode", ("linear", "circular")) == "circular":
        places = ops.Remainder()(places, cache.shape[axis])
    return ops.Scatter(axis)(cache, expand(places, update.shape), update)


RULES: dict[str, Rule] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    "TensorScatter": _update_cache,
}
