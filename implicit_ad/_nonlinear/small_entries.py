"""Finishing the entries of a long array that are far smaller than its largest.

The test of success measures them all against that largest, and an iterative solver sees
only the largest residuals. So a small sample of a batch, or the tail of a field, may pass
with no correct digit. An equation's rounding error tells how large its own terms are. If
they are small, it is solved until its residual is small beside them too.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._compile.trees import select, when
from .._compile.unstable import unvmap_any
from .._core.tolerance import Tolerance
from .._core.vectors import Count, Flag, Scalar, Vector, maxima
from .._linear.backend import ROUGH
from .._linear.conditioning import spread
from .._linear.probes import SAMPLES
from .accuracy import ZERO
from .claims import EXPLAINED, Claim, Point
from .verify import Verdict


class _Sampling(NamedTuple):
    """`largest` is that of the rounding's samples `taken`. `worst` follows from it."""

    largest: Vector
    worst: Scalar
    taken: Count


class _Round(NamedTuple):
    """`worst` is the residual that the last correction was aimed at."""

    answer: Point
    worst: Scalar
    accurate: Flag
    going: Flag


def finish(
    claim: Claim, verdict: Verdict, tolerance: Tolerance, zero: Scalar
) -> tuple[Point, Flag]:
    """The answer of a success, corrected if need be, and whether it is then accurate.

    Where corrections fail, an entry is also excused within `zero` times its guess.
    """
    scale, bound = claim.scale, verdict.bound
    rows, response, _ = verdict.conditioning

    def worst_of(point: Point, sample: Vector, floor: Any = ZERO) -> Scalar:
        """The largest residual that is too large, over its row's norm, or zero."""
        gain = jnp.where(bound.isolated, spread(rows) * jnp.abs(response) / scale.unit, 0)
        terms = jnp.maximum(sample / scale.eps, floor * rows)
        allowed = tolerance.rtol * terms + tolerance.atol / scale.unit * rows
        # Of so many equations, some have samples that are all far too small.
        allowed = jnp.maximum(allowed / jnp.fmax(gain, 1), EXPLAINED**2 * sample)
        unmet = (terms < ROUGH * rows) & ~(jnp.abs(point.residual) <= allowed)
        return maxima(jnp.where(unmet, point.residual / rows, 0))[0]

    def sampled(point: Point, largest: Vector, wanted: Flag) -> _Sampling:
        """More samples, for as long as chance could be why some terms look small."""

        def add(last: _Sampling) -> _Sampling:
            sample = claim.rounding(point.y, -1 - last.taken)
            largest = jnp.maximum(last.largest, jnp.abs(sample))
            return _Sampling(largest, worst_of(point, largest), last.taken + 1)

        more = lambda s: unvmap_any(wanted & (s.worst > 0) & (s.taken < SAMPLES))
        start = _Sampling(largest, worst_of(point, largest), jnp.int32(0))
        return jax.lax.while_loop(more, add, start)

    def advance(last: _Round) -> _Round:
        point, untouched = last.answer, last.worst == jnp.inf
        known = jnp.where(untouched, jnp.abs(verdict.sample), 0)
        sample, worst, _ = sampled(point, known, last.going)
        floor = ZERO + zero * jnp.abs(claim.start) / scale.unit
        accurate = jnp.where(
            last.going, worst_of(point, sample, floor) == 0, last.accurate
        )
        going = last.going & bound.isolated & (worst > 0) & (worst < last.worst / 2)

        def corrected() -> Point:
            # A larger residual is good enough as it is, and would hide these.
            b = jnp.where(jnp.abs(point.residual / rows) <= worst, -point.residual, 0)
            step, _ = claim.jacobian.solve(b, ROUGH**2)
            return claim.evaluate(point.y - claim.point.y + step)

        return _Round(when(going, corrected, point), worst, accurate, going)

    start = _Round(bound.answer, jnp.array(jnp.inf, rows.dtype), ~verdict.ok, verdict.ok)
    end = jax.lax.while_loop(lambda state: unvmap_any(state.going), advance, start)
    # The verdict holds only within the error that it allowed.
    reach = jnp.maximum(claim.tolerance, EXPLAINED * jnp.abs(bound.noise))
    near = maxima((end.answer.y - bound.answer.y) / reach)[0] <= 1
    finite = end.answer.merit < jnp.inf
    return select(finite, end.answer, bound.answer), end.accurate & near & finite
