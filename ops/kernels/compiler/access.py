"""How a kernel reaches a tensor's elements, whatever its layout."""

from collections.abc import Sequence
from typing import NamedTuple

from npusim.isa.spec import N0, TensorSpec

from ..strides import Sizes, dense_strides, logical_strides, reshaped_strides
from ..tensor import Tensor, same_steps


class Axis(NamedTuple):
    """Element i lies at i*stride; in a fractal, at (i // block)*pitch + (i % block)*stride."""

    size: int
    stride: int
    block: int = 0
    pitch: int = 0

    def step(self, elements: int) -> int:
        """How far so many elements reach, if they are whole blocks or lie within one."""
        if self.block and elements >= self.block:
            return elements // self.block * self.pitch
        return elements * self.stride


FIXED = Axis(1, 0)


class Access(NamedTuple):
    """Strides and the offset are in elements. A method gives None if no strides can do it."""

    name: str
    dtype: str
    axes: tuple[Axis, ...]
    offset: int = 0
    fractal: TensorSpec | None = None  # the spec, if this is the whole of a fractal tensor

    @property
    def shape(self) -> Sizes:
        return tuple(axis.size for axis in self.axes)

    def permute(self, order: Sequence[int]) -> "Access":
        return self._replace(axes=tuple(self.axes[axis] for axis in order), fractal=None)

    def slice(self, axis: int, part: range) -> "Access | None":
        old = self.axes[axis]
        if old.block:
            return None
        axes = (*self.axes[:axis], Axis(len(part), old.stride * part.step), *self.axes[axis + 1 :])
        return Access(self.name, self.dtype, axes, self.offset + part.start * old.stride)

    def split(self) -> "Access | None":
        """An int64 tensor as int32, with a last axis for the low and the high word."""
        if any(axis.block for axis in self.axes):
            return None
        axes = (Axis(axis.size, axis.stride * 2) for axis in self.axes)
        return Access(self.name, "int32", (*axes, Axis(2, 1)), self.offset * 2)

    def joined(self) -> "Access | None":
        """The inverse of `split`."""
        *outer, last = self.axes
        steps = [self.offset, *(axis.stride for axis in outer if axis.size > 1)]
        if last != Axis(2, 1) or any(step % 2 for step in steps) or any(a.block for a in outer):
            return None
        axes = tuple(Axis(axis.size, axis.stride // 2) for axis in outer)
        return Access(self.name, "int64", axes, self.offset // 2)

    def dense(self) -> "Access | None":
        strides = [axis.stride for axis in self.axes]
        plain = not any(axis.block for axis in self.axes)
        return (
            self
            if plain and same_steps(self.shape, strides, dense_strides(self.shape, 1))
            else None
        )

    def reshape(self, shape: Sequence[int]) -> "Access | None":
        own = [axis for axis in self.axes if axis.size != 1]
        if [axis.size for axis in own] == [size for size in shape if size != 1]:
            rest = iter(own)
            axes = tuple(FIXED if size == 1 else next(rest) for size in shape)
            return self._replace(axes=axes, fractal=None)
        if any(axis.block for axis in own):
            return None
        strides = reshaped_strides([a.size for a in own], [a.stride for a in own], shape)
        if strides is None:
            return None
        return Access(self.name, self.dtype, tuple(map(Axis, shape, strides)), self.offset)


def has_strides(spec: TensorSpec) -> bool:
    """Whether axes can describe the layout. Groups on a diagonal and C04's taps are beyond them."""
    return spec.groups == 1 and spec.format != "FRACTAL_Z_C04"


def access(tensor: Tensor) -> Access:
    """With an axis for each of `spec.shape`."""
    spec = tensor.spec
    if not spec.is_fractal:
        axes = tuple(map(Axis, spec.shape, tensor.steps))
        return Access(tensor.name, spec.dtype, axes, tensor.offset)
    assert has_strides(spec)
    strides = [stride // spec.itemsize for stride in logical_strides(spec)]
    blocked = list(map(Axis, spec.shape, strides))
    columns = -1 if spec.format == "FRACTAL_NZ" else 1
    blocked[columns] = Axis(spec.shape[columns], 1, spec.c0, strides[columns])
    if spec.format.startswith("FRACTAL"):  # its rows are padded too
        rows = columns - 1
        blocked[rows] = Axis(spec.shape[rows], spec.c0, N0, N0 * spec.c0)
    return Access(tensor.name, spec.dtype, tuple(blocked), 0, spec)
