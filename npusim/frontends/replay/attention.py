"""Fused attention, whose layout, heads and kind of mask a profile leaves to be inferred."""

from npusim import ops
from npusim.isa.spec import TensorSpec
from npusim.ops.kernels.tensor import Tensor

from .launch import Stored
from .site import Site

_STATS_WIDTH = 8  # each row's maximum and sum are repeated to fill 32 bytes


def attention(site: Site, backward: bool) -> None:
    """The rows' statistics are [batch, heads, length, 8], whatever the layout of q, k and v.

    With packed sequences they are [tokens, heads, 8].
    """
    recorded = site.inputs[4:] if backward else site.outputs
    stats = next(
        t for t in recorded if len(t.shape) in (3, 4) and t.shape[-1] == _STATS_WIDTH and t.is_float
    )
    layout = _packed if len(stats.shape) == 3 else _batched
    q, k, v = layout(site, stats)
    masks = [t for t in site.inputs[3:] if t.dtype.endswith(("BOOL", "UINT8")) and t.size > 1]
    drops = any(t.dtype.endswith("UINT8") and len(t.shape) == 1 for t in masks)
    mask = next((t for t in masks if len(t.shape) > 1), None)
    causal = mask is not None and is_causal(mask)
    kind = ", causal" if causal else ", a mask of padding" if mask else ""
    site.notes.append(f"{q.shape[1]} heads of {q.shape[3]}{kind}" + ", dropout" * drops)
    options = causal, None, 0.1 * drops, site.math_type
    if not backward:
        ops.Attention(*options)._lower(site.lowering, q, k, v)
        return
    _, *kept = ops.Attention(*options).infer(q.spec, k.spec, v.spec)
    dy, y = (_like(site, q, v.shape[3]) for _ in range(2))
    ops.AttentionGrad(*options)._lower(
        site.lowering, q, k, v, dy, y, *(site.lowering.new(spec) for spec in kept if spec)
    )


def is_causal(mask: Stored) -> bool:
    """One square for all samples. A mask for each sample is padding, and spares no work."""
    rows, columns = mask.shape[-2:]
    return rows == columns and mask.size == rows * columns


def _like(site: Site, q: Tensor, size: int) -> Tensor:
    """A tensor in q's layout, with heads of that size."""
    order = [*sorted(range(3), key=lambda axis: -q.steps[axis]), 3]
    shape = [(*q.shape[:3], size)[axis] for axis in order]
    return site.lowering.new(TensorSpec(shape, q.dtype)).permuted(
        [order.index(a) for a in range(4)]
    )


def _batched(site: Site, stats: Stored) -> list[Tensor]:
    """q, k and v as [batch, heads, length, size], from BNSD, BSND, BSH or SBH."""
    batch, heads, length, _ = stats.shape
    q, k, _ = given = site.inputs[:3]
    if len(q.shape) == 4:
        order = (0, 1, 2, 3) if q.shape[:3] == stats.shape[:3] else (0, 2, 1, 3)
        shapes = [t.shape for t in given]
    else:
        order = (0, 2, 1, 3) if q.shape[:2] == (batch, length) else (1, 2, 0, 3)
        shared = k.shape[2] * heads // q.shape[2]
        counts = zip(given, (heads, shared, shared), strict=True)
        shapes = [(*t.shape[:2], count, t.shape[2] // count) for t, count in counts]
    return [site.lowering.new(TensorSpec(shape, q.type)).permuted(order) for shape in shapes]


def _packed(site: Site, stats: Stored) -> list[Tensor]:
    """The same from TND. The sequences' ends are values, so only their number is recorded."""
    ends = (t.size for t in site.inputs if t.dtype.endswith("INT64") and len(t.shape) == 1)
    count, tokens = max(ends, default=0), stats.shape[0]
    site.notes.append(
        f"{count} packed sequences, taken as equal"
        if count
        else "packed sequences of unknown number, taken as one"
    )
    count = min(max(count, 1), tokens)
    shapes = [(count, max(round(t.shape[0] / count), 1), *t.shape[1:]) for t in site.inputs[:3]]
    specs = (TensorSpec(shape, site.inputs[0].type) for shape in shapes)
    return [site.lowering.new(spec).permuted((0, 2, 1, 3)) for spec in specs]
