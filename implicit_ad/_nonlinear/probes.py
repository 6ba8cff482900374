"""The residuals about a point that the check of success looks at."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core.trees import put, take
from .._core.vectors import Flag, Scalar, Vector, any_of, length
from .problem import Problem

_INNER = 2.0**-10
# The search for the edge of a plateau: its bisections, and how far past it to look.
_BISECTIONS, _PAST_EDGE = 40, 0.01
_FIXED = 5


class Samples(eqx.Module):
    """Residuals at `y` and about it. One that was not needed, or has no value, is NaN.

    Attributes:
        here: At `y`.
        beyond: Past the point to which the correction leads.
        outward: A little further from the origin, in no special direction.
        inward: The opposite way.
        inner: Much nearer to the origin.
        edge: On the way there, just past where a flat equation stops being zero.
    """

    here: Vector
    beyond: Vector
    outward: Vector
    inward: Vector
    inner: Vector
    edge: Vector

    @property
    def flat(self) -> Array:
        return (self.here == 0) & (self.outward == 0)

    @property
    def rises(self) -> Flag:
        """Past a root the residual rises again. Beside a pole it goes on falling."""
        return ~(length(self.beyond) < length(self.here))


class _State(eqx.Module):
    """The edge lies between the fractions `zero` and `nonzero` of the way inward.

    Each of `rows` is a point until its turn comes, and then the residual there.
    """

    rows: Float[Array, "samples n"]
    count: Int[Array, ""]
    zero: Scalar
    nonzero: Scalar

    @property
    def samples(self) -> Samples:
        taken = lambda i, row: jnp.where(i < self.count, row, jnp.nan)
        return Samples(*(taken(i, row) for i, row in enumerate(self.rows)))


def sample(
    problem: Problem, y: Vector, overshoot: Vector, nudge: Vector, doubtful: Flag
) -> tuple[Samples, Array]:
    """The samples, taken in turn for as long as there is doubt, and their count.

    One loop takes them all, so that the program holds one copy of `fn`.
    """
    inner = jnp.where(jnp.abs(y) > problem.accuracy.allowed(y), _INNER * y, y)
    inner = jnp.clip(inner, -0.5, 0.5)

    def needed(state: _State) -> Flag:
        samples, k = state.samples, state.count
        doubt = doubtful | ~samples.rises
        zero = (samples.here == 0) & ((k <= 2) | samples.flat)
        plateau = any_of(zero & ((k < _FIXED) | (jnp.abs(samples.inner) > 0)))
        return (k < 2) | ((k < 4) & doubt) | ((k <= _FIXED + _BISECTIONS) & plateau)

    def evaluate(state: _State) -> _State:
        k, past = state.count, state.nonzero + _PAST_EDGE * (1 - state.nonzero)
        t = jnp.where(k < _FIXED + _BISECTIONS, (state.zero + state.nonzero) / 2, past)
        slot = jnp.minimum(k, _FIXED)
        wanted = jnp.where(k < _FIXED, take(state.rows, slot), y + t * (inner - y))
        point = problem.clip(wanted)
        # A probe that a bound has cut short, or right back, shows nothing.
        shown = jnp.where(k == 1, ~any_of(point != wanted), any_of(point != y))
        value = jnp.where(shown | (k == 0), problem.residual(point), jnp.nan)
        state = dataclasses.replace(state, rows=put(state.rows, slot, value), count=k + 1)
        return _narrowed(state, t, k >= _FIXED)

    points = jnp.stack([y, y + overshoot, y + nudge, y - nudge, inner, y])
    zero = jnp.zeros((), y.dtype)
    end = jax.lax.while_loop(
        needed, evaluate, _State(points, jnp.int32(0), zero, zero + 1)
    )
    return end.samples, end.count


def _narrowed(state: _State, t: Scalar, searching: Flag) -> _State:
    off = any_of(state.samples.flat & (jnp.abs(state.samples.edge) > 0))
    zero = jnp.where(searching & ~off, t, state.zero)
    nonzero = jnp.where(searching & off, t, state.nonzero)
    return dataclasses.replace(state, zero=zero, nonzero=nonzero)
