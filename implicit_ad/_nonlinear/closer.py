"""The error of a claim where rounding matters: ill-conditioned, noisy or singular.

If the Jacobian is singular to within rounding, the solutions are not isolated, and the
error is the distance from the set of them. That is Newton's correction by the
pseudo-inverse, provided that the rank is beyond doubt and that rounding explains the
residual which no step can remove.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._compile.trees import select, when
from .._core.vectors import (
    Count,
    Flag,
    Scalar,
    Vector,
    dots,
    everywhere,
    irregular,
    length,
    maxima,
    noise,
)
from .._linear.backend import near_rounding
from .._linear.conditioning import (
    MAX_NOISE,
    TWO_DIGITS,
    Conditioning,
    Deflation,
    Noise,
    Sampler,
    inverts,
    resolution,
    underflow,
)
from .._linear.probes import SAMPLES
from .accuracy import REACH
from .claims import EXPLAINED, Bound, Claim, is_explained, ratio
from .curved import vanishes_nearby
from .inexact import is_noise
from .multiple import flattens, is_a_blur

# At a multiple root the error is the multiplicity times what the Jacobian makes of it.
# A relative one this small leaves two digits all the same.
_SAFE = 2 * TWO_DIGITS / REACH


def look_closer(
    claim: Claim, conditioning: Conditioning, error: Vector, first: Bound
) -> Bound:
    """A better bound than the `first`, for a claim whose correction is about `error`."""
    jacobian, solve = claim.jacobian, claim.jacobian.solve
    if claim.minimises and not jacobian.direct:
        deflation = Deflation.of(jacobian, conditioning.response)
        solve = deflation.solve
        error += jnp.abs(deflation.missed(-claim.point.residual, claim.correction))
    sampler = functools.partial(claim.rounding, claim.point.y)
    found = Noise.sample(solve, None, sampler, claim.scale.size)
    claim = _with_sizes_for_zeros(claim, conditioning, found.largest)
    size = claim.scale.size
    (relative,) = maxima(found.largest / size)
    determined = conditioning.regular & (relative <= MAX_NOISE)
    if claim.fit:
        determined = inverts(jacobian, conditioning.response, size, determined)
    if not claim.linear:
        multiple = lambda: flattens(claim, TWO_DIGITS / relative * found.largest)
        determined &= ~when(determined & (relative > _SAFE), multiple, jnp.array(False))
    # A correction that is only noise would not improve the point.
    within = maxima(error / claim.tolerance)[0] <= 1
    before, after = claim.point.residual, first.answer.residual
    gains = ratio(after, before, conditioning.rows) < 1
    gains &= ~is_explained(before, found.rounding)
    located = _is_located(claim, error, relative)
    bound = first._replace(
        answer=select(within | gains | ~located, first.answer, claim.point),
        rounding=found.rounding,
        noise=found.largest,
        determined=determined,
        located=located,
    )
    on_a_set = functools.partial(_not_isolated, claim, sampler, conditioning.rows, bound)
    # A fit's Hessian has been rid of the part that would hide a curved set.
    if claim.linear or claim.fit or not claim.minimises:
        return when(~determined, lambda: on_a_set(None), bound)

    def again(last: tuple[Bound, Count]) -> tuple[Bound, Count]:
        curved = last[1] > 0
        found = on_a_set(curved)
        return select(curved & ~found.determined, last[0], found), last[1] + 1

    going = lambda last: ~last[0].determined & (last[1] < 2)
    return jax.lax.while_loop(going, again, (bound, jnp.int32(0)))[0]


def _with_sizes_for_zeros(
    claim: Claim, conditioning: Conditioning, noise: Vector
) -> Claim:
    """`claim`, where an unknown whose guess gave it no size has one of at least one.

    A root may pass through zero, where the terms of its equation cancel.
    """
    scale = claim.scale
    # Noise that comes from an ill-conditioned Jacobian gets no such excuse.
    conditioned = maxima(conditioning.response / scale.size)[0] <= scale.eps**-0.25
    zero = scale.sizeless & conditioned & (jnp.abs(claim.start) <= REACH * jnp.abs(noise))
    size = jnp.where(zero, jnp.maximum(scale.size, 1), scale.size)
    return claim._replace(scale=dataclasses.replace(scale, size=size))


def _is_located(claim: Claim, error: Vector, relative_noise: Scalar) -> Flag:
    floor = jnp.minimum(EXPLAINED * relative_noise, _SAFE) * claim.scale.size
    return maxima(error / jnp.fmax(claim.tolerance, floor))[0] <= 1


def _not_isolated(
    claim: Claim, sampler: Sampler, rows: Vector, bound: Bound, curved: Flag | None
) -> Bound:
    """If the set is to be `curved`, every direction that leaves under half the digits is
    tried as one along it."""
    point, jacobian, scale = claim.point, claim.jacobian, claim.scale
    half_the_digits = scale.eps**-0.5 / EXPLAINED
    excess: Any = 1 if curved is None else jnp.where(curved, half_the_digits, 1)
    solve = jacobian.truncated(jnp.asarray(excess, rows.dtype))
    travelled = point.y - claim.start
    # Only where rounding blurs a fourfold root by two digits can that pass for a set.
    blurs = scale.eps**0.25 > TWO_DIGITS and not (claim.minimises or claim.linear)
    # A minimiser needs some directions along the set, and an iteration one across it.
    count = SAMPLES if claim.minimises else int(blurs or not jacobian.pins)

    def step(i: Any) -> Vector:
        return jnp.where(i == 1, travelled, scale.unit * noise(point.y, 8 + i))

    def job(last: Vector, i: Array) -> tuple[Vector, Vector]:
        """The correction, and then each step without its part along the set."""
        b = jnp.where(i == 0, -point.residual, jacobian.product(step(i)))
        rtol = jnp.zeros((), b.dtype)
        if not jacobian.pins:
            # Last, a residual as large as the rounding. An iteration needs one that has a
            # solution, as its own last result does.
            most, size = maxima(bound.rounding, last)
            b = jnp.where(i == count + 2, most / size * last, b)
            rtol = jnp.where(i == count + 2, resolution(b), rtol)
        x, _ = solve(b, rtol)
        return x, x

    jobs = jnp.arange(count + 2 + (not jacobian.pins), dtype=jnp.int32)
    solutions = jax.lax.scan(job, travelled, jobs)[1]
    correction, needed = solutions[0], solutions[1]
    if jacobian.pins:
        found = Noise.sample(solve, jacobian.product, sampler, scale.size)
        # Most of a gradient's rounding may lie where a step could remove it, and explains
        # nothing. Other equations may also differ by the rounding of their own data.
        gradient = claim.minimises & (scale.size < jnp.inf)
        share = jnp.where(gradient, scale.eps**0.5, 1).astype(correction.dtype)
        irreducible = jnp.maximum(found.irreducible, share * bound.rounding)
        shares = found.irreducible
        largest = found.largest
    else:
        irreducible = shares = bound.rounding
        largest = solutions[-1]
    (relative,) = maxima(largest / scale.size)
    remainder = point.residual + jacobian.product(correction)

    # Singular values that fall steadily to rounding have no rank, and leave much noise.
    determined = relative <= scale.eps**0.5
    determined &= ~_has_decayed(claim, bound.rounding)
    consistent = is_explained(remainder, irreducible)
    if blurs:
        along, due = step(2) - solutions[2], determined & consistent
        determined &= ~is_a_blur(claim, solve, along, bound.rounding, due)
    located = consistent & _is_located(claim, jnp.abs(correction), relative)
    if claim.inexact:
        hidden = _is_hidden(claim, rows, bound.rounding) & (claim.minimises | determined)
        determined, located = determined | hidden, located | hidden

    corrected = claim.evaluate(correction if claim.polishes else 0 * correction)
    improves = (corrected.merit < jnp.inf) & (
        maxima(correction / claim.tolerance)[0] <= 1
    )
    flat = None
    if claim.minimises:
        probes = slice(2, count + 2)
        directions = jax.vmap(step)(jobs[probes]) - solutions[probes]
        flat = _if_flat(claim, directions, rows)
    if curved is not None:
        vanishes = lambda: vanishes_nearby(claim, directions, correction, largest)
        plausible, certain = when(curved & determined, vanishes, (jnp.array(True),) * 2)
        # Where it is only plausible, a nearer point will tell.
        determined, located = determined & plausible, located & certain
    return bound._replace(
        answer=select(improves | ~located, corrected, point),
        correction=correction,
        noise=largest,
        determined=determined & (consistent | located),
        located=located,
        isolated=jnp.array(False),
        ran_away=consistent & _has_run_away(claim, needed, bound.rounding, shares),
        flat=flat,
    )


def _if_flat(claim: Claim, directions: Array, rows: Vector) -> Array:
    """Each direction, or zeros if the residual changes along it by more than rounding."""
    scale = claim.scale

    def tested(direction: Vector) -> Vector:
        direction = jnp.where(scale.size < jnp.inf, direction, 0)
        change = claim.jacobian.product(direction)
        slope, size = maxima(change / rows, direction / scale.unit)
        return jnp.where(slope <= near_rounding(scale.eps) * size, direction, 0)

    return jax.lax.map(tested, directions)


def _has_decayed(claim: Claim, rounding: Vector) -> Flag:
    """Whether an equation is zero only because it has underflowed or saturated.

    It has no slope, and stays within its rounding on some side while the unknowns change
    in their second digit. A double root rises, and a hinge's zero has no rounding.
    """
    point, size = claim.point, claim.scale.size
    step = (
        TWO_DIGITS * jnp.where(size < jnp.inf, size, claim.scale.unit) * irregular(size)
    )
    level = jnp.abs(claim.jacobian.product(step)) <= TWO_DIGITS * EXPLAINED * rounding
    sides = jnp.array([1, -1], step.dtype)
    beside = jax.lax.map(lambda side: claim.evaluate(side * step).residual, sides)
    stays = (jnp.abs(beside - point.residual[None]) <= rounding[None]).any(axis=0)
    rounded = rounding > 2 * underflow(rounding)
    return ~everywhere(~(level & stays & rounded))


def _has_run_away(
    claim: Claim, needed: Vector, rounding: Vector, irreducible: Vector
) -> Flag:
    """Whether rounding has grown since the start, by a drift along the set of solutions.

    Contradictory equations and objectives with no floor drive a solver along a flat
    direction, until the rounding of large numbers hides what is wrong.
    """
    size, travelled = claim.scale.size, claim.point.y - claim.start
    reach = jnp.abs(claim.start) + jnp.abs(needed)
    # No single entry, which may have stayed behind, must outweigh the rest.
    drift, reach = (jnp.minimum(x / size, 1) for x in (abs(travelled - needed), reach))
    drifted = length(drift * drift) > length(drift * reach)
    first = claim.rounding(claim.start, jnp.int32(1))
    # The equations that could contradict each other are those that count.
    shares = jnp.where(rounding > 2 * underflow(rounding), irreducible / rounding, 0)
    then, now = dots((shares, jnp.abs(first) / rounding), (shares, jnp.ones_like(shares)))
    return drifted & (EXPLAINED * then < now)


def _is_hidden(claim: Claim, rows: Vector, rounding: Vector) -> Flag:
    """Whether the solver has stalled on a residual that an inner solve's noise hides."""
    scale = claim.scale
    most = scale.noise_level / 10 * claim.jacobian.row_norms(scale.own_size)
    stuck = claim.stalled & everywhere(jnp.abs(claim.point.residual) <= most)
    # There is no correction to follow. Over such steps the smooth part still cancels.
    step = scale.noise_level**0.5 * scale.own_size * irregular(rows)
    step = jnp.where(scale.size < jnp.inf, step, 0)
    return when(stuck, lambda: is_noise(claim, step, rows, rounding), jnp.array(False))
