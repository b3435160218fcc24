"""Resizing along any axes, with the coordinates and filters of ONNX's Resize."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from npusim.base.errors import ArgumentError
from npusim.isa.dtypes import Array

from ..kernels.strides import Sizes
from ..kernels.taps import Taps
from .arguments import as_tuple, choice, flag, ints, number
from .resampling import Resampling, cubic_weights, require_short

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
)
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class Interpolate(Resampling):
    """`shape` is the result's. `scales`, `roundings` and `regions` have an entry for each axis.

    A scale is a fraction, (new, old), so that a sample that falls on a pixel does so exactly. A
    region is the (start, end) that "tf_crop_and_resize" takes; samples outside the input are 0.
    """

    shape: Sizes
    scales: Sequence[Sequence[float]]
    roundings: Sequence[str]
    regions: Sequence[Sequence[float]]
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def __post_init__(self) -> None:
        self._set(
            shape=as_tuple(ints("shape", self.shape, 0)),
            scales=tuple(
                (number("a scale", a, 0), number("a scale", b, 0)) for a, b in self.scales
            ),
            roundings=tuple(choice("nearest_mode", name, _ROUNDINGS) for name in self.roundings),
            regions=tuple((number("roi", a), number("roi", b)) for a, b in self.regions),
            mode=choice("mode", self.mode, ("nearest", "linear", "cubic")),
            coordinates=choice("coordinate_transformation_mode", self.coordinates, _COORDINATES),
            cubic_coefficient=number("cubic_coeff_a", self.cubic_coefficient),
            antialias=flag("antialias", self.antialias),
            exclude_outside=flag("exclude_outside", self.exclude_outside),
        )

    @property
    def label(self) -> str:
        return "Resize"

    def axes(self, shape: Sizes) -> list[int]:
        """Those that change."""
        if len(shape) != len(self.shape):
            raise ArgumentError(f"shape is {self.shape}, but must have the axes of x {shape}")
        return [
            axis
            for axis, (new, old) in enumerate(self.scales)
            if new != old or shape[axis] != self.shape[axis] or self.regions[axis] != (0, 1)
        ]

    def tables(self, shape: Sizes) -> dict[int, Taps]:
        return {axis: self._taps(axis, shape[axis]) for axis in self.axes(shape)}

    def outside(self, axis: int, size: int) -> Array:
        """Which of the samples along an axis miss the input."""
        at = self._samples(axis, size)
        return ((at < 0) | (at > size - 1)) & (self.coordinates == "tf_crop_and_resize")

    def _samples(self, axis: int, size: int) -> Array:
        """Where in the input each output lies."""
        count, (new, old) = self.shape[axis], self.scales[axis]
        require_short(count)
        at, gaps = np.arange(count, dtype=float), max(count - 1, 1)
        if not count or (self.coordinates == "pytorch_half_pixel" and count == 1):
            return at
        if self.coordinates == "align_corners":
            return at * (size - 1) / gaps
        if self.coordinates == "asymmetric":
            return at * old / new
        if self.coordinates == "tf_crop_and_resize":
            start, end = self.regions[axis]
            along = at if count > 1 else at + 0.5
            return along * (end - start) * (size - 1) / gaps + start * (size - 1)
        centres = (at + 0.5) * old / new
        if self.coordinates == "half_pixel_symmetric":
            centres += (size - count * old / new) / 2
        return centres if self.coordinates == "tf_half_pixel_for_nn" else centres - 0.5

    def _taps(self, axis: int, size: int) -> Taps:
        at, (new, old) = self._samples(axis, size)[:, None], self.scales[axis]
        if self.mode == "nearest" or not at.size:
            places, weights = _ROUNDINGS[self.roundings[axis]](at), np.ones(at.shape)
        else:
            stretch = max(old / new, 1) if self.antialias else 1
            reach = ceil(stretch * (1 if self.mode == "linear" else 2))
            require_short(len(at), 2 * reach)
            places = np.floor(at) + np.arange(1 - reach, 1 + reach)
            distances = abs(places - at) / stretch
            weights = (1 - distances).clip(0)
            if self.mode == "cubic":
                weights = cubic_weights(distances, self.cubic_coefficient)
            if self.exclude_outside:
                weights = weights * ((places >= 0) & (places < size))
            totals = weights.sum(1, keepdims=True)
            weights = weights / np.where(totals == 0, 1, totals)
        weights = weights * ~self.outside(axis, size)[:, None]
        return Taps(places.clip(0, size - 1).astype(int), weights)
