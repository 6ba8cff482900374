"""Whether a point solves a problem, whatever the solver claims.

No test here depends on the units of an equation. The main one is that the Newton
correction, which estimates the error, is within the tolerance. That also holds beside
a pole and where a function has decayed to nothing, and it cannot hold below the noise
of `fn` or at a singular root, so a few nearby residuals tell those cases apart.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._core.vectors import Flag, Scalar, Vector, all_finite, dot, length, max_norm
from .problem import Problem

# How many corrections long the probe beyond a root is. It clears a root of
# multiplicity up to half of this.
_OVERSHOOT = 16
_INNER = 2.0**-10
# The rounding errors that an equation may hold at a simple and at a double root.
_SIMPLE_ROUNDING, _DOUBLE_ROUNDING = 40, 4


class Verdict(eqx.Module):
    """The outcome of a check.

    Attributes:
        ok: The point is a solution, to the tolerance or to rounding.
        ok_if_stalled: It is one to within plausible noise in `fn`.
        error: The estimated error over the allowed one; infinite if there is none.
        residual_norm: The largest residual.
        evaluations: The calls to `fn` that the check made.
    """

    ok: Flag
    ok_if_stalled: Flag
    error: Scalar
    residual_norm: Scalar
    evaluations: Array


class _Samples(eqx.Module):
    """Residuals at `y` and about it. One that was not needed, or has no value, is NaN.

    Attributes:
        here: At `y`.
        beyond: Past the point to which the correction leads.
        outward: A little further from the origin, in no special direction.
        inward: The opposite way.
        inner: Much nearer to the origin.
    """

    here: Vector
    beyond: Vector
    outward: Vector
    inward: Vector
    inner: Vector


def check(problem: Problem, y: Vector, correction: Vector, slack: float) -> Verdict:
    """Judge `y`, given the Newton correction there, which is NaN if there is none.

    The error may be `slack` times the tolerance.
    """
    accuracy = problem.accuracy
    error = max_norm(correction / accuracy.allowed(y)) / slack
    error = jnp.where(all_finite(correction), error, jnp.inf)
    reach = _OVERSHOOT / jnp.clip(error, jnp.finfo(y.dtype).tiny ** 0.5, 1)
    nudge = accuracy.noise_level * accuracy.own_size(y) * irregular(y)
    nudge = jnp.where(y < 0, -nudge, nudge)
    beyond = y + jnp.where(error < jnp.inf, reach * correction, 0)
    points = jnp.stack([y, beyond, y + nudge, y - nudge, _INNER * y])
    samples, evaluations = _sample(problem, points, error)

    sound = all_finite(y) & all_finite(samples.here) & ~_has_decayed(problem, samples)
    if problem.minimises:
        sound &= ~_descends(samples.outward - samples.here, nudge)
        sound &= ~_descends(samples.inward - samples.here, -nudge)
    rounded = _is_rounding(problem, samples, singular=error == jnp.inf)
    ok = sound & (_is_accurate(samples, error) | rounded)
    near = max_norm(correction / accuracy.noisy(y)) <= 1
    crosses = near & (error > 1) & (error < jnp.inf) & _changes_sign(problem, samples)
    residual_norm = max_norm(samples.here)
    return Verdict(ok, ok | (sound & crosses), error, residual_norm, evaluations)


def _sample(
    problem: Problem, points: Float[Array, "5 n"], error: Scalar
) -> tuple[_Samples, Array]:
    """Evaluate at the points in turn, for as long as there is doubt."""

    def needed(carry: tuple[Array, Array]) -> Flag:
        k, values = carry
        samples = _Samples(*values)
        zero = _any((samples.here == 0) & ((k <= 2) | (samples.outward == 0)))
        doubt = (k < 2) | problem.minimises | ~_is_accurate(samples, error)
        return ((k < 4) & doubt) | ((k < 5) & zero)

    def evaluate(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        k, values = carry
        point = problem.clip(points[k])
        # A probe that a bound has cut short, or right back, shows nothing.
        shown = jnp.where(k == 1, ~_any(point != points[k]), _any(point != points[0]))
        value = jnp.where(shown | (k == 0), problem.residual(point), jnp.nan)
        return k + 1, values.at[k].set(value)

    start = jnp.int32(0), jnp.full_like(points, jnp.nan)
    count, values = jax.lax.while_loop(needed, evaluate, start)
    return _Samples(*values), count


def _is_accurate(samples: _Samples, error: Scalar) -> Flag:
    """The correction is small, and the residual rises again beyond it. Beside a pole
    it would go on falling."""
    return (error <= 1) & ~(length(samples.beyond) < length(samples.here))


def _has_decayed(problem: Problem, samples: _Samples) -> Flag:
    """An equation is zero only because it has underflowed or saturated."""
    flat = (samples.here == 0) & (samples.outward == 0)
    faint = 0.01 * problem.accuracy.noise_level * jnp.abs(samples.inner)
    return _any(flat & (jnp.abs(samples.inward) < faint))


def _descends(gradient_change: Vector, step: Vector) -> Flag:
    """The objective curves down along `step`, so this stationary point is no minimum."""
    terms = dot(jnp.abs(gradient_change), jnp.abs(step))
    return dot(gradient_change, step) < -0.1 * terms


def _is_rounding(problem: Problem, samples: _Samples, singular: Flag) -> Flag:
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


def _changes_sign(problem: Problem, samples: _Samples) -> Flag:
    """Each equation changes sign along the correction, unless it is already negligible."""
    crosses = jnp.sign(samples.here) * jnp.sign(samples.beyond) <= 0
    ratio = _DOUBLE_ROUNDING * problem.layout.eps / problem.accuracy.noise_level**2
    negligible = jnp.abs(samples.here) <= ratio * _nearby(samples)
    return _mostly(crosses | negligible | (samples.here == 0))


def _nearby(samples: _Samples) -> Vector:
    return jnp.fmin(jnp.abs(samples.outward), jnp.abs(samples.inward))


def irregular(y: Vector) -> Vector:
    """Numbers between a half and one, in no pattern that a stencil would cancel."""
    index = jnp.arange(1, y.size + 1, dtype=jnp.uint32)
    mixed = (index * index * jnp.uint32(2654435761)) >> 16
    return 1 - mixed.astype(y.dtype) / 2**17


def _any(mask: Bool[Array, " n"]) -> Flag:
    return max_norm(mask.astype(jnp.float32)) > 0


def _mostly(mask: Bool[Array, " n"]) -> Flag:
    """Among many equations, a few have terms that cancel along any one probe."""
    misses = (~mask).astype(jnp.float32)
    return 16 * dot(misses, misses) < dot(jnp.ones_like(misses), jnp.ones_like(misses))
