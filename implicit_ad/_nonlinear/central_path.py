"""A start for a large complementarity problem, by Mehrotra's method (1992).

On a mesh, Newton's method moves the edge of the contact by a cell or so in each step.
These interior steps hardly grow with the mesh. Their end is only a guess for the loop.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._compile.trees import select
from .._core.vectors import Count, Flag, Vector, maxima
from .._linear.backend import Operator
from .complementarity import Complementarity

_MAX_STEPS, _PUSH, _TO_BOUNDARY, _FORCING = 60, 1e-2, 0.99, 1e-6


class _State(NamedTuple):
    """The `multipliers` have a row for the lower bounds and one for the upper."""

    y: Vector
    multipliers: Array
    steps: Count
    going: Flag
    arrived: Flag


def follow(problem: Complementarity, y0: Vector, most: int) -> tuple[Vector, Count]:
    """The end of the path or else `y0`, and the steps taken, which are at `most` so
    many."""
    box: Any = problem.box
    weights: Any = problem.weights
    backend, eps = problem.backend, problem.layout.eps
    free, signs = box.lower < box.upper, jnp.array([[1], [-1]], y0.dtype)
    bounds = jnp.stack([box.lower, box.upper])
    present = jnp.isfinite(bounds) & free[None]
    count = jnp.maximum(present.sum(), 1).astype(y0.dtype)
    target = 0 if problem.smoothing is None else problem.smoothing
    # A distance that has rounded to zero is taken for one rounding error.
    least = eps * jnp.abs(bounds) + jnp.finfo(y0.dtype).tiny ** 0.5
    room = lambda y: jnp.where(present, jnp.maximum(signs * (y[None] - bounds), least), 1)
    first = jnp.broadcast_to(problem.accuracy.at(box.clip(y0)).size, y0.shape)
    sizes = lambda y: jnp.maximum(problem.accuracy.at(y).size, first)

    def step(state: _State) -> _State:
        y, slacks = state.y, room(state.y)
        values, linear = jax.linearize(lambda y: problem.fn(y)[0], y)
        (force,) = maxima(jnp.where(free, first * values, 0))
        start = jnp.where(present, jnp.maximum(force, target) / slacks, 0)
        z = jnp.where(state.steps == 0, start, state.multipliers)
        diagonal, gap = (z / slacks).sum(axis=0), (z * slacks).sum() / count
        rows = weights / (1 + weights * diagonal)
        matvec = lambda v: jnp.where(free, rows * (linear(v) + diagonal * v), v)
        factors = backend.factorise(Operator(matvec, y, (y,)))

        def longest(ds: Array, dz: Array) -> Array:
            falls = jnp.where(present, jnp.minimum(ds / slacks, dz / z), 0)
            return 1 / jnp.maximum(-falls.min(), 0)

        def direction(affine: tuple, second: Flag) -> tuple:
            _, ds, dz = affine
            reach = jnp.minimum(longest(ds, dz), 1)
            ahead = ((z + reach * dz) * (slacks + reach * ds)).sum() / count
            mu = gap * jnp.fmin(ahead / gap, 1) ** 3
            products = jnp.where(mu > target, mu - reach * ds * dz, target)
            aims = jnp.where(present & second, products / slacks, 0)
            b = jnp.where(free, rows * ((signs * aims).sum(axis=0) - values), 0)
            dy, _ = backend.solve(factors, matvec, b, False, _FORCING)
            ds = jnp.where(present, signs * dy[None], 0)
            return (dy, ds, aims - z - z / slacks * ds), None

        zero = jnp.zeros_like(y), jnp.zeros_like(z), jnp.zeros_like(z)
        (dy, ds, dz), _ = jax.lax.scan(direction, zero, jnp.array([False, True]))
        fraction = jnp.minimum(_TO_BOUNDARY * longest(ds, dz), 1)
        (length,) = maxima(dy / sizes(y))
        arrived = (length <= eps**0.5) & (fraction > 0.5)
        moved = box.clip(y + fraction * dy), z + fraction * dz
        y, z = select(length < jnp.inf, moved, (y, z))
        return _State(y, z, state.steps + 1, ~arrived & (length < jnp.inf), arrived)

    push = _PUSH * jnp.minimum(first, box.upper - box.lower)
    y = jnp.clip(y0, box.lower + push, box.upper - push)
    start = _State(
        y, jnp.zeros_like(bounds), jnp.int32(0), present.any(), jnp.array(False)
    )
    going = lambda state: state.going & (state.steps < min(most, _MAX_STEPS))
    end = jax.lax.while_loop(going, step, start)
    ends = jnp.stack([end.y, box.clip(y0)])
    there, here = jax.lax.map(problem.merit, ends)
    return jnp.where(end.arrived | (there < here), ends[0], ends[1]), end.steps
