"""Checking and normalising the arguments that several ops share."""

from collections.abc import Collection, Sequence
from math import inf
from numbers import Real
from typing import Any, cast

import numpy as np

from npusim.base.errors import ArgumentError, shown, unknown, whole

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


def number(name: str, value: Any, least: float = -inf, most: float = inf) -> float:
    """`value` as an int or a float."""
    if isinstance(value, Real | np.generic) and not isinstance(value, int):
        value = value.item() if isinstance(value, np.generic) else float(value)
    usable = isinstance(value, float) or isinstance(value, int) and value.bit_length() <= 1000
    bounded = (least, most) != (-inf, inf)
    if not usable or bounded and not least <= value <= most:
        bounds = f" from {least:g} to {most:g}" if bounded else ""
        raise ArgumentError(f"{name} is {shown(value)}, but must be a number{bounds}")
    return cast(float, value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in allowed:
        raise unknown(name, value, allowed)
    return value.lower()


def axes_of(name: str, value: Ints, shape: Sequence[int]) -> tuple[int, ...]:
    """Axes of a shape, counted from 0."""
    rank, given = len(shape), as_tuple(value)
    if given and not rank:
        raise ArgumentError(f"{name} is {shown(value)}, but a 0-d tensor has no axes")
    if not all(-rank <= axis < rank for axis in given) or len({a % rank for a in given}) < len(
        given
    ):
        raise ArgumentError(
            f"{name} is {shown(value)}, but shape {tuple(shape)} takes axes {-rank} to "
            f"{rank - 1}, each once"
        )
    return tuple(axis % rank for axis in given)


def permutation(name: str, value: Ints, shape: Sequence[int]) -> tuple[int, ...]:
    order = axes_of(name, value, shape)
    if len(order) != len(shape):
        raise ArgumentError(f"{name} is {value}, but must name all {len(shape)} axes of {shape}")
    return order


def sliced(axis: Any, start: Any, stop: Any, step: Any) -> dict[str, Any]:
    """The arguments of a slice."""
    ends = {"start": start, "stop": stop}
    return {
        "axis": whole("axis", axis, None),
        "step": whole("step", step, 1),
        **{k: v if v is None else whole(k, v, -(2**63), 2**63) for k, v in ends.items()},
    }
