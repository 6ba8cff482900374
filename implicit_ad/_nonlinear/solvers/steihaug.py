"""Minimising a quadratic within a ball, from its products alone."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..._core.trees import select
from ..._core.vectors import Flag, Scalar, Vector, dot, length, nonzero_or_one
from ..._linear.backend import Matvec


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
        curvature, square = (
            dot(last.direction, product),
            dot(last.residual, last.residual),
        )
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
