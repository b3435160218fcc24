"""Number formats: their names and sizes, and how the hardware rounds to them."""

import importlib
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npusim.base.errors import ArgumentError, import_extra, shown

Array = NDArray[Any]

FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float8_e4m3fn": 1, "hifloat8": 1}
FLOATS |= {"float8_e5m2": 1}
WIDE_FLOATS = ("float16", "bfloat16", "float32")
SIZES = FLOATS | {"int8": 1, "uint8": 1, "int16": 2, "int32": 4, "int64": 8, "bool": 1}
# HF32 is no storage type: it is float32 that the cube rounds on the way in.
CUBE_SIZES = FLOATS | {"hf32": 4, "int8": 1}
_LEAST_EXPONENT = 127 - 14  # of a normal float16, as a float32 has it
_LARGEST_WHOLE = 2.0**63 - 2.0**39  # the last float32 that int64 holds
_MANY = 1024  # elements that repay the dozen calls of `_to_halves`
# On a tile, NumPy's overhead counts: argmax is quicker than max, and these than Python's numbers.
_INT16, _INT32, _FLOAT32 = map(np.dtype, ("int16", "int32", "float32"))
_MANTISSA_GAP = np.array(13, _INT32)
_EXPONENT_GAP = np.array(2.0**112, _FLOAT32)
_ONE_SIGN = np.array(~0x70000000, _INT32)  # clears the copies of the sign that a shift leaves
_ALIASES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "float": "float32",
    "fp8": "float8_e4m3fn",
    "e4m3fn": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "hif8": "hifloat8",
}


def canonical(dtype: Any, what: str = "dtype", allowed: Collection[str] = SIZES) -> str:
    """Our name for a dtype given as a name, a NumPy dtype or a scalar type."""
    if isinstance(dtype, np.dtype | type):
        dtype = np.dtype(dtype).name
    name = str(dtype).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in allowed:
        why = "which is not taken here" if name in SIZES else "which the chips do not have"
        raise ArgumentError(
            f"{what} is {shown(dtype)}, {why}; convert it to one of {', '.join(allowed)}"
        )
    return name


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    source: Any = np
    if name == "hifloat8":
        source = import_extra("en_dtypes", "en_dtypes")
    elif not hasattr(np, name):  # imported late, as it takes longer than all the rest of npusim
        source = importlib.import_module("ml_dtypes")
    dtype: np.dtype[Any] = np.dtype(getattr(source, name))
    return dtype


def promote(*names: str) -> str:
    """The narrowest type that holds every value of all the given floating types."""
    widest = {name for name in names if SIZES[name] == max(SIZES[n] for n in names)}
    if len(widest) == 1:
        return widest.pop()
    return "float16" if SIZES[widest.pop()] == 1 else "float32"


@cache
def _value_table(name: str) -> Array:
    size = SIZES[name]
    with np.errstate(invalid="ignore"):
        return np.arange(256**size, dtype=f"u{size}").view(numpy_dtype(name)).astype(np.float32)


def widen(bits: Array, name: str) -> Array:
    """The values of elements given as unsigned integers. Those of any float are float32."""
    if bits.dtype == _FLOAT32:  # out of wide bytes
        return bits
    if name == "float16":
        is_large = bits.size >= 6 * _MANY and bits.flags.c_contiguous
        if is_large and (values := _from_halves(bits)) is not None:
            return values
    elif name == "bfloat16":
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    elif name not in FLOATS or SIZES[name] == 4:
        return bits.view("uint8" if name == "bool" else name)
    # A table of all bit patterns is twice as fast as astype on float16.
    return _value_table(name).take(bits, mode="wrap")


def _from_halves(bits: Array) -> Array | None:
    """Unless one is inf or NaN. The bits move into place, and a factor mends the exponent."""
    signed = bits.view(_INT16)
    if signed.item(signed.argmax()) >= 0x7C00 or bits.item(bits.argmax()) >= 0xFC00:
        return None
    words = signed.astype(_INT32)
    np.left_shift(words, _MANTISSA_GAP, words)
    np.bitwise_and(words, _ONE_SIGN, words)
    values: Array = words.view(_FLOAT32)
    np.multiply(values, _EXPONENT_GAP, values)
    return values


def narrow(values: Array, name: str, saturate: bool) -> Array:
    """The bits of `values`: floats round to nearest, ties to even; integers are cut and wrap."""
    if name in FLOATS:
        values = values.astype(np.float32, copy=False)
        if saturate and name != "float32":
            values = np.clip(values, -_largest(name), _largest(name))
        if name == "float16" and values.size >= _MANY and (bits := _to_halves(values)) is not None:
            return bits
    elif name != "bool" and values.dtype.kind == "f":
        values = np.nan_to_num(values).clip(-(2.0**63), _LARGEST_WHOLE).astype(np.int64)
    return values.astype(numpy_dtype(name), copy=False).view(f"u{SIZES[name]}")


def _to_halves(values: Array) -> Array | None:
    """float16 bits, unless one overflows. astype takes 25 times as long on each that underflows.

    Adding a number 2**13 times as large rounds the mantissa to its last 10 bits. That number
    carries the float16's exponent just above them.
    """
    size = np.abs(values)
    if not size.item(size.argmax()) < 65520:
        return None
    added = size.view(np.uint32) >> 23
    least = np.empty_like(added)
    least.fill(_LEAST_EXPONENT)  # maximum takes three times as long with a number
    np.maximum(added, least, out=added)
    added *= (1 << 23) + (1 << 10)
    added += (13 << 23) - (_LEAST_EXPONENT << 10)
    size += added.view(np.float32)
    bits: Array = np.right_shift(values.view(np.uint32), 16, out=added)
    bits &= 0x8000
    bits |= size.view(np.uint32)
    return bits.astype(np.uint16)


@cache
def _largest(name: str) -> float:
    table = _value_table(name)
    return float(table[np.isfinite(table)].max())


def round_hf32(values: Array, mantissa_bits: int) -> Array:
    """float32 `values` with the mantissa rounded to `mantissa_bits`, ties away from zero."""
    dropped = 23 - mantissa_bits
    bits = (values.view(np.uint32) + np.uint32(1 << dropped - 1)) >> dropped << dropped
    return np.where(np.isnan(values), values, bits.view(np.float32))
