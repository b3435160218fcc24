"""Dilation as strided copies: each pixel starts a cell, and the rest of the cell is its padding."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from ..loops import landing
from ..lowering import Lowering
from ..strides import logical_strides
from ..tensor import Tensor
from .access import Access, Axis
from .copying import Copy, launch_copies


class _Cells(NamedTuple):
    """Along one axis: these pixels of the source, from `start` on, each with `size` places."""

    pixels: range
    start: int
    size: int


def launch_dilation(
    lowering: Lowering, src: Tensor, dst: Tensor, spacing: Sequence[int], before: Sequence[int]
) -> None:
    """Pixel i of src goes to i * spacing + before, on each spatial axis. Both have one format."""
    (source, from_pixels), (target, to_pixels) = _planes(src), _planes(dst)
    cells = list(map(_cells, src.shape[2:], dst.shape[2:], spacing, before))
    copies = []
    for chosen in product(*cells):
        to, at = target, source
        for own, old, new in zip(chosen, from_pixels, to_pixels, strict=True):
            count, cell = len(own.pixels), own.size * new.stride
            spread = Axis(count, cell), Axis(1, new.stride, own.size, cell)
            to = _with(to, spread, own.start * new.stride)
            at = _with(at, (Axis(count, old.stride), Axis(1, 0)), own.pixels.start * old.stride)
        copies.append(Copy(to, at))
    # The zeros before the first cell of each axis, but for those that an earlier axis has.
    margins = [own[0].start if own else new.size for own, new in zip(cells, to_pixels, strict=True)]
    for axis in range(len(margins)):
        zeros = target
        for other, (margin, new) in enumerate(zip(margins, to_pixels, strict=True)):
            part = range(margin * (other < axis), margin if other == axis else new.size)
            zeros = _with(zeros, (Axis(len(part), new.stride),), part.start * new.stride)
        copies.append(Copy(zeros))
    launch_copies(lowering, "Dilation", dst, copies)


def _cells(count: int, size: int, spacing: int, before: int) -> list[_Cells]:
    """The last one reaches to the end."""
    pixels = landing(count, spacing, before, range(size))
    if not pixels:
        return []
    first, last = (pixel * spacing + before for pixel in (pixels[0], pixels[-1]))
    if size - last == spacing:
        return [_Cells(pixels, first, spacing)]
    return [_Cells(pixels[:-1], first, spacing), _Cells(pixels[-1:], last, size - last)]


def _planes(tensor: Tensor) -> tuple[Access, list[Axis]]:
    """One pixel of every image and channel, padding included; and the spatial axes."""
    spec = tensor.spec
    strides = (stride // spec.itemsize for stride in logical_strides(spec))
    images, channels, *pixels = map(Axis, tensor.shape, strides)
    axes: tuple[Axis, ...] = images, channels
    if spec.is_fractal:
        axes = images, Axis(-(-channels.size // spec.c0), channels.stride), Axis(spec.c0, 1)
    return Access(tensor.name, spec.dtype, axes), pixels


def _with(whole: Access, axes: Sequence[Axis], offset: int) -> Access:
    return whole._replace(axes=(*whole.axes, *axes), offset=whole.offset + offset)
