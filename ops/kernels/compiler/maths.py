"""Functions that the vector unit lacks, built from its own. docs/operators.md has the errors."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from npusim.base.errors import ArgumentError, shown
from npusim.isa.custom import BinaryInstruction, UnaryInstruction
from npusim.isa.dtypes import SIZES, Array
from npusim.isa.spec import ceil_div

from . import int64
from .emit import OWN
from .expr import Expr, Like, binary, broadcast, constant, rounded, unary, where

_RAMP = 256  # whole numbers that a program carries as a constant; longer ranges are built of them
# erfc(x) = t P(t) exp(-x²) with t = 1 / (1 + p x): Abramowitz and Stegun, 7.1.26.
_ERFC_P = 0.3275911
_ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# The same form with p = 1/2: our own fit of the relative error, for erfc's own tail.
_ERFC_TAIL = (
    *(0.282077464, 0.282555537, 0.241607659, 0.209389524, -0.0444090992),
    *(0.306794897, -0.51491037, 0.299228222, -0.0623340149),
)
# logit(Φ(x)) = x P(x²) up to |x| = 6: our own minimax fit, for results of 16 bits or fewer.
_PROBIT = (1.59553004, 0.0733163212, -4.7377921e-4, -1.96907025e-5)
# π in parts of few bits, so that their products with a count of half turns are exact.
_PI = (3.140625, 9.65118408203125e-4, 2.5331974029541016e-6, 1.984187036896401e-9)
_FAR = 2.0**16  # up to here those products are exact; past it a float32 is a multiple of 2**-7
_DIGIT = 28  # bits; five such digits span the floats past _FAR
_TURN = 2 * Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781")
_LOG10_2 = (0.30078125, math.log10(2) - 0.30078125)  # the first has few bits, as those of π


def maximum(a: Like, b: Like) -> Expr:
    return binary("max", a, b)


def minimum(a: Like, b: Like) -> Expr:
    return binary("min", a, b)


def clamp(x: Expr, low: Like, high: Like) -> Expr:
    return minimum(maximum(x, low), high)


def apply(instruction: type, *operands: Like) -> Expr:
    """An instruction of the user's own on each element, in float32."""
    kinds = {1: UnaryInstruction, 2: BinaryInstruction}
    if not isinstance(instruction, type) or not issubclass(
        instruction, kinds.get(len(operands), ())
    ):
        raise ArgumentError(
            f"apply is given {shown(instruction)} and {len(operands)} operands, but takes a "
            "UnaryInstruction's class and one, or a BinaryInstruction's and two"
        )
    values = tuple((x if isinstance(x, Expr) else constant(x)).to("float32") for x in operands)
    shape = broadcast(*(x.shape for x in values))
    return Expr(OWN + instruction.mnemonic, values, shape, "float32")  # type: ignore[attr-defined]


def exp(x: Expr) -> Expr:
    return unary("exp", x.to("float32"))


def log(x: Expr) -> Expr:
    return unary("ln", x.to("float32"))


def _scaled(x: Expr, exponent: Expr) -> Expr:
    """Exactly x · 2 ** exponent, for a whole exponent within ±200."""
    half = floor(exponent * 0.5)
    near = exp(half * math.log(2))
    split = near * 65537.0  # Veltkamp's: the first 8 bits, which are those of a power of two
    factor = split - (split - near)
    return x * factor * (factor * (exponent - half * 2.0 + 1.0))


def exp2(x: Expr) -> Expr:
    whole = rounded(clamp(x.to("float32"), -200.0, 200.0), "nearest")
    return _scaled(exp((x - whole) * math.log(2)), whole)


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """n and ln m, where x = m · 2 ** n and m is near 1."""
    whole = rounded(clamp(log(x) / math.log(2), -200.0, 200.0), "nearest")
    return whole, log(_scaled(x.to("float32"), -whole))


def log2(x: Expr) -> Expr:
    whole, rest = _log_parts(x)
    return rest / math.log(2) + whole


def log10(x: Expr) -> Expr:
    whole, rest = _log_parts(x)
    return rest / math.log(10) + whole * _LOG10_2[1] + whole * _LOG10_2[0]


def sqrt(x: Expr) -> Expr:
    return unary("sqrt", x.to("float32"))


def rsqrt(x: Expr) -> Expr:
    """The hardware's own is good to 1e-4 only."""
    return 1.0 / sqrt(x)


def floor(x: Expr) -> Expr:
    return rounded(x, "floor")


def sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -1, 0)).to(x.wide().dtype)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant first."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def expm1(x: Expr) -> Expr:
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 7)])
    return where(abs(x) < 0.25, series, exp(x) - 1.0)


def log1p(x: Expr) -> Expr:
    """The rounding of 1 + x is taken out again by the same rounding in the divisor."""
    whole = x + 1.0
    kept = whole - 1.0
    return where(kept.eq(0), x, log(whole) * where(kept.eq(x), 1.0, x / kept))


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (exp(-x) + 1.0)


def softplus(x: Expr) -> Expr:
    return maximum(x, 0.0) + log1p(exp(-abs(x)))


def tanh(x: Expr) -> Expr:
    series = x * polynomial(x * x, (1.0, -1 / 3, 2 / 15))
    return where(abs(x) < 0.125, series, -2.0 / (exp(x * 2.0) + 1.0) + 1.0)


def _erfc(positive: Expr) -> Expr:
    t = 1.0 / (positive * _ERFC_P + 1.0)
    return t * polynomial(t, _ERFC) * exp(-(positive * positive))


def erf(x: Expr) -> Expr:
    series = x * polynomial(x * x, [c * 2 / math.sqrt(math.pi) for c in (1, -1 / 3, 0.1, -1 / 42)])
    tail = _erfc(abs(x))
    return where(abs(x) < 0.3, series, where(x < 0, tail - 1.0, 1.0 - tail))


def erfc(x: Expr) -> Expr:
    t = 1.0 / (abs(x) * 0.5 + 1.0)
    tail = t * polynomial(t, _ERFC_TAIL) * exp(-(x * x))
    return where(x < 0, 2.0 - tail, tail)


def normal_odds(x: Expr) -> Expr:
    """1 / Φ(x), closely enough for a 16-bit result."""
    return exp(x * polynomial(minimum(x * x, 36.0), [-c for c in _PROBIT])) + 1.0


def normal_cdf(x: Expr) -> Expr:
    if SIZES[x.dtype] < 4:
        return 1.0 / normal_odds(x)
    tail = _erfc(abs(x) * math.sqrt(0.5)) * 0.5
    return where(x < 0, tail, 1.0 - tail)


def gelu(x: Expr) -> Expr:
    """x Φ(x), to the precision of x's type."""
    return x / normal_odds(x) if SIZES[x.dtype] < 4 else x * normal_cdf(x)


def _sine(x: Expr, turns: Expr, whole: Expr) -> Expr:
    """sin(x - turns·π), with the sign turned for an odd `whole`."""
    for part in _PI:
        x = x - turns * part
    series = x * polynomial(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)])
    return series * ((whole - floor(whole * 0.5) * 2.0) * -2.0 + 1.0)


def _nearer(x: Expr) -> Expr:
    """Without its whole turns, if it is large: Payne and Hanek's way, in turns of 2 ** 32."""
    if x.dtype == "float16":
        return x
    left, phase, fraction = x.to("float32"), constant(0), constant(0.0)
    for power in range(4 * _DIGIT - 7, -8, -_DIGIT):
        digit = rounded(left * 2.0**-power, "trunc")
        left = left - digit * 2.0**power
        whole, rest = divmod(Fraction(2) ** (power + 32) / _TURN, 1)
        phase = phase + digit.to("int32") * ((whole + 2**31) % 2**32 - 2**31)
        fraction = fraction + digit * float(rest)
    return where(abs(x) < _FAR, x, (phase + fraction) * (2 * math.pi / 2**32))


def near_sin(x: Expr) -> Expr:
    """For an angle that is known to be within ±65,536."""
    turns = rounded(x * (1 / math.pi), "nearest")
    return _sine(x, turns, turns)


def sin(x: Expr) -> Expr:
    return near_sin(_nearer(x))


def cos(x: Expr) -> Expr:
    x = _nearer(x)
    whole = floor(x * (1 / math.pi)) + 1.0
    return _sine(x, whole - 0.5, whole)


def atan(x: Expr) -> Expr:
    """Folded to [0, 1], then to within π/8 of 0, where the series is short."""
    size = abs(x.to("float32"))
    folded = minimum(size, 1.0 / size)
    high = folded > math.tan(math.pi / 8)
    near = where(high, (folded - 1.0) / (folded + 1.0), folded)
    angle = near * polynomial(near * near, [(-1) ** n / (2 * n + 1) for n in range(8)])
    angle = angle + where(high, math.pi / 4, 0.0)
    angle = where(size > 1, math.pi / 2 - angle, angle)
    return where(x < 0, -angle, angle)


def power(x: Expr, exponent: Like) -> Expr:
    y = exponent if isinstance(exponent, Expr) else constant(exponent)
    y = y if y.dtype != "int64" or (narrow := int64.narrowed(y)) is None else narrow
    if y.op == "const" and y.detail in (0.5, -0.5):
        return sqrt(x) if y.detail > 0 else rsqrt(x)
    if y.op == "const" and y.detail.is_integer() and abs(y.detail) <= 32:
        return _whole_power(x.wide(), int(y.detail))
    if not x.is_float and not y.is_float:
        return _integer_power(x.wide(), y)
    base, y = x.to("float32"), y.to("float32")
    size = where(abs(base).eq(1), 1.0, exp2(y * log2(abs(base))))
    odd = (y - floor(y * 0.5) * 2.0).eq(1)
    complex_root = where(y.eq(floor(y)) | base.eq(-math.inf), size, math.nan)
    result = where(y.eq(0), 1.0, where(base < 0, where(odd, -size, complex_root), size))
    if y.op != "const":  # whole powers of whole numbers are exact, as far as float32 holds them
        small = clamp(floor(y), 0.0, 31.0)
        exact = _by_squaring(base, small.to("int32"), 5)
        result = where(y.eq(small) & base.eq(floor(base)), exact, result)
    return where(y.ne(y) & base.ne(1), y, result)


def _by_squaring(x: Expr, y: Expr, bits: int) -> Expr:
    product = where((y & 1).ne(0), x, 1)
    for bit in range(1, bits):
        x = x * x
        product = where((y & (1 << bit)).ne(0), product * x, product)
    return product


def _integer_power(x: Expr, y: Expr) -> Expr:
    """It wraps, as products do. Below 0, only the powers of -1 and 1 are not 0."""
    width, low, base = 8 * SIZES[x.dtype], y.to("int32"), int64.narrowed(x)
    below = where(abs(x).eq(1), where((low & 1).ne(0), x, 1), 0)
    if base is not None and base.op == "const" and base.detail % 2 == 0:  # it wraps to 0
        return where((y >= 0) & (y < width), _by_squaring(x, low, width.bit_length() - 1), below)
    bits = min(int64.magnitude(y).bit_length(), width - 1)
    product = _by_squaring(x, low, min(bits, 31))
    if bits > 31:
        # x ** 2**31 is 0 or 1 + 2**33 · c, and so its power n is 0 or 1 + 2**33 · c · n.
        for _ in range(31):
            x = x * x
        high = y >> 31
        product = product * where(x.eq(0), high.eq(0), (x - 1) * high + 1)
    return where(y >= 0, product, below)


def shift(x: Expr, count: Expr, left: bool) -> Expr:
    """A count that is negative, or past the type's bits, shifts everything out."""
    bits = 64 if x.dtype == "int64" else 32
    gone = constant(0).expand(x.shape) if left else x >> bits - 1
    own = int64.narrowed(count)
    if own is not None and own.op == "const":
        by = int(own.detail)
        return gone if not 0 <= by < bits else x << by if left else x >> by
    for by in (1 << bit for bit in range(bits.bit_length() - 1)):
        x = where((count.to("int32") & by).ne(0), x << by if left else x >> by, x)
    return where((count >= 0) & (count < bits), x, gone)


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent < 0:
        return 1.0 / _whole_power(x, -exponent)
    if exponent < 2:
        return x if exponent else constant(1, x.dtype).expand(x.shape)
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """Veltkamp's split into two numbers of 12 bits, whose products are exact."""
    scale = where(abs(x) > 1, 2.0**-13, 1.0)  # or it could overflow
    small = x * scale
    spread = small * 4097.0
    high = (spread - (spread - small)) / scale
    return high, x - high


def _fmod(a: Expr, b: Expr, bits: int) -> Expr:
    """With the sign of a, for a quotient of so many bits.

    A round takes 23 of them off, by Dekker's exact product.
    """
    left, size = abs(a.to("float32")), abs(b.to("float32"))
    for remaining in range(bits, 0, -23):
        step = size
        for _ in range(ceil_div(remaining - 100, 70)):  # a multiple, lest the quotient overflow
            step = where(abs(left) * 2.0**-100 > step, step * 2.0**70, step)
        quotient = rounded(left / step, "trunc")
        (high, low), (step_high, step_low) = _halves(quotient), _halves(step)
        product = quotient * step
        lost = high * step_high - product + high * step_low + low * step_high + low * step_low
        left = where(quotient.eq(0), left, left - product - where(lost.eq(lost), lost, 0.0))
    left = where(left < 0, left + size, left)
    return where(a < 0, -left, left)


def _quotient_bits(a: Expr, b: Expr) -> int:
    """The most that a / b can have before its point."""
    most = 16 if a.dtype == "float16" else 128
    if b.op == "const" and 0 < abs(b.detail) < math.inf:
        return max(most + 1 - math.frexp(b.detail)[1], 1)
    return most + (24 if b.dtype == "float16" else 149)


def remainder(a: Expr, b: Expr, trunc: bool = False) -> Expr:
    """With the sign of b, or with `trunc` of a."""
    if not a.is_float and not b.is_float:
        return a - integer_divide(a, b, trunc) * b
    left = _fmod(a, b, _quotient_bits(a, b))
    return left if trunc else where(left * sign(b) < 0, left + b, left)


def floor_divide(a: Expr, b: Expr) -> Expr:
    if not a.is_float and not b.is_float:
        return integer_divide(a, b, trunc=False)
    left = _fmod(a, b, 46)  # beside a longer quotient, what is left no longer counts
    quotient = rounded((a - left) / b, "nearest") - (left * sign(b) < 0).to("float32")
    return where(b.eq(0) | ((abs(a / b) > 2.0**46) & (abs(a) < math.inf)), a / b, quotient)


def integer_divide(a: Expr, b: Expr, trunc: bool) -> Expr:
    """The vector unit divides floats only. Each estimate takes 22 bits off the remainder."""
    dtype = "int64" if "int64" in (a.dtype, b.dtype) else "int32"
    x, y = int64.narrowed(a), int64.narrowed(b)
    if dtype == "int64" and x is not None and y is not None and int64.magnitude(x) < 2**31:
        return integer_divide(x, y, trunc).to(dtype)
    quotient = (a / b).to(dtype)
    for _ in range(2 if dtype == "int64" else 1):
        quotient = quotient + ((a - quotient * b) / b).to(dtype)
    left, negative = a - quotient * b, b < 0
    under = left.ne(0) & (left < 0).ne(negative)
    over = where(negative, left <= b, left >= b).ne(0)
    step = where(under, -1, over)
    if trunc:  # what was rounded down goes back up
        step = step + ((a < 0).ne(negative) & left.ne(0) & left.ne(b) & (left + b).ne(0))
    return quotient + step


def table(values: Array) -> Expr:
    """A constant that depends on shapes alone."""
    return Expr("table", (), values.shape, values.dtype.name, values)


def ramps(count: int) -> tuple[Expr, Expr]:
    """A column of row numbers, and a row of 0 to 255. Together they span at least `count`."""
    rows = ceil_div(count, _RAMP)
    return iota(rows).reshape((rows, 1)), iota(_RAMP)


def iota(count: int) -> Expr:
    """0 to count - 1, in int32."""
    if count <= _RAMP:
        return table(np.arange(count, dtype=np.int32))
    rows, row = ramps(count)
    return first(rows * _RAMP + row, (count,))


def first(grid: Expr, shape: Sequence[int]) -> Expr:
    """So many elements from the start, in a shape."""
    return grid.reshape((grid.size,)).slice(0, 0, math.prod(shape)).reshape(shape)


def positions(shape: Sequence[int], axis: int) -> Expr:
    """Each element's place along an axis, ready to broadcast."""
    return iota(shape[axis]).reshape(
        [n if a == axis % len(shape) else 1 for a, n in enumerate(shape)]
    )
