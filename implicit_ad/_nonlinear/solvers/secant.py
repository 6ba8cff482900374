"""The curvature that Gauss-Newton leaves out of a fit, as far as its steps show it."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._core.trees import stop_gradient
from ..._core.vectors import Vector, all_finite, dot, matmul, max_ratio
from ..accuracy import Accuracy
from ..problem import Quadratic

Curvature = Float[Array, "n n"]

_SLOW, _MISSED, _FADE = 0.001, 0.2, 0.7


def missed_curvature(
    last: Curvature,
    model: Quadratic,
    accuracy: Accuracy,
    *,
    step: Vector,
    gradient: Vector,
    correction: Vector,
) -> Curvature:
    """What to add to the dense `model`, or zero if Gauss-Newton is doing well enough.

    `step` led to it from a point with this `gradient` and Newton `correction`. The update
    is that of Dennis, Gay and Welsch (1981), and serves only while the objective falls
    slowly (Fletcher and Xu, 1987).
    """
    hessian = model.hessian
    y, objective, gram = stop_gradient((hessian.like, model.objective, hessian.matrix()))
    change = stop_gradient(model.gradient) - gradient
    missed, bend = change - matmul(gram, step), dot(step, change)
    sizing = jnp.abs(dot(step, missed) / dot(step, matmul(last, step)))
    curvature = jnp.fmin(sizing, 1) * last
    error, v = missed - matmul(curvature, step), change / bend
    curvature += jnp.outer(error, v) + jnp.outer(v, error - dot(error, step) * v)

    # In a long valley, where the residual has far to fall, Gauss-Newton does better.
    slow = jnp.abs(dot(gradient, correction)) < _SLOW * objective
    needed = slow & (jnp.abs(dot(step, missed)) > _MISSED * bend) & (bend > 0)
    curvature = jnp.where(needed & all_finite(curvature), curvature, 0)
    # Over a step this short, the change in the gradient may be noise. The old estimate
    # must fade, since a wrong one keeps the steps short.
    short = max_ratio(step, accuracy.size(y)) < 0.1 * accuracy.noise_level
    return jnp.where(short, _FADE * last, curvature)
