"""Locating switches from step to step. None of this is differentiated.

A step is taken with frozen modes, and is cut where a mode no longer fits its argument.
That time is a root, like an event's, so derivatives of every order get their jump.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ..._compile.trees import floats, partial_jvp, select, take, with_floats
from ..._core.vectors import Flag, Scalar, Vector, noise
from ..crossings import instant
from ..equation import Equation
from ..search import INTERVALS, Samples, Values, even_times, first_crossing, roughness
from ..segment import Segment
from .frozen import Modes


class Flip(eqx.Module):
    """What one step shows: which switch changes first, or -1, and when. Unless it is
    `rooted`, that time is the step's start, and is no root of the argument."""

    index: Int[Array, ""]
    t: Scalar
    rooted: Flag
    peak: Values
    roughness: Scalar


class SwitchState(eqx.Module):
    """The `peak` of each argument, and how many flips in a row have taken no time."""

    peak: Values
    instants: Int[Array, ""]

    @classmethod
    def start(cls, modes: Modes, t: Scalar) -> "SwitchState":
        return cls(jnp.zeros_like(modes, t.dtype), jnp.int32(0))

    @property
    def chatters(self) -> Flag:
        """Ties flip one after another, but none has reason to do so again and again."""
        return self.instants > 4 * len(self.peak)

    def look(self, equation: Equation, segment: Segment, armed: Flag) -> Flip:
        """The earliest flip in `segment`. Unless `armed`, only one at its start."""
        rtol, span = equation.tolerance.rtol, abs(segment.t1 - segment.t0)

        def sample(times: Array) -> Samples:
            at = jax.vmap(lambda t: equation.read(t, segment(t, rtol.dtype)))(times)
            return Samples(at.argument, at.mode, at.distance)

        samples, eps = sample(even_times(segment.t0, segment.t1)), equation.eps
        values = jnp.where(jnp.isfinite(samples.value), samples.value, 0)
        peak = jnp.maximum(self.peak, abs(values).max(axis=0))
        modes, noise = equation.modes, 16 * eps * peak
        assert modes is not None

        def closer(times: Array) -> Samples:
            # Rounding may leave a switch that has just flipped on its old side.
            at, early = sample(times), abs(times - segment.t0) <= eps**0.5 * span
            lags = early[:, None] & (samples.zone[1] == modes)[None]
            return dataclasses.replace(at, zone=jnp.where(lags, modes[None], at.zone))

        found = first_crossing(closer, jnp.not_equal, segment, samples, modes, noise)
        index, elapsed = jnp.argmax(found.hit), abs(found.high - segment.t0)
        at_once = (found.low == segment.t0) & found.hit.any()
        x, gap = values[:, index], samples.distance[0, index]
        # An argument that leaves its boundary with no slope has no simple root.
        curves = abs(x[2] - x[0]) > 3 * abs(x[1] - x[0])
        grazes = (gap == 0) & curves & (INTERVALS * elapsed <= span)
        thrown = at_once & ~(gap <= _near(equation, peak)[index])
        flips = jnp.where(armed, found.hit.any(), at_once)
        return Flip(
            index=jnp.where(flips, index, -1).astype(jnp.int32),
            t=jnp.where(at_once, segment.t0, jnp.where(flips, found.high, segment.t1)),
            rooted=~(grazes | thrown),
            peak=peak,
            roughness=roughness(samples.value, self.peak, rtol),
        )

    def after(self, flip: Flip, segment: Segment) -> "SwitchState":
        eps, span = jnp.finfo(flip.t.dtype).eps, abs(segment.t1 - segment.t0)
        brief = abs(flip.t - segment.t0) <= instant(flip.t) + eps**0.75 * span
        instants = jnp.where((flip.index >= 0) & brief, self.instants + 1, 0)
        return SwitchState(flip.peak, instants)


def next_modes(
    equation: Equation, moving: tuple, flip: Flip, segment: Segment, y: Vector
) -> Modes:
    """The modes after a flip, or after a reset that left the state `y`.

    A switch that is about to flip by itself waits for its own root. Those that share
    the flip's boundary go with it, and are read a little way past it, since rounding
    places each differently.
    """
    near, flips = _near(equation, flip.peak), flip.index >= 0
    together = flips & _share_boundary(equation, moving, flip, y)
    later = flip.t + equation.eps**0.5 * (segment.t1 - segment.t0)
    t, y = select(flips, (later, segment(later, y.dtype)), (flip.t, y))
    return equation.read(t, y, jnp.where(together, -1, near)).used


def _near(equation: Equation, peak: Values) -> Values:
    """More than an argument moves in the little way past a flip."""
    return INTERVALS * equation.eps**0.5 * peak


def _share_boundary(
    equation: Equation, moving: tuple, flip: Flip, y: Vector
) -> Bool[Array, " switches"]:
    """Whose gradient in the time, the state and the field's `moving` arrays is parallel
    to that of the flip's argument, as two random directions show."""
    point = [*floats(equation.fn), flip.t, y]

    def arguments(point: list) -> Values:
        moved = dataclasses.replace(equation, fn=with_floats(equation.fn, point))
        return moved.read(*point[-2:]).argument

    def slopes(seed: Array) -> Values:
        size = lambda x: jnp.where(jnp.isfinite(x) & (x != 0), x, 1)
        moves = lambda i: i in moving or i >= len(point) - 2
        direction = [
            size(x) * noise(x, 2 * i + seed) if moves(i) else None
            for i, x in enumerate(point)
        ]
        return partial_jvp(arguments, point, direction)[1]

    u, v = jax.vmap(slopes)(jnp.arange(2))
    a, b = u * take(v, flip.index), v * take(u, flip.index)
    itself = jnp.arange(len(a), dtype=jnp.int32) == flip.index
    return itself | (abs(a - b) < equation.eps**0.5 * (abs(a) + abs(b)))
