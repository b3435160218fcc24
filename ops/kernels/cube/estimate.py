"""What a plan would take: the costs of one real load, mmad and store, scaled up."""

from collections.abc import Sequence
from functools import cached_property
from math import inf, prod, sqrt
from typing import Any

import numpy as np

from npusim.isa.chip import Chip, cube_sides, launch_cycles, macs_per_cycle
from npusim.isa.core import Core
from npusim.isa.dtypes import CUBE_SIZES
from npusim.isa.instructions import Instruction, Mmad
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, ceil_div, round_up

from ..loops import splits
from ..usage import Usage, usage
from ..vector.tiled import worthwhile_cores
from .gemm import Gemm, InL1, Segment
from .tiling import Tiling, TilingRequest, blocks_per_tile, staging_queue
from .walk import Walk

# The busiest resource counts by this much, and the sum of all by the rest: no overlap is perfect.
_OVERLAP = 0.94
_HANDOVER = 0.05  # of the shorter of a load into L0 and its mmad, which two buffers do not hide


def _overlapped(cube: float, mte1: float, l0_depth: int) -> float:
    return max(cube, mte1) + _HANDOVER * min(cube, mte1) if l0_depth == 2 else cube + mte1


class Bound:
    """Least times for one tile shape: those if its work split evenly over the cores."""

    def __init__(self, chip: Chip, dtype: str, plan: Tiling, cores: int) -> None:
        gemm = plan.gemm
        cube_m, cube_n, _ = cube_sides(chip)
        cube: float = round_up(gemm.m, cube_m) * round_up(gemm.n, cube_n) * BLOCK
        cube /= CUBE_SIZES[dtype] * macs_per_cycle(chip, dtype)
        mte1 = gemm.feed_cycles(chip, plan.blocks)
        self._feed = blocks_per_tile(gemm) * max(
            _overlapped(cube, mte1, plan.l0_depth), 3 * chip.scalar.issue_cycles / plan.blocks
        )
        iterations = prod([axis.tiles for axis in gemm.axes])
        self._iterations = iterations * prod([axis.evenness for axis in gemm.axes])
        self._tiles = prod([axis.tiles for axis in gemm.axes if axis.varies != "k"])
        self._cores, self._stores_in_order = min(cores, iterations), plan.l0c_depth == 1
        self._first = launch_cycles(chip, "cube", 1)
        self._each = launch_cycles(chip, "cube", 2) - self._first
        # If only the cube's feeding counted:
        self.unloaded = self._spread(self._feed * self._iterations)

    def _spread(self, work: float) -> float:
        """Over the number of cores that repays its launch best."""
        used = max(1.0, min(self._cores, sqrt(work / max(self._each, 1e-9))))
        return float(self._first + self._each * (used - 1) + work / used)

    def loaded(self, mte2: float, start: float, store: float, l2: tuple[float, float]) -> float:
        """With the cycles of an iteration's loads, of the first loads, and of a tile's store.

        `l2` has those of the shared L2, for an iteration's loads and for a tile's store.
        """
        stores = store * max(self._tiles - self._cores, 0)
        chain = self._feed * self._iterations + stores * self._stores_in_order
        pipes = chain, mte2 * self._iterations, stores
        shared = l2[0] * self._iterations + l2[1] * self._tiles
        others = (1 - _OVERLAP) * sum(pipes)
        busiest = max(
            self._spread(_OVERLAP * max(pipes) + others),
            self._spread(_OVERLAP * chain + others) + _OVERLAP * start,
            self._spread(others) + _OVERLAP * shared,
        )
        return store + busiest + (1 - _OVERLAP) * (shared + 2 * start)


class _Splits:
    """The ways to cut the tiles over the cores. Each array has an element for each way."""

    def __init__(self, gemm: Gemm, cores: int, request: TilingRequest) -> None:
        counts = tuple(
            1 if a.varies == "k" and request.split_k == 1 else a.tiles for a in gemm.axes
        )
        self.parts = splits(counts, cores)
        along: dict[str, Any] = dict.fromkeys(("a", "b", "ab", "k"), 1.0)
        self.of_sum: Any = 1
        evenness: Any = 1
        for axis, parts in zip(gemm.axes, self.parts, strict=True):
            if axis.tiles > 1:
                along[axis.varies] = along[axis.varies] * np.ceil(axis.tiles / parts)
            if axis.varies == "k":
                self.of_sum = self.of_sum * parts
            if axis.evenness < 1:
                evenness = evenness * np.where(parts == 1, axis.evenness, 1)
        self.distinct = {"a": along["a"] * along["ab"], "b": along["b"] * along["ab"]}
        self.tiles = self.distinct["a"] * along["b"]
        self.iterations = self.tiles * along["k"] * evenness
        self.cores = self.parts.prod(axis=0)


class Estimate:
    """Prices the plans of one tile shape, for every split over the cores at once."""

    def __init__(
        self, chip: Chip, dtype: str, plan: Tiling, cores: int, request: TilingRequest
    ) -> None:
        self.chip, self.dtype, self.cores, self.request = chip, dtype, cores, request
        self.gemm = gemm = plan.gemm
        self.core, place = Core(chip), gemm.typical()
        self.segment: Segment | None = next(gemm.segments(place), None)
        gemm.store(self.core, staging_queue(self.core, gemm), Address("l0c"), place, False)
        self.store = self._take()
        self._loads: dict[tuple[str, int], Usage] = {}
        self._walks: dict[str, Walk] = {}

    def at_least(self, plan: Tiling, bound: Bound) -> float:
        mte2 = start = l2 = 0.0
        for operand, (units, _) in (("a", plan.a), ("b", plan.b)):
            load = self._load(operand, units)
            count = 0 if plan.resident == operand else self._loads_per_iteration(units)
            mte2 += load.busiest * count
            l2 += load.l2 * count
            start += load.busiest
        return bound.loaded(mte2, start, self.store.busiest, (l2, self.store.l2))

    @cached_property
    def _splits(self) -> _Splits:
        return _Splits(self.gemm, self.cores, self.request)

    @cached_property
    def _fixed(self) -> tuple[Any, Any]:
        """The cycles that do not depend on the plan, and those of a store."""
        gemm, split = self.gemm, self._splits.of_sum
        launch = launch_cycles(self.chip, "cube", self._splits.cores)
        if gemm.axes[-1].varies != "k":
            return launch, self.store.busiest
        allowed = (split <= (self.request.split_k or inf)) & (split > gemm.must_split)
        return (
            launch + np.where(allowed, (split > 1) * self._around_split(gemm), inf),
            np.where(split > 1, self.chip.mte.atomic_factor, 1) * self.store.busiest,
        )

    def _walk(self, resident: str) -> Walk:
        if resident not in self._walks:
            self._walks[resident] = Walk(self.chip, self.gemm, self._splits.parts, resident)
        return self._walks[resident]

    def _loads_per_iteration(self, units: int) -> float:
        return self.gemm.segments_per_tile * max(1, self.gemm.length / (units * self.gemm.unit))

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

    def _take(self, instructions: Sequence[Instruction] | None = None) -> Usage:
        """The cost of what was just emitted."""
        used = usage(instructions or self.core.stream, self.chip)
        self.core.stream.clear()
        return used

    def _load(self, operand: str, units: int) -> Usage:
        gemm = self.gemm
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

    def _mmads(self, plan: Tiling, stage: int) -> tuple[float, float, float, float]:
        """For one tile: the cycles of the cube, MTE1 and the scalar unit; and of one's loads."""
        gemm, k, mte1 = plan.gemm, plan.blocks * BLOCK // CUBE_SIZES[self.dtype], Usage({}, 0, 0, 0)
        if self.segment:
            size = min(stage * gemm.unit, self.segment.length)
            held = InL1(Address("l1"), 0, size)
            k, loads = next(gemm.mmads(self.segment.shape, held, held, size, plan.step(self.chip)))
            mte1 = self._take(loads(Address("l0a"), Address("l0b")))
        somewhere = Address("l0c")
        cube = self._take([Mmad(somewhere, somewhere, somewhere, self.dtype, gemm.m, gemm.n, k)])
        steps = blocks_per_tile(gemm) / ceil_div(k * CUBE_SIZES[self.dtype], BLOCK)
        return (
            steps * cube.busiest,
            steps * mte1.busiest,
            steps * (cube.issue + mte1.issue),
            mte1.busiest,
        )

    def best_split(self, plan: Tiling) -> tuple[float, list[int]]:
        gemm, ways, (fixed, store) = self.gemm, self._splits, self._fixed
        cube, mte1, issue, start = self._mmads(plan, plan.stage)
        chain = ways.iterations * _overlapped(cube, mte1, plan.l0_depth)
        scalar = ways.iterations * issue + ways.tiles * self.store.issue
        l2 = ways.tiles * self.store.l2
        mte2: Any = 0
        walk = self._walk(plan.resident)
        for operand, (units, depth) in (("a", plan.a), ("b", plan.b)):
            load = self._load(operand, units)
            iterations = ways.distinct[operand] if plan.resident == operand else ways.iterations
            count = iterations * self._loads_per_iteration(units)
            mte2 = mte2 + count * load.busiest
            scalar = scalar + count * load.issue
            l2 = l2 + count * load.l2
            start += load.busiest
            if depth == 1:  # the cube waits for each load, which may come at the HBM's pace
                from_hbm = walk.outer_cycles * (operand == walk.outer) / count
                chain = chain + (count - 1) * np.maximum(load.busiest, from_hbm)
        stores = ways.tiles * store - store  # all but the last
        if plan.l0c_depth == 1:
            chain = chain + stores
        # The first loads, and the last stage and its store, overlap nothing.
        stages = ways.iterations * gemm.segments_per_tile * gemm.length / (plan.stage * gemm.unit)
        tail = chain / np.maximum(stages, 1)
        busiest = total = np.maximum(l2 * ways.cores, walk.hbm_cycles)
        for cycles in (chain + start, mte2 + tail, stores + start + tail, scalar):
            busiest, total = np.maximum(busiest, cycles), total + cycles
        times = fixed + store + _OVERLAP * busiest + (1 - _OVERLAP) * total
        best = int(times.argmin())
        return float(times[best]), ways.parts[:, best].astype(int).tolist()
