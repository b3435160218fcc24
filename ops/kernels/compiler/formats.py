"""TransData: a change of format, as strided copies."""

from collections.abc import Callable, Iterator
from math import gcd, prod

import numpy as np

from npusim.isa.spec import N0, TensorSpec, packing

from ..lowering import Lowering
from ..strides import logical_strides
from ..tensor import Tensor
from .access import Access, Axis, access
from .copying import Copy, launch_copies
from .sections import join_in_sequence


def convert(lowering: Lowering, name: str, src: Tensor, dst: Tensor) -> None:
    """Between two plain formats, or between a plain and a fractal one."""
    if dst.spec.groups > 1 and src.spec.format == "DHWCN":  # no group lies apart there
        first, plain = len(lowering.kernels), lowering.new(TensorSpec(src.shape, src.dtype))
        convert(lowering, name, src, plain)
        convert(lowering, name, plain, dst)
        join_in_sequence(lowering, first)
    elif dst.spec.groups > 1:
        _launch_diagonal(lowering, name, dst, _Groups(dst).beside(src))
    elif src.spec.groups > 1:
        launch_copies(lowering, name, dst, list(_Groups(src).unpacked(dst)))
    elif "FRACTAL_Z_C04" in (src.spec.format, dst.spec.format):
        launch_copies(lowering, name, dst, [Copy(_by_taps(dst), _by_taps(src))])
    else:
        launch_copies(lowering, name, dst, [Copy(access(dst.logical()), access(src.logical()))])


def keep_diagonal(lowering: Lowering, name: str, src: Tensor) -> Tensor:
    """Grouped FRACTAL_Z with zeros in all that belongs to no group."""
    dst = lowering.new(src.spec)
    _launch_diagonal(lowering, name, dst, _Groups(src).matrices)
    return dst


def _by_taps(tensor: Tensor) -> Access:
    """A weight as (filters, channels, taps). C04 has four channels to a tap, and taps in blocks."""
    spec, (filters, channels, *kernel) = tensor.spec, tensor.shape
    row, channel, *_, tap = (stride // spec.itemsize for stride in logical_strides(spec))
    axes = Axis(filters, row), Axis(channels, channel), Axis(prod(kernel), tap)
    if spec.is_fractal:
        axes = (
            Axis(filters, spec.c0, N0, N0 * spec.c0),
            Axis(channels, 1, 4, 4),
            Axis(prod(kernel), 4, spec.c0 // 4, tap),
        )
    return Access(tensor.name, spec.dtype, axes)


Matrices = Callable[[range, int], Access]  # some matrices, with so many groups in each


def _launch_diagonal(lowering: Lowering, name: str, dst: Tensor, source: Matrices) -> None:
    groups, copies = _Groups(dst), []
    for blocks, slots in groups.runs():
        target, mask = groups.matrices(blocks, slots), None
        if slots > 1:
            own = np.arange(slots * groups.channels) // groups.channels == np.arange(slots)[:, None]
            table = lowering.table(-own.astype(np.int32))
            strides = {1: own.shape[1], 3: 1}
            axes = (Axis(size, strides.get(at, 0)) for at, size in enumerate(target.shape))
            mask = Access(table.name, table.dtype, tuple(axes))
        copies.append(Copy(target, source(blocks, slots), mask))
    covers = len(copies) == 1 and not groups.per_block * groups.filters % N0
    launch_copies(lowering, name, dst, copies, covers)


class _Groups:
    """Grouped FRACTAL_Z: matrices that have `per_block` groups along their diagonal.

    Its accesses have the axes (matrix, group, the group's filter, the matrix's channel, *taps).
    """

    def __init__(self, tensor: Tensor) -> None:
        spec = self.spec = tensor.spec
        self.name, (self.per_block, blocks, _, _) = tensor.name, packing(spec)
        self.filters, self.channels = spec.shape[0] // spec.groups, spec.shape[1]
        self.row, self.pitch, self.taps = _strides(tensor)
        self.block = spec.nbytes // spec.itemsize // blocks

    def runs(self) -> list[tuple[range, int]]:
        """The full matrices, and a last one with fewer groups."""
        full, rest = divmod(self.spec.groups, self.per_block)
        return [(range(full), self.per_block), *[(range(full, full + 1), rest)] * bool(rest)]

    def matrices(self, blocks: range, slots: int) -> Access:
        axes = (
            Axis(len(blocks), self.block),
            Axis(slots, self.filters * self.row),
            Axis(self.filters, self.row),
            Axis(slots * self.channels, 1, self.spec.c0, self.pitch),
        )
        return Access(self.name, self.spec.dtype, (*axes, *self.taps), blocks.start * self.block)

    def beside(self, plain: Tensor) -> Matrices:
        """A plain weight as matrices. Off the diagonal they have other groups' values."""
        row, channel, taps = _strides(plain)
        group = self.filters * row
        channel = group if self.channels == 1 else channel

        def matrices(blocks: range, slots: int) -> Access:
            axes = (
                Axis(len(blocks), self.per_block * group),
                Axis(slots, group - self.channels * channel),
                Axis(self.filters, row),
                Axis(slots * self.channels, channel),
            )
            start = blocks.start * self.per_block * group
            return Access(plain.name, plain.dtype, (*axes, *taps), start)

        return matrices

    def unpacked(self, plain: Tensor) -> Iterator[Copy]:
        """After a `period` of groups, the channels start at the same place of a block again."""
        c0, channels = self.spec.c0, self.channels
        period = c0 // gcd(channels, c0)
        together = period if c0 % channels == 0 else 1  # groups that lie side by side in a block
        for blocks, slots in self.runs():
            if slots % together == 0:
                starts = range(0, min(period, slots), together)
                parts = [(range(first, slots, period), together) for first in starts]
            else:
                whole = slots - slots % period
                parts = [
                    (range(0, whole, period), period),
                    (range(whole, slots, period), slots - whole),
                ]
            for firsts, count in parts:
                head = min(-firsts.start * channels % c0, channels)
                for own in (range(head), range(head, channels)):
                    yield self._unpacked(plain, blocks, firsts, count, own)

    def _unpacked(
        self, plain: Tensor, blocks: range, firsts: range, count: int, channels: range
    ) -> Copy:
        """Some channels of `count` groups from each of `firsts`, in each of the matrices."""
        (row, channel, taps), c0 = _strides(plain), self.spec.c0
        group, rows = self.filters * row, self.filters * self.row
        sizes = len(blocks), len(firsts), count, self.filters
        to = self.per_block * group, firsts.step * group, group, row
        first = blocks.start * self.per_block + firsts.start
        axes = (*map(Axis, sizes, to), Axis(len(channels), channel), *taps)
        target = Access(plain.name, plain.dtype, axes, first * group + channels.start * channel)
        further = firsts.step * rows + firsts.step * self.channels // c0 * self.pitch
        at = self.block, further, rows + self.channels, self.row
        column, lane = divmod(firsts.start * self.channels + channels.start, c0)
        along = Axis(len(channels), 1, c0 * (len(channels) > c0), self.pitch)
        start = blocks.start * self.block + firsts.start * rows + column * self.pitch + lane
        axes = (*map(Axis, sizes, at), along, *self.taps)
        return Copy(target, Access(self.name, plain.dtype, axes, start))


def _strides(weight: Tensor) -> tuple[int, int, tuple[Axis, ...]]:
    """In elements: between filters, between channels or their blocks, and the taps' axes."""
    row, channel, *taps = (n // weight.spec.itemsize for n in logical_strides(weight.spec))
    return row, channel, tuple(map(Axis, weight.shape[2:], taps))
