"""Sorting rows: blocks are sorted in UB, and then merged two or four at a time.

No address depends on the data. The blocks go through a bitonic network, in which an exchange is a
merge of two blocks that is then cut in half.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.core import Core, finished, repeat
from npusim.isa.instructions import Vmerge, Vsort
from npusim.isa.instructions.sort import LONGEST_LIST, MOST_LISTS, PAIR, SORTED_AT_ONCE
from npusim.isa.memory import Address
from npusim.isa.plan import Plan
from npusim.isa.spec import BLOCK, ceil_div, round_up
from npusim.isa.stream import Item

from ..compiler.emit import Emitter
from ..legalise import legalised
from ..loops import chunks, strided_copy
from .tiled import worthwhile_cores

_MERGE_BYTES = 8 * PAIR  # of UB for each pair of a block: two blocks in and two out, held twice
_SIGN = -(2**31)


class Blocks(NamedTuple):
    """A row is padded to `per_row` blocks of `length`, and the first `kept` of each are needed."""

    per_row: int
    length: int
    kept: int
    together: int  # rows in a tile, if a row is one block


class _Round(NamedTuple):
    """Of merges, each of `lists`. Only the first `kept` of each list's `length` pairs take part."""

    lists_in: int
    length: int
    kept: int
    lists: int


def longest_block(chip: Chip) -> int:
    """0 on a chip that lacks the instructions, or the room."""
    runs = min(chip.ub.size // _MERGE_BYTES, LONGEST_LIST) // SORTED_AT_ONCE
    lengths = (n * SORTED_AT_ONCE for n in range(runs, 0, -1) if _merges(n) is not None)
    return next(lengths, 0) * chip.has("full_vector")


def _merges(runs: int) -> list[int] | None:
    """How many lists each round merges, to make one of so many. None if some would be ragged."""
    rounds: list[int] = []
    for lists in (4, 3, 2):
        while runs % lists == 0:
            runs, rounds = runs // lists, [*rounds, lists]
    return rounds if runs == 1 else None


def blocks_for(chip: Chip, rows: int, length: int, wanted: int) -> Blocks:
    """For the first `wanted` elements of each row."""
    most = longest_block(chip)
    count = 1 << (ceil_div(length, most) - 1).bit_length()
    runs = ceil_div(length, count * SORTED_AT_ONCE)
    while _merges(runs) is None:
        runs += 1
    size = runs * SORTED_AT_ONCE
    together = min(most // size, ceil_div(rows, chip.vector.cores)) if count == 1 else 1
    return Blocks(count, size, min(round_up(wanted, BLOCK // PAIR), size), together)


@dataclass(frozen=True)
class _Pass(Plan):
    """A grid of tiles over two axes."""

    chip: Chip
    grid: tuple[int, int]

    def places(self) -> dict[str, tuple[int, int, int]]:
        """For each tensor, the first tile's offset and the bytes to the next along each axis."""
        raise NotImplementedError

    def start(self, core: Core) -> Callable[..., None]:
        """Allocate a core's buffers. Returns what emits a tile, given its address in each."""
        raise NotImplementedError

    def pairs(self) -> int:
        """That a tile sorts or merges, all rounds counted."""
        raise NotImplementedError

    @property
    def _shares(self) -> list[tuple[range, range]]:
        each = self.pairs() / self.chip.vector.sort_elements + self.chip.gm_to_ub.startup
        (outer, inner), cores = self.grid, worthwhile_cores(self.chip, prod(self.grid) * each)
        sizes = (
            (ceil_div(outer, parts), ceil_div(inner, cores // parts))
            for parts in range(1, cores + 1)
        )
        down, across = min(sizes, key=prod)
        return list(product(chunks(outer, down), chunks(inner, across)))

    def items(self, core: int) -> list[Item]:
        own, (outer, inner), places = Core(self.chip), self._shares[core], self.places()
        emit = self.start(own)

        def tile(i: int, j: int) -> None:
            at = {n: first + outer[i] * a + inner[j] * b for n, (first, a, b) in places.items()}
            emit(**{name: Address(name, offset) for name, offset in at.items()})

        down, across = ({name: place[axis] for name, place in places.items()} for axis in (1, 2))
        repeat(own, len(outer), down, lambda i: repeat(own, len(inner), across, partial(tile, i)))
        return legalised(finished(own), self.chip)

    def signatures(self) -> Sequence[Hashable]:
        return [tuple(map(len, share)) for share in self._shares]

    def code(self, name: str) -> Code:
        tiles = prod(map(len, self._shares[0]))
        return Code(name, "vector", len(self._shares), self, tiles=tiles)


@dataclass(frozen=True)
class _SortBlocks(_Pass):
    blocks: Blocks
    negates: bool

    def places(self) -> dict[str, tuple[int, int, int]]:
        count, length, kept, together = self.blocks
        scores, pairs = together * length * 4, together * kept * PAIR
        return {
            "scores": (0, count * scores, scores),
            "index": (0, 0, length * 4),
            "dst": (0, count * pairs, pairs),
        }

    @property
    def _rounds(self) -> list[_Round]:
        found, run = [], SORTED_AT_ONCE
        count = self.blocks.together * self.blocks.length // run
        for lists in _merges(self.blocks.length // SORTED_AT_ONCE) or []:
            kept = self.blocks.kept if 2 * self.blocks.kept <= run else run
            found.append(_Round(count, run, kept, lists))
            count, run = count // lists, kept * lists
        return found

    def pairs(self) -> int:
        merged = sum(own.lists_in * own.kept for own in self._rounds)
        return self.blocks.together * self.blocks.length + merged

    def start(self, core: Core) -> Callable[..., None]:
        _, length, kept, together = self.blocks
        size, rounds = together * length, self._rounds
        moves = len(rounds) + sum(own.kept < own.length for own in rounds)
        pitch = rounds[-1].kept * rounds[-1].lists if rounds else length
        loads = core.queue("ub", size * PAIR, "mte2", "vector")
        stores = core.queue("ub", size * PAIR, "vector", "mte3")
        spare = core.alloc("ub", size * PAIR)

        def emit(scores: Address, index: Address, dst: Address) -> None:
            with loads.write() as buffer:
                strided_copy(core, buffer, scores, size * 4, ())
                rows = ((together, length * 4, 0),)
                strided_copy(core, buffer + size * 4, index, length * 4, rows)
            with loads.read() as buffer, stores.write() as result:
                if self.negates:  # by the sign bit, so that a NaN changes ends too
                    loops = [(size * 4 // BLOCK, (BLOCK, BLOCK))]
                    flip = Emitter(self.chip).arithmetic(
                        "adds", "int32", [buffer] * 2, loops, _SIGN
                    )
                    core.stream += flip
                here, there = (spare, result) if moves % 2 else (result, spare)
                core.emit(Vsort(here, buffer, buffer + size * 4, size // SORTED_AT_ONCE))
                for count, run, first, lists in rounds:
                    if first < run:
                        heads = [(first * PAIR // BLOCK, (BLOCK, BLOCK))]
                        heads.append((count, (first * PAIR, run * PAIR)))
                        core.stream += Emitter(self.chip).copy(there, here, heads)
                        here, there = there, here
                    core.emit(Vmerge(there, here, first, lists, count // lists))
                    here, there = there, here
            with stores.read() as result:
                rows = ((together, kept * PAIR, pitch * PAIR),)
                strided_copy(core, dst, result, kept * PAIR, rows)

        return emit


@dataclass(frozen=True)
class _KeepFirst(_Pass):
    """Of each `lists` blocks, the first `length` pairs."""

    length: int
    lists: int

    def places(self) -> dict[str, tuple[int, int, int]]:
        return {"src": (0, self.pairs() * PAIR, 0), "dst": (0, self.length * PAIR, 0)}

    def pairs(self) -> int:
        return self.lists * self.length

    def start(self, core: Core) -> Callable[..., None]:
        nbytes = self.pairs() * PAIR
        loads = core.queue("ub", nbytes, "mte2", "vector")
        stores = core.queue("ub", nbytes, "vector", "mte3")

        def emit(src: Address, dst: Address) -> None:
            with loads.write() as buffer:
                strided_copy(core, buffer, src, nbytes, ())
            with loads.read() as buffer, stores.write() as merged:
                core.emit(Vmerge(merged, buffer, self.length, self.lists))
            with stores.read() as merged:
                strided_copy(core, dst, merged, self.length * PAIR, ())

        return emit


@dataclass(frozen=True)
class _Exchange(_Pass):
    """Between the halves of each group of blocks: with the one so far on, or the mirrored one."""

    length: int
    mirrors: bool

    def places(self) -> dict[str, tuple[int, int, int]]:
        block = self.length * PAIR
        group = 2 * self.grid[1] * block
        low = 0, group, block
        high = (group - block, group, -block) if self.mirrors else (group // 2, group, block)
        return {"src": low, "dst": low, "src_high": high, "dst_high": high}

    def pairs(self) -> int:
        return 2 * self.length

    def start(self, core: Core) -> Callable[..., None]:
        block = self.length * PAIR
        loads = core.queue("ub", 2 * block, "mte2", "vector")
        stores = core.queue("ub", 2 * block, "vector", "mte3")

        def emit(src: Address, dst: Address, src_high: Address, dst_high: Address) -> None:
            with loads.write() as buffer:
                strided_copy(core, buffer, src, block, ())
                strided_copy(core, buffer + block, src_high, block, ())
            with loads.read() as buffer, stores.write() as merged:
                core.emit(Vmerge(merged, buffer, self.length, 2))
            with stores.read() as merged:
                strided_copy(core, dst, merged, block, ())
                strided_copy(core, dst_high, merged + block, block, ())

        return emit


def sort_blocks(name: str, chip: Chip, rows: int, blocks: Blocks, negates: bool) -> Code:
    """From "scores" and one row of "index" to the pairs in "dst". `rows` are whole tiles."""
    return _SortBlocks(chip, (rows // blocks.together, blocks.per_row), blocks, negates).code(name)


def merge_passes(name: str, chip: Chip, rows: int, blocks: Blocks, wanted: int) -> Iterator[Code]:
    """Each goes from the tensors named "src..." to those named "dst..."."""
    count, length, kept, _ = blocks
    if wanted <= kept:
        most = MOST_LISTS if 2 * kept <= longest_block(chip) else 2
        while count > 1:
            lists = min(count, most)
            count //= lists
            yield _KeepFirst(chip, (rows * count, 1), kept, lists).code(name)
        return
    for level in range(count.bit_length() - 1):
        for reach in (2**step for step in range(level, -1, -1)):
            grid = rows * count // (2 * reach), reach
            yield _Exchange(chip, grid, length, mirrors=reach == 2**level).code(name)
