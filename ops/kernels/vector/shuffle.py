"""Moving elements within short rows: a tile of whole rows is loaded, and gathered from in UB.

A table holds the offset in UB of each element of a tile of the result. Every tile uses it again.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.core import Core, finished, repeat
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions.shuffle import Vgather
from npusim.isa.instructions.vector import MAX_REPEATS, VECTOR
from npusim.isa.memory import Address
from npusim.isa.plan import Plan
from npusim.isa.spec import BLOCK, ceil_div, round_up
from npusim.isa.stream import Item

from ..compiler.emit import Emitter
from ..legalise import legalised
from ..loops import balanced, chunks, strided_copy
from .tiled import worthwhile_cores

_MOST_ELEMENTS = MAX_REPEATS * VECTOR // 4  # whose offsets one instruction takes
_LEAST_TILES = 4  # of a core, for loads, gathers and stores to overlap


class Rows(NamedTuple):
    """Where a tensor's rows lie, in bytes. With a `pitch` of 0, one row stands for all."""

    start: int
    pitch: int
    span: int

    def nbytes(self, rows: int) -> int:
        return (rows - 1) * self.pitch + self.span

    def room(self, rows: int) -> int:
        return round_up(self.nbytes(rows), BLOCK)


class Index(NamedTuple):
    """Data that add to the offsets: each picks one of `size` places, `stride` bytes apart."""

    rows: Rows
    dtype: str
    size: int
    stride: int
    spreads: bool  # whether a second table says which index each element of the result has


class Shuffle(NamedTuple):
    """`height` rows of `width` elements, of 2 or 4 bytes each."""

    dtype: str
    height: int
    width: int
    sources: tuple[Rows, ...]
    picks: Index | None = None

    @property
    def is_resident(self) -> bool:
        """Whether the sources are loaded just once."""
        return not any(source.pitch for source in self.sources)

    def slots(self, rows: int) -> list[int]:
        """Where each source starts in a tile's buffer, and where the last ends."""
        return [0, *accumulate(source.room(rows) for source in self.sources)]

    def footprint(self, rows: int) -> int:
        table = round_up(rows * self.width * 4, BLOCK)
        stored = round_up(rows * self.width * SIZES[self.dtype], BLOCK)
        nbytes = self.slots(rows)[-1] * (1 if self.is_resident else 2) + 2 * stored + table
        if picks := self.picks:
            nbytes += 2 * picks.rows.room(rows) + 2 * self.words(rows) + table * picks.spreads
        return nbytes

    def words(self, rows: int) -> int:
        """The bytes that hold a tile's indices, or its offsets, as int32."""
        assert self.picks
        indices = self.picks.rows.nbytes(rows) // SIZES[self.picks.dtype]
        return round_up(max(indices, rows * self.width) * 4, BLOCK)

    def fits(self, chip: Chip, rows: int = 1) -> bool:
        small = rows * self.width <= _MOST_ELEMENTS and self.footprint(rows) <= chip.ub.size
        return small and chip.has("full_vector")


@dataclass(frozen=True)
class ShufflePlan(Plan):
    """From "src0", "src1" and so on to "dst", by the tables "offsets" and "spread" and "index"."""

    chip: Chip
    shuffle: Shuffle

    @cached_property
    def _row_cycles(self) -> float:
        chip, own = self.chip, self.shuffle
        loaded = sum(source.pitch for source in own.sources)
        gathered = own.width * SIZES[own.dtype]
        if own.picks:
            loaded += own.picks.rows.pitch
            gathered += own.width * 4 * own.picks.spreads
        return max(loaded / chip.gm_to_ub.rate, gathered / VECTOR * chip.vector.gather_cycles)

    @cached_property
    def _shares(self) -> list[range]:
        count = self.shuffle.height
        return chunks(count, ceil_div(count, worthwhile_cores(self.chip, count * self._row_cycles)))

    @cached_property
    def together(self) -> int:
        """The rows of a tile."""
        each = len(self._shares[0])
        worth_a_start = int(2 * self.chip.gm_to_ub.startup / self._row_cycles)
        rows = min(max(ceil_div(each, _LEAST_TILES), worth_a_start), each, _MOST_ELEMENTS)
        while rows > 1 and not self.shuffle.fits(self.chip, rows):
            rows = rows * 7 // 8
        return balanced(each, rows)

    def code(self, name: str) -> Code:
        tiles = ceil_div(len(self._shares[0]), self.together)
        tiling = {"rows": self.together}
        return Code(name, "vector", len(self._shares), self, tiling=tiling, tiles=tiles)

    def signatures(self) -> Sequence[Hashable]:
        return list(map(len, self._shares))

    def items(self, core: int) -> list[Item]:
        own, share, together = Core(self.chip), self._shares[core], self.together
        emit, (tiles, rest) = self._start(own), divmod(len(share), together)
        steps = {name: together * rows.pitch for name, rows in self._tensors.items()}
        repeat(own, tiles, steps, lambda tile: emit(share[tile * together], together))
        if rest:
            emit(share[-rest], rest)
        return legalised(finished(own), self.chip)

    @cached_property
    def _tensors(self) -> dict[str, Rows]:
        own = self.shuffle
        row = own.width * SIZES[own.dtype]
        found = {f"src{number}": source for number, source in enumerate(own.sources)}
        return found | {"dst": Rows(0, row, row)} | ({"index": own.picks.rows} if own.picks else {})

    def _start(self, core: Core) -> Callable[[int, int], None]:
        """Allocate a core's buffers, and load what stays. Returns what emits some rows."""
        own, together, picks = self.shuffle, self.together, self.shuffle.picks
        slots, table, size = own.slots(together), together * own.width * 4, SIZES[own.dtype]
        tables = ["offsets", *["spread"] * bool(picks and picks.spreads)]
        *table_at, resident_at = (n * round_up(table, BLOCK) for n in range(len(tables) + 1))
        index_at = 0 if own.is_resident else slots[-1]
        kept = core.queue("ub", resident_at + slots[-1] * own.is_resident, "mte2", "vector", 1)
        streamed = index_at + (picks.rows.room(together) if picks else 0)
        loads = core.queue("ub", streamed, "mte2", "vector") if streamed else None
        stores = core.queue("ub", together * own.width * size, "vector", "mte3")
        spare = [core.alloc("ub", own.words(together)) for _ in range(2 if picks else 0)]

        def at(name: str, first: int) -> Address:
            return Address(name, self._tensors[name].start + first * self._tensors[name].pitch)

        def load_sources(buffer: Address, first: int, rows: int) -> None:
            for number, (source, slot) in enumerate(zip(own.sources, slots, strict=False)):
                start = at(f"src{number}", first)
                strided_copy(core, buffer + slot, start, source.nbytes(rows), ())

        with kept.write() as buffer:
            for name, offset in zip(tables, table_at, strict=True):
                strided_copy(core, buffer + offset, Address(name, 0), table, ())
            if own.is_resident:
                load_sources(buffer + resident_at, 0, 1)
        lasting = kept.pop()

        def emit(first: int, rows: int) -> None:
            sources, offsets, count = lasting + resident_at, lasting, rows * own.width
            if loads:
                with loads.write() as buffer:
                    if not own.is_resident:
                        load_sources(buffer, first, rows)
                    if picks:
                        nbytes = picks.rows.nbytes(rows)
                        strided_copy(core, buffer + index_at, at("index", first), nbytes, ())
                loaded = loads.pop()
                sources = sources if own.is_resident else loaded
                if picks:
                    starts = [lasting + offset for offset in table_at]
                    offsets = self._add_picks(core, rows, loaded + index_at, starts, spare)
            length = self._clear_gaps(core, sources, rows) // size
            with stores.write() as result:
                core.emit(Vgather(result, sources, offsets, own.dtype, count, length, offsets=True))
            if loads:
                loads.free()
            with stores.read() as result:
                strided_copy(core, at("dst", first), result, count * size, ())

        return emit

    def _clear_gaps(self, core: Core, buffer: Address, rows: int) -> int:
        """A short last tile leaves some between its sources. Returns the bytes that they span."""
        *others, last = self.shuffle.sources
        slots = self.shuffle.slots(self.together)
        for source, slot in zip(others, slots, strict=False):
            if gap := source.room(self.together) - source.room(rows):
                start, blocks = buffer + (slot + source.room(rows)), [(gap // BLOCK, (BLOCK,))]
                core.stream += Emitter(self.chip).fill(start, 0, "float32", blocks)
        return slots[-2] + last.nbytes(rows)

    def _add_picks(
        self, core: Core, rows: int, index: Address, tables: list[Address], spare: list[Address]
    ) -> Address:
        """The table's offsets, with those that the indices pick."""
        picks, emit, (first, second) = self.shuffle.picks, Emitter(self.chip), spare
        assert picks
        indices, count = picks.rows.nbytes(rows) // SIZES[picks.dtype], rows * self.shuffle.width

        def apply(op: str, words: int, *operands: Address, scalar: int | None = None) -> None:
            loops = [(ceil_div(words * 4, BLOCK), (BLOCK,) * len(operands))]
            core.stream += emit.arithmetic(op, "int32", operands, loops, scalar)

        if picks.dtype != "int32":
            core.stream += emit.cast(first, index, "int32", picks.dtype, indices)
            index = first
        apply("shr", indices, second, index, scalar=31)  # a negative one counts from the end
        apply("muls", indices, second, second, scalar=-picks.size)
        apply("add", indices, first, index, second)
        apply("muls", indices, first, first, scalar=picks.stride)
        if picks.spreads:
            core.emit(Vgather(second, first, tables[1], "int32", count, indices, offsets=True))
        apply("add", count, second, second if picks.spreads else first, tables[0])
        return second
