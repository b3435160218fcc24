"""Chooses tile sizes, buffering and the split over cores, by an estimate of the time."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import compress, product
from math import inf
from typing import NamedTuple

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.dtypes import CUBE_SIZES
from npusim.isa.limits import MAX_SIDE
from npusim.isa.spec import BLOCK, N0, ceil_div, round_up

from ..loops import DoesNotFit, balanced
from .estimate import Bound, Estimate
from .gemm import Gemm
from .tiling import Tiling, TilingRequest, staged_bytes

Gemms = Callable[[TilingRequest], Iterable[Gemm]]  # the ways to cut a problem into tiles
_LONG_STAGE = 65536  # bytes, whose load hides its start-up


def fits_l0(chip: Chip, m: int, n: int) -> bool:
    m, n = round_up(m, N0), round_up(n, N0)
    if max(m, n) > MAX_SIDE:
        return False
    return m * n * 4 <= chip.l0c.size and m * BLOCK <= chip.l0a.size and n * BLOCK <= chip.l0b.size


def choose(
    name: str, chip: Chip, dtype: str, gemms: Gemms, request: TilingRequest, count: int
) -> Sequence[Tiling]:
    """The `count` plans with the best estimates, the best first."""
    free = TilingRequest()
    defaults = _best(chip, dtype, gemms(free), free, count)
    if plans := _bounded(chip, dtype, gemms, request, defaults) if any(request) else defaults:
        return plans
    sizes = ", ".join(f"{b}.size={chip[b + '.size']}" for b in ("l0a", "l0b", "l0c", "l1", "ub"))
    asked = {
        key: value
        for key, value in request._asdict().items()
        if value and key not in ("split_k", "cores")
    }
    what = f"the tiling {asked} of {name} does not fit" if asked else f"no tile of {name} fits"
    raise DoesNotFit(f"{what} in {sizes}; ask for smaller tiles or larger buffers")


def _bounded(
    chip: Chip, dtype: str, gemms: Gemms, request: TilingRequest, defaults: Sequence[Tiling]
) -> Sequence[Tiling]:
    """A bound that the default meets changes nothing, and a kernel's `tiling` gives it back.

    Where those two rules name different plans, both are given, to be timed.
    """
    met = [plan for plan in defaults if request.admits(plan.describe(dtype))]
    if met and met[0] is defaults[0]:
        is_own = met[0].describe(dtype) == request._asdict()
        return met if is_own else [*_reported(chip, dtype, gemms, request), *met]
    if reported := _reported(chip, dtype, gemms, request):
        return reported
    return [
        (*_reported(chip, dtype, gemms, TilingRequest(**plan.describe(dtype))), plan)[0]
        for plan in _best(chip, dtype, gemms(request), request, max(len(defaults), 1))
    ]


def _reported(chip: Chip, dtype: str, gemms: Gemms, request: TilingRequest) -> Sequence[Tiling]:
    """The plan that describes itself as `request`. As bounds, they might lead to another."""
    if not all(request):
        return ()
    for free in product((True, False), repeat=len(request)):
        loose = request._replace(**dict.fromkeys(compress(TilingRequest._fields, free)))
        same = (gemm for gemm in gemms(loose) if (gemm.m, gemm.n) == (request.m, request.n))
        for plan in _best(chip, dtype, same, loose, sys.maxsize):
            if plan.describe(dtype) == request._asdict():
                return [plan]
    return ()


class _Candidate(NamedTuple):
    """A tile shape; or, with its `estimate`, one of that shape's plans."""

    least: float  # cycles
    rank: tuple[float, ...]  # decides between equal times
    plan: Tiling
    bound: Bound
    estimate: Estimate | None = None


def _best(
    chip: Chip, dtype: str, gemms: Iterable[Gemm], request: TilingRequest, count: int
) -> list[Tiling]:
    """No two have the same description. Only candidates that might win are looked into."""
    cores = min(chip.cube.cores, request.cores or chip.cube.cores)
    waiting: list[_Candidate] = []
    for number, gemm in enumerate(gemms):
        for sizes in _l0_sizes(chip):
            if plan := _l0_plan(chip, dtype, gemm, request, sizes):
                bound = Bound(chip, dtype, plan, cores)
                rank = bound.unloaded, number, *sizes
                heappush(waiting, _Candidate(bound.unloaded, rank, plan, bound))
    found: dict[Hashable, _Candidate] = {}
    worst = inf
    while waiting and waiting[0].least < worst:
        _, rank, plan, bound, estimate = heappop(waiting)
        if estimate is None:
            estimate = Estimate(chip, dtype, plan, cores, request)
            for number, own in enumerate(_l1_plans(chip, dtype, plan, request)):
                least = estimate.at_least(own, bound)
                heappush(waiting, _Candidate(least, (*rank, number), own, bound, estimate))
            continue
        time, parts = estimate.best_split(plan)
        if time <= worst and time < inf:
            priced = _Candidate(time, rank, plan._replace(parts=parts), bound)
            key = tuple(priced.plan.describe(dtype).values())
            found[key] = min(found.get(key, priced), priced)
            if len(found) >= count:
                worst = sorted(found.values())[count - 1].least
    return [candidate.plan for candidate in sorted(found.values())[:count]]


@cached(8)
def _l0_sizes(chip: Chip) -> list[tuple[int, ...]]:
    """Of L0A and L0B: all of them, and the power of two that cuts a sum into equal parts."""
    sizes = chip.l0a.size, chip.l0b.size
    return sorted({sizes, tuple(1 << size.bit_length() - 1 for size in sizes)})


def _l0_plan(
    chip: Chip, dtype: str, gemm: Gemm, request: TilingRequest, sizes: Sequence[int]
) -> Tiling | None:
    m, n = round_up(gemm.m, N0), round_up(gemm.n, N0)
    if "fixpipe" not in chip.features and staged_bytes(gemm) > chip.ub.size:
        return None
    room = min(sizes[0] // (m * BLOCK), sizes[1] // (n * BLOCK))
    if not room:
        return None
    blocks = min(max(room // 2, 1), ceil_div(gemm.length, gemm.unit) * gemm.unit_blocks)
    if request.k:
        blocks = min(blocks, max(request.k * CUBE_SIZES[dtype] // BLOCK, 1))
    blocks = min(blocks, MAX_SIDE * CUBE_SIZES[dtype] // BLOCK)
    return Tiling(gemm, blocks, min(room // blocks, 2), min(chip.l0c.size // (m * n * 4), 2))


def _l1_plans(chip: Chip, dtype: str, plan: Tiling, request: TilingRequest) -> Iterator[Tiling]:
    gemm, size = plan.gemm, chip.l1.size
    units, step = ceil_div(gemm.length, gemm.unit), max(plan.blocks // gemm.unit_blocks, 1)
    cap = (
        max(request.k_l1 * CUBE_SIZES[dtype] // BLOCK // gemm.unit_blocks, 1)
        if request.k_l1
        else units
    )

    def stages(room: int, nbytes: int) -> list[int]:
        """The longest stage that fits, and one that starts the cube sooner."""
        most = min(room // nbytes, cap)
        limits = (most,) if most * nbytes < _LONG_STAGE else (most, max(most // 4, 1))
        return sorted({balanced(units, n, min(step, n)) for n in limits if n > 0})

    both = gemm.a_bytes + gemm.b_bytes
    depth = 2 if 2 * both <= size else 1
    if request.resident in (None, "none"):
        for stage in stages(size // depth, both):
            yield plan._replace(a=(stage, depth), b=(stage, depth))
        # A power of two keeps rows on whole L2 lines, and may leave room to double one operand.
        stage = 1 << max(size // depth // both, 1).bit_length() - 1
        if step <= stage < units and gemm.unit_blocks == 1 and stage <= cap:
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
            request.resident == resident or (reused and not request.resident)
        ):
            continue
        doubles = 2 * (units * kept + min(step, units) * passing) <= size
        # A second copy may leave so little room that one copy and longer stages are faster.
        cramps = (size - 2 * units * kept) // 2 < min(units * passing, _LONG_STAGE + 1)
        for copies in ((2, 1) if cramps else (2,)) if doubles else (1,):
            for stage in stages((size - copies * units * kept) // 2, passing):
                pair = ((units, copies), (stage, 2))[:: 1 if resident == "a" else -1]
                yield plan._replace(a=pair[0], b=pair[1], resident=resident)
