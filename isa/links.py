"""Transfers between chips: the DMA tasks of a collective or a send, in steps, and their time.

A collective cuts each tensor into a block for each rank. In a server every pair of chips has a
link, so a chip sends to all its peers at once. Between servers it has one port, and doubles its
distance with each step (Bruck et al., 1997).
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any, NamedTuple

from npusim.base import limits
from npusim.base.caches import cached
from npusim.base.errors import ArgumentError, unknown, whole

from .chip import Chip, macs_per_cycle
from .code import LINK, Code, Kernel, Listing
from .dtypes import SIZES
from .plan import Plan
from .spec import ceil_div

NAMES = {
    "all_reduce": "AllReduce",
    "all_gather": "AllGather",
    "reduce_scatter": "ReduceScatter",
    "all_to_all": "AllToAll",
    "shard": "Shard",  # a rank's own block, which crosses no link
    "send": "Send",
    "receive": "Receive",
}
STREAMS = ("communication", "tp", "dp", "pp", "ep")
COLLECTIVES = tuple(NAMES)[:4]
_MOST_CHUNKS = 8


class Group(NamedTuple):
    """`ranks` chips whose numbers lie `stride` apart. The `chips` of the job make such groups."""

    ranks: int
    stride: int = 1
    chips: int = 0

    def members(self, rank: int) -> range:
        """Of the group that a rank is in."""
        first = rank - rank // self.stride % self.ranks * self.stride
        return range(first, first + self.ranks * self.stride, self.stride)

    def together(self, server: int) -> int:
        """How many neighbours share a server of so many chips, in every such group."""
        if max(self.chips, (self.ranks - 1) * self.stride + 1) <= server:
            return self.ranks
        divisors = (n for n in range(min(self.ranks, server), 1, -1) if self.ranks % n == 0)
        return next((n for n in divisors if server % (n * self.stride) == 0), 1)


def group_of(ranks: object, stride: object, chips: object) -> Group:
    size = whole("ranks", ranks, 1, limits.CHIPS)
    step = whole("stride", stride, 1, limits.CHIPS // size)
    return Group(size, step, whole("chips", chips, 0, limits.CHIPS))


class Task(NamedTuple):
    """Copies some blocks of each tensor to a peer, which is named by its place in the group."""

    peer: int
    blocks: Sequence[int]
    adds: bool
    leaves_server: bool


Step = list[Task]  # they run at once


@dataclass(frozen=True)
class Transfer(Plan):
    """The plan of a kernel that runs on the links, and on no core.

    Tensor number n is read from `src{n}` and written to `dst{n}`. A send goes from each chip of
    the group that starts at `route[0]` to its like in that which starts at `route[1]`.
    """

    kind: str
    group: Group
    dtype: str
    sizes: tuple[int, ...]  # the elements of each whole tensor
    stream: str = STREAMS[0]
    pipelined: int = 0  # the MACs of a matmul that makes its input or reads its result, in chunks
    blocking: bool = False  # whether compute waits for it, even if it has other work
    paced: bool = False  # whether compute waits for the one before it, so that none pile up
    route: tuple[int, ...] = ()
    tag: str = ""  # pairs a send with its receive, or a collective with its likes in other stages

    def signatures(self) -> Sequence[Hashable]:
        return ()

    @property
    def code(self) -> Code:
        return Code(NAMES[self.kind], LINK, 0, self)

    @property
    def block_sizes(self) -> list[int]:
        """In elements. The last blocks are padded where the ranks do not divide a tensor."""
        parts = 1 if self.route else self.group.ranks
        return [ceil_div(size, parts) for size in self.sizes]

    def steps(self, chip: Chip, place: int) -> list[Step]:
        """Those of the rank at this place in its group."""
        if self.kind == "send":
            low, high = min(self.route), max(self.route) + self.group.ranks - 1
            return [
                [Task(place, [0], False, low // chip.server.chips != high // chip.server.chips)]
            ]
        return _steps(self.kind, self.group.ranks, self.group.together(chip.server.chips), place)


@cached(256)
def _steps(kind: str, ranks: int, together: int, place: int) -> list[Step]:
    servers, (server, member) = ranks // together, divmod(place, together)
    near = [peer for peer in range(together) if peer != member]
    distances = [2**power for power in range((servers - 1).bit_length())]

    def rank(server: int, member: int) -> int:
        return server % servers * together + member

    def inside(adds: bool) -> Step:
        """To add, a peer gets the blocks of its like in every server; else it gets ours."""
        return [
            Task(rank(server, peer), range(peer if adds else member, ranks, together), adds, False)
            for peer in near
        ]

    def between(distance: int, adds: bool) -> Step:
        """Adding runs the gathering backwards."""
        peer = server - distance if adds else server + distance
        owner = peer if adds else server
        blocks = [rank(owner - n, member) for n in range(min(distance, servers - distance))]
        return [Task(rank(peer, member), blocks, adds, True)]

    steps = []
    if kind in ("reduce_scatter", "all_reduce"):
        steps += [inside(True), *(between(distance, True) for distance in reversed(distances))]
    if kind in ("all_gather", "all_reduce"):
        steps += [*(between(distance, False) for distance in distances), inside(False)]
    if kind == "all_to_all":
        peers = (peer for peer in range(ranks) if peer != place)
        steps.append([Task(peer, [peer], False, peer // together != server) for peer in peers])
    return [step for step in steps if step]


class TransferCost(NamedTuple):
    """For one rank."""

    latency_us: float
    links_us: float
    bytes: dict[str, int]  # that it sends, within its "server" and through the "network"
    hbm_bytes: int
    chunks: int


def cost_of(transfer: Transfer, chip: Chip) -> TransferCost:
    server, network = chip.server, chip.network
    block = sum(transfer.block_sizes) * SIZES[transfer.dtype]
    latency, seconds, sent = server.startup_us, 0.0, {"server": 0, "network": 0}
    hbm_bytes = 2 * block * (transfer.kind != "send")  # its own block is copied at home
    for step in transfer.steps(chip, 0):
        near = [block * len(task.blocks) for task in step if not task.leaves_server]
        far = [block * len(task.blocks) for task in step if task.leaves_server]
        latency += server.task_us * len(step) + network.latency_us * bool(far)
        seconds += max(max(near, default=0) / server.link_bandwidth, sum(far) / network.bandwidth)
        sent["server"] += sum(near)
        sent["network"] += sum(far)
        # It receives as much as it sends, and reads what it adds to.
        hbm_bytes += sum(block * len(task.blocks) * (2 + task.adds) for task in step)
    latency *= ceil_div(
        max(block * (1 if transfer.route else transfer.group.ranks), 1), server.staging
    )
    # Each further chunk pays the latency again, and leaves less of the shorter of the two bare.
    peak = macs_per_cycle(chip, transfer.dtype) * chip.cube.cores * chip.clock_mhz
    hidden_us = min(seconds * 1e6, transfer.pipelined / peak)
    chunks = min(max(int(sqrt(hidden_us / max(latency, 1e-9))), 1), _MOST_CHUNKS)
    return TransferCost(latency * chunks, seconds * 1e6, sent, hbm_bytes, chunks)


def transfer_of(kernel: Kernel) -> Transfer | None:
    plan = kernel.code.plan
    return plan if isinstance(plan, Transfer) else None


def chips_of(program: Listing) -> int:
    """The fewest on which its collectives can run."""
    groups = (transfer.group for transfer in map(transfer_of, program.kernels) if transfer)
    return max((max(group.chips, group.ranks * group.stride) for group in groups), default=1)


def collective_between(kind: str, group: Group, source: Any, result: Any) -> Transfer:
    """From a tensor of one spec to one of the other, as assembly text has it."""
    if kind not in COLLECTIVES:
        raise unknown("collective", kind, COLLECTIVES)
    given, made = (spec.nbytes // spec.itemsize for spec in (source, result))
    ranks, size = group.ranks, max(given, made)
    wanted = {"all_gather": given * ranks, "reduce_scatter": given / ranks}.get(kind, given)
    if (made, result.dtype) != (wanted, source.dtype) or kind == "all_to_all" and size % ranks:
        raise ArgumentError(
            f"{kind} of {ranks} ranks cannot make {made:,} elements of {result.dtype} from "
            f"{given:,} of {source.dtype}"
        )
    return Transfer(kind, group, source.dtype, (size,))
