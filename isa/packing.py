"""The formats that are no tensor's type: 4-bit elements, two to a byte, and MX's shared scales.

The first element of a pair is in a byte's low half. An MX tensor (OCP Microscaling, 1.0) has one
scale for each 32 elements of a row. That is a power of two, stored as its exponent plus 127.
"""

import numpy as np

from .dtypes import Array, narrow, widen

BITS = {"int4": 4, "mxfp4": 4, "mxfp8": 8}  # of an element
MX_BLOCK = 32
MX_EXPONENTS = {"mxfp4": 2, "mxfp8": 8}  # of the largest element: 6 in e2m1, and 448 in e4m3
MX_BIAS = 127
BYTES_PER_SCALE = 16  # of L0A and L0B, for each byte of their buffers of scales
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = {
    "int4": np.array([*range(8), *range(-8, 0)], np.float32),
    "mxfp4": np.concatenate([_E2M1, -_E2M1]),
}


def unpacked(raw: Array, kind: str) -> Array:
    """The float32 values of the elements in these bytes, along the last axis."""
    if kind == "mxfp8":
        return widen(raw, "float8_e4m3fn")
    pairs = np.stack([raw & 15, raw >> 4], axis=-1)
    return _VALUES[kind].take(pairs.reshape(*raw.shape[:-1], -1))


def packed(values: Array, kind: str) -> Array:
    """The bytes of float32 values: rounded to nearest with ties to even, and saturated."""
    if kind == "mxfp8":
        return narrow(values, "float8_e4m3fn", saturate=True)
    values = np.nan_to_num(values)
    if kind == "int4":
        codes = np.rint(values).clip(-8, 7).astype(np.int8) & 15
    else:
        size = np.minimum(np.abs(values), _E2M1[-1])
        spacing = np.where(size < 2, 0.5, np.where(size < 4, 1, 2))
        codes = np.searchsorted(_E2M1, np.rint(size / spacing) * spacing) + 8 * np.signbit(values)
    pairs: Array = (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)
    return pairs


def mx_factors(scales: Array) -> Array:
    """What the bytes of some scales stand for. 255 is NaN."""
    powers = np.ldexp(1.0, scales.astype(np.int32) - MX_BIAS)
    return np.where(scales == 255, np.nan, powers)
