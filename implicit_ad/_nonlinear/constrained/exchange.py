"""Changes of the active set that are finer than the steps' tolerance.

Where more rows meet than are independent, rounded data leave them not quite concurrent.
A row that is broken then joins the others, and one of those must leave, as in the dual
method of Goldfarb and Idnani (1983). If none can, the rows contradict each other.
"""

import jax
import jax.numpy as jnp

from ..._core.vectors import Flag, Mask, Vector, dot, maxima
from ..._linear.regularity import Evidence
from ..accuracy import REACH
from .attempts import Best
from .newton import ROUNDING
from .program import Program


def entering(program: Program, best: Best, evidence: Evidence, values: Vector) -> Mask:
    """The general row that is most broken at these `values`, if that is by more than the
    answer's error and its own rounding explain."""
    n, eps = best.y.size, program.problem.layout.eps
    steps = (jnp.abs(evidence.error) + jnp.abs(evidence.noise)) * evidence.units
    (error,) = maxima(
        jnp.where(evidence.sizes < jnp.inf, steps, 0)[:n] / best.units.sizes
    )
    room = (REACH * error + ROUNDING * eps) * best.units.rows
    excess = jnp.where(
        best.binding, 0, jnp.pad(values, (0, room.size - values.size)) / room
    )
    return (excess > 1) & (jnp.arange(room.size) == jnp.argmax(excess))


def blocking(program: Program, best: Best, step: Vector) -> Mask:
    """The bounds that do not bind, though the point is on them and `step` would cross."""
    none = jnp.zeros(len(program.rows), step.dtype)
    here, there = (program.with_bounds(none, y) for y in (best.y, best.y + step))
    return ~best.binding & (here == 0) & (there > 0)


def towards_zero(program: Program, best: Best, change: Vector) -> Vector:
    """A `change` in the general multipliers or its opposite, whichever lowers those of
    the inequalities more."""
    weights = program.split(jnp.where(program.equal, 0, best.units.rows))[0]
    return jnp.where(dot(weights, change) > 0, -change, change)


def leaving(
    program: Program, best: Best, change: Vector, consistent: Flag
) -> tuple[Flag, Mask, Vector]:
    """Whether a row is to leave, the rows that then bind, and their multipliers.

    It is the first whose multiplier reaches zero, on the way of Newton's `change` in the
    general ones. Unless the rows are `consistent`, every step repeats that change.
    """
    if program.problem.box is not None:
        (force,) = jax.vjp(program.constraints, best.y)[1](change)
        change = jnp.concatenate([change, force, -force])
    shares = jnp.where(best.binding, change * best.units.rows, 0)
    unequal, eps = best.binding & ~program.equal, program.problem.layout.eps
    crosses = unequal & program.general & (best.multipliers + change < 0)
    falls = unequal & (shares < -(eps ** (1 / 3)) * maxima(shares)[0])
    times = jnp.where(falls | crosses, jnp.fmax(best.multipliers / -change, 0), jnp.inf)
    binding = best.binding & (jnp.arange(times.size) != jnp.argmin(times))
    multipliers = jnp.where(binding, best.multipliers + times.min() * change, 0)
    return crosses.any() | (falls.any() & ~consistent), binding, multipliers
