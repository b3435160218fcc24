"""An activation as planes of pixels with C0 channels each, whatever its layout in GM."""

from typing import NamedTuple

from npusim.isa.core import Core
from npusim.isa.instructions import Vtranspose
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, CHANNELS_LAST, TensorSpec, ceil_div, logical_shape

from ..loops import CopyLoop, strided_copy
from ..strides import logical_strides


class Patch(NamedTuple):
    """A rectangle of one plane. Planes count through (image, channel block)."""

    plane: int
    rows: range
    cols: range

    @property
    def pixels(self) -> int:
        return len(self.rows) * len(self.cols)


class Planes:
    """Kernels compute on [rows][cols][C0].

    A channels-first tensor is transposed on its way through UB.
    """

    def __init__(self, name: str, spec: TensorSpec) -> None:
        self.name, self.spec, self.c0 = name, spec, spec.c0
        images, self.channels, _, self.width = logical_shape(spec)
        self.image, self.channel, *self.strides = logical_strides(spec)
        self.c1 = ceil_div(self.channels, spec.c0)
        self.count = images * self.c1
        self.transposed = not spec.is_fractal and spec.format not in CHANNELS_LAST
        even = spec.is_fractal or self.transposed and not self.channels % self.c0
        self.period = 1 if even else self.c1  # planes that lie a fixed distance from the next ones

    def distance(self, planes: int) -> int:
        """The bytes from a plane to one that is a multiple of the period further on."""
        return self.image * planes // self.c1

    def lanes(self, plane: int) -> int:
        """The channels that are moved with each pixel."""
        return (
            self.c0
            if self.spec.is_fractal
            else min(self.c0, self.channels - plane % self.c1 * self.c0)
        )

    def buffer_bytes(self, rows: int, cols: int) -> int:
        """What a patch takes as it is loaded or stored."""
        if not self.transposed:
            return rows * cols * BLOCK
        by_rows = rows * self._pitch(cols - (cols == self.width > 1))  # of a narrower patch too
        return self.c0 * max(by_rows, self._pitch(rows * cols))

    def scratch_bytes(self, rows: int, cols: int) -> int:
        return rows * cols * BLOCK if self.transposed else 0

    def _pitch(self, cols: int) -> int:
        """An odd count of blocks, so that a transpose finds its rows in different banks."""
        return (ceil_div(cols * self.spec.itemsize, BLOCK) | 1) * BLOCK

    def offset(self, plane: int, row: int, col: int) -> int:
        image, block = divmod(plane, self.c1)
        start = image * self.image + block * (1 if self.spec.is_fractal else self.c0) * self.channel
        return start + row * self.strides[0] + col * self.strides[1]

    def _rows(self, patch: Patch) -> tuple[int, int]:
        """Its rows and their length. Whole rows follow each other in GM, and move as one."""
        rows, cols = len(patch.rows), len(patch.cols)
        return (1, rows * cols) if cols == self.width else (rows, cols)

    def _burst(self, patch: Patch) -> tuple[Address, int, tuple[CopyLoop, ...]]:
        """The patch in GM: its address, a run, and loops of (count, UB stride, GM stride)."""
        (rows, cols), (row, col) = self._rows(patch), self.strides
        address = Address(self.name, self.offset(patch.plane, patch.rows.start, patch.cols.start))
        lanes, pitch = self.lanes(patch.plane), self._pitch(cols)
        if self.transposed:
            return (
                address,
                cols * self.spec.itemsize,
                ((lanes, rows * pitch, self.channel), (rows, pitch, row)),
            )
        return address, lanes * self.spec.itemsize, ((rows, cols * BLOCK, row), (cols, BLOCK, col))

    def load(self, core: Core, buffer: Address, patch: Patch) -> None:
        address, nbytes, loops = self._burst(patch)
        strided_copy(core, buffer, address, nbytes, loops)

    def store(self, core: Core, buffer: Address, patch: Patch) -> None:
        address, nbytes, loops = self._burst(patch)
        strided_copy(core, address, buffer, nbytes, tuple((n, gm, ub) for n, ub, gm in loops))

    def pixels_of(self, core: Core, buffer: Address, scratch: Address, patch: Patch) -> Address:
        """Where the pixels of a loaded patch are."""
        if not self.transposed:
            return buffer
        rows, cols = self._rows(patch)
        lanes, pitch = self.lanes(patch.plane), self._pitch(cols)
        core.emit(
            Vtranspose(
                scratch,
                buffer,
                self.spec.dtype,
                rows=lanes,
                cols=cols,
                dst_stride=BLOCK,
                src_stride=rows * pitch,
                repeats=rows,
                dst_step=cols * BLOCK,
                src_step=pitch,
            )
        )
        return scratch

    def pixels_for(self, buffer: Address, scratch: Address) -> Address:
        """Where to compute a patch. `settle` then readies it for `store`."""
        return scratch if self.transposed else buffer

    def settle(self, core: Core, buffer: Address, scratch: Address, patch: Patch) -> None:
        if self.transposed:
            rows, cols = self._rows(patch)
            lanes, pitch = self.lanes(patch.plane), self._pitch(cols)
            core.emit(
                Vtranspose(
                    buffer,
                    scratch,
                    self.spec.dtype,
                    rows=cols,
                    cols=lanes,
                    dst_stride=rows * pitch,
                    src_stride=BLOCK,
                    repeats=rows,
                    dst_step=pitch,
                    src_step=cols * BLOCK,
                )
            )
