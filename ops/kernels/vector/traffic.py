"""A kernel that reads and writes tensors whole, and computes nothing."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from npusim.isa.chip import Chip, buffer_size
from npusim.isa.code import Code
from npusim.isa.core import Core, Queue, finished, repeat
from npusim.isa.instructions import Barrier, Vdup
from npusim.isa.memory import Address
from npusim.isa.plan import Plan
from npusim.isa.spec import BLOCK, ceil_div, round_up
from npusim.isa.stream import Item

from ..legalise import legalised
from ..loops import chunk, strided_copy
from ..strides import Sizes

_MOST_TILE = 32 * 1024  # bytes; longer bursts gain nothing


@dataclass(frozen=True)
class TrafficPlan(Plan):
    """The tensors are in0, in1 ... and out0, out1 ..., of so many bytes. It writes zeros."""

    chip: Chip
    reads: Sizes
    writes: Sizes

    @property
    def tile(self) -> int:
        return min(_MOST_TILE, buffer_size(self.chip, "ub") // 4 // BLOCK * BLOCK)

    @property
    def cores(self) -> int:
        return min(self.chip.vector.cores, ceil_div(max((1, *self.reads, *self.writes)), self.tile))

    def shares(self, core: int) -> dict[str, range]:
        sizes = {f"in{at}": n for at, n in enumerate(self.reads)}
        sizes |= {f"out{at}": n for at, n in enumerate(self.writes)}
        cores = self.cores
        return {t: chunk(n, round_up(ceil_div(n, cores), BLOCK), core) for t, n in sizes.items()}

    def items(self, core: int) -> list[Item]:
        own = Core(self.chip)
        load = partial(_load, own, own.queue("ub", self.tile, "mte2", "vector"))
        store = partial(_store, own, own.queue("ub", self.tile, "vector", "mte3"))
        for tensor, share in self.shares(core).items():
            _in_tiles(own, tensor, share, self.tile, load if tensor.startswith("in") else store)
        return legalised(finished(own), self.chip) or [Barrier()]

    def signatures(self) -> Sequence[Hashable]:
        return [tuple(map(len, self.shares(core).values())) for core in range(self.cores)]


def traffic(name: str, chip: Chip, reads: Sizes, writes: Sizes) -> Code:
    plan = TrafficPlan(chip, reads, writes)
    tiles = sum(ceil_div(len(share), plan.tile) for share in plan.shares(0).values())
    return Code(name, "vector", plan.cores, plan, tiles=tiles)


def _in_tiles(
    core: Core, tensor: str, share: range, tile: int, move: Callable[[Address, int], None]
) -> None:
    whole, rest = divmod(len(share), tile)
    start = Address(tensor, share.start)
    repeat(core, whole, {tensor: tile}, lambda number: move(start + number * tile, tile))
    if rest:
        move(start + whole * tile, rest)


def _load(core: Core, queue: Queue, source: Address, nbytes: int) -> None:
    with queue.write() as buffer:
        strided_copy(core, buffer, source, nbytes, ())
    queue.pop()
    queue.free()


def _store(core: Core, queue: Queue, target: Address, nbytes: int) -> None:
    with queue.write() as buffer:
        core.emit(Vdup(buffer, 0.0, "float32", ceil_div(nbytes, BLOCK)))
    with queue.read() as buffer:
        strided_copy(core, target, buffer, nbytes, ())
