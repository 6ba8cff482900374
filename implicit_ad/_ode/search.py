"""Finding the first time in a step at which any of some functions crosses a boundary.

The step is sampled evenly. The search closes in on the first interval that holds a
crossing, or whose curvature could hide a pair of them. None of this is differentiated.
"""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._compile.trees import select, take
from .._core.vectors import Flag, Scalar, matmul
from .segment import Segment

Values = Float[Array, " functions"]

INTERVALS = 8
# Each round gains three bits. Half of them may go to looking for pairs.
_MAX_ROUNDS = 128
# Sixth differences, scaled so that a function which alternates gives its amplitude.
_DIFFERENCES = np.diff(np.eye(INTERVALS + 1), 6, axis=0) / math.comb(6, 3)


class Samples(eqx.Module):
    """The functions at even times: each smooth `value`, the `zone` that it is in, and
    its `distance` from the nearest boundary."""

    value: Float[Array, "times functions"]
    zone: Array
    distance: Float[Array, "times functions"]


class Bracket(eqx.Module):
    """An interval with the `zone` at its start, and the `value` at its end. If any of
    `hit` holds, it is as short as can be, and those functions cross in it."""

    low: Scalar
    high: Scalar
    zone: Array
    value: Values
    hit: Bool[Array, " functions"]


def even_times(low: Scalar, high: Scalar) -> Float[Array, " times"]:
    fractions = jnp.arange(INTERVALS + 1, dtype=low.dtype) / INTERVALS
    return jnp.where(fractions < 1, low + fractions * (high - low), high)


def roughness(values: Array, peak: Values, rtol: Scalar) -> Scalar:
    """How far the samples are from resolving the functions. Up to one is enough.

    They only guide the search, so half the tolerance's digits will do.
    """
    tail = abs(matmul(jnp.asarray(_DIFFERENCES, values.dtype), values)).max(axis=0)
    floor = float(jnp.finfo(rtol.dtype).eps) ** 0.5 * peak
    ratio = tail / (jnp.sqrt(rtol).astype(tail.dtype) * abs(values).max(axis=0) + floor)
    return jnp.where(jnp.isfinite(ratio), ratio, 0).max().astype(rtol.dtype)


def first_crossing(
    sample: Callable[[Array], Samples],
    crosses: Callable[[Array, Array], Array],
    segment: Segment,
    samples: Samples,
    zone: Array,
    noise: Values,
) -> Bracket:
    """The first change of zone for which `crosses(before, after)` holds.

    `samples` are those of the whole segment, which starts in `zone`. A distance below
    `noise` is that of a function which has just crossed.
    """
    shortest = jnp.finfo(segment.t0.dtype).eps ** 2 * abs(segment.t1 - segment.t0)

    def narrow(old: Bracket, samples: Samples, rounds: Int[Array, ""]) -> tuple:
        # Two copies of the sampling may round to different sides, and lose a crossing.
        zones = jax.lax.optimization_barrier(
            jnp.concatenate([old.zone[None], samples.zone[1:]])
        )
        hits = jax.vmap(crosses)(zones[:-1], zones[1:])
        dips = _may_dip(samples, noise) & (zones[:-1] == zones[1:])
        flagged = (hits | (dips & (2 * rounds < _MAX_ROUNDS))).any(axis=1)
        k = jnp.where(flagged.any(), jnp.argmax(flagged), INTERVALS - 1)
        times = even_times(old.low, old.high)
        low, high, value = take(times, k), take(times, k + 1), take(samples.value, k + 1)
        middle = low + (high - low) / 2
        divisible = (middle != low) & (middle != high) & (abs(high - low) > shortest)
        inside = Bracket(low, high, take(zones, k), value, take(hits, k))
        beyond = Bracket(high, segment.t1, take(zones, k + 1), value, inside.hit)
        closer = flagged.any() & divisible
        found = inside.hit.any()
        more = (closer | (~found & (high != segment.t1))) & (rounds < _MAX_ROUNDS)
        return select(closer | found, inside, beyond), more, rounds + 1

    def again(state: tuple) -> tuple:
        bracket, _, rounds = state
        return narrow(bracket, sample(even_times(bracket.low, bracket.high)), rounds)

    whole = Bracket(segment.t0, segment.t1, zone, noise, jnp.zeros_like(zone, bool))
    start = narrow(whole, samples, jnp.int32(0))
    return jax.lax.while_loop(lambda state: state[1], again, start)[0]


def _may_dip(samples: Samples, noise: Values) -> Flag:
    """Whether a parabola through an interval's ends reaches the boundary, if it bends
    twice as sharply as the samples do anywhere."""
    bend = abs(jnp.diff(samples.value, 2, axis=0)).max(axis=0)
    clear = samples.distance > noise[None]
    roots = jnp.sqrt(samples.distance)
    return ((roots[:-1] + roots[1:]) ** 2 < bend[None]) & clear[:-1] & clear[1:]
