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

from .._compile.devices import place_in_span
from .._compile.trees import select, when
from .._compile.unstable import unvmap_any
from .._core.tolerance import Tolerance
from .._core.vectors import Count, Flag, Scalar, Vector, maxima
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
    """Each round samples the rounding, and every few correct the `answer`.

    Attributes:
        sample: The largest of those since the last correction.
        target: The worst residual before that correction.
    """

    answer: Point
    sample: Vector
    target: Scalar
    accurate: Flag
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

    def worst_of(point: Point, sample: Vector, floor: Any) -> Scalar:
        """The largest residual that is too large, over its row's norm, or zero."""
        terms = jnp.maximum(sample / scale.eps, floor * rows)
        allowed = (tolerance.rtol * terms + tolerance.atol / scale.unit * rows) / gain
        # Of so many equations, some have samples that are all far too small.
        allowed = jnp.maximum(allowed, EXPLAINED**2 * sample)
        unmet = (terms < ROUGH * rows) & ~(jnp.abs(point.residual) <= allowed)
        return maxima(jnp.where(unmet, point.residual / rows, 0))[0]

    def advance(last: _Round) -> _Round:
        point, count = last.answer, last.count + 1
        sample = jnp.maximum(last.sample, jnp.abs(rounding(point.y, count)))
        worst = worst_of(point, sample, ZERO)
        accurate = worst_of(point, sample, ZERO + negligible / scale.unit) == 0
        going = last.going & (worst > 0)
        due = going & (count % SAMPLES == 0)
        gaining = due & bound.isolated & (worst < last.target / 2)

        def corrected() -> Point:
            # A larger residual is good enough as it is, and would hide these.
            b = jnp.where(jnp.abs(point.residual / rows) <= worst, -point.residual, 0)
            step, _ = claim.jacobian.solve(b, ROUGH**2)
            return claim.evaluate(point.y - claim.point.y + step)

        new = when(gaining, corrected, point)
        moved = gaining & (new.merit < jnp.inf)
        return _Round(
            answer=select(moved, new, point),
            sample=jnp.where(moved, 0, sample),
            target=jnp.where(moved, worst, last.target),
            accurate=jnp.where(last.going, accurate, last.accurate),
            count=count,
            going=going & (moved | ~due),
        )

    sample, infinite = jnp.abs(verdict.sample), jnp.array(jnp.inf, rows.dtype)
    doubt = verdict.ok & (worst_of(bound.answer, sample, ZERO) > 0)
    start = _Round(bound.answer, sample, infinite, ~doubt, jnp.int32(0), doubt)
    end = jax.lax.while_loop(lambda state: unvmap_any(state.going), advance, start)
    # The verdict holds only within the error that it allowed.
    reach = jnp.maximum(claim.tolerance, EXPLAINED * jnp.abs(bound.noise))
    near = maxima((end.answer.y - bound.answer.y) / reach)[0] <= 1
    return Finished(end.answer, end.accurate & near)
