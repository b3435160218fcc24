"""A Linear on quantised weights: each `quant`, how its weights are stored, and its kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npusim.base.errors import ArgumentError, shown, unknown
from npusim.isa.chip import Chip, cube_types
from npusim.isa.dtypes import Array, narrow, numpy_dtype
from npusim.isa.packing import BITS, MX_BIAS, MX_BLOCK, MX_EXPONENTS, packed
from npusim.isa.spec import TensorSpec, round_up

from .copies import Pad
from .op import Op, Value
from .quant_matmul import QuantMatMul
from .quantising import LARGEST, DynamicQuant, MxQuant


class Quant(NamedTuple):
    kind: str  # of the weights
    is_weight_only: bool = False  # or else the activations are of that kind too

    @property
    def multiple(self) -> int:
        """Of a row's elements, which are padded with zeros."""
        return MX_BLOCK if self.kind in MX_EXPONENTS else 8 // BITS.get(self.kind, 8)


QUANTS = {
    "w8a8": Quant("int8"),
    "w8a16": Quant("int8", is_weight_only=True),
    "w4a16": Quant("int4", is_weight_only=True),
    "fp8": Quant("float8_e4m3fn"),
    "mxfp8": Quant("mxfp8"),
    "mxfp4": Quant("mxfp4"),
}


def quant_named(name: object) -> str:
    if not isinstance(name, str) or name.lower() not in QUANTS:
        raise unknown("quant", name, QUANTS)
    return name.lower()


def require_quant(name: str, chip: Chip) -> None:
    have = [
        key for key, own in QUANTS.items() if own.is_weight_only or own.kind in cube_types(chip)
    ]
    if name not in have:
        raise ArgumentError(f"quant is {shown(name)}, but {chip.name} has {', '.join(have)}")


def stored_specs(name: str, shape: Sequence[int]) -> tuple[TensorSpec, TensorSpec]:
    """Of a weight's elements and of its scales."""
    quant, (*rows, width) = QUANTS[name], shape
    width = round_up(width, quant.multiple)
    if quant.kind in MX_EXPONENTS:
        scales = TensorSpec((*rows, width // MX_BLOCK), "uint8")
    else:
        scales = TensorSpec(rows, "float32")
    if quant.kind in BITS:
        return TensorSpec((*rows, width * BITS[quant.kind] // 8), "uint8"), scales
    return TensorSpec(shape, quant.kind), scales


def stored_weights(name: str, weight: Array) -> tuple[Array, Array]:
    """As `stored_specs` has them. But for MX, each output has one scale, and no zero point."""
    kind, (*rows, width) = QUANTS[name].kind, weight.shape
    values = np.zeros((*rows, round_up(width, QUANTS[name].multiple)), np.float32)
    values[..., :width] = weight
    if kind in MX_EXPONENTS:
        blocks = values.reshape(*rows, -1, MX_BLOCK)
        largest = np.maximum(np.abs(blocks).max(-1), np.finfo(np.float32).smallest_subnormal)
        exponents = np.maximum(np.frexp(largest)[1] - 1 - MX_EXPONENTS[kind], -MX_BIAS)
        scaled = np.ldexp(blocks, -exponents[..., None]).reshape(values.shape)
        return packed(scaled, kind), (exponents + MX_BIAS).astype(np.uint8)
    scales = np.abs(values).max(-1) / np.float32(LARGEST.get(kind, 7))
    scales[scales == 0] = 1
    scaled = values / scales[..., None]
    if kind in BITS:
        return packed(scaled, kind), scales
    bits = narrow(np.rint(scaled) if kind == "int8" else scaled, kind, saturate=True)
    return bits.view(numpy_dtype(kind)), scales


@dataclass(frozen=True)
class QuantLinear(Op):
    """x wᵀ + bias, by groups of rows if there are `ends`. The result has x's type."""

    inputs = ("x", "w", "scales")
    optional = ("bias", "ends")
    quant: str
    cube_math_type: str | int = "keep_dtype"
    nominal: Sequence[int] | None = None
    useful: float = 1.0

    def expand(self, x: Value, w: Value, scales: Value, *others: Any) -> Any:
        quant, x_scales = QUANTS[self.quant], None
        op = QuantMatMul(
            transpose_b=True,
            dtype=x.dtype,
            packed=quant.kind if quant.kind in BITS else "",
            nominal=self.nominal,
            cube_math_type=self.cube_math_type,
            useful=self.useful,
        )
        if spare := -x.shape[1] % quant.multiple:
            x = Pad((0, 0, 0, spare))(x)
        if not quant.is_weight_only:
            x, x_scales = (MxQuant if quant.kind in MX_EXPONENTS else DynamicQuant)(quant.kind)(x)
        return op(x, w, scales, x_scales, *others)
