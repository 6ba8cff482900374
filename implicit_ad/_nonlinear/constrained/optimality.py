"""When to stop: the conditions of Karush, Kuhn and Tucker, on an active set.

As for a root, the Newton correction estimates the error. Where there is none to go by, at
a degenerate or flat minimum, each equation must be small beside its terms. The point then
goes to the one test of success.
"""

from typing import NamedTuple

import jax.numpy as jnp

from ..._core.vectors import Flag, Mask, Scalar, Vector, maxima, nonzero_or_one
from ..accuracy import MIN_RATE
from .barrier import Barrier, Point
from .expansion import Expansion
from .newton import ROUNDING, Units

# An unknown is taken for zero below this fraction of its size.
_ZERO = 1e-3


class Progress(NamedTuple):
    """`stationary` says nothing of curvature.

    Attributes:
        active: The rows that the step would leave active.
        binding: Those of them whose multipliers are more than rounding.
        error: The step over the tolerance.
        gaining: That is less than the last, which was not yet within the tolerance.
    """

    stationary: Flag
    active: Mask
    binding: Mask
    error: Scalar
    gaining: Flag

    @classmethod
    def none(cls, active: Mask, like: Scalar) -> "Progress":
        no = jnp.array(False)
        return cls(no, active, active, jnp.full_like(like, jnp.inf), no)


def _magnitudes(at: Expansion, sizes: Vector) -> Vector:
    """Those of the unknowns, but none so small that it is taken for zero."""
    problem, y = at.program.problem, jnp.abs(at.y)
    # A guess that is far too large must not loosen the tolerance.
    zero = _ZERO * jnp.minimum(sizes, jnp.maximum(y.max(), 1))
    if (box := problem.box) is None:
        return y + zero
    # A bound may be a pole, beside which the distance from it is what matters.
    distance = jnp.minimum(at.y - box.lower, box.upper - at.y)
    return y + jnp.minimum(zero, distance + problem.layout.eps * zero / _ZERO)


def assess(
    at: Expansion,
    point: Point,
    step: Point,
    active: Mask,
    barrier: Barrier,
    units: Units,
    last: Scalar,
    warm: Flag,
) -> Progress:
    """Of a `point` whose Newton `step` is for these `active` rows. The step before had
    the error `last`. After a `warm` start the active set may be far from right."""
    program, sizes, accuracy = at.program, units.sizes, at.program.problem.accuracy
    eps, noise = program.problem.layout.eps, accuracy.noise_level
    magnitudes, multipliers = _magnitudes(at, sizes), point.multipliers + step.multipliers
    allowed = accuracy.tolerance.scale(at.y if accuracy.zero is None else magnitudes)
    room = at.norms(allowed + ROUNDING * eps * sizes)
    rows = at.values - barrier.softness * point.multipliers
    ahead = rows + at.change(step.y) - barrier.softness * step.multipliers

    general = program.split(point.multipliers)[0]
    residual = at.gradient + at.jacobian.transposed(general)
    forces = jnp.abs(at.gradient) + at.jacobian.T.norms(general)
    if at.bounded:
        _, below, above = program.split(active)
        fixed = program.split(program.equal)[1]
        held = (below & (residual > 0)) | (above & (residual < 0)) | fixed
        residual = jnp.where(held, 0, residual)
    terms = nonzero_or_one(forces + at.hessian.norms(magnitudes))
    # A multiplier counts by its largest share in any equation of stationarity.
    shares = jnp.where(multipliers == 0, 0, multipliers * at.norms(1 / terms))
    rounding = eps ** (2 / 3)
    enters = (ahead > room) | (jnp.abs(shares) > rounding)
    # Neighbouring rows are often broken together, though they cannot all hold together.
    broken = jnp.where(program.general & at.unequal & ~active, ahead / room, 0)
    enters &= ~(warm & program.general) | (broken == broken.max())
    after = program.equal | (at.unequal & jnp.where(active, shares >= -rounding, enters))

    relative = step.y / allowed, step.y / sizes, residual / terms
    error, length, backward, left, force = maxima(
        *relative, sizes * residual, sizes * forces
    )
    stagnant = error > MIN_RATE * last
    # Beside a pole the correction is small though the equations are far from holding.
    balanced = left <= noise * jnp.maximum(force, barrier.units.objective)
    located = ((error <= 1) | (stagnant & (length <= noise))) & balanced
    limit = jnp.where(stagnant, jnp.minimum(accuracy.tolerance.rtol, noise), 0)
    holds = (backward <= jnp.maximum(limit, 20 * eps)) & (
        ~active | (jnp.abs(rows) <= room)
    ).all()
    consistent = (after == active) & (~active | (jnp.abs(ahead) <= room))
    binding = program.equal | (active & (shares > rounding))
    gaining = (last > 1) & (error <= (1 + MIN_RATE) / 2 * last)
    return Progress(consistent.all() & (located | holds), after, binding, error, gaining)


def runs_away(
    at: Expansion, point: Point, typical: Vector, first_gradient: Vector
) -> Flag:
    """Whether the objective has no floor: the iterate has left every scale, or has gone
    so far along a flat direction that rounding hides the gradient, or that has
    underflowed."""
    limits, y = jnp.finfo(at.y.dtype), jnp.abs(at.y)
    general = at.program.split(point.multipliers)[0]
    forces = jnp.abs(first_gradient) + jnp.abs(at.gradient) + at.jacobian.T.norms(general)
    grown, hidden, force, slope = maxima(
        y / typical, limits.eps * y * at.hessian.norms(y), y * forces, at.gradient
    )
    flat = (grown > limits.eps**-0.5) & (hidden > 1e-4 * force)
    return (
        (grown > limits.eps**-1.25)
        | flat
        | ((slope > 0) & (slope < limits.tiny / limits.eps))
    )
