"""Finishing the entries of a long array that are far smaller than its largest.

The test of success measures them all against that largest, and an iterative solver sees
only the largest residuals. So a small sample of a batch, or the tail of a field, may pass
with no correct digit. An equation's rounding error tells how large its own terms are. If
they are small, it is solved until its residual is small beside them too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._compile.devices import place_in_span
from .._compile.trees import select, when
from .._compile.unstable import unvmap_any
from .._core.tolerance import Tolerance
from .._core.vectors import Count, Flag, Scalar, Vector, maxima, zeros_after
from .._linear.backend import ROUGH
from .._linear.conditioning import SAMPLES
from .accuracy import ZERO
from .claims import EXPLAINED, Claim, Point
from .verify import Verdict


class Finished(NamedTuple):
    """The `answer`, and whether its small entries are `accurate`."""

    answer: Point
    accurate: Flag


class _Round(NamedTuple):
    """Of the residuals that are too large, over their rows' norms.

    Attributes:
        worst: The largest, or zero.
        excused: They all belong to unknowns that may count as zero.
    """

    answer: Point
    worst: Scalar
    excused: Flag
    count: Count
    going: Flag


def finish(
    claim: Claim,
    verdict: Verdict,
    tolerance: Tolerance,
    negligible: Vector,
    rounding: Callable[[Vector, Count], Vector],
) -> Finished:
    """The answer of a `verdict` that is a success, after any corrections that it needs.

    Args:
        negligible: Below this an unknown counts as zero, if corrections get no further.
        rounding: As `claim.rounding`, but each unknown is rounded by its own magnitude.
    """
    scale, bound = claim.scale, verdict.bound
    rows, response, _ = verdict.conditioning
    # A residual that lines up with the inverse does this much more than a random one.
    alignment = (rows.size * place_in_span()[1]) ** 0.5
    gain = jnp.where(bound.isolated, alignment * jnp.abs(response) / scale.unit, 0)
    gain = jnp.fmax(gain, 1)

    def worst_of(point: Point, sample: Vector, floor: Any = ZERO) -> Scalar:
        terms = jnp.maximum(jnp.abs(sample) / scale.eps, floor * rows)
        allowed = (tolerance.rtol * terms + tolerance.atol / scale.unit * rows) / gain
        # Of so many equations, some have samples that are all far too small.
        allowed = jnp.maximum(allowed, EXPLAINED**2 * jnp.abs(sample))
        unmet = (terms < ROUGH * rows) & ~(jnp.abs(point.residual) <= allowed)
        return maxima(jnp.where(unmet, point.residual / rows, 0))[0]

    def correct(last: _Round) -> _Round:
        point = last.answer

        def add(i: Count, most: Vector) -> Vector:
            sample = rounding(point.y, SAMPLES * last.count + i)
            return jnp.maximum(most, jnp.abs(sample))

        first, count = np.int32(0), np.int32(SAMPLES)
        sample = jax.lax.fori_loop(first, count, add, zeros_after(rows))
        worst = worst_of(point, sample)
        excused = worst_of(point, sample, negligible / scale.unit + ZERO) == 0
        going = last.going & bound.isolated & (worst > 0) & (worst < last.worst / 2)

        def corrected() -> Point:
            # A larger residual is good enough as it is, and would hide these.
            b = jnp.where(jnp.abs(point.residual / rows) <= worst, -point.residual, 0)
            step, _ = claim.jacobian.solve(b, ROUGH**2)
            return claim.evaluate(point.y - claim.point.y + step)

        new = when(going, corrected, point)
        going &= new.merit < jnp.inf
        worst, excused = select(last.going, (worst, excused), (last.worst, last.excused))
        return _Round(select(going, new, point), worst, excused, last.count + 1, going)

    doubtful = verdict.ok & (worst_of(bound.answer, verdict.sample) > 0)
    worst = jnp.where(doubtful, jnp.inf, 0).astype(rows.dtype)
    start = _Round(bound.answer, worst, ~doubtful, jnp.int32(0), doubtful)
    end = jax.lax.while_loop(lambda state: unvmap_any(state.going), correct, start)
    # The verdict holds only within the error that it allowed.
    reach = jnp.maximum(claim.tolerance, EXPLAINED * jnp.abs(bound.noise))
    near = maxima((end.answer.y - bound.answer.y) / reach)[0] <= 1
    return Finished(end.answer, end.excused & near)
