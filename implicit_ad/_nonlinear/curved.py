"""Minima that form a curved set, as any continuous symmetry makes them.

The Hessian is singular on the set itself. Beside it, the curvature along the set grows
with the distance, so that even rounding may make it look merely ill-conditioned.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.vectors import Flag, Vector, dots, length, maxima
from .._linear.backend import ROUGH
from .._linear.conditioning import TWO_DIGITS
from .claims import FOLD, Claim


def vanishes_nearby(
    claim: Claim, directions: Array, correction: Vector, noise: Vector
) -> Flag:
    """Whether the curvature along each of the `directions` is zero at the end of the
    `correction`, to within what the point's `noise` changes it by."""
    point, size = claim.point, claim.scale.size
    sides = jnp.array([1, -1], size.dtype)

    def vanishes(direction: Vector) -> Flag:
        step = jnp.where(size < jnp.inf, direction, 0)
        step *= TWO_DIGITS / maxima(step / size)[0]
        ends = jax.lax.map(lambda side: claim.evaluate(side * step), sides)
        # By symmetry, this is the gradient of the curvature along the step.
        bend = ends.residual.sum(axis=0) - 2 * point.residual
        curvature, change, blur = dots(
            (step, claim.jacobian.product(step)), (bend, correction), (bend, noise)
        )
        blur = jnp.abs(blur) + length(jnp.where(size < jnp.inf, bend * noise, 0))
        (clipped,) = maxima((ends.y.sum(axis=0) - 2 * point.y) / size)
        doubt = blur + FOLD * jnp.abs(change)
        return (jnp.abs(curvature + change) <= doubt) & (clipped <= ROUGH * TWO_DIGITS)

    return jax.lax.map(vanishes, directions).all()
