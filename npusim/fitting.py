"""Whether a step fits the HBM; and if not, what holds it, and which options would make it fit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from math import ceil, lcm
from typing import Any, NamedTuple

from npusim.base.errors import ArgumentError
from npusim.base.units import size_text
from npusim.isa.chip import Chip, usable_bytes
from npusim.isa.code import gm_bytes
from npusim.isa.program import Program
from npusim.machine.placing import Placement, Timed
from npusim.machine.timing import cycles_alone, require_steps
from npusim.ops.graph.choices import Choices
from npusim.ops.graph.lower import lower_stage
from npusim.ops.graph.network import Network, changed
from npusim.ops.graph.recipe import PARALLEL_KEYS, Recipe
from npusim.program_runs import Options, placed
from npusim.traces.schedule import Held, by_kind, kinds_text

Changes = dict[str, Any]
_MOST_TRIALS = 3  # of each option
_MOST_REPLICAS = 1024
_ADVISES = ContextVar("advises", default=True)


class NoRoom(ArgumentError):
    """A step does not fit the HBM."""

    peak = 0  # bytes
    with_flags = ""  # the message for the command line


class _Way(NamedTuple):
    """One piece of advice, for Python and for the command line."""

    keywords: str
    flags: str


@contextmanager
def without_advice() -> Iterator[None]:
    """For the many points of a study, as trying other ways takes some seconds."""
    token = _ADVISES.set(False)
    try:
        yield
    finally:
        _ADVISES.reset(token)


def programs_of(network: Network, chip: Chip, choices: Choices | None = None) -> list[Program]:
    """One for each stage, for timing."""
    stages = network._job.stages
    return [lower_stage(network, own, chip, cycles_alone, choices).program for own in stages]


def _untimed(network: Network, programs: Sequence[Program], chip: Chip) -> list[Held]:
    return Placement(list(map(Timed, programs)), network._recipe.pipeline, chip).held()


def _held(
    network: Network, programs: Sequence[Program], chip: Chip, options: Options
) -> list[Held]:
    """As in a run. A transfer keeps its tensors until it ends, so many chips must be timed."""
    if network._recipe.chips == 1:
        return _untimed(network, programs, chip)
    for program in programs:
        require_steps(program, whole=options.exact)
    return placed(programs, network._recipe.pipeline, chip, options).held()


def require_room(
    network: Network,
    programs: Sequence[Program],
    chip: Chip,
    options: Options,
    placement: Placement | None = None,
) -> None:
    """Without the schedule, it refuses only a step of which one micro-batch is too much."""
    room = usable_bytes(chip)
    if not placement and max(map(gm_bytes, programs)) <= room:
        return
    held = placement.held() if placement else _untimed(network, programs, chip)
    if _total(held) <= room:
        return
    if _ADVISES.get() and not placement:  # so that the hbm.size advised is enough
        with suppress(ArgumentError):
            held = _held(network, programs, chip, options)
    peak = _total(held)
    message = (
        f"the step would take {peak:,} bytes ({size_text(peak)}: {kinds_text(held)}), but the HBM "
        f"of {chip.name} has {size_text(chip.hbm.size)}, of which hbm.usable leaves "
        f"{size_text(room)}"
    )
    advice = _Way("", "")
    if _ADVISES.get():
        size = f"hbm.size={ceil(peak / chip.hbm.usable / 2**20)}MiB"
        ways = [*_Advice(network, held, chip, options).ways(), _Way(size, f"--set {size}")]
        can_plan = bool(network._anatomy.chunks and network._anatomy.gradients)
        plan = ". `npusim plan` finds the fastest split over many chips" * can_plan
        lists = ("; or with ".join(own) for own in zip(*ways, strict=True))
        advice = _Way(*(f". It would fit with {listed}{plan}" for listed in lists))
    error = NoRoom(message + advice.keywords)
    error.peak, error.with_flags = peak, message + advice.flags
    raise error


def _total(held: Sequence[Held]) -> int:
    return sum(own.bytes for own in held)


class _Advice:
    """A rough figure says which changes are worth trying. Each is then lowered, to be sure."""

    def __init__(
        self, network: Network, held: Sequence[Held], chip: Chip, options: Options
    ) -> None:
        self._options = options
        self._network, self._chip, self._room = network, chip, usable_bytes(chip)
        self._recipe, self._settings = network._recipe, network._settings
        self._kinds = dict.fromkeys(("weight", "gradient", "optimizer"), 0) | by_kind(held)
        if network._anatomy.gradients:  # at the peak, the backward pass may not have begun
            self._kinds["gradient"] = max(self._kinds["gradient"], self._kinds["weight"])
        self._static = sum(self._kinds[kind] for kind in ("weight", "gradient", "optimizer"))
        self._passing = sum(self._kinds.values()) - self._static  # which shrinks with the batch

    def ways(self) -> list[_Way]:
        recompute, batches = self._recompute(), list(self._batches())
        options = [recompute, batches, self._narrower(), self._sharded(), self._split()]
        options += [self._quantised(), self._experts_spread()]
        ways = [way for trials in options if (way := self._first(trials))]
        least = {key: value for own in (*recompute, *batches[-1:]) for key, value in own.items()}
        if not ways and least:
            together = [
                [least],
                *([least | x for x in own] for own in (self._sharded(True), self._split(True))),
            ]
            ways = [way for trials in together if (way := self._first(trials))][:2]
        if not self._settings and self._passing and self._static < self._room:
            ways += self._for_capture()
        return ways

    def _first(self, trials: Sequence[Changes]) -> _Way | None:
        for changes in trials[:_MOST_TRIALS] if self._is_hopeful(trials) else ():
            with suppress(ArgumentError):
                network = changed(self._network, changes)
                programs = programs_of(network, self._chip)
                if _total(_untimed(network, programs, self._chip)) > self._room:
                    continue  # which spares the timing
                peak = _total(_held(network, programs, self._chip, self._options))
                if peak <= self._room:
                    spelt = _spelt(changes, network._recipe)
                    return _Way(*(f"{words} ({size_text(peak)})" for words in spelt))
        return None

    def _is_hopeful(self, trials: Sequence[Changes]) -> bool:
        """Recomputing or a smaller batch cannot help where the weights alone are too much."""
        only_activations = all(own.keys() <= {"recompute", "batch", "accumulate"} for own in trials)
        return self._static < self._room or not only_activations

    def _recompute(self) -> list[Changes]:
        can = self._settings.get("recompute", True) is not True and self._network._anatomy.gradients
        return [{"recompute": True}] if can else []

    def _batches(self) -> Iterator[Changes]:
        """In a step, with as many more micro-batches, so that it still trains on the same."""
        batch, accumulate = self._settings.get("batch", 1), self._recipe.accumulate
        smaller = [batch // n for n in range(2, min(batch, 4096) + 1) if batch % n == 0]
        for size in smaller:
            if size == smaller[-1] or self._static + self._passing * size / batch <= self._room:
                more = {"accumulate": accumulate * batch // size}
                yield {"batch": size} | (more if self._network._anatomy.gradients else {})

    def _narrower(self) -> list[Changes]:
        is_wide = self._settings.get("dtype") == "float32"
        narrow = "bfloat16" if "bfloat16" in self._chip.cube.dtypes else "float16"
        return (
            [{"dtype": narrow}] if is_wide and self._static + self._passing < 4 * self._room else []
        )

    def _quantised(self) -> list[Changes]:
        can = self._network._anatomy.caches and not self._settings.get("quant", True)
        shares = {"w8a8": 0.5, "w4a16": 0.25} if can else {}
        return [
            {"quant": quant}
            for quant, share in shares.items()
            if share * self._static + self._passing <= self._room
        ]

    def _experts_spread(self) -> list[Changes]:
        count, recipe = self._settings.get("experts", 1), self._recipe
        sizes = (ep for ep in range(2 * recipe.ep, count + 1) if count % ep == 0)
        fitting = (
            ep for ep in sizes if self._static * recipe.ep / ep + self._passing <= self._room
        )
        return [{"dp": lcm(recipe.dp, ep), "ep": ep} for ep in fitting]

    def _sharded(self, is_least: bool = False) -> list[Changes]:
        """The lowest level of ZeRO, on the fewest replicas."""
        recipe, kinds, found = self._recipe, self._kinds, []
        order = ("optimizer", "gradient", "weight") if self._network._anatomy.gradients else ()
        replicas = recipe.dp
        while replicas <= _MOST_REPLICAS:
            for zero in range(max(recipe.zero, 1), len(order) + 1):
                wholes = {
                    kind: kinds[kind] * recipe.dp if level < recipe.shards else kinds[kind]
                    for level, kind in enumerate(order)
                }
                left = sum(
                    wholes[kind] / (replicas if level < zero else 1)
                    for level, kind in enumerate(order)
                )
                if replicas > 1 and left + self._passing * (not is_least) <= self._room:
                    found.append({"dp": replicas, "zero": zero})
            replicas *= 2
        found = [own for own in found if (own["dp"], own["zero"]) != (recipe.dp, recipe.zero)]
        return found[:1] + [own for own in found[1:] if own["zero"] == 3]

    def _split(self, is_least: bool = False) -> list[Changes]:
        """A language model's layers over the chips of a server, and then over stages too."""
        recipe, found = self._recipe, []
        if "seq" not in self._settings:
            return []
        most, passing = self._settings["widest"], self._passing * (not is_least)
        tp, pp = recipe.tp, recipe.pp
        while pp < self._settings["blocks"]:
            is_wider = 2 * tp <= self._chip.server.chips and most % (2 * tp) == 0
            tp, pp = (2 * tp, pp) if is_wider else (tp, 2 * pp)
            if (self._static + passing) * recipe.tp * recipe.pp / (tp * pp) <= self._room:
                split = {"tp": tp, "pp": pp, "sequence_parallel": tp > 1, "layers": None}
                found.append({key: x for key, x in split.items() if x != getattr(recipe, key)})
        return found

    def _for_capture(self) -> list[_Way]:
        """Its shapes are the user's to change, so these are estimates."""
        samples = self._network._anatomy.samples or 0
        fitting = int(0.95 * samples * (self._room - self._static) / self._passing)
        more = " and accumulate" * bool(self._network._anatomy.gradients)
        words = f"a batch of about {fitting}{more}"
        return [_Way(words, words)] if 0 < fitting < samples else []


def _spelt(changes: Mapping[str, Any], recipe: Recipe) -> _Way:
    """A new `parallel` replaces the old, so it has the keys of `recipe` that stay, too."""
    own = {key: value for key, value in changes.items() if key not in PARALLEL_KEYS}
    keywords = [f"{key}={value!r}" for key, value in own.items()]
    flags = [f"--{key}" if value is True else f"--{key} {value}" for key, value in own.items()]
    if len(own) < len(changes):
        split = {key: x for key, x in recipe.changes().items() if key in PARALLEL_KEYS}
        keywords.append(f"parallel={split}")
        flags.append(f"--parallel {parallel_text(split)}")
    return _Way(", ".join(keywords).replace("'", '"'), " ".join(flags))


def parallel_text(parallel: Mapping[str, Any]) -> str:
    """As --parallel takes it."""
    texts = {key: "+".join(map(str, x)) if key == "layers" else x for key, x in parallel.items()}
    return ",".join(key if text is True else f"{key}={text}" for key, text in texts.items())
