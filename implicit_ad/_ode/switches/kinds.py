"""The operations at which a function is not smooth.

Each has a smooth `argument`, and an integer mode that changes where the argument
crosses a boundary. With its mode frozen, the operation is smooth on both sides.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._compile.jaxprs import equations


@dataclasses.dataclass(frozen=True)
class Kind:
    """Functions of the operation's inputs; `mode` and `frozen` also get its result."""

    argument: Callable[..., Array]
    mode: Callable[..., Array]
    frozen: Callable[..., Array]
    distance: Callable[[Array], Array] = jnp.abs
    continuous: bool = False
    counts: bool = False


def _difference(a: Array, b: Array) -> Array:
    return jax.lax.sub(a, b)


def _kink(argument: Callable, sides: Callable) -> Kind:
    mode = lambda out, *xs: jnp.sign(argument(*xs))

    def frozen(mode: Array, out: Array, *xs: Array) -> Array:
        above, below = sides(*xs)
        return jnp.where(mode > 0, above, jnp.where(mode < 0, below, out))

    return Kind(argument, mode, frozen, continuous=True)


_first = lambda x: x
_result = lambda out, *xs: out
_constant = lambda mode, out, *xs: mode.astype(out.dtype)
_to_whole = lambda x: abs(x - jnp.floor(x + 0.5))

COMPARISON = Kind(_difference, _result, _constant)
SIGN = Kind(_first, _result, _constant)
_side = lambda out, a, b: jnp.sign(a - b)
EQUALITIES = {
    "eq": Kind(_difference, _side, lambda mode, *_: mode == 0),
    "ne": Kind(_difference, _side, lambda mode, *_: mode != 0),
}
_WHOLE = Kind(_first, _result, _constant, _to_whole, counts=True)
_RELU = _kink(_first, lambda x: (x, jnp.zeros_like(x)))
_KINDS = {
    **dict.fromkeys(("lt", "le", "gt", "ge"), COMPARISON),
    **dict.fromkeys(("floor", "ceil"), _WHOLE),
    **EQUALITIES,
    "sign": SIGN,
    "round": dataclasses.replace(_WHOLE, distance=lambda x: _to_whole(x + 0.5)),
    "rem": Kind(
        jax.lax.div,
        lambda out, a, b: jnp.floor((a - out) / b + 0.5),
        lambda mode, out, a, b: a - mode.astype(out.dtype) * b,
        _to_whole,
        counts=True,
    ),
    "max": _kink(_difference, lambda a, b: (a, b)),
    "min": _kink(_difference, lambda a, b: (b, a)),
    "abs": _kink(_first, lambda x: (x, -x)),
}


def kind_of(eqn: Any) -> Kind | None:
    name = eqn.primitive.name
    if not (eqn.invars and all(is_real(v) for v in eqn.invars)):
        return None
    if name == "convert_element_type":
        whole = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.integer)
        return _WHOLE if whole else None
    if name == "custom_jvp_call":
        # Any other rule says what the derivative is to be.
        inner = equations(eqn.params["call_jaxpr"])
        names = [e.params.get("name", e.primitive.name) for e in inner]
        return _RELU if names == ["relu", "max"] else None
    return _KINDS.get(name)


def is_real(variable: Any) -> bool:
    dtype = getattr(variable.aval, "dtype", bool)
    return bool(jnp.issubdtype(dtype, jnp.floating))


def bodies(eqn: Any) -> list:
    """The closed jaxprs of an equation in which switches are sought."""
    if eqn.primitive.name == "cond":
        return list(eqn.params["branches"])
    return [eqn.params["jaxpr"]] if eqn.primitive.name in ("jit", "remat2") else []
