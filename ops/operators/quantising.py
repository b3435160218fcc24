"""Quantising activations as a network runs: by a scale for each row, or for each MX block."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

from npusim.base.errors import ArgumentError, unknown
from npusim.isa.dtypes import WIDE_FLOATS, canonical
from npusim.isa.packing import BITS, MX_BIAS, MX_BLOCK, MX_EXPONENTS
from npusim.isa.spec import TensorSpec, ceil_div

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, where
from ..kernels.tiles.tracing import TileCore
from .tile_op import Sizes, TileOp
from .vector_op import VectorOp

LARGEST = {"int8": 127, "float8_e4m3fn": 448, "float8_e5m2": 57344}


@dataclass(frozen=True)
class DynamicQuant(VectorOp):
    """Each row over its scale, which takes its largest size to that of `dtype`.

    A row of zeros has the scale 1.
    """

    inputs = ("x",)
    outputs = ("y", "scale")
    dtype: Any = "int8"

    def __post_init__(self) -> None:
        self._set(dtype=canonical(self.dtype, allowed=LARGEST))

    def compute(self, x: Expr) -> Any:
        if not x.rank or not x.is_float:
            raise ArgumentError(f"x is {x.dtype} {x.shape}, but must have rows of floats")
        most = LARGEST[self.dtype]
        scale = abs(x).max(x.rank - 1) / most
        scale = where(scale == 0, 1.0, scale)
        if self.dtype == "int8":  # a whole number passes through float16 unchanged
            return round(x / scale).narrowed("int8"), scale
        return maths.clamp(x / scale, -most, most).to(self.dtype), scale


@dataclass(frozen=True)
class MxQuant(TileOp):
    """The bytes of an MX tensor's elements and of its scales, for `QuantMatMul`.

    As in the OCP specification, a scale is rounded down and the elements saturate.
    """

    outputs = ("y", "scales")
    tunable: ClassVar = {"step": (256, 128, 64, 32)}
    _checks_stores = False  # the tests do
    packed: str = "mxfp8"

    def __post_init__(self) -> None:
        if self.packed not in MX_EXPONENTS:
            raise unknown("packed", self.packed, MX_EXPONENTS)

    @property
    def label(self) -> str:
        return "DynamicMxQuant"

    def infer(self, x: TensorSpec) -> Sequence[TensorSpec]:
        *rows, width = x.shape or (1,)
        if width % MX_BLOCK or x.dtype not in WIDE_FLOATS:
            raise ArgumentError(
                f"x is {x.dtype} {x.shape}, but must have rows of a multiple of {MX_BLOCK} floats"
            )
        widths = width * BITS[self.packed] // 8, width // MX_BLOCK
        return [TensorSpec((*rows, own), "uint8") for own in widths]

    def _suits(self, sizes: Sizes, *tensors: Any) -> bool:
        return sizes["step"] <= max(prod(tensors[2].shape), MX_BLOCK)

    def kernel(self, core: TileCore, x: Any, y: Any, scales: Any, step: int) -> None:
        count = scales.size
        x, y, scales = (own.reshape(count, -1) for own in (x, y, scales))
        for at in core.grid(ceil_div(count, step)):
            blocks = slice(at * step, min(at * step + step, count))
            values = core.load(x[blocks])
            exponent = maths.exponent_of(abs(values).max(axis=1)).to("float32")
            scale = maths.maximum(exponent - MX_EXPONENTS[self.packed], -MX_BIAS)
            scaled = values * maths.power_of_two((-scale).to("int32"))
            core.store(y[blocks], core.pack(scaled, self.packed))
            core.store(scales[blocks], (scale + MX_BIAS).narrowed("uint8"))


@dataclass(frozen=True)
class PackInt4(TileOp):
    """Two whole numbers from -8 to 7 in each byte."""

    tunable: ClassVar = {"step": (8192, 2048, 512)}
    _checks_stores = False  # the tests do

    def infer(self, x: TensorSpec) -> Sequence[TensorSpec]:
        return [TensorSpec((*x.shape[:-1], x.shape[-1] // 2), "uint8")]

    def kernel(self, core: TileCore, x: Any, y: Any, step: int) -> None:
        x, y = x.reshape(-1), y.reshape(-1)
        for part in core.share(y.size, step):
            core.store(y[part], core.pack(core.load(x[2 * part.start : 2 * part.stop]), "int4"))
