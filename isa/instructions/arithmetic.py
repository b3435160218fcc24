"""Vector arithmetic. Floats are computed in float32 and rounded once; integers wrap."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from npusim.base.errors import ArgumentError

from ..chip import Chip
from ..dtypes import FLOATS, SIZES, Array, narrow, round_hf32, widen
from ..memory import Address, Memories, Region
from ..spec import BLOCK
from .base import Cost
from .vector import VECTOR, VectorInstruction, active, operand, repeat_cost, require_mask

INTEGERS = ("int16", "int32")
NUMBERS = (*FLOATS, *INTEGERS, "int8", "int64")
_APPROXIMATE_BITS = 13  # of mantissa, which leaves an error of about 1e-4


def require_type(mnemonic: str, dtype: str, allowed: tuple[str, ...]) -> None:
    if dtype not in allowed:
        raise ArgumentError(f"dtype is {dtype}, but {mnemonic} takes {', '.join(allowed)}")


@dataclass(slots=True, eq=False)
class Arithmetic(VectorInstruction):
    types: ClassVar[tuple[str, ...]] = NUMBERS
    apply: ClassVar[Callable[..., Any]]
    rounds: ClassVar[bool] = True  # False if the result is one of the operands, and cannot overflow

    def cycles_each(self, chip: Chip) -> float:
        raise NotImplementedError

    def cost(self, chip: Chip) -> Cost:
        return repeat_cost(self, chip, self.cycles_each(chip))

    def _function(self) -> Callable[..., Any]:
        return type(self).apply

    def _effect(
        self, memories: Memories, dtype: str, mask: int, *scalars: Any
    ) -> Callable[[], object]:
        size, apply = SIZES[dtype], self._function()
        sources = [memories.region(region, size) for region in self.reads()]
        target = memories.region(self.writes()[0], size)
        where, saturate = active(target, mask), memories.saturate and self.rounds
        if size == 4 and isinstance(apply, np.ufunc):  # nothing to widen, so no copy is needed
            out, *values = (bits.view(dtype) for bits in (target, *sources))
            return lambda: apply(*values, *scalars, out=out, where=where)

        def effect() -> None:
            result = apply(*(widen(bits, dtype) for bits in sources), *scalars)
            np.copyto(target, narrow(result, dtype, saturate), where=where)

        return effect

    def _check(self, chip: Chip, dtype: str, mask: int, blocks: int) -> None:
        VectorInstruction.check_operands(self, chip)
        require_type(self.mnemonic, dtype, self.types)
        require_mask(mask, blocks, dtype)


@dataclass(slots=True, eq=False)
class Unary(Arithmetic):
    src: Address
    dtype: str
    blocks: int
    repeats: int = 1
    dst_stride: int = BLOCK
    src_stride: int = BLOCK
    dst_step: int = 0
    src_step: int = 0
    mask: int = 0

    def reads(self) -> tuple[Region, ...]:
        return (operand(self.src, self.blocks, self.src_stride, self.repeats, self.src_step),)

    def writes(self) -> tuple[Region, ...]:
        return (operand(self.dst, self.blocks, self.dst_stride, self.repeats, self.dst_step),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        return self._effect(memories, self.dtype, self.mask)

    def cycles_each(self, chip: Chip) -> float:
        return VECTOR / chip.vector.unary_rate

    def check_operands(self, chip: Chip) -> None:
        self._check(chip, self.dtype, self.mask, self.blocks)


@dataclass(slots=True, eq=False)
class WithScalar(Arithmetic):
    src: Address
    value: float
    dtype: str
    blocks: int
    repeats: int = 1
    dst_stride: int = BLOCK
    src_stride: int = BLOCK
    dst_step: int = 0
    src_step: int = 0
    mask: int = 0

    def reads(self) -> tuple[Region, ...]:
        return (operand(self.src, self.blocks, self.src_stride, self.repeats, self.src_step),)

    def writes(self) -> tuple[Region, ...]:
        return (operand(self.dst, self.blocks, self.dst_stride, self.repeats, self.dst_step),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        scalar = widen(narrow(np.array([self.value]), self.dtype, False), self.dtype)[0]
        return self._effect(memories, self.dtype, self.mask, scalar)

    def cycles_each(self, chip: Chip) -> float:
        return VECTOR / chip.vector.unary_rate

    def check_operands(self, chip: Chip) -> None:
        self._check(chip, self.dtype, self.mask, self.blocks)


@dataclass(slots=True, eq=False)
class Binary(Arithmetic):
    a: Address
    b: Address
    dtype: str
    blocks: int
    repeats: int = 1
    dst_stride: int = BLOCK
    a_stride: int = BLOCK
    b_stride: int = BLOCK
    dst_step: int = 0
    a_step: int = 0
    b_step: int = 0
    mask: int = 0

    def reads(self) -> tuple[Region, ...]:
        return (
            operand(self.a, self.blocks, self.a_stride, self.repeats, self.a_step),
            operand(self.b, self.blocks, self.b_stride, self.repeats, self.b_step),
        )

    def writes(self) -> tuple[Region, ...]:
        return (operand(self.dst, self.blocks, self.dst_stride, self.repeats, self.dst_step),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        return self._effect(memories, self.dtype, self.mask)

    def cycles_each(self, chip: Chip) -> float:
        return VECTOR / chip.vector.binary_rate

    def check_operands(self, chip: Chip) -> None:
        self._check(chip, self.dtype, self.mask, self.blocks)


class _Transcendental(Unary):
    types = tuple(FLOATS)

    def cycles_each(self, chip: Chip) -> float:
        wide = SIZES[self.dtype] == 4
        return chip.vector.exp_cycles_fp32 if wide else chip.vector.exp_cycles_16bit


class Vexp(_Transcendental):
    """dst = e to the power of src"""

    mnemonic = "vexp"
    apply = np.exp


class Vln(_Transcendental):
    """dst = the natural logarithm of src"""

    mnemonic = "vln"
    apply = np.log


class Vsqrt(_Transcendental):
    """dst = sqrt(src)"""

    mnemonic = "vsqrt"
    apply = np.sqrt


class Vrec(Unary):
    """dst = about 1 / src"""

    mnemonic = "vrec"
    types = tuple(FLOATS)
    apply = staticmethod(lambda src: round_hf32(1 / src, _APPROXIMATE_BITS))


class Vrsqrt(Unary):
    """dst = about 1 / sqrt(src)"""

    mnemonic = "vrsqrt"
    types = tuple(FLOATS)
    apply = staticmethod(lambda src: round_hf32(1 / np.sqrt(src), _APPROXIMATE_BITS))


class Vabs(Unary):
    """dst = |src|"""

    mnemonic = "vabs"
    apply = np.abs
    rounds = False


class Vrelu(Unary):
    """dst = src where it is positive, else 0"""

    mnemonic = "vrelu"
    apply = staticmethod(lambda src: np.maximum(src, 0))
    rounds = False


class Vnot(Unary):
    """dst = src with each bit flipped"""

    mnemonic = "vnot"
    types = INTEGERS
    apply = np.invert


class Vadds(WithScalar):
    """dst = src + value"""

    mnemonic = "vadds"
    apply = np.add


class Vmuls(WithScalar):
    """dst = src * value"""

    mnemonic = "vmuls"
    apply = np.multiply


class Vmaxs(WithScalar):
    """dst = the larger of src and value"""

    mnemonic = "vmaxs"
    apply = np.maximum
    rounds = False


class Vmins(WithScalar):
    """dst = the smaller of src and value"""

    mnemonic = "vmins"
    apply = np.minimum
    rounds = False


class Vlrelu(WithScalar):
    """dst = src where it is positive, else src * value"""

    mnemonic = "vlrelu"
    types = tuple(FLOATS)
    apply = staticmethod(lambda src, slope: np.where(src > 0, src, src * slope))


class Vshl(WithScalar):
    """dst = src shifted left by `value` bits"""

    mnemonic = "vshl"
    types = INTEGERS
    apply = np.left_shift


class Vshr(WithScalar):
    """dst = src shifted right by `value` bits, keeping its sign"""

    mnemonic = "vshr"
    types = INTEGERS
    apply = np.right_shift


class Vaxpy(WithScalar):
    """dst += src * value"""

    mnemonic = "vaxpy"
    types = tuple(FLOATS)
    apply = staticmethod(lambda src, dst, scale: dst + src * scale)

    def reads(self) -> tuple[Region, ...]:
        return (*WithScalar.reads(self), *self.writes())

    def cycles_each(self, chip: Chip) -> float:
        return VECTOR / chip.vector.binary_rate


class Vadd(Binary):
    """dst = a + b"""

    mnemonic = "vadd"
    apply = np.add


class Vsub(Binary):
    """dst = a - b"""

    mnemonic = "vsub"
    apply = np.subtract


class Vmul(Binary):
    """dst = a * b"""

    mnemonic = "vmul"
    apply = np.multiply


class Vdiv(Binary):
    """dst = a / b"""

    mnemonic = "vdiv"
    types = tuple(FLOATS)
    apply = np.divide

    def cycles_each(self, chip: Chip) -> float:
        return chip.vector.divide_cycles


class Vmax(Binary):
    """dst = the larger of a and b; NaN if either is"""

    mnemonic = "vmax"
    apply = np.maximum
    rounds = False


class Vmin(Binary):
    """dst = the smaller of a and b; NaN if either is"""

    mnemonic = "vmin"
    apply = np.minimum
    rounds = False


class Vand(Binary):
    """dst = a & b"""

    mnemonic = "vand"
    types = INTEGERS
    apply = np.bitwise_and


class Vor(Binary):
    """dst = a | b"""

    mnemonic = "vor"
    types = INTEGERS
    apply = np.bitwise_or


class Veq(Binary):
    """dst = 1 where a equals b or both are NaN, else 0"""

    mnemonic = "veq"

    @staticmethod
    def apply(a: Array, b: Array) -> Array:
        return np.array((a == b) | (np.isnan(a) & np.isnan(b)), a.dtype)


class Vgt(Binary):
    """dst = 1 where a > b, else 0"""

    mnemonic = "vgt"
    apply = staticmethod(lambda a, b: (a > b).astype(a.dtype))


class Vsel(Binary):
    """dst = b where a is not zero, else 0"""

    mnemonic = "vsel"
    apply = staticmethod(lambda a, b: np.where(a != 0, b, 0))
    rounds = False
