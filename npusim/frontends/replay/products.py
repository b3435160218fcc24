"""Matmuls, whose transposes a profile leaves to be inferred."""

from collections.abc import Sequence
from itertools import product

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


def matmul(site: Site, inputs: Sequence[Stored], output: Stored) -> Tensor:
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
    result = multiply(lowering, left, right, (transpose_a, transpose_b), types.cube, c.dtype)
    lowering.kernels[first:] = [k for k in lowering.kernels[first:] if k.name.endswith("MatMul")]
    return result
