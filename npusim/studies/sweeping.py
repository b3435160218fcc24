"""`sweep`: lower and time a network at every point of a grid."""

from collections.abc import Iterable, Mapping, Sized
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed
from contextlib import nullcontext
from itertools import islice, product
from math import prod
from typing import Any

import numpy as np

from npusim.base import limits
from npusim.base.errors import ArgumentError, Error, shown, unknown, whole
from npusim.base.files import PathLike
from npusim.frontends.loading import load_network, varied
from npusim.isa.chip import KEYS, Chip
from npusim.isa.chipfile import load_chip
from npusim.ops.graph.network import Network
from npusim.progress import progress
from npusim.running import DEFAULT_CHIP, require_l2, require_network_tiling, run

from .executors import local_processes
from .result import Sweep
from .store import Store, network_digest, point_key, simulator_version

_OWN_KEYS = ("chip", "batch", "dtype", "type")


def sweep(
    network: Network | PathLike,
    values: Mapping[str, Iterable[Any]],
    *,
    chip: PathLike | Chip = DEFAULT_CHIP,
    l2: str = "cold",
    executor: Executor | None = None,
    workers: int | None = None,
    out: PathLike | None = None,
    tiling: str | None = None,
) -> Sweep:
    """Time `network` at every combination of `values`: chip keys, chip, batch or dtype.

    Points run on `executor`, or on `workers` local processes. With `out`, a folder, each is kept as
    it finishes and is not run again. A point that cannot run is a row with its error.
    """
    require_l2(l2)
    require_network_tiling(tiling)
    options = {"l2": l2, "tiling": tiling and "tuned"}
    axes, store = _axes(values), Store(out)
    if executor is not None and not hasattr(executor, "submit"):
        raise ArgumentError(
            f"executor is {shown(executor)}, but must be a concurrent.futures.Executor"
        )
    workers = None if workers is None else whole("workers", workers, 1, 1024)
    grid = _Grid(
        network if isinstance(network, Network) else load_network(network), load_chip(chip)
    )
    rows = [dict(zip(axes, point, strict=True)) for point in product(*axes.values())]
    waiting: dict[str, tuple[Network, Chip, list[dict[str, Any]]]] = {}
    for row in rows:
        try:
            workload, digest, target = grid.at(row)
        except Error as error:
            row |= _failure(error)
            continue
        key = point_key(digest, target, options)
        if kept := store.get(key):
            row |= kept
        else:
            waiting.setdefault(key, (workload, target, []))[2].append(row)
    futures: dict[Future[dict[str, Any]], str] = {}
    with (
        progress("sweep", len(waiting)) as advance,
        nullcontext(executor) if executor else local_processes(workers, len(waiting)) as pool,
    ):
        try:
            for key, (workload, target, _) in waiting.items():
                futures[
                    pool.submit(_time_point, workload, target, options, simulator_version())
                ] = key
            for future in as_completed(futures):
                same = waiting[futures[future]][2]
                store.put(futures[future], same[0], future.result())
                for row in same:
                    row |= future.result()
                advance()
        except BrokenExecutor:
            raise Error(
                "a worker of the sweep died, perhaps for lack of memory; run it again with fewer "
                "workers"
            ) from None
        finally:
            for future in futures if executor else ():  # our own pool is ended as a whole
                future.cancel()
    result = Sweep(tuple(axes), rows)
    if store.folder:
        result.save_csv(store.folder.parent / "sweep.csv")
    return result


def _axes(values: object) -> dict[str, list[Any]]:
    if not isinstance(values, Mapping) or not values:
        raise ArgumentError(
            f"values is {shown(values)}, but must be a dict such as "
            f'{{"l1.size": ["256KiB", "1MiB"]}}'
        )
    axes: dict[str, list[Any]] = {}
    for key, given in values.items():
        if _name(key) not in (*_OWN_KEYS, *KEYS):
            raise unknown("sweep key", key, (*_OWN_KEYS, *KEYS))
        if _name(key) in map(_name, axes):
            raise ArgumentError(f"{key} is swept twice")
        several = isinstance(given, Iterable) and not isinstance(given, str | Chip)
        items = list(islice(given, limits.SWEEP_POINTS + 1)) if several else [given]
        if not items:
            raise ArgumentError(f"{key} has no values; give at least one")
        axes[key] = [item.item() if isinstance(item, np.generic) else item for item in items]
    points = prod(
        len(v) if isinstance(v, Sized) and not isinstance(v, str) else len(axes[k])
        for k, v in values.items()
    )
    if points > limits.SWEEP_POINTS:
        raise ArgumentError(
            f"the sweep has {points:,} points; the limit is {limits.SWEEP_POINTS:,}"
        )
    return axes


def _name(key: object) -> str:
    name = str(key).strip().lower()
    return "dtype" if name == "type" else name


class _Grid:
    def __init__(self, network: Network, chip: Chip) -> None:
        self.network, self.chip = network, chip
        self._networks: dict[str, tuple[Network, str]] = {}

    def at(self, point: Mapping[str, Any]) -> tuple[Network, str, Chip]:
        changes = {_name(key): value for key, value in point.items()}
        variant = changes.pop("batch", None), changes.pop("dtype", None)
        if repr(variant) not in self._networks:
            network = varied(self.network, *variant)
            self._networks[repr(variant)] = network, network_digest(network)
        return *self._networks[repr(variant)], load_chip(changes.pop("chip", self.chip)).replace(
            changes
        )


def _failure(error: Error) -> dict[str, Any]:
    return {"cycles": None, "time_us": None, "error": str(error)}


def _time_point(
    network: Network, chip: Chip, options: Mapping[str, Any], version: str
) -> dict[str, Any]:
    if version != simulator_version():
        raise Error(
            f"a worker has npusim {simulator_version()}, not {version}; install the same on all"
        )
    try:
        with progress("", 0, show=False):
            result = run(network, chip=chip, **options)
    except Error as error:
        return _failure(error)
    return {"cycles": result.cycles, "time_us": result.time_us, "error": None}
