"""Whether a point solves a problem, whatever the solver claims.

No test here depends on the units of an equation. The main one is that the Newton
correction, which estimates the error, is within the tolerance. That also holds beside
a pole and where a function has decayed to nothing, and it cannot hold below the noise
of `fn` or at a singular root, so a few nearby residuals tell those cases apart.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.noise import irregular
from .._core.trees import when
from .._core.vectors import (
    Flag,
    Scalar,
    Vector,
    all_finite,
    any_of,
    dot,
    length,
    max_norm,
    max_ratio,
)
from .probes import Samples, sample
from .problem import Problem

# How many corrections long the probe beyond a root is. It clears a root of
# multiplicity up to half of this.
_OVERSHOOT = 16
# The rounding errors that an equation may hold at a simple and at a double root.
_SIMPLE_ROUNDING, _DOUBLE_ROUNDING = 40, 4


class Verdict(eqx.Module):
    """The outcome of a check.

    Attributes:
        ok: The point is a solution, to the tolerance or to rounding.
        ok_if_stalled: It is one to within plausible noise in `fn`.
        located: A Newton correction, from a residual that is not zero, puts it near one.
        error: The estimated error over the allowed one; infinite if there is none.
        residual_norm: The largest residual.
        evaluations: The calls to `fn` that the check made.
    """

    ok: Flag
    ok_if_stalled: Flag
    located: Flag
    error: Scalar
    residual_norm: Scalar
    evaluations: Array


def check(problem: Problem, y: Vector, correction: Vector, slack: float) -> Verdict:
    """Judge `y`, given the Newton correction there, which is NaN if there is none.

    The error may be `slack` times the tolerance.
    """
    accuracy = problem.accuracy
    error = max_ratio(correction, accuracy.allowed(y)) / slack
    error = jnp.where(all_finite(correction), error, jnp.inf)
    reach = _OVERSHOOT / jnp.clip(error, jnp.finfo(y.dtype).tiny ** 0.5, 1)
    nudge = accuracy.noise_level * accuracy.own_size(y) * irregular(y)
    nudge = jnp.where(y < 0, -nudge, nudge)
    overshoot = jnp.where(error < jnp.inf, reach * correction, 0)
    doubtful = (error > 1) | problem.minimises
    samples, evaluations = sample(problem, y, overshoot, nudge, doubtful)

    sound = all_finite(y) & all_finite(samples.here) & ~_has_decayed(problem, samples)
    if problem.minimises:
        sound &= ~_falls_away(problem, y, nudge, samples)
    rounded = _is_rounding(problem, samples, singular=error == jnp.inf)
    ok = sound & (((error <= 1) & samples.rises) | rounded)
    near = accuracy.within_noise(y, correction)
    crosses = near & (error > 1) & (error < jnp.inf) & _changes_sign(problem, samples)
    residual_norm = max_norm(samples.here)
    located = near & (residual_norm > 0)
    return Verdict(ok, ok | (sound & crosses), located, error, residual_norm, evaluations)


def _has_decayed(problem: Problem, samples: Samples) -> Flag:
    """An equation is zero only because it has underflowed or saturated.

    Then it leaves zero far more faintly than one that is truly flat, like a hinge.
    """
    faint = 0.01 * problem.accuracy.noise_level * jnp.abs(samples.inner)
    edge = jnp.abs(samples.edge)
    emerged = any_of(samples.flat & (edge > faint))
    return any_of(samples.flat & (edge < faint)) & ~emerged


def _falls_away(problem: Problem, y: Vector, nudge: Vector, samples: Samples) -> Flag:
    """The objective curves down on either side, so this stationary point is no minimum.

    It does so past the rim of a narrow basin too, but is higher there.
    """
    changes = samples.outward - samples.here, samples.inward - samples.here
    down = jnp.stack([_curves_down(changes[0], nudge), _curves_down(changes[1], -nudge)])

    def no_higher() -> Flag:
        merit = lambda side: problem.merit(problem.clip(y + side * nudge))
        merits = jax.lax.map(merit, jnp.array([0, 1, -1], y.dtype))
        blur = problem.accuracy.blur(merits[0])
        return jnp.any(down & ~(merits[1:] > merits[0] + blur))

    return when(down.any(), no_higher, jnp.array(False))


def _curves_down(gradient_change: Vector, step: Vector) -> Flag:
    terms = dot(jnp.abs(gradient_change), jnp.abs(step))
    return dot(gradient_change, step) < -0.1 * terms


def _is_rounding(problem: Problem, samples: Samples, singular: Flag) -> Flag:
    """The residual is no more than moving `y` by a few rounding errors would cause.

    Where there is no correction to go by, `y` may move by the tolerance instead.
    """
    eps, nudge = problem.layout.eps, problem.accuracy.noise_level
    shift = jnp.where(singular, problem.accuracy.tolerance.rtol, 0)
    shift = jnp.clip(shift, _SIMPLE_ROUNDING * eps, 0.1 * nudge)
    double = jnp.sign(samples.outward) == jnp.sign(samples.inward)
    ratio = jnp.where(double, _DOUBLE_ROUNDING * eps / nudge**2, shift / nudge)
    bound = ratio * _nearby(samples)
    small = (samples.here == 0) | (jnp.abs(samples.here) <= bound)
    return _mostly(small) & (length(samples.here) <= length(jnp.nan_to_num(bound)))


def _changes_sign(problem: Problem, samples: Samples) -> Flag:
    """Each equation changes sign along the correction, unless it is negligible."""
    crosses = jnp.sign(samples.here) * jnp.sign(samples.beyond) <= 0
    ratio = _DOUBLE_ROUNDING * problem.layout.eps / problem.accuracy.noise_level**2
    negligible = jnp.abs(samples.here) <= ratio * _nearby(samples)
    return _mostly(crosses | negligible | (samples.here == 0))


def _nearby(samples: Samples) -> Vector:
    return jnp.fmin(jnp.abs(samples.outward), jnp.abs(samples.inward))


def _mostly(mask: Bool[Array, " n"]) -> Flag:
    """Among many equations, a few have terms that cancel along any one probe."""
    misses = (~mask).astype(jnp.float32)
    return 16 * dot(misses, misses) < dot(jnp.ones_like(misses), jnp.ones_like(misses))
