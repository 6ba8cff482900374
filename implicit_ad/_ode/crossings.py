"""Finding where an event's condition crosses zero. None of this is differentiated."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._core.vectors import Flag, Scalar, Vector
from .events import Firing, FlatEvent
from .segment import Segment

Conditions = Float[Array, " events"]

# Looking inside a step finds a condition that crosses and comes back.
_SAMPLES = 8
_MAX_BISECTIONS = 128
# An event that fires twice within this many rounding errors of the time piles up.
_PILE_UP = 64


class Watch(eqx.Module):
    """Which side of zero each condition is on.

    A condition that has just fired is `fresh`: it is zero up to rounding, so its sign
    says nothing. It is then measured from its `offset`, and its slope gives its side.
    """

    side: Conditions
    fresh: Bool[Array, " events"]
    offset: Conditions
    last_fired: Conditions

    @classmethod
    def start(cls, events: tuple[FlatEvent, ...], t: Scalar, y: Vector) -> "Watch":
        g = _conditions(events, t, y)
        return cls(jnp.sign(g), g == 0, jnp.zeros_like(g), jnp.full_like(g, jnp.nan))


class Sighting(eqx.Module):
    """What one step shows: any firing, and the conditions up to it or to the end."""

    firing: Firing
    side: Conditions
    value: Conditions
    noise: Conditions


def _conditions(events: tuple[FlatEvent, ...], t: Scalar, y: Vector) -> Conditions:
    return jnp.stack([event.condition(t, y) for event in events])


def look(
    events: tuple[FlatEvent, ...],
    watch: Watch,
    segment: Segment,
    dtype: jnp.dtype,
    armed: Flag,
) -> Sighting:
    """The earliest crossing in `segment`, if `armed`."""
    g = lambda t: _conditions(events, t, segment(t, dtype)) - watch.offset
    span, eps = segment.t1 - segment.t0, float(jnp.finfo(dtype).eps)
    fractions = jnp.arange(_SAMPLES + 1, dtype=span.dtype) / _SAMPLES
    times = jnp.where(fractions < 1, segment.t0 + fractions * span, segment.t1)
    samples = jax.vmap(g)(times[1:])
    size = jnp.abs(samples).max(axis=0)

    _, slope = jax.jvp(g, (segment.t0,), (span,))
    leaving = watch.fresh & (jnp.abs(slope) > eps**0.5 * size)
    first = jnp.where(leaving, jnp.sign(slope), watch.side)[None]
    sides = jnp.where(watch.fresh[None] & (samples == 0), first, jnp.sign(samples))
    sides = jnp.concatenate([first, sides])
    directions = jnp.array([event.direction for event in events], span.dtype)

    def crossed(side: Conditions, value: Conditions) -> Bool[Array, " events"]:
        over = jnp.where(watch.fresh, side * value < 0, side * value <= 0)
        return over & (side != 0) & (side != directions)

    hits = jax.vmap(crossed)(sides[:-1], samples) & armed
    found, k = hits.any(), jnp.argmax(hits.any(axis=1))

    def bisect(bracket: tuple) -> tuple:
        low, high, hit, count = bracket
        middle = low + (high - low) / 2
        now = crossed(sides[k], g(middle)) & hits[k]
        pick = lambda a, b: jnp.where(now.any(), a, b)
        return pick(low, middle), pick(middle, high), pick(now, hit), count + 1

    def divisible(bracket: tuple) -> Flag:
        low, high, _, count = bracket
        middle = low + (high - low) / 2
        return found & (middle != low) & (middle != high) & (count < _MAX_BISECTIONS)

    bracket = times[k], times[k + 1], hits[k], 0
    _, t, hit, _ = jax.lax.while_loop(divisible, bisect, bracket)
    t = jnp.where(found, t, segment.t1)
    firing = Firing(jnp.where(found, jnp.argmax(hit), -1).astype(jnp.int32), t)
    return Sighting(firing, sides[jnp.where(found, k, -1)], g(t), 16 * eps * size)


def carry_on(
    events: tuple[FlatEvent, ...], watch: Watch, seen: Sighting, y: Vector
) -> tuple[Watch, Flag]:
    """The watch for the next step, which starts from `y`, and whether events pile up."""
    t, before = seen.firing.t, seen.value + watch.offset
    fired = jnp.arange(len(events), dtype=jnp.int32) == seen.firing.index
    after = _conditions(events, t, y)
    still_zero = jnp.abs(after) <= 2 * jnp.abs(before) + seen.noise
    moved = (jnp.abs(after - before) > seen.noise) & fired.any()
    fresh = jnp.where(fired, still_zero, watch.fresh & (seen.value == 0) & ~moved)
    # An event that was not touched keeps its side, so a tie fires in the next step.
    side = jnp.where(~fresh & (fired | moved), jnp.sign(after), seen.side)
    last_fired = jnp.where(fired, t, watch.last_fired)
    info = jnp.finfo(t.dtype)
    instant = _PILE_UP * info.eps * (abs(t) + info.eps)
    piled = (fired & (abs(t - watch.last_fired) <= instant)).any()
    return Watch(side, fresh, jnp.where(fresh, after, 0), last_fired), piled
