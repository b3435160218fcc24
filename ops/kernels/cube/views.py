"""GM tensors as the cube sees them: channels that go into column blocks, and strided rows."""

from collections.abc import Sequence

from npusim.base.frozen import ByArguments
from npusim.isa.core import Core, Queue
from npusim.isa.instructions import Dn2Nz, Fixpipe, Nd2Nz, Vdrain
from npusim.isa.instructions.vector import MAX_REPEATS
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, TensorSpec, ceil_div, packing, round_up

from ..loops import ONCE, CopyLoop, fuse, offsets, strided_copy
from ..strides import as_3d, dense_strides, logical_strides


class View(ByArguments):
    """`channel` is the stride of the channel axis; in a fractal layout, that of a block."""

    def __init__(self, name: str, spec: TensorSpec, channel: int) -> None:
        self.name, self.spec, self.channel = name, spec, channel
        self.dtype = spec.dtype
        self.size = spec.itemsize
        self.c0 = spec.c0
        self.blocked = spec.is_fractal

    def address(self, offset: int, channel: int) -> Address:
        return Address(self.name, offset + self.across(channel))

    def across(self, channels: int) -> int:
        """The bytes from a channel to one so many further on."""
        return (channels // self.c0 if self.blocked else channels) * self.channel

    def load(
        self,
        core: Core,
        dst: Address,
        src: Address,
        channels: int,
        pitch: int,
        rows: tuple[CopyLoop, ...],
    ) -> None:
        """Into L1, with `pitch` between column blocks. `rows` has (count, L1 stride, GM stride)."""
        if self.blocked:
            strided_copy(
                core, dst, src, BLOCK, (*rows, (ceil_div(channels, self.c0), pitch, self.channel))
            )
            return
        dense = self.channel == self.size
        inner, outer, rest = _pick(rows, None if dense else 2, self.size)
        kind, stride = (Nd2Nz, inner[2]) if dense else (Dn2Nz, self.channel)
        for to, at in offsets(rest):
            core.emit(
                kind(
                    dst + to,
                    src + at,
                    self.dtype,
                    rows=inner[0],
                    cols=channels,
                    src_stride=stride,
                    dst_pitch=pitch,
                    dst_stride=inner[1],
                    repeats=outer[0],
                    dst_step=outer[1],
                    src_step=outer[2],
                )
            )

    def store(
        self,
        core: Core,
        staging: Queue | None,
        dst: Address,
        src: Address,
        channels: int,
        rows: tuple[CopyLoop, ...],
        atomic: bool,
    ) -> None:
        """Out of L0C, through `staging` in UB if there is one.

        `rows` has (count, GM stride, L0C stride).
        """
        channels = round_up(channels, self.c0) if self.blocked else channels
        if staging:
            self._store_staged(core, staging, dst, src, channels, rows, atomic)
            return
        layout = "nz" if self.blocked else "nd" if self.channel == self.size else "dn"
        (count, gm, l0c), outer, rest = _pick(rows, 1 if layout == "dn" else None, self.size)
        for to, at in offsets(rest):
            core.emit(
                Fixpipe(
                    dst + to,
                    src + at,
                    self.dtype,
                    rows=count,
                    cols=channels,
                    src_stride=l0c,
                    dst_stride=gm,
                    layout=layout,
                    dst_pitch=self.channel,
                    c0=self.c0,
                    repeats=outer[0],
                    dst_step=outer[1],
                    src_step=outer[2],
                    atomic=atomic,
                    src_dtype="int32" if self.dtype == "int32" else "float32",
                )
            )

    def _store_staged(
        self,
        core: Core,
        staging: Queue,
        dst: Address,
        src: Address,
        channels: int,
        rows: tuple[CopyLoop, ...],
        atomic: bool,
    ) -> None:
        row, counts = self.c0 * self.size, [count for count, _, _ in rows]
        pitch, *strides = dense_strides([1, *counts], row)
        with staging.write() as buffer:
            core.emit(
                Vdrain(
                    buffer,
                    src,
                    self.dtype,
                    rows=pitch // row,
                    cols=channels,
                    src_stride=rows[-1][2],
                    dst_stride=row,
                    layout="nz",
                    dst_pitch=pitch,
                    c0=self.c0,
                )
            )
        loops = [(count, gm, ub) for (count, gm, _), ub in zip(rows, strides, strict=True)]
        with staging.read() as buffer:
            blocks = (channels // self.c0, self.channel, pitch)
            strided_copy(core, dst, buffer, row, (*loops, blocks), self.dtype if atomic else "")


def _pick(
    loops: tuple[CopyLoop, ...], gm_side: int | None, size: int
) -> tuple[CopyLoop, CopyLoop, Sequence[CopyLoop]]:
    """An instruction's rows, its repeats, and the rest.

    A transposing one needs rows dense in GM.
    """
    rest = list(fuse(loops))
    inner = next((loop for loop in rest if gm_side is None or loop[gm_side] == size), ONCE)
    if inner in rest:
        rest.remove(inner)
    outer = next((loop for loop in rest if loop[0] <= MAX_REPEATS), ONCE)
    if outer in rest:
        rest.remove(outer)
    return inner, outer, rest


class Activation(View):
    def __init__(self, name: str, spec: TensorSpec) -> None:
        self.image, channel, *strides = logical_strides(spec)
        super().__init__(name, spec, channel)
        self.depth, self.row, self.col = self.strides = as_3d(strides, 0)

    def at(self, image: int, channel: int, z: int, y: int, x: int) -> Address:
        return self.address(
            image * self.image + z * self.depth + y * self.row + x * self.col, channel
        )


class Weights(View):
    """The groups of a convolution in blocks that the cube multiplies as one matrix each."""

    def __init__(
        self, name: str, spec: TensorSpec, groups: int, filters: int, channels: int
    ) -> None:
        self.filter, channel, *strides = logical_strides(spec)
        super().__init__(name, spec, channel)
        self.depth, self.row, self.col = as_3d(strides, 0)
        together = packing(spec).per_block if self.blocked else 1
        self.blocks = ceil_div(groups, together)
        self.filters, self.channels = filters // groups * together, channels // groups * together
        self.by_tap = View(name, spec, self.col)  # FRACTAL_Z as one matrix, a block to a tap
        self.block = spec.nbytes // self.blocks if self.blocked else self.filters * self.filter

    def at(self, block: int, filter: int, channel: int, z: int, y: int, x: int) -> Address:
        offset = (
            block * self.block + filter * self.filter + z * self.depth + y * self.row + x * self.col
        )
        return self.address(offset, channel)

    def load_taps(
        self,
        core: Core,
        dst: Address,
        block: int,
        filters: range,
        channels: range,
        z: int,
        ys: range,
        xs: range,
    ) -> None:
        """Into L1 as [channel block][y][x][filter][C0]."""
        tap = len(filters) * BLOCK
        pitch = len(ys) * len(xs) * tap
        if (
            self.spec.format == "FRACTAL_Z_C04"
        ):  # taps share a block, so each is loaded as a plain matrix
            for index, (y, x) in enumerate((y, x) for y in ys for x in xs):
                outer, inner = divmod((y * self.spec.shape[3] + x) * 4, self.c0)
                src = Address(
                    self.name, outer * self.col + filters.start * BLOCK + inner * self.size
                )
                core.emit(
                    Nd2Nz(
                        dst + index * tap,
                        src,
                        self.dtype,
                        len(filters),
                        len(channels),
                        BLOCK,
                        pitch,
                    )
                )
            return
        rows = (len(ys), len(xs) * tap, ys.step * self.row), (len(xs), tap, xs.step * self.col)
        src = self.at(block, filters.start, channels.start, z, ys.start, xs.start)
        self.load(core, dst, src, len(channels), pitch, (*rows, (len(filters), BLOCK, self.filter)))
