"""Addresses, the byte regions that instructions touch, and the bytes themselves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .chip import Chip, buffer_size
from .dtypes import Array
from .packing import BYTES_PER_SCALE
from .spec import BLOCK, FRACTAL, round_up
from .tiles import Tiles
from .wide import WIDE_BUFFERS, WIDE_BYTE, wide_layout

BIAS_TABLE = "bias table"  # no instruction names it, and no tensor can have this name
SCALE_TABLES = {"l0a": "l0a scales", "l0b": "l0b scales"}  # likewise
ALIGNMENT = {
    "l1": BLOCK,
    "ub": BLOCK,
    "l0a": FRACTAL,
    "l0b": FRACTAL,
    "l0c": BLOCK,
    BIAS_TABLE: BLOCK,
    **dict.fromkeys(SCALE_TABLES.values(), BLOCK),
}
BUFFERS = tuple(ALIGNMENT)
NAN_BYTE = 0xFF  # repeated, a NaN in float16, bfloat16, float32 and e4m3fn

_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

Loops = tuple[tuple[int, int], ...]


class Address:
    """A byte in an on-chip buffer or in a GM tensor. Add a number of bytes to move it."""

    __slots__ = ("memory", "offset", "space", "steps")

    def __init__(self, space: str, offset: int = 0, steps: tuple[int, ...] = ()) -> None:
        self.space = space  # a buffer's name or a tensor's
        self.offset = offset
        self.memory = space if space in ALIGNMENT else "gm"
        self.steps = steps  # in GM, how far it moves in each loop around it, the innermost first

    def __add__(self, nbytes: int) -> "Address":
        return Address(self.space, self.offset + nbytes, self.steps)

    def __repr__(self) -> str:
        return f"{self.space}[{self.offset}]"


def scales_of(tile: Address) -> Address:
    """Where the MX scales of a tile in L0A or L0B lie."""
    return Address(SCALE_TABLES[tile.space], tile.offset // BYTES_PER_SCALE)


class Region(NamedTuple):
    """Runs of `nbytes` bytes, repeated by (count, stride) loops, the outermost first."""

    start: Address
    nbytes: int
    loops: Loops = ()

    @property
    def runs(self) -> int:
        runs = 1
        for count, _ in self.loops:
            runs *= count
        return runs

    @property
    def span(self) -> tuple[int, int]:
        """The first byte touched, and one past the last."""
        low = high = self.start.offset
        for count, stride in self.loops:
            if stride < 0:
                low += (count - 1) * stride
            else:
                high += (count - 1) * stride
        return low, high + self.nbytes

    def merged(self) -> "Region":
        """The same bytes in the longest runs, with the remaining loops by rising stride."""
        run, rest = self.nbytes, []
        for stride, count in sorted([(abs(s), n) for n, s in self.loops if n > 1]):
            if stride == run:
                run *= count
            else:
                rest.append((count, stride))
        return Region(Address(self.start.space, self.span[0]), run, tuple(rest))


def blocks(start: Address, nbytes: int, loops: Loops = ()) -> Region:
    """A region, with its runs grown to whole 32-byte blocks if it is on the chip."""
    return Region(start, nbytes if start.memory == "gm" else round_up(nbytes, BLOCK), loops)


class Memories:
    """The bytes that one core sees: its own buffers, and the kernel's tensors in GM."""

    def __init__(self, chip: Chip, wide: bool = False) -> None:
        self.chip, self.wide = chip, wide
        self.saturate = "saturate" in chip.features
        self.spaces: dict[str, Array] = {}
        self.prepared: dict[object, Callable[[], object]] = {}
        self.partners: list[Memories] = []  # of a cube core in a mix kernel: its vector cores'
        for name in BUFFERS:
            byte = WIDE_BYTE if wide and name in WIDE_BUFFERS else _BITS[1]
            # One more block, always zero, is where load3d reads its padding.
            self.spaces[name] = np.zeros(round_up(buffer_size(chip, name), BLOCK) + BLOCK, byte)
        self.tiles = {name: Tiles(self.spaces[name]) for name in ("l0a", "l0b")}
        self.scratch = np.empty_like(self.spaces["l0c"])  # for a product that is to be added

    def settle(self, start: Address) -> None:
        """Before a write that may be into L0A or L0B, but for that of a load2d or load3d."""
        if start.space in self.tiles:
            self.tiles[start.space].settle()

    def poison(self, name: str, nbytes: int) -> None:
        self.spaces[name][:nbytes].view(np.uint8).fill(NAN_BYTE)
        if name in self.tiles:
            self.tiles[name].forget()

    def element(self, size: int) -> np.dtype:
        """How L1, L0A and L0B hold an element of so many bytes."""
        return np.dtype(np.float32) if self.wide else _BITS[size]

    def view(
        self,
        start: Address,
        dtype: Any,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
    ) -> Array:
        raw = self.spaces[start.space]
        if raw.itemsize > 1:
            dtype, strides = wide_layout(dtype, strides)
        return np.ndarray(shape, dtype, raw, start.offset * raw.itemsize, strides)

    def region(self, region: Region, itemsize: int = 1) -> Array:
        """The region as unsigned integers: an axis for each loop, then one along the run."""
        start, nbytes, loops = region
        shape, strides = zip(*loops, (nbytes // itemsize, itemsize), strict=True)
        return self.view(start, _BITS[itemsize], shape, strides)

    def write(self, region: Region, values: Array) -> None:
        """Store runs of `values`, and zeros in what they leave of the region's runs."""
        target = self.region(region, values.itemsize)
        length = values.shape[-1]
        if length < target.shape[-1]:
            target[..., length:] = 0
            target = target[..., :length]
        target[...] = values
