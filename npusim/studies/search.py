"""`trials`: Optuna chooses which points of a grid to run."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf, log, prod
from random import Random
from typing import Any

from npusim.base.errors import ArgumentError, import_extra
from npusim.isa.area import PRICED_KEYS
from npusim.isa.chip import chip_keys
from npusim.progress import progress

from .points import Axes, key_name
from .result import AIMS
from .study import Planned, Study, Workers

Place = tuple[int, ...]  # along each axis
BATCH = 8  # points that run side by side. It is fixed, so that a search is the same on any workers
_ASKS = 4  # for a new point, before one is taken at random
_MOST_DRAWN = 20_000  # random points, among which a large grid must have some within the limits
_WORST = 1e3  # the logarithm of each aim, for a point that fails or passes a limit


def require_priced(axes: Axes) -> None:
    for key, values in axes.items():
        name = key_name(key)
        if len(values) > 1 and name in chip_keys() and name not in PRICED_KEYS:
            raise ArgumentError(
                f"{key} costs no area or energy, so a search would take its best value for "
                "nothing. Give it one value, or sweep it without trials. A search may vary "
                + ", ".join(PRICED_KEYS)
            )


def search(study: Study, axes: Axes, trials: int, seed: int, workers: Workers) -> list[Planned]:
    """In the grid's order. A chip that is too large takes no trial, and is left out."""
    chooser, done = _Chooser(study, axes, seed), dict[Place, Planned]()
    with progress("search", trials) as advance:
        while batch := chooser.batch(min(BATCH, trials - len(done))):
            study.run(list(batch.values()), workers, lambda: None)
            for place, planned in batch.items():
                chooser.tell(place, planned.row)
                advance()
            done |= batch
    refused = _faults(study, chooser.refused) if done else chooser.refused
    found = done | dict(list(refused.items())[:trials])
    return [found[place] for place in sorted(found)]


def _faults(study: Study, refused: Mapping[Place, Planned]) -> dict[Place, Planned]:
    """One point for each error but that of the area, so that a mistyped value is seen."""
    most = study.limits.get("area_mm2", inf)
    places: dict[str, Place] = {}
    for place, planned in refused.items():
        if (planned.row["area_mm2"] or 0) <= most:
            places.setdefault(planned.row["error"], place)
    return {place: refused[place] for place in places.values()}


class _Chooser:
    """Two samplers take turns: one looks for the front, and one for its fastest end."""

    def __init__(self, study: Study, axes: Axes, seed: int) -> None:
        optuna = self._optuna = import_extra("optuna", "optuna")
        self._study, self._axes = study, axes
        self._space = {
            key: optuna.distributions.IntDistribution(0, len(values) - 1)
            for key, values in axes.items()
        }
        self._samplers = [self._sampler(aims, seed) for aims in (1, len(AIMS))]
        self._drawn = _at_random([len(values) for values in axes.values()], Random(seed))
        self._seen: set[Place] = set()
        self.refused: dict[Place, Planned] = {}

    def _sampler(self, aims: int, seed: int) -> Any:
        optuna = self._optuna
        level = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces each new study
        try:
            sampler = optuna.samplers.TPESampler(seed=seed + aims, n_startup_trials=2 * BATCH)
            return optuna.create_study(directions=["minimize"] * aims, sampler=sampler)
        finally:
            optuna.logging.set_verbosity(level)

    def batch(self, count: int) -> dict[Place, Planned]:
        found = {}
        for turn in range(count):
            for place, is_asked in self._candidates(self._samplers[turn % 2]):
                if place in self._seen:
                    continue
                self._seen.add(place)
                pairs = zip(self._axes.items(), place, strict=True)
                planned = self._study.plan({key: values[at] for (key, values), at in pairs})
                if planned.jobs:
                    found[place] = planned
                    break
                self.refused[place] = planned
                if is_asked:
                    self.tell(place, planned.row)
        return found

    def _candidates(self, sampler: Any) -> Iterator[tuple[Place, bool]]:
        for _ in range(_ASKS):
            trial = sampler.ask(self._space)
            # Both samplers learn of a point through `tell`, whichever asked for it.
            sampler.tell(trial, state=self._optuna.trial.TrialState.FAIL)
            yield tuple(trial.params[key] for key in self._axes), True
        for place in self._drawn:
            yield place, False

    def tell(self, place: Place, row: Mapping[str, Any]) -> None:
        values = [log(max(row[aim] or 0, 1e-30)) for aim in AIMS]
        if row["error"]:  # the further past a limit, the worse
            ratios = ((row[name] or 0) / most for name, most in self._study.limits.items())
            values = [_WORST + max(ratios, default=0)] * len(AIMS)
        for sampler in self._samplers:
            trial = self._optuna.trial.create_trial(
                params=dict(zip(self._axes, place, strict=True)),
                distributions=self._space,
                values=values[: len(sampler.directions)],
            )
            sampler.add_trial(trial)


def _at_random(counts: Sequence[int], random: Random) -> Iterator[Place]:
    """Each point of a small grid once, or some of a large one."""
    size = prod(counts)
    numbers = (random.randrange(size) for _ in range(_MOST_DRAWN))
    for number in random.sample(range(size), size) if size <= _MOST_DRAWN else numbers:
        yield tuple(number // prod(counts[at + 1 :]) % count for at, count in enumerate(counts))
