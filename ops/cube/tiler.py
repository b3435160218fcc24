"""Chooses tile sizes, buffering and the split over cores, by an estimate of the time.

The estimate emits one real load, step and store of each candidate and scales their costs.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from npusim.isa.chip import Chip, launch_cycles, macs_per_cycle, per_cycle
from npusim.isa.core import Core, Queue
from npusim.isa.dtypes import CUBE_SIZES
from npusim.isa.errors import ArgumentError, shown, unknown, whole
from npusim.isa.instructions import Instruction, Mmad
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, N0, ceil_div, round_up

from ..loops import DoesNotFit, balanced, splits
from ..vector.tiled import worthwhile_cores
from .gemm import Gemm, Held, Segment

_RESIDENT = ("none", "a", "b")


class Wishes(NamedTuple):
    """The `tiling=` argument. Sizes and counts are upper bounds."""

    m: int | None = None
    n: int | None = None
    k: int | None = None
    k_l1: int | None = None
    resident: str | None = None
    split_k: int | None = None
    cores: int | None = None


def read_wishes(tiling: object) -> Wishes:
    if tiling is None:
        return Wishes()
    if not isinstance(tiling, Mapping):
        raise ArgumentError(
            f'tiling is {shown(tiling)}, but must be a dict such as {{"m": 128, "n": 256}}'
        )
    for key, value in tiling.items():
        if key not in Wishes._fields:
            raise unknown("tiling key", key, Wishes._fields)
        if key == "resident" and value not in _RESIDENT:
            raise unknown("resident operand", value, _RESIDENT)
    values: dict[str, Any] = {
        k: v if k == "resident" else whole(f"tiling {k}", v, 1) for k, v in tiling.items()
    }
    return Wishes(**values)


class Plan(NamedTuple):
    gemm: Gemm
    blocks: int  # column blocks of the sum in an L0 buffer
    l0_depth: int
    l0c_depth: int
    a: tuple[int, int] = (1, 1)  # units in an L1 buffer, and buffers
    b: tuple[int, int] = (1, 1)
    resident: str = "none"  # the operand that stays in L1 while the other's tiles pass
    parts: Sequence[int] = ()  # cores along each axis

    @property
    def split_k(self) -> int:
        return prod(
            n for axis, n in zip(self.gemm.axes, self.parts, strict=True) if axis.varies == "k"
        )

    @property
    def counts(self) -> tuple[int, int]:
        """Roughly the busiest core's L1 stages and mmads."""
        gemm, stage = self.gemm, min(self.a[0], self.b[0]) * self.gemm.unit
        turns = prod(
            ceil_div(a.tiles, n) * a.evenness for a, n in zip(gemm.axes, self.parts, strict=True)
        )
        stages = gemm.segments_per_tile * ceil_div(gemm.length, stage)
        return round(turns * stages), round(turns * ceil_div(_blocks_per_tile(gemm), self.blocks))

    def describe(self, dtype: str) -> dict[str, Any]:
        c0, stage = BLOCK // CUBE_SIZES[dtype], min(self.a[0], self.b[0]) * self.gemm.unit_blocks
        k = min(self.blocks, stage) * c0
        return Wishes(
            self.gemm.m, self.gemm.n, k, stage * c0, self.resident, self.split_k, prod(self.parts)
        )._asdict()


def staging_queue(core: Core, gemm: Gemm) -> Queue | None:
    """Where results pass through UB, on a chip without a fixpipe."""
    if "fixpipe" in core.chip.features:
        return None
    nbytes = _staged_bytes(gemm)
    return core.queue("ub", nbytes, "vector", "mte3", 2 if 2 * nbytes <= core.chip.ub.size else 1)


def _staged_bytes(gemm: Gemm) -> int:
    return round_up(gemm.m, N0) * round_up(gemm.n, N0) * gemm.out.size


def _blocks_per_tile(gemm: Gemm) -> int:
    return gemm.segments_per_tile * ceil_div(gemm.length, gemm.unit) * gemm.unit_blocks


def fits_l0(chip: Chip, m: int, n: int) -> bool:
    m, n = round_up(m, N0), round_up(n, N0)
    return m * n * 4 <= chip.l0c.size and m * BLOCK <= chip.l0a.size and n * BLOCK <= chip.l0b.size


def choose(name: str, chip: Chip, dtype: str, gemms: Iterable[Gemm], wishes: Wishes) -> Plan:
    cores = min(chip.cube.cores, wishes.cores or chip.cube.cores)
    plans = [plan for gemm in gemms if (plan := _l0_plan(chip, dtype, gemm, wishes))]
    best, best_time = None, inf
    for bound, index in sorted(
        (_lower_bound(chip, dtype, p, cores), i) for i, p in enumerate(plans)
    ):
        if bound >= best_time:
            break
        estimate = _Estimate(chip, dtype, plans[index], cores, wishes)
        for plan in _l1_plans(chip, dtype, plans[index], wishes):
            time, parts = estimate.best_split(plan)
            if time < best_time:
                best, best_time = plan._replace(parts=parts), time
    if best is None:
        sizes = ", ".join(
            f"{b}.size={chip[b + '.size']}" for b in ("l0a", "l0b", "l0c", "l1", "ub")
        )
        asked = {
            key: value
            for key, value in wishes._asdict().items()
            if value and key not in ("split_k", "cores")
        }
        what = f"the tiling {asked} of {name} does not fit" if asked else f"no tile of {name} fits"
        raise DoesNotFit(f"{what} in {sizes}; ask for smaller tiles or larger buffers")
    return best


def _l0_plan(chip: Chip, dtype: str, gemm: Gemm, wishes: Wishes) -> Plan | None:
    m, n = round_up(gemm.m, N0), round_up(gemm.n, N0)
    if "fixpipe" not in chip.features and _staged_bytes(gemm) > chip.ub.size:
        return None
    room = min(chip.l0a.size // (m * BLOCK), chip.l0b.size // (n * BLOCK))
    blocks = min(max(room // 2, 1), ceil_div(gemm.length, gemm.unit) * gemm.unit_blocks)
    if wishes.k:
        blocks = min(room, max(wishes.k * CUBE_SIZES[dtype] // BLOCK, 1))
    return Plan(gemm, blocks, min(room // blocks, 2), min(chip.l0c.size // (m * n * 4), 2))


def _lower_bound(chip: Chip, dtype: str, plan: Plan, cores: int) -> float:
    """The time if the work split evenly and only the busiest resource counted."""
    gemm, m, n = plan.gemm, round_up(plan.gemm.m, N0), round_up(plan.gemm.n, N0)
    blocks, tiles = _blocks_per_tile(gemm), prod(axis.tiles for axis in gemm.axes)
    cube = m * n * BLOCK / CUBE_SIZES[dtype] / macs_per_cycle(chip, dtype)
    mte1 = m * BLOCK / chip.l1_to_l0a.rate + n * BLOCK / chip.l1_to_l0b.rate
    tile = (
        blocks
        * max(cube, mte1, 3 * chip.scalar.issue_cycles / plan.blocks)
        * prod(a.evenness for a in gemm.axes)
    )
    each = launch_cycles(chip, "cube", 2) - launch_cycles(chip, "cube", 1)
    used = max(1.0, min(cores, tiles, (tile * tiles / max(each, 1e-9)) ** 0.5))
    return float(launch_cycles(chip, "cube", used) + tile * tiles / used)


def _l1_plans(chip: Chip, dtype: str, plan: Plan, wishes: Wishes) -> Iterator[Plan]:
    gemm, size = plan.gemm, chip.l1.size
    units, step = ceil_div(gemm.length, gemm.unit), max(plan.blocks // gemm.unit_blocks, 1)
    cap = (
        max(wishes.k_l1 * CUBE_SIZES[dtype] // BLOCK // gemm.unit_blocks, 1)
        if wishes.k_l1
        else units
    )

    def stages(room: int, nbytes: int) -> list[int]:
        """The longest stage that fits, and one that starts the cube sooner."""
        most = min(room // nbytes, cap)
        limits = (most,) if wishes.k_l1 or most * nbytes < 65536 else (most, max(most // 4, 1))
        return sorted({balanced(units, n, min(step, n)) for n in limits if n > 0})

    both = gemm.a_bytes + gemm.b_bytes
    depth = 2 if 2 * both <= size else 1
    if wishes.resident in (None, "none"):
        for stage in stages(size // depth, both):
            yield plan._replace(a=(stage, depth), b=(stage, depth))
        # A power of two keeps rows on whole L2 lines, and may leave room to double one operand.
        stage = 1 << max(size // depth // both, 1).bit_length() - 1
        if step <= stage < units and gemm.unit_blocks == 1 and not wishes.k_l1:
            for a, b in ((2, 1), (1, 2), (1, 1)):
                if depth * stage * (a * gemm.a_bytes + b * gemm.b_bytes) <= size:
                    yield plan._replace(a=(a * stage, depth), b=(b * stage, depth))
    for resident, kept, passing in (
        ("a", gemm.a_bytes, gemm.b_bytes),
        ("b", gemm.b_bytes, gemm.a_bytes),
    ):
        reused = gemm.segments_per_tile == 1 and any(
            a.tiles > 1 and a.varies not in (resident, "ab") for a in gemm.axes
        )
        if gemm.axes[-1].varies == "k" or not (
            wishes.resident == resident or (reused and not wishes.resident)
        ):
            continue
        copies = 2 if 2 * (units * kept + min(step, units) * passing) <= size else 1
        for stage in stages((size - copies * units * kept) // 2, passing):
            pair = ((units, copies), (stage, 2))[:: 1 if resident == "a" else -1]
            yield plan._replace(a=pair[0], b=pair[1], resident=resident)


class _Sample(NamedTuple):
    cycles: float  # on the busiest pipe
    issue: float
    wire: float


class _Estimate:
    """Prices the plans of one tile shape, for every split over the cores at once."""

    def __init__(self, chip: Chip, dtype: str, plan: Plan, cores: int, wishes: Wishes) -> None:
        self.chip, self.dtype, gemm = chip, dtype, plan.gemm
        self.core = Core(chip)
        self.segment: Segment | None = next(gemm.segments(gemm.typical), None)
        gemm.store(self.core, staging_queue(self.core, gemm), Address("l0c"), gemm.typical, False)
        self.store = self._take()
        self._loads: dict[tuple[str, int], _Sample] = {}
        varies = [axis.varies for axis in gemm.axes]
        counts = tuple(1 if a.varies == "k" and wishes.split_k == 1 else a.tiles for a in gemm.axes)
        self.parts, _ = splits(counts, cores)
        each = np.ceil(np.array([axis.tiles for axis in gemm.axes])[:, None] / self.parts)
        along = {
            role: each[[v == role for v in varies]].prod(axis=0) for role in ("a", "b", "ab", "k")
        }
        self.distinct = {"a": along["a"] * along["ab"], "b": along["b"] * along["ab"]}
        self.tiles = self.distinct["a"] * along["b"]
        self.turns = self.tiles * along["k"]
        for axis, parts in zip(gemm.axes, self.parts, strict=True):
            if axis.evenness < 1:
                self.turns = self.turns * np.where(parts == 1, axis.evenness, 1)
        self.cores = self.parts.prod(axis=0)
        self.fixed = launch_cycles(chip, "cube", self.cores)
        self.store_cycles: Any = self.store.cycles
        if "k" in varies:
            split = self.parts[[v == "k" for v in varies]].prod(axis=0)
            self.fixed = self.fixed + np.where(
                split > (wishes.split_k or inf), inf, (split > 1) * self._memset(gemm)
            )
            self.store_cycles = np.where(split > 1, chip.mte.atomic_factor, 1) * self.store.cycles

    def _memset(self, gemm: Gemm) -> float:
        cycles = gemm.out.spec.nbytes / self.chip.ub_to_gm.rate
        cores = worthwhile_cores(self.chip, cycles)
        return float(launch_cycles(self.chip, "vector", cores) + cycles / cores)

    def _take(self, instructions: Sequence[Instruction] | None = None) -> _Sample:
        """The cost of what was just emitted."""
        pipes: dict[str, float] = {}
        issues = wire = 0
        for instruction in instructions or self.core.stream:
            cost, pipe = instruction.cost(self.chip), instruction.pipe
            pipes[pipe] = pipes.get(pipe, 0) + cost.cycles
            issues, wire = issues + cost.issues, wire + cost.wire_bytes
        self.core.stream.clear()
        return _Sample(max(pipes.values(), default=0), issues * self.chip.scalar.issue_cycles, wire)

    def _load(self, gemm: Gemm, operand: str, units: int) -> _Sample:
        if (operand, units) not in self._loads:
            if self.segment:
                load, what = (
                    (gemm.load_a, self.segment.a)
                    if operand == "a"
                    else (gemm.load_b, self.segment.b)
                )
                load(
                    self.core,
                    Address("l1"),
                    what,
                    range(min(units * gemm.unit, self.segment.length)),
                )
            self._loads[operand, units] = self._take()
        return self._loads[operand, units]

    def _step(self, plan: Plan, stage: int) -> tuple[float, float, float, float]:
        """For one tile: the cycles of the cube, MTE1 and the scalar unit; and those of one step."""
        gemm, k, mte1 = plan.gemm, plan.blocks * BLOCK // CUBE_SIZES[self.dtype], _Sample(0, 0, 0)
        if self.segment:
            size = min(stage * gemm.unit, self.segment.length)
            held = Held(Address("l1"), 0, size)
            k, loads = next(gemm.steps(self.segment.shape, held, held, size, plan.blocks))
            mte1 = self._take(loads(Address("l0a"), Address("l0b")))
        somewhere = Address("l0c")
        cube = self._take([Mmad(somewhere, somewhere, somewhere, self.dtype, gemm.m, gemm.n, k)])
        steps = _blocks_per_tile(gemm) / ceil_div(k * CUBE_SIZES[self.dtype], BLOCK)
        return (
            steps * cube.cycles,
            steps * mte1.cycles,
            steps * (cube.issue + mte1.issue),
            mte1.cycles,
        )

    def best_split(self, plan: Plan) -> tuple[float, list[int]]:
        chip, gemm, turns = self.chip, plan.gemm, self.turns
        cube, mte1, issue, first_step = self._step(plan, min(plan.a[0], plan.b[0]))
        chain = turns * (
            max(cube, mte1) + 0.05 * min(cube, mte1) if plan.l0_depth == 2 else cube + mte1
        )
        stores, start = self.tiles * self.store_cycles, first_step
        scalar = turns * issue + self.tiles * self.store.issue
        l2 = self.tiles * (self.store.wire / per_cycle(chip, chip.l2.write_bandwidth))
        mte2: Any = 0
        for operand, (units, depth) in (("a", plan.a), ("b", plan.b)):
            load = self._load(gemm, operand, units)
            per_tile = gemm.segments_per_tile * max(1, gemm.length / (units * gemm.unit))
            count = (self.distinct[operand] if plan.resident == operand else turns) * per_tile
            mte2, scalar = mte2 + count * load.cycles, scalar + count * load.issue
            l2 = l2 + count * (load.wire / per_cycle(chip, chip.l2.read_bandwidth))
            start += load.cycles
            if depth == 1:
                chain = chain + (count - 1) * load.cycles
        if plan.l0c_depth == 1:
            chain = chain + (stores - self.store_cycles)
        # The first loads and the last store overlap nothing, and no overlap is perfect.
        tail = chain / np.maximum(
            turns * gemm.segments_per_tile * gemm.length / (min(plan.a[0], plan.b[0]) * gemm.unit),
            1,
        )
        streams = np.array(
            [
                chain + start,
                mte2 + tail,
                stores - self.store_cycles + start + tail,
                scalar,
                l2 * self.cores,
            ]
        )
        times = (
            self.fixed + self.store_cycles + 0.94 * streams.max(axis=0) + 0.06 * streams.sum(axis=0)
        )
        best = int(times.argmin())
        return float(times[best]), [int(n) for n in self.parts[:, best]]
