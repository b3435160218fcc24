"""`plan`: the ways are ranked by a bound, and those that could be among the fastest simulated."""

import heapq
import os
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import nullcontext
from itertools import count, islice
from math import inf
from typing import Any

from npusim.base import limits
from npusim.base.collector import fewer_collections
from npusim.base.errors import ArgumentError, Error, shown, whole
from npusim.base.files import PathLike
from npusim.base.units import size_text
from npusim.fitting import NoRoom, without_advice
from npusim.frontends.language.built_in import CONFIGS
from npusim.frontends.language.loading import Source, language_network, model_dtype, read_model
from npusim.isa.chip import Chip, usable_bytes
from npusim.isa.chipfile import load_chip
from npusim.network_runs import lacks_bfloat16
from npusim.progress import progress
from npusim.running import DEFAULT_CHIP, run
from npusim.traces.chips import chip_label

from ..executors import as_executor, local_processes, outcomes
from ..store import TOTALS, require_same_simulator, simulator_version
from .bounds import Bounds
from .result import FASTEST, FIGURES, Plan, Row
from .ways import Way, all_ways

_SURELY = 0.98  # of the room: a bound on memory this low means that the way fits


@fewer_collections()
def plan(
    model: PathLike,
    *,
    chips: int,
    global_batch: int,
    seq: int,
    chip: PathLike | Chip = DEFAULT_CHIP,
    dtype: object = "bfloat16",
    executor: Executor | None = None,
    workers: int | None = None,
) -> Plan:
    """The ways to train a language model with AdamW that fit the HBM, fastest first.

    `model` is a built-in's name, a config.json or its folder. `global_batch` is the sequences of a
    whole step. Simulations run on `executor`, or on `workers` local processes, as a sweep's do.
    """
    sizes = whole("chips", chips, 1, limits.CHIPS), whole("global_batch", global_batch, 1, 2**24)
    seq, dtype = whole("seq", seq, 1, limits.TOKENS), model_dtype(dtype)
    executor = None if executor is None else as_executor(executor)
    at_once = (os.cpu_count() or 1) if workers is None else whole("workers", workers, 1, 1024)
    if not (found := read_model(model)):
        raise ArgumentError(
            f"model is {shown(model)}, but must be a language model: a config.json, its folder or "
            f"one of {', '.join(CONFIGS)}"
        )
    source, target = Source(*found, True, "adamw", "torch_npu"), load_chip(chip)
    if dtype == "bfloat16" and dtype not in target.cube.dtypes:
        raise ArgumentError(lacks_bfloat16(target))
    with progress("plan", FASTEST) as advance:
        search = _Search(source, target, dtype, seq, *sizes)
        ways = search.next_ways(FASTEST)  # first, so that forked workers know the probes' kernels
        with nullcontext(executor) if executor else local_processes(workers, FASTEST) as pool:
            while ways:
                calls = {
                    str(n): (source, w, target, dtype, seq, simulator_version())
                    for n, w in enumerate(ways)
                }
                done = dict(
                    _counted(outcomes(pool, _simulate, calls, cancel=bool(executor)), advance)
                )
                for key, way in zip(calls, ways, strict=True):
                    search.take(way, done[key])
                ways = search.next_ways(min(at_once, FASTEST))
    title = f"{source.name} on {chips:,} x {chip_label(target)}"
    title += f": {global_batch:,} sequences of {seq:,} tokens a step, {dtype}, AdamW"
    rows = sorted(search.rows, key=lambda row: row["time_us"])
    return Plan(title, rows, search.finish(), [row.pop("times") for row in rows])


def _counted(results: Iterator[tuple[str, Any]], advance: Any) -> Iterator[tuple[str, Any]]:
    for result in results:
        advance()
        yield result


class _Search:
    def __init__(
        self, source: Source, chip: Chip, dtype: str, seq: int, chips: int, global_batch: int
    ) -> None:
        self.rows: list[Row] = []
        self._left_out: list[tuple[float, Row]] = []  # each with how far it is from being taken
        self._room, self._blocks = usable_bytes(chip), source.shape.blocks
        # Each way after its bound, its number, and whether the bound is from its own probe.
        self._heap: list[tuple[float, int, bool, Way]] = []
        self._numbers = count()
        found = list(all_ways(source.shape, chips, global_batch, seq))
        ways = [way for way in found if isinstance(way, Way)]
        self._bounds = Bounds(source, chip, dtype, seq, max((w.batch for w in ways), default=1))
        for own in found:
            if isinstance(own, Way):
                self._add(own)
            else:
                self._left_out.append((inf, own._asdict() | {"reason": "split"}))

    def _leave_out(self, way: Way, reason: str, why: str, distance: float = 0) -> None:
        self._left_out.append((distance, way.keywords | {"reason": reason, "why": why}))

    def _add(self, way: Way, missed: float = 0) -> None:
        """With the least recomputation, from its own on, with which it might fit.

        `missed` are bytes that its bound was found to leave out.
        """
        bounds, most = self._bounds, -(-self._blocks // way.recipe.pp)
        least = bounds.static_bytes(way)
        least = bounds.memory(way._replace(recompute=True)) if least <= self._room else least
        if least > self._room:
            why = (
                f"it needs at least {size_text(least)}, and a step may use {size_text(self._room)}"
            )
            self._leave_out(way, "memory", why, least)
            return
        if self._shards_needlessly(way):
            why = "a lower level of zero fits, and uses the links less"
            self._leave_out(way, "time", why, inf)
            return
        counts = range(most if way.recompute is True else way.recompute, most + 1)
        room = self._room - missed

        def fits(count: int) -> bool:
            return bounds.memory(way._replace(recompute=count)) <= room

        # The first block that is recomputed may cost memory, but each further one saves some.
        count = counts[
            0 if fits(counts[0]) else bisect_left(counts, True, hi=len(counts) - 1, key=fits)
        ]
        way = way._replace(recompute=count == most or count or False)
        entry = bounds.time(way), next(self._numbers), bounds.is_probed(way), way
        heapq.heappush(self._heap, entry)

    def _shards_needlessly(self, way: Way) -> bool:
        """With one micro-batch, the second level uses the links no more than the first."""
        recipe = way.recipe
        if recipe.zero < (2 if recipe.accumulate > 1 else 3) or not self._bounds.is_probed(way):
            return False
        lower = Way(way.batch, recipe._replace(zero=recipe.zero - 1))
        return self._bounds.memory(lower) <= _SURELY * self._room

    def next_ways(self, most: int) -> list[Way]:
        return list(islice(self._hopeful(), most))

    def _hopeful(self) -> Iterator[Way]:
        times = sorted(row["time_us"] for row in self.rows)
        to_beat = times[FASTEST - 1] if len(times) >= FASTEST else inf
        while self._heap and self._heap[0][0] < to_beat:
            *_, was_probed, way = heapq.heappop(self._heap)
            if was_probed:
                yield way
                continue
            if not self._bounds.is_probed(way):
                self._bounds.probe(way)
            self._add(way)

    def take(self, way: Way, outcome: Row | str) -> None:
        if isinstance(outcome, str):
            self._leave_out(way, "error", outcome)
        elif "why" not in outcome:
            self.rows.append(way.keywords | outcome)
        else:
            self._leave_out(way, outcome["reason"], outcome["why"])
            if outcome["reason"] == "memory" and way.recompute is not True:
                missed = outcome["peak"] - self._bounds.memory(way)
                self._add(way._replace(recompute=way.recompute + 1), missed)

    def finish(self) -> list[Row]:
        """What was left out, the nearest misses first."""
        for bound, *_, way in self._heap:
            self._leave_out(way, "time", f"it takes at least {bound / 1000:,.1f} ms", bound)
        return [row for _, row in sorted(self._left_out, key=lambda entry: entry[0])]


def _simulate(source: Source, way: Way, chip: Chip, dtype: str, seq: int, version: str) -> Row:
    require_same_simulator(version)
    sizes: dict[str, Any] = {
        "batch": way.batch,
        "dtype": dtype,
        "seq": seq,
        "recompute": way.recompute,
    }
    try:
        with progress("", 0, show=False), without_advice():
            result = run(language_network(source, way.recipe, **sizes), chip=chip)
    except NoRoom as error:
        return {"reason": "memory", "why": str(error), "peak": error.peak}
    except Error as error:
        return {"reason": "error", "why": str(error)}
    times = {key: {total[key]: total["time_us"] for total in result.by(key)} for key in TOTALS}
    return {name: getattr(result, name) for name in (*FIGURES, "breakdown")} | {"times": times}
