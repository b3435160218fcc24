"""`sweep`: lower and time a network at each of many points."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from math import inf
from numbers import Real
from typing import Any, NamedTuple

from npusim.base.errors import ArgumentError, Error, shown, unknown, whole
from npusim.base.files import PathLike, as_path, files_read
from npusim.base.units import bytes_in
from npusim.fitting import without_advice
from npusim.frontends.loading import load_network
from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.ops.graph.network import Network, choices_for
from npusim.ops.kernels.cube.tiling import is_tuned
from npusim.ops.operators.arguments import flag
from npusim.program_runs import require_l2
from npusim.progress import progress
from npusim.running import DEFAULT_CHIP, run

from .executors import as_executor, local_processes, outcomes
from .folder import Out, deliver, folder_for
from .points import Point, Variants, read_points
from .result import COLUMNS, Row, Sweep, mark_pareto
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


def sweep(
    network: Network | PathLike,
    values: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]],
    *,
    chip: PathLike | Chip = DEFAULT_CHIP,
    l2: str = "cold",
    executor: Executor | None = None,
    workers: int | None = None,
    out: PathLike | Out | None = None,
    tiling: object = None,
    limits: Mapping[str, float] | None = None,
    exact: bool = False,
    route: object = None,
) -> Sweep:
    """Time `network` at every combination of a dict's lists, or at each dict of a list.

    The keys are chip keys, chip, keywords of `load_network` and keys of its `parallel`.
    Points run on `executor`, or on
    `workers` local processes. With `out`, a folder, each is kept as it finishes and is not run
    again. A point that cannot run, or that passes one of `limits`, is a row with its error.
    `l2`, `route`, `tiling` and `exact` are those of `run`.
    """
    require_l2(l2)
    options: dict[str, Any] = {"l2": l2, "tiling": "tuned" if is_tuned(tiling) else tiling}
    if route is not None:
        options["route"] = route
    if flag("exact", exact):  # the options are part of a kept point's name
        options["exact"] = True
    points, most = read_points(values), _limits({} if limits is None else limits)
    executor = None if executor is None else as_executor(executor)
    workers = None if workers is None else whole("workers", workers, 1, 1024)
    with files_read() as inputs:
        workload = network if isinstance(network, Network) else load_network(network)
        choices_for(workload, route, tiling)  # a wrong name is refused before any point runs
        variants = Variants(workload, load_chip(chip))
        rows, jobs = _planned(points, variants, options, most)
    keys = tuple({key: None for point in points for key in point})
    folder = None
    if out is not None:
        wanted = out if isinstance(out, Out) else Out(as_path(out))
        folder = folder_for(Sweep(keys, rows), wanted, inputs)
    with folder.claimed() if folder else nullcontext():
        store = Store(folder.path if folder else None)
        found = _timed(jobs, options, store, executor, workers)
        totals = {place: found[key] for key, job in jobs.items() for place in job.places}
        for place, outcome in totals.items():
            rows[place] |= {name: outcome[name] for name in FIGURES}
            rows[place]["error"] = outcome["error"] or _excess(rows[place], most)
        mark_pareto(rows)
        result = Sweep(keys, rows, totals)
        if folder:
            deliver(result, folder)
    return result


class _Job(NamedTuple):
    """A distinct point."""

    point: Point
    network: Network
    chip: Chip
    places: list[int]  # the rows that it gives


def _planned(
    points: Sequence[Point],
    variants: Variants,
    options: Mapping[str, Any],
    most: Mapping[str, float],
) -> tuple[list[Row], dict[str, _Job]]:
    """The rows, with what is known without running, and the jobs that fill in the rest."""
    examples = {key: value for point in points for key, value in point.items()}
    rows: list[Row] = []
    jobs: dict[str, _Job] = {}
    for place, point in enumerate(points):
        chip, figures = None, dict.fromkeys(COLUMNS)
        try:
            chip = variants.chip(point)
            figures["area_mm2"] = chip.area_mm2
            if excess := _excess(figures, most):
                raise Error(excess)
            network, digest = variants.network(point)
        except Error as error:
            figures["error"] = str(error)
        else:
            key = point_key(digest, chip, options)
            jobs.setdefault(key, _Job(point, network, chip, [])).places.append(place)
        rows.append(variants.completed(point, examples, chip) | figures)
    return rows, jobs


def _timed(
    jobs: Mapping[str, _Job],
    options: Mapping[str, Any],
    store: Store,
    executor: Executor | None,
    workers: int | None,
) -> dict[str, Outcome]:
    found = {key: kept for key in jobs if (kept := store.get(key))}
    calls = {
        key: (job.network, job.chip, options, simulator_version())
        for key, job in jobs.items()
        if key not in found
    }
    with (
        progress("sweep", len(calls)) as advance,
        nullcontext(executor) if executor else local_processes(workers, len(calls)) as pool,
    ):
        for key, outcome in outcomes(pool, _time_point, calls, cancel=bool(executor)):
            if isinstance(outcome, str):  # the worker's fault, so it is tried again next time
                found[key] = _failure(outcome)
            else:
                found[key] = outcome
                store.put(key, jobs[key].point, outcome)
            advance()
    return found


def _limits(limits: object) -> Mapping[str, float]:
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


def _excess(row: Mapping[str, Any], most: Mapping[str, float]) -> str | None:
    figures = {**row, "power_w": row["time_us"] and row["energy_j"] / row["time_us"] * 1e6}
    for name, limit in most.items():
        if (figures[name] or 0) > limit:
            return f"{name} is {figures[name]:,.6g}, over the limit of {limit:,.6g}"
    return None


def _failure(error: str) -> Outcome:
    return dict.fromkeys(FIGURES) | {"error": error} | {key: [] for key in TOTALS}


def _time_point(network: Network, chip: Chip, options: Mapping[str, Any], version: str) -> Outcome:
    require_same_simulator(version)
    try:
        with progress("", 0, show=False), without_advice():
            result = run(network, chip=chip, **options)
    except Error as error:
        return _failure(str(error))
    figures = {name: getattr(result, name, None) for name in FIGURES}
    return figures | {key: result.by(key) for key in TOTALS}
