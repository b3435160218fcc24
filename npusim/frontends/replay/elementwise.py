"""Element-wise kernels, alone or as the chain of a FusionOp. Their constants do not matter."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from npusim import ops
from npusim.ops.kernels.compiler import maths
from npusim.ops.kernels.compiler.expr import Expr, constant, where
from npusim.ops.kernels.strides import Sizes

from .launch import Stored
from .site import SOME, Site, by_name

Formula = tuple[int, Callable[..., Expr]]  # with the number of its operands


def _forward(op: ops.Elementwise, operands: int = 1) -> Formula:
    return operands, lambda *given: op.formula(*given)


def _backward(op: ops.Elementwise) -> Formula:
    """From dy, and from x or y, whichever it needs."""
    return 2, lambda dy, kept: op.derivative(dy, kept, kept)


def _fast_gelu_grad(dy: Expr, x: Expr) -> Expr:
    gate = maths.sigmoid(x * 1.702)
    return dy * gate * (x * 1.702 * (1.0 - gate) + 1.0)


def _batch_norm(x: Expr, *by_channel: Expr) -> Expr:
    total, squares, scale, offset = by_channel[:4]
    factor = scale * maths.rsqrt(squares * SOME - total * total + SOME)
    return x * factor + (offset - total * factor)


def _batch_norm_dx(dy: Expr, x: Expr, *by_channel: Expr) -> Expr:
    d_scale, d_offset, scale, mean, variance = by_channel
    rstd = maths.rsqrt(variance + SOME)
    slope = d_scale * rstd * SOME
    return (dy - x * slope + (mean * slope - d_offset * SOME)) * (scale * rstd)


_ACTIVATIONS: dict[str, ops.Elementwise] = {
    "relu": ops.Relu(),
    "relu6": ops.HardTanh(0, 6),
    "leakyrelu": ops.LeakyRelu(),
    "sigmoid": ops.Sigmoid(),
    "tanh": ops.Tanh(),
    "gelu": ops.Gelu(),
    "swish": ops.Silu(),
    "silu": ops.Silu(),
    "hardswish": ops.HardSwish(),
    "hswish": ops.HardSwish(),
    "hardsigmoid": ops.HardSigmoid(),
    "softplus": ops.Softplus(),
}
_BY_NAMES: dict[str, Formula] = {
    "cast tensormove identity": (1, lambda x: x),
    "add addn biasadd assignadd": (2, lambda a, b: a + b),
    "sub assignsub": (2, lambda a, b: a - b),
    "mul": (2, lambda a, b: a * b),
    "muls adds": (1, lambda x: x * SOME),
    "realdiv div divnonan": (2, lambda a, b: a / b),
    "maximum": (2, maths.maximum),
    "minimum": (2, maths.minimum),
    "axpy fusedmuladdn": (2, lambda a, b: a + b * SOME),
    "fusedmuladd addcmul": (3, lambda a, b, c: a * b + c),
    "addcdiv": (3, lambda a, b, c: a + b / c * SOME),
    "lerp": (2, lambda a, b: a + (b - a) * SOME),
    "squareddifference": (2, lambda a, b: (a - b) * (a - b)),
    "square": (1, lambda x: x * x),
    "neg": (1, lambda x: -x),
    "abs": (1, abs),
    "reciprocal": (1, lambda x: 1.0 / x),
    "sqrt": (1, maths.sqrt),
    "rsqrt": (1, maths.rsqrt),
    "exp": (1, maths.exp),
    "log": (1, maths.log),
    "erf": (1, maths.erf),
    "sin": (1, maths.sin),
    "cos": (1, maths.cos),
    "atan": (1, maths.atan),
    "floor ceil round": (1, maths.floor),
    "pow pows": (2, lambda x, y: maths.exp(maths.log(x) * y)),
    "clipbyvalue": (1, lambda x: maths.clamp(x, 0.0, SOME)),
    "equal notequal less lessequal greater greaterequal": (2, lambda a, b: where(a < b, 1.0, 0.0)),
    "logicaland logicalor": (2, lambda a, b: a * b),
    "logicalnot isfinite": (1, lambda x: where(x == 0, 1.0, 0.0)),
    "select": (3, where),
    "maskedfill": (2, lambda x, mask: where(mask, SOME, x)),
    "dropoutdomask": (1, lambda x: where(x != 0, x * SOME, 0.0)),
    "fastgelu": (1, lambda x: x / (maths.exp(x * -1.702) + 1.0)),
    "fastgelugrad": (2, _fast_gelu_grad),
    "sigmoidcrossentropywithlogits": (2, ops.BinaryCrossEntropy(logits=True).losses),
    "sigmoidcrossentropywithlogitsgrad": (
        3,
        lambda x, target, dy: (maths.sigmoid(x) - target) * dy,
    ),
    "bntrainingupdate": (7, _batch_norm),
    "bninfer": (5, _batch_norm),
    "bntrainingreducegrad": (7, _batch_norm_dx),
    **{name: _forward(op) for name, op in _ACTIVATIONS.items()},
    **{f"{name}grad": _backward(op) for name, op in _ACTIVATIONS.items()},
    "relugradv2": (1, lambda dy: where(dy > 0, dy, 0.0)),
}
FORMULAS = by_name(_BY_NAMES)


def _is_bits(tensor: Stored, size: int) -> bool:
    """A mask with a bit for each element, which our kernels neither read nor write."""
    return tensor.dtype.endswith("UINT8") and 1 < tensor.size < size


def chain(
    site: Site,
    formulas: Sequence[Formula],
    inputs: Sequence[Stored],
    outputs: Sequence[Stored],
    first: Expr | None = None,
) -> Expr:
    """Each formula takes the last one's result and the next inputs. Any left over are added."""
    shape: Sizes = (
        first.shape if first is not None else max((t.shape for t in (*outputs, *inputs)), key=prod)
    )
    if any(_is_bits(t, prod(shape)) for t in (*inputs, *outputs)):
        site.notes.append("without its bit mask")
    usable = (t for t in inputs if t.is_given and not _is_bits(t, prod(shape)))
    waiting: list[Any] = [first] * (first is not None) + [site.beside(t, shape) for t in usable]
    results: list[Expr] = []
    for count, formula in formulas:
        operands = [*results[-1:], *waiting, *[constant(SOME)] * count][:count]
        del waiting[: count - len(results[-1:])]
        results.append(formula(*operands).expand(shape))
    results[-1] = sum((x for x in waiting if x.size > 1), results[-1])
    whole = [t for t in outputs if t.size == prod(shape)]
    values = [results[max(len(results) - len(whole) + n, 0)] for n in range(len(whole))]
    if whole:
        site.give(*values, outputs=whole)
    return results[-1]
