"""ONNX's arithmetic, reductions, views and indexing as our ops."""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any

import numpy as np
import onnx

from npusim import ops
from npusim.base.errors import whole
from npusim.isa.dtypes import FLOATS
from npusim.isa.spec import ceil_div
from npusim.ops.arguments import choice
from npusim.ops.operators import special
from npusim.ops.operators.basic import cast_to

from .. import shaping
from ..shaping import expand, reshape, source
from .site import Rule, Site


def _on(op: ops.Op) -> Rule:
    return lambda n: op(*_operands(n))


def _operands(n: Site) -> list[Any]:
    found = [n.operand(place) for place in range(len(n.inputs))]
    return found if any(hasattr(operand, "spec") for operand in found) else n.all()


def _divide(n: Site) -> Any:
    a, b = _operands(n)
    floats = any(isinstance(v, float) or getattr(v, "dtype", "") in FLOATS for v in (a, b))
    return (ops.Div() if floats else ops.FloorDiv(trunc=True))(a, b)


def _clip(n: Site) -> Any:
    low, high = (n.operand(p) if n.opset > 10 else n.get(k) for p, k in ((1, "min"), (2, "max")))
    return shaping.clamp(n.x(), low, high)


def _hard_sigmoid(n: Site) -> Any:
    alpha, beta = n.get("alpha", 0.2), n.get("beta", 0.5)
    if abs(alpha - 1 / 6) < 1e-6 and beta == 0.5:
        return ops.HardSigmoid()(n.x())
    return ops.Clamp(0, 1)(ops.Add()(ops.Mul()(n.x(), alpha), beta))


def _is_inf(n: Site) -> Any:
    signs = [1] * n.get("detect_positive", 1) + [-1] * n.get("detect_negative", 1)
    return reduce(ops.Bitwise("or"), [ops.Compare("eq")(n.x(), sign * np.inf) for sign in signs])


def _reduced(kind: Any, before: Callable[..., Any] | None = None, after: Any = None) -> Rule:
    def rule(n: Site) -> Any:
        x, axes = n.x(), n.numbers(1, "axes") or None
        x = before(x) if before else x
        if axes or not n.get("noop_with_empty_axes"):
            x = cast_to(kind(axes, bool(n.get("keepdims", 1)))(x), x.dtype)
        return after(x) if after else x

    return rule


def _products(axes: Any, keep: bool) -> Callable[..., Any]:
    def multiply(x: Any) -> Any:
        over = [axis % len(x.shape) for axis in axes or range(len(x.shape))]
        y = reduce(shaping.product_over, over, x)
        return y if keep else reshape(y, [n for a, n in enumerate(x.shape) if a not in over])

    return multiply


def _square(x: Any) -> Any:
    return ops.Mul()(x, x)


def _place_of(kind: Any) -> Rule:
    def rule(n: Site) -> Any:
        x, axis = n.x(), n.get("axis", 0)
        op = kind((axis,), bool(n.get("keepdims", 1)))
        if n.get("select_last_index"):
            return ops.Sub()(x.shape[axis] - 1, op(ops.Flip((axis,))(x)))
        return op(x)

    return rule


def _running_sum(n: Site) -> Any:
    x = n.x()
    y = cast_to(ops.CumSum(n.numbers(1)[0], bool(n.get("reverse", 0)))(x), x.dtype)
    return ops.Sub()(y, x) if n.get("exclusive") else y


def _reshape(n: Site) -> Any:
    x, given = n.x(), n.numbers(1, "shape")
    shape = [
        x.shape[a] if not size and not n.get("allowzero") else size for a, size in enumerate(given)
    ]
    return ops.Reshape(shape)(x)


def _flatten(n: Site) -> Any:
    x, axis = n.x(), n.get("axis", 1)
    return reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


def _squeeze(n: Site) -> Any:
    x, axes = n.x(), n.numbers(1, "axes")
    gone = (
        [a % len(x.shape) for a in axes] if axes else [a for a, s in enumerate(x.shape) if s == 1]
    )
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def _unsqueeze(n: Site) -> Any:
    x, axes = n.x(), n.numbers(1, "axes")
    shape = list(x.shape)
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def _slice(n: Site) -> Any:
    x, starts, ends = n.x(), n.numbers(1, "starts"), n.numbers(2, "ends")
    axes, steps = n.numbers(3, "axes") or range(len(starts)), n.numbers(4) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = x.shape[axis]
        part = range(size)[start:end:step]
        if step < 0:
            x = ops.Flip((axis,))(x)
            part = range(size - 1 - part.start, size - 1 - part.stop, -step)
        if part != range(size):
            x = ops.Slice(axis, part.start, part.stop, part.step)(x)
    return x


def _split(n: Site) -> Any:
    x, axis, count = n.x(), n.get("axis", 0), len(n.outputs)
    even = ceil_div(x.shape[axis], count)
    sizes = n.numbers(1, "split") or [even] * (count - 1) + [x.shape[axis] - even * (count - 1)]
    return ops.Split(sizes, axis)(x)


def _split_to_sequence(n: Site) -> Any:
    x, axis, given = n.x(), n.get("axis", 0), n.raw(1)
    sizes, length = n.numbers(1) or [1], x.shape[axis]
    if given is None or not given.shape:
        sizes = [min(sizes[0], length - start) for start in range(0, length, sizes[0])]
    parts = list(ops.Split(sizes, axis)(x))
    if given is None and not n.get("keepdims", 1):
        parts = [reshape(part, np.delete(x.shape, axis).tolist()) for part in parts]
    return [parts]


def _pad(n: Site) -> Any:
    x, given, mode = n.x(), n.numbers(1, "pads"), n.get("mode", "constant")
    axes = [axis % len(x.shape) for axis in n.numbers(3) or range(len(x.shape))]
    pairs = dict(zip(axes, zip(given, given[len(axes) :], strict=False), strict=True))
    pads = [pad for axis in range(len(x.shape)) for pad in pairs.get(axis, (0, 0))]
    if not any(pads):
        return x
    if mode != "constant" and min(pads) < 0:  # what is cut off is gone before the rest is copied
        x, pads = ops.Pad([min(pad, 0) for pad in pads])(x), [max(pad, 0) for pad in pads]
    value = n.numbers(2, "value") or [0]
    return (ops.Pad(pads, value[0]) if mode == "constant" else ops.MirrorPad(pads, mode))(x)


def _gather(n: Site) -> Any:
    axis, index = n.get("axis", 0), n.raw(1)
    if isinstance(index, np.ndarray) and not index.ndim:
        x = n.x()
        size = x.shape[axis]
        start = whole("the index", int(index), -size, size - 1) % size
        return reshape(ops.Slice(axis, start, start + 1)(x), np.delete(x.shape, axis).tolist())
    if axis or len(n.raw(0).shape) != 2:
        return ops.IndexSelect(axis)(n.x(), n.x(1))
    # As under autocast, a step does not cast the table.
    table = n.x() if n.context.mode == "inference" else n.x(0, "float32")
    rows = ops.Embedding(from_end=True)(table, n.x(1))
    return cast_to(rows, n.x().dtype)


def _indexing(n: Site) -> shaping.Indexing:
    """For GatherND and ScatterND, whose indices have a last axis of coordinates."""
    index = n.x(1)
    shape, depth = index.shape[:-1], index.shape[-1]
    batch = [shaping.positions(n.draft, shape, axis) for axis in range(n.get("batch_dims", 0))]
    coordinates = [reshape(part, shape) for part in ops.Split([1] * depth, -1)(index)]
    return shaping.Indexing(n.x(), [*batch, *coordinates])


def _adds(n: Site) -> bool:
    return choice("reduction", n.get("reduction", "none"), ("none", "add")) == "add"


def _shuffle(n: Site) -> Any:
    x, block = n.x(), n.get("blocksize")
    batch, channels, height, width = x.shape
    depth_first = n.get("mode", "DCR") == "DCR"
    if n.kind == "SpaceToDepth":
        split = (batch, channels, height // block, block, width // block, block)
        order = (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4)
        shape = (batch, channels * block**2, height // block, width // block)
    else:
        left = channels // block**2
        split = (
            batch,
            *((block, block, left) if depth_first else (left, block, block)),
            height,
            width,
        )
        order = (0, 3, 4, 1, 5, 2) if depth_first else (0, 1, 4, 2, 5, 3)
        shape = (batch, left, height * block, width * block)
    return reshape(ops.Permute(order)(reshape(x, split)), shape)


def _filled(n: Site) -> Any:
    value = (
        onnx.numpy_helper.to_array(n.get("value")) if n.get("value") else np.zeros(1, np.float32)
    )
    return expand(n.context.value(value.reshape(())), n.numbers(0))


def _range(n: Site) -> Any:
    start, stop, step = (n.numbers(place)[0] for place in range(3))
    return source(n.draft, ops.Arange(start, stop, step, n.x().dtype))


def _random(distribution: str) -> Rule:
    def rule(n: Site) -> Any:
        shape = n.raw(0).shape if n.inputs else n.get("shape")
        dtype = n.context.work_type(n.get("dtype", 1))
        values = source(n.draft, ops.Random(shape, distribution, len(n.draft.nodes), dtype))
        shift = n.get("low", n.get("mean", 0.0))
        scale = n.get("scale", 1.0) if distribution == "normal" else n.get("high", 1.0) - shift
        return values if (shift, scale) == (0, 1) else ops.Add()(ops.Mul()(values, scale), shift)

    return rule


def _dropout(n: Site) -> Any:
    x, training = n.x(), n.numbers(2, default=[False])[0]
    if training and n.context.mode != "inference":
        return ops.Dropout(n.numbers(1, "ratio", 0.5)[0], len(n.draft.nodes))(x)
    return x, expand(n.context.value(np.array(True)), x.shape)


_SAME_NAME = "Abs Add Atan Cos Erf Exp HardSwish Log Mul Neg Not Relu Round Sigmoid Sign Sin"
_AS_THEY_ARE: dict[str, ops.Op] = {
    **{
        name: getattr(ops, name)()
        for name in (*_SAME_NAME.split(), "Softplus", "Sqrt", "Sub", "Tanh", "Where")
    },
    **{
        name.title(): special.Special(name)
        for name in ("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh")
    },
    **{name: ops.Bitwise(name.lower()) for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": ops.Bitwise(name.lower()) for name in ("And", "Or", "Xor")},
    "BitwiseNot": ops.Not(),
    "Ceil": ops.Round("ceil"),
    "Floor": ops.Round("floor"),
    "Equal": ops.Compare("eq"),
    "Greater": ops.Compare("gt"),
    "GreaterOrEqual": ops.Compare("ge"),
    "Less": ops.Compare("lt"),
    "LessOrEqual": ops.Compare("le"),
}

RULES: dict[str, Rule] = {
    **{name: _on(op) for name, op in _AS_THEY_ARE.items()},
    # Arithmetic
    "Div": _divide,
    "Mod": lambda n: ops.Remainder(bool(n.get("fmod", 0)))(*_operands(n)),
    "Pow": lambda n: cast_to(ops.Pow()(n.x(), n.operand(1)), n.x().dtype),
    "Reciprocal": lambda n: ops.Div()(1.0, n.x()),
    "Sum": lambda n: reduce(ops.Add(), n.all()),
    "Mean": lambda n: ops.Div()(reduce(ops.Add(), n.all()), len(n.inputs)),
    "Max": lambda n: reduce(ops.Maximum(), n.all()),
    "Min": lambda n: reduce(ops.Minimum(), n.all()),
    "Clip": _clip,
    "IsNaN": lambda n: ops.Compare("ne")(n.x(), n.x()),
    "IsInf": _is_inf,
    "Cast": lambda n: cast_to(n.x(), n.context.work_type(n.get("to"))),
    "CastLike": lambda n: cast_to(n.x(), n.x(1).dtype),
    # Activations
    "Celu": lambda n: special.Elu(n.get("alpha", 1.0), 1.0, 1 / n.get("alpha", 1.0))(n.x()),
    "Elu": lambda n: special.Elu(n.get("alpha", 1.0))(n.x()),
    "Selu": lambda n: special.Elu(n.get("alpha", 1.6732632), n.get("gamma", 1.050701))(n.x()),
    "Gelu": lambda n: ops.Gelu(n.get("approximate", "none"))(n.x()),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda n: ops.LeakyRelu(n.get("alpha", 0.01))(n.x()),
    "Mish": lambda n: ops.Mul()(n.x(), ops.Tanh()(ops.Softplus()(n.x()))),
    "PRelu": lambda n: ops.Where()(ops.Compare("gt")(n.x(), 0), n.x(), ops.Mul()(*n.all())),
    "Softsign": lambda n: ops.Div()(n.x(), ops.Add()(ops.Abs()(n.x()), 1)),
    "Swish": lambda n: ops.Mul()(n.x(), ops.Sigmoid()(ops.Mul()(n.x(), n.get("alpha", 1.0)))),
    # Reductions
    "ReduceSum": _reduced(ops.ReduceSum),
    "ReduceMean": _reduced(ops.ReduceMean),
    "ReduceMax": _reduced(ops.ReduceMax),
    "ReduceMin": _reduced(ops.ReduceMin),
    "ReduceProd": _reduced(_products),
    "ReduceL1": _reduced(ops.ReduceSum, ops.Abs()),
    "ReduceL2": _reduced(ops.ReduceSum, _square, ops.Sqrt()),
    "ReduceSumSquare": _reduced(ops.ReduceSum, _square),
    "ReduceLogSum": _reduced(ops.ReduceSum, None, ops.Log()),
    "ArgMax": _place_of(ops.ArgMax),
    "ArgMin": _place_of(ops.ArgMin),
    "CumSum": _running_sum,
    "TopK": lambda n: shaping.sort(
        n.x(), n.get("axis", -1), bool(n.get("largest", 1)), n.numbers(1, "k")[0]
    ),
    # Views and copies
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda n: ops.Permute(n.get("perm", list(range(len(n.x().shape)))[::-1]))(n.x()),
    "Expand": lambda n: expand(n.x(), np.broadcast_shapes(n.x().shape, n.numbers(1))),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "SequenceAt": lambda n: [n.raw(0)[n.numbers(1)[0]]],
    "Concat": lambda n: ops.Concat(n.get("axis"))(*n.all()),
    "Tile": lambda n: shaping.tile(n.x(), n.numbers(1)),
    "Pad": _pad,
    "Trilu": lambda n: shaping.triangle(n.x(), n.numbers(1, default=0)[0], bool(n.get("upper", 1))),
    "DepthToSpace": _shuffle,
    "SpaceToDepth": _shuffle,
    # Indexing
    "Gather": _gather,
    "GatherElements": lambda n: ops.Gather(n.get("axis", 0))(*n.all()),
    "GatherND": lambda n: _indexing(n).get(),
    "ScatterElements": lambda n: ops.Scatter(n.get("axis", 0), _adds(n))(*n.all()),
    "ScatterND": lambda n: _indexing(n).put(n.x(2), _adds(n)),
    # New tensors
    "ConstantOfShape": _filled,
    "Range": _range,
    "Dropout": _dropout,
    **{
        f"Random{kind}{like}": _random(kind.lower())
        for kind in ("Uniform", "Normal")
        for like in ("", "Like")
    },
}
