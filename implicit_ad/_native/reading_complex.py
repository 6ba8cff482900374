"""Operations on complex numbers, as operations on their real and imaginary parts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .program import Graph, Unsupported
from .reading import COMPLEX_READERS, defined, type_of
from .reading_arrays import joined, pieces
from .unstable import ShapedArray


class _Complex(NamedTuple):
    real: Array
    imag: Array


# Each of these acts on the two parts alike.
_LINEAR = """add add_any sub neg select_n broadcast_in_dim transpose reshape squeeze slice
    rev split unstack concatenate stack tile pad dynamic_slice dynamic_update_slice gather
    scatter scatter-add scatter-sub reduce_sum cumsum"""


def _product(multiply: Callable, a: _Complex, b: _Complex) -> _Complex:
    real = multiply(a.real, b.real) - multiply(a.imag, b.imag)
    return _Complex(real, multiply(a.real, b.imag) + multiply(a.imag, b.real))


def _quotient(a: _Complex, b: _Complex) -> _Complex:
    """Scaled, so that no square overflows."""
    scale = lax.max(lax.abs(b.real), lax.abs(b.imag))
    unit = _Complex(b.real / scale, -b.imag / scale)
    size, top = scale * (unit.real**2 + unit.imag**2), _product(lax.mul, a, unit)
    pairs = zip(top, a, strict=True)
    quotients = (
        jnp.where(scale == 0, own, x) / jnp.where(scale == 0, 0, size) for x, own in pairs
    )
    vanishes = (scale == np.inf) & lax.is_finite(a.real) & lax.is_finite(a.imag)
    return _Complex(*(jnp.where(vanishes, 0, x) for x in quotients))


def _power(z: _Complex, y: int) -> _Complex:
    one = _Complex(jnp.ones_like(z.real), jnp.zeros_like(z.real))
    if y <= 1:
        return z if y == 1 else _quotient(one, _power(z, -y)) if y else one
    half = _power(_product(lax.mul, z, z), y // 2)
    return _product(lax.mul, half, z) if y % 2 else half


def _exp(z: _Complex, **_: Any) -> _Complex:
    size = lax.exp(z.real)
    return _Complex(
        size * lax.cos(z.imag), jnp.where(z.imag == 0, 0, size * lax.sin(z.imag))
    )


def _converted(x: Any, new_dtype: Any, **_: Any) -> Any:
    parts = x if isinstance(x, _Complex) else _Complex(x, jnp.zeros_like(x))
    if np.dtype(new_dtype).kind == "c":
        return _Complex(*(part.astype(np.finfo(new_dtype).dtype) for part in parts))
    return (
        (parts.real != 0) | (parts.imag != 0)
        if new_dtype == np.bool_
        else parts.real.astype(new_dtype)
    )


def _dot(
    *xs: Any, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> _Complex:
    dtype = preferred_element_type or np.result_type(xs[0][0].dtype, np.complex64)
    multiply = lambda a, b: lax.dot_general(a, b, dimension_numbers)
    return _product(multiply, *(_converted(x, dtype) for x in xs))


_RULES: dict[str, Callable] = {
    "complex": lambda a, b: _Complex(*jnp.broadcast_arrays(a, b)),
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "conj": lambda z, **_: _Complex(z.real, -z.imag),
    "abs": lambda z: jnp.hypot(*z),
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "mul": lambda a, b, **_: _product(lax.mul, a, b),
    "square": lambda z: _power(z, 2),
    "div": _quotient,
    "integer_pow": _power,
    "exp": _exp,
    "convert_element_type": _converted,
    "dot_general": _dot,
}


def _by_parts(eqn: Any, *xs: Any, **params: Any) -> list[_Complex]:
    def of(k: int) -> list[Array]:
        own, parts = dict(params), [x[k] if isinstance(x, _Complex) else x for x in xs]
        if own.get("fill_value") is not None:
            own["fill_value"] = (own["fill_value"].real, own["fill_value"].imag)[k]
        if own.get("update_jaxpr") is not None:
            if eqn.primitive.name == "scatter":
                raise Unsupported("a function applied at complex entries")
            scatter: Any = (
                lax.scatter_add
                if eqn.primitive.name == "scatter-add"
                else lax.scatter_sub
            )
            return [scatter(*parts, own["dimension_numbers"], mode=own["mode"])]
        out = eqn.primitive.bind(*parts, **own)
        return out if eqn.primitive.multiple_results else [out]

    return list(map(_Complex, of(0), of(1)))


def _read(graph: Graph, eqn: Any, *xs: int) -> list[int]:
    name, inputs, avals, split = (
        eqn.primitive.name,
        list[int](),
        list[Any](),
        list[bool](),
    )
    for v, x in zip(eqn.invars, xs, strict=True):
        split.append(v.aval.dtype.kind == "c")
        inputs += _parts(graph, x) if split[-1] else [x]
        part = lambda aval: ShapedArray(aval.shape, np.finfo(aval.dtype).dtype)
        avals += [part(v.aval)] * 2 if split[-1] else [v.aval]

    def fn(*arrays: Array) -> Any:
        rest = iter(arrays)
        args = [
            _Complex(next(rest), next(rest)) if pair else next(rest) for pair in split
        ]
        if name in _RULES:
            return _RULES[name](*args, **eqn.params)
        return _by_parts(eqn, *args, **eqn.params)

    key = eqn.primitive, tuple(eqn.params.items()), tuple(v.aval for v in eqn.invars)
    outputs = iter(graph.inline(defined(fn, avals, key), inputs))
    whole = lambda aval: joined(
        graph, [next(outputs), next(outputs)], aval.ndim, type_of(aval)
    )
    return [
        whole(v.aval) if v.aval.dtype.kind == "c" else next(outputs) for v in eqn.outvars
    ]


def _parts(graph: Graph, x: int) -> list[int]:
    """Those of a result that has just been put together are still at hand."""
    maker, shape = graph.maker(x), graph.types[x].shape[:-1]
    if maker is None or maker.name != "assemble":
        return pieces(graph, x, len(shape), [shape] * 2)
    return [graph.maker(part).args[0] for part in maker.args]  # type: ignore[union-attr]


COMPLEX_READERS.update(dict.fromkeys((*_RULES, *_LINEAR.split()), _read))
