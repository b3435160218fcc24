"""Chooses a formula's layout, its split over the cores and its tile, by an estimate of the time."""

from collections.abc import Iterator
from math import gcd, inf, prod
from typing import Literal

import numpy as np

from npusim.base.caches import cached
from npusim.isa.chip import Chip, launch_cycles, per_cycle
from npusim.isa.code import Code
from npusim.isa.dtypes import SIZES
from npusim.isa.spec import BLOCK, ceil_div, round_up

from ..loops import DoesNotFit, splits
from ..strides import Sizes
from .forms import WORDS, Geometry
from .formula import Formula
from .kernel import vector_code
from .layout import Layout, element_counts, l2_rate, streamed
from .space import Space, space_of

# How a reduction may be shared by cores. With "ask", the planner gives no code if sharing would
# pay; the caller then comes back with a formula whose results are "partial".
Sharing = Literal["never", "ask", "partial"]
_GOOD_ENOUGH = 1.15  # times what the bytes alone take; no other layout is tried after one this good
_CLEARLY_LESS = 0.97  # for a later layout to win, as the earlier ones are the plainer
_CRAMPED = 0.05  # more time for each dim along which a core's share is less than a tile
_COLD_SHARE = 0.5  # of a kernel's bytes are taken to come from HBM, as L2 is not known yet
_LONG_ROW = 1024  # lanes along a burst, with which no transpose repays itself
_GAPPED_GROUP = 64  # elements of a strided run that make a burst worth its start


@cached(4096)
def compile_formula(name: str, chip: Chip, formula: Formula, sharing: Sharing) -> Code | None:
    layout, cycles, nbytes = _best_layout(chip, formula)
    if layout is None:
        raise DoesNotFit(f"no tile of {name} fits in ub.size={chip.ub.size}; ask for a larger one")
    share = _share(layout, cycles, nbytes, sharing)
    dims = layout.space.dims
    if sharing == "ask" and any(
        d.reduced and n < d.radices[0] for d, n in zip(dims, share, strict=True)
    ):
        return None
    cores = prod(map(ceil_div, layout.everything, share))
    return vector_code(name, layout, share, layout.tile(share, _most_moved(layout, nbytes / cores)))


def _most_moved(layout: Layout, per_core: float) -> float:
    """A tile's bytes: few enough for loads, work and stores to overlap, yet worth a start-up."""
    link, terms = layout.chip.gm_to_ub, layout.space.formula.terms
    start_ups = 1.5 if len(terms) > 1 else 6  # a mere copy has little work to hide
    return max(per_core / 3, start_ups * link.startup * link.rate)


def _floor(chip: Chip, space: Space) -> tuple[float, int]:
    """What the operands' bytes alone take on one core, and those bytes."""
    operands = space.formula.operands
    sizes = list(map(int.__mul__, element_counts(space), space.sizes))
    stored = sum(n for n, o in zip(sizes, operands, strict=True) if o.term is not None)
    cycles = max(
        (sum(sizes) - stored) / chip.gm_to_ub.rate,
        stored / chip.ub_to_gm.rate,
        sum(sizes) / l2_rate(chip),
    )
    return cycles, sum(sizes)


@cached(64)
def _best_layout(chip: Chip, formula: Formula) -> tuple[Layout | None, float, int]:
    """With its cycles on one core, and the bytes of the operands."""
    space = space_of(formula)
    floor, nbytes = _floor(chip, space)
    enough = _GOOD_ENOUGH * floor + launch_cycles(chip, "vector", 1)
    best, least = None, inf
    for layout in _layouts(chip, space):
        while layout.fits((1,) * len(layout.everything), layout.everything):
            cycles, pipe = layout.cycles()
            if cycles < _CLEARLY_LESS * least:
                best, least = layout, cycles
            if least <= enough or pipe not in ("vector", "scalar") or not layout.could_skew():
                break
            layout = layout.skewed()
        if least <= enough:
            break
    return best, least, nbytes


def _layouts(chip: Chip, space: Space) -> Iterator[Layout]:
    """With lanes along GM's bursts first; then transposed, for a ragged or tiny inner axis."""
    formula, large = space.formula, streamed(space)
    types = {term.dtype for term in formula.terms} | {o.dtype for o in formula.operands}
    align = max(WORDS, *(BLOCK // SIZES[dtype] for dtype in types))
    nearest = [space.by_stride[number][0] for number in large if space.by_stride[number]]
    for lane in dict.fromkeys(nearest or [len(space.radices) - 1]):
        yield from _arrangements(chip, space, lane, align)
    is_long = len(set(nearest)) == 1 and space.radices[nearest[0]] >= _LONG_ROW
    if is_long and not any(space.is_gapped(number, nearest[0]) for number in large):
        return
    others = dict.fromkeys(d for number in large for d in space.by_stride[number][:3])
    for digit in list(others)[:4]:
        dim = space.dims[space.dim_of[digit]]
        strides = [space.strides[n][digit] // space.sizes[n] for n in large]
        group = align // gcd(align, *strides)
        if any(space.is_gapped(number, digit) for number in large):
            group = _GAPPED_GROUP
        elif digit == nearest[0] and not any(_is_short(stride, align) for stride in strides):
            continue
        if len(dim.units) == 1 and 1 < group <= dim.size // 2:
            yield from _arrangements(chip, *space.grouped(space.dim_of[digit], group), align)
        if digit not in nearest:  # a group of long rows may leave no room for a whole burst
            yield from _arrangements(chip, space, digit, align)


def _is_short(row: int, align: int) -> bool:
    """Whether rows of so many elements would each take a ragged burst that is not worth it."""
    return 1 < row < _LONG_ROW // 4 and bool(row % align)


def _arrangements(chip: Chip, space: Space, lane: int, align: int) -> Iterator[Layout]:
    large = streamed(space)
    strides = space.strides[large[0]]
    digits = [digit for digit in range(len(space.radices)) if digit != lane]
    natural = tuple(sorted(digits, key=lambda digit: -(abs(strides[digit]) or inf)))
    # With the digits that are broadcast or reduced outermost, the rest is one run.
    spread = {d for varying in space.varying for d in digits if varying and d not in varying}
    folded = tuple(sorted(natural, key=lambda digit: digit not in spread | space.reduced))
    for order in dict.fromkeys((natural, folded)):
        yield Layout(chip, space, lane, order, Geometry(align, skew=False))


def _share(layout: Layout, cycles: float, nbytes: int, sharing: Sharing) -> Sizes:
    """Each core's part: as many cores as repay their launch, and no finer than the grain."""
    chip, dims, everything = layout.chip, layout.space.dims, layout.everything
    grain = layout.grain(everything, lambda tile: layout.fullness(tile, everything))
    counts = tuple(
        1 if dim.reduced and sharing == "never" else min(ceil_div(total, n), chip.vector.cores)
        for dim, total, n in zip(dims, everything, grain, strict=True)
    )
    ways = _ways(counts, chip.vector.cores)
    totals, multiples = (np.array(v, float)[:, None] for v in (everything, layout.multiples))
    shares = np.minimum(np.ceil(totals / (ways * multiples)) * multiples, totals)
    parts = np.ceil(totals / shares)
    # A share that is less than a tile along some dim has shorter bursts or fewer lanes.
    cramped = (shares < np.array(layout.largest)[:, None]).sum(axis=0)
    work = cycles * (shares / totals).prod(axis=0) * (1 + _CRAMPED * cramped)
    launch = launch_cycles(chip, "vector", parts.prod(axis=0))
    times = launch + np.hypot(work, _COLD_SHARE * nbytes / per_cycle(chip, chip.hbm.bandwidth))
    if (
        sharing == "ask"
    ):  # after a barrier, one core joins their parts, and each later pass reads again
        join = 4 * (chip.gm_to_ub.startup + chip.ub_to_gm.startup)
        shared = parts[[dim.reduced for dim in dims]].prod(axis=0) > 1
        times = times + shared * (join * max(layout.stages) + (layout.passes - 1) * work / 4)
    best = int((times + 1e-3 * work).argmin())
    return tuple(int(n) for n in shares[:, best])


@cached(1024)
def _ways(counts: Sizes, cores: int) -> np.ndarray:
    """As `splits`, but a long dim may be cut into any number of parts."""
    return splits(tuple(round_up(n, 10**6) if n >= cores else n for n in counts), cores)
