"""The frame of a vector kernel: a grid of independent tiles, dealt out to the cores in order."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod, sqrt
from typing import Any, NamedTuple, cast

from npusim.base.frozen import ByArguments
from npusim.isa.chip import Chip, launch_cycles
from npusim.isa.code import Code
from npusim.isa.core import Core, finished, repeat
from npusim.isa.instructions import Instruction
from npusim.isa.plan import Plan
from npusim.isa.spec import ceil_div, round_up
from npusim.isa.stream import Item, Offsets, shifted

from ..legalise import legalised
from ..loops import DoesNotFit, balanced, chunk, chunks, unravel
from .planes import Planes

_WHOLE_PERIODS = 50  # rounding up to a whole one then lengthens a share by 2% at most


def worthwhile_cores(chip: Chip, cycles: float) -> int:
    """How many cores finish one core's `cycles` of work soonest, given that each costs a launch."""
    each = launch_cycles(chip, "vector", 2) - launch_cycles(chip, "vector", 1)
    return max(1, min(chip.vector.cores, round(sqrt(cycles / max(each, 1)))))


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


class TiledKernel(ByArguments):
    name: str
    chip: Chip
    grid: Sequence[int]  # tiles along each axis
    cores: int
    scratch = 0  # bytes of UB that it leaves to the pass for the chip's limits
    steps: int = 1  # loads in a tile
    tensors: Sequence[Planes]  # the first axis counts their planes

    def start(self, core: Core) -> Callable[..., None]:
        """Allocate a core's buffers. Returns what emits the tile at a place in the grid."""
        raise NotImplementedError

    def signature(self, *place: int) -> Hashable:
        """Equal for tiles whose instructions differ only in their GM offsets."""
        raise NotImplementedError

    def corners(self, *place: int) -> Offsets:
        """Where the tile lies in each tensor. Only the distance to an equivalent tile counts."""
        raise NotImplementedError

    @property
    def period(self) -> int:
        """The planes after which the tiles repeat, further on in GM."""
        return max(tensor.period for tensor in self.tensors)

    def period_bytes(self) -> dict[str, int]:
        return {tensor.name: tensor.distance(self.period) for tensor in self.tensors}

    def code(self, **tiling: Any) -> Code:
        total, period = prod(self.grid), self.period * prod(self.grid[1:])
        each = ceil_div(total, self.cores)
        if each >= _WHOLE_PERIODS * period:  # so that all cores start alike
            each = round_up(each, period)
        plan, cores = GridPlan(self, each), ceil_div(total, each)
        return Code(self.name, "vector", cores, plan, tiling=tiling, tiles=each * self.steps)


class _Emitted(NamedTuple):
    """A tile."""

    items: Sequence[Item]
    corners: Offsets
    uses: Sequence[tuple[int, int]]  # the buffers that it pushes and frees, by queue


@dataclass(frozen=True)
class GridPlan(Plan):
    kernel: TiledKernel
    each: int  # tiles of a core

    @property
    def _period(self) -> int:
        """The tiles after which they repeat, further on in GM."""
        return self.kernel.period * prod(self.kernel.grid[1:])

    def items(self, core: int) -> list[Item]:
        kernel, period = self.kernel, self._period
        own, tiles = Core(kernel.chip), chunk(prod(kernel.grid), self.each, core)
        emit = kernel.start(own)

        def emit_period(number: int) -> None:
            for tile in tiles[number * period : (number + 1) * period]:
                self._add(own, emit, unravel(tile, kernel.grid))

        repeat(own, len(tiles) // period, kernel.period_bytes(), emit_period)
        emit_period(len(tiles) // period)
        return finished(own)

    @cached_property
    def _emitted(self) -> dict[Hashable, "_Emitted"]:
        return {}

    def _add(self, core: Core, emit: Callable[..., None], place: Sequence[int]) -> None:
        """Equivalent tiles that find the queues in one state are emitted once."""
        kernel, queues, start = self.kernel, core._queues, len(core.stream)
        key = kernel.signature(*place), *(queue.phase for queue in queues)
        corners, counts = kernel.corners(*place), [(q.pushed, q.freed) for q in queues]
        if key not in self._emitted:
            emit(*place)
            items = legalised(core.stream[start:], kernel.chip, kernel.scratch)
            uses = [(q.pushed - a, q.freed - b) for q, (a, b) in zip(queues, counts, strict=True)]
            self._emitted[key] = _Emitted(items, corners, uses)
        first = self._emitted[key]
        for queue, (pushed, freed), more in zip(queues, counts, first.uses, strict=True):
            queue.pushed, queue.freed = pushed + more[0], freed + more[1]
        distance = {name: at - first.corners[name] for name, at in corners.items()}
        core.stream[start:] = cast(list[Instruction], shifted(first.items, distance))

    def signatures(self) -> Sequence[Hashable]:
        kernel, period, kinds = self.kernel, self._period, dict[Hashable, int]()
        places = product(range(kernel.period), *map(range, kernel.grid[1:]))
        tiles = [kinds.setdefault(kernel.signature(*place), len(kinds)) for place in places] * 2
        return [
            (len(own), *tiles[own.start % period :][: min(len(own), period)])
            for own in chunks(prod(kernel.grid), self.each)
        ]
