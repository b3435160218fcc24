"""The frame of a vector kernel: a grid of independent tiles, dealt out to the cores in order."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import chain, product
from math import prod, sqrt
from typing import Any

from npusim.isa.chip import Chip, launch_cycles
from npusim.isa.code import Code
from npusim.isa.core import Core, finished, repeat
from npusim.isa.instructions import Instruction
from npusim.isa.limits import within_limits
from npusim.isa.operands import values_of
from npusim.isa.spec import ceil_div, round_up
from npusim.isa.stream import Item

from ..loops import DoesNotFit, balanced, chunk, chunks, like_cores, unravel
from .planes import Planes

_WHOLE_TURNS = 50  # rounding up to a whole one then lengthens a share by 2% at most


def worthwhile_cores(chip: Chip, cycles: float) -> int:
    """How many cores finish one core's `cycles` of work soonest, given that each costs a launch."""
    each = launch_cycles(chip, "vector", 2) - launch_cycles(chip, "vector", 1)
    return max(1, min(chip.vector.cores, round(sqrt(cycles / max(each, 1)))))


def transfer_cycles(chip: Chip, loaded: float, stored: float) -> float:
    return max(loaded / chip.gm_to_ub.rate, stored / chip.ub_to_gm.rate)


def overlap_bytes(chip: Chip, per_core: float) -> float:
    """A tile small enough that loads overlap stores, and large enough to pay for its start-up."""
    return max(per_core / 3, 1.5 * chip.gm_to_ub.startup * chip.gm_to_ub.rate)


def fit_ub(
    name: str, chip: Chip, sizes: Sequence[int], footprint: Callable[[Sequence[int], int], int]
) -> tuple[list[int], int]:
    """Shrink tile sizes, first to last, until `footprint(sizes, queue depth)` fits in UB."""
    least = [1] * len(sizes)
    depth = 2 if footprint(least, 2) <= chip.ub.size else 1
    if footprint(least, depth) > chip.ub.size:
        raise DoesNotFit(f"{name} needs a ub.size of {footprint(least, 1)}, not {chip.ub.size}")
    tile = list(sizes)
    for axis, total in enumerate(sizes):
        while tile[axis] > 1 and footprint(tile, depth) > chip.ub.size:
            tile[axis] = balanced(total, tile[axis] * 3 // 4)
    return tile, depth


class TiledKernel:
    name: str
    chip: Chip
    grid: Sequence[int]  # tiles along each axis
    cores: int
    steps: int = 1  # loads in a tile
    tensors: Sequence[Planes]  # the first axis counts their planes

    def start(self, core: Core) -> Callable[..., None]:
        """Allocate a core's buffers. Returns what emits the tile at a place in the grid."""
        raise NotImplementedError

    def signature(self, *place: int) -> Hashable:
        """Equal for tiles whose instructions differ only in their GM offsets."""
        raise NotImplementedError

    @property
    def period(self) -> int:
        """The planes after which the tiles repeat, further on in GM."""
        return max(tensor.period for tensor in self.tensors)

    def period_bytes(self) -> dict[str, int]:
        return {tensor.name: tensor.distance(self.period) for tensor in self.tensors}

    def code(self, **tiling: Any) -> Code:
        total, turn = prod(self.grid), self.period * prod(self.grid[1:])
        each = ceil_div(total, self.cores)
        if each >= _WHOLE_TURNS * turn:  # so that all cores start alike
            each = round_up(each, turn)
        cores = ceil_div(total, each)

        cut: dict[Hashable, list[Instruction]] = {}  # like tiles do the same on the chip

        def within(x: Instruction) -> list[Instruction]:
            if x.reaches_gm:
                return within_limits(x)
            key = values_of(x.mnemonic)(x)
            return cut.get(key) or cut.setdefault(key, within_limits(x))

        def items_of(index: int) -> list[Item]:
            core, tiles = Core(self.chip), chunk(total, each, index)
            emit = self.start(core)

            def emit_turn(number: int) -> None:
                start = len(core.stream)
                for tile in tiles[number * turn : (number + 1) * turn]:
                    emit(*unravel(tile, self.grid))
                core.stream[start:] = chain.from_iterable(map(within, core.stream[start:]))

            repeat(core, len(tiles) // turn, self.period_bytes(), emit_turn)
            emit_turn(len(tiles) // turn)
            return finished(core)

        @cache
        def groups() -> list[list[int]]:
            kinds: dict[Hashable, int] = {}
            places = product(range(self.period), *map(range, self.grid[1:]))
            tiles = [kinds.setdefault(self.signature(*place), len(kinds)) for place in places] * 2
            shares = chunks(total, each)
            return like_cores(
                (len(own), *tiles[own.start % turn :][: min(len(own), turn)]) for own in shares
            )

        return Code(
            self.name, "vector", cores, items_of, groups, tiling=tiling, tiles=each * self.steps
        )
