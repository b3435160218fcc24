"""ONNX's views and copies."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from npusim import ops
from npusim.isa.dtypes import FLOATS
from npusim.isa.spec import ceil_div
from npusim.ops.kernels.strides import Sizes

from ...shaping import expand, reshape, tile, triangle
from ..site import Invalid, Rule, Site, within

_PADDINGS = ("constant", "reflect", "edge", "wrap")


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
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    gone = [n.within("an axis", axis, len(x.shape)) for axis in axes] if axes else ones
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def _unsqueeze(n: Site) -> Any:
    x, axes = n.x(), n.numbers(1, "axes")
    shape = list(x.shape)
    for axis in sorted(n.within("an axis", axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def slices(n: Site, shape: Sizes) -> Iterator[tuple[int, range]]:
    """Each axis of a Slice, with the places that it takes."""
    starts, ends = n.numbers(1, "starts"), n.numbers(2, "ends")
    axes, steps = n.numbers(3, "axes") or range(len(starts)), n.numbers(4) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if not step:
            raise Invalid("a step is 0, but must be any other number")
        size = shape[n.within("an axis", axis, len(shape))]
        # Unlike in Python, a start before the first element is that element, going backwards too.
        part = range(size)[max(start, -size) : end : step]
        yield axis, part if len(part) > 1 else range(part.start, part.start + len(part))


def _slice(n: Site) -> Any:
    x = n.x()
    for axis, part in slices(n, x.shape):
        rising = part if part.step > 0 else part[::-1]
        if rising != range(x.shape[axis]):
            x = ops.Slice(axis, rising.start, rising.stop, rising.step)(x)
        x = x if part.step > 0 else ops.Flip((axis,))(x)
    return x


def _split(n: Site) -> Any:
    x, axis, count = n.x(), n.get("axis", 0), len(n.outputs)
    even = ceil_div(x.shape[axis], count)
    sizes = n.numbers(1, "split") or [even] * (count - 1) + [x.shape[axis] - even * (count - 1)]
    return ops.Split(sizes, axis)(x)


def _pad(n: Site) -> Any:
    x, given, mode = n.x(), n.numbers(1, "pads"), n.choice("mode", _PADDINGS)
    axes = [n.within("an axis", a, len(x.shape)) for a in n.numbers(3) or range(len(x.shape))]
    pairs = dict(zip(axes, zip(given, given[len(axes) :], strict=False), strict=True))
    pads = [pad for axis in range(len(x.shape)) for pad in pairs.get(axis, (0, 0))]
    if not any(pads):
        return x
    if mode != "constant" and min(pads) < 0:  # what is cut off is gone before the rest is copied
        x, pads = ops.Pad([min(pad, 0) for pad in pads])(x), [max(pad, 0) for pad in pads]
    if mode != "constant":
        return ops.MirrorPad(pads, mode)(x)
    if n.raw(2) is None or n.is_constant(2):
        value = (n.numbers(2, "value") or [0])[0]
        return ops.Pad(pads, float(within(value, x.dtype)) if x.dtype in FLOATS else int(value))(x)
    inside = ops.Pad(pads)(expand(n.context.value(np.array(True)), x.shape))
    return ops.Where()(inside, ops.Pad(pads)(x), reshape(n.like(2, x), ()))


def _shuffle(n: Site) -> Any:
    x, block = n.x(), n.get("blocksize")
    batch, channels, height, width = x.shape
    depth_first = n.choice("mode", ("DCR", "CRD")) == "DCR"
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


def _triangle(n: Site) -> Any:
    known = n.raw(1) is None or n.is_constant(1)
    offset = n.numbers(1, default=0)[0] if known else reshape(n.x(1), ())
    return triangle(n.x(), offset, bool(n.get("upper", 1)))


RULES: dict[str, Rule] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda n: ops.Permute(n.get("perm", list(range(len(n.x().shape)))[::-1]))(n.x()),
    "Expand": lambda n: expand(n.x(), np.broadcast_shapes(n.x().shape, n.numbers(1))),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda n: ops.Concat(n.get("axis"))(*n.all()),
    "Tile": lambda n: tile(n.x(), n.numbers(1)),
    "Pad": _pad,
    "Trilu": _triangle,
    "DepthToSpace": _shuffle,
    "SpaceToDepth": _shuffle,
}
