"""The solution between the nodes: over one step, and over all of them."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from .._compile.trees import take
from .._core.layout import Layout
from .._core.vectors import Scalar, Vector, nonzero_or_one


class Segment(eqx.Module):
    """One step's interpolant, as a function of time."""

    t0: Scalar
    t1: Scalar
    interpolant: Callable[[Scalar], Vector]

    def __call__(self, t: Scalar, dtype: jnp.dtype) -> Vector:
        theta = (t - self.t0) / nonzero_or_one(self.t1 - self.t0)
        return self.interpolant(theta.astype(dtype))


class DenseOutput(eqx.Module):
    """The first `count` of the stacked `segments`, which together reach `end`."""

    segments: Segment
    count: Int[Array, ""]
    end: Scalar
    direction: Scalar
    layout: Layout = eqx.field(static=True)

    @property
    def step_ts(self) -> Float[Array, " steps"]:
        i = jnp.arange(len(self.segments.t0), dtype=jnp.int32)
        last = jnp.where(i == self.count, self.end, jnp.nan)
        return jnp.where(i < self.count, self.segments.t0, last)

    def at(self, t: Scalar) -> Vector:
        """The flat state at `t`, extrapolated if that is outside the span."""
        starts = self.direction * self.segments.t0
        starts = jnp.where(jnp.arange(len(starts)) < self.count, starts, jnp.inf)
        i = jnp.searchsorted(starts, self.direction * t, side="right") - 1
        segment = take(self.segments, jnp.maximum(jnp.minimum(i, self.count - 1), 0))
        return segment(t, self.layout.dtype)

    def __call__(self, t: ArrayLike) -> PyTree:
        return _evaluate(self, jnp.asarray(t, self.end.dtype))


@eqx.filter_jit
def _evaluate(dense: DenseOutput, ts: Array) -> PyTree:
    start = dense.segments.t0[0]
    after, before = dense.direction * (ts - start), dense.direction * (dense.end - ts)
    inside = (after >= 0) & (before >= 0) & (dense.count > 0)
    ys = jax.vmap(dense.at)(jnp.where(inside, ts, start).ravel()).reshape(*ts.shape, -1)
    return dense.layout.unflatten(jnp.where(inside[..., None], ys, jnp.nan))
