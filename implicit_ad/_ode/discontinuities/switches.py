"""Following a field's switches from step to step. None of this is differentiated.

A step is taken with frozen modes, and is cut where a mode no longer fits its argument.
A switch that keeps flipping within the tolerance of its boundary, as when the solution
slides along it, is released: it acts as it is written, and error control copes with it.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ..._compile.devices import max_over_span, place_in_span, sum_over_span
from ..._compile.trees import is_inexact, select, take, when
from ..._core.results import Code, first_failure
from ..._core.vectors import Count, Flag, Scalar, Vector, anywhere, noise
from ..equation import Equation
from ..norms import JITTER, SLACK
from ..segment import Segment
from .frozen import Keep, Modes, Switches
from .search import (
    INTERVALS,
    Samples,
    Times,
    Values,
    even_times,
    first_crossing,
    instant,
    roughness,
)

Mask = Bool[Array, " switches"]

# A switch may cross, come back and cross again by chance. It then slides.
_RETURNS = 3
# An error estimate may fall short by this factor in a step that passes a jump.
_SLIDING = 256


class Flip(eqx.Module):
    """What one step shows: which switch changes first, or -1, and when. Unless it is
    `rooted`, that time is the step's start, and is no root of the argument.

    Attributes:
        seen: The first time at which it was seen in its new mode.
        rate: How fast its argument changes.
        rising: Whether that goes up, as the solve goes on.
        peak: The largest size of each argument so far.
        blur: How far each argument is uncertain, by the tolerance and by rounding.
        away: Which were further than that from their boundary, before the flip.
        modes: Those after a step with no flip, in which some may be frozen again.
    """

    index: Count
    t: Scalar
    rooted: Flag
    seen: Scalar
    rate: Scalar
    rising: Flag
    peak: Values
    blur: Values
    away: Mask
    modes: Modes
    roughness: Scalar


class Change(eqx.Module):
    """The `modes` after a step, and each switch's count of `returns`. The flip was
    `abrupt` if the field jumped. Unless `code` is success, no derivative can follow."""

    modes: Modes
    returns: Int[Array, " switches"]
    abrupt: Flag
    code: Count


class SwitchState(eqx.Module):
    """The `peak` of each argument, and how often each switch has flipped since it was
    last clear of its boundary. That is -1 for one that is released for good. The
    `last` step ended where this one flipped, or it is -1."""

    peak: Values
    returns: Int[Array, " switches"]
    last: Count

    @classmethod
    def after(cls, flip: Flip, change: Change) -> "SwitchState":
        return cls(flip.peak, change.returns, jnp.where(flip.rooted, flip.index, -1))


@dataclasses.dataclass(frozen=True)
class Follower:
    """It has two copies of the field's constants, `moved` in random directions."""

    switches: Switches
    moved: tuple[list, list]

    @classmethod
    def of(cls, switches: Switches, equation: Equation) -> "Follower":
        read = set[Any]().union(*(site.reads for site in switches.sites))

        def moved(seed: int) -> list:
            size = lambda x: jnp.where(jnp.isfinite(x) & (x != 0), abs(x), 1)
            step = lambda x: jnp.finfo(x.dtype).eps ** 0.5 * size(x).astype(x.dtype)
            move = lambda i, x: x + step(x) * noise(x, 2 * i + 4 + seed)
            return [
                move(i, jnp.asarray(x)) if i in read and is_inexact(x) else x
                for i, x in enumerate(equation.fn.consts)
            ]

        return cls(switches, (moved(0), moved(1)))

    def start(self, t: Scalar) -> SwitchState:
        zeros = jnp.zeros(self.switches.size, t.dtype)
        return SwitchState(zeros, zeros.astype(jnp.int8), jnp.int32(-1))

    def look(
        self, state: SwitchState, equation: Equation, segment: Segment, armed: Flag
    ) -> Flip:
        """The earliest flip in `segment`. Unless `armed`, only one at its start."""
        rtol, span = equation.tolerance.rtol, abs(segment.t1 - segment.t0)
        modes, eps, times = (
            equation.modes,
            equation.eps,
            even_times(segment.t0, segment.t1),
        )
        assert modes is not None
        released = modes == self.switches.released
        signed = self.switches.each(lambda site: site.kind.signed)

        def read(times: Times) -> Any:
            at = lambda t: equation.read(t, segment(t, rtol.dtype))
            # A host function need not take a batch.
            in_turn = self.switches.findings.unread
            return jax.lax.map(at, times) if in_turn else jax.vmap(at)(times)

        def zoned(at: Any) -> Samples:
            stays = released[None] | (signed[None] & (at.mode == 0))
            return Samples(
                at.argument, jnp.where(stays, modes[None], at.mode), at.distance
            )

        def closer(times: Times) -> Samples:
            # Rounding may leave a switch that has just flipped on its old side.
            at, early = zoned(read(times)), abs(times - segment.t0) <= eps**0.5 * span
            lags = early[:, None] & (samples.zone[1] == modes)[None]
            return dataclasses.replace(at, zone=jnp.where(lags, modes[None], at.zone))

        readings = read(times)
        samples = zoned(readings)
        values = jnp.where(jnp.isfinite(samples.value), samples.value, 0)
        peak = jnp.maximum(state.peak, abs(values).max(axis=0))
        doubt = self._doubt(equation, segment, samples.value[0])
        rounding = JITTER**2 * eps * peak
        unclear = jnp.where(released, jnp.inf, jnp.where(doubt > 0, rounding, 0))
        found = first_crossing(closer, jnp.not_equal, segment, samples, modes, unclear)

        index, elapsed = _first(found.hit), abs(found.high - segment.t0)
        at_once = (found.low == segment.t0) & (index >= 0)
        x, gap = of_switch(values, index), of_switch(samples.distance[0], index)
        # An argument that leaves its boundary with no slope has no simple root. One that
        # has just crossed has a slope, however soon it comes back.
        curves = (abs(x[2] - x[0]) > 3 * abs(x[1] - x[0])) & (index != state.last)
        grazes = (gap == 0) & curves & (INTERVALS * elapsed <= span)
        near = INTERVALS * eps**0.5 * of_switch(peak, index)
        thrown = at_once & (~(gap <= near) | (x[1] == x[0]))
        flips = jnp.where(armed, index >= 0, at_once)
        t = jnp.where(at_once, segment.t0, jnp.where(flips, found.high, segment.t1))
        interval = jnp.minimum(INTERVALS * elapsed / span, INTERVALS - 1).astype(
            jnp.int32
        )
        passed = abs(times - segment.t0) <= abs(t - segment.t0)
        blur = SLACK * doubt + rounding
        left = released & (samples.distance[-1] > _SLIDING * doubt + rounding)
        floor = jnp.where(released, jnp.inf, eps**0.5 * state.peak + SLACK * doubt)
        return Flip(
            index=jnp.where(flips, index, -1),
            t=t,
            rooted=~(grazes | thrown),
            seen=found.high,
            rate=INTERVALS * abs(take(jnp.diff(x), interval)) / span,
            rising=of_switch(jnp.int32(found.rising), index) > 0,
            peak=peak,
            blur=blur,
            away=(passed[:, None] & (samples.distance > blur[None])).any(axis=0),
            modes=jnp.where(left, readings.mode[-1], modes),
            roughness=max_over_span(roughness(samples.value, floor, rtol)),
        )

    def _doubt(self, equation: Equation, segment: Segment, argument: Values) -> Values:
        """How far the error that is allowed in the state moves each `argument`."""
        if not any("y" in site.reads for site in self.switches.sites):
            return jnp.zeros_like(argument)
        y = segment(segment.t0, equation.tolerance.rtol.dtype)
        nearby = y + equation.tolerance.scale(y) * noise(y, 0)
        doubt = abs(equation.read(segment.t0, nearby).argument - argument)
        return jnp.where(jnp.isfinite(doubt), doubt, 0)

    def unchanged(self, state: SwitchState, flip: Flip) -> Change:
        """After a step that runs its length, with no restart."""
        modes = jnp.where(state.returns < 0, self.switches.released, flip.modes)
        returns = jnp.where(flip.away & (state.returns > 0), 0, state.returns)
        return Change(modes, returns, jnp.array(False), jnp.int32(0))

    def change(
        self,
        state: SwitchState,
        equation: Equation,
        segment: Segment,
        flip: Flip,
        y: Vector,
        crowded: Flag,
        measure: bool,
    ) -> Change:
        """After a flip, or after a reset or a jump that left the state `y`.

        If flips have `crowded` out the other steps, one that is too small to matter
        releases all the switches of its site for good. A jump is only known to be
        abrupt if it is released, or if it is to `measure` that.
        """
        switches, modes = self.switches, self._next_modes(equation, segment, flip, y)
        middle = segment.t0 + (flip.t - segment.t0) / 2
        halfway = equation.read(middle, segment(middle, y.dtype)).distance
        away = (flip.away | (halfway > flip.blur)) & (state.returns > 0)
        own = _numbers(switches.size) == flip.index
        returns = jnp.where(away, 0, state.returns) + own.astype(jnp.int8)
        slides = anywhere(returns >= _RETURNS)
        no = jnp.array(False)
        abrupt, small = no, no
        if measure or any("y" in site.reads for site in switches.sites):
            wanted = (flip.index >= 0) & (slides | crowded | measure)
            compare = lambda: _compare(equation, modes, segment, flip.t)
            abrupt, small = when(wanted, compare, (no, no))
        sites = switches.each(lambda x: switches.sites.index(x) if "y" in x.reads else -1)
        sites = sites.astype(jnp.int32)
        site = of_switch(jnp.asarray(sites), flip.index)
        drops = crowded & small & (site >= 0)
        for_good = (state.returns < 0) | (drops & (sites == site))
        modes = jnp.where(for_good | (returns >= _RETURNS), switches.released, modes)
        returns = jnp.where(for_good, -1, jnp.where(returns >= _RETURNS, 0, returns))
        code = first_failure(
            (slides & (abrupt | switches.findings.cusp), Code.switch_chatters),
            (drops, Code.derivative_max_steps),
        )
        return Change(modes, returns, abrupt, code)

    def _next_modes(
        self, equation: Equation, segment: Segment, flip: Flip, y: Vector
    ) -> Modes:
        """Those that share the flip's boundary go with it, and are read just past it,
        since rounding places each differently. Any other waits for its own root, unless
        its argument has jumped."""
        span, flips = segment.t1 - segment.t0, flip.index >= 0
        before = segment(flip.t, y.dtype)
        together, rounding = self._shared(equation, flip, before, abs(span))
        lead = jnp.fmin(
            of_switch(rounding, flip.index) / flip.rate / abs(span), equation.eps**0.5
        )
        t = jnp.where(flips, flip.seen + lead * span, flip.t)
        before = segment(t, y.dtype)
        margin = jnp.where(flips & together, -1, rounding)
        keep = Keep(equation.read(t, before).argument, margin)
        return equation.read(t, select(flips, before, y), keep).used

    def _shared(
        self, equation: Equation, flip: Flip, y: Vector, span: Scalar
    ) -> tuple[Mask, Values]:
        """Which switches are on the flip's boundary, and stay on it whatever moves, as
        two random directions show. Also the rounding error of each argument."""
        t, delta = equation.inside(flip.t), equation.eps**0.5
        sizes = abs(t) + span, abs(y) + equation.tolerance.scale(y)
        free = dataclasses.replace(equation, window=None)
        here = free.read(t, y)

        def slopes(seed: int) -> Values:
            moved = dataclasses.replace(free, fn=free.fn.with_consts(self.moved[seed]))
            later = t + (1 - 1.7 * seed) * delta * sizes[0]
            there = moved.read(later, y + delta * sizes[1] * noise(y, seed))
            return (there.argument - here.argument) / delta

        u, v = slopes(0), slopes(1)
        rounding = 2 * JITTER * equation.eps * jnp.maximum(abs(u), abs(v))
        rounding = jnp.where(jnp.isfinite(rounding), rounding, 0)
        a, b = u * of_switch(v, flip.index), v * of_switch(u, flip.index)
        parallel = abs(a - b) < delta**0.5 * (abs(a) + abs(b))
        itself = _numbers(len(u)) == flip.index
        return itself | (parallel & (here.distance <= rounding)), rounding


def _compare(
    equation: Equation, modes: Modes, segment: Segment, t: Scalar
) -> tuple[Flag, Flag]:
    """Whether the field differs in the new `modes` by more than the errors in the time
    and the state explain, and whether that adds up to less than the tolerance."""
    y = segment(t, equation.tolerance.rtol.dtype)
    scale, span = equation.tolerance.scale(y), segment.t1 - segment.t0

    def slope(k: Count) -> Vector:
        nearby = k > 1
        side = dataclasses.replace(
            equation, modes=select(k & 1 > 0, modes, equation.modes)
        )
        later = t + jnp.where(nearby, jnp.sign(span) * instant(abs(t) + abs(span)), 0)
        return side.field(later, y + jnp.where(nearby, scale * noise(y, 0), 0))

    old, new, *near = jax.lax.map(slope, jnp.arange(4, dtype=jnp.int32))
    jump, rounding = abs(new - old), JITTER * equation.eps * (abs(old) + abs(new))
    explained = JITTER * (abs(near[0] - old) + abs(near[1] - new) + rounding)
    elapsed = abs(t - segment.t0).astype(y.dtype)
    return anywhere(jump > explained), ~anywhere(jump * elapsed > scale)


def _numbers(count: int) -> Int[Array, " switches"]:
    """The switches of all the devices that a solve spans are numbered in turn."""
    return jnp.arange(count, dtype=jnp.int32) + jnp.int32(count * place_in_span()[0])


def _first(hit: Mask) -> Count:
    none = jnp.iinfo(jnp.int32).max
    first = -max_over_span(-jnp.where(hit, _numbers(len(hit)), none).min())
    return jnp.where(first == none, -1, first)


def of_switch(values: Array, index: Count) -> Array:
    """The entry of one switch, along the last axis."""
    count, (place, devices) = values.shape[-1], place_in_span()
    local = index - jnp.int32(count * place)
    own = jax.lax.dynamic_index_in_dim(
        values, local, -1, False, allow_negative_indices=False
    )
    mine = (local >= 0) & (local < count)
    return own if devices == 1 else sum_over_span(jnp.where(mine, own, 0))
