"""Elementary functions of float32 and float64 scalars and vectors.

Each docstring bounds the error in units in the last place (ULP) of the true result, over the whole
range, near zero too. NaN, infinities, subnormals and the sign of zero are as in C's math library.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from eagertrace.graph.codegen.llvm.values import F32, F64, I32, I64, Register, Source, Type

# Constants in pieces, all but the last short enough for an exact product with a small integer.
_LN2 = {
    32: (0.693115234375, 3.1946184945309415e-05),
    64: (0.6931471803691238, 1.9082149292705877e-10),
}
_PI = [
    float.fromhex(piece)
    for piece in (
        "0x1.921fb544p+1",
        "0x1.0b4611a4p-33",
        "0x1.13198a2cp-64",
        "0x1.01b839a25204ap-95",
    )
]
_FRACTION_BITS = {32: 23, 64: 52}
_EXPONENT_BIAS = {32: 127, 64: 1023}

# Minimax fits: erf(x) / x - 1 in x² on [0, 1], and the fourth root of erfc(x) in x - 1 on [1, 4].
_ERF_NEAR = (
    *(0.128379166, -0.376126258, 0.112835851, -0.026853811),
    *(0.00518832563, -0.000801017351, 7.85378812e-05),
)
_ERF_FAR = (
    *(0.629769504, -0.415485501, 0.00432578102, 0.0508008189, -0.00370409316),
    *(-0.00552647701, 0.00135345955, 1.24700591e-05, -2.36561646e-05),
)


def per_lane(name: str, *operands: Register) -> Register:
    """Call the C library's function of this name, such as "atan2", on each lane."""
    b = operands[0].builder
    values = b.unify(*operands)
    element, lanes = values[0].type.scalar, values[0].lanes
    name += "f" if element == F32 else ""
    if lanes == 1:
        return b.call(name, values, element)
    rows = [b.stack(element, lanes) for _ in values]
    for row, value in zip(rows, values):
        b.store(row, value)
    with b.loop(lanes) as lane:
        rows[0][lane] = b.call(name, [row[lane] for row in rows], element)
    return b.load(rows[0], lanes)


def exp(x: Register) -> Register:
    """Within 1.5 ULP."""
    limit = 105 if x.type.bits == 32 else 746
    n, fraction = _split_exponential(_clamp(x, -limit, limit))
    # Scaling a zero is quick, whereas x86 takes a hundred cycles over each underflow.
    return _scale(x.builder.select(x < -limit, 0, fraction + 1), n)


def normal_exp(x: Register) -> Register:
    """The same, more quickly, for NaN and where the result is a normal number of at most 1."""
    n, fraction = _split_exponential(x)
    power = _power_of_two(n.to(I32), x.type)
    return (fraction + 1) * power


def expm1(x: Register) -> Register:
    """Within 2.5 ULP."""
    b = x.builder
    n, fraction = _split_exponential(_clamp(x, -40, 89 if x.type.bits == 32 else 710))
    half = _power_of_two(n.to(I32) - 1, x.type)  # The whole power could overflow too soon.
    return b.select(abs(x) < 2.0**-60, x, b.fma(half, fraction, half - 0.5) * 2)


def tanh(x: Register) -> Register:
    """Within 3 ULP."""
    b = x.builder
    n, fraction = _split_exponential(_clamp(abs(x), None, 20) * 2)
    power = _power_of_two(n.to(I32), x.type)
    grown = b.fma(power, fraction, power - 1)
    return b.intrinsic("copysign", grown / (grown + 2), x)


def sigmoid(x: Register) -> Register:
    """Within 3 ULP, except that, as in torch, it is 0 once exp(-x) overflows."""
    return 1 / (1 + exp(-x))


def log(x: Register) -> Register:
    """Within 1.5 ULP."""
    b, bits = x.builder, x.type.bits
    integer, shift = _integer(x.type), _FRACTION_BITS[bits]
    is_subnormal = x < 2.0 ** (1 - _EXPONENT_BIAS[bits])
    pattern = b.select(is_subnormal, x * 2.0**shift, x).bitcast(integer)
    # Split x into 2ⁿ (1 + f), with 1 + f between √½ and √2.
    n = (pattern - b.constant(math.sqrt(0.5), x.type).bitcast(integer)) >> shift
    f = (pattern - (n << shift)).bitcast(x.type.scalar) - 1
    n = n.to(I32).to(x.type.scalar)
    n = b.select(is_subnormal, n - shift, n)
    # log(1 + f) is 2 atanh(s), and 2s is f - sf, which keeps the leading term exact.
    s = f / (f + 2)
    square = s * s
    series = _polynomial(square, [2 / k for k in range(3, 11 if bits == 32 else 23, 2)])
    high, low = _LN2[bits]
    result = b.fma(n, high, f - b.fma(s, b.fma(-series, square, f), n * -low))
    special = b.select(x == 0, b.constant(-math.inf, x.type), b.select(x < 0, math.nan, x))
    return b.select((x > 0) & (x < math.inf), result, special)


def log1p(x: Register) -> Register:
    """Within 2 ULP."""
    b = x.builder
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    result = log(rounded) + b.select(lost == lost, lost, 0)
    return b.select(rounded == 1, x, result)


def erf(x: Register) -> Register:
    """Within 2 ULP in float32. In float64 it is the C library's."""
    if x.type.bits == 64:
        return per_lane("erf", x)
    b, size = x.builder, _clamp(abs(x), None, 4)
    near = b.fma(size, _polynomial(size * size, _ERF_NEAR), size)
    root = _polynomial(size - 1, _ERF_FAR)
    square = root * root
    far = b.fma(-square, square, 1)
    return b.intrinsic("copysign", b.select(size < 1, near, far), x)


def sin(x: Register) -> Register:
    """Within 3 ULP."""
    return x.builder.select(x == 0, x, _sinusoid("sin", x, 0))


def cos(x: Register) -> Register:
    """Within 3 ULP."""
    return _sinusoid("cos", x, 0.5)


def _sinusoid(name: str, x: Register, phase: float) -> Register:
    """sin(x + phase π), from the nearest whole number of half turns."""
    b, is_single = x.builder, x.type.bits == 32
    rest = x.to(F64)
    turns = _rounded_product(rest + phase * math.pi if phase else rest, 1 / math.pi)
    for piece in (_PI[0], sum(_PI[1:])) if is_single else _PI:
        rest = b.fma(turns - phase, -piece, rest)
    rest = rest.to(x.type.scalar)
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7 if is_single else 11)]
    sine = _clamp(b.fma(_polynomial(rest * rest, terms) * (rest * rest), rest, rest), -1, 1)
    result = b.variable(b.select((turns.to(I32) & 1) == 1, -sine, sine))
    is_huge = abs(x) > 2.0**20
    with b.when(b.reduce("or", is_huge)):
        result.value = b.select(is_huge, per_lane(name, x), result.value)
    return result.value


def _split_exponential(x: Register) -> tuple[Register, Register]:
    """A whole n and a small fraction such that exp(x) is 2ⁿ (1 + fraction)."""
    b = x.builder
    n = _rounded_product(x, math.log2(math.e))
    for piece in _LN2[x.type.bits]:
        x = b.fma(n, -piece, x)
    terms = [1 / math.factorial(k) for k in range(2, 8 if x.type.bits == 32 else 14)]
    square = x * x
    pairs = [b.fma(x, odd, even) for even, odd in zip(terms[::2], terms[1::2])]  # A shorter chain.
    return n, b.fma(_polynomial(square, pairs), square, x)


def _scale(x: Register, n: Register) -> Register:
    """x 2ⁿ, where 2ⁿ itself may be out of range."""
    b = x.builder
    if b.target.isa == "avx512" and x.lanes > b.target.lanes(x.type):
        halves = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
        low, high = (_scale(b.shuffle(x, half), b.shuffle(n, half)) for half in halves)
        return b.shuffle(low, range(x.lanes), high)
    if b.target.isa == "avx512" and x.lanes == b.target.lanes(x.type):
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.type.bits == 32 else 'pd'}.512"
        every_lane, current_rounding = b.constant(-1, Type("int", x.lanes)), b.constant(4, I32)
        return b.call(name, [x, n, x, every_lane, current_rounding], x.type)
    n = n.to(I32)
    return x * _power_of_two(n >> 1, x.type) * _power_of_two(n - (n >> 1), x.type)


def _power_of_two(n: Register, type: Type) -> Register:
    biased = (n + _EXPONENT_BIAS[type.bits]).to(_integer(type))
    return (biased << _FRACTION_BITS[type.bits]).bitcast(type.scalar)


def _integer(type: Type) -> Type:
    return I32 if type.bits == 32 else I64


def _rounded_product(x: Register, factor: float) -> Register:
    """Round a small product by pushing its fraction out, which every instruction set can do."""
    large = 1.5 * 2.0 ** _FRACTION_BITS[x.type.bits]
    return x.builder.fma(x, factor, large) - large


def _clamp(x: Register, low: float | None, high: float) -> Register:
    """NaN fails both tests, and so passes through."""
    if low is not None:
        x = x.builder.select(x < low, low, x)
    return x.builder.select(x > high, high, x)


def _polynomial(x: Register, coefficients: Sequence[Source]) -> Register:
    result = x.builder.value(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = x.builder.fma(result, x, coefficient)
    return result
