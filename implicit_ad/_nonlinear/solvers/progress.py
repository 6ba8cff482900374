"""Telling convergence from stagnation in noise."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..._core.vectors import Flag, Scalar, Vector, all_finite
from ..problem import Problem

# Newton's method cuts the error by more than this at a root of multiplicity below ten.
_MIN_RATE = 0.9


class Progress(eqx.Module):
    """Follows the estimates of the error.

    Attributes:
        lowest: The lowest estimate since they came down to the level of noise.
        idle: How many steps have passed since it.
        converged: The latest one meets the tolerance.
        stagnant: Further steps would only stir the noise.
    """

    lowest: Scalar
    idle: Int[Array, ""]
    converged: Flag
    stagnant: Flag

    @classmethod
    def start(cls, y: Vector) -> "Progress":
        no = jnp.array(False)
        return cls(jnp.array(jnp.inf, y.dtype), jnp.int32(0), no, no)

    def update(
        self, problem: Problem, y: Vector, error: Vector, patience: int = 3
    ) -> "Progress":
        finite = all_finite(error)
        excess = problem.accuracy.excess(y, error)
        near = finite & problem.accuracy.within_noise(y, error)
        improved = excess < _MIN_RATE * self.lowest
        lowest = jnp.where(near, jnp.where(improved, excess, self.lowest), jnp.inf)
        idle = jnp.where(near & ~improved, self.idle + 1, 0)
        return Progress(lowest, idle, finite & (excess == 0), idle >= patience)
