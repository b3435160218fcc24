"""The frame of a vector kernel: a grid of independent tiles, dealt out to the cores in order."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from itertools import cycle, islice, product
from math import prod, sqrt
from typing import Any

from npusim.isa.chip import Chip, launch_cycles
from npusim.isa.code import Code
from npusim.isa.core import Core, finished
from npusim.isa.instructions import Instruction
from npusim.isa.limits import all_within_limits
from npusim.isa.spec import ceil_div

from ..loops import DoesNotFit, balanced, chunk, like_cores, unravel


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
    period: int = 0  # if set, signatures repeat after so many places on the first axis

    def start(self, core: Core) -> Callable[..., None]:
        """Allocate a core's buffers. Returns what emits the tile at a place in the grid."""
        raise NotImplementedError

    def signature(self, *place: int) -> Hashable:
        """Equal for tiles whose instructions differ only in their GM offsets."""
        raise NotImplementedError

    def code(self, **tiling: Any) -> Code:
        total = prod(self.grid)
        each = ceil_div(total, self.cores)
        cores = ceil_div(total, each)

        def places(index: int) -> Iterator[list[int]]:
            return (unravel(tile, self.grid) for tile in chunk(total, each, index))

        def stream(index: int) -> list[Instruction]:
            core = Core(self.chip)
            emit = self.start(core)
            for place in places(index):
                emit(*place)
            return all_within_limits(finished(core))

        @cache
        def groups() -> list[list[int]]:
            kinds: dict[Hashable, int] = {}
            repeating = product(range(self.period or self.grid[0]), *map(range, self.grid[1:]))
            tiles = cycle(
                kinds.setdefault(self.signature(*place), len(kinds)) for place in repeating
            )
            return like_cores(
                tuple(islice(tiles, len(chunk(total, each, i)))) for i in range(cores)
            )

        return Code(self.name, "vector", cores, stream, groups, 0, tiling, each * self.steps)
