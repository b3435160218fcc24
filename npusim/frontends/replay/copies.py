"""Kernels that only move data: fills, transposes, slices and joins."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations, permutations
from math import prod
from operator import mul

from npusim import ops
from npusim.base import limits
from npusim.base.errors import ArgumentError
from npusim.isa.spec import BLOCK, TensorSpec
from npusim.ops.kernels import library
from npusim.ops.kernels.compiler.expr import full
from npusim.ops.kernels.compiler.partition import Target, read, write
from npusim.ops.kernels.compiler.sections import one_kernel
from npusim.ops.kernels.lowering import Lowering
from npusim.ops.kernels.strides import Sizes

from .launch import Stored
from .site import Rule, Site, by_name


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


def _regroupings(fine: Sizes, coarse: Sizes) -> Iterator[Sizes]:
    """The orders of `fine`'s axes in which neighbours merge into those of `coarse`."""
    ends = set(accumulate(coarse, mul)) - {1}
    for order in permutations(range(len(fine))):
        if ends <= set(accumulate((fine[axis] for axis in order), mul)):
            yield order


def _disorder(order: Sizes) -> tuple[int, int]:
    """Least for the order that leaves the most inner axes in place, then swaps the fewest."""
    moved = max((place for place, axis in enumerate(order) if place != axis), default=len(order))
    return moved, sum(a > b for a, b in combinations(order, 2))


def _reshaping_transpose(site: Site) -> None:
    """A reshape and a transpose. The side with more axes shows those that move."""
    source, target = site.inputs[0], site.outputs[0]
    splits = len(target.shape) >= len(source.shape)
    fine, coarse = (target, source) if splits else (source, target)
    shape = tuple(n for n in fine.shape if n > 1)
    fits = source.size == target.size and len(shape) <= limits.RANK
    order = min(_regroupings(shape, coarse.shape), key=_disorder, default=None) if fits else None
    if order is None:
        _copy(site, target, min(source.size, target.size))
        return
    if splits:
        shape, order = tuple(shape[a] for a in order), tuple(map(order.index, range(len(order))))
    site.notes.append(f"as {shape}, perm {order}")
    site.run(ops.Transpose(order), TensorSpec(shape, source.type))


def _copy(site: Site, like: Stored, size: int) -> None:
    site.notes.append(f"{size} elements in a row")
    site.give(site.x(like, (size,)), outputs=[like])


def _placed(part: Sizes, whole: Sizes) -> Sizes | None:
    """The part with the whole's axes: a slice may have dropped some, or added some of size 1."""
    if len(part) > len(whole):
        part = tuple(n for n in part if n != 1)
    shapes = []
    for kept in combinations(range(len(whole)), len(part)) if len(whole) <= limits.RANK else ():
        sizes = dict(zip(kept, part, strict=True))
        shape = tuple(sizes.get(axis, 1) for axis in range(len(whole)))
        if all(n <= m for n, m in zip(shape, whole, strict=True)):
            shapes.append(shape)
    # Of those that cut the fewest axes, the one that cuts the outermost.
    return min(reversed(shapes), key=lambda shape: len(_cut_axes(shape, whole)), default=None)


def _cut_axes(part: Sizes, whole: Sizes) -> list[int]:
    return [axis for axis, (n, m) in enumerate(zip(part, whole, strict=True)) if n != m]


def _parts(site: Site, whole: Stored, parts: Sequence[Stored], joins: bool) -> None:
    """Copy between a tensor and parts of it: its first corner, or one after another."""
    sizes, name = whole.shape or (1,), site.launch.type
    shapes = [_placed(part.shape, sizes) or () for part in parts if part.size]
    if not all(shapes):
        raise ArgumentError("its parts do not fit the whole")
    spec = TensorSpec(sizes, whole.type, "ND")

    def one_by_one(lowering: Lowering) -> None:
        large, start = lowering.new(spec), 0
        with one_kernel(lowering, name):
            for shape in shapes:
                axis = min(_cut_axes(shape, sizes), default=0)
                start = start if start + shape[axis] <= sizes[axis] else 0
                view = large.strided(shape, large.steps, start * large.steps[axis])
                start += shape[axis]
                small = lowering.new(view.spec)
                source, target = (small, view) if joins else (view, small)
                write(lowering, name, read(source), Target(target))

    def interleaved(lowering: Lowering) -> None:
        """Equal parts, taken as one tensor: a transpose in UB spares them a burst for each run."""
        run = prod(shapes[0][_cut_axes(shapes[0], sizes)[0] :])
        counts = len(shapes), prod(shapes[0]) // run
        source = lowering.new(TensorSpec((*counts[:: 1 if joins else -1], run), spec.dtype))
        library.transpose(lowering, source, (1, 0, 2))

    are_equal = len(set(shapes)) == 1 < len(shapes) and prod(shapes[0]) * len(shapes) == whole.size
    is_short = are_equal and shapes[0][-1] < sizes[-1] and shapes[0][-1] * spec.itemsize < BLOCK
    ways = [one_by_one, *[interleaved] * is_short]
    site.lowering.fastest(ways, lambda trial, way: way(trial))(site.lowering)


def _pad(site: Site) -> None:
    target, name = site.outputs[0], site.launch.type
    source = max(_data(site), key=lambda t: t.size)
    shape = _placed(source.shape, target.shape)
    if shape is None:
        raise ArgumentError("its input does not fit its output")

    def launch(lowering: Lowering, borders_only: bool) -> None:
        rest = large = lowering.new(target.spec)
        if not borders_only:
            library.write_constant(lowering, "Fill", large)
        with one_kernel(lowering, name):
            for axis in _cut_axes(shape, target.shape):
                border = rest.sliced(axis, range(shape[axis], target.shape[axis]))
                if borders_only:
                    write(lowering, name, full(border.spec.shape, 0, large.dtype), Target(border))
                rest = rest.sliced(axis, range(shape[axis]))
            write(lowering, name, read(lowering.new(rest.spec)), Target(rest))

    # A thin border is many short bursts, which may cost more than filling everything first.
    launch(site.lowering, site.lowering.fastest((True, False), launch))


def _as_strided(site: Site) -> None:
    """The strides are values, which a profile lacks, so the shapes have to tell."""
    source, target = site.inputs[0], site.outputs[0]
    if source.shape != target.shape and sorted(source.shape) == sorted(target.shape):
        _transpose(site)
    elif target.size < source.size and _placed(target.shape, source.shape):
        site.notes.append("a slice")
        _parts(site, source, [target], False)
    else:
        _copy(site, target, target.size)


def _view_copy(site: Site) -> None:
    """In place. Its inputs are the target and the source, each with sizes, strides and offset."""
    target = site.inputs[0]
    source = site.inputs[4] if len(site.inputs) > 4 else _data(site)[1]
    if source.size < target.size and _placed(source.shape, target.shape):
        site.notes.append("into a slice")
        _parts(site, target, [source], True)
    else:
        _copy(site, target, min(source.size, target.size))


def _data(site: Site) -> list[Stored]:
    """The inputs but for axes, sizes and the like."""
    return [t for t in site.inputs if t.dtype == site.outputs[0].dtype and t.shape]


RULES: dict[str, Rule] = by_name(
    {
        "fill fills zeroslike oneslike memset atomicaddrclean dynamicatomicaddrclean": _fill,
        "tile broadcastto expand": _tile,
        "transpose": _transpose,
        "confusiontranspose": _reshaping_transpose,
        "assign": lambda s: s.give(s.x(1)),
        "slice stridedslice": lambda s: _parts(s, s.inputs[0], s.outputs[:1], False),
        "split unpack": lambda s: _parts(s, max(s.inputs, key=lambda t: t.size), s.outputs, False),
        "concat": lambda s: _parts(s, s.outputs[0], _data(s), True),
        "pack stack": lambda s: _parts(s, s.outputs[0], s.inputs, True),
        "pad stridedslicegrad": _pad,
        "asstrided": _as_strided,
        "viewcopy": _view_copy,
    }
)
