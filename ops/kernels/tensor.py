"""A tensor while it is being lowered: a buffer in GM, and where its elements lie in it."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from npusim.isa.spec import CHANNELS_LAST, TensorSpec, from_logical, logical_shape

from .strides import Sizes, dense_strides


class Tensor(NamedTuple):
    """It fills the buffer `name` in its spec's format, unless it is a view with `strides`."""

    name: str
    spec: TensorSpec
    strides: Sizes | None = None  # in elements, as is the offset
    offset: int = 0

    @property
    def shape(self) -> Sizes:
        """Channels first, whatever the format."""
        return logical_shape(self.spec)

    @property
    def dtype(self) -> str:
        return self.spec.dtype

    @property
    def is_empty(self) -> bool:
        return prod(self.spec.shape) == 0

    @property
    def steps(self) -> Sizes:
        """The stride of each axis of a plain tensor's `spec.shape`."""
        return dense_strides(self.spec.shape, 1) if self.strides is None else self.strides

    def fills(self, buffer: TensorSpec) -> bool:
        """Whether it is plain, and has each element of the buffer once."""
        order = sorted(range(len(self.steps)), key=lambda axis: -self.steps[axis])
        is_whole = not self.spec.is_fractal and self.spec.nbytes == buffer.nbytes
        return is_whole and self.permuted(order).strides is None

    def view(self, shape: Sequence[int], format: str | None = None) -> "Tensor":
        """The same bytes of a dense tensor under another plain shape."""
        assert self.strides is None
        return Tensor(self.name, TensorSpec(tuple(shape), self.dtype, format))

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Tensor":
        """Another view of the buffer, which starts `offset` elements after this one."""
        spec, start = TensorSpec(tuple(shape), self.dtype), self.offset + offset
        dense = not start and same_steps(shape, strides, dense_strides(shape, 1))
        if dense or not prod(shape):
            return Tensor(self.name, spec)
        return Tensor(self.name, spec, tuple(strides), start)

    def permuted(self, order: Sequence[int]) -> "Tensor":
        shape, steps = self.spec.shape, self.steps
        return self.strided([shape[axis] for axis in order], [steps[axis] for axis in order])

    def sliced(self, axis: int, part: range) -> "Tensor":
        shape, steps = list(self.spec.shape), list(self.steps)
        shape[axis], steps[axis] = len(part), steps[axis] * part.step
        return self.strided(shape, steps, part.start * self.steps[axis])

    def split(self, axis: int, run: int) -> "Tensor":
        """With one axis as two: its runs, and the elements of a run."""
        shape, steps = list(self.spec.shape), list(self.steps)
        shape[axis : axis + 1] = shape[axis] // run, run
        steps.insert(axis, steps[axis] * run)
        return self.strided(shape, steps)

    def logical(self) -> "Tensor":
        """A channels-last tensor as a channels-first view; any other as it is."""
        axes = CHANNELS_LAST.get(self.spec.format)
        return self.permuted([axes.index(axis) for axis in range(len(axes))]) if axes else self

    def channels_last(self) -> "Tensor | None":
        """The dense NHWC or NDHWC tensor that this is a view of, if there is one."""
        format = {4: "NHWC", 5: "NDHWC"}.get(len(self.shape))
        if format is None or self.permuted(CHANNELS_LAST[format]).strides is not None:
            return None
        return Tensor(self.name, from_logical(self.shape, self.dtype, format))


def same_steps(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))
