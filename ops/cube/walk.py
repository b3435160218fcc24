"""The order in which a core takes its tiles, so that L2 still has what the cores come back to."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from npusim.isa.chip import Chip, per_cycle
from npusim.isa.spec import ceil_div

from ..loops import chunks
from .gemm import Gemm

_ROOM = 0.6  # of L2, for the operand that passes again and again; the rest is for what streams by


class Walk:
    """The inner operand's tiles pass for each tile of the outer one, a band of them at a time.

    `parts` has the cores along each axis, with a column for each split that is to be priced.
    """

    def __init__(self, chip: Chip, gemm: Gemm, parts: Any, resident: str) -> None:
        self.gemm = gemm
        self.outer, self.inner = ("b", "a") if resident == "b" else ("a", "b")
        self.band: Any = 0  # a core's inner tiles in a band; 0 for all
        self.hbm_cycles: Any = 0
        tiles = np.array([axis.tiles for axis in gemm.axes])
        units = gemm.segments_per_tile * ceil_div(gemm.length, gemm.unit) * self._along("k", tiles)
        strip = {"a": units * gemm.a_bytes, "b": units * gemm.b_bytes}
        outer, inner = (strip[role] * self._along(role, tiles) for role in (self.outer, self.inner))
        items = self._along("ab", tiles)
        rate = per_cycle(chip, chip.hbm.bandwidth)
        if (outer + inner) * items <= chip.l2.size * _ROOM:
            if gemm.must_split:  # that has to pay even if the operands are not in L2
                self.hbm_cycles = (outer + inner) * items / rate
            return
        each = np.ceil(tiles[:, None] / parts)
        room = chip.l2.size * _ROOM / self._along("ab", parts)
        band = room // (strip[self.inner] * self._along(self.inner, parts))
        passes = self._along(self.outer, each)
        plain = outer + inner * np.where(inner <= room, 1, passes)
        banded = inner + outer * np.ceil(self._along(self.inner, each) / np.maximum(band, 1))
        self.band = np.where((band > 0) & (banded < plain), band, 0)
        fetched = np.where(self.band, banded, plain) * items
        self.hbm_cycles = fetched / rate

    def _along(self, role: str, counts: Any) -> Any:
        return counts[[axis.varies == role for axis in self.gemm.axes]].prod(axis=0)

    def places(self, ranges: Sequence[range]) -> Iterator[list[int]]:
        """For a single split: the places of the tiles in those ranges, without the summed axes."""
        varies = [axis.varies for axis in self.gemm.axes]
        roles = [
            [axis for axis, own in enumerate(varies) if own == role]
            for role in ("ab", self.outer, self.inner)
        ]
        order = [axis for axes in roles for axis in axes]
        back = [order.index(axis) for axis in range(len(order))]
        items, outer, inner = (list(product(*(ranges[axis] for axis in axes))) for axes in roles)
        bands = chunks(len(inner), int(np.max(self.band)) or len(inner) or 1)
        for item, band, first in product(items, bands, outer):
            for second in inner[band.start : band.stop]:
                turn = (*item, *first, *second)
                yield [turn[position] for position in back]
