"""Finding the first time in a step at which any of some functions crosses a boundary.

The step is sampled evenly. The search closes in on the first interval that holds a
crossing, or whose curvature could hide a pair of them. None of this is differentiated.
"""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._compile.devices import max_over_span, place_in_span, sum_over_span
from ..._compile.trees import select, take
from ..._core.vectors import Count, Flag, Scalar, anywhere, matmul
from ..segment import Segment

Values = Float[Array, " functions"]
Times = Float[Array, " times"]

INTERVALS = 8
# Each round gains at least three bits in two. Half of them may go to looking for pairs.
_MAX_ROUNDS = 256
# Sixth differences, scaled so that a function which alternates gives its amplitude.
_DIFFERENCES = np.diff(np.eye(INTERVALS + 1), 6, axis=0) / math.comb(6, 3)
# Crossings within this many rounding errors of the time are simultaneous.
_INSTANT = 64


class Samples(eqx.Module):
    """The functions at some times: each smooth `value`, the `zone` that it is in, and
    its `distance` from the nearest boundary."""

    value: Float[Array, "times functions"]
    zone: Array
    distance: Float[Array, "times functions"]


class Bracket(eqx.Module):
    """An interval with the `zone` at its start, and the `value` at its end. If any of
    `hit` holds, it is as short as can be, and those functions cross in it, `rising`
    or falling."""

    low: Scalar
    high: Scalar
    zone: Array
    value: Values
    hit: Bool[Array, " functions"]
    rising: Bool[Array, " functions"]


class _Search(eqx.Module):
    """The `times` to sample next. They are `even`, or else gathered round a secant's
    estimate of the root."""

    bracket: Bracket
    times: Times
    even: Flag
    more: Flag
    rounds: Count


def instant(t: Scalar) -> Scalar:
    eps = jnp.finfo(t.dtype).eps
    return _INSTANT * eps * (abs(t) + eps)


def even_times(low: Scalar, high: Scalar, intervals: int = INTERVALS) -> Times:
    fractions = jnp.arange(intervals + 1, dtype=low.dtype) / intervals
    return jnp.where(fractions < 1, low + fractions * (high - low), high)


def roughness(values: Array, floor: Values, rtol: Scalar) -> Scalar:
    """How far the samples are from resolving the functions, down to a `floor`. Up to one
    is enough. They only guide the search, so half the tolerance's digits will do."""
    tail = abs(matmul(jnp.asarray(_DIFFERENCES, values.dtype), values)).max(axis=0)
    ratio = tail / (jnp.sqrt(rtol).astype(tail.dtype) * abs(values).max(axis=0) + floor)
    return jnp.where(jnp.isfinite(ratio), ratio, 0).max().astype(rtol.dtype)


def first_crossing(
    sample: Callable[[Times], Samples],
    crosses: Callable[[Array, Array], Array],
    segment: Segment,
    samples: Samples,
    zone: Array,
    noise: Values,
    fresh: Any = False,
) -> Bracket:
    """The first change of zone for which `crosses(before, after)` holds.

    `samples` are those of the whole segment, which starts in `zone`. A function that
    stays within `noise` of its boundary makes no dip, nor does one that is `fresh` from a
    crossing make one at once.
    """
    length = abs(segment.t1 - segment.t0)
    shortest = jnp.finfo(length.dtype).eps ** 2 * length

    moves = samples.distance.max(axis=0) > noise

    def narrow(old: _Search, samples: Samples) -> _Search:
        # Two copies of the sampling may round to different sides, and lose a crossing.
        zones = jnp.concatenate([old.bracket.zone[None], samples.zone[1:]])
        zones = jax.lax.optimization_barrier(zones)
        hits = jax.vmap(crosses)(zones[:-1], zones[1:])
        bend = abs(jnp.diff(samples.value, 2, axis=0)).max(axis=0, keepdims=True)
        dips = may_reach(samples.distance, bend) & moves[None] & (zones[:-1] == zones[1:])
        dips &= ~((old.times[:-1] == segment.t0)[:, None] & jnp.reshape(fresh, (1, -1)))
        dips &= old.even & (2 * old.rounds < _MAX_ROUNDS)
        flagged = (hits | dips).any(axis=1)
        if place_in_span()[1] > 1:
            flagged = sum_over_span(flagged.astype(int)) > 0
        k = jnp.where(flagged.any(), jnp.argmax(flagged), INTERVALS - 1)
        low, (high, value) = take(old.times, k), take((old.times, samples.value), k + 1)
        middle = low + (high - low) / 2
        divisible = (middle != low) & (middle != high) & (abs(high - low) > shortest)
        # The widest interval that holds a crossing shows its sense above any rounding.
        rising = value > take(samples.value, k)
        rising = jnp.where(old.bracket.hit, old.bracket.rising, rising)
        inside = Bracket(low, high, take(zones, k), value, take(hits, k), rising)
        beyond = Bracket(high, segment.t1, take(zones, k + 1), value, inside.hit, rising)
        closer, found = flagged.any() & divisible, anywhere(inside.hit)
        bracket = select(closer | found, inside, beyond)
        more = (closer | (~found & (high != segment.t1))) & (old.rounds < _MAX_ROUNDS)
        missed = ~old.even & ((k == 0) | (k == INTERVALS - 1))
        gaps = take(samples.distance, k), take(samples.distance, k + 1)
        gathered = _round_the_root(inside, *gaps, length)
        # A function that has just crossed is near zero at the start, for another reason.
        even = ~found | missed | anywhere(take(dips, k)) | (gathered[1] == segment.t0)
        times = jnp.where(even, even_times(bracket.low, bracket.high), gathered)
        return _Search(bracket, times, even, more, old.rounds + 1)

    none = jnp.zeros_like(zone, bool)
    whole = Bracket(segment.t0, segment.t1, zone, noise, none, none)
    yes, times = jnp.array(True), even_times(segment.t0, segment.t1)
    start = _Search(whole, times, yes, yes, jnp.int32(0))
    again = lambda state: narrow(state, sample(state.times))
    return jax.lax.while_loop(lambda s: s.more, again, narrow(start, samples)).bracket


def _round_the_root(bracket: Bracket, first: Values, last: Values, step: Scalar) -> Times:
    """The ends, and times about the secant's root. A function that the `step` resolves
    departs from its secant by the bracket's share of that step."""
    width, eps = bracket.high - bracket.low, jnp.finfo(step.dtype).eps
    share = first / (first + last)
    share = jnp.where(bracket.hit, jnp.where(share >= 0, share, 0.5), 1).min()
    share = -max_over_span(-share)
    spread = abs(width) / step + 4 * eps * abs(bracket.high / width)
    ends = jnp.clip(share - spread, 0, 1), jnp.clip(share + spread, 0, 1)
    inner = bracket.low + width * even_times(*ends, INTERVALS - 2)
    inner = jnp.where((inner - bracket.high) * width < 0, inner, bracket.high)
    return jnp.concatenate([bracket.low[None], inner, bracket.high[None]])


def may_reach(distances: Array, bends: Array) -> Flag:
    """Whether a parabola through an interval's ends, at these `distances` from a
    boundary, reaches it if it has twice these second differences."""
    roots = jnp.sqrt(distances)
    return (roots[:-1] + roots[1:]) ** 2 < bends
