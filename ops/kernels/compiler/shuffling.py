"""Copies and lookups within short rows as gathers in UB, instead of a burst for each row."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from math import prod
from typing import NamedTuple

import numpy as np

from npusim.isa.chip import Chip
from npusim.isa.dtypes import FLOATS, SIZES, Array, narrow, numpy_dtype
from npusim.isa.spec import BLOCK, TensorSpec

from ..lowering import Lowering
from ..strides import Sizes, ordered_strides
from ..tensor import Tensor
from ..vector.shuffle import Index, Rows, Shuffle, ShufflePlan
from .access import FIXED, Access, Axis
from .expr import Expr

Piece = tuple[Expr, Tensor]  # values, and the view of a result that they go to
Way = Callable[[Lowering], None]
_GATHERED = {2: "float16", 4: "int32", 8: "int32"}  # the bits are only moved
_FEW_BURSTS = 256  # which take less than another kernel's launch
_MANY_ROWS = 2048  # whose bursts take longer than a kernel that packs them
_SHORT_RUN = 32  # elements, whose gathers take less than a ragged burst


class _Source(NamedTuple):
    view: Access
    table: Array | None = None  # if it is one number, which is not in GM yet


def shuffled(chip: Chip, name: str, pieces: Sequence[Piece], result: Tensor) -> list[Way]:
    """The way to fill a result with these pieces, each over the earlier ones, if there is one."""
    pieces = [piece for piece in pieces if piece[0].size]
    sources = [found for values, _ in pieces if (found := _stored(values, chip))]
    size, shape = result.spec.itemsize, result.shape
    if not pieces or size not in _GATHERED or len(sources) < len(pieces):
        return []
    views = [source.view for source in sources]
    order = sorted(range(len(shape)), key=lambda axis: -result.steps[axis])
    leading = takewhile(lambda axis: all(v.shape[axis] == shape[axis] for v in views), order)
    outer = _merging(shape, list(leading), list(map(_strides, views)))
    inner = [axis for axis in order if axis not in outer]
    rows = tuple(_rows(view, outer, inner) for view in views)
    width = prod(shape[axis] for axis in inner)
    shuffle = Shuffle(_GATHERED[size], prod(shape) // width, width * max(size // 4, 1), rows)
    if not shuffle.fits(chip) or any(own.pitch > own.span + chip.l2.line for own in rows):
        return []

    def launch(lowering: Lowering) -> None:
        plan = ShufflePlan(chip, shuffle)
        offsets = np.zeros((plan.together, width), np.int32)
        places = zip(views, pieces, rows, shuffle.slots(plan.together), strict=False)
        for view, (_, target), own, slot in places:
            to = _offsets(view.shape, target.steps, inner) + target.offset
            at = _offsets(view.shape, _strides(view), inner) * size + slot
            offsets[:, to] = _tiled(at, own.pitch, plan.together)
        if size == 8:
            offsets = offsets[..., None] + np.array([0, 4], np.int32)
        names = [(view if own is None else lowering.table(own)).name for view, own in sources]
        tensors = {f"src{number}": source for number, source in enumerate(names)}
        tensors |= {"offsets": lowering.table(offsets).name, "dst": result.name}
        lowering.launch_on(plan.code(name), tensors)

    return [launch]


def has_short_rows(source: Access) -> bool:
    """Whether it has many rows of less than a block, with gaps between them."""
    if source.fractal or (count := prod(source.shape)) < 2 * _MANY_ROWS:
        return False
    run = 1
    for axis in sorted(source.axes, key=lambda axis: axis.stride):
        if axis.size > 1 and not axis.stride:
            return False
        run *= axis.size if axis.stride == run else 1
    return 1 < run < BLOCK // SIZES[source.dtype] and count >= run * _MANY_ROWS


def compacted(lowering: Lowering, values: Expr) -> Tensor | None:
    """A dense copy of a load, if gathers can make one."""
    source: Access = values.detail
    order = sorted(range(values.rank), key=lambda axis: -source.axes[axis].stride)
    spec = TensorSpec(values.shape, values.dtype)
    result = Tensor("", spec).strided(spec.shape, ordered_strides(spec.shape, order))
    if not shuffled(lowering.chip, "Contiguous", [(values, result)], result):
        return None
    result = result._replace(name=lowering.new(spec).name)
    shuffled(lowering.chip, "Contiguous", [(values, result)], result)[0](lowering)
    return result


def lookup(
    chip: Chip, table: Access, axis: int, index: Access, shape: Sizes
) -> Callable[[Lowering, str], Tensor] | None:
    """What launches a take with indices that are in range, if this is quicker than bursts."""
    size = SIZES[table.dtype]
    along = table.axes[axis]
    rest = table._replace(axes=(*table.axes[:axis], FIXED, *table.axes[axis + 1 :]))
    rest, index = _expanded(rest, shape), _expanded(index, shape)
    steps, picks = _strides(rest), _strides(index)
    run = prod(n for n, pick in zip(shape, picks, strict=True) if not pick)
    run = run if any(step == 1 and not pick for step, pick in zip(steps, picks, strict=True)) else 1
    bursts = prod(shape) // run
    if size not in (2, 4) or run > _SHORT_RUN or not run * size % BLOCK or bursts < _FEW_BURSTS:
        return None
    if index.dtype not in ("int32", "int64") or min(along.stride, *steps, *picks) < 0:
        return None
    # The axes go as the table's lie, with the index's own in the place of the one that it picks.
    order = sorted(range(len(shape)), key=lambda a: -(steps[a] or along.stride))
    outer = _merging(shape, order, [steps, picks])
    inner = [a for a in order if a not in outer]
    source, width = _rows(rest, outer, inner), prod(shape[a] for a in inner)
    source = source._replace(span=source.span + (along.size - 1) * along.stride * size)
    chosen = _rows(index, outer, inner)
    is_dense = all(
        shape[a] == 1 or picks[a] == step for a, step in enumerate(ordered_strides(shape, order))
    )
    picked = Index(chosen, index.dtype, along.size, along.stride * size, spreads=not is_dense)
    shuffle = Shuffle(_GATHERED[size], prod(shape) // width, width, (source,), picked)
    if not shuffle.fits(chip) or source.nbytes(shuffle.height) > bursts * chip.l2.line:
        return None

    def launch(lowering: Lowering, name: str) -> Tensor:
        plan, result = ShufflePlan(chip, shuffle), lowering.new(TensorSpec(shape, table.dtype))
        tables = {
            "offsets": _tiled(_offsets(shape, steps, inner) * size, source.pitch, plan.together)
        }
        if picked.spreads:
            pitch = chosen.pitch // SIZES[index.dtype] * 4
            tables["spread"] = _tiled(_offsets(shape, picks, inner) * 4, pitch, plan.together)
        tensors = {local: lowering.table(values).name for local, values in tables.items()}
        tensors |= {"src0": table.name, "index": index.name, "dst": result.name}
        lowering.launch_on(plan.code(name), tensors)
        return result.strided(shape, ordered_strides(shape, order))

    return launch


def _stored(values: Expr, chip: Chip) -> _Source | None:
    """None if they have to be computed."""
    number = values.args[0] if values.op == "cast" and not values.detail else values
    if number.op == "const" and (values.dtype in FLOATS or not number.is_float):
        bits = narrow(np.array([number.detail]), values.dtype, chip.has("saturate"))
        return _Source(Access("", values.dtype, ()), bits.view(numpy_dtype(values.dtype)))
    if values.op == "load":
        is_plain = all(not axis.block and axis.stride >= 0 for axis in values.detail.axes)
        return _Source(values.detail) if is_plain else None
    found = _stored(values.args[0], chip) if values.op in ("view", "squeeze", "expand") else None
    if not found:
        return None
    source, table = found
    if values.op == "expand":
        return _Source(_expanded(source, values.shape), table)
    seen = values.detail(source) if values.op == "view" else source.reshape(values.shape)
    return _Source(seen, table) if seen else None


def _expanded(source: Access, shape: Sizes) -> Access:
    axes = (*[FIXED] * (len(shape) - len(source.axes)), *source.axes)
    pairs = zip(axes, shape, strict=True)
    return source._replace(axes=tuple(a if a.size == n > 1 else Axis(n, 0) for a, n in pairs))


def _strides(source: Access) -> Sizes:
    return tuple(axis.stride for axis in source.axes)


def _merging(shape: Sizes, axes: Sequence[int], strides: Sequence[Sizes]) -> list[int]:
    """The first of the axes that make one loop in every tensor, but for those of size 1."""
    outer: list[int] = []
    for axis in (axis for axis in axes if shape[axis] > 1):
        if outer and any(own[outer[-1]] != own[axis] * shape[axis] for own in strides):
            break
        outer.append(axis)
    return outer


def _rows(source: Access, outer: Sequence[int], inner: Sequence[int]) -> Rows:
    size, axes = SIZES[source.dtype], source.axes
    last = sum((axes[axis].size - 1) * axes[axis].stride for axis in inner)
    pitch = axes[outer[-1]].stride if outer else 0
    return Rows(source.offset * size, pitch * size, (last + 1) * size)


def _offsets(shape: Sizes, strides: Sizes, axes: Sequence[int]) -> Array:
    """Of each element over these axes, the last of them innermost."""
    found = np.zeros(1, np.int64)
    for axis in axes:
        found = (found[:, None] + np.arange(shape[axis]) * strides[axis]).ravel()
    return found


def _tiled(row: Array, pitch: int, rows: int) -> Array:
    return (np.arange(rows)[:, None] * pitch + row).astype(np.int32)
