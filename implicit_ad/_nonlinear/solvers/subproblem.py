"""Minimising a quadratic within a ball."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..._core.trees import select
from ..._core.vectors import Flag, Scalar, Vector, dot, length, nonzero_or_one
from ..._linear.backend import Matvec, Operator
from ..problem import Problem

_MAX_SHIFTS = 16


class _State(eqx.Module):
    x: Vector
    residual: Vector
    direction: Vector
    steps: Int[Array, ""]
    over: Flag


def steihaug(
    hessian: Matvec, gradient: Vector, radius: Scalar, rtol: float, max_steps: int
) -> Vector:
    """Lower `gradient . x + x . hessian(x) / 2` subject to `|x| <= radius`.

    These are conjugate gradients that stop at the boundary, and go there along any
    direction of negative curvature (Steihaug, 1983). A zero gradient costs nothing.
    """
    # In units of the radius and of the gradient, no square overflows.
    size = length(gradient)
    gain = radius / nonzero_or_one(size)

    def step(last: _State) -> _State:
        product = gain * hessian(last.direction)
        curvature = dot(last.direction, product)
        square = dot(last.residual, last.residual)
        limit = to_boundary(last.x, last.direction)
        inside = square < limit * curvature
        distance = jnp.where(inside, square / curvature, limit)
        residual = last.residual - distance * product
        remaining = dot(residual, residual)
        direction = residual + remaining / square * last.direction
        over = ~inside | ~(remaining > rtol**2) | (last.steps + 1 >= max_steps)
        x = select(jnp.isnan(curvature), last.x, last.x + distance * last.direction)
        return _State(x, residual, direction, last.steps + 1, over)

    downhill = -gradient / nonzero_or_one(size)
    idle = ~((size > 0) & jnp.isfinite(size))
    start = _State(jnp.zeros_like(gradient), downhill, downhill, jnp.int32(0), idle)
    return radius * jax.lax.while_loop(lambda state: ~state.over, step, start).x


def to_boundary(x: Vector, direction: Vector) -> Scalar:
    """The `t >= 0` at which `x + t * direction` leaves the unit ball."""
    size = nonzero_or_one(length(direction))
    along = dot(x, direction / size)
    return (jnp.sqrt(along**2 + jnp.maximum(1 - dot(x, x), 0)) - along) / size


class _Shift(eqx.Module):
    """The shift to try next lies between `low` and `high`. `x` is the last sound step."""

    shift: Scalar
    low: Scalar
    high: Scalar
    x: Vector
    steps: Int[Array, ""]
    over: Flag


def levenberg(
    problem: Problem, hessian: Array, gradient: Vector, radius: Scalar, wanted: Flag
) -> Vector:
    """`-(hessian + shift * I)^-1 gradient`, with a shift that makes it `radius` long.

    The shift comes from Hebden's iteration, safeguarded as by Moré (1978).
    """
    identity = jnp.eye(gradient.size, dtype=gradient.dtype)
    b = -gradient / radius

    def step(last: _Shift) -> _Shift:
        operator = Operator.of_matrix(hessian + last.shift * identity, gradient)
        factors = problem.backend.factorise(operator)
        solve = lambda b: problem.backend.solve(factors, operator.matvec, b)[0]
        x = solve(b)
        size = length(x)
        slope = dot(x / size, solve(x / size))
        sound = ~factors.singular & (slope > 0) & (dot(x, b) > 0)
        short = sound & (size < 1)
        low, high = select(short, (last.low, last.shift), (last.shift, last.high))
        shift = last.shift + (size - 1) / slope
        inside = sound & (low < shift) & (shift < high)
        shift = jnp.where(
            inside, shift, jnp.maximum(high / 1e3, high * (low / high) ** 0.5)
        )
        over = (sound & (jnp.abs(size - 1) < 0.1)) | (last.steps + 1 >= _MAX_SHIFTS)
        x = jnp.where(sound, x / jnp.maximum(size, 1), last.x)
        return _Shift(shift, low, high, x, last.steps + 1, over)

    high = length(b) + length(hessian.ravel())
    start = _Shift(length(b) / 10, 0 * high, high, 0 * b, jnp.int32(0), ~wanted)
    return radius * jax.lax.while_loop(lambda state: ~state.over, step, start).x
