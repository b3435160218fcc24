"""ATen's operators as our ops. Any other goes through PyTorch's own decompositions to these."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from math import prod
from typing import Any

import numpy as np
import torch

from npusim import ops
from npusim.isa.dtypes import FLOATS, SIZES
from npusim.ops.kernels.strides import Sizes, dense_strides, inverse
from npusim.ops.operators import arithmetic, special
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.checks import CheckIndex
from npusim.ops.operators.copies import Strided, zeros
from npusim.ops.operators.indexing import EmbeddingGrad, index_update
from npusim.ops.operators.op import Value
from npusim.ops.operators.random import Bernoulli, DropoutDoMask, RandomIntegers, RandomPermutation
from npusim.ops.operators.reductions import CumProduct
from npusim.ops.operators.sorting import Unsort
from npusim.ops.operators.vector_op import result_type

from .. import shaping
from ..shaping import expand, reshape, source
from .site import Rule, Site, backward_of, by_name, on
from .slice_writes import slice_written


def memory_order(tensor: Any) -> Sizes | None:
    """Its axes from the outermost, or None if that is their own order."""
    if tensor.layout != torch.strided:
        return None
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    by_stride = sorted(axes, key=lambda axis: -tensor.stride(axis))
    if by_stride == axes or 0 in (tensor.stride(axis) for axis in axes):
        return None
    moved = iter(by_stride)
    return tuple(next(moved) if axis in axes else axis for axis in range(tensor.ndim))


def _clone(site: Site, x: Value, *_: Any) -> Any:
    return ops.Contiguous(memory_order(site.results[0]))(x)


def _to_copy(site: Site, x: Value, *_: Any) -> Any:
    same_order = memory_order(site.results[0]) == memory_order(site.tensors[0])
    y = cast_to(x, site.dtype)
    return y if y is not x and same_order else _clone(site, y)


def _filled(value: Callable[..., Any]) -> Rule:
    def rule(site: Site, *given: Any) -> Any:
        if isinstance(fill := value(*given), Value):
            return expand(cast_to(fill, site.dtype), site.shape)
        return source(site.draft, ops.Fill(site.shape, fill, site.dtype))

    return rule


def _empty(site: Site, *_: Any) -> Any:
    return expand(source(site.draft, ops.Fill((), 0, site.dtype)), site.shape)


def _arange(site: Site, *given: Any) -> Any:
    start = given[0] if site.overload != "default" else 0
    step = given[2] if site.overload == "start_step" else 1
    if site.dtype not in FLOATS:  # PyTorch then cuts them, once it has the length
        start, step = int(start), int(step)
        if not step:
            return source(site.draft, ops.Fill(site.shape, start, site.dtype))
    whole = isinstance(start, int) and isinstance(step, int)
    stop = start + step * (site.shape[0] if whole else site.shape[0] - 0.5)
    return source(site.draft, ops.Arange(start, stop, step, site.dtype))


def _wrapped(*operands: Any) -> list[Any]:
    """PyTorch casts a number to its integer tensor's type: beside uint8, -1 is 255."""
    dtype = result_type(*operands)
    if dtype in (*FLOATS, "bool"):
        return list(operands)
    least, span = int(np.iinfo(dtype).min), 256 ** SIZES[dtype]

    def wrap(x: Any) -> Any:
        if isinstance(x, Value):
            return x if x.shape else cast_to(x, dtype)
        return None if x is None else (x - least) % span + least

    return list(map(wrap, operands))


def _wrapping(op: Callable[..., Any]) -> Rule:
    """For an op whose result would differ if it were wrapped only afterwards."""
    return lambda site, *operands: op(*_wrapped(*operands))


def _divide(site: Site, a: Any, b: Any, mode: str | None = None) -> Any:
    return ops.FloorDiv(mode == "trunc")(*_wrapped(a, b)) if mode else ops.Div()(a, b)


def _logic(mode: str) -> Rule:
    return lambda site, a, b: ops.Bitwise(mode)(cast_to(a, "bool"), cast_to(b, "bool"))


def _axes(x: Value, dims: Any) -> list[int]:
    """None and an empty list both mean all of them."""
    given = [dims] if isinstance(dims, int) else list(dims or range(len(x.shape)))
    return given if x.shape else []


def _reduced(kind: Any) -> Rule:
    def rule(site: Site, x: Value, dims: Any = None, *_: Any) -> Any:
        if site.overload == "dims" and dims == []:
            return cast_to(x, "bool")
        axes = _axes(x, dims if isinstance(dims, int | list | tuple) else None)
        op = kind(axes, dtype=site.dtype) if kind is ops.ReduceSum else kind(axes)
        return reshape(op(x), site.shape)

    return rule


def _extreme(value: Any, place: Any, pairwise: ops.Op) -> Rule:
    def rule(site: Site, x: Value, *given: Any) -> Any:
        if site.overload == "other":
            return pairwise(*_wrapped(x, *given))
        return [_reduced(kind)(site, x, *given) for kind in (value, place)][: len(site.specs)]

    return rule


def _variance(site: Site, x: Value, dims: Any = None, correction: Any = None, *_: Any) -> Any:
    if site.overload != "correction":
        return NotImplemented
    spread = ops.ReduceVariance(_axes(x, dims), correction=1 if correction is None else correction)
    found = spread(x), ops.ReduceMean(_axes(x, dims))(x)
    return [reshape(value, site.shape) for value in found][: len(site.specs)]


def _product(site: Site, x: Value, dim: Any = None, *_: Any) -> Any:
    x = cast_to(x, site.dtype)
    if not isinstance(dim, int) or not x.shape:
        x, dim = reshape(x, (prod(x.shape),)), 0
    return reshape(shaping.product_over(x, dim), site.shape)


def _select(site: Site, x: Value, axis: int, index: int) -> Any:
    start = index % x.shape[axis]
    return reshape(ops.Slice(axis, start, start + 1)(x), site.shape)


def _select_scatter(site: Site, base: Value, part: Value, axis: int, index: int) -> Any:
    axis, start = axis % len(base.shape), index % base.shape[axis]
    row = reshape(part, (*part.shape[:axis], 1, *part.shape[axis:]))
    return slice_written(site.draft, ops.SliceScatter(axis, start, start + 1), base, row)


def _split(site: Site, x: Value, _: Any, axis: int) -> Any:
    return ops.Split([spec.shape[axis] for spec in site.specs], axis)(x)


def _unbind(site: Site, x: Value, axis: int) -> Any:
    return [reshape(part, site.shape) for part in ops.Split([1] * x.shape[axis], axis)(x)]


def _cat(site: Site, parts: Sequence[Value], axis: int) -> Any:
    kept = [part for part in parts if part.shape != (0,)]
    return ops.Concat(axis)(*kept) if kept else parts[0]


def _stack(site: Site, parts: Sequence[Value], axis: int) -> Any:
    shape = [1 if a == axis % len(site.shape) else n for a, n in enumerate(site.shape)]
    return ops.Concat(axis)(*(reshape(part, shape) for part in parts))


def _flat(site: Site, x: Value) -> Any:
    """The first argument as it lies in PyTorch's memory, if it fills that without gaps."""
    tensor, order = site.tensors[0], memory_order(site.tensors[0]) or range(len(x.shape))
    strides = dict(zip(order, dense_strides([x.shape[axis] for axis in order], 1), strict=True))
    if any(n > 1 and tensor.stride(axis) != strides[axis] for axis, n in enumerate(x.shape)):
        return None
    return reshape(ops.Permute(tuple(order))(x), (prod(x.shape),))


def _as_strided(site: Site, x: Value, shape: Sizes, strides: Sizes, offset: int | None) -> Any:
    flat, own = _flat(site, x), site.tensors[0].storage_offset()
    start = 0 if offset is None else offset - own
    reach = start + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if flat is None or all(shape) and not 0 <= start <= reach < flat.shape[0]:
        return NotImplemented
    return Strided(tuple(shape), tuple(strides), start)(flat)


def _as_strided_scatter(site: Site, base: Value, part: Value, *layout: Any) -> Any:
    flat, order = _flat(site, base), memory_order(site.tensors[0]) or range(len(base.shape))
    if flat is None:
        return NotImplemented
    start = (layout[2] or 0) - site.tensors[0].storage_offset() * (layout[2] is not None)
    places = Strided(part.shape, tuple(layout[1]), start)(
        source(site.draft, ops.Arange(0, flat.shape[0]))
    )
    stored = reshape(index_update(flat, 0, places, part, False), [base.shape[a] for a in order])
    return ops.Permute(inverse(order))(stored)


def _unfold(site: Site, x: Value, axis: int, size: int, step: int) -> Any:
    strides = list(dense_strides(x.shape or (1,), 1))
    strides.append(strides[axis])
    strides[axis % max(len(x.shape), 1)] *= step
    return Strided(site.shape, tuple(strides[-len(site.shape) :]))(x)


def _diagonal(site: Site, x: Value, offset: int, first: int, second: int) -> Any:
    strides, axes = dense_strides(x.shape, 1), (first % len(x.shape), second % len(x.shape))
    kept = [stride for axis, stride in enumerate(strides) if axis not in axes]
    start = abs(offset) * strides[second if offset > 0 else first] if prod(site.shape) else 0
    return Strided(site.shape, (*kept, strides[first] + strides[second]), start)(x)


def pad_pairs(x: Value, pads: Sequence[int]) -> list[int]:
    """PyTorch lists the last axis first, and only those that it pads."""
    pairs = [pads[at : at + 2] for at in range(0, len(pads), 2)]
    return [0, 0] * (len(x.shape) - len(pairs)) + [pad for pair in pairs[::-1] for pad in pair]


def _roll(site: Site, x: Value, shifts: Sizes, axes: Sizes) -> Any:
    y = x if axes else reshape(x, (prod(x.shape),))
    for shift, axis in zip(shifts, axes or (0,), strict=True):
        y = ops.Roll(shift, axis)(y)
    return reshape(y, x.shape)


def _index_put(site: Site, x: Value, indices: Sequence[Any], values: Value, adds: bool) -> Any:
    masks = [index for index in indices if index and index.dtype in ("bool", "uint8")]
    if not masks:
        return shaping.Indexing(x, indices).put(values, adds)
    rest = len(x.shape) - len(indices) + 1 - len(masks[0].shape)
    if len(list(filter(None, indices))) > 1 or prod(values.shape[: len(values.shape) - rest]) != 1:
        return NotImplemented
    values = reshape(values, values.shape[max(len(values.shape) - rest, 0) :])
    mask = reshape(masks[0], masks[0].shape + (1,) * rest)
    return ops.Where()(mask, ops.Add()(x, values) if adds else cast_to(values, x.dtype), x)


def _with_an_axis(x: Value) -> Any:
    return reshape(x, x.shape or (1,))


def _scatter(
    site: Site, x: Value, axis: int, index: Value, part: Any, mode: Any = None, own: bool = True
) -> Any:
    if mode not in (None, "add", "sum") or not own:
        return NotImplemented
    if not prod(index.shape):  # PyTorch then takes an index of any shape
        return _clone(site, x)
    if not isinstance(part, Value):
        part = expand(source(site.draft, ops.Fill((), part, x.dtype)), index.shape)
    x, index, part = map(_with_an_axis, (x, index, part))
    for other, size in enumerate(index.shape):
        part = part if part.shape[other] == size else ops.Slice(other, 0, size)(part)
    site.draft.apply(CheckIndex(x.shape[axis]), index)
    permutes = site.permutations.get(index.name) == axis % len(x.shape) and index.shape == x.shape
    kind = Unsort if permutes and mode is None else ops.Scatter
    return reshape(kind(axis, mode is not None)(x, index, part), site.shape)


def _gather(site: Site, x: Value, axis: int, index: Value, *_: Any) -> Any:
    if not prod(index.shape):
        return _empty(site)
    x = _with_an_axis(x)
    site.draft.apply(CheckIndex(x.shape[axis]), index)
    return reshape(ops.Gather(axis)(x, _with_an_axis(index)), site.shape)


def _index_select(site: Site, x: Value, axis: int, index: Value) -> Any:
    x = _with_an_axis(x)
    site.draft.apply(CheckIndex(x.shape[axis]), index)
    return reshape(ops.IndexSelect(axis)(x, index), site.shape)


def _embedding_backward(site: Site, dy: Value, index: Value, rows: int, *options: Any) -> Any:
    padding, by_frequency = options
    if by_frequency:
        return NotImplemented
    return EmbeddingGrad(rows, padding if padding >= 0 else None)(dy, index)


def _random(site: Site, kind: str, shift: Any = 0, scale: Any = 1, dtype: str = "") -> Any:
    values = source(site.draft, ops.Random(site.shape, kind, site.seed(), dtype or site.dtype))
    values = values if scale == 1 else ops.Mul()(values, scale)
    return values if shift == 0 else ops.Add()(values, shift)


def _bernoulli(site: Site, x: Value, p: Any = None, *_: Any) -> Any:
    chance = x if p is None else p
    if not isinstance(chance, Value):
        return source(site.draft, Bernoulli(site.shape, chance, site.seed(), site.dtype))
    return ops.Compare("lt")(_random(site, "uniform", dtype="float32"), chance)


def _normal(site: Site, *given: Any) -> Any:
    mean, deviation = given[1:3] if site.overload == "default" else given[:2]
    return _random(site, "normal", mean, deviation)


def _random_integers(site: Site, *given: Any) -> Any:
    # They come first, or after the tensor. A later int is the schema's default for the type.
    bounds = list(takewhile(lambda bound: type(bound) is int, given[isinstance(given[0], Value) :]))
    if not bounds:  # the bound is a tensor
        return NotImplemented
    low, high = [0, *bounds][-2:]
    return source(site.draft, RandomIntegers(site.shape, low, high, site.seed(), site.dtype))


def _dropout(site: Site, x: Value, p: float, train: bool | None) -> Any:
    return ops.Dropout(0.0 if train is False else p, site.seed())(x)


def _elu_backward(site: Site, dy: Value, *given: Any) -> Any:
    *scales, from_result, x = given
    return NotImplemented if from_result else backward_of(special.Elu)(site, dy, x, *scales)


def _sort(site: Site, x: Value, axis: int, descending: bool, count: int | None = None) -> Any:
    found = shaping.sort(_with_an_axis(x), axis, descending, count if x.shape else None)
    values, places = (reshape(value, site.shape) for value in found)
    if x.shape and site.shape == x.shape:
        site.permutations[places.name] = axis % len(x.shape)
    return values, places


_AS_THEY_ARE: dict[str, ops.Op] = {
    "abs": ops.Abs(),
    "atan": ops.Atan(),
    "atan2": special.Atan2(),
    "bitwise_and": ops.Bitwise("and"),
    "bitwise_not": ops.Not(),
    "bitwise_or": ops.Bitwise("or"),
    "bitwise_xor": ops.Bitwise("xor"),
    "ceil": ops.Round("ceil"),
    "cos": ops.Cos(),
    "erf": ops.Erf(),
    "exp": ops.Exp(),
    "expm1": ops.Expm1(),
    "floor": ops.Round("floor"),
    "hardsigmoid": ops.HardSigmoid(),
    "hardswish": ops.HardSwish(),
    "hypot": special.Hypot(),
    "log": ops.Log(),
    "log1p": ops.Log1p(),
    "mul": ops.Mul(),
    "neg": ops.Neg(),
    "pow": ops.Pow(),
    "relu": ops.Relu(),
    "rsqrt": ops.Rsqrt(),
    "sgn": ops.Sign(),
    "sigmoid": ops.Sigmoid(),
    "sign": ops.Sign(),
    "silu": ops.Silu(),
    "sin": ops.Sin(),
    "sqrt": ops.Sqrt(),
    "tanh": ops.Tanh(),
    "trunc": ops.Round("trunc"),
    "where": ops.Where(),
    **{name: special.Special(name) for name in special.FUNCTIONS},
}

# Several names in one key share the rule.
_RULES: dict[str, Rule] = {
    # Arithmetic
    "add": lambda s, a, b, alpha=1: ops.Add(alpha)(a, b),
    "sub": lambda s, a, b, alpha=1: (ops.Sub() if alpha == 1 else ops.Add(-alpha))(a, b),
    "rsub": lambda s, a, b, alpha=1: (ops.Sub() if alpha == 1 else ops.Add(-alpha))(b, a),
    "div": _divide,
    "floor_divide": _wrapping(ops.FloorDiv()),
    "fmod": _wrapping(ops.Remainder(trunc=True)),
    "remainder": _wrapping(ops.Remainder()),
    "maximum": _wrapping(ops.Maximum()),
    "minimum": _wrapping(ops.Minimum()),
    **{mode: _wrapping(ops.Compare(mode)) for mode in ("eq", "ne", "lt", "le", "gt", "ge")},
    "reciprocal": lambda s, x: ops.Div()(1.0, x),
    "round": lambda s, x, decimals=0: NotImplemented if decimals else ops.Round()(x),
    "clamp clamp_min": _wrapping(shaping.clamp),
    "clamp_max": lambda s, x, high: shaping.clamp(*_wrapped(x, None, high)),
    "isnan": lambda s, x: ops.Compare("ne")(x, x),
    "isinf": lambda s, x: ops.Compare("eq")(ops.Abs()(x), float("inf")),
    "logical_not": lambda s, x: ops.Compare("eq")(x, 0),
    **{f"logical_{mode}": _logic(mode) for mode in ("and", "or", "xor")},
    "masked_fill": lambda s, x, mask, value: ops.Where()(mask, value, x),
    "bitwise_left_shift __lshift__": _wrapping(arithmetic.Shift(left=True)),
    "bitwise_right_shift __rshift__": _wrapping(arithmetic.Shift(left=False)),
    "lerp": on(arithmetic.Lerp()),
    "addcmul": on(arithmetic.Addcmul()),
    "addcdiv": on(arithmetic.Addcdiv()),
    # Activations
    "gelu": lambda s, x, approximate: ops.Gelu(approximate)(x),
    "hardtanh": lambda s, x, low, high: ops.HardTanh(low, high)(x),
    "leaky_relu": lambda s, x, slope: ops.LeakyRelu(slope)(x),
    "elu": lambda s, x, *scales: special.Elu(*scales)(x),
    "softplus": lambda s, x, *given: ops.Softplus()(x) if given == (1, 20) else NotImplemented,
    "elu_backward": _elu_backward,
    "gelu_backward": backward_of(ops.Gelu),
    "hardsigmoid_backward": backward_of(ops.HardSigmoid),
    "hardswish_backward": backward_of(ops.HardSwish),
    "hardtanh_backward": backward_of(ops.HardTanh),
    "leaky_relu_backward": backward_of(lambda slope, _: ops.LeakyRelu(slope)),
    "sigmoid_backward": backward_of(ops.Sigmoid, from_result=True),
    "silu_backward": backward_of(ops.Silu),
    "tanh_backward": backward_of(ops.Tanh, from_result=True),
    "threshold_backward": lambda s, dy, y, at: (
        NotImplemented if at else backward_of(ops.Relu, True)(s, dy, y)
    ),
    # Reductions
    "sum": _reduced(ops.ReduceSum),
    "mean": _reduced(ops.ReduceMean),
    "amax": _reduced(ops.ReduceMax),
    "amin": _reduced(ops.ReduceMin),
    "any": _reduced(ops.ReduceAny),
    "all": _reduced(ops.ReduceAll),
    "argmax": _reduced(ops.ArgMax),
    "argmin": _reduced(ops.ArgMin),
    "max": _extreme(ops.ReduceMax, ops.ArgMax, ops.Maximum()),
    "min": _extreme(ops.ReduceMin, ops.ArgMin, ops.Minimum()),
    "var var_mean": _variance,
    "prod": _product,
    "cumsum": lambda s, x, axis, _: ops.CumSum(axis, wraps=s.dtype == "int32")(
        cast_to(x, s.dtype) if s.dtype in FLOATS else x
    ),
    "cumprod": lambda s, x, axis, _: (
        CumProduct(axis)(cast_to(x, s.dtype)) if s.dtype in FLOATS else NotImplemented
    ),
    "sort": lambda s, x, *given: _sort(s, x, *given[-2:]),
    "topk": lambda s, x, count, axis, largest, _: _sort(s, x, axis, largest, count),
    # Views
    "alias detach lift_fresh lift_fresh_copy": lambda s, x: x,
    "view _unsafe_view _reshape_alias squeeze unsqueeze": lambda s, x, *_: reshape(x, s.shape),
    "permute": lambda s, x, order: ops.Permute(order)(x),
    "t": lambda s, x: shaping.swap(x, 0, -1),
    "transpose": lambda s, x, first, second: shaping.swap(x, first, second),
    "expand": lambda s, x, *_: expand(x, s.shape),
    "slice": lambda s, x, *part: x if x.shape == s.shape else ops.Slice(*part)(x),
    "select": _select,
    "split split_with_sizes unsafe_split unsafe_split_with_sizes": _split,
    "unbind": _unbind,
    "as_strided": _as_strided,
    "unfold": _unfold,
    "diagonal": _diagonal,
    # Copies
    "clone": _clone,
    "_to_copy": _to_copy,
    "copy": lambda s, _, x, *rest: expand(cast_to(x, s.dtype), s.shape),
    "cat": _cat,
    "stack": _stack,
    "slice_scatter": lambda s, base, part, *where: slice_written(
        s.draft, ops.SliceScatter(*where), base, part
    ),
    "select_scatter": _select_scatter,
    "slice_backward": lambda s, dy, _, *where: ops.SliceScatter(*where)(
        zeros(s.draft, s.specs[0]), dy
    ),
    "select_backward": lambda s, dy, _, *where: _select_scatter(
        s, zeros(s.draft, s.specs[0]), dy, *where
    ),
    "as_strided_scatter": _as_strided_scatter,
    "constant_pad_nd": lambda s, x, pads, value: ops.Pad(pad_pairs(x, pads), value)(x),
    "repeat": lambda s, x, reps: shaping.tile(x, reps),
    "flip": lambda s, x, axes: ops.Flip(axes)(x) if x.shape and axes else x,
    "roll": _roll,
    "tril": lambda s, x, offset: shaping.triangle(x, offset, False),
    "triu": lambda s, x, offset: shaping.triangle(x, offset, True),
    # New tensors
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided": _empty,
    "zeros zeros_like new_zeros zero _efficientzerotensor": _filled(lambda *_: 0),
    "ones ones_like new_ones": _filled(lambda *_: 1),
    "full full_like fill": _filled(lambda _, value, *rest: value),
    "new_full": _filled(lambda _, shape, value, *rest: value),
    "scalar_tensor": _filled(lambda value, *_: value),
    "arange": _arange,
    # Indexing
    "embedding": lambda s, weight, index, *_: ops.Embedding()(weight, index),
    "embedding_dense_backward": _embedding_backward,
    "gather": _gather,
    "index_select": _index_select,
    "index _unsafe_index": lambda s, x, indices: shaping.Indexing(x, indices).get(),
    "index_put _unsafe_index_put": _index_put,
    "_index_put_impl": lambda s, x, indices, values, adds, _: _index_put(
        s, x, indices, values, adds
    ),
    "scatter scatter_reduce": _scatter,
    "scatter_add": partial(_scatter, mode="add"),
    # Random numbers
    "native_dropout": _dropout,
    "native_dropout_backward": lambda s, dy, mask, scale: DropoutDoMask(scale)(
        cast_to(dy, s.dtype), mask
    ),
    "bernoulli": _bernoulli,
    "rand rand_like": lambda s, *_: _random(s, "uniform"),
    "randn randn_like": lambda s, *_: _random(s, "normal"),
    "uniform": lambda s, x, low, high, _: _random(s, "uniform", low, high - low),
    "normal normal_functional": _normal,
    "randint randint_like": _random_integers,
    "randperm": lambda s, *_: source(s.draft, RandomPermutation(s.shape[0], s.seed(), s.dtype)),
}


RULES = {name: on(op) for name, op in _AS_THEY_ARE.items()} | by_name(_RULES)
