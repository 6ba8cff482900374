"""The one test of success, whatever the solver claims.

By unknown: the Newton correction, which estimates the error, must be within the tolerance.
That also holds beside a pole, so the residual must rise a few tolerances away. And it
cannot hold at a singular root or below the noise of `fn`. So where there is doubt, by
equation: each must be small beside its variation over a small relative change in `y`,
which is its backward error (Oettli and Prager, 1964).

Like a solver, the test asks for one evaluation at a time.
"""

import dataclasses
import enum
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._compile.trees import select
from .._core.noise import irregular, noise
from .._core.vectors import Flag, Scalar, Vector, dot, maxima
from .._linear.regularity import PLATEAU_IN_EPS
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


class Probe(enum.IntEnum):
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


class Check(eqx.Module):
    """What the probes have shown so far.

    Attributes:
        probe: The one that is out.
        variation: The largest change in each equation.
        backward: The largest ratio of an equation to that.
        hidden: The residual that rounding could hide.
        rises: The residual is no smaller nearby.
        crosses: It changes its sign along the correction.
        plateau: It is zero, and stays so over many rounding errors.
        edge: The fractions of the way to the origin at which the equations that are flat
            at `y` are still zero and no longer are, and their size at the origin.
        decayed: They are zero only because they have underflowed or saturated.
    """

    claim: Claim
    probe: Int[Array, ""]
    variation: Vector
    backward: Scalar
    hidden: Scalar
    rises: Flag
    crosses: Flag
    plateau: Flag
    edge: tuple[Scalar, Scalar, Scalar]
    decayed: Flag
    descent: Descent | None

    @classmethod
    def empty(cls, problem: Problem, y: Vector) -> "Check":
        zeros, zero, no = jnp.zeros_like(y), jnp.zeros((), y.dtype), jnp.array(False)
        free = None if problem.box is None or not problem.minimises else zeros > 0
        claim = Claim(zeros, zeros, zeros, zeros, free, zero, zero, zero, no, no, no)
        descent = Descent.start(y) if problem.minimises else None
        found = zero, zero, no, no, no, (zero, zero, zero), no
        return cls(claim, jnp.int32(Probe.over), zeros, *found, descent)


def begin(
    problem: Problem,
    check: Check,
    at: Evaluation,
    slack: float,
    stalled: Flag,
    settled: Flag,
) -> tuple[Check, Request]:
    """The check of the point of `at`, whose error may be `slack` times the tolerance."""
    free = None if at.held is None else at.free
    size = jnp.broadcast_to(at.scale.own_size, at.y.shape)
    vectors = at.y, jnp.where(at.free, at.residual, 0), at.correction, size
    measures = at.merit, at.residual_norm, at.error.accept / slack, at.error.noise <= 1
    claim = Claim(*vectors, free, *measures, stalled, settled)
    ulps = PLATEAU_IN_EPS * problem.layout.eps * size
    reach = jnp.where(at.residual_norm == 0, ulps, REACH * slack * at.scale.accept_tol)
    check = dataclasses.replace(check, claim=claim, probe=jnp.int32(Probe.nearby))
    return check, Request.at(
        _moved(problem, claim, reach * irregular(at.y)), gradient=True
    )


def receive(problem: Problem, check: Check, at: Evaluation) -> tuple[Check, Request]:
    """The check after one more probe, and the next."""
    claim, k, accuracy = check.claim, check.probe, problem.accuracy
    free = True if claim.free is None else claim.free
    here, there = claim.residual, jnp.where(free, at.residual, 0)
    change = jnp.where(jnp.isfinite(there), jnp.abs(there - here), 0)
    variation = jnp.maximum(jnp.where(k > Probe.variation, check.variation, 0), change)
    variation = jnp.where(k < Probe.beyond, variation, check.variation)
    limits = jnp.finfo(here.dtype)
    flat = (here == 0) & (variation < limits.tiny / limits.eps) & free
    backward, largest, any_flat, emerged, norm = maxima(
        jnp.where(here == 0, 0, here / variation),
        variation,
        flat.astype(here.dtype),
        jnp.where(flat, change, 0),
        there,
    )
    weights = jnp.where(variation > 0, 1 / variation, 0)
    crosses = dot(here * weights, there * weights) < 0

    first, (zero, nonzero, far) = k == Probe.nearby, check.edge
    rises = jnp.where(first, norm >= claim.residual_norm, check.rises)
    middle, found = (zero + nonzero) / 2, emerged > 0
    bisected = jnp.where(found, zero, middle), jnp.where(found, middle, nonzero), far
    edge = select(k == Probe.inner, (0 * zero, 0 * zero + 1, emerged), bisected)
    doubt = (claim.error > 1) | ~rises | (any_flat > 0) | (claim.residual_norm == 0)
    if accuracy.has_fields:
        doubt |= ~claim.settled & (_CANCELLATION * accuracy.tolerance.rtol < 1)
    skip = (first & ~doubt) | ((k == Probe.beyond) & (any_flat == 0))
    skip |= (k == Probe.inner) & ~found
    probe = jnp.where(skip | (k >= Probe.past_edge), int(Probe.descent), k + 1)
    request = Request.at(_point(problem, claim, probe, edge), gradient=True)

    descent = check.descent
    if descent is None:
        probe = jnp.where(probe == Probe.descent, int(Probe.over), probe)
    else:
        descent, step, over = descent.receive(problem, claim, at, k < Probe.descent)
        request = select(probe == Probe.descent, step, request)
        probe = jnp.where(over, int(Probe.over), probe)
    return Check(
        claim,
        probe,
        variation,
        backward,
        largest * (problem.layout.eps / accuracy.noise_level),
        rises,
        jnp.where(k == Probe.beyond, crosses, check.crosses),
        jnp.where(first, (norm == 0) & (claim.residual_norm == 0), check.plateau),
        edge,
        jnp.where(k == Probe.past_edge, emerged < _FAINT * far, check.decayed & ~first),
        descent,
    ), request


def _point(problem: Problem, claim: Claim, k: Array, edge: tuple) -> Vector:
    y, h = claim.y, problem.accuracy.noise_level
    # The signs come in opposite pairs, so each unknown is moved both ways.
    signs = jnp.where((noise(y, (k + 1) // 2) > 0) == (k % 2 == 0), h, -h)
    varied = _moved(problem, claim, signs * jnp.abs(noise(y, k + 2)) * claim.size)
    zero, nonzero, _ = edge
    t = jnp.where(
        k == Probe.past_edge, nonzero + _PAST_EDGE * (1 - nonzero), (zero + nonzero) / 2
    )
    inner = jnp.clip(y / 1024, -0.5, 0.5)
    inward = jnp.where(k == Probe.inner, inner, y + t * (inner - y))
    point = jnp.where(k == Probe.beyond, y + REACH * claim.correction, inward)
    return jnp.where(k < Probe.beyond, varied, problem.clip(point))


def _moved(problem: Problem, claim: Claim, step: Vector) -> Vector:
    step = step if claim.free is None else jnp.where(claim.free, step, 0)
    return claim.y + step if problem.box is None else problem.box.inward(claim.y, step)


class Verdict(eqx.Module):
    """The outcome of a check.

    Attributes:
        ok: The point is a solution.
        uneven: It would be, but that some of a field's entries need their own tolerance.
        ran_away: It lies so far out that rounding hides a residual like the first. That is
            where equations that contradict each other lead, and objectives with no floor.
    """

    ok: Flag
    uneven: Flag
    ran_away: Flag


def verdict(problem: Problem, check: Check, first_residual: Scalar) -> Verdict:
    claim, accuracy = check.claim, problem.accuracy
    eps, h, rtol = problem.layout.eps, accuracy.noise_level, accuracy.tolerance.rtol
    singular, noisy = claim.error == jnp.inf, claim.stalled & claim.near
    # Where there is no correction to go by, `y` may move by the tolerance instead.
    limit = jnp.where(singular, jnp.minimum(rtol / h, _MAX_BACKWARD), 0)
    limit = jnp.maximum(
        limit, jnp.where(singular | noisy, _DOUBLE_ROUNDING * eps / h**2, 0)
    )
    limit = jnp.maximum(limit, _SIMPLE_ROUNDING * eps / h)
    if problem.minimises:
        # An objective that no step lowers vouches for a gradient within its noise.
        limit = jnp.where(claim.stalled, _MAX_BACKWARD, limit)
    located = (claim.error <= 1) & check.rises & (claim.residual_norm > 0)
    located |= noisy & check.crosses & (claim.error > 1)
    ok = (located | (check.backward <= limit)) & ~check.decayed & (claim.merit < jnp.inf)
    if check.descent is not None:
        ok &= ~check.descent.falls & (claim.residual_norm < jnp.inf)
    grown = maxima(claim.y)[0] > 10 * accuracy.largest_guess
    located |= claim.near & (claim.residual_norm > 0)
    ran_away = ok & ~located & grown & (check.hidden > 10 * h * first_residual)
    uneven = jnp.array(False)
    if accuracy.has_fields:
        allowed = jnp.where(_CANCELLATION * rtol < 1, _CANCELLATION * rtol / h, jnp.inf)
        uneven = ok & ~claim.settled & (check.backward > allowed)
    return Verdict(ok & ~ran_away & ~uneven, uneven, ran_away)
