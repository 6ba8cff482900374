"""The one test of success, whatever the solver and the kind of problem.

The error of a point is about Newton's correction, plus the inverse Jacobian times each
equation's rounding (Arioli, Demmel and Duff, 1989). So a claim is a success if

1. the rounding's part leaves two correct digits of every unknown,
2. the correction is within the tolerance, or within that part, and
3. the residual beside the point shows that Newton's method leads to a root there.

`closer.py` makes the estimates that these need where one random solve leaves doubt.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._compile.trees import select, when
from .._core.vectors import Flag, Scalar, Vector, dot, everywhere, irregular, maxima
from .._linear.backend import near_rounding
from .._linear.conditioning import MAX_NOISE, Conditioning, is_negligible
from .._linear.probes import SAMPLES
from .._linear.regularity import MAX_CHANGE, Evidence
from .accuracy import REACH
from .claims import EXPLAINED, FOLD, Bound, Claim, Point, is_explained, ratio
from .closer import look_closer
from .inexact import is_noise


class Verdict(NamedTuple):
    """What the test finds.

    Attributes:
        unfinished: The point is no success yet, but more steps may do.
        consistent: Its equations do not contradict each other.
        sample: The first of the equations' rounding errors.
    """

    ok: Flag
    unfinished: Flag
    consistent: Flag
    bound: Bound
    evidence: Evidence
    conditioning: Conditioning
    sample: Vector


class _Surroundings(NamedTuple):
    """What the residual does on either side of a point, beyond its error.

    Attributes:
        pole: Some equation falls away on both, so its small correction meant nothing.
        bend: How much it curves, over how much it slopes. At a double root or a near miss
            that is large.
        crosses: It changes its sign.
    """

    pole: Flag
    bend: Scalar
    crosses: Flag


def verify(claim: Claim) -> Verdict:
    """Whether `claim` is a solution."""
    point, jacobian = claim.point, claim.jacobian
    conditioning = Conditioning.of(jacobian, claim.scale.unit, claim.fit)
    if claim.fit and not jacobian.direct:
        claim = _refined(claim, conditioning)
    correction = claim.correction
    rows, remainder = conditioning.rows, point.residual + jacobian.product(correction)
    error = jnp.abs(correction)
    if not jacobian.direct:
        # It may have missed a part of the correction, which is known only in its units.
        missed = jnp.abs(conditioning.response) * conditioning.level(remainder)
        error += missed * jnp.fmin(claim.scale.accept_tol / claim.scale.unit_tol, 1)
    corrected = claim.evaluate(correction if claim.polishes else 0 * point.y)

    # If dependent equations contradict each other, no step lessens the residual.
    reducible = ratio(remainder, point.residual, rows) <= 1 / 2
    consistent = lambda bound: reducible | is_explained(remainder, bound.rounding)
    sample = claim.rounding(point.y, jnp.int32(0))
    first, clear = _at_first_sight(claim, conditioning, error, corrected, sample)
    closer = lambda: look_closer(claim, conditioning, error, first)
    bound = when(~(clear & consistent(first)), closer, first)

    uncertainty = jnp.maximum(error, jnp.abs(bound.noise))
    around = _surroundings(claim, rows, bound, uncertainty, corrected)
    located, enough = bound.located, jnp.asarray(FOLD / 2)
    if claim.inexact:
        near = maxima(error / claim.scale.noise_tol)[0] <= 1
        stuck = claim.stalled & near & around.crosses & bound.isolated & ~located
        noisy = lambda: is_noise(claim, correction, rows, bound.rounding)
        located |= when(stuck, noisy, jnp.array(False))
        # What is no noise, a correction can still remove.
        enough = jnp.where(stuck, 1 / 2, enough)

    curved = jnp.abs(corrected.residual - remainder)
    beyond_rounding = jnp.maximum(curved - EXPLAINED * bound.rounding, 0)
    contracts = ratio(beyond_rounding, point.residual, rows) <= FOLD
    attained, steady = consistent(bound), jnp.array(True)
    if claim.polishes:
        attained &= contracts | (around.bend <= FOLD)
    if claim.polishes and not (claim.inexact or claim.linear):
        change = around.bend * maxima(error / claim.tolerance)[0] / REACH
        steady = _is_steady(claim, conditioning, bound, corrected, change)

    sound = bound.determined & ~bound.ran_away & ~around.pole & (point.merit < jnp.inf)
    ok = sound & located & ((attained & steady) | ~bound.isolated)
    onward = corrected.residual
    if claim.minimises:
        # Only a nearer point can tell whether a set of minima is curved.
        onward = jnp.where(bound.isolated, onward, bound.answer.residual)
    converging = ratio(onward, point.residual, rows) <= enough
    promising = ~claim.stalled | converging | (located & attained)
    evidence = _evidence(claim, conditioning, bound, corrected)
    return Verdict(
        ok=ok,
        unfinished=sound & ~ok & promising,
        consistent=consistent(bound),
        bound=bound,
        evidence=evidence,
        conditioning=conditioning,
        sample=sample,
    )


def _refined(claim: Claim, conditioning: Conditioning) -> Claim:
    """`claim`, with its correction solved for in full if what an iteration has left of
    the gradient could exceed the tolerance. A fit magnifies that twice."""
    remainder = claim.point.residual + claim.jacobian.product(claim.correction)
    missed = conditioning.response * conditioning.level(remainder)
    wanted = conditioning.regular & (maxima(missed / claim.tolerance)[0] > 1)
    better = lambda: claim.correction + claim.jacobian.solve(-remainder, 0)[0]
    return claim._replace(correction=when(wanted, better, claim.correction))


def _is_steady(
    claim: Claim,
    conditioning: Conditioning,
    bound: Bound,
    corrected: Point,
    change: Scalar,
) -> Flag:
    """Whether the Jacobian's relative `change` over the correction does not matter, or
    more steps could not lessen it."""
    scale, residual = claim.scale, claim.point.residual
    left = ratio(corrected.residual, residual, conditioning.rows)
    relative = jnp.where(scale.size < jnp.inf, claim.tolerance / scale.size, 0)
    allowed, gain = maxima(relative, conditioning.response / scale.size)
    # The derivative is taken at the corrected point, and has the same tolerance. At a
    # multiple root there is none.
    steady = (change * left <= allowed) | (left > (1 - MAX_CHANGE) * FOLD)
    steady |= is_explained(corrected.residual, bound.rounding)
    if claim.minimises:
        # Beside the floor of a curved valley, a Hessian overstates its curvature.
        stuck = (left > 2 * FOLD) & (maxima(claim.correction / claim.tolerance)[0] <= 1)
        resolved = (change * gain <= MAX_CHANGE) | stuck
        steady &= resolved | is_explained(residual, bound.rounding)
    return steady


def _at_first_sight(
    claim: Claim,
    conditioning: Conditioning,
    error: Vector,
    corrected: Point,
    sample: Vector,
) -> tuple[Bound, Flag]:
    """The bound from one `sample` of the rounding, and whether it leaves no doubt."""
    scale, eps = claim.scale, claim.scale.eps
    level = conditioning.level(sample)
    # The entries of a field were solved for together, but each is rounded by itself.
    noise = level * conditioning.response * (scale.own_size / scale.unit)
    ratios = level * conditioning.response / scale.size, error / scale.size
    relative_noise, relative_error, tolerances = maxima(*ratios, error / claim.tolerance)
    located = tolerances <= 1

    clear = conditioning.regular
    clear &= is_negligible(relative_noise, MAX_NOISE, claim.jacobian.direct)
    # With heavy cancellation in one equation, that `level` says too much of the others.
    clear &= level <= near_rounding(eps)
    # Noise can excuse an error only if the solver can do no better.
    beyond_noise = is_negligible(relative_noise, relative_error, direct=False)
    clear &= located | ~claim.stalled | beyond_noise

    rounding = jnp.abs(sample) + eps * conditioning.rows
    flat = None
    if claim.minimises:
        flat = jnp.zeros_like(error, shape=(SAMPLES, error.size))
        flat = flat.at[0].set(conditioning.response)
    answer = select(corrected.merit < jnp.inf, corrected, claim.point)
    yes = jnp.array(True)
    bound = Bound(
        answer=answer,
        correction=claim.correction,
        rounding=rounding,
        noise=noise,
        determined=yes,
        located=located,
        isolated=yes,
        ran_away=~yes,
        flat=flat,
    )
    return bound, clear


def _surroundings(
    claim: Claim, rows: Vector, bound: Bound, error: Vector, corrected: Point
) -> _Surroundings:
    here = claim.point.residual
    if claim.linear:
        return _Surroundings(jnp.array(False), jnp.zeros((), here.dtype), jnp.array(True))
    step = REACH * jnp.maximum(claim.tolerance, error) * irregular(here)
    step = jnp.where(claim.scale.size < jnp.inf, step, 0)
    sides = jnp.array([1, -1], here.dtype)
    points = jax.lax.map(lambda side: claim.evaluate(side * step), sides)
    ahead, behind = jnp.unstack(points.residual)

    slope = jnp.abs(claim.jacobian.product(points.y[0] - claim.point.y))
    steep = slope > 2 * jnp.abs(here) + EXPLAINED * bound.rounding
    # Outside the domain on one side, the other decides.
    falls = jnp.fmax(jnp.abs(ahead), jnp.abs(behind)) < jnp.abs(here)
    # Over a long step, some of many equations fall by chance. But at a pole, of any
    # order, Newton's correction also leaves at least 1/e of the residual.
    falls &= ~(jnp.abs(corrected.residual) <= FOLD * jnp.abs(here))
    finite = jnp.isfinite(ahead + behind)
    even = jnp.where(finite, ahead + behind - 2 * here, 0)
    odd = jnp.where(finite, ahead - behind, 0)
    return _Surroundings(
        pole=~everywhere(~(steep & falls)),
        bend=ratio(even, odd, rows),
        crosses=dot(
            jnp.where(finite, ahead / rows, 0), jnp.where(finite, behind / rows, 0)
        )
        < 0,
    )


def _evidence(
    claim: Claim, conditioning: Conditioning, bound: Bound, corrected: Point
) -> Evidence:
    """For the derivative. The correction leaves as much error as it does residual."""
    before, after = map(conditioning.level, (claim.point.residual, corrected.residual))
    moved = ~everywhere(bound.answer.y == claim.point.y)
    share = jnp.where(moved & bound.isolated, jnp.fmin(after / before, 1), 1)
    regular = conditioning.regular & bound.isolated
    # An infinite response is how a singular matrix shows, whatever the backend.
    response = jnp.where(bound.isolated, conditioning.response, jnp.inf)
    error, scale = share * bound.correction, claim.scale
    tested = Conditioning(conditioning.rows, response, regular)
    return Evidence.of(
        error, bound.noise, scale.unit, scale.size, tested, linear=claim.linear
    )
