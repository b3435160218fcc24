"""Fits the presets' values that are marked as fitted: python -m benchmarks.fit [GENERATION ...]

Each kernel's time is close to linear in each value, so one pass over the measurements for each
gives a model that can be fitted to any of them at once. It is fitted to all, for the presets; and
without each workload in turn, for silicon/left_out.json. Run it again after a large step, as
lowering and the slopes follow the presets.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks.measured import FOLDER, WORKLOADS, Workload, cases, counts

LEFT_OUT = FOLDER / "left_out.json"
LONGEST_US = 800  # longer kernels are slow to time, and say no more
_RUNGS = 101  # values that are tried, from the least to the most


class Parameter(NamedTuple):
    key: str
    least: float
    most: float
    divides: bool = False  # whether times go with its inverse
    preset: str = ""  # the one that it belongs to, if not all of the generation

    def scaled(self, value: float) -> float:
        return 1 / value if self.divides else value

    def of(self, workload: Workload) -> bool:
        return self.preset in ("", workload.preset)


_SETUP = (Parameter("scalar.setup_cycles", 0, 4000), Parameter("scalar.tiling_cycles", 0, 30000))
_TRANSFERS = (
    Parameter("mte.ragged_burst_cycles", 0, 50),
    Parameter("mte.transpose_startup", 0, 200),
)
GENERATIONS = {
    "910A": (*_SETUP, *_TRANSFERS),
    "910B": (*_SETUP, *_TRANSFERS, Parameter("hbm.mixed_efficiency", 0.5, 1, True, "ascend910b2")),
    "950": (
        *_SETUP,
        Parameter("hbm.efficiency", 0.5, 1, divides=True),
        Parameter("hbm.mixed_efficiency", 0.5, 1, divides=True),
    ),
}
Values = Mapping[Parameter, float]


class Slopes(NamedTuple):
    """Of a workload's cases. Times are over the measured ones."""

    workload: Workload
    units: np.ndarray
    times: np.ndarray
    slopes: dict[Parameter, np.ndarray]
    start: dict[Parameter, float]  # the scaled values that give `times`

    def loss(self, values: Values) -> float:
        """The mean size of the log error, for cube, vector and short kernels alike."""
        moved = (slope * (p.scaled(values[p]) - self.start[p]) for p, slope in self.slopes.items())
        errors = np.abs(np.log(np.maximum(self.times + sum(moved), 0.01)))
        return sum(errors[self.units == unit].mean() for unit in set(self.units))


def slopes_of(workload: Workload) -> Slopes:
    own = [case for case in cases(workload) if case.time_us <= LONGEST_US]

    def times(changes: Mapping[str, float]) -> np.ndarray:
        chip = workload.chip(changes)
        return np.array([case.simulated_us(chip) / case.time_us for case in own])

    start, slopes = times({}), {}
    for p in filter(lambda p: p.of(workload), GENERATIONS[workload.generation]):
        value, step = workload.chip()[p.key], (p.most - p.least) / 10
        moved = value + step if value + step <= p.most else value - step
        slopes[p] = (times({p.key: moved}) - start) / (p.scaled(moved) - p.scaled(value))
    values = {p: p.scaled(workload.chip()[p.key]) for p in slopes}
    units = np.array([case.unit if counts(workload, case) else "short" for case in own])
    return Slopes(workload, units, start, slopes, values)


def fit(parameters: Sequence[Parameter], data: Sequence[Slopes]) -> Values:
    """Coordinate descent, from the middle of each range."""
    ladders = {p: np.linspace(p.least, p.most, _RUNGS).round(3).tolist() for p in parameters}
    values = {p: ladder[_RUNGS // 2] for p, ladder in ladders.items()}
    while True:
        before = values
        for p, ladder in ladders.items():
            tried = ({**values, p: value} for value in (values[p], *ladder))
            values = min(tried, key=lambda own: sum(slopes.loss(own) for slopes in data))
        if values == before:
            return values


def main(generations: Sequence[str]) -> None:
    chosen = [workload for workload in WORKLOADS if workload.generation in generations]
    with ProcessPoolExecutor() as pool:
        data = list(pool.map(slopes_of, chosen))
    left_out = json.loads(LEFT_OUT.read_text()) if LEFT_OUT.exists() else {}
    for generation in generations:
        own = [slopes for slopes in data if slopes.workload.generation == generation]
        for p, value in fit(GENERATIONS[generation], own).items():
            preset = next(s.workload.chip()[p.key] for s in own if p.of(s.workload))
            print(f"{generation}: {p.key} = {value:g} (the preset has {preset:g})")
        for slopes in own:
            values = fit(GENERATIONS[generation], [other for other in own if other is not slopes])
            left_out[slopes.workload.name] = {
                p.key: v for p, v in values.items() if p in slopes.slopes
            }
    LEFT_OUT.write_text(json.dumps(left_out, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or list(GENERATIONS))
