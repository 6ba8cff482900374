"""The solution at any time, from the interpolants of all its steps."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from .._compile.batching import folding
from .._compile.custom_jvp import fixed_custom_jvp
from .._compile.trees import floats, partial_jvp, take, with_floats, without_zeros
from .._core.layout import Layout
from .._core.vectors import Scalar, Vector
from .segment import Segment
from .taylor import in_time

Times = Float[Array, " times"]


class DenseOutput(eqx.Module):
    """The first `count` of the stacked `segments`, which together reach `end`.

    If there is a `source`, it gives the derivatives in everything but the time.
    """

    segments: Segment
    count: Int[Array, ""]
    end: Scalar
    direction: Scalar
    layout: Layout = eqx.field(static=True)
    source: Any = None

    @property
    def step_ts(self) -> Float[Array, " steps"]:
        i = jnp.arange(len(self.segments.t0), dtype=jnp.int32)
        last = jnp.where(i == self.count, self.end, jnp.nan)
        return jnp.where(i < self.count, self.segments.t0, last)

    def at(self, t: Scalar) -> Vector:
        """The flat state at `t`, extrapolated if that is outside the span."""
        starts = self.direction * self.segments.t0
        starts = jnp.where(
            jnp.arange(len(starts), dtype=jnp.int32) < self.count, starts, jnp.inf
        )
        i = jnp.searchsorted(starts, self.direction * t, side="right") - 1
        segment = take(self.segments, jnp.maximum(jnp.minimum(i, self.count - 1), 0))
        return segment(t, self.layout.dtype)

    def __call__(self, t: ArrayLike) -> PyTree:
        return _evaluate(self, jnp.asarray(t, self.end.dtype))


@eqx.filter_jit
def _evaluate(dense: DenseOutput, ts: Array) -> PyTree:
    return dense.layout.unflatten(folding(_states, dense, ts))


def _states(dense: DenseOutput, ts: Array) -> Array:
    start = dense.segments.t0[0]
    after, before = dense.direction * (ts - start), dense.direction * (dense.end - ts)
    inside = (after >= 0) & (before >= 0) & (dense.count > 0)
    times = jnp.where(inside, ts, start).ravel()
    if dense.source is None:
        ys = jax.vmap(dense.at)(times)
    else:
        ys = _slopes(dense, 0, floats(dense.source), times)
    return jnp.where(inside[..., None], ys.reshape(*ts.shape, dense.layout.size), jnp.nan)


@functools.partial(fixed_custom_jvp, nondiff_argnums=(0, 1))
def _slopes(dense: DenseOutput, order: int, point: list[Array], times: Times) -> Array:
    return in_time(jax.vmap(dense.at), order, times)


@functools.partial(_slopes.defjvp, symbolic_zeros=True)
def _slopes_jvp(dense: DenseOutput, order: int, primals: tuple, tangents: tuple) -> tuple:
    """A derivative may need finer steps than those kept, so it is solved for afresh."""
    (point, times), direction = primals, without_zeros(tangents[0])
    value = _slopes(dense, order, point, times)
    dot = jnp.zeros_like(value)
    if not isinstance(tangents[1], SymbolicZero):
        dot = (
            _slopes(dense, order + 1, point, times)
            * tangents[1].astype(dot.dtype)[:, None]
        )
    if any(t is not None for t in direction):
        solved = lambda p: in_time(with_floats(dense.source, p), order, times)
        dot += partial_jvp(solved, point, direction)[1]
    return value, dot
