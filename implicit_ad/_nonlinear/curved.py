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
from .claims import Claim


def vanishes_nearby(
    claim: Claim, directions: Array, correction: Vector, noise: Vector
) -> tuple[Flag, Flag]:
    """Whether the curvature along each of the `directions` may be zero at the end of the
    `correction`, and whether it is, to within what the point's `noise` changes it by."""
    point, size = claim.point, claim.scale.size
    sides = jnp.array([1, -1], size.dtype)

    def vanishes(direction: Vector) -> tuple[Flag, Flag]:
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
        left = jnp.where(clipped <= ROUGH * TWO_DIGITS, abs(curvature + change), jnp.nan)
        return left <= blur + jnp.abs(change), left <= blur

    plausible, certain = jax.lax.map(vanishes, directions)
    return plausible.all(), certain.all()
