"""Where a tensor's elements lie, in bytes."""

from collections.abc import Sequence
from math import prod

from npusim.isa.spec import CHANNELS_LAST, N0, TensorSpec, packing

Sizes = tuple[int, ...]


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def logical_strides(spec: TensorSpec) -> tuple[int, ...]:
    """The stride of each channels-first axis. On a fractal's blocked axis it is that of a block."""
    strides = dense_strides(spec.storage_shape, spec.itemsize)
    if axes := CHANNELS_LAST.get(spec.format):
        return tuple(strides[axes.index(axis)] for axis in range(len(axes)))
    if spec.format == "NC1HWC0":
        return strides[:-1]
    if spec.format == "NDC1HWC0":
        return (strides[0], strides[2], strides[1], *strides[3:5])
    if spec.format == "FRACTAL_NZ":
        return (*strides[:-4], strides[-2], strides[-4])
    if spec.is_fractal:
        tap, (height, width) = strides[0], spec.shape[-2:]
        depth = (packing(spec).c1 * height * width * tap,) if len(spec.shape) == 5 else ()
        return (strides[1] // N0, height * width * tap, *depth, width * tap, tap)
    return strides


def as_3d(values: Sequence[int], fill: int) -> tuple[int, ...]:
    """Per-axis values of a 1-D or 2-D problem, with the missing leading axes filled in."""
    return (fill,) * (3 - len(values)) + tuple(values)


def reshaped_strides(
    shape: Sequence[int], strides: Sequence[int], new: Sequence[int]
) -> Sizes | None:
    """The strides that give the same elements, in order, under a new shape; None if none do."""
    runs: list[list[int]] = []  # the size and stride of each evenly spaced run, innermost first
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        elif size != 1:
            runs.append([size, stride])
    found = []
    for size in reversed(new):
        if size == 1 or not prod(new):
            found.append(0)
            continue
        left, stride = runs[0]
        if left % size:
            return None
        found.append(stride)
        runs[:1] = [[left // size, stride * size]] if left > size else []
    return tuple(reversed(found))


def ordered_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """In elements, of a dense tensor whose axes lie in this order, the outermost first."""
    strides = dict(zip(order, dense_strides([shape[axis] for axis in order], 1), strict=True))
    return [strides[axis] for axis in range(len(shape))]


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
