"""The frequencies of a rotary embedding, with the ways in which configs stretch them."""

from collections.abc import Callable
from math import ceil, floor, log, pi
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from npusim.base.errors import ArgumentError, unknown
from npusim.isa.dtypes import Array

Positive = Annotated[float, Field(gt=0)]


class Rope(BaseModel):
    """As a config's `rope_parameters`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    rope_type: str = "default"
    rope_theta: Annotated[float, Field(gt=1)] = 10_000
    max_position_embeddings: Positive
    original_max_position_embeddings: Positive
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True

    def needed(self, key: str) -> float:
        if (value := getattr(self, key)) is None:
            raise ArgumentError(f"rope_type is {self.rope_type!r}, which needs {key}; add it")
        return float(value)


def frequencies(rope: Rope, size: int, length: int) -> tuple[Array, float]:
    """Of each pair in a head of this size, in radians a token; and what scales cos and sin."""
    if rope.rope_type not in _KINDS:
        raise unknown("rope_type", rope.rope_type, _KINDS)
    found, scale = _KINDS[rope.rope_type](rope, size, length)
    return found.astype(np.float32), scale


def _plain(theta: float, size: int) -> Array:
    return theta ** -(np.arange(0, size, 2) / size)


def _default(rope: Rope, size: int, length: int) -> tuple[Array, float]:
    return _plain(rope.rope_theta, size), 1


def _linear(rope: Rope, size: int, length: int) -> tuple[Array, float]:
    return _plain(rope.rope_theta, size) / rope.needed("factor"), 1


def _dynamic(rope: Rope, size: int, length: int) -> tuple[Array, float]:
    """The base grows once a sequence is longer than those of training."""
    excess = max(length / rope.max_position_embeddings - 1, 0)
    growth = (1 + rope.needed("factor") * excess) ** (size / max(size - 2, 1))
    return _plain(rope.rope_theta * growth, size), 1


def _llama3(rope: Rope, size: int, length: int) -> tuple[Array, float]:
    """Slow pairs are stretched, fast ones kept, and those between blended."""
    plain = _plain(rope.rope_theta, size)
    turns = plain * rope.original_max_position_embeddings / (2 * pi)
    kept = np.interp(
        turns, [rope.needed("low_freq_factor"), rope.needed("high_freq_factor")], [0, 1]
    )
    return plain * (kept + (1 - kept) / rope.needed("factor")), 1


def _yarn(rope: Rope, size: int, length: int) -> tuple[Array, float]:
    """Peng et al., 2023: as `_llama3`, blended by the pair's number, and with sharper attention."""
    trained = rope.original_max_position_embeddings
    factor = rope.factor or rope.max_position_embeddings / trained

    def pair_with(turns: float) -> float:
        return size / 2 * log(trained / (2 * pi * turns), rope.rope_theta)

    def sharpness(weight: float) -> float:
        return 1 + 0.1 * weight * log(max(factor, 1))

    first, last = pair_with(rope.beta_fast or 32), pair_with(rope.beta_slow or 1)
    first, last = (floor(first), ceil(last)) if rope.truncate else (first, last)
    first, last = max(first, 0), min(last, size - 1)
    stretched = np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)
    scale = sharpness(1)
    if rope.mscale and rope.mscale_all_dim:
        scale = sharpness(rope.mscale) / sharpness(rope.mscale_all_dim)
    blended = _plain(rope.rope_theta, size) * (1 - stretched + stretched / factor)
    return blended, scale if rope.attention_factor is None else rope.attention_factor


_KINDS: dict[str, Callable[[Rope, int, int], tuple[Array, float]]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
}
