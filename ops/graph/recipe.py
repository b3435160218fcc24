"""How a step is taken: in micro-batches, with clipping and master weights, on how many chips."""

from collections.abc import Mapping, Sequence
from math import inf
from numbers import Real
from typing import Any, NamedTuple

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.isa.sections import Pipeline

from ..operators.arguments import flag

# Those that only the front end of language models can lay out.
MODEL_KEYS = ("tp", "pp", "ep", "sequence_parallel", "tp_overlap", "virtual_stages", "layers")
PARALLEL_KEYS = ("dp", "zero", "overlap", *MODEL_KEYS)


class Recipe(NamedTuple):
    """Chips are numbered with `tp` innermost, then `dp`, then `pp`."""

    accumulate: int = 1
    clip_grad_norm: float | None = None
    master_weights: bool = False
    dp: int = 1
    zero: int = 0
    overlap: bool = True
    tp: int = 1
    pp: int = 1
    sequence_parallel: bool = False
    tp_overlap: bool = False
    virtual_stages: int = 1
    layers: tuple[int, ...] | None = None
    ep: int = 1  # neighbouring replicas that each hold other experts

    @property
    def chips(self) -> int:
        return self.dp * self.tp * self.pp

    @property
    def batches(self) -> int:
        """The micro-batches of all replicas."""
        return self.accumulate * self.dp

    @property
    def chunks(self) -> int:
        return self.pp * self.virtual_stages

    @property
    def shards(self) -> int:
        """The level of ZeRO, which means nothing to one replica."""
        return self.zero if self.dp > 1 else 0

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.accumulate, self.pp, self.virtual_stages, width=self.dp * self.tp)

    def changes(self) -> dict[str, Any]:
        """What is not as by default."""
        return {key: x for key, x in self._asdict().items() if x != self._field_defaults[key]}

    def words(self) -> list[str]:
        """For a run's title."""
        changes = self.changes()
        split = [f"{key}={changes[key]}" for key in PARALLEL_KEYS if key in changes]
        return [
            *[f"{self.accumulate:,} micro-batches"] * (self.accumulate > 1),
            *["clipped"] * (self.clip_grad_norm is not None),
            *["master weights"] * self.master_weights,
            *[" ".join(split).replace(", ", ",").replace("=True", "")] * bool(split),
        ]


def read_parallel(parallel: object) -> dict[str, Any]:
    if parallel is None:
        return {}
    if not isinstance(parallel, Mapping):
        raise ArgumentError(
            f'parallel is {shown(parallel)}, but must be a dict such as {{"tp": 2, "dp": 4}}'
        )
    for key in parallel:
        if key not in PARALLEL_KEYS:
            raise unknown("key of parallel", key, PARALLEL_KEYS)
    return dict(parallel)


def read_recipe(given: Mapping[str, Any]) -> Recipe:
    for key in given:
        if key not in Recipe._fields:
            raise unknown("key of a recipe", key, Recipe._fields)
    raw = Recipe(**given)
    flags = ("master_weights", "overlap", "sequence_parallel", "tp_overlap")
    counts = dict.fromkeys(("dp", "tp", "pp", "ep"), limits.CHIPS)
    counts |= {"accumulate": limits.MICRO_BATCHES, "virtual_stages": limits.BLOCKS}
    checked: dict[str, Any] = {key: flag(key, getattr(raw, key)) for key in flags}
    checked |= {key: whole(key, getattr(raw, key), 1, most) for key, most in counts.items()}
    recipe = Recipe(
        **checked,
        clip_grad_norm=_norm(raw.clip_grad_norm),
        zero=whole("zero", raw.zero, 0, 3),
        layers=_layers(raw.layers),
    )
    if recipe.dp % recipe.ep:
        raise ArgumentError(
            f"ep is {recipe.ep}, but must divide dp, {recipe.dp}; give dp={recipe.ep} or a multiple"
        )
    if recipe.chips > limits.CHIPS:
        raise ArgumentError(
            f"dp x tp x pp is {recipe.chips:,} chips; the limit is {limits.CHIPS:,}"
        )
    if (passes := 2 * recipe.accumulate * recipe.chunks) > limits.PASSES:
        raise ArgumentError(
            f"accumulate, pp and virtual_stages make {passes:,} forward and backward passes; the "
            f"limit is {limits.PASSES:,}"
        )
    return recipe


def _norm(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= inf:
        raise ArgumentError(
            f"clip_grad_norm is {shown(value)}, but must be a number above 0, or None"
        )
    return float(value)


def _layers(value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise ArgumentError(
            f"layers is {shown(value)}, but must be a list of the blocks on each stage, such as "
            "[14, 18]"
        )
    return tuple(whole(f"an entry of layers {shown(value)}", n, 1, limits.BLOCKS) for n in value)
