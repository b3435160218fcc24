"""Matmuls and fused attention."""

from collections.abc import Sequence
from itertools import product

from npusim import ops
from npusim.base.errors import ArgumentError
from npusim.isa.spec import N0, TensorSpec, round_up
from npusim.ops.kernels.tensor import Tensor
from npusim.ops.operators.matmul import multiply
from npusim.ops.operators.precision import precision

from .launch import Stored
from .site import Site


def _matrix(tensor: Stored) -> TensorSpec:
    if tensor.format == "FRACTAL_NZ":
        *batch, n1, m1, m0, c0 = tensor.shape
        return TensorSpec((*batch, m1 * m0, n1 * c0), tensor.type, "FRACTAL_NZ")
    return TensorSpec((1, 1, *tensor.shape)[min(2, len(tensor.shape)) :], tensor.type)


def matmul(site: Site, inputs: Sequence[Stored], output: Stored) -> None:
    """Beside a fractal operand, whose sides are padded, plain ones are taken as padded too."""
    specs = list(map(_matrix, (*inputs[:2], output)))
    if any(spec.is_fractal for spec in specs):
        padded = [(*s.shape[:-2], *(round_up(n, N0) for n in s.shape[-2:])) for s in specs]
        specs = [
            TensorSpec(p, s.dtype, s.format if s.is_fractal else None)
            for p, s in zip(padded, specs, strict=True)
        ]
    a, b, c = specs
    for transpose_a, transpose_b in product((False, True), repeat=2):
        m, k = a.shape[-2:][:: -1 if transpose_a else 1]
        other, n = b.shape[-2:][:: -1 if transpose_b else 1]
        if k == other and (m, n) == c.shape[-2:]:
            break
    else:
        raise ArgumentError("its shapes do not multiply")
    words = " and ".join(
        name for name, transposed in (("a", transpose_a), ("b", transpose_b)) if transposed
    )
    site.notes.append(f"{words or 'neither'} transposed")
    lowering, first = site.lowering, len(site.lowering.kernels)
    types = precision(lowering.chip, [a.dtype, b.dtype], site.math_type)
    left, right = (lowering.new(TensorSpec(x.shape, types.stored, x.format)) for x in (a, b))
    multiply(lowering, left, right, (transpose_a, transpose_b), types.cube, c.dtype)
    lowering.kernels[first:] = [k for k in lowering.kernels[first:] if k.name.endswith("MatMul")]


def attention(site: Site, backward: bool) -> None:
    """The rows' statistics are [batch, heads, length, 8], whatever the layout of q, k and v."""
    recorded = site.inputs[4:] if backward else site.outputs
    stats = next(t for t in recorded if len(t.shape) == 4 and t.shape[3] == 8 and t.is_float)
    batch, heads, length, _ = stats.shape
    q, k, v = site.inputs[:3]
    size = q.size // (batch * heads * length)
    causal = any(t.dtype.endswith("BOOL") and t.size > 1 for t in site.inputs)
    drops = any(t.dtype.endswith("UINT8") and t.size > 1 for t in site.inputs)
    site.notes.append(f"{heads} heads of {size}" + ", causal" * causal + ", dropout" * drops)
    if len(q.shape) == 4:
        order = (0, 1, 2, 3) if q.shape[:3] == stats.shape[:3] else (0, 2, 1, 3)
    else:
        order = (0, 2, 1, 3) if q.shape[0] == batch else (1, 2, 0, 3)

    def heads_first(tensor: Stored) -> Tensor:
        shape = (
            tensor.shape
            if len(tensor.shape) == 4
            else (*tensor.shape[:2], tensor.shape[2] // size, size)
        )
        return site.lowering.new(TensorSpec(shape, tensor.type)).permuted(order)

    options = causal, None, 0.1 * drops, site.math_type
    tensors = list(map(heads_first, (q, k, v)))
    if not backward:
        ops.Attention(*options)._lower(site.lowering, *tensors)
        return
    _, *kept = ops.Attention(*options).infer(*(tensor.spec for tensor in tensors))
    tensors += map(heads_first, [site.inputs[3]] * 2)
    ops.AttentionGrad(*options)._lower(
        site.lowering, *tensors, *(site.lowering.new(s) for s in kept if s)
    )
