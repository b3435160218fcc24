"""A transfer between chips: its time, and its DMA tasks run on the memories of its ranks."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from math import ceil

import numpy as np

from npusim.base.caches import cached
from npusim.isa.chip import Chip, per_cycle
from npusim.isa.code import Code
from npusim.isa.dtypes import Array, numpy_dtype
from npusim.isa.instructions import PIPES
from npusim.isa.links import Transfer, cost_of
from npusim.traces.kernel import Events, KernelResult

from .energy import energy_of
from .findings import CheckError
from .l2 import hbm_efficiency


@cached(1024)
def time_transfer(chip: Chip, transfer: Transfer) -> KernelResult:
    """The links and the HBM work side by side."""
    cost, code = cost_of(transfer, chip), transfer.code
    hbm_rate = per_cycle(chip, chip.hbm.bandwidth) * hbm_efficiency(chip, 1, 1)
    hbm_cycles, latency = cost.hbm_bytes / hbm_rate, round(cost.latency_us * chip.clock_mhz)
    cycles = latency + max(ceil(max(cost.links_us * chip.clock_mhz, hbm_cycles)), 1)
    activity = {("link", path): nbytes for path, nbytes in cost.bytes.items() if nbytes}
    return KernelResult(
        name=code.name,
        layer="",
        unit=code.unit,
        cores=0,
        cycles=cycles,
        time_us=cycles / chip.clock_mhz,
        macs=0,
        busy=dict.fromkeys(PIPES, 0.0),
        waiting={},
        bytes={f"gm>{path}": nbytes for (_, path), nbytes in activity.items()},
        hbm_bytes=cost.hbm_bytes,
        l2_hit_rate=0.0,
        tiling={"ranks": transfer.group.ranks, "chunks": cost.chunks},
        launch_cycles=latency,
        stream=transfer.stream,
        energy=energy_of(chip, activity, cost.hbm_bytes, 0),  # the schedule counts the static
        _activity=activity,
        _issued_macs=0,
        _hbm_cycles=hbm_cycles,
        _mean_core_cycles=0,
    )


def transfer_events(result: KernelResult, code: Code, whole: bool = False) -> Events:
    rate = result.hbm_bytes / (result.cycles - result.launch_cycles)
    return Events([], [(result.launch_cycles, rate), (result.cycles, 0)])


class Links:
    """Lets the ranks run in turn, each until it has to wait for another."""

    def __init__(self, chip: Chip) -> None:
        self._chip, self._moves = chip, 0
        self._sent: dict[tuple[int, str], deque[Array]] = defaultdict(deque)  # by receiver and tag
        self._arrived: dict[range, dict[int, Mapping[str, Array]]] = defaultdict(dict)

    def run(self, ranks: Sequence[Iterator[None]]) -> None:
        while ranks:
            before = self._moves, len(ranks)
            ranks = [rank for rank in ranks if next(rank, True) is None]
            if (self._moves, len(ranks)) == before:
                raise CheckError(f"deadlock: {len(ranks)} ranks wait for each other")

    def carry(self, rank: int, transfer: Transfer, tensors: Mapping[str, Array]) -> Iterator[None]:
        self._moves += 1
        if transfer.kind == "send":
            source, target = transfer.route
            self._sent[rank - source + target, transfer.tag].append(tensors["src0"].copy())
        elif transfer.kind == "receive":
            while not self._sent[rank, transfer.tag]:
                yield
            tensors["dst0"][:] = self._sent[rank, transfer.tag].popleft()[: tensors["dst0"].size]
        else:
            members = transfer.group.members(rank)
            arrived = self._arrived[members]
            arrived[rank] = tensors
            if len(arrived) == len(members):
                _run_collective(transfer, self._chip, [arrived[member] for member in members])
                del self._arrived[members]
            while len(arrived) < len(members):
                yield


def _run_collective(transfer: Transfer, chip: Chip, ranks: Sequence[Mapping[str, Array]]) -> None:
    """`ranks` has the bytes of each member's tensors. They pass through a staging buffer."""
    dtype, kind, count = numpy_dtype(transfer.dtype), transfer.kind, len(ranks)
    steps = list(zip(*(transfer.steps(chip, place) for place in range(count)), strict=True))
    for number, block in enumerate(transfer.block_sizes):
        given = block if kind == "all_gather" else transfer.sizes[number]
        staged = [np.zeros((count, block), dtype) for _ in ranks]
        for place, tensors in enumerate(ranks):
            source = tensors[f"src{number}"].view(dtype)
            own = staged[place][place] if kind == "all_gather" else staged[place].reshape(-1)
            own[:given] = source[:given]  # its buffer may be longer
        for step in steps:
            sent = [
                (place, task, staged[place][task.blocks])
                for place, tasks in enumerate(step)
                for task in tasks
            ]
            for place, task, data in sent:
                blocks = [place] if kind == "all_to_all" else task.blocks
                staged[task.peer][blocks] = staged[task.peer][blocks] + data if task.adds else data
        for place, tensors in enumerate(ranks):
            result = tensors[f"dst{number}"].view(dtype)
            own = staged[place][place] if kind in ("reduce_scatter", "shard") else staged[place]
            result[:] = own.reshape(-1)[: result.size]
