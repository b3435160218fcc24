"""Memories that hold the cube's float16 operands as float32, which is how an mmad wants them.

An operand passes through the cube many times, and widening a tile takes half as long as multiplying
it. So it is widened once, in GM. There and on its way to the cube, each byte that the instructions
count is a WIDE_BYTE.
"""

from typing import Any

import numpy as np

from npusim.base.caches import cached

from .dtypes import Array, widen

WIDE_BYTE = np.dtype(np.uint16)
WIDE_BUFFERS = ("l1", "l0a", "l0b")
_AT_ONCE = 2**15  # elements, which stay in the host's cache between the passes of `widen`


def widened(raw: Array) -> Array:
    """A float16 tensor's bytes as wide ones."""
    bits = raw.view(np.uint16)
    values = np.empty(bits.size, np.float32)
    for start in range(0, bits.size, _AT_ONCE):
        values[start : start + _AT_ONCE] = widen(bits[start : start + _AT_ONCE], "float16")
    return values.view(WIDE_BYTE)


@cached(4096)
def wide_layout(
    dtype: Any, strides: tuple[int, ...] | None
) -> tuple[np.dtype, tuple[int, ...] | None]:
    """A view's dtype and strides among wide bytes."""
    own = np.dtype(dtype)
    twice = np.dtype(np.float32 if own == np.uint16 else f"{own.kind}{2 * own.itemsize}")
    return twice, strides and tuple(2 * stride for stride in strides)
