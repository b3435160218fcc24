"""The direct path of an epilogue: the fixpipe puts each core's rows of a tile into its UB."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from npusim.base.errors import ArgumentError
from npusim.isa.core import Core
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Fixpipe
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK

from ..loops import DoesNotFit
from .strips import Strip, StripWork

SLOTS = 2  # tiles in UB: one arrives while the other is worked on


def tile_of(store: Fixpipe) -> Strip:
    """The rows of the result that a store would write."""
    size = SIZES[store.dtype]
    if store.atomic or store.layout != "nd" or store.repeats > 1 or store.cols * size % BLOCK:
        raise DoesNotFit("the tile is not final, or not in rows of whole blocks")
    return Strip(store.dst.offset // size, store.rows, store.cols, store.dst_stride // size)


class Handover:
    def __init__(self, work: StripWork, cores: int) -> None:
        self._work, self._cores = work, cores
        self._nbytes = 0  # of a slot
        self._first = 0
        self.slot = 0

    def staged(self, store: Fixpipe, strips: Iterable[Strip]) -> Iterator[Strip]:
        """A tile's strips, one after another in the slot that is next."""
        start = self._first + self.slot * self._nbytes
        used = 0
        for strip in strips:
            pitch = strip.cols * SIZES[store.dtype]
            yield strip._replace(staged=start + used, pitch=pitch)
            used += len(self._work.share(strip, 0)) * pitch
        self._nbytes = max(self._nbytes, used)

    def allocate(self, cores: Sequence[Core]) -> None:
        """Once every tile has been staged."""
        try:
            for core in cores:
                self._first = core.alloc("ub", SLOTS * self._nbytes).offset
        except ArgumentError as error:
            raise DoesNotFit(str(error)) from None

    def moves(self, store: Fixpipe, strips: Iterable[Strip]) -> Iterator[Fixpipe]:
        tile = tile_of(store)
        for strip in strips:
            row, col = divmod(strip.offset - tile.offset, max(tile.stride, tile.cols))
            for core in range(self._cores):
                if rows := self._work.share(strip, core):
                    yield replace(
                        store,
                        dst=Address("ub", strip.staged),
                        src=store.src + (row + rows.start) * store.src_stride + col * 4,
                        rows=len(rows),
                        cols=strip.cols,
                        dst_stride=strip.pitch,
                        vector_core=core,
                    )

    def advance(self) -> None:
        self.slot = (self.slot + 1) % SLOTS
