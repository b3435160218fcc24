"""The order in which a core takes its tiles, so that L2 still has what the cores come back to."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from npusim.isa.chip import Chip, per_cycle
from npusim.isa.spec import ceil_div

from .gemm import Gemm

_ROOM = 0.6  # of L2, for the operand that passes again and again; the rest is for what streams by
_NO_BAND = np.zeros(1)


class Level(NamedTuple):
    """A loop along an axis."""

    axis: int
    tiles: int = 1  # in an iteration


class Walk:
    """The inner operand's tiles pass for each tile of the outer one, a band of them at a time.

    `parts` has the cores along each axis, with a column for each split that is to be priced.
    """

    def __init__(self, chip: Chip, gemm: Gemm, parts: Any, resident: str) -> None:
        self.gemm = gemm
        self.outer, self.inner = ("b", "a") if resident == "b" else ("a", "b")
        self.band: Any = _NO_BAND  # a core's inner tiles in a band; 0 for all
        self.hbm_cycles: Any = 0
        self.outer_cycles: Any = 0  # the part of them that is for the outer operand
        tiles = [axis.tiles for axis in gemm.axes]
        units = gemm.segments_per_tile * ceil_div(gemm.length, gemm.unit) * self._along("k", tiles)
        strip = {"a": units * gemm.a_bytes, "b": units * gemm.b_bytes}
        outer, inner = (strip[role] * self._along(role, tiles) for role in (self.outer, self.inner))
        items = self._along("ab", tiles)
        rate = per_cycle(chip, chip.hbm.bandwidth)
        if (outer + inner) * items <= chip.l2.size * _ROOM:
            if gemm.must_split:  # that has to pay even if the operands are not in L2
                self.hbm_cycles = (outer + inner) * items / rate
            return
        each = np.ceil(np.array(tiles)[:, None] / parts)
        size = chip.l2.size / self._along("ab", parts)
        # Between two uses of a band come the cores' strips of the outer operand, and the results.
        cores = {role: self._along(role, parts) for role in strip}
        results = gemm.m * gemm.n * gemm.out.spec.itemsize * cores[self.outer]
        beside = size - strip[self.outer] * cores[self.outer]
        room = np.minimum(size * _ROOM, beside * strip[self.inner] / (strip[self.inner] + results))
        band = room // (strip[self.inner] * cores[self.inner])
        passes = self._along(self.outer, each)
        plain = outer + inner * np.where(inner <= room, 1, passes)
        if resident != self.outer:  # and so each strip of it is read for each inner tile
            plain = plain + outer * np.where(beside > 0, 0, self._along(self.inner, each) - 1)
        bands = np.ceil(self._along(self.inner, each) / np.maximum(band, 1))
        banded = inner + outer * bands
        self.band = np.where((band > 0) & (banded < plain), band, 0)
        fetched = np.where(self.band, banded, plain) * items
        self.hbm_cycles = fetched / rate
        self.outer_cycles = outer * np.where(self.band, bands, 1) * items / rate

    def _along(self, role: str, counts: Any) -> Any:
        return prod(
            [n for axis, n in zip(self.gemm.axes, counts, strict=True) if axis.varies == role]
        )

    def levels(self, ranges: Sequence[range]) -> list[Level]:
        """For a single split: the loops over the tiles in those ranges, but for the summed axes."""
        items, outer, inner = (
            [Level(number) for number, axis in enumerate(self.gemm.axes) if axis.varies == role]
            for role in ("ab", self.outer, self.inner)
        )
        band, sizes = int(self.band.item()), [len(ranges[level.axis]) for level in inner]
        if not 0 < band < prod(sizes):
            return [*items, *outer, *inner]
        cut = next(at for at in range(len(inner)) if prod(sizes[at + 1 :]) <= band)
        bands = Level(inner[cut].axis, band // prod(sizes[cut + 1 :]))
        return [*items, *inner[:cut], bands, *outer, *inner[cut:]]
