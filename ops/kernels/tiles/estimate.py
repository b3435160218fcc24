"""A rough time for a tile kernel, from the first items of one core: to choose sizes and cores."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import hypot
from typing import NamedTuple

from npusim.isa.chip import launch_cycles
from npusim.isa.spec import ceil_div

from ..legalise import legaliser
from ..usage import usage
from .assembling import Schedule


class Estimate(NamedTuple):
    cycles: float
    teams: int


def estimate(
    schedule: Schedule, weights: Sequence[int], probed: int, items: int, most_teams: int
) -> Estimate:
    """The schedule is of `probed` items, out of `items` that at most so many teams share."""
    chip, busy = schedule.chip, Counter[tuple[str, str]]()
    iterations: dict[tuple[str, str], set[int]] = defaultdict(set)
    legalised = legaliser(chip, schedule.scratch)
    l2 = 0.0  # cycles of the whole L2's bandwidth
    for task in schedule.work.tasks:
        core = "" if "coupled" in chip.features else task.side
        iterations[core, task.pipe].add(task.iteration)
        weight = weights[task.iteration]
        used = usage(legalised(task.emit(0)), chip)
        busy[core, task.pipe] += round(used.busiest) * weight
        busy[core, "scalar"] += round(used.issue) * weight
        l2 += used.l2 * weight * (schedule.work.cores if task.side == "vector" else 1)
    one_iteration = {
        pipe: busy[pipe] / sum(weights[n] for n in own) for pipe, own in iterations.items()
    }
    filling = sum(one_iteration.values()) - max(one_iteration.values(), default=0)
    item = max(busy.values(), default=0) / probed + (0 if schedule.placed.overlaps else filling)
    unit = "cube" if "cube" in schedule.sides else "vector"
    return min(
        Estimate(
            launch_cycles(chip, unit, teams)
            # They overlap, but not wholly.
            + hypot(ceil_div(items, teams) * item, items * l2 / probed)
            + filling,
            teams,
        )
        for teams in range(1, min(items, most_teams) + 1)
    )
