"""What a plan would take: the costs of one real load, step and store, scaled up."""

from collections.abc import Sequence
from functools import cache, partial
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from npusim.isa.chip import Chip, cube_sides, launch_cycles, macs_per_cycle, per_cycle
from npusim.isa.core import Core
from npusim.isa.dtypes import CUBE_SIZES
from npusim.isa.instructions import Instruction, Mmad
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, N0, ceil_div, round_up

from ..loops import splits
from ..vector.tiled import worthwhile_cores
from .gemm import Gemm, Held, Segment
from .plan import Plan, Wishes, blocks_per_tile, staging_queue
from .walk import Walk


def lower_bound(chip: Chip, dtype: str, plan: Plan, cores: int) -> float:
    """The time if the work split evenly and only the busiest resource counted."""
    gemm, m, n = plan.gemm, round_up(plan.gemm.m, N0), round_up(plan.gemm.n, N0)
    blocks, tiles = blocks_per_tile(gemm), prod(axis.tiles for axis in gemm.axes)
    cube_m, cube_n, _ = cube_sides(chip)
    cube: float = round_up(gemm.m, cube_m) * round_up(gemm.n, cube_n) * BLOCK
    cube /= CUBE_SIZES[dtype] * macs_per_cycle(chip, dtype)
    mte1 = m * BLOCK / chip.l1_to_l0a.rate + n * BLOCK / chip.l1_to_l0b.rate
    tile = (
        blocks
        * max(cube, mte1, 3 * chip.scalar.issue_cycles / plan.blocks)
        * prod(a.evenness for a in gemm.axes)
    )
    each = launch_cycles(chip, "cube", 2) - launch_cycles(chip, "cube", 1)
    used = max(1.0, min(cores, tiles, (tile * tiles / max(each, 1e-9)) ** 0.5))
    return float(launch_cycles(chip, "cube", used) + tile * tiles / used)


class _Sample(NamedTuple):
    cycles: float  # on the busiest pipe
    issue: float
    wire: float


class Estimate:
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
        self.parts = splits(counts, cores)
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
            allowed = (split <= (wishes.split_k or inf)) & (split > gemm.must_split)
            self.fixed = self.fixed + np.where(allowed, (split > 1) * self._around_split(gemm), inf)
            self.store_cycles = np.where(split > 1, chip.mte.atomic_factor, 1) * self.store.cycles
        self._walks = cache(partial(Walk, chip, gemm, self.parts))

    def _around_split(self, gemm: Gemm) -> float:
        """Zeroing the sums before, and rounding them after."""
        chip, nbytes = self.chip, gemm.out.spec.nbytes
        passes = [nbytes / chip.ub_to_gm.rate] + [nbytes / chip.gm_to_ub.rate] * gemm.rounded
        cores = [worthwhile_cores(chip, cycles) for cycles in passes]
        waits = chip.gm_to_ub.startup + chip.ub_to_gm.startup + 2 * chip.scalar.setup_cycles
        return sum(
            float(launch_cycles(chip, "vector", n)) + waits + cycles / n
            for cycles, n in zip(passes, cores, strict=True)
        )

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
            k, loads = next(gemm.steps(self.segment.shape, held, held, size, plan.step(self.chip)))
            mte1 = self._take(loads(Address("l0a"), Address("l0b")))
        somewhere = Address("l0c")
        cube = self._take([Mmad(somewhere, somewhere, somewhere, self.dtype, gemm.m, gemm.n, k)])
        steps = blocks_per_tile(gemm) / ceil_div(k * CUBE_SIZES[self.dtype], BLOCK)
        return (
            steps * cube.cycles,
            steps * mte1.cycles,
            steps * (cube.issue + mte1.issue),
            mte1.cycles,
        )

    def best_split(self, plan: Plan) -> tuple[float, list[int]]:
        chip, gemm, turns = self.chip, plan.gemm, self.turns
        cube, mte1, issue, first_step = self._step(plan, plan.stage)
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
            turns * gemm.segments_per_tile * gemm.length / (plan.stage * gemm.unit),
            1,
        )
        streams = np.array(
            [
                chain + start,
                mte2 + tail,
                stores - self.store_cycles + start + tail,
                scalar,
                np.maximum(l2 * self.cores, self._walks(plan.resident).hbm_cycles),
            ]
        )
        times = (
            self.fixed + self.store_cycles + 0.94 * streams.max(axis=0) + 0.06 * streams.sum(axis=0)
        )
        best = int(times.argmin())
        return float(times[best]), [int(n) for n in self.parts[:, best]]
