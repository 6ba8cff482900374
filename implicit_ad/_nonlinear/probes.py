"""The residuals about a point that the check of success looks at."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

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
    """The edge lies between the fractions `zero` and `nonzero` of the way inward."""

    samples: Samples
    count: Int[Array, ""]
    zero: Scalar
    nonzero: Scalar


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
        points = y, y + overshoot, y + nudge, y - nudge, inner, y + t * (inner - y)
        slot = jnp.minimum(k, _FIXED)
        wanted = jax.lax.select_n(slot, *points)
        point = problem.clip(wanted)
        # A probe that a bound has cut short, or right back, shows nothing.
        shown = jnp.where(k == 1, ~any_of(point != wanted), any_of(point != y))
        value = jnp.where(shown | (k == 0), problem.residual(point), jnp.nan)
        kept = enumerate(jax.tree.leaves(state.samples))
        samples = Samples(*(jnp.where(slot == i, value, old) for i, old in kept))
        state = dataclasses.replace(state, samples=samples, count=k + 1)
        return _narrowed(state, t, k >= _FIXED)

    unknown, zero = jnp.full_like(y, jnp.nan), jnp.zeros((), y.dtype)
    start = _State(Samples(*[unknown] * (_FIXED + 1)), jnp.int32(0), zero, zero + 1)
    end = jax.lax.while_loop(needed, evaluate, start)
    return end.samples, end.count


def _narrowed(state: _State, t: Scalar, searching: Flag) -> _State:
    off = any_of(state.samples.flat & (jnp.abs(state.samples.edge) > 0))
    zero = jnp.where(searching & ~off, t, state.zero)
    nonzero = jnp.where(searching & off, t, state.nonzero)
    return dataclasses.replace(state, zero=zero, nonzero=nonzero)
