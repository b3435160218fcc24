"""ONNX's casts and quantisation. A type that the chips lack is held in a wider one."""

import re
from math import inf, nan
from typing import Any

import ml_dtypes
import onnx

from npusim import ops
from npusim.base.errors import ArgumentError
from npusim.isa.dtypes import FLOATS, SIZES
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.formats import RoundToFormat
from npusim.ops.operators.op import Value

from ...shaping import expand, reshape
from ..site import Rule, Site
from ..tensors import numpy_name, type_name

# The ops whose integer result may have more bits than its type.
OVERFLOWING = {
    *("Add", "Sub", "Mul", "Pow", "Neg", "Abs", "Sum", "BitShift", "BitwiseNot", "Einsum"),
    *("CumSum", "CumProd", "ReduceSum", "ReduceProd", "ReduceSumSquare", "ScatterElements"),
    "ScatterND",
}
_WIDENED = ("int8", "float8_e4m3fn", "float8_e5m2")  # by a matmul's own kernel
_INTEGER = re.compile(r"(u?)int(\d+)")
# Subnormals that are 1 apart: it rounds as Round does, but lets the gradient through.
_TO_WHOLE = RoundToFormat(mantissa_bits=20, least_exponent=20, largest=2.0**20, overflow=2.0**20)


def _integer_range(kind: int) -> tuple[int, int] | None:
    if found := _INTEGER.fullmatch(numpy_name(kind)):
        least = 0 if found[1] else -(2 ** (int(found[2]) - 1))
        return least, least + 2 ** int(found[2]) - 1
    return None


def is_emulated(kind: int) -> bool:
    """Whether its values are fewer than those of the type that holds them."""
    return numpy_name(kind) not in (*SIZES, "float64", "uint64", "object")


def wrapped(x: Value, kind: int) -> Any:
    """An integer without the bits that its type in the file lacks."""
    span = _integer_range(kind)
    if span is None or not is_emulated(kind):
        return x
    least, most = span
    kept = ops.Bitwise("and")(ops.Sub()(x, least) if least else x, most - least)
    return ops.Add()(kept, least) if least else kept


def _rounded(x: Value, kind: int, saturate: bool) -> Any:
    """To a float of 8 bits or fewer. It keeps its own type, if that is a float."""
    name = numpy_name(kind)
    if name == "float8_e8m0fnu":
        raise ArgumentError(f"we lack rounding to {name}")
    facts = ml_dtypes.finfo(onnx.helper.tensor_dtype_to_np_dtype(kind))  # type: ignore[no-untyped-call]
    largest = float(facts.max)
    overflow = largest if saturate or facts.bits < 8 else inf if name == "float8_e5m2" else nan
    x = x if x.dtype in FLOATS and SIZES[x.dtype] > 1 else cast_to(x, "float32")
    return RoundToFormat(facts.nmant, facts.minexp, largest, overflow)(x)


def _is_narrow_float(kind: int) -> bool:
    return bool(re.match(r"float[468]_", numpy_name(kind)))


def _cast(n: Site) -> Any:
    x = n.x()
    kind = n.get("to") if n.kind == "Cast" else n.file_type(1)
    if isinstance(kind, str):  # before opset 6
        kind = onnx.TensorProto.DataType.Value(kind)
    for name in (numpy_name(kind), numpy_name(n.file_type(0))):
        if name == "object" or name.startswith("complex"):
            raise ArgumentError("the chips have no strings and no complex numbers")
    dtype = n.context.work_type(kind) if n.kind == "Cast" else n.context.type_of(n.raw(1))
    if _is_narrow_float(kind):
        x = _rounded(x, kind, bool(n.get("saturate", 1)))
    return wrapped(cast_to(x, dtype), kind)


def _beside(n: Site, place: int, x: Value) -> Any:
    """A scale or a zero point in float32: one for all, one along an axis, or one for each block."""
    given, block = cast_to(n.x(place, "float32"), "float32"), n.get("block_size", 0)
    if not block and given.shape in ((), (1,)):
        return reshape(given, ())
    axis = n.axis(1)
    if not block:
        return reshape(given, [size if a == axis else 1 for a, size in enumerate(x.shape)])
    before, after = given.shape[: axis + 1], given.shape[axis + 1 :]
    spread = expand(reshape(given, (*before, 1, *after)), (*before, block, *after))
    joined = reshape(spread, (*before[:-1], before[-1] * block, *after))
    return ops.Slice(axis, 0, x.shape[axis])(joined)


def _quantise(n: Site) -> Any:
    x, has_zero = n.x(), n.raw(2) is not None
    kind = n.file_type(2) if has_zero else n.get("output_dtype") or onnx.TensorProto.UINT8
    y = ops.Div()(cast_to(x, "float32"), _beside(n, 1, x))
    y = cast_to(y, type_name(n.get("precision") or n.file_type(1)))
    span = _integer_range(kind)
    y = _TO_WHOLE(cast_to(y, "float32")) if span else y
    y = ops.Add()(y, _beside(n, 2, x)) if has_zero else y
    y = ops.Clamp(*span)(y) if span else _rounded(y, kind, bool(n.get("saturate", 1)))
    result = cast_to(y, type_name(kind))
    if n.context.mode == "step":
        n.context.unrounded[result.name] = y
    return result


def _dequantise(n: Site) -> Any:
    """In a step, the gradient passes straight through to what was quantised."""
    infers = n.context.mode == "inference"
    x = n.x(0, None if infers else "float32")  # a weight of 8-bit floats stays so
    y, scale = cast_to(n.context.unrounded.get(x.name, x), "float32"), _beside(n, 1, x)
    is_symmetric = n.raw(2) is None or n.is_constant(2) and not n.raw(2).astype(float).any()
    y = y if is_symmetric else ops.Sub()(y, _beside(n, 2, x))
    kind = n.get("output_dtype") or n.file_type(1)
    result = cast_to(ops.Mul()(y, scale), n.context.work_type(kind))
    if infers and is_symmetric and len(x.shape) == 2 and x.dtype in _WIDENED:
        n.context.quantised[result.name] = x, scale
    return result


RULES: dict[str, Rule] = {
    "Cast": _cast,
    "CastLike": _cast,
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
}
