"""Sums, maxima and vector norms, over the axes that the shapes show."""

from collections.abc import Callable
from math import inf

from npusim.base.errors import ArgumentError
from npusim.ops.kernels.compiler import maths
from npusim.ops.kernels.compiler.expr import Expr, where
from npusim.ops.kernels.strides import Sizes

from .launch import Stored
from .site import Rule, Site, by_name

_MOST_PICKED = 16  # by a top-k kernel that takes the largest out one at a time

Reduce = Callable[[Expr, list[int]], Expr]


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


def reduced(site: Site, reduce: Reduce, x: Expr, is_fractal: bool, target: Stored) -> Expr:
    if target.size == 1:
        return reduce(x, list(range(x.rank)))
    if is_fractal and len(target.shape) == 1:  # by channel, or by column
        return reduce(x, [axis for axis in range(x.rank - 1) if axis != x.rank - 4])
    return reduce(x, _axes(site, x.shape, target.shape))


def _reduction(reduce: Reduce) -> Rule:
    return lambda s: s.give(reduced(s, reduce, s.x(0), s.inputs[0].is_fractal, s.outputs[0]))


def _square_sum(site: Site) -> None:
    """V2 also gives the squares."""
    x = site.x(0)
    squares = x * x
    sums = reduced(site, Expr.sum, squares, site.inputs[0].is_fractal, site.outputs[0])
    site.give(*(sums, squares)[: len(site.outputs)])


def _square_sum_all(site: Site) -> None:
    site.give(*((x * x).sum() for x in map(site.x, site.inputs)))


def _top_k(site: Site) -> None:
    count = site.outputs[0].shape[-1]
    if count > _MOST_PICKED:
        raise ArgumentError(f"we have no sort, and pick at most {_MOST_PICKED}")
    x = site.rows(0)
    for _ in range(count - 1):
        x = where(x == x.max(1), -inf, x)
    site.give(x.max(1))


REDUCTIONS: dict[str, Reduce] = by_name(
    {
        "reducesum biasaddgrad": Expr.sum,
        "reducemean": Expr.mean,
        "reducemax argmax argmaxwithvalue reduceany": Expr.max,
        "reducemin argmin argminwithvalue reduceall": Expr.min,
        "lpnorm": lambda x, axes: maths.sqrt((x * x).sum(axes)),
        "lpnormreduce": lambda x, axes: (x * x).sum(axes),
        "l2loss": lambda x, axes: (x * x).sum(axes) * 0.5,
    }
)
RULES: dict[str, Rule] = {name: _reduction(reduce) for name, reduce in REDUCTIONS.items()} | {
    "squaresum": _square_sum,
    "squaresumall": _square_sum_all,
    "topk": _top_k,
}
