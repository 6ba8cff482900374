"""Elementary functions of a vector at once, to two or three units in the last place.

Each reduces its argument as in Cody and Waite, Software Manual for the Elementary
Functions (1980), and sums a Taylor series up to its first term below the rounding error.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .code import Scalar
from .operations import any_lane, by_library, intrinsic
from .program import DTYPES

# ln 2 as a short number, whose product with an exponent is exact, and the rest.
_LN2 = {
    "f32": (0.693359375, -2.1219444005469057e-4),
    "f64": (0.6931471803691238, 1.9082149292705877e-10),
}
_HALF_PI = 1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33
# Beyond this the C library reduces an angle, with all the digits of pi that it takes.
_LARGE_ANGLE = 2.0**30


def _info(x: Scalar) -> np.finfo:
    return np.finfo(DTYPES[x.kind])


def _series(
    x: Scalar, term: Callable[[int], float], most: float, digits: int = 0
) -> Scalar:
    """The sum of `term(k) * x**k` for `|x| <= most`, with more binary `digits`."""
    least = abs(term(0)) * float(_info(x).eps) / 2**digits
    count = next(k for k in itertools.count() if abs(term(k)) * most**k < least)
    return _polynomial(x, [x.like(term(k)) for k in range(count)])


def _polynomial(x: Scalar, terms: Sequence[Scalar]) -> Scalar:
    """By Estrin's scheme, in which few operations wait for each other."""
    if len(terms) == 1:
        return terms[0]
    pairs = [a + b * x for a, b in zip(terms[::2], terms[1::2], strict=False)]
    return _polynomial(x * x, [*pairs, *terms[2 * len(pairs) :]])


def _fma(x: Scalar, y: Scalar | float, z: Scalar) -> Scalar:
    return intrinsic("fma", x, y if isinstance(y, Scalar) else x.like(y), z)


def _nearest(x: Scalar) -> tuple[Scalar, Scalar]:
    """The nearest integer, as a float and as an integer. The sum rounds to it."""
    shift, whole = x.like(1.5 * 2 ** _info(x).nmant), "i" + x.kind[1:]
    moved = x + shift
    return moved - shift, moved.bits_as(whole) - shift.bits_as(whole)


def _power_of_two(k: Scalar, like: Scalar) -> Scalar:
    return ((k + (_info(like).maxexp - 1)) << _info(like).nmant).bits_as(like.kind)


def _exponential(x: Scalar, more: Scalar | None = None) -> tuple[Scalar, Scalar]:
    """`k` and `q` such that `exp(x + more) = 2**k * (1 + q)`."""
    high, low = _LN2[x.kind]
    n, k = _nearest(x * (1 / math.log(2)))
    r = (x - n * high) - (n * low if more is None else n * low - more)
    rest = _series(r, lambda k: 1 / math.factorial(k + 2), math.log(2) / 2, -2)
    return k, r + r * r * rest


def exp(x: Scalar, more: Scalar | None = None) -> Scalar:
    limit = 1.2 * math.log(_info(x).max)
    k, q = _exponential(x.max(-limit).min(limit), more)
    # Two factors, since the result may be finite where the power of two is not.
    return (1 + q) * _power_of_two(k >> 1, x) * _power_of_two(k - (k >> 1), x)


def expm1(x: Scalar) -> Scalar:
    lowest, highest = math.log(_info(x).eps / 8), math.log(_info(x).max) + 0.25
    k, q = _exponential(x.max(lowest).min(highest))
    half = _power_of_two(k - 1, x)
    return (abs(x) < float(_info(x).eps) / 2).choose(x, 2 * (half * q + (half - 0.5)))


def tanh(x: Scalar) -> Scalar:
    k, q = _exponential(2 * abs(x).min(-math.log(_info(x).eps)))
    scale = _power_of_two(k, x)
    grown = scale * q + (scale - 1)
    # Near one it is the distance from one that is computed, so that it never falls.
    share = (near := grown > 2).choose(2, grown) / (grown + 2)
    return intrinsic("copysign", near.choose(1 - share, share), x)


def _mantissa(x: Scalar) -> tuple[Scalar, Scalar]:
    """`k` and `f` such that `x = 2**k * (1 + f)`, with `1 + f` within √2 of one."""
    whole, digits = "i" + x.kind[1:], _info(x).nmant
    bits = x.bits_as(whole)
    k = (bits - x.like(math.sqrt(0.5)).bits_as(whole)) >> digits
    return k.to("i32").to(x.kind), (bits - (k << digits)).bits_as(x.kind) - 1


def _atanh_tail(s: Scalar, digits: int) -> Scalar:
    """`2 * atanh(s) / s - 2`. With `s = f / (2 + f)`, `2 * atanh(s)` is `log(1 + f)`."""
    most = (3 - math.sqrt(8)) ** 2
    return s * s * _series(s * s, lambda k: 2 / (2 * k + 3), most, digits)


def log(x: Scalar, more: Scalar | None = None) -> Scalar:
    (k, f), (high, low) = _mantissa(x), _LN2[x.kind]
    s, square = f / (2 + f), 0.5 * f * f
    small = s * (square + _atanh_tail(s, -5)) + (k * low + (more or 0))
    result = (x < math.inf).choose(k * high + (f - (square - small)), x)
    # XLA takes a subnormal number for zero.
    result = (x < float(_info(x).tiny)).choose(-math.inf, result)
    return (x < 0).choose(math.nan, result)


def log1p(x: Scalar) -> Scalar:
    u = 1 + x
    return x.eq(0).choose(x, log(u, (x - (u - 1)) / u))


def _power(x: Scalar, y: Scalar) -> Scalar:
    """The exponential magnifies the logarithm's error, so that is kept in two parts."""
    (k, f), (high, low), zero = _mantissa(x), _LN2[x.kind], x.like(0)
    d = 2 + f
    s = f / d
    s_error = (_fma(-s, d, f) - s * ((2 - d) + f)) / d
    small = s * _atanh_tail(s, 0) + (2 * s_error * (1 + s * s) + k * low)
    first = k * high + 2 * s
    small += (k * high - first) + 2 * s
    whole = first + small
    product = _fma(y, whole, zero)
    error = _fma(y, whole, -product) + y * ((first - whole) + small)
    result = exp(product, (abs(error) < 1).choose(error, 0))
    usual = (x >= float(_info(x).tiny)) & (x < math.inf) & (abs(y) < math.inf)
    # Rate laws are full of powers of concentrations that start at zero.
    vanishes = x.bits_as("i64").eq(0) & (y > 0)
    return _unless(~(usual | vanishes), vanishes.choose(0, result), "pow", x, y)


def _wave(name: str, x: Scalar) -> Scalar:
    n, k = _nearest(x * (2 / math.pi))
    r, k = x, k + (name == "cos")
    for part in _HALF_PI:
        r = _fma(n, -part, r)
    z, most = r * r, (math.pi / 4) ** 2
    tail = lambda n: _series(z, lambda k: (-1) ** k / math.factorial(2 * k + n), most, -2)
    sine, cosine = x.eq(0).choose(x, r - r * z * tail(3)), 1 - (0.5 * z - z * z * tail(4))
    result = (k & 1).eq(0).choose(sine, cosine)
    return _unless(abs(x) > _LARGE_ANGLE, (k & 2).eq(0).choose(result, -result), name, x)


def _unless(special: Scalar, result: Scalar, name: str, *xs: Scalar) -> Scalar:
    """`result`, but the C library's in the `special` lanes."""
    branches = lambda: [result], lambda: [special.choose(by_library(name, *xs), result)]
    like = result.kind, result.width
    return result.code.switch(any_lane(special), branches, [like])[0]


def _in_double(fn: Callable[..., Scalar]) -> Callable[..., Scalar]:
    return lambda *xs: fn(*(x.to("f64") for x in xs)).to(xs[0].kind)


FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "log": log,
    "log1p": log1p,
    "pow": _in_double(_power),
    "sin": _in_double(lambda x: _wave("sin", x)),
    "cos": _in_double(lambda x: _wave("cos", x)),
}
