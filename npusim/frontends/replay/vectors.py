"""The vector kernels that are more than element-wise: copies, reductions, norms and optimisers."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from npusim import ops
from npusim.base.errors import ArgumentError
from npusim.ops.kernels import library
from npusim.ops.kernels.compiler import maths
from npusim.ops.kernels.compiler.expr import Expr, where
from npusim.ops.kernels.compiler.partition import Target, read, write
from npusim.ops.kernels.compiler.sections import one_kernel
from npusim.ops.kernels.strides import Sizes
from npusim.ops.operators import norms
from npusim.ops.operators.random import DropoutGenMask

from .launch import Stored
from .site import Site

Rule = Callable[[Site], object]
_SOME = 0.5  # stands for any scalar
_MOST_PICKED = 16  # by a top-k kernel that takes the largest out one at a time


def _fill(site: Site) -> None:
    with one_kernel(site.lowering, "Fill"):
        for tensor in site.outputs or site.inputs:
            library.fill(site.lowering, tensor.spec)


def _tile(site: Site) -> None:
    source, target = site.inputs[0], site.outputs[0].shape
    padded = (1,) * (len(target) - len(source.shape)) + source.shape
    reps = tuple(n // m for n, m in zip(target, padded, strict=True))
    site.notes.append(f"reps {reps}")
    site.run(ops.Tile(reps), source.spec)


def _transpose(site: Site) -> None:
    source, perm = site.inputs[0], list[int]()
    for size in site.outputs[0].shape:
        perm.append(min(a for a, n in enumerate(source.shape) if n == size and a not in perm))
    if perm == sorted(perm):  # it would not have been launched for nothing
        twins = [(a, b) for b in perm for a in range(b) if source.shape[a] == source.shape[b] > 1]
        for a, b in twins[-1:]:
            perm[a], perm[b] = b, a
    site.notes.append(f"perm {tuple(perm)}")
    site.run(ops.Transpose(perm), source.spec)


def _parts(site: Site, whole: Stored, parts: Sequence[Stored], joins: bool) -> None:
    """Copy between a tensor and parts of it: its first corner, or one after another."""
    lowering, rank = site.lowering, len(whole.shape)
    large, start = lowering.new(whole.spec), 0
    with one_kernel(lowering, site.launch.type):
        for part in parts:
            shape = (*part.shape, *[1] * (rank - len(part.shape)))
            if len(shape) > rank or any(n > m for n, m in zip(shape, whole.shape, strict=True)):
                raise ArgumentError("its parts do not fit the whole")
            axis = next((a for a in range(rank) if shape[a] != whole.shape[a]), 0)
            view = large.strided(shape, large.steps, start * large.steps[axis])
            start = (start + shape[axis]) % whole.shape[axis]
            small = lowering.new(view.spec)
            write(
                lowering,
                site.launch.type,
                read(small if joins else view),
                Target(view if joins else small),
            )


def _pad(site: Site) -> None:
    source = max((t for t in site.inputs if t.dtype == site.outputs[0].dtype), key=lambda t: t.size)
    _fill(site)
    _parts(site, site.outputs[0], [source], True)


def _axes(site: Site, source: Sizes, target: Sizes) -> list[int]:
    if len(target) == len(source):
        axes = [axis for axis, (n, m) in enumerate(zip(source, target, strict=True)) if n != m]
    else:  # a bias gradient keeps axis 1, so look there first
        kept: list[int] = []
        for size in (n for n in target if n > 1):
            fitting = (a for a, n in enumerate(source) if n == size and a not in kept)
            kept.append(min(fitting, key=lambda a: a == 0 and len(target) == 1))
        axes = [axis for axis in range(len(source)) if axis not in kept]
    site.notes.append(f"axes {tuple(axes)}")
    return axes


def _reduction(reduce: Callable[[Expr, list[int]], Expr]) -> Rule:
    def rule(site: Site) -> None:
        source, target = site.inputs[0], site.outputs[0]
        if source.is_fractal and len(target.shape) == 1:  # by channel, or by column
            axes = [a for a in range(len(source.shape) - 1) if a != len(source.shape) - 4]
        else:
            axes = _axes(site, source.shape, target.shape)
        site.give(reduce(site.x(0), axes))

    return rule


def by_channel(x: Expr) -> Sizes:
    """The axes that a batch norm sums over, in NC1HWC0 or channels first."""
    return (0, 2, 3) if x.rank == 5 else (0, *range(2, x.rank))


def batch_sums(site: Site, x: Expr, outputs: Sequence[Stored]) -> None:
    site.give(x.sum(by_channel(x)), (x * x).sum(by_channel(x)), outputs=outputs)


def _batch_norm_sums(site: Site) -> None:
    dy, x = site.x(0), site.x(1)
    shape = [1 if axis in by_channel(x) else n for axis, n in enumerate(x.shape)]
    mean, variance = site.x(2, shape), site.x(3, shape)
    site.give(
        (dy * (x - mean)).sum(by_channel(x)) * maths.rsqrt(variance + _SOME), dy.sum(by_channel(x))
    )


def _rows(site: Site, place: int, width: int | None = None) -> Expr:
    """An input as a matrix. In FRACTAL_NZ, its rows are taken as if they were whole."""
    tensor = site.inputs[place]
    last = (
        tensor.shape[-4] * tensor.shape[-1] if tensor.format == "FRACTAL_NZ" else tensor.shape[-1]
    )
    return site.x(tensor, (tensor.size // (width or last), width or last))


def _layer_norm(site: Site) -> None:
    width = site.inputs[1].size
    site.give(
        *ops.LayerNorm().compute(_rows(site, 0, width), *(site.x(n, (width,)) for n in (1, 2)))
    )


def _rms_norm(site: Site) -> None:
    width = site.inputs[1].size
    site.give(*ops.RmsNorm().compute(_rows(site, 0, width), site.x(1, (width,))))


def _norm_gradients(centred: bool, dx: bool, parameters: bool) -> Rule:
    """The inputs are dy, x, the rows' statistics, and the scale."""

    def rule(site: Site) -> None:
        width = (site.inputs[4 if centred else 3] if dx else site.outputs[0]).size
        dy, x = _rows(site, 0, width), _rows(site, 1, width)
        if not dx and len(site.inputs) == 2:  # x has been normalised already
            site.give((dy * x).sum(0), dy.sum(0))
            return
        rstd, mean = _rows(site, 2, 1), _rows(site, 3, 1) if centred else None
        results = []
        if dx:
            weight = site.x(4 if centred else 3, (width,))
            results.append(norms.LayerNormXBackprop().compute(dy, x, rstd, mean, weight))
        if dx and not parameters and len(site.outputs) > 1:
            results.append((x - mean) * rstd)  # type: ignore[operator]
        if parameters:
            normal = (x if mean is None else x - mean) * rstd
            results += [(dy * normal).sum(0), *[dy.sum(0)] * centred]
        site.give(*results)

    return rule


def _masked_softmax(site: Site) -> None:
    site.give(ops.Softmax().compute(where(site.x(1), -10000.0, site.x(0) * _SOME)))


def _cross_entropy(site: Site) -> None:
    chances, labels = ops.LogSoftmax().compute(_rows(site, 0)), _rows(site, 1)
    site.give((chances * labels).sum(1), maths.exp(chances) - labels)


def _top_k(site: Site) -> None:
    count = site.outputs[0].shape[-1]
    if count > _MOST_PICKED:
        raise ArgumentError(f"we have no sort, and pick at most {_MOST_PICKED}")
    x = _rows(site, 0)
    for _ in range(count - 1):
        x = where(x == x.max(1), -inf, x)
    site.give(x.max(1))


def _gather(site: Site) -> None:
    table, index = _rows(site, 0, site.outputs[0].size // site.inputs[1].size), site.inputs[1]
    site.give(table.take(0, site.x(index, (index.size, 1))))


def _halves(x: Expr) -> tuple[Expr, Expr]:
    half = x.shape[-1] // 2
    return x.slice(-1, 0, half), x.slice(-1, half, 2 * half)


def _side_by_side(site: Site, *halves: Expr) -> None:
    """The two halves of the last axis, as one kernel's two outputs."""
    site.give(*halves, outputs=site.outputs[:1] * 2)


def _swiglu_grad(site: Site) -> None:
    dy, (gate, value) = _rows(site, 0), _halves(_rows(site, 1))
    _side_by_side(
        site, ops.Silu().derivative(dy * value, gate, gate), dy * ops.Silu().formula(gate)
    )


def _rotary(site: Site) -> None:
    (x1, x2), (cos1, cos2), (sin1, sin2) = (_halves(site.x(n)) for n in range(3))
    _side_by_side(site, x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2)


def _optimiser(update: Callable[..., Sequence[Expr]]) -> Rule:
    """Its large inputs are the weights, their state, and the gradient."""

    def rule(site: Site) -> None:
        size = site.inputs[0].size
        large = [t for t in site.inputs if t.size == size][: update.__code__.co_argcount]
        site.give(*update(*(site.x(t, (size,)) for t in large)), outputs=large)

    return rule


def _momentum(w: Expr, velocity: Expr, grad: Expr) -> Sequence[Expr]:
    velocity = velocity * _SOME + grad * 0.25
    return w - velocity * _SOME, velocity


def _adam(w: Expr, first: Expr, second: Expr, grad: Expr) -> Sequence[Expr]:
    first, second = first * _SOME + grad * 0.1, second * _SOME + grad * grad * 0.25
    return w * _SOME - first * 0.25 / (maths.sqrt(second) * _SOME + _SOME), first, second


def _rms_prop(w: Expr, squares: Expr, velocity: Expr, grad: Expr) -> Sequence[Expr]:
    squares = squares * _SOME + grad * grad * 0.25
    velocity = velocity * _SOME + grad * 0.1 / maths.sqrt(squares + _SOME)
    return w - velocity, squares, velocity


def for_each(site: Site, operands: int, formula: Callable[..., Expr]) -> None:
    """Lists of tensors, one after another among the inputs."""
    tensors = [t for t in site.inputs if t.shape]
    count = len(tensors) // operands
    with one_kernel(site.lowering, site.launch.type):
        for place in range(count):
            own = tensors[place::count][:operands]
            site.give(formula(*(site.x(t, (t.size,)) for t in own)), outputs=own[:1])


def _random_bits(site: Site) -> None:
    site.notes.append("on the vector cores, whatever ran it")
    site.give(DropoutGenMask((site.outputs[0].size * 8,), _SOME, 0).compute())


def _rule_of(compute: Callable[..., Any], count: int) -> Rule:
    return lambda site: site.give(compute(*(_rows(site, n) for n in range(count))))


def _data(site: Site) -> list[Stored]:
    return [t for t in site.inputs if t.dtype == site.outputs[0].dtype and t.shape]


_BY_NAMES: dict[str, Rule] = {
    "fill fills zeroslike oneslike memset atomicaddrclean dynamicatomicaddrclean": _fill,
    "tile broadcastto": _tile,
    "transpose": _transpose,
    "assign": lambda s: s.give(s.x(1)),
    "slice stridedslice": lambda s: _parts(s, s.inputs[0], s.outputs[:1], False),
    "split unpack": lambda s: _parts(s, max(s.inputs, key=lambda t: t.size), s.outputs, False),
    "concat": lambda s: _parts(s, s.outputs[0], _data(s), True),
    "pad stridedslicegrad": _pad,
    "gather": _gather,
    "reducesum biasaddgrad": _reduction(Expr.sum),
    "reducemean": _reduction(Expr.mean),
    "reducemax reducemin argmax argmaxwithvalue": _reduction(Expr.max),
    "lpnorm lpnormreduce squaresumall": _reduction(lambda x, axes: maths.sqrt((x * x).sum(axes))),
    "topk": _top_k,
    "bntrainingreduce": lambda s: batch_sums(s, s.x(0), s.outputs),
    "bntrainingupdategrad": _batch_norm_sums,
    "layernorm": _layer_norm,
    "layernormxbackprop": _norm_gradients(True, True, False),
    "layernormbetagammabackprop": _norm_gradients(True, False, True),
    "layernormgrad": _norm_gradients(True, True, True),
    "rmsnorm": _rms_norm,
    "rmsnormgrad": _norm_gradients(False, True, True),
    "softmax": _rule_of(ops.Softmax().compute, 1),
    "logsoftmax": _rule_of(ops.LogSoftmax().compute, 1),
    "softmaxgrad confusionsoftmaxgrad scaledmaskedsoftmaxgrad": _rule_of(
        lambda dy, y: ops.Softmax().derivative(dy, y, y), 2
    ),
    "logsoftmaxgrad": _rule_of(lambda dy, y: ops.LogSoftmax().derivative(dy, y, y), 2),
    "scaledmaskedsoftmax": _masked_softmax,
    "softmaxcrossentropywithlogits": _cross_entropy,
    "swiglu": _rule_of(lambda x: ops.Silu().formula(_halves(x)[0]) * _halves(x)[1], 1),
    "swiglugrad": _swiglu_grad,
    "rotarypositionembedding rotarypositionembeddinggrad rotarymul rotarymulgrad": _rotary,
    "applymomentum fusedmulapplymomentum": _optimiser(_momentum),
    "applyadam applyadamw": _optimiser(_adam),
    "applyrmsprop": _optimiser(_rms_prop),
    "statelessdropoutgenmask dropoutgenmask dsagenbitmask dsastatelessgenbitmask": _random_bits,
}
RULES = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
