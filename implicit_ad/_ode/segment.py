"""The solution over one step."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp

from .._compile.trees import stop_gradient
from .._core.vectors import Scalar, Vector, nonzero_or_one


class Segment(eqx.Module):
    """One step's interpolant, as a function of time."""

    t0: Scalar
    t1: Scalar
    interpolant: Callable[[Scalar], Vector]

    def __call__(self, t: Scalar, dtype: jnp.dtype) -> Vector:
        theta = (t - self.t0) / nonzero_or_one(self.t1 - self.t0)
        return self.interpolant(theta.astype(dtype))

    def carried(self, t: Scalar) -> Scalar:
        """`t`, as a time that keeps its place in the step when the step's ends move."""
        t, t0, t1 = stop_gradient((t, self.t0, self.t1))
        theta = (t - t0) / nonzero_or_one(t1 - t0)
        return t + (1 - theta) * (self.t0 - t0) + theta * (self.t1 - t1)

    def part(self, t0: Scalar, t1: Scalar) -> "Segment":
        return Segment(
            t0,
            t1,
            lambda theta: self(t0 + theta.astype(t0.dtype) * (t1 - t0), theta.dtype),
        )
