"""`sweep`: lower and time networks at each of many points."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from typing import Any

from npusim.base import limits as stated
from npusim.base.errors import ArgumentError, import_extra, shown, whole
from npusim.base.files import PathLike, as_path, files_read
from npusim.frontends.loading import load_network
from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.ops.graph.network import Network, choices_for
from npusim.ops.kernels.cube.tiling import is_tuned
from npusim.ops.operators.arguments import flag
from npusim.program_runs import require_l2
from npusim.progress import progress
from npusim.running import DEFAULT_CHIP
from npusim.traces.chips import chip_label

from .executors import as_executor, local_processes
from .folder import Out, deliver, folder_for
from .points import Axes, Point, read_axes, read_points
from .result import Row, Sweep, mark_pareto
from .search import BATCH, require_priced, search
from .sensitivity import BEST, rests_on
from .store import Store
from .study import Planned, Study, Workers, read_limits

Workloads = Network | PathLike | Mapping[str, Network | PathLike]


def sweep(
    network: Workloads,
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
    trials: int | None = None,
    seed: int = 0,
    sensitivity: bool = False,
) -> Sweep:
    """Time `network` at every combination of a dict's lists, or at each dict of a list.

    `network` may be a dict of several, by name. The keys of `values` are chip keys, chip,
    keywords of `load_network` and keys of its `parallel`. With `trials`, Optuna chooses at most
    so many points of the grid, from `seed`. Points run on `executor`, or on `workers` local
    processes. With `out`, a folder, each is kept as it finishes and is not run again. A point
    that cannot run, or that passes one of `limits`, is a row with its error. `sensitivity` finds
    the fitted and assumed values that the answer rests on. `l2`, `route`, `tiling` and `exact`
    are those of `run`.
    """
    options = _options(l2, tiling, route, exact)
    seed, sensitivity = whole("seed", seed, 0, 2**31), flag("sensitivity", sensitivity)
    trials = None if trials is None else whole("trials", trials, 1, stated.SWEEP_POINTS)
    axes = _searched(values, trials)
    points = _corners(axes) if axes else read_points(values)
    most = read_limits({} if limits is None else limits)
    executor = None if executor is None else as_executor(executor)
    workers = None if workers is None else whole("workers", workers, 1, 1024)
    with files_read() as inputs:
        workloads = _workloads(network)
        for workload in workloads.values():
            choices_for(workload, route, tiling)  # a wrong name is refused before any point runs
        study = Study(workloads, load_chip(chip), options, most)
        examples = {key: value for point in points for key, value in point.items()}
        planned = [study.plan(point, examples) for point in points]
    keys, folder = tuple(examples), None
    if out is not None:
        wanted = out if isinstance(out, Out) else Out(as_path(out))
        folder = folder_for(
            Sweep(keys, [own.row for own in planned]), wanted, inputs, len(workloads)
        )
    with ExitStack() as stack:
        if folder:
            stack.enter_context(folder.claimed())
        store = Store(folder.path if folder else None)
        missing = len(study.missing(planned, store))
        side_by_side = BATCH * len(workloads) if axes or sensitivity else 0
        pool = executor or stack.enter_context(local_processes(workers, max(missing, side_by_side)))
        team = Workers(store, pool, is_lent=bool(executor))
        if axes and trials:
            planned = search(study, axes, trials, seed, team)
        else:
            with progress("sweep", missing) as advance:
                study.run(planned, team, advance)
        rows = [own.row for own in planned]
        mark_pareto(rows)
        doubts = _doubts(study, planned, team) if sensitivity else None
        result = Sweep(
            keys,
            rows,
            _outcomes=dict(enumerate(map(study.outcomes, planned))),
            rests_on=doubts,
            _title=f"{', '.join(workloads)}, from {chip_label(study.chip({}))}",
            _chips={n: job.chip for n, own in enumerate(planned) for job in own.jobs.values()},
        )
        if folder:
            deliver(result, folder)
    return result


def _options(l2: str, tiling: object, route: object, exact: bool) -> dict[str, Any]:
    """Those of `run`. They are part of a kept point's name."""
    require_l2(l2)
    options: dict[str, Any] = {"l2": l2, "tiling": "tuned" if is_tuned(tiling) else tiling}
    if route is not None:
        options["route"] = route
    if flag("exact", exact):
        options["exact"] = True
    return options


def _searched(values: object, trials: int | None) -> Axes | None:
    """The grid, if `trials` asks for a search of it."""
    if trials is None:
        return None
    if not isinstance(values, Mapping) or not values:
        raise ArgumentError(
            "trials chooses among a grid's points, so values must be a dict of lists, not "
            f"{shown(values)}"
        )
    axes = read_axes(values)
    require_priced(axes)
    import_extra("optuna", "optuna")
    return axes


def _corners(axes: Axes) -> list[Point]:
    """They stand for a search's points until it has chosen them."""
    return [{key: own[end] for key, own in axes.items()} for end in (0, -1)]


def _workloads(given: Workloads) -> dict[str, Network]:
    def loaded(own: Network | PathLike) -> Network:
        return own if isinstance(own, Network) else load_network(own)

    if not isinstance(given, Mapping):
        network = loaded(given)
        return {network.name: network}
    if not 0 < len(given) <= stated.SWEEP_WORKLOADS or not all(type(n) is str for n in given):
        raise ArgumentError(
            f"network is {shown(given)}, but must name from 1 to {stated.SWEEP_WORKLOADS} "
            'networks, as in {"vision": resnet, "language": llama}'
        )
    return {name: loaded(own) for name, own in given.items()}


def _doubts(study: Study, planned: Sequence[Planned], workers: Workers) -> list[Row] | None:
    """Of the best few points, against the unchanged chip if that is one, or else the slowest."""
    ranked = sorted(
        (own for own in planned if not own.row["error"] and own.row["time_us"]), key=_time
    )
    if len(ranked) < 2:
        return None  # an empty list would say that their order holds
    last = next((own for own in ranked[1:] if not own.point), ranked[-1])
    best = [own for own in ranked[:BEST] if _time(own) <= _time(last) and own is not last]
    return rests_on(study, [*best, last], workers)


def _time(planned: Planned) -> float:
    return float(planned.row["time_us"])
