"""Checking and normalising the arguments that several ops share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npusim.isa.errors import ArgumentError, shown, whole

Ints = int | Sequence[int]
Padding = int | Sequence[int] | Sequence[Sequence[int]]


def ints(name: str, value: Any, least: int | None) -> int | tuple[int, ...]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(whole(f"an entry of {name} {shown(value)}", item, least) for item in value)
    return whole(name, value, least)


def padding(name: str, value: Any, least: int | None = 0) -> int | tuple[int, ...]:
    """As `ints`; (begin, end) pairs are flattened."""
    if (
        isinstance(value, tuple | list)
        and value
        and all(isinstance(p, tuple | list) and len(p) == 2 for p in value)
    ):
        value = [side for pair in value for side in pair]
    return ints(name, value, least)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise ArgumentError(f"{name} is {shown(value)}, but must be True or False")
    return bool(value)


def as_tuple(value: Ints) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value)


def per_axis(name: str, value: Ints, rank: int) -> tuple[int, ...]:
    values = as_tuple(value)
    if len(values) not in (1, rank):
        raise ArgumentError(
            f"{name} is {shown(value)}, but a {rank}-D input takes one number, or one for each of "
            f"its {rank} spatial axes"
        )
    return values * (rank // len(values))


def pad_pairs(name: str, value: Any, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The padding before and after each axis."""
    values = as_tuple(value)
    if len(values) == 2 * rank:
        return values[0::2], values[1::2]
    if len(values) not in (1, rank):
        raise ArgumentError(
            f"{name} is {shown(value)}, but a {rank}-D input takes one number, one for each axis, "
            f"or {2 * rank} (begin and end of each axis)"
        )
    return per_axis(name, values, rank), per_axis(name, values, rank)


def brief(values: Sequence[int]) -> str:
    return str(values[0]) if len(set(values)) == 1 else str(tuple(values))
