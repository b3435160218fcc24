"""Tables of the inputs that each output takes along an axis, and the ways to lower them."""

from math import prod
from typing import NamedTuple

import numpy as np

from npusim.isa.dtypes import SIZES, Array
from npusim.isa.spec import BLOCK, TensorSpec, from_logical

from . import library
from .compiler import maths
from .compiler.access import Access
from .compiler.expr import Expr, full, where
from .loops import DoesNotFit
from .lowering import Lowering
from .strides import Sizes, inverse
from .tensor import Tensor
from .vector.resample import resample, runs_of

_LONG_ROW = 64  # elements after an axis that make gathering along it as it lies worth a burst each


class Taps(NamedTuple):
    """[output][tap]. A weight of 0 marks a tap that is not there."""

    places: Array
    weights: Array

    def transposed(self, inputs: int) -> "Taps":
        outputs, _ = np.nonzero(self.weights)
        sources, weights = self.places[self.weights != 0], self.weights[self.weights != 0]
        order = np.argsort(sources, kind="stable")
        counts = np.bincount(sources, minlength=inputs)
        column = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
        shape = (inputs, counts.max(initial=1))
        transposed = Taps(np.zeros(shape, int), np.zeros(shape))
        transposed.places[sources[order], column] = outputs[order]
        transposed.weights[sources[order], column] = weights[order]
        return transposed

    def regular(self, inputs: int) -> tuple[int, int] | None:
        """If it only averages whole runs or repeats each input: a run's length, and the repeats."""
        outputs, width = self.places.shape
        repeats = max(outputs // inputs, 1)
        even = np.arange(inputs).repeat(repeats)
        if np.array_equal(self.places.ravel(), even) and np.ptp(self.weights) == 0:
            return (width, repeats) if 1 in (width, repeats) else None
        return None


def picks(places: Array) -> Taps:
    return Taps(places[:, None], np.ones((len(places), 1)))


def resampled(x: Expr, tables: dict[int, Taps]) -> Expr:
    dtype = x.dtype
    shape = tuple(len(tables[a].places) if a in tables else n for a, n in enumerate(x.shape))
    if not x.size or not prod(shape):
        return full(shape, 0, dtype)
    regular = {axis: found for axis, t in tables.items() if (found := t.regular(x.shape[axis]))}
    rest = sorted(tables.keys() - regular.keys(), reverse=True)
    if regular:
        scale = prod(float(tables[axis].weights[0, 0]) for axis in regular)
        x = _by_views(x, regular, scale, "" if rest else dtype)
    for axis in rest:
        x = _gathered(x, axis, tables[axis], dtype if axis == rest[-1] else "")
    return x.dense() if rest else x


def _by_views(x: Expr, regular: dict[int, tuple[int, int]], scale: float, dtype: str) -> Expr:
    """Without indices: runs are an axis that is summed, and repeats one that is broadcast."""
    split: list[int] = []
    spread: list[int] = []
    summed, shape = [], []
    for axis, size in enumerate(x.shape):
        run, repeats = regular.get(axis, (1, 1))
        shape.append(size // run * repeats)
        split += [size // run] + [run] * (axis in regular)
        spread += [size // run] + [repeats] * (axis in regular)
        summed += [len(split) - 1] * (run > 1)
    parts = x.reshape(split)
    parts = parts.sum(summed) if summed else parts
    parts = parts if scale == 1 else parts * scale
    return parts.to(dtype or parts.dtype).expand(spread).reshape(shape)


def _gathered(x: Expr, axis: int, taps: Taps, dtype: str) -> Expr:
    order = list(range(x.rank))
    if prod(x.shape[axis + 1 :]) < _LONG_ROW:  # with the axis outermost, the rows are long
        order.insert(0, order.pop(axis))
    x, at = x.permute(order).dense(), order.index(axis)
    before, after = x.shape[:at], x.shape[at + 1 :]
    rows = x.reshape((prod(before), x.shape[at], 1, prod(after)))
    shape = (1, *taps.places.shape, 1)
    found = rows.take(1, maths.table(taps.places.astype(np.int32).reshape(shape)))
    if (taps.weights != 1).any():
        weights = maths.table(taps.weights.astype(np.float32).reshape(shape))
        found = where(weights.eq(0), 0.0, found * weights)
    found = found.sum(2) if shape[2] > 1 else found
    found = found.to(dtype or found.dtype).reshape((*before, shape[1], *after))
    return found.permute(inverse(order))


def on_planes(lowering: Lowering, name: str, x: Expr, tables: dict[int, Taps]) -> Tensor | None:
    """As one kernel, if the tables are regular ones for an image's pixels."""
    if not x.size or not all(table.places.size for table in tables.values()):
        return None
    whole = all(table.regular(x.shape[axis]) for axis, table in tables.items())
    if whole or x.rank not in (3, 4) or min(tables) < 2 or SIZES[x.dtype] not in (2, 4):
        return None
    sizes = (1, *x.shape[2:])[-2:]
    own = [tables.get(axis) or picks(np.arange(n)) for axis, n in enumerate(sizes, x.rank - 2)]
    down, across = (runs_of(*table) for table in own)
    image = _image(x, sizes)
    if not (x.is_float and down and across and image):
        return None
    pixels = tuple(len(table.places) for table in own)
    spec = from_logical((*image.shape[:2], *pixels), x.dtype, image.spec.format)
    try:
        code = resample(name, lowering.chip, image.spec, spec, (down, across))
    except DoesNotFit:
        return None
    y = lowering.new(spec)
    lowering.launch(code, x=image, y=y)
    shape = (*x.shape[:2], *pixels[4 - x.rank :])
    if spec.format == "NCHW":
        return y.view(shape)
    return (y if lowering.fractal else library.plain(lowering, y)).logical()


def _image(x: Expr, sizes: Sizes) -> Tensor | None:
    """The tensor that x is, as it lies. Planes that follow each other count as one image's."""
    if x.op != "load" or x.detail.offset:
        return None
    source: Access = x.detail
    if source.fractal:
        is_image = (
            source.fractal.format == "NC1HWC0" and source.fractal.c0 * SIZES[x.dtype] == BLOCK
        )
        return Tensor(source.name, source.fractal) if is_image else None
    if source.dense():
        return Tensor(source.name, TensorSpec((1, prod(x.shape[:2]), *sizes), x.dtype))
    if (
        x.rank == 4
        and source.permute((0, 2, 3, 1)).dense()
        and x.shape[1] * SIZES[x.dtype] >= BLOCK
    ):
        return Tensor(source.name, from_logical(x.shape, x.dtype, "NHWC"))
    return None
