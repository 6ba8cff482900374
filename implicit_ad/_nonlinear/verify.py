"""The one test of success, whatever the solver claims. It asks for one probe at a time.

By unknown: the Newton correction, which estimates the error, must be within the
tolerance. That also holds beside a pole, so the residual must rise a few tolerances away.
And it cannot hold at a singular root or below the noise of `fn`. So where there is doubt,
by equation: each must be small beside its variation over a small relative change in `y`,
which is its backward error (Oettli and Prager, 1964).
"""

import enum
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from .._compile.trees import select
from .._core.vectors import Count, Flag, Scalar, Vector, dot, irregular, maxima, noise
from .._linear.regularity import FAR_IN_EPS, NEAR_IN_EPS, is_plateau
from .accuracy import REACH
from .evaluation import Evaluation, Request
from .problem import Problem
from .saddles import Descent

# The rounding errors that an equation may hold at a simple and at a double root.
_SIMPLE_ROUNDING, _DOUBLE_ROUNDING = 40, 4
# No backward error above this fraction of the probes' own length is taken for small.
_MAX_BACKWARD = 0.1
# The least of many equations' variations falls short of its terms by up to this factor.
_CANCELLATION = 100
# A function that is truly flat, like a hinge, leaves zero as a power of at most three.
_PAST_EDGE, _FAINT = 0.01, 1e-7


class _Probe(enum.IntEnum):
    """The probes in their order. A stage's are numbered from it up to the next."""

    nearby = 0
    variation = 1
    beyond = 5
    inner = 6
    bisection = 7
    past_edge = 47
    descent = 48
    over = 49


class Claim(eqx.Module):
    """A point to be judged.

    Attributes:
        error: The correction over the tolerance, or infinite if there is none.
        near: Noise could account for the correction.
        stalled: The solver can do no better.
        settled: Each entry has met its own tolerance, or never will.
    """

    y: Vector
    residual: Vector
    correction: Vector
    size: Vector
    free: Any
    merit: Scalar
    residual_norm: Scalar
    error: Scalar
    near: Flag
    stalled: Flag
    settled: Flag

    def restrict(self, v: Vector) -> Vector:
        return v if self.free is None else jnp.where(self.free, v, 0)

    def moved(self, problem: Problem, step: Vector) -> Vector:
        step, box = self.restrict(step), problem.box
        return self.y + step if box is None else box.inward(self.y, step)


class Check(eqx.Module):
    """What the probes have shown so far.

    Attributes:
        probe: The one that is out.
        variation: The largest change in each equation.
        backward: The largest ratio of an equation to that.
        hidden: The residual that rounding could hide.
        edge: The fractions of the way to the origin at which the equations that are flat
            at `y` are still zero and no longer are, and their size at the origin.
        decayed: They are zero only because they have underflowed or saturated.
        nearby: The size of the residual at the first probe.
        crosses: It changes its sign along the correction.
        plateau: It is zero, but only by rounding.
    """

    claim: Claim
    probe: Count
    variation: Vector
    backward: Scalar
    hidden: Scalar
    edge: tuple[Scalar, Scalar, Scalar]
    decayed: Flag
    nearby: Scalar
    crosses: Flag
    plateau: Flag
    descent: Descent | None

    @classmethod
    def empty(cls, problem: Problem, y: Vector) -> "Check":
        zeros, zero, no = jnp.zeros_like(y), jnp.zeros((), y.dtype), jnp.array(False)
        free = None if problem.box is None or not problem.minimises else zeros > 0
        claim = Claim(zeros, zeros, zeros, zeros, free, zero, zero, zero, no, no, no)
        descent = Descent.start(y) if problem.minimises else None
        found = zeros, zero, zero, (zero, zero, zero), no, zero, no, no
        return cls(claim, jnp.int32(_Probe.over), *found, descent)

    @property
    def is_over(self) -> Flag:
        return self.probe == _Probe.over


def begin(
    problem: Problem, old: Check, at: Evaluation, slack: float, stalled: Any, settled: Any
) -> tuple[Check, Request]:
    """The check of the point of `at`, whose error may be `slack` times the tolerance."""
    free = None if at.held is None else at.free
    size = jnp.broadcast_to(at.scale.own_size, at.y.shape)
    vectors = at.y, jnp.where(at.free, at.residual, 0), at.correction, size
    measures = at.merit, at.residual_norm, at.error.accept / slack, at.error.noise <= 1
    claim = Claim(*vectors, free, *measures, stalled, settled)
    ulps = FAR_IN_EPS * problem.layout.eps * size
    reach = jnp.where(at.residual_norm == 0, ulps, REACH * slack * at.scale.accept_tol)
    request = Request.at(claim.moved(problem, reach * irregular(at.y)), gradient=True)
    return replace(old, claim=claim, probe=jnp.int32(_Probe.nearby)), request


def receive(problem: Problem, check: Check, at: Evaluation) -> tuple[Check, Request]:
    """The check after one more probe, and the next."""
    claim, k, accuracy = check.claim, check.probe, problem.accuracy
    here, there = claim.residual, claim.restrict(at.residual)
    change = jnp.where(jnp.isfinite(there), jnp.abs(there - here), 0)
    variation = jnp.maximum(jnp.where(k > _Probe.variation, check.variation, 0), change)
    variation = jnp.where(k < _Probe.beyond, variation, check.variation)
    flat = (here == 0) & (variation < jnp.finfo(here.dtype).tiny / problem.layout.eps)
    ratios, flats = jnp.where(here == 0, 0, here / variation), flat.astype(here.dtype)
    vectors = ratios, variation, claim.restrict(flats), flats * change, there
    backward, largest, any_flat, emerged, norm = maxima(*vectors)
    weights = jnp.where(here == 0, 0, 1 / jnp.maximum(variation, jnp.abs(here)))
    crosses = dot(here * weights, there * weights) < 0
    crosses = jnp.where(k == _Probe.beyond, crosses, check.crosses)

    first, (zero, nonzero, far) = k == _Probe.nearby, check.edge
    nearby, exact = jnp.where(first, norm, check.nearby), claim.residual_norm == 0
    plateau = exact & jnp.where(
        k == _Probe.beyond, is_plateau(norm, nearby), check.plateau
    )
    middle, found = (zero + nonzero) / 2, emerged > 0
    bisected = jnp.where(found, zero, middle), jnp.where(found, middle, nonzero), far
    edge = select(k == _Probe.inner, (0 * zero, 0 * zero + 1, emerged), bisected)
    decayed = jnp.where(k == _Probe.past_edge, emerged < _FAINT * far, check.decayed)
    doubt = (claim.error > 1) | ~(nearby >= claim.residual_norm) | (any_flat > 0) | exact
    if accuracy.has_fields:
        doubt |= ~claim.settled & (_CANCELLATION * accuracy.tolerance.rtol < 1)
    skip = (first & ~doubt) | ((k == _Probe.beyond) & (any_flat == 0))
    skip |= ((k == _Probe.inner) & ~found) | (k >= _Probe.past_edge)
    probe = jnp.where(skip, int(_Probe.descent), k + 1)
    request, over = Request.at(_point(problem, claim, probe, edge), gradient=True), skip
    if (descent := check.descent) is not None:
        descent, step, over = descent.receive(problem, claim, at, k < _Probe.descent)
        request = select(skip, step, request)
    hidden = largest * (problem.layout.eps / accuracy.noise_level)
    shown = variation, backward, hidden, edge, decayed & ~first, nearby, crosses, plateau
    probe = jnp.where(over, int(_Probe.over), probe)
    return Check(claim, probe, *shown, descent), request


def _point(problem: Problem, claim: Claim, k: Count, edge: tuple) -> Vector:
    y, h, (zero, nonzero, _) = claim.y, problem.accuracy.noise_level, edge
    # The signs come in opposite pairs, so each unknown is moved both ways.
    signs = jnp.where((noise(y, (k + 1) // 2) > 0) == (k % 2 == 0), h, -h)
    varied = claim.moved(problem, signs * jnp.abs(noise(y, k + 2)) * claim.size)
    past, inner = nonzero + _PAST_EDGE * (1 - nonzero), jnp.clip(y / 1024, -0.5, 0.5)
    t = jnp.where(k == _Probe.past_edge, past, (zero + nonzero) / 2)
    inward = jnp.where(k == _Probe.inner, inner, y + t * (inner - y))
    # An exact zero has no correction to follow, so that probe looks for a plateau.
    near = claim.moved(
        problem, NEAR_IN_EPS * problem.layout.eps * claim.size * irregular(y)
    )
    beyond = jnp.where(claim.residual_norm == 0, near, y + REACH * claim.correction)
    point = jnp.where(k == _Probe.beyond, beyond, inward)
    return jnp.where(k < _Probe.beyond, varied, problem.clip(point))


def verdict(problem: Problem, check: Check, first_residual: Scalar) -> tuple[Flag, ...]:
    """Whether the point is a solution, or is instead uneven, or has run away.

    It is uneven if some of a field's entries need their own tolerance. It has run away if
    rounding or the tolerance there hides a residual like the first: that is where
    equations that contradict each other lead, and objectives with no floor.
    """
    claim, accuracy, uneven = check.claim, problem.accuracy, jnp.array(False)
    eps, h, rtol = problem.layout.eps, accuracy.noise_level, accuracy.tolerance.rtol
    singular, noisy = claim.error == jnp.inf, claim.stalled & claim.near
    # Where there is no correction to go by, `y` may move by the tolerance instead.
    limit = jnp.where(singular, jnp.minimum(rtol / h, _MAX_BACKWARD), 0)
    rounding = jnp.where(singular | noisy, _DOUBLE_ROUNDING / h, _SIMPLE_ROUNDING)
    limit = jnp.maximum(limit, rounding * (eps / h))
    unreduced = singular & (claim.residual_norm > rtol**0.5 * first_residual)
    if not problem.backend.direct:
        # Iterations also fail on a regular matrix, whose condition magnifies that move.
        limit = jnp.where(unreduced, _SIMPLE_ROUNDING * (eps / h), limit)
    if problem.minimises:
        # An objective that no step lowers vouches for a gradient within its noise.
        limit = jnp.where(claim.stalled, _MAX_BACKWARD, limit)
    rises = check.nearby >= claim.residual_norm
    located = (claim.error <= 1) & rises & (claim.residual_norm > 0)
    located |= noisy & check.crosses & (claim.error > 1)
    ok = (located | (check.backward <= limit)) & ~check.decayed & (claim.merit < jnp.inf)
    if check.descent is not None:
        ok &= ~check.descent.falls & (claim.residual_norm < jnp.inf)
    grown = maxima(claim.y)[0] > 10 * accuracy.largest_guess
    located |= claim.near & (claim.residual_norm > 0)
    hidden = jnp.maximum(check.hidden, jnp.where(unreduced, claim.residual_norm, 0))
    ran_away = ok & ~located & grown & (hidden > 10 * h * first_residual)
    if accuracy.has_fields:
        allowed = jnp.where(_CANCELLATION * rtol < 1, _CANCELLATION * rtol / h, jnp.inf)
        uneven = ok & ~claim.settled & (check.backward > allowed)
    return ok & ~ran_away & ~uneven, uneven, ran_away
