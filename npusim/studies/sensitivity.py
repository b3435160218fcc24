"""What a study's answer rests on: its best points, timed again with each loose value moved."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from npusim.isa.chip import Chip
from npusim.isa.chipfile import PRESETS, sources
from npusim.progress import progress

from .points import Point, key_name
from .result import Row
from .study import Planned, Study, Workers

BEST = 3  # points that are compared with each other, and with the slowest
_FACTORS = (0.5, 1.5)  # the range of a value that is fitted or assumed
_SHARES = {"hbm.efficiency": (0.85, 1.15), "hbm.mixed_efficiency": (0.85, 1.15)}
# These are no times, or no guess that could be half wrong.
_LEFT_ALONE = ("area.", "energy.", "host.", "clock_mhz", "hbm.cube_core_rate", "hbm.stack_", "l2.")
_MATTERS = 0.005  # of the time; points that are closer count as equal
_LARGE = 0.25  # of the gain


def loose_keys(chip: Chip) -> list[str]:
    """The times and rates that its preset has fitted or assumed."""
    preset = chip.name if chip.name in PRESETS else chip.base or "ascend910b2"
    return [
        key
        for key, source in sources(preset).items()
        if (source.startswith(("fitted", "assumed")) or "loose" in source)
        and isinstance(chip[key], float)
        and chip[key]
        and not key.startswith(_LEFT_ALONE)
        and key != "hbm.usable"
    ]


def rests_on(study: Study, points: Sequence[Planned], workers: Workers) -> list[Row]:
    """A row for each moved value that reorders the points, or changes what the first gains.

    The points are in the order of their times. The gain is that of the first over the last.
    """
    times = [planned.row["time_us"] for planned in points]
    keys = loose_keys(study.chip(points[-1].point))
    probes = [(key, _range(key)[0]) for key in keys]
    # Both ends, as the slowest may be bound by something that hides what the fastest feels.
    probed = _timed(study, [points[0], points[-1]], probes, workers)
    felt = [
        key
        for (key, _), (first, last) in probed.items()
        if max(abs(first / times[0] - 1), abs(last / times[-1] - 1)) > _MATTERS
    ]
    moves = [(key, factor) for key in felt for factor in _range(key)]
    rows = []
    for (key, factor), moved in _timed(study, points, moves, workers).items():
        reorders = any(b * (1 + _MATTERS) < a for a, b in combinations(moved, 2))
        shift = abs(_gain(moved) - _gain(times))
        if reorders or shift > max(_LARGE * _gain(times), _MATTERS):
            rows.append(
                {
                    "key": key,
                    "factor": factor,
                    "reorders": reorders,
                    "overtaken": min(moved) * (1 + _MATTERS) < moved[0],
                    "fastest": points[moved.index(min(moved))].point,
                    "gain": _gain(moved),
                    "gain_before": _gain(times),
                }
            )
    return rows


def _range(key: str) -> tuple[float, float]:
    return _SHARES.get(key, _FACTORS)


def _gain(times: Sequence[float]) -> float:
    return 1 - times[0] / times[-1]


def _timed(
    study: Study, points: Sequence[Planned], moves: Sequence[tuple[str, float]], workers: Workers
) -> dict[tuple[str, float], list[float]]:
    """The points' times for each move with which they all run."""
    plans = {
        move: [study.plan(_moved(study, own.point, *move), limited=False) for own in points]
        for move in moves
    }
    everything = [planned for own in plans.values() for planned in own]
    with progress("sensitivity", len(study.missing(everything, workers.store))) as advance:
        study.run(everything, workers, advance)
    times = {move: [planned.row["time_us"] for planned in own] for move, own in plans.items()}
    return {move: own for move, own in times.items() if all(own)}


def _moved(study: Study, point: Mapping[str, Any], key: str, factor: float) -> Point:
    value = study.chip(dict(point))[key] * factor
    others = {name: own for name, own in point.items() if key_name(name) != key}
    return others | {key: min(value, 1) if key in _SHARES else value}
