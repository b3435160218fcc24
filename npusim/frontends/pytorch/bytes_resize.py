"""PyTorch resizes uint8 images as Pillow does: in fixed point, rounding after each axis."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from npusim.isa.dtypes import Array
from npusim.ops.operators.resampling import cubic_weights

aten = torch.ops.aten


def _taps(cubic: bool, old: int, new: int, corners: bool, scale: Any) -> tuple[Array, Array]:
    """For each output, its inputs and their weights. Those past an edge are added to the edge's."""
    if corners:
        centres = (old - 1) / max(new - 1, 1) * np.arange(new)
    else:
        centres = (1 / scale if scale else old / new) * (np.arange(new) + 0.5) - 0.5
    centres = centres if cubic else np.maximum(centres, 0)
    below, around = np.minimum(np.floor(centres), old - 1), np.arange(-cubic, 2 + cubic)
    distances = np.abs(around - np.clip(centres - below, 0, 1)[:, None])
    places = np.clip(below[:, None] + around, 0, old - 1).astype(np.int64)
    weights = np.zeros(places.shape)
    own = cubic_weights(distances, -0.75) if cubic else 1 - distances
    np.add.at(weights, (np.arange(new)[:, None], places - places[:, :1]), own)
    return np.minimum(places[:, :1] + np.arange(len(around)), old - 1), weights


def _resize(cubic: bool, x: Any, size: Sequence[int], corners: bool, *scales: Any) -> Any:
    for axis in (-1, -2):
        if x.shape[axis] == size[axis]:
            continue
        scale = (*scales, None, None)[:2][axis]
        places, weights = _taps(cubic, x.shape[axis], size[axis], corners, scale)
        bits = max(n for n in range(23) if int(weights.max() * 2**n + 0.5) < 2**15)
        whole = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
        rows = x.movedim(axis, -1)[..., torch.tensor(places.tolist())]
        terms = rows * torch.tensor(whole.astype(int).tolist(), dtype=torch.int32)
        sums = terms.sum(-1, dtype=torch.int32) + (1 << bits - 1)
        x = (sums >> bits).clamp(0, 255).to(torch.uint8).movedim(-1, axis)
    return x


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.upsample_bilinear2d.default: partial(_resize, False),
    aten.upsample_bicubic2d.default: partial(_resize, True),
}
