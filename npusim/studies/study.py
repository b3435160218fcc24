"""Study: turns points into rows, by timing each workload on each point's chip."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from math import inf, prod
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

from npusim.base.errors import ArgumentError, Error, shown, unknown
from npusim.base.units import bytes_in
from npusim.fitting import without_advice
from npusim.isa.chip import Chip
from npusim.ops.graph.network import Network
from npusim.progress import progress
from npusim.running import run

from .executors import outcomes
from .points import Point, Variants
from .result import COLUMNS, Row, figures_of
from .store import (
    FIGURES,
    TOTALS,
    Outcome,
    Store,
    point_key,
    require_same_simulator,
    simulator_version,
)

LIMITS = ("area_mm2", "time_us", "energy_j", "power_w", "peak_hbm_bytes")


class Job(NamedTuple):
    """One workload at one point."""

    key: str  # its name in the store
    network: Network
    chip: Chip


class Planned(NamedTuple):
    """A point with what is known of it. If it cannot run, its row says why, and it has no jobs."""

    point: Point
    row: Row
    jobs: dict[str, Job]  # by workload


class Workers(NamedTuple):
    store: Store
    pool: Executor
    is_lent: bool  # the caller's own pool, which outlives the study


class Study:
    def __init__(
        self,
        workloads: Mapping[str, Network],
        chip: Chip,
        options: Mapping[str, Any],
        limits: Mapping[str, float],
    ) -> None:
        self._variants = {name: Variants(network, chip) for name, network in workloads.items()}
        self._first = next(iter(self._variants.values()))
        self._options, self.limits = options, limits
        self._found: dict[str, Outcome] = {}

    def chip(self, point: Point) -> Chip:
        return self._first.chip(point)

    def plan(self, point: Point, examples: Point | None = None, limited: bool = True) -> Planned:
        """Its row has the keys of `examples`, if those are more than its own."""
        chip, figures, jobs = None, dict.fromkeys(COLUMNS), {}
        try:
            chip = self.chip(point)
            figures["area_mm2"] = chip.area_mm2
            if limited and (excess := self._excess(figures)):
                raise Error(excess)
            jobs = {name: self._job(name, point, chip) for name in self._variants}
        except Error as error:
            figures["error"] = str(error)
        return Planned(point, self._first.completed(point, examples or point, chip) | figures, jobs)

    def _job(self, workload: str, point: Point, chip: Chip) -> Job:
        try:
            network, digest = self._variants[workload].network(point)
        except Error as error:
            raise Error(self._blamed(workload, str(error))) from None
        return Job(point_key(digest, chip, self._options), network, chip)

    def _blamed(self, workload: str, error: str) -> str:
        return f"{workload}: {error}" if len(self._variants) > 1 else error

    def missing(self, points: Sequence[Planned], store: Store) -> dict[str, tuple[Point, Job]]:
        """The distinct jobs that are neither done nor kept."""
        jobs: dict[str, tuple[Point, Job]] = {}
        for point, _, own in points:
            for job in own.values():
                if job.key not in self._found and (kept := store.get(job.key)):
                    self._found[job.key] = kept
                if job.key not in self._found:
                    jobs.setdefault(job.key, (point, job))
        return jobs

    def run(self, points: Sequence[Planned], workers: Workers, advance: Callable[[], None]) -> None:
        """Fill in their rows."""
        jobs = self.missing(points, workers.store)
        calls = {
            key: (job.network, job.chip, self._options, simulator_version())
            for key, (_, job) in jobs.items()
        }
        for key, outcome in outcomes(workers.pool, _time_job, calls, cancel=workers.is_lent):
            if isinstance(outcome, str):  # the worker's fault, so it is tried again next time
                self._found[key] = _failure(outcome)
            else:
                self._found[key] = outcome
                workers.store.put(key, jobs[key][0], outcome)
            advance()
        for planned in points:
            if planned.jobs:
                planned.row.update(self._figures(self.outcomes(planned)))
                planned.row["error"] = planned.row["error"] or self._excess(planned.row)

    def outcomes(self, planned: Planned) -> dict[str, Outcome]:
        return {name: self._found[job.key] for name, job in planned.jobs.items()}

    def _figures(self, found: Mapping[str, Outcome]) -> Row:
        for name, outcome in found.items():
            if outcome["error"]:
                return {"error": self._blamed(name, outcome["error"])}
        each = [figures_of(outcome) for outcome in found.values()]
        return each[0] if len(each) == 1 else _together(each)

    def _excess(self, row: Row) -> str | None:
        for name, limit in self.limits.items():
            if (row[name] or 0) > limit:
                return f"{name} is {_figure(row[name])}, over the limit of {_figure(limit)}"
        return None


def _figure(value: float) -> str:
    """Six digits, or all of a large number's, which reads better than an exponent."""
    return f"{value:,.6g}" if value < 1e5 else f"{value:,.0f}"


def _together(rows: Sequence[Row]) -> Row:
    """Geometric means, so that each workload counts alike however long it takes."""

    def mean(name: str) -> float:
        return float(prod(row[name] ** (1 / len(rows)) for row in rows))

    skipped = fmean(row["skipped_us"] / (row["time_us"] or 1) for row in rows)
    return {
        "cycles": round(mean("cycles")),
        "time_us": mean("time_us"),
        "energy_j": mean("energy_j"),
        "skipped_us": skipped * mean("time_us"),
        "power_w": max(row["power_w"] for row in rows),
        "peak_hbm_bytes": max(row["peak_hbm_bytes"] for row in rows),
    }


def read_limits(limits: object) -> Mapping[str, float]:
    if not isinstance(limits, Mapping):
        raise ArgumentError(f'limits is {shown(limits)}, but must be a dict: {{"area_mm2": 600}}')
    limits = dict(limits)
    if isinstance(size := limits.get("peak_hbm_bytes"), str):
        try:
            limits["peak_hbm_bytes"] = bytes_in(size)
        except ValueError as error:
            raise ArgumentError(
                f"the limit on peak_hbm_bytes is {shown(size)}, but {error}"
            ) from None
    for name, most in limits.items():
        if name not in LIMITS:
            raise unknown("limit", name, LIMITS)
        if isinstance(most, bool) or not isinstance(most, Real) or not 0 < float(most) <= inf:
            raise ArgumentError(
                f"the limit on {name} is {shown(most)}, but must be a number above 0"
            )
    return limits


def _failure(error: str) -> Outcome:
    return dict.fromkeys(FIGURES) | {"error": error} | {key: [] for key in TOTALS}


def _time_job(network: Network, chip: Chip, options: Mapping[str, Any], version: str) -> Outcome:
    require_same_simulator(version)
    try:
        with progress("", 0, show=False), without_advice():
            result = run(network, chip=chip, **options)
    except Error as error:
        return _failure(str(error))
    figures = {name: getattr(result, name, None) for name in FIGURES}
    return figures | {key: result.by(key) for key in TOTALS}
