"""Fits the presets' values that are marked as fitted: python -m benchmarks.fit [GENERATION ...]

Each kernel's time is close to linear in each value, so one pass over the measurements for each
gives a model that can be fitted to any of them at once. It is fitted to all, for the presets; and
without each source in turn, for silicon/left_out.json. Run it again after a large step, as
lowering and the slopes follow the presets.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks.measured import FOLDER, WORKLOADS, Workload, cases

LEFT_OUT = FOLDER / "left_out.json"
LONGEST_US = 800  # longer kernels are slow to time, and say no more


class Parameter(NamedTuple):
    key: str
    least: float
    most: float
    divides: bool = False  # whether times go with its inverse
    preset: str = ""  # the one that it belongs to, if not all of the generation
    tied: tuple[tuple[str, float], ...] = ()  # other keys that it sets, as so many times itself
    rungs: int = 101  # values that are tried, from the least to the most

    def scaled(self, value: float) -> float:
        return 1 / value if self.divides else value

    def of(self, workload: Workload) -> bool:
        return self.preset in ("", workload.preset)

    def changes(self, value: float) -> dict[str, float]:
        return {self.key: value} | {key: value * times for key, times in self.tied}


_START = (Parameter("scalar.setup_cycles", 0, 2000), Parameter("launch.cold_core_ns", 0, 200))
_CORES = (
    Parameter("launch.base_ns", 0, 2000),
    Parameter("scalar.issue_cycles", 0, 50),
    Parameter("scalar.address_list_cycles", 0, 1000),
    Parameter("mte.ragged_burst_cycles", 0, 100),
    Parameter("mte.transpose_startup", 0, 400),
)
_MIXED = Parameter("hbm.mixed_efficiency", 0.5, 1, divides=True)
GENERATIONS = {
    "910A": (
        *(*_START, *_CORES, _MIXED),
        Parameter("launch.cube_core_ns", 0, 200),
        Parameter("launch.vector_core_ns", 0, 100),
        Parameter("scalar.index_cycles", 0, 200),
    ),
    "910B": (
        *(*_START, *_CORES, _MIXED),
        Parameter("launch.vector_core_ns", 0, 100, tied=(("launch.cube_core_ns", 2),)),
        Parameter("cube.macs_hf32", 1024, 4096, True, tied=(("cube.macs_fp32", 0.5),), rungs=4),
        Parameter("clock_mhz", 1500, 1800, True, "ascend910b4", rungs=3),
        Parameter("hbm.bandwidth", 600e9, 1000e9, True, "ascend910b4", rungs=41),
    ),
    "950": (*_START, _MIXED, Parameter("hbm.efficiency", 0.5, 1, divides=True)),
}
Values = Mapping[Parameter, float]


class Slopes(NamedTuple):
    """Of a workload's cases. Times are over the measured ones."""

    workload: Workload
    weights: np.ndarray
    times: np.ndarray
    slopes: dict[Parameter, np.ndarray]
    start: dict[Parameter, float]  # the scaled values that give `times`

    def loss(self, values: Values) -> float:
        """A weighted mean of the size of the log error."""
        moved = (slope * (p.scaled(values[p]) - self.start[p]) for p, slope in self.slopes.items())
        return self.weights @ np.abs(np.log(np.maximum(self.times + sum(moved), 0.01)))


def slopes_of(workload: Workload) -> Slopes:
    own = [case for case in cases(workload) if case.time_us <= LONGEST_US]

    def times(changes: Mapping[str, float]) -> np.ndarray:
        chip = workload.chip(changes)
        return np.array([case.simulated_us(chip) / case.time_us for case in own])

    start, slopes = times({}), {}
    for p in filter(lambda p: p.of(workload), GENERATIONS[workload.generation]):
        value, step = workload.chip()[p.key], (p.most - p.least) / 10
        moved = value + step if value + step <= p.most else value - step
        slopes[p] = (times(p.changes(moved)) - start) / (p.scaled(moved) - p.scaled(value))
    values = {p: p.scaled(workload.chip()[p.key]) for p in slopes}
    # In a step, half goes by the share of its time, so that both long and short kernels count.
    weights = np.full(len(own), 1 / len(own))
    if workload.is_step:
        shares = np.array([case.total_us for case in own])
        weights = (weights + shares / shares.sum()) / 2
    return Slopes(workload, weights, start, slopes, values)


def fit(parameters: Sequence[Parameter], data: Sequence[Slopes]) -> Values:
    """Coordinate descent, from the middle of each range. What nothing tells of stays at 0."""
    ladders = {p: np.linspace(p.least, p.most, p.rungs).round(3).tolist() for p in parameters}
    told = {p for own in data for p, slope in own.slopes.items() if slope.any()}
    values = {p: ladder[len(ladder) // 2 * (p in told)] for p, ladder in ladders.items()}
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
    left_out = json.loads(LEFT_OUT.read_text())
    for generation in generations:
        own = [slopes for slopes in data if slopes.workload.generation == generation]
        for p, value in fit(GENERATIONS[generation], own).items():
            preset = next(s.workload.chip()[p.key] for s in own if p.of(s.workload))
            print(f"{generation}: {p.key} = {value:g} (the preset has {preset:g})")
        for slopes in (slopes for slopes in own if not slopes.workload.taken_from):
            others = [other for other in own if other.workload.source != slopes.workload.name]
            values = fit(GENERATIONS[generation], others)
            changes = (p.changes(values[p]).items() for p in slopes.slopes)
            left_out[slopes.workload.name] = {key: v for pairs in changes for key, v in pairs}
    LEFT_OUT.write_text(json.dumps(left_out, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or list(GENERATIONS))
