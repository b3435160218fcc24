"""That a kernel's stores write each element of each output once, or only add to it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError

from ..strides import Sizes
from .tracing import Store


def require_covered(name: str, stores: Sequence[Store], outputs: Mapping[str, Sizes]) -> None:
    by_output = defaultdict(list)
    for store in stores:
        by_output[store.target.whole.name].append(store)
    for output, shape in outputs.items():
        own = by_output[output]
        if not own and 0 not in shape:
            raise ArgumentError(f"{name} never stores to its output {output}")
        if other := next((store for store in own if store.adds != own[0].adds), None):
            raise ArgumentError(
                f"{other.origin}: {output} is both added to and plainly stored to (also at "
                f"{own[0].origin}), in no fixed order; give add=True to both"
            )
        if own and not own[0].adds and (picking := [store for store in own if store.picks]):
            if len(picking) < len(own):
                raise ArgumentError(
                    f"{picking[0].origin}: {output} is stored both by index and by place, in no "
                    "fixed order; store all of it one way"
                )
        elif own and not own[0].adds:
            _require_once(output, own)


def _require_once(output: str, stores: Sequence[Store]) -> None:
    """On a grid that is cut at every edge of a tile."""
    shape = stores[0].target.whole.spec.shape
    if other := next((s for s in stores if s.target.whole.spec.shape != shape), None):
        raise ArgumentError(f"{other.origin}: {output} is stored in two shapes; reshape it once")
    edges = [
        sorted(
            {
                0,
                size,
                *(
                    end
                    for s in stores
                    for end in (s.target.box[axis].start, s.target.box[axis].stop)
                ),
            }
        )
        for axis, size in enumerate(shape)
    ]
    numbers = [{edge: number for number, edge in enumerate(own)} for own in edges]
    writer = np.full([len(own) - 1 for own in edges], -1, np.int32)
    for number, store in enumerate(stores):
        parts = zip(numbers, store.target.box, strict=True)
        box: Any = (*(slice(at[part.start], at[part.stop]) for at, part in parts), ...)
        cells = writer[box]
        if cells.max() >= 0:
            raise ArgumentError(
                f"{store.origin}: {store.target} is stored twice (also at "
                f"{stores[cells.max()].origin}), by this core or another; share the work with "
                "core.share, or sum the parts with add=True"
            )
        cells[...] = number
    if writer.min() < 0:
        first = [own[cell] for own, cell in zip(edges, np.argwhere(writer < 0)[0], strict=True)]
        raise ArgumentError(
            f"{stores[-1].origin}: no store reaches element {first} of {output}, which has shape "
            f"{shape}"
        )
