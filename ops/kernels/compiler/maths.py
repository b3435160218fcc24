"""Functions that the vector unit lacks, built from its own. docs/operators.md has the errors."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from operator import add, mul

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
# Our own minimax fits in x², of sin(x) / x to π/2, tan(x) / x to π/4, atan(x) / x to 1 and
# asin(x) / x to 1/2; and in x, of acos(x) / sqrt(1 - x) from 0 to 1.
_SIN = (1.0, -0.166666589, 0.0083330495, -1.98083039e-4, 2.60277257e-6)
_TAN = (1.0, 0.3333313, 0.133395047, 0.0533522007, 0.0246431279, 0.002775224, 0.00959103902)
_ATAN = (
    *(1.0, -0.333323916, 0.199742131, -0.140413207),
    *(0.0996844982, -0.0602027465, 0.0247337546, -0.00482243769),
)
_ASIN = (1.0, 0.166667525, 0.0749529728, 0.0454704258, 0.0241792477, 0.0421667955)
_ACOS = (
    *(1.5707963, -0.214598699, 0.0889773482, -0.0501644113),
    *(0.0308634239, -0.0170461512, 0.00663943137, -0.00125370434),
)
_LONG_QUOTIENT = 46  # bits, past which a remainder is quicker by squaring
_SPARE_BITS = {"float16": 6, "bfloat16": 9}  # that exp(y ln x) may have wrong within their range
_UNIT = 2**23  # of a float32's exponent, among its bits
_FAR = 2.0**16  # up to here those products are exact; past it a float32 is a multiple of 2**-7
# The lowest bit of each digit of the numbers past _FAR.
_DIGITS, _BFLOAT_DIGITS = range(105, -8, -28), range(99, 8, -30)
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


def _bits(x: Expr) -> Expr:
    """A float32's own, as int32. UB holds bytes, which an instruction takes in its own type."""
    return Expr("adds", (x.to("float32"),), x.shape, "int32", "0.0")


def _from_bits(word: Expr) -> Expr:
    return Expr("muls", (word,), word.shape, "float32", "1.0")


def exponent_of(x: Expr) -> Expr:
    """The floor of log2, as int32, for x of at least 0. Below the normal floats, it is -127."""
    return (_bits(x) >> 23) - 127


def power_of_two(exponent: Expr) -> Expr:
    """For an int32 from -126 to 127."""
    return _from_bits(exponent * _UNIT + 127 * _UNIT)


def signed(x: Expr) -> Expr:
    """A finite whole number that is negative if x's sign bit is set, and 0 only for +0."""
    return _bits(x).to("float32")


def _scaled(x: Expr, exponent: Expr) -> Expr:
    """Exactly x · 2 ** exponent, for a whole exponent within ±200."""
    half = floor(exponent * 0.5)
    return x * power_of_two(half.to("int32")) * power_of_two((exponent - half).to("int32"))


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


def _less_half_turns(x: Expr, turns: Expr, scale: float = 1.0) -> Expr:
    """x - turns · scale · π"""
    for part in _PI:
        x = x - turns * (part * scale)
    return x


def _sine(x: Expr, turns: Expr, whole: Expr, negated: bool = False) -> Expr:
    """sin(x - turns·π), with the sign turned for an odd `whole`."""
    x = _less_half_turns(x, turns)
    one = _from_bits((whole.to("int32") << 31) + (127 * _UNIT - 2**31 * negated))
    return x * one * polynomial(x * x, _SIN)


def _nearer(x: Expr) -> Expr:
    """Without its whole turns, if it is large: Payne and Hanek's way, in turns of 2 ** 32."""
    if x.dtype == "float16":
        return x
    powers = _BFLOAT_DIGITS if x.dtype == "bfloat16" else _DIGITS
    left, phases, fractions = x * 2.0 ** -powers[0], [], []
    for power in powers:
        digit = left if power == powers[-1] else rounded(left, "trunc")
        left = (left - digit) * 2.0**-powers.step
        whole, rest = divmod(Fraction(2) ** (power + 32) / _TURN, 1)
        phases.append(digit.to("int32") * ((whole + 2**31) % 2**32 - 2**31))
        fractions.append(digit * float(rest))
    turns = reduce(add, phases) + reduce(add, fractions)
    return where(abs(x) < _FAR, x, turns * (2 * math.pi / 2**32))


def near_sin(x: Expr) -> Expr:
    """For an angle that is known to be within ±65,536."""
    turns = rounded(x * (1 / math.pi), "nearest")
    return _sine(x, turns, turns)


def sin(x: Expr) -> Expr:
    return near_sin(_nearer(x))


def cos(x: Expr) -> Expr:
    x = _nearer(x)
    whole = floor(x * (1 / math.pi))
    return _sine(x, whole + 0.5, whole, negated=True)


def tan(x: Expr) -> Expr:
    x = _nearer(x)
    quarters = rounded(x * (2 / math.pi), "nearest")
    x, halves = _less_half_turns(x, quarters, 0.5), quarters * 0.5
    near = _odd(x, _TAN)
    return where(halves.eq(floor(halves)), near, -1.0 / near)


def _odd(x: Expr, coefficients: Sequence[float]) -> Expr:
    return x * polynomial(x * x, coefficients)


def atan(x: Expr) -> Expr:
    """Past ±1, from that of 1 / x."""
    size, inside = abs(x.to("float32")), clamp(x.to("float32"), -1.0, 1.0)
    angle = _odd(inside / maximum(size, 1.0), _ATAN)
    return where(size > 1, inside * (math.pi / 2) - angle, angle)


def atan2(a: Expr, b: Expr) -> Expr:
    rise, run = abs(a.to("float32")), abs(b.to("float32"))
    low, high = minimum(rise, run), maximum(rise, run)
    angle = _odd(where(low.eq(high), minimum(signed(high), 1.0), low / high), _ATAN)
    angle = where(rise > run, math.pi / 2 - angle, angle)
    angle = where(signed(b) < 0, math.pi - angle, angle)
    return where(signed(a) < 0, -angle, angle)


def asin(x: Expr) -> Expr:
    """Past ±1/2, from half the angle that is left to a right one."""
    size = abs(x.to("float32"))
    angle = _odd(minimum(size, sqrt(size * -0.5 + 0.5)), _ASIN)
    angle = where(size > 0.5, angle * -2.0 + math.pi / 2, angle)
    return where(x < 0, -angle, angle)


def acos(x: Expr) -> Expr:
    size = abs(x.to("float32"))
    angle = sqrt(1.0 - size) * polynomial(size, _ACOS)
    return where(x < 0, math.pi - angle, angle)


def power(x: Expr, exponent: Like) -> Expr:
    y = exponent if isinstance(exponent, Expr) else constant(exponent)
    y = y if y.dtype != "int64" or (narrow := int64.narrowed(y)) is None else narrow
    if y.op == "const" and y.detail in (0.5, -0.5):
        return sqrt(x) if y.detail > 0 else rsqrt(x)
    if y.op == "const" and y.detail.is_integer() and abs(y.detail) <= 32:
        return _whole_power(x.wide(), int(y.detail))
    if not x.is_float and not y.is_float:
        return _integer_power(x.wide(), y)
    types = {own.dtype for own in (x, y) if own.op != "const"}
    spare = _SPARE_BITS.get(types.pop()) if len(types) == 1 else None
    base, y = x.to("float32"), y.to("float32")
    size = _narrow_power(abs(base), y, spare) if spare else _wide_power(abs(base), y)
    bounded = minimum(abs(y), 2.0**25)  # an infinity counts as even
    rest = bounded - floor(bounded * 0.5) * 2.0
    root = where(base.eq(base * 0.5), 1.0, math.nan)  # complex, but for -0 and -inf
    factor = where(rest.eq(floor(rest)), rest * -2.0 + 1.0, root)
    return where(y.eq(0), 1.0, where(signed(base) < 0, size * factor, size))


def _narrow_power(size: Expr, y: Expr, spare: int) -> Expr:
    """For a result of 16 bits. A whole power may be a tie, so its inexact bits are rounded off."""
    found = exp(where(size.eq(1), 0.0, y * log(size)))
    snapped = _from_bits(_bits(found) + 2 ** (spare - 1) & -(2**spare))
    return where(y.eq(floor(y)), where(found < math.inf, snapped, found), found)


def _wide_power(size: Expr, y: Expr) -> Expr:
    found = where(size.eq(1), 1.0, exp2(y * log2(size)))
    if y.op == "const":
        return found
    # Whole powers of whole numbers are exact, as far as float32 holds them.
    small = left = clamp(floor(y), 0.0, 31.0)
    exact, square = constant(1.0), size
    for _ in range(5):
        half = left * 0.5
        left = floor(half)
        exact, square = where(left.eq(half), exact, exact * square), square * square
    return where(y.eq(small), where(size.eq(floor(size)), exact, found), found)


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


def _upper_half(x: Expr) -> Expr:
    """Veltkamp's split: 12 bits, which leave 12, so that the products of such halves are exact."""
    spread = x * 4097.0
    return spread - (spread - x)


def _residue(a: Expr, b: Expr, bits: int) -> Expr:
    """|a| less a multiple of b, within ±|b|, for a quotient of so many bits."""
    left, size = abs(a.to("float32")), abs(b.to("float32"))
    if a.dtype == b.dtype == "float16":
        return _left_of_halves(left, size)
    if a.dtype == b.dtype == "bfloat16":
        return _left_of_bfloats(left, size)
    if bits <= _LONG_QUOTIENT:
        return _left_by_products(left, size, bits)
    return _left_by_squaring(left, size)


def _fmod(a: Expr, b: Expr, bits: int) -> Expr:
    """With the sign of a."""
    left = _residue(a, b, bits)
    left = where(left < 0, left + abs(b.to("float32")), left)
    return where(a < 0, -left, left)


def _left_of_halves(left: Expr, size: Expr) -> Expr:
    """A round takes 13 bits off the quotient, whose product with a float16 is exact."""
    size = minimum(size, 2.0**17)  # an infinity takes nothing off either
    for scale in (2.0**26, 2.0**13, 1.0):
        step = size * scale
        left = left - rounded(left / step, "nearest") * step
    return left


def _left_of_bfloats(left: Expr, size: Expr) -> Expr:
    """As by squaring, with exponents 12 j + t apart: m · 2 ** t · (2 ** j) ** 12 mod n.

    A residue has 7 bits, so the product of three is exact in float32.
    """
    low = maximum(_bits(size) & 255 * _UNIT, _UNIT)
    twelfth = (maximum(_bits(left) - low, 0) * (1 / (12 * _UNIT))).to("int32")
    down = 255 * _UNIT - low  # the bits of what brings the size below 4
    modulus = size * _from_bits(down) * 64.0
    inverse = 1.0 / modulus

    def reduced(x: Expr) -> Expr:
        return x - rounded(x * inverse, "nearest") * modulus

    rest = reduced(power_of_two(twelfth))
    mantissa = reduced(left * _from_bits(down - twelfth * (12 * _UNIT)) * 64.0)
    rest = reduced(rest * rest * rest)
    rest = reduced(rest * rest)
    found = reduced(rest * rest * mantissa) * (1 / 128) * _from_bits(low)
    return where(left < size, left, found)


def _left_by_products(left: Expr, size: Expr, bits: int) -> Expr:
    """A round takes 23 bits off the quotient, by Dekker's exact product."""
    scale = where(size > 1, 2.0**-13, 1.0)  # or its split could overflow
    size_high = _upper_half(size * scale) / scale
    size_low = size - size_high
    for _ in range(ceil_div(bits, 23)):
        quotient = rounded(left / size, "trunc")
        high, product = _upper_half(quotient), quotient * size
        low = quotient - high
        lost = high * size_high - product + high * size_low + low * size_high + low * size_low
        left = where(quotient.eq(0), left, left - product - where(lost.eq(lost), lost, 0.0))
    return left


def _left_by_squaring(left: Expr, size: Expr) -> Expr:
    """For whole mantissas m and n, whose exponents are k apart: m · (2 ** k mod n) mod n.

    A quotient is estimated in float32. What it leaves is exact in int32, though the products wrap.
    """
    words = _bits(left), _bits(size)
    high, low = (maximum(word & 255 * _UNIT, _UNIT) for word in words)
    mantissa, modulus = words[0] - high + _UNIT, words[1] - low + _UNIT
    inverse = 1.0 / modulus

    def reduced(*factors: Expr) -> Expr:
        estimate = reduce(mul, [factor.to("float32") for factor in factors]) * inverse
        exact = reduce(mul, [factor.to("int32") for factor in factors])
        return exact - rounded(estimate, "nearest").to("int32") * modulus

    apart = maximum(high - low, 0) >> 23
    eighth = minimum(apart >> 3, 30)
    rest = reduced(power_of_two(eighth))
    for squarings in range(3):
        rest = reduced(rest) if squarings == 2 else rest  # the estimates' errors have grown
        rest = reduced(rest, rest)
    rest = reduced(rest, power_of_two(apart - eighth * 8))
    found = reduced(reduced(rest, mantissa)) * (1 / _UNIT) * _from_bits(low)
    return where(left < size, left, where(size > 0, found + left * 0.0, math.nan))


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
    if trunc:
        return _fmod(a, b, _quotient_bits(a, b))
    left = _residue(a, b, _quotient_bits(a, b))
    left = where(a < 0, -left, left)
    return where(left * signed(b) < 0, left + b, left)


def floor_divide(a: Expr, b: Expr) -> Expr:
    if not a.is_float and not b.is_float:
        return integer_divide(a, b, trunc=False)
    if a.dtype == b.dtype and SIZES[a.dtype] == 2:  # float32 tells such a quotient from a whole one
        ratio = a / b
        whole = where(a * signed(b) < 0, minimum(floor(ratio), -1.0), floor(ratio))
        return where(b.eq(0), ratio, whole * (a * 0.0 + 1.0))
    left = _fmod(a, b, _LONG_QUOTIENT)  # beside a longer quotient, what is left no longer counts
    quotient = rounded((a - left) / b, "nearest") - (left * signed(b) < 0).to("float32")
    is_long = abs(a / b) + a * 0.0 > 2.0**_LONG_QUOTIENT  # and a is finite
    return where(b.eq(0), a / b, where(is_long, a / b, quotient))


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
