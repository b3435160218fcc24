"""The points of a sweep: what a user gives, and the network and chip that each stands for."""

from collections.abc import Iterable, Mapping, Sized
from itertools import islice, product
from math import prod
from typing import Any

import numpy as np

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown, unknown
from npusim.frontends.loading import LANGUAGE_KEYS, varied
from npusim.isa.chip import Chip, chip_keys, is_dropped
from npusim.isa.chipfile import load_chip
from npusim.ops.graph.network import Network, with_options
from npusim.ops.graph.recipe import Recipe
from npusim.ops.operators.arguments import flag
from npusim.traces.chips import chip_label, value_text

from .store import network_digest

Point = dict[str, Any]
Axes = dict[str, list[Any]]  # of a grid
_RELOADING = ("batch", "dtype", *LANGUAGE_KEYS, *Recipe._fields)
_NETWORK_KEYS = (*_RELOADING, "fuse", "fractal")
_KEYS = ("chip", *_NETWORK_KEYS, "type")


def key_name(key: object) -> str:
    name = str(key).strip().lower()
    return "dtype" if name == "type" else name


def read_points(values: object) -> list[Point]:
    """Every combination of a dict's lists, or the dicts of a list."""
    if isinstance(values, Mapping) and values:
        return _combinations(values)
    several = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    points = _few(values) if several else []
    if not points or not all(isinstance(point, Mapping) for point in points):
        raise ArgumentError(
            f'values is {shown(values)}, but must be a dict such as {{"l1.size": ["256KiB", '
            '"1MiB"]}, or a list with a dict for each point'
        )
    _require_few(len(values) if isinstance(values, Sized) else len(points))
    spelt: dict[str, str] = {}  # a key has one column, however the points spell it
    for point in points:
        _require_keys(point)
    return [
        {spelt.setdefault(key_name(key), key): _plain(value) for key, value in point.items()}
        for point in points
    ]


def read_axes(values: Mapping[str, Any]) -> Axes:
    _require_keys(values)
    axes = {}
    for key, given in values.items():
        several = isinstance(given, Iterable) and not isinstance(given, str | Chip)
        axes[key] = list(map(_plain, _few(given) if several else [given]))
        if not axes[key]:
            raise ArgumentError(f"{key} has no values; give at least one")
        _require_few(len(given if several and isinstance(given, Sized) else axes[key]))
    return axes


def _combinations(values: Mapping[str, Any]) -> list[Point]:
    axes = read_axes(values)
    _require_few(prod(map(len, axes.values())))
    return [dict(zip(axes, point, strict=True)) for point in product(*axes.values())]


def _few(items: Any) -> list[Any]:
    return list(islice(items, limits.SWEEP_POINTS + 1))


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _require_few(points: int) -> None:
    if points > limits.SWEEP_POINTS:
        raise ArgumentError(
            f"the sweep has {points:,} points; the limit is {limits.SWEEP_POINTS:,}"
        )


def _require_keys(keys: Iterable[str]) -> None:
    seen = set()
    for key in keys:
        if key_name(key) not in (*_KEYS, *chip_keys()) and not is_dropped(key):
            raise unknown("sweep key", key, (*_KEYS, *chip_keys()))
        if key_name(key) in seen:
            raise ArgumentError(f"{key} is swept twice")
        seen.add(key_name(key))


def _without_values(network: Network) -> Network:
    """Timing never sees a value, so no worker is sent those of the constants."""
    light = with_options(network, network.fractal, network.fuse)
    vars(light)["_constants"] = dict.fromkeys(network._constants, np.zeros(0, np.uint8))
    return light


class Variants:
    """Of one network and one chip."""

    def __init__(self, network: Network, chip: Chip) -> None:
        self._network, self._chip = network, chip
        self._networks: dict[str, tuple[Network, str]] = {}

    def chip(self, point: Point) -> Chip:
        changes = {key_name(key): value for key, value in point.items()}
        chip = load_chip(changes.get("chip", self._chip))
        return chip.replace({key: value for key, value in changes.items() if key in chip_keys()})

    def network(self, point: Point) -> tuple[Network, str]:
        """With its digest."""
        changes = {key_name(key): value for key, value in point.items()}
        variant = {key: changes[key] for key in _NETWORK_KEYS if key in changes}
        fuse, fractal = variant.get("fuse"), variant.get("fractal")
        if repr(variant) not in self._networks:
            given = (key for key in _RELOADING if key in variant)
            kept = (key for key in given if variant[key] is not None or key in Recipe._fields)
            network = varied(self._network, {key: variant[key] for key in kept})
            network = with_options(
                network,
                network.fractal if fractal is None else flag("fractal", fractal),
                network.fuse if fuse is None else flag("fuse", fuse),
            )
            self._networks[repr(variant)] = _without_values(network), network_digest(network)
        return self._networks[repr(variant)]

    def completed(self, point: Point, examples: Point, chip: Chip | None) -> Point:
        """With the value that it runs with for each key that it leaves out, if that is known.

        Where the example is text, so is that value: a column has one type.
        """
        own = {"chip": self._chip, "fuse": self._network.fuse, "fractal": self._network.fractal}
        own |= self._network._recipe._asdict()
        own |= {key: self._network._settings.get(key) for key in LANGUAGE_KEYS}

        def default(key: str) -> object:
            name = key_name(key)
            value = chip[name] if chip and name in chip_keys() else own.get(name)
            if value is None or not isinstance(examples[key], str):
                return value
            return chip_label(value) if isinstance(value, Chip) else value_text(name, value)

        return {key: point[key] if key in point else default(key) for key in examples}
