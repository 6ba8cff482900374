"""A step of the primal-dual interior-point method (Nocedal and Wright, chapter 19).

Each inequality has a slack, and slack times multiplier follows the barrier `mu` to zero.
To restore feasibility the objective is dropped, and each general row may yield by its
`softness` times its multiplier, at the cost of half the sum of those squares.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._core.vectors import Count, Flag, Mask, Scalar, Vector, dot, dots, maxima
from ..searches import SUFFICIENT_DECREASE
from .expansion import Expansion
from .newton import ROUNDING, Units

# These two are Ipopt's (Wächter and Biegler, 2006).
_TO_BOUNDARY, _MAX_IMBALANCE = 0.99, 1e10
# A slack starts at least this many units from zero, and the barrier as small a fraction.
_MARGIN = 0.1
_MIN_CENTRING = 1e-3
# The linearisation is trusted over at most so many sizes of the unknowns.
_REACH = 10
_FIRST_DAMPING, _MIN_FRACTION = 1e-2, 2.0**-40


class Point(NamedTuple):
    """An iterate, or a step. An equality's slack is zero."""

    y: Vector
    slacks: Vector
    multipliers: Vector


class Barrier(NamedTuple):
    """What the steps of one attempt hand on.

    Attributes:
        first: The barrier at its start, whose `units` measure the infeasibility.
        penalties: The weight of each row in the merit function.
        damping: The least shift of the Hessian, as in Levenberg and Marquardt's method.
        stalls: How many steps in a row have hardly lowered the infeasibility.
    """

    mu: Scalar
    first: Scalar
    units: Units
    softness: Vector
    penalties: Vector
    damping: Scalar
    stalls: Count

    @classmethod
    def empty(cls, units: Units) -> "Barrier":
        zero, rows = jnp.zeros_like(units.objective), jnp.zeros_like(units.rows)
        return cls(zero, zero, units, rows, rows, zero, jnp.int32(0))


def start(at: Expansion, sizes: Vector, restoring: Flag, target: Any) -> tuple:
    """A point on the scale of the violations, with equal products, and its barrier."""
    program, c, rows = at.program, at.values, at.norms(sizes)
    rows = jnp.where(rows > 0, rows, jnp.where(c == 0, 1, jnp.abs(c)))
    worst = jnp.max(at.violations / rows, initial=0)
    # Only a linear row tells how far off a distant solution is.
    margin = jnp.clip(worst, _MARGIN, None if program.quadratic else 1)
    margin = jnp.where(restoring & (worst > 0), worst, margin)
    slope, curvature = maxima(sizes * at.gradient, sizes * at.hessian.norms(sizes))
    unit = jnp.maximum(slope, margin * curvature)
    unit = jnp.where(unit > 0, unit, 1)
    mu = jnp.maximum(_MARGIN * margin * jnp.where(restoring, margin, unit), target)
    slacks = jnp.where(program.general, jnp.maximum(margin * rows, jnp.abs(c)), -c)
    slacks = jnp.where(at.unequal, slacks, 0)
    soft = restoring & program.general & at.present
    softness = jnp.where(soft, rows**2, 0)
    multipliers = jnp.where(at.unequal, mu / slacks, 0)
    multipliers += jnp.where(soft, (c + slacks) / softness, 0)
    damping = jnp.full_like(mu, 0 if program.quadratic else _FIRST_DAMPING)
    rest = softness, jnp.zeros_like(c), damping, jnp.int32(0)
    return Point(at.y, slacks, multipliers), Barrier(
        mu, mu, Units(sizes, rows, unit), *rest
    )


def with_distances(at: Expansion, point: Point) -> Point:
    """`point`, where a bound's slack is its distance unless that has rounded to zero."""
    if not at.bounded:
        return point
    own = at.unequal & ~at.program.general & (at.values < 0)
    return point._replace(slacks=jnp.where(own, -at.values, point.slacks))


def longest(point: Point, step: Point, unequal: Mask, share: float = 1) -> list[Scalar]:
    """The fractions of `step` that take a slack, and a multiplier, that `share` of the
    way to zero."""
    falls = lambda x, dx: jnp.where(unequal & (dx < 0), dx / x, 0)
    pairs = (point.slacks, step.slacks), (point.multipliers, step.multipliers)
    return [jnp.minimum(share / x, 1) for x in maxima(*(falls(*p) for p in pairs))]


def gap(point: Point, unequal: Mask) -> Scalar:
    """The mean of slack times multiplier."""
    count = jnp.maximum(unequal.sum(), 1).astype(point.y.dtype)
    return dot(point.slacks, point.multipliers) / count


def moved(point: Point, step: Point, primal: Any, dual: Any) -> Point:
    y, slacks = point.y + primal * step.y, point.slacks + primal * step.slacks
    return Point(y, slacks, point.multipliers + dual * step.multipliers)


def next_mu(
    at: Expansion,
    point: Point,
    affine: Point,
    barrier: Barrier,
    units: Units,
    exact: Flag,
    residuals: tuple[Vector, Vector],
) -> Scalar:
    """By how far the step towards a barrier of zero would get (Mehrotra, 1992).

    Unless the model is `exact`, it stays in proportion to the work that the `residuals`
    of stationarity and feasibility do over that step.
    """
    unequal, now = at.unequal, gap(point, at.unequal)
    ahead = gap(moved(point, affine, *longest(point, affine, unequal)), unequal)
    mu = now * jnp.fmax(jnp.fmin(ahead / now, 1) ** 3, _MIN_CENTRING)
    multipliers = point.multipliers + affine.multipliers
    work = jnp.abs(dot(residuals[0], affine.y)) + jnp.abs(dot(residuals[1], multipliers))
    share = _MARGIN * work / jnp.maximum(unequal.sum(), 1).astype(work.dtype)
    most = barrier.first
    # A guess at the objective's own minimum has too small a unit, and a barrier in that
    # lets the iterates hug their bounds. The unit grows with the multipliers, which mean
    # something only if the steps are those of a convex model.
    if at.hessian.formed:
        most *= jnp.maximum(units.objective / barrier.units.objective, 1)
    least = jnp.minimum(share, jnp.minimum(4 * barrier.mu, most))
    return jnp.where(exact, mu, jnp.maximum(mu, least))


def advance(
    at: Expansion,
    point: Point,
    step: Point,
    barrier: Barrier,
    units: Units,
    restoring: Flag,
    wanted: Flag,
) -> tuple[Point, Barrier, Flag, Count]:
    """The next point and barrier, whether a step was found, and its evaluations."""
    program, unequal = at.program, at.unequal
    primal, dual = longest(point, step, unequal, _TO_BOUNDARY)
    primal = jnp.where(restoring, jnp.minimum(primal, dual), primal)
    residual = at.values + point.slacks - barrier.softness * point.multipliers
    found, evaluations = jnp.isfinite(step.y).all(), jnp.int32(0)
    slacks = point.slacks + primal * step.slacks
    if not program.quadratic:
        multipliers = 1.5 * jnp.abs(point.multipliers + step.multipliers)
        # Each weight exceeds its multiplier (Powell, 1978), and none is negligible.
        (largest,) = maxima(multipliers * barrier.units.rows)
        least = 0.01 * largest / barrier.units.rows
        penalties = jnp.maximum(multipliers, barrier.penalties / 4) + least
        barrier = barrier._replace(penalties=penalties)
        searched = _search(at, point, step, barrier, units, primal, restoring, wanted)
        primal, slacks, damping, found, evaluations = searched
    else:
        damping = _relaxed(barrier.damping)
    dual = jnp.where(unequal & ~restoring, dual, primal)
    multipliers = point.multipliers + dual * step.multipliers
    least = barrier.mu / _MAX_IMBALANCE / slacks
    multipliers = jnp.where(unequal, jnp.maximum(multipliers, least), multipliers)
    y = program.problem.clip(point.y + primal * step.y)

    left = (
        residual + at.change(step.y) + step.slacks - barrier.softness * step.multipliers
    )
    scaled = [jnp.where(at.present, x / barrier.units.rows, 0) for x in (residual, left)]
    before, after = maxima(*scaled)
    gain = primal * jnp.where(
        before > jnp.finfo(y.dtype).eps ** 0.5, 1 - after / before, 1
    )
    stalls = jnp.where(gain > 0.01, 0, barrier.stalls + 1)
    return (
        Point(y, slacks, multipliers),
        barrier._replace(damping=damping, stalls=stalls),
        found,
        evaluations,
    )


def _relaxed(damping: Scalar) -> Scalar:
    return jnp.where(damping > jnp.finfo(damping.dtype).eps ** 0.5, damping / 10, 0)


def _search(
    at: Expansion,
    point: Point,
    step: Point,
    barrier: Barrier,
    units: Units,
    whole: Scalar,
    restoring: Flag,
    wanted: Flag,
) -> tuple:
    """Backtracking from the fraction `whole`, on the barrier function plus the weighted
    sum of the residuals."""
    program, unequal = at.program, at.unequal
    soft, mu, eps = barrier.softness, barrier.mu, jnp.finfo(at.y.dtype).eps
    safe: Callable = lambda slacks: jnp.where(unequal, slacks, 1)

    def merit(objective: Scalar, rows: Vector, new: Point) -> tuple[Scalar, Scalar]:
        residual = rows + new.slacks - soft * new.multipliers
        residual = jnp.where(at.present & program.general, residual, 0)
        penalty = dot(barrier.penalties, jnp.abs(residual))
        terms = soft * new.multipliers**2 / 2 - mu * jnp.log(safe(new.slacks))
        return objective + terms.sum() + penalty, penalty

    here, penalty = merit(at.objective, at.values, point)
    terms = soft * point.multipliers * step.multipliers - mu * step.slacks / safe(
        point.slacks
    )
    slope = jnp.minimum(dot(at.gradient, step.y) + terms.sum() - penalty, 0)
    (length,) = maxima(relative := step.y / units.sizes)

    def attempt(last: tuple) -> tuple:
        new = moved(point, step, fraction := last[0] / 2, fraction)
        y = program.problem.clip(new.y)
        objective, rows = program.values(y, jnp.int32(~restoring))
        rows = program.with_bounds(rows, y)
        # A slack that falls short of its row's own costs nothing to raise.
        own = jnp.where(unequal & program.general, soft * new.multipliers - rows, 0)
        new = new._replace(slacks=jnp.where(unequal, jnp.maximum(new.slacks, own), 0))
        there, _ = merit(objective, rows, new)
        bound = (
            here + SUFFICIENT_DECREASE * fraction * slope + ROUNDING * eps * jnp.abs(here)
        )
        # Over a step this short, curvature is lost in the rounding of any objective.
        found = jnp.isfinite(there) & ((there <= bound) | (length <= 4 * eps**0.5))
        return fraction, new.slacks, found, last[3] + 1

    first = jnp.minimum(whole, _REACH / length)
    going = lambda last: wanted & ~last[2] & (last[0] > _MIN_FRACTION * first)
    begin = 2 * first, point.slacks, jnp.array(False), jnp.int32(0)
    fraction, slacks, found, evaluations = jax.lax.while_loop(going, attempt, begin)

    # A step that had to be cut eightfold was too bold. The next gets the curvature that
    # would have made it a few times the part that was taken.
    bend, square = dots((step.y, at.hessian.times(step.y)), (relative, relative))
    curvature = jnp.maximum(jnp.abs(bend), -slope) / (units.objective * square)
    more = jnp.clip(curvature * whole / fraction / 4, barrier.damping, 1e3)
    return (
        fraction,
        slacks,
        jnp.where(8 * fraction <= whole, more, _relaxed(barrier.damping)),
        found,
        evaluations,
    )
