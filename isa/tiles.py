"""L0A and L0B keep what was loaded as matrices, which is how an mmad wants them.

Laying a tile out in fractals, only to gather it again, takes half as long as multiplying it. So the
bytes are written only when something needs them as bytes.
"""

from collections.abc import Callable, Hashable

import numpy as np

from .dtypes import Array
from .spec import BLOCK

_MOST_ROOMS = 64


class Tiles:
    """A tile is a matrix of elements. It stands for [column block][row][C0]."""

    def __init__(self, raw: Array) -> None:
        self._raw, self._block = raw, np.dtype(f"V{BLOCK * raw.itemsize}")
        self._pending: dict[tuple[int, int], Array] = {}  # by first byte and size, oldest first
        self._newest: Array | None = None
        self._rooms: dict[Hashable, Array] = {}

    def room(self, place: tuple[int, int], element: np.dtype, size: int) -> Array:
        """For the elements of the tiles that are put there, as fresh memory is slow."""
        key = place, element, size
        if key not in self._rooms:
            if len(self._rooms) >= _MOST_ROOMS:
                self._rooms.clear()
            self._rooms[key] = np.empty(size, element)
        return self._rooms[key]

    def put(self, place: tuple[int, int], tile: Array) -> None:
        self._pending.pop(place, None)
        self._pending[place] = self._newest = tile

    def reader(
        self, offset: int, rows: int, blocks: int, element: np.dtype, used: tuple[int, int]
    ) -> Callable[[], Array]:
        """Gets the `used` rows and columns of a tile. A load puts the same array each time."""
        tile = part = np.empty(0)

        def read() -> Array:
            nonlocal tile, part
            if tile is not self._newest:
                tile = self._get(offset, rows, blocks, element)
                part = tile[: used[0], : used[1]]
            return part

        return read

    def _get(self, offset: int, rows: int, blocks: int, element: np.dtype) -> Array:
        size = rows * blocks * BLOCK
        for (start, nbytes), tile in reversed(self._pending.items()):
            if start < offset + size and offset < start + nbytes:
                if (start, nbytes, len(tile), tile.dtype) == (offset, size, rows, element):
                    return tile
                break
        self.settle()
        return self._blocks(offset, rows, blocks).copy().view(element)

    def settle(self) -> None:
        """Write the bytes."""
        for (offset, _), tile in self._pending.items():
            blocks = np.ascontiguousarray(tile).view(self._block)
            self._blocks(offset, *blocks.shape)[...] = blocks
        self.forget()

    def forget(self) -> None:
        self._pending.clear()
        self._newest = None

    def _blocks(self, offset: int, rows: int, blocks: int) -> Array:
        return np.ndarray((blocks, rows), self._block, self._raw[offset:]).T
