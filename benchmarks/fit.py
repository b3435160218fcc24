"""Fits the presets' values that are marked as fitted: python -m benchmarks.fit [GENERATION ...]

Each kernel's time is close to linear in each value, so one pass over the measurements for each
gives a model that can be fitted to any of them at once. It is fitted to all, for the presets; and
without each source in turn, for silicon/left_out.json. Run it again after a large step, as
lowering and the slopes follow the presets.
"""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

import npusim
from benchmarks.measured import FOLDER, WORKLOADS, Case, Workload, cases

LEFT_OUT = FOLDER / "left_out.json"
LONGEST_US = 8000  # longer kernels are slow to time, and say no more
_MOST_ROUNDS = 12
SLOW = 1.5  # times the measured time, past which ours is in excess
_EXCESS = 10  # how many times over that counts


class Evidence(NamedTuple):
    """The measurements that show a value alone. Whole times would let it stand in for others."""

    parts: tuple[str, ...]  # pipes, "launch" or the whole "time", added up
    kinds: str = ""  # of kernel, as a pattern
    least_us: float = 0
    over: float = 1  # how many times an error counts if our time is the longer

    def measured(self, case: Case) -> float:
        """0 if the case has none."""
        total = sum({"time": case.time_us, **case.busy_us}.get(part, 0) for part in self.parts)
        return total if total >= self.least_us and re.match(self.kinds, case.kind) else 0


_TIME, _CUBE = Evidence(("time",)), Evidence(("cube",))
_LAUNCH = Evidence(("launch",), over=3)  # a cold start can add to it
# The vendor's scalar code does all that ours does, and more. A short time is the set-up's.
_ISSUES = Evidence(("scalar",), least_us=2, over=9)
_LISTS = Evidence(("scalar",), "TransData|Transpose", least_us=2)
_BURSTS = Evidence(("mte2", "mte3"), "TransData|ReduceSum", least_us=2)
_LOADS = Evidence(("mte1",), least_us=2)
_INDICES = Evidence(("time",), "Gather|UnsortedSegmentSum", least_us=100, over=3)


class Parameter(NamedTuple):
    key: str
    least: float
    most: float
    divides: bool = False  # whether times go with its inverse
    preset: str = ""  # the one that it belongs to, if not all of the generation
    tied: tuple[tuple[str, float], ...] = ()  # other keys that it sets, as so many times itself
    evidence: Evidence = _TIME
    rungs: int = 101  # values that are tried, from the least to the most

    def scaled(self, value: float) -> float:
        return 1 / value if self.divides else value

    def of(self, workload: Workload) -> bool:
        return self.preset in ("", workload.preset)

    def changes(self, value: float) -> dict[str, float]:
        return {self.key: value} | {key: value * times for key, times in self.tied}


_START = (Parameter("scalar.setup_cycles", 0, 2000), Parameter("launch.cold_core_ns", 0, 400))
_CORES = (
    Parameter("launch.base_ns", 0, 2000, evidence=_LAUNCH),
    Parameter("scalar.issue_cycles", 1, 51, evidence=_ISSUES),
    Parameter("scalar.address_list_cycles", 0, 1000, evidence=_LISTS),
    Parameter("mte.ragged_burst_cycles", 0, 100, evidence=_BURSTS),
    Parameter("mte.transpose_startup", 0, 400, evidence=_LOADS),
)
_MIXED = Parameter("hbm.mixed_efficiency", 0.5, 1, divides=True)
_CORE = Parameter("launch.vector_core_ns", 0, 100, evidence=_LAUNCH)
GENERATIONS = {
    "910A": (
        *(*_START, *_CORES, _MIXED, _CORE),
        Parameter("launch.cube_core_ns", 0, 200, evidence=_LAUNCH),
        Parameter("scalar.index_cycles", 0, 200, evidence=_INDICES),
    ),
    "910B": (
        *(*_START, *_CORES, _MIXED, _CORE._replace(tied=(("launch.cube_core_ns", 2),))),
        Parameter("cube.macs_fp32", 512, 2048, True, evidence=_CUBE, rungs=4),
        Parameter("clock_mhz", 1500, 1800, True, "ascend910b4", evidence=_CUBE, rungs=3),
        Parameter("hbm.bandwidth", 600e9, 1000e9, True, "ascend910b4", rungs=41),
    ),
    "950": (*_START, _MIXED, Parameter("hbm.efficiency", 0.5, 1, divides=True)),
}
Values = Mapping[Parameter, float]


class Slopes(NamedTuple):
    """Of one kind of evidence in a workload's cases. Times are over the measured ones."""

    workload: Workload
    evidence: Evidence
    shares: np.ndarray  # of the workload's time, if it is a step
    times: np.ndarray
    slopes: dict[Parameter, np.ndarray]
    start: dict[Parameter, float]  # the scaled values that give `times`

    def loss(self, values: Values) -> float:
        """The mean size of the log error. Half goes by time, so long and short kernels count."""
        moved = (slope * (p.scaled(values[p]) - self.start[p]) for p, slope in self.slopes.items())
        times = np.maximum(self.times + sum(moved), 0.01)
        errors = np.abs(np.log(times))
        if self.evidence != _TIME:
            return errors @ np.where(times > 1, self.evidence.over, 1)
        excess = self.shares @ np.maximum(times - SLOW, 0) * self.workload.is_step
        return (errors.mean() + self.shares @ errors) / 2 + _EXCESS * excess


def slopes_of(workload: Workload) -> list[Slopes]:
    own, chip = [case for case in cases(workload) if case.time_us <= LONGEST_US], workload.chip()
    parameters = [p for p in GENERATIONS[workload.generation] if p.of(workload)]
    start, moved = [case.simulated(chip) for case in own], {}
    for p in parameters:
        step = (p.most - p.least) / 10
        value = chip[p.key] + (step if chip[p.key] + step <= p.most else -step)
        changed = workload.chip(p.changes(value))
        moved[p] = (
            [case.simulated(changed) for case in own],
            p.scaled(value) - p.scaled(chip[p.key]),
        )

    def of(evidence: Evidence, known: Sequence[int]) -> Slopes:
        def ratios(times: Sequence[Mapping[str, float]]) -> np.ndarray:
            ours = [sum(times[at][part] for part in evidence.parts) for at in known]
            return np.divide(ours, [evidence.measured(own[at]) for at in known])

        totals = np.array([own[at].total_us if workload.is_step else 1.0 for at in known])
        slopes = {p: (ratios(times) - ratios(start)) / step for p, (times, step) in moved.items()}
        values = {p: p.scaled(chip[p.key]) for p in parameters}
        return Slopes(workload, evidence, totals / totals.sum(), ratios(start), slopes, values)

    return [
        of(evidence, known)
        for evidence in sorted({p.evidence for p in parameters})
        if (known := [at for at, case in enumerate(own) if evidence.measured(case)])
    ]


def fit(parameters: Sequence[Parameter], data: Sequence[Slopes]) -> Values:
    """Coordinate descent from the middle of each range, each value on its own evidence."""
    ladders = {p: np.linspace(p.least, p.most, p.rungs).round(3).tolist() for p in parameters}
    values, told = {p: ladder[len(ladder) // 2] for p, ladder in ladders.items()}, {}
    for p in parameters:
        telling = [own for own in data if np.any(own.slopes.get(p, 0))]
        told[p] = [own for own in telling if own.evidence == p.evidence]
        if not told[p] and p.evidence == _CUBE:  # a long product's whole time shows it too
            told[p] = [own for own in telling if own.evidence == _TIME]
        if not told[p]:  # every kernel has a launch and issues, so those are another generation's
            if p.evidence in (_LAUNCH, _ISSUES):
                values[p] = npusim.load_chip("ascend910b2")[p.key]
            elif not p.divides:  # a cost that nothing shows is none, and a rate stays in the middle
                values[p] = 0
    for _ in range(_MOST_ROUNDS):
        for p in filter(told.get, parameters):
            tried = ({**values, p: value} for value in (values[p], *ladders[p]))
            values = min(tried, key=lambda own, p=p: sum(slopes.loss(own) for slopes in told[p]))
    return values


def main(generations: Sequence[str]) -> None:
    chosen = [workload for workload in WORKLOADS if workload.generation in generations]
    with ProcessPoolExecutor() as pool:
        data = sum(pool.map(slopes_of, chosen), [])
    left_out = json.loads(LEFT_OUT.read_text())
    for generation in generations:
        own = [slopes for slopes in data if slopes.workload.generation == generation]
        for p, value in fit(GENERATIONS[generation], own).items():
            preset = next(s.workload.chip()[p.key] for s in own if p.of(s.workload))
            print(f"{generation}: {p.key} = {value:g} (the preset has {preset:g})")
        for slopes in own:
            if slopes.workload.taken_from or slopes.evidence != _TIME:
                continue
            others = [other for other in own if other.workload.source != slopes.workload.name]
            values = fit(GENERATIONS[generation], others)
            changes = (p.changes(values[p]).items() for p in slopes.slopes)
            left_out[slopes.workload.name] = {key: v for pairs in changes for key, v in pairs}
    LEFT_OUT.write_text(json.dumps(left_out, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or list(GENERATIONS))
