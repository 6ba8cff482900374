"""Deciding that a trajectory has reached a stable steady state, in any units of time."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._compile.devices import place_in_span
from .._compile.trees import select
from .._core.vectors import Flag, Scalar, Vector, matmul, max_norm, noise, nonzero_or_one
from .equation import Equation
from .mass import row_scales
from .norms import SLACK

# A state has settled if it stays within `SLACK` tolerances while the time grows by
# `WINDOW`, and if moving it as far could make each entry of the field zero.
WINDOW = 4
# A mode grows if a disturbance gains this many e-folds, or 30 digits: more than any
# mismatch of scales, or any neutral mode's polynomial growth, can account for.
_E_FOLDS = 69
# The test takes steps of each length that is a power of `_LADDER`, enough of them for a
# real mode to gain those e-folds. Squaring a small matrix takes many more for little, and
# so sees an oscillation that grows by 5% a period.
_LADDER, _REPEATS = 8, 64
_SMALL, _SQUARINGS = 12, 12


class Settling(eqx.Module):
    """The time and the state at the start of the present window. Up to `hold`, no step
    is longer than `cap`, so that a growing mode can carry the state away."""

    t: Scalar
    mark: Vector
    settled: Flag
    hold: Scalar
    cap: Scalar

    @classmethod
    def start(cls, t: Scalar, y: Vector) -> "Settling":
        return cls(t, y, jnp.array(False), t, t)

    def longest_step(self, t: Scalar) -> Scalar:
        return jnp.where(t < self.hold, self.cap, jnp.inf)

    def update(
        self, equation: Equation, t: Scalar, y: Vector, flipped: Flag, far: Scalar
    ) -> "Settling":
        """After a step to `t`. No switch in time may have `flipped` in the window, nor
        be due to before the time `far`."""
        scale, (reach, rate) = equation.tolerance.scale(y), _reach(equation, t, y)
        # Before the fastest time scale has passed, nothing has had time to move.
        due = (t >= WINDOW * self.t) & ((t * rate >= 0.5) | ~(rate > 0))
        excess = jnp.maximum(jnp.abs(equation.field(t, y)) - SLACK * reach, 0)
        still = (max_norm((y - self.mark) / scale) <= SLACK) & (max_norm(excess) == 0)
        if equation.modes is not None:
            still &= ~flipped & (equation.read(far, y).mode == equation.modes).all()
        new = dataclasses.replace(self, t=t, mark=y, settled=still & (t >= self.hold))
        return select(due | flipped, new, self)

    def review(
        self, equation: Equation, y: Vector, wanted: Flag
    ) -> tuple[Flag, "Settling"]:
        """Whether the settled state `y` is stable, and how to go on from it if not."""
        e_folds, length, rate = _growth(equation, self.t, y, wanted)
        hold = self.t - math.log(equation.eps) / rate
        unsettled = Settling(self.t, y, jnp.array(False), hold, length / WINDOW)
        return ~(e_folds > _E_FOLDS), unsettled


def time_scale(equation: Equation, t: Scalar, y: Vector) -> Scalar:
    """That of the fastest mode, or one if there is none."""
    rate = _reach(equation, t, y)[1]
    return jnp.where((rate > 0) & (rate < jnp.inf), 1 / rate, 1)


def _reach(equation: Equation, t: Scalar, y: Vector) -> tuple[Vector, Scalar]:
    """Estimates of `|J| @ scale`, for the error `scale` allowed in `y`, and of `|J|`."""
    field, scale = lambda y: equation.field(t, y), equation.tolerance.scale(y)
    tangents = jnp.stack([scale * noise(scale, seed) for seed in range(3)])
    images = jax.vmap(lambda v: jax.jvp(field, (y,), (v,))[1])(tangents)
    reach = jnp.abs(images).max(axis=0)
    rows = 1 if equation.mass is None else row_scales(equation.mass)
    return reach, max_norm(rows * reach / scale).astype(t.dtype)


def _growth(equation: Equation, t: Scalar, y: Vector, wanted: Flag) -> tuple[Scalar, ...]:
    """The e-folds that a disturbance of `y` gains, with the length of the steps in which
    it gains most, and its rate of growth in those.

    It takes trapezoidal steps, which amplify just the modes that grow, whatever their
    length. They go on until a neutral mode, known only to the tolerance, might drift.
    """
    shortest, scale = time_scale(equation, t, y), equation.tolerance.scale(y)
    small = y.size <= _SMALL and place_in_span()[1] == 1
    count = 2**_SQUARINGS if small else _REPEATS
    horizon = jnp.maximum(
        shortest / equation.tolerance.rtol.astype(t.dtype), _REPEATS * t
    )
    horizon = jnp.minimum(horizon, shortest / equation.eps)

    def rung(carry: tuple) -> tuple:
        length, v, total, best = carry
        matrix = equation.factorise(t, y, (length / 2).astype(y.dtype))

        def step(v: Vector) -> Vector:
            x, ok = matrix.substitute(equation.mass_product(scale * v))
            return jnp.where(ok, 2 * x / scale - v, 0)

        start = v, jnp.zeros((), y.dtype)
        if small:
            square = lambda _, p: _normalised(matmul(p[0], p[0]), 2 * p[1])
            start = jax.vmap(step)(jnp.eye(y.size, dtype=y.dtype)), start[1]
            power, gain = jax.lax.fori_loop(0, _SQUARINGS, square, start)
            v, gain = _normalised(matmul(v, power), gain)
        else:
            advance = lambda _, p: _normalised(step(p[0]), p[1])
            v, gain = jax.lax.fori_loop(0, _REPEATS, advance, start)
        gain = gain.astype(t.dtype)
        best = select(gain > best[0], (gain, length), best)
        return _LADDER * length, v, total + gain, best

    first = shortest / _LADDER
    more = lambda carry: wanted & ((carry[0] == first) | (carry[0] * count <= horizon))
    zero = jnp.zeros_like(t)
    start = first, noise(y, 0), zero, (zero, first)
    *_, total, (gain, length) = jax.lax.while_loop(more, rung, start)
    return total, length, nonzero_or_one(gain) / (count * length)


def _normalised(x: Array, log_size: Scalar) -> tuple[Array, Scalar]:
    size = nonzero_or_one(max_norm(x))
    return x / size, log_size + jnp.log(size)
