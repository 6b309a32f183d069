"""The functions that a map may apply, made of a CPU's basic instructions.

None calls a maths library. So they work on many lanes at once, and need nothing of the system.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pg_plugins.compiler.writer import Value

# log 2 in two parts. The first is so short that its product with any exponent is exact.
_LOG2_HEAD, _LOG2_TAIL = 355 / 512, -2.1219444005469057e-4


def maximum(x: Value, y: Value) -> Value:
    return x.where(x.binary("ne", x), x.where(y < x, y))  # NaN wins, as in torch.


def minimum(x: Value, y: Value) -> Value:
    return x.where(x.binary("ne", x), x.where(x < y, y))


def absolute(x: Value) -> Value:
    return x.builtin("fabs") if x.dtype.kind == "f" else (x * -1).where(x < 0, x)


def exp(x: Value) -> Value:
    limits = np.finfo(x.dtype)
    beyond = (limits.nmant - limits.minexp + 2) * math.log(2)  # From here on, it is 0 or infinite.
    n, excess = _exponential(_at_most(_at_least(x, -beyond), beyond))
    half = _rounded(n, 0.5)  # 2**n itself may be out of range, although the result is not.
    return (excess + 1) * _power_of_two(half) * _power_of_two(n - half)


def expm1(x: Value) -> Value:
    moderate = _moderate_expm1(_at_least(x, -40))
    return x.where(x.equals(0), moderate.where(x < 40, exp(x)))


def tanh(x: Value) -> Value:
    grown = _moderate_expm1(_at_most(absolute(x + x), 40))
    return (grown / (grown + 2)).builtin("copysign", x)


def log(x: Value) -> Value:
    """With `x = m * 2**n` and `m` near 1, it is `n log 2 + 2 atanh((m - 1) / (m + 1))`."""
    limits = np.finfo(x.dtype)
    is_subnormal = x < float(limits.tiny)
    bits = _bits((x * 2.0**limits.nmant).where(is_subnormal, x))
    exponent = (bits - _bits(x.like(math.sqrt(0.5)))).binary("shift_right", limits.nmant)
    m = (bits - exponent.binary("shift_left", limits.nmant)).convert("bitcast", x.dtype)
    n = exponent.cast(x.dtype) - x.like(limits.nmant).where(is_subnormal, 0)
    s = (m - 1) / (m + 1)
    series = [2 / (2 * k + 1) for k in range(5 if x.dtype == np.float32 else 11)]
    result = n.times_plus(_LOG2_HEAD, n.times_plus(_LOG2_TAIL, s * _polynomial(s * s, series)))
    undefined = x.like(-math.inf).where(x.equals(0), math.nan)
    return undefined.where(x <= 0, result.where(x < math.inf, x))


def log1p(x: Value) -> Value:
    """The last factor makes up for what `1 + x` loses in rounding."""
    rounded = x + 1
    is_itself = rounded.equals(1).binary("or", x.equals(math.inf))
    return x.where(is_itself, log(rounded) * (x / (rounded - 1)))


def require(x: Value, condition: Value) -> Value:
    x.f.require(condition)
    return x


def _exponential(x: Value) -> tuple[Value, Value]:
    """A whole `n` and a small `excess`, such that `exp(x) = 2**n * (1 + excess)`."""
    n = _rounded(x, 1 / math.log(2))
    rest = n.times_plus(-_LOG2_TAIL, n.times_plus(-_LOG2_HEAD, x))
    taylor = [1 / math.factorial(k) for k in range(2, 8 if x.dtype == np.float32 else 14)]
    return n, (rest * rest).times_plus(_polynomial(rest, taylor), rest)


def _moderate_expm1(x: Value) -> Value:
    n, excess = _exponential(x)
    scale = _power_of_two(n)
    return scale.times_plus(excess, scale - 1)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def _rounded(x: Value, factor: float) -> Value:
    """The whole number nearest to `x * factor`. Adding a huge number pushes the fraction out."""
    huge = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    return x.times_plus(factor, huge) - huge


def _power_of_two(n: Value) -> Value:
    """Builds `2**n` from its bits. The sum's lowest bits are those that its exponent must have."""
    limits = np.finfo(n.dtype)
    bits = _bits(n + (2.0**limits.nmant + limits.maxexp - 1))
    return bits.binary("shift_left", limits.nmant).convert("bitcast", n.dtype)


def _bits(x: Value) -> Value:
    return x.convert("bitcast", np.dtype(f"i{x.dtype.itemsize}"))


def _at_least(x: Value, low: float) -> Value:
    return x.like(low).where(x < low, x)


def _at_most(x: Value, high: float) -> Value:
    return x.like(high).where(x.like(high) < x, x)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "where": lambda condition, x, y: x.where(condition, y),
    "sqrt": lambda x: x.builtin("sqrt"),
    "abs": absolute,
    **{f.__name__: f for f in (maximum, minimum, exp, expm1, tanh, log, log1p, require)},
}


def apply(function: str, dtype: np.dtype, x: Value, *others: Value) -> Value:
    """The function of that name, whose result has this dtype."""
    if function == "cast":
        return x.cast(dtype)
    if function in _FUNCTIONS:
        return _FUNCTIONS[function](x, *others)
    return x.binary(function, *others)
