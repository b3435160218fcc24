"""Another batch for a graph whose constants have its own baked in."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from npusim import ops
from npusim.ops.kernels.strides import Sizes
from npusim.ops.operators.op import Value

from ..shaping import expand
from .flow import RECURRENT
from .site import Site

_SIDE_BY_SIDE = ("Add", "Sub", "Mul", "Div", "Where", "And", "Or", "Concat", "Equal")


class Rebatch(NamedTuple):
    tensors: Mapping[str, Any]  # as they were at the graph's own batch
    own: int
    batch: int

    def adjust(self, site: Site, names: Sequence[str]) -> None:
        """Change those of the node's inputs that should have grown with the batch, and did not."""
        old: list[Any] = [self.tensors.get(name) for name in names]
        inputs, grown = list(site.inputs), list(map(_grown_axis, old, site.inputs))
        growing = [place for place, axis in enumerate(grown) if axis is not None]
        baked = (
            len(old) > 1 and isinstance(old[1], np.ndarray) and np.array_equal(old[1], inputs[1])
        )
        if site.kind == "Reshape" and baked and growing:
            self._reshape(site, old[0].shape, grown[0])
        elif site.kind == "Expand" and baked and grown[0] == 0 and old[1][0] == self.own:
            site.inputs[1] = np.array([self.batch, *old[1][1:]])
        elif (
            site.kind == "Attention"
            and grown[0] == 0
            and grown[3:4] == [None]
            and old[3] is not None
        ):
            self._beside(site, 3, -4, (self.own, 1, 1, 1), (self.batch, 1, 1, 1))
        elif site.kind in RECURRENT and grown[0] is not None:
            axis = -3 if site.get("layout") else -2
            was, now = (self.own,) * 3, (self.batch,) * 3
            for place in (p for p in range(4, min(len(old), 7)) if grown[p] is None):
                if old[place] is not None:
                    self._beside(site, place, -1 if place == 4 else axis, was, now)
        elif site.kind in ("Resize", "Upsample") and grown[0] == 0:
            self._resize(site, old)
        elif site.kind == "Expand" and not baked and not growing and isinstance(old[1], np.ndarray):
            was, now = tuple(old[1].tolist()), tuple(site.numbers(1))
            for axis in (axis for axis in range(-len(was), 0) if was[axis] != now[axis]):
                self._beside(site, 0, axis, was, now)
        elif site.kind in _SIDE_BY_SIDE and growing:
            was, now = old[growing[0]].shape, inputs[growing[0]].shape
            for place in set(range(len(old))) - set(growing):
                self._beside(site, place, grown[growing[0]] - len(was), was, now)
        if any(now is not was for now, was in zip(site.inputs, inputs, strict=True)):
            site.note(
                f"its batch of {self.own} is baked into constants, which are changed for a batch "
                f"of {self.batch}; export with a dynamic batch to be sure of them"
            )

    def _reshape(self, site: Site, source: Sizes, axis: int) -> None:
        given = site.numbers(1)
        if axis == 0 and given[:1] in ([0], [-1]):
            return
        shape = list(self.tensors[site.outputs[0]].shape)
        start, stop = prod(source[:axis]), prod(source[: axis + 1])
        # The axes of the result that the one with the batch in it overlaps or touches.
        near = [
            a
            for a in range(len(shape))
            if prod(shape[:a]) <= stop and prod(shape[: a + 1]) >= start
        ]
        same = [a for a in near if shape[a] == self.own]
        inner = [a for a in near if prod(shape[: a + 1]) > start] or near
        last_kept = len(shape) > 1 and axis < len(source) - 1 and shape[-1] == source[-1]
        at = same[0] if same else min(inner[0], len(shape) - 1 - last_kept)
        shape[at] = shape[at] * self.batch // self.own
        site.inputs[1] = np.array(shape)

    def _resize(self, site: Site, old: Sequence[Any]) -> None:
        """`sizes` has the batch too."""
        axes = site.get("axes", [0])
        if site.is_constant(3) and site.raw(3).size and 0 in axes:
            sizes, place = site.numbers(3), axes.index(0)
            if sizes[place] == old[3][place] == old[0].shape[0]:
                sizes[place] = site.raw(0).shape[0]
                site.inputs[3] = np.array(sizes)

    def _beside(self, site: Site, place: int, axis: int, was: Sizes, now: Sizes) -> None:
        """A constant or a weight with an entry for each sample, as a mask or a class token has."""
        shape, joined = list(site.raw(place).shape), site.kind == "Concat"
        if len(shape) < -axis or shape[axis] != was[axis] or (was[axis] == 1 and not joined):
            return
        if joined and site.get("axis") % len(shape) == axis % len(shape):
            return
        shape[axis] = now[axis]
        site.inputs[place] = expand(ops.Slice(axis, 0, 1)(site.x(place)), shape)


def _grown_axis(was: Any, now: Any) -> Any:
    if not isinstance(was, Value | np.ndarray) or not isinstance(now, Value | np.ndarray):
        return None
    return next(
        (a for a, (m, n) in enumerate(zip(was.shape, now.shape, strict=False)) if m != n), None
    )
