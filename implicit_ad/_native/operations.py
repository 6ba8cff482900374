"""The operations on single numbers, each under its name in JAX and with XLA's meaning.

Each also takes vectors. None is undefined for any operand: where LLVM's would be, as for
a division of integers by zero, XLA's result is selected.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .code import OPERATIONS, TYPES, Scalar, type_of
from .program import DTYPES

# The C library has these for one number, and `elementary.py` has these for vectors.
_LIBRARY = """acos acosh asin asinh atan atan2 atanh cbrt cosh erf erfc exp2 lgamma log2
    nextafter sinh tan"""
_VECTORISED = "cos exp expm1 log log1p pow sin tanh"
_COSTLY = frozenset(f"{_LIBRARY} {_VECTORISED} div rem logistic sqrt rsqrt".split())


def cost_of(name: str) -> int:
    """About how many additions an operation is worth."""
    return 6 if name in _COSTLY else 1


def _bits(x: Scalar) -> int:
    return 8 * DTYPES[x.kind].itemsize


def _binary(instruction: str, x: Scalar, y: Scalar, kind: str = "") -> Scalar:
    code, width = x.code, x.width if x.width > y.width else y.width
    operands = f"{type_of(x.kind, width)} {code.text(x, width)}, {code.text(y, width)}"
    return code.pure(kind or x.kind, width, f"{instruction} {operands}")


def intrinsic(name: str, *xs: Scalar) -> Scalar:
    code, kind, width = xs[0].code, xs[0].kind, max(x.width for x in xs)
    operands = (code.widened(x, width) for x in xs)
    return code.call(f"llvm.{name}.{suffix(kind, width)}", kind, width, *operands)


def suffix(kind: str, width: int) -> str:
    """That of an intrinsic's name."""
    name = kind if kind[0] == "f" else TYPES[kind]
    return name if width == 1 else f"v{width}{name}"


def _known(x: Scalar, y: Scalar) -> bool:
    return x.value is not None and y.value is not None


def _ordered(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """The operands of a commutative operation, with any constant last."""
    swap = x.value is not None or (y.value is None and y.name < x.name)
    return (y, x) if swap else (x, y)


def _add(x: Scalar, y: Scalar) -> Scalar:
    if x.kind == "b":
        return x | y
    x, y = _ordered(x, y)
    if y.value == 0 or x.value is not None:
        return x if y.value == 0 else x.like(x.value + y.value)
    return _binary("fadd contract" if x.kind[0] == "f" else "add", x, y)


def _sub(x: Scalar, y: Scalar) -> Scalar:
    if y.value == 0 or _known(x, y):
        return x if y.value == 0 else x.like(x.value - y.value)
    return _binary("fsub contract" if x.kind[0] == "f" else "sub", x, y)


def _mul(x: Scalar, y: Scalar) -> Scalar:
    if x.kind == "b":
        return x & y
    x, y = _ordered(x, y)
    if y.value == 1 or x.value is not None:
        return x if y.value == 1 else x.like(x.value * y.value)
    if x.kind[0] == "f":
        return _binary("fmul contract", x, y)
    return y if y.value == 0 else _binary("mul", x, y)


def _div(x: Scalar, y: Scalar) -> Scalar:
    if y.value == 1:
        return x
    if x.kind[0] != "f":
        return y.eq(0).choose(-1, _divided("div", x, y))
    if not y.value:
        return _binary("fdiv", x, y)
    if x.value is not None:
        return x.like(x.value / y.value)
    # As in XLA, a constant's reciprocal serves, if that is a normal number too.
    tiny = float(np.finfo(DTYPES[x.kind]).tiny)
    return x * (1 / y.value) if tiny < abs(y.value) < 1 / tiny else _binary("fdiv", x, y)


def _rem(x: Scalar, y: Scalar) -> Scalar:
    if x.kind[0] == "f":
        return by_library("fmod", x, y)
    return y.eq(0).choose(x, _divided("rem", x, y))


def _divided(name: str, x: Scalar, y: Scalar) -> Scalar:
    """By one instead, where the processor would trap."""
    if _known(x, y) and x.value >= 0 and y.value > 0:
        return x.like(divmod(x.value, y.value)[name == "rem"])
    traps = y.eq(0)
    if x.kind[0] == "i":
        traps |= y.eq(-1) & x.eq(1 << (_bits(x) - 1))
    return _binary(("s" if x.kind[0] == "i" else "u") + name, x, traps.choose(1, y))


def _neg(x: Scalar) -> Scalar:
    if x.value is not None:
        return x.like(-x.value)
    if x.kind[0] != "f":
        return 0 - x
    return x.code.pure(x.kind, x.width, f"fneg {x.code.typed(x)}")


def _abs(x: Scalar) -> Scalar:
    if x.value is not None:
        return x.like(abs(x.value))
    return intrinsic("fabs", x) if x.kind[0] == "f" else x.max(-x)


def _sign(x: Scalar) -> Scalar:
    below = x if x.kind[0] == "u" else (x < 0).choose(-1, x)
    return (x > 0).choose(1, below)


def _comparison(name: str) -> Callable[[Scalar, Scalar], Scalar]:
    fold, equality = getattr(operator, name), name in ("eq", "ne")

    def compare(x: Scalar, y: Scalar) -> Scalar:
        if _known(x, y):
            return x.code.const(fold(x.value, y.value), "b")
        if x.kind[0] == "f":
            return _binary(f"fcmp {'u' if name == 'ne' else 'o'}{name}", x, y, "b")
        if x is y:
            return x.code.const(fold(0, 0), "b")
        sign = "" if equality else "s" if x.kind[0] == "i" else "u"
        return _binary(f"icmp {sign}{name}", x, y, "b")

    return compare


def _in_total_order(name: str, x: Scalar, y: Scalar) -> Scalar:
    def key(x: Scalar) -> Scalar:
        bits = x.bits_as(f"i{_bits(x)}")
        return (bits < 0).choose(bits ^ ((1 << (_bits(x) - 1)) - 1), bits)

    return OPERATIONS[name](*((key(x), key(y)) if x.kind[0] == "f" else (x, y)))


def _extreme(beats: Callable, x: Scalar, y: Scalar) -> Scalar:
    """It is NaN if either is. The processor's own gives its second operand then."""
    y, x = _ordered(x, y)
    if x.value is not None and math.isinf(x.value) and beats(0, x.value):
        return y
    best = beats(x, y).choose(x, y)
    return x.ne(x).choose(x, best) if x.kind[0] == "f" else best


def _bitwise(name: str) -> Callable[[Scalar, Scalar], Scalar]:
    fold = getattr(operator, f"__{name}__")

    def apply(x: Scalar, y: Scalar) -> Scalar:
        x, y = _ordered(x, y)
        if x.value is not None:
            return x.like(fold(x.value, y.value))
        if name != "xor" and (x is y or (x.kind == "b" and y.value is not None)):
            return x if y.value == (name == "and") else y
        return _binary(name, x, y)

    return apply


def _shift(instruction: str, x: Scalar, y: Scalar) -> Scalar:
    # The hashes behind a solver's probes are mostly of constants.
    if instruction == "lshr" and _known(x, y) and min(x.value, y.value) >= 0:
        return x.like(x.value >> y.value)
    inside = y.bits_as(f"u{_bits(y)}") < _bits(x)
    shifted = _binary(instruction, x, inside.choose(y, _bits(x) - 1))
    return shifted if instruction == "ashr" else inside.choose(shifted, 0)


def _select(which: Scalar, *cases: Scalar) -> Scalar:
    if which.kind != "b":
        result = cases[0]
        for i, case in enumerate(cases[1:], 1):
            result = (which >= i).choose(case, result)
        return result
    otherwise, then = cases[0], cases[-1]
    if which.value is not None or then is otherwise:
        return then if which.value else otherwise
    code, width = which.code, max(which.width, then.width, otherwise.width)
    operands = ", ".join([code.typed(x, width) for x in (which, then, otherwise)])
    return code.pure(then.kind, width, f"select {operands}")


def _cast(instruction: str, x: Scalar, kind: str) -> Scalar:
    text = f"{instruction} {x.code.typed(x)} to {type_of(kind, x.width)}"
    return x.code.pure(kind, x.width, text)


def _convert(x: Scalar, kind: str) -> Scalar:
    if kind in (x.kind, "b"):
        return x if kind == x.kind else x.ne(0)
    real, to_real, signed = x.kind[0] == "f", kind[0] == "f", x.kind[0] == "i"
    # A long integer would be rounded twice on its way through a Python float.
    if x.value is not None and (to_real or not real) and not abs(x.value) > 2**53:
        return x.code.const(x.value, kind)
    if real and not to_real:
        types = f"{suffix(kind, x.width)}.{suffix(x.kind, x.width)}"
        name = f"llvm.fpto{'s' if kind[0] == 'i' else 'u'}i.sat.{types}"
        return x.code.call(name, kind, x.width, x)
    if to_real:
        resize = "fpext" if kind == "f64" else "fptrunc"
        return _cast(resize if real else "sitofp" if signed else "uitofp", x, kind)
    growth = 1 if x.kind == "b" else DTYPES[kind].itemsize - DTYPES[x.kind].itemsize
    extend = "sext" if signed else "zext"
    return _cast(extend if growth > 0 else "trunc" if growth else "bitcast", x, kind)


def _bitcast(x: Scalar, kind: str) -> Scalar:
    if x.value is not None and "f" not in (x.kind[0], kind[0]):
        return x.code.const(x.value, kind)
    return x if kind == x.kind else _cast("bitcast", x, kind)


def by_library(name: str, *xs: Scalar) -> Scalar:
    """The C library's function, lane by lane."""
    code, kind, width = xs[0].code, xs[0].kind, max(x.width for x in xs)
    symbol = name + "f" * (kind == "f32")
    one = lambda i: code.call(symbol, kind, 1, *(code.lane(x, i) for x in xs))
    if width == 1:
        return one(0)
    result = Scalar(code, "poison", kind, width)
    for i in range(width):
        operands = f"{code.typed(result)}, {code.typed(one(i))}, i32 {i}"
        result = code.pure(kind, width, f"insertelement {operands}")
    return result


def _elementary(name: str, *xs: Scalar) -> Scalar:
    code, kind, width = xs[0].code, xs[0].kind, max(x.width for x in xs)
    if width == 1:
        return by_library(name, *xs)
    operands = (code.widened(x, width) for x in xs)
    return code.call(f"vector.{name}.{kind}.{width}", kind, width, *operands)


def _pow(x: Scalar, y: Scalar) -> Scalar:
    if y.value in (-1, 0, 1, 2, 3):
        return _integer_pow(x, int(y.value))
    return _elementary("pow", x, y.to(x.kind))


def _integer_pow(x: Scalar, n: int) -> Scalar:
    if n <= 0:
        return 1 / _integer_pow(x, -n) if n else x.like(1)
    half = _integer_pow(x * x, n // 2) if n > 1 else x.like(1)
    return half * x if n % 2 else half


def _leading_zeros(x: Scalar) -> Scalar:
    name, no = f"llvm.ctlz.{suffix(x.kind, x.width)}", x.code.const(False, "b")
    return x.code.call(name, x.kind, x.width, x, no)


def across(x: Scalar, combine: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    """The lanes of `x`, combined into one number."""
    while (half := x.width // 2) > 0:
        low, high = range(half), range(half, 2 * half)
        x = combine(x.code.shuffled(x, low), x.code.shuffled(x, high))
    return x


def any_lane(x: Scalar) -> Scalar:
    if x.width == 1:
        return x
    return x.code.call(f"llvm.vector.reduce.or.v{x.width}i1", "b", 1, x)


_partial: Any = functools.partial
OPERATIONS.update(
    {name: _comparison(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    | {f"{name}_to": _partial(_in_total_order, name) for name in ("eq", "lt", "le")}
    | {name: _bitwise(name) for name in ("and", "or", "xor")}
    | {name: _partial(intrinsic, name) for name in ("sqrt", "floor", "ceil", "fma")}
    | {name: _partial(by_library, name) for name in _LIBRARY.split()}
    | {name: _partial(_elementary, name) for name in _VECTORISED.split()},
    add=_add,
    sub=_sub,
    mul=_mul,
    div=_div,
    rem=_rem,
    neg=_neg,
    abs=_abs,
    sign=_sign,
    max=_partial(_extreme, operator.gt),
    min=_partial(_extreme, operator.lt),
    clamp=lambda low, x, high: x.max(low).min(high),
    logistic=lambda x: 1 / (1 + _elementary("exp", -x)),
    fmuladd=lambda x, y, z: x * y + z,
    square=lambda x: x * x,
    rsqrt=lambda x: 1 / intrinsic("sqrt", x),
    pow=_pow,
    integer_pow=_integer_pow,
    round=lambda x, to_even: intrinsic("roundeven" if to_even else "round", x),
    is_finite=lambda x: abs(x) < math.inf,
    shift_left=_partial(_shift, "shl"),
    shift_right_logical=_partial(_shift, "lshr"),
    shift_right_arithmetic=_partial(_shift, "ashr"),
    clz=_leading_zeros,
    population_count=_partial(intrinsic, "ctpop"),
    select_n=_select,
    convert=_convert,
    bitcast=_bitcast,
    **{"not": lambda x: x ^ -1},
)
