"""Random numbers from a counter: each element's place and the seed, hashed on the vector unit."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from npusim.base.errors import whole
from npusim.isa.dtypes import canonical
from npusim.isa.instructions.random import BITS, FIRST, GOLDEN, SECOND
from npusim.isa.spec import TensorSpec

from ..kernels.compiler import int64, maths
from ..kernels.compiler.expr import Expr, constant, where
from ..kernels.compiler.partition import evaluate, read
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from ..kernels.vector.random import random_mask
from .arguments import Ints, as_tuple, axes_of, choice, ints, number
from .op import Call, Op, Value
from .vector_op import Elementwise, VectorOp

# Two numbers keep their distance through a round of a shuffle with a chance of a half.
_SPARE_ROUNDS, _LEAST_ROUNDS = 8, 24
_ROUNDS_IN_A_KERNEL = 8


def mixed(x: Expr) -> Expr:
    for shift, multiplier in ((16, FIRST), (13, SECOND)):
        x = (x ^ (x >> shift & (1 << 32 - shift) - 1)) * multiplier
    return x  # its high bits depend on every bit that came in


def _hashed(count: int, seed: int) -> Expr:
    """A grid of at least `count` int32."""
    rows, row = maths.ramps(count)
    keys = mixed(mixed(rows + 1) + seed % 2**31)
    return mixed(keys + row * GOLDEN)


def _uniform(count: int, seed: int) -> Expr:
    """Such a grid of numbers in [0, 1)."""
    return (_hashed(count, seed) >> 32 - BITS).to("float32") * 2.0**-BITS + 0.5


@dataclass(frozen=True)
class RandomIntegers(VectorOp):
    """From `low` to `high` - 1."""

    inputs = ()
    shape: Sequence[int]
    low: int
    high: int
    seed: int
    dtype: str

    def compute(self) -> Expr:
        count, span = math.prod(self.shape), self.high - self.low
        low, high = (_hashed(count, self.seed + offset) for offset in (0, 2**30))
        if span <= 2**15:  # the high word of a product with 32 bits, half a word at a time
            bits = ((low >> 16) * span + ((low & 0xFFFF) * span >> 16) + 2**15 * span) >> 16
            return self._values(bits)
        low = low ^ (low >> 16 & 0xFFFF)  # so that its low bits are as good as its high ones
        if span <= 2**16:  # 31 bits then favour no number by more than 2**-15 of its chance
            bits = maths.remainder(low & 2**31 - 1, constant(span))
        elif span < 2**63:
            bits = maths.remainder(int64.joined(low, high & 2**31 - 1), constant(span))
        else:  # unsigned, with what lies past the span folded back
            bits, past = int64.joined(low, high), span - 2**64
            bits = where((bits < 0) & (bits >= past), bits - past, bits)
        return self._values(bits)

    def _values(self, bits: Expr) -> Expr:
        values = bits + self.low if abs(self.low) < 2**30 else bits.to("int64") + self.low
        return maths.first(values.to(self.dtype), self.shape)


@dataclass(frozen=True)
class Random(VectorOp):
    """`distribution` is "uniform" in [0, 1), or "normal"."""

    inputs = ()
    shape: Ints
    distribution: str = "uniform"
    seed: int = 0
    dtype: Any = "float32"

    def __post_init__(self) -> None:
        self._set(
            shape=as_tuple(ints("shape", self.shape, 0)),
            distribution=choice("distribution", self.distribution, ("uniform", "normal")),
            seed=whole("seed", self.seed, 0, 2**63),
            dtype=canonical(self.dtype),
        )

    def compute(self) -> Expr:
        shape = as_tuple(self.shape)
        values = _uniform(math.prod(shape), self.seed)
        if self.distribution == "normal":  # Box and Muller's
            angle = _uniform(math.prod(shape), self.seed + 2**30) * (2 * math.pi)
            values = maths.sqrt(maths.log(1.0 - values) * -2.0) * maths.near_sin(angle)
        elif self.dtype != "float32":  # rounding must not reach 1
            values = maths.minimum(values, 1 - 2.0 ** (-11 if self.dtype == "float16" else -8))
        return maths.first(values.to(self.dtype), shape)


@dataclass(frozen=True)
class Bernoulli(VectorOp):
    """1 with probability `p`, else 0."""

    inputs = ()
    shape: Sequence[int]
    p: float
    seed: int
    dtype: str

    def compute(self) -> Expr:
        drawn = _uniform(math.prod(self.shape), self.seed) < self.p
        return maths.first(drawn.to(self.dtype), self.shape)


@dataclass(frozen=True)
class RandomPermutation(Op):
    """Of 0 to count - 1, by the swap-or-not shuffle of Hoang, Morris and Rogaway, without a sort.

    A round pairs each number x with key - x, and a hash of the larger says whether the two swap.
    """

    inputs = ()
    count: int
    seed: int
    dtype: str

    def infer(self) -> Sequence[TensorSpec]:
        return [TensorSpec((whole("n", self.count, 0, 2**31 - 1),), self.dtype)]

    def _lower(self, lowering: Lowering) -> Sequence[Tensor]:
        rounds = max(self.count.bit_length() + _SPARE_ROUNDS, _LEAST_ROUNDS)
        x, keys = maths.iota(self.count), random.Random(self.seed)
        for done in range(rounds if self.count > 1 else 0):
            if done and not done % _ROUNDS_IN_A_KERNEL:
                x = read(*evaluate(lowering, self.label, [x]))
            partner = keys.randrange(self.count) - x
            partner = partner - (partner >> 31) * self.count
            hashed = maths.maximum(x, partner) * GOLDEN + keys.randrange(-(2**31), 2**31)
            swaps = (hashed + (hashed >> 16)) * (keys.randrange(-(2**31), 2**31) | 1) >> 31
            x = x + (partner - x & swaps)
        return evaluate(lowering, self.label, [x.to(self.dtype)])


@dataclass(frozen=True)
class DropoutGenMask(VectorOp):
    """True with probability `keep`."""

    inputs = ()
    shape: Sequence[int]
    keep: float
    seed: int

    def compute(self) -> Expr:
        return maths.first(_uniform(math.prod(self.shape), self.seed) < self.keep, self.shape)

    def launch(
        self, lowering: Lowering, inputs: Sequence[Any], wanted: Sequence[object] = ()
    ) -> list[Tensor | None]:
        if not lowering.has("random_engine") or not (count := math.prod(self.shape)):
            return super().launch(lowering, inputs, wanted)
        mask = lowering.new(TensorSpec(self.shape, "bool"))
        lowering.launch(random_mask(self.label, count, self.keep, self.seed % 2**31), mask=mask)
        return [mask]


@dataclass(frozen=True)
class DropoutDoMask(Elementwise):
    inputs = ("x", "mask")
    scale: float

    def formula(self, x: Expr, mask: Expr) -> Expr:
        return x * (mask * self.scale)


@dataclass(frozen=True)
class Dropout(Op):
    """Each draw is shared along `shared_axes`: all but the first gives drop-path."""

    inputs = ("x",)
    outputs = ("y", "mask")
    p: float = 0.5
    seed: int = 0
    shared_axes: Ints = ()

    def __post_init__(self) -> None:
        self._set(
            p=float(number("p", self.p, 0, 1)),
            seed=whole("seed", self.seed, 0, 2**63),
            shared_axes=as_tuple(ints("shared_axes", self.shared_axes, None)),
        )

    @property
    def _masking(self) -> DropoutDoMask:
        return DropoutDoMask(1 / (1 - self.p) if self.p < 1 else 0.0)

    def expand(self, x: Value) -> Any:
        shared = axes_of("shared_axes", self.shared_axes, x.shape)
        shape = tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))
        (mask,) = x.draft.apply(DropoutGenMask(shape, 1 - self.p, self.seed))
        return self._masking(x, mask), mask

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [self._masking(call.dy[0], call.y[1])]
