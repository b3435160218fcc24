"""A kernel that reads and writes tensors whole, and computes nothing."""

from collections.abc import Callable
from functools import lru_cache, partial

from npusim.isa.chip import Chip, buffer_size
from npusim.isa.code import Code
from npusim.isa.core import Core, Queue, finished, repeat
from npusim.isa.instructions import Barrier, Vdup
from npusim.isa.limits import within_limits
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, ceil_div, round_up
from npusim.isa.stream import Item

from ..loops import chunk, like_cores, strided_copy
from ..strides import Sizes

_MOST_TILE = 32 * 1024  # bytes; longer bursts gain nothing


@lru_cache(maxsize=128)
def traffic(name: str, chip: Chip, reads: Sizes, writes: Sizes) -> Code:
    """The tensors are in0, in1 ... and out0, out1 ..., of so many bytes. It writes zeros."""
    tile = min(_MOST_TILE, buffer_size(chip, "ub") // 4 // BLOCK * BLOCK)
    sizes = {f"in{at}": n for at, n in enumerate(reads)}
    sizes |= {f"out{at}": n for at, n in enumerate(writes)}
    cores = min(chip.vector.cores, ceil_div(max(sizes.values(), default=0), tile)) or 1

    def shares(index: int) -> dict[str, range]:
        return {t: chunk(n, round_up(ceil_div(n, cores), BLOCK), index) for t, n in sizes.items()}

    def items_of(index: int) -> list[Item]:
        core = Core(chip)
        loads = core.queue("ub", tile, "mte2", "vector")
        stores = core.queue("ub", tile, "vector", "mte3")
        for tensor, share in shares(index).items():
            move = (
                partial(_load, core, loads) if tensor[0] == "i" else partial(_store, core, stores)
            )
            _in_tiles(core, tensor, share, tile, move)
        return finished(core) or [Barrier()]

    def groups() -> list[list[int]]:
        return like_cores(tuple(map(len, shares(index).values())) for index in range(cores))

    tiles = sum(ceil_div(len(share), tile) for share in shares(0).values())
    return Code(name, "vector", cores, items_of, groups, tiles=tiles)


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
        core.stream += within_limits(Vdup(buffer, 0.0, "float32", ceil_div(nbytes, BLOCK)))
    with queue.read() as buffer:
        strided_copy(core, target, buffer, nbytes, ())
