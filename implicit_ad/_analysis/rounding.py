"""The error that rounding leaves in a function's result, from its jaxpr.

To first order it is a sum over the operations: each one's own rounding error, times the
derivative of the result in that operation (Higham, *Accuracy and Stability of Numerical
Algorithms*, 2002, section 3.3). Adding up magnitudes would overstate it exponentially in
a loop or a deep network. So each error gets a random sign, and forward mode carries it.
The result is a sample that has the size and the correlations of the true error.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._compile.devices import reshard
from .._compile.jaxprs import as_function, equations, interpret, scan_counts
from .._compile.mapping import batch_shape
from .._compile.trees import is_inexact
from .._compile.unstable import ad, primitive
from .formulas.call import Call, formulas_p
from .formulas.errors import Errors

# `random(like, stream)` gives numbers of about one, of either sign, shaped as `like`.
Random = Callable[[Array, int], Array]

_EXACT = """abs broadcast_in_dim clamp complex concatenate conj copy dynamic_slice
    dynamic_update_slice gather imag iota max min neg pad real reduce_max reduce_min
    reshape rev scatter select_n sign slice sort split squeeze stack stop_gradient tile
    transpose unstack"""
_PRODUCTS = "conv_general_dilated", "dot_general"
_NEVER_ZERO = "erfc", "exp", "exp2", "logistic"
_POWERS = "integer_pow", "pow", "square"
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "checkpoint": "jaxpr"}
# Operations take this many random factors in turn. It is prime, so that the like parts of
# a formula seldom share one.
_FACTORS = 13


def rounding_error(fn: Callable, y: Array, dy: Array, random: Random) -> Array:
    """A sample of the error in `fn(y)`, where `y` itself is off by `dy`."""
    closed, errors = jax.make_jaxpr(fn)(y), _Errors(random, y)
    return jax.jvp(lambda y: errors.run(closed, [y])[0], (y,), (dy,))[1]


def has_own_tolerance(jaxpr: Any) -> bool:
    """Whether it iterates or calls the host, and so may err by more than rounding."""
    opaque = "while", "callback", "ffi_call", "foreign", "host"
    return any(eqn.primitive.name.endswith(opaque) for eqn in equations(jaxpr))


class _Errors:
    """Runs a jaxpr, and marks the result of each operation that rounds."""

    def __init__(self, random: Random, like: Array) -> None:
        self._random, self._count = random, 0
        self._mesh = jax.sharding.get_abstract_mesh()
        self._factors = random(jnp.zeros(_FACTORS, like.dtype), 0)

    def run(self, closed: Any, inputs: list) -> list:
        # What a loop's body makes cannot be used outside it, so each has its own.
        signs = functools.cache(
            functools.partial(self._signs, functools.cache(self._pattern))
        )
        return self._inline(closed, inputs, signs)

    def _inline(self, closed: Any, inputs: list, signs: Callable) -> list:
        def apply(_: int, eqn: Any, operands: list) -> list:
            with eqn.ctx.manager:
                return self._equation(eqn, operands, signs)

        return interpret(closed, inputs, apply)

    def _equation(self, eqn: Any, operands: list, signs: Callable) -> list:
        name = eqn.primitive.name
        if name in _CALLS:
            return self._inline(eqn.params[_CALLS[name]], operands, signs)
        if name in ("cond", "scan", "while"):
            return getattr(self, f"_{name}")(eqn, operands)
        if eqn.primitive is formulas_p and eqn.outvars[0].aval.dtype.kind == "f":
            return self._formulas(eqn.params["call"], operands, signs)
        results = as_function(eqn)(operands)
        if name in _EXACT.split() or _widens(eqn):
            return results

        def marked(x: Any) -> Any:
            if not is_inexact(x):
                return x
            self._count += 1
            aval, mesh = jax.typeof(x), jax.sharding.get_abstract_mesh()
            error = signs(aval.shape, aval.dtype, self._count % _FACTORS)
            if mesh != self._mesh and not mesh.empty:
                # A solver works on plain arrays, and its function may see explicit axes.
                error = reshard(error, mesh, aval.sharding.spec)
            return _rounded_p.bind(x, _magnitude(eqn, operands, x), error)

        return list(map(marked, results))

    def _formulas(self, call: Call, operands: list, signs: Callable) -> list:
        self._count += 1
        dtype, batch = operands[0].dtype, batch_shape(operands, call.levels)
        relative = signs((*batch, _FACTORS), dtype, self._count % _FACTORS)
        marked = dataclasses.replace(
            call,
            inputs=(*call.inputs, (_FACTORS,)),
            batched=(*call.batched, (True,) * len(batch)),
            errors=Errors(_FACTORS, *_least_sizes(dtype)),
        )
        return marked.bind([*operands, relative])

    def _pattern(self, shape: tuple, dtype: Any, stream: int) -> Array:
        return self._random(jnp.zeros(shape, dtype), stream)

    def _signs(self, pattern: Callable, shape: tuple, dtype: Any, turn: int) -> Any:
        """Relative errors: a pattern over the entries, times the factor for the turn."""
        limits = jnp.finfo(dtype)
        with jax.sharding.use_abstract_mesh(self._mesh):
            factor = jax.lax.index_in_dim(self._factors, turn, keepdims=False)
            error = (float(limits.eps) * factor).astype(limits.dtype)
            if shape:
                error *= pattern(shape, limits.dtype, 1 + turn % 2)
            error = error.astype(dtype)
        return error

    def _cond(self, eqn: Any, operands: list) -> list:
        branches = [functools.partial(self.run, x) for x in eqn.params["branches"]]
        if eqn.params.get("branches_platforms") is not None:
            return as_function(eqn)(operands)
        return jax.lax.switch(operands[0], branches, operands[1:])

    def _scan(self, eqn: Any, operands: list) -> list:
        shared, carried = scan_counts(eqn)
        consts, rest = operands[:shared], operands[shared:]

        def trip(carry: list, row: list) -> tuple[list, list]:
            results = self.run(eqn.params["jaxpr"], [*consts, *carry, *row])
            return results[:carried], results[carried:]

        order = {name: eqn.params[name] for name in ("length", "reverse")}
        carry, rows = jax.lax.scan(trip, rest[:carried], rest[carried:], **order)
        return carry + rows

    def _while(self, eqn: Any, operands: list) -> list:
        first = eqn.params["cond_nconsts"]
        last = first + eqn.params["body_nconsts"]
        test = jax.extend.core.jaxpr_as_fun(eqn.params["cond_jaxpr"])
        if eqn.params["cond_jaxpr"].out_avals[0].shape:
            return as_function(eqn)(operands)  # Only `vmap` can write a batch of tests.
        return jax.lax.while_loop(
            lambda carry: test(*operands[:first], *carry)[0],
            lambda carry: self.run(
                eqn.params["body_jaxpr"], operands[first:last] + carry
            ),
            operands[last:],
        )


def _widens(eqn: Any) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    return old.itemsize <= new.itemsize


def _magnitude(eqn: Any, operands: list, result: Array) -> Array:
    """What the error of an operation is relative to."""
    if eqn.primitive.name in _PRODUCTS:
        sizes = [jnp.abs(jax.lax.stop_gradient(x)).astype(x.dtype) for x in operands]
        return as_function(eqn)(sizes)[0]
    if eqn.primitive.name not in (*_NEVER_ZERO, *_POWERS):
        return result
    result = jax.lax.stop_gradient(result)
    power, exponential = _least_sizes(result.dtype)
    if eqn.primitive.name in _POWERS:
        return jnp.where((result == 0) & (operands[0] != 0), power, result)
    return jnp.where(result == 0, exponential, result)


def _least_sizes(dtype: Any) -> tuple[float, float]:
    """What the errors of a power and of an exponential are relative to, once they have
    underflowed. The second must survive a product without underflowing too."""
    limits = jnp.finfo(dtype)
    return float(4 * limits.tiny / limits.eps), float(limits.tiny / limits.eps**2)


def _rounded_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Any]:
    x, magnitude, error = primals
    if isinstance(tangents[0], ad.Zero):
        return x, tangents[0]
    return x, tangents[0] + magnitude * error


def _rounded_batch(operands: tuple, axes: tuple) -> tuple[Array, Any]:
    return operands[0], axes[0]


_first = lambda x, *_: x
_rounded_p = primitive(
    "rounded", _first, _first, _rounded_jvp, None, _rounded_batch, many=False
)
