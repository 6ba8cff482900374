"""Telling convergence from stagnation in noise, and how tightly to solve on the way."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp

from .._compile.trees import select
from .._core.vectors import Count, Flag, Scalar, Vector
from .._linear.backend import ROUGH
from .accuracy import MIN_RATE
from .evaluation import Evaluation
from .problem import Problem

# The relative residual of an iterative solve whose result estimates an error. After
# another solver's steps in float32, the rest of a residual this small is rounding.
_ESTIMATE_RTOL = 1e-3
_CLAIM_RTOL = {"float64": _ESTIMATE_RTOL, "float32": 0.05}
# How many corrections may fail to shrink: within the noise, and within the tolerance.
_PATIENCE, _PATIENCE_IF_ACCEPTABLE = 4, 2


class Convergence(eqx.Module):
    """Follows the Newton corrections.

    Attributes:
        lowest: The shortest since they came down to the level of noise.
        idle: How many have followed it.
        merit: That at the latest.
        error: The latest, over the tolerance.
    """

    lowest: Scalar
    idle: Count
    merit: Scalar
    error: Scalar

    @classmethod
    def start(cls, y: Vector) -> "Convergence":
        infinite = jnp.array(jnp.inf, y.dtype)
        return cls(infinite, jnp.int32(0), jnp.zeros_like(infinite), infinite)

    def forcing(self, problem: Problem, merit: Scalar, claim: Flag) -> Any:
        """As tight as the convergence is fast, but no tighter than the tolerance needs
        (Eisenstat and Walker, 1996)."""
        if problem.minimises or problem.backend.direct:
            return _ESTIMATE_RTOL
        rate = jnp.fmin(merit / self.merit, 1)
        # This would leave a tenth of the tolerance. Near the end, a solve is an estimate.
        needed = 0.1 / (rate * self.error)
        forcing = jnp.fmin(jnp.maximum(rate**2, needed), ROUGH)
        forcing = jnp.where(needed > _ESTIMATE_RTOL, _ESTIMATE_RTOL, forcing)
        return jnp.where(claim, _CLAIM_RTOL[problem.layout.precision], forcing)

    def update(
        self,
        problem: Problem,
        at: Evaluation,
        heard: Flag,
        claim: Flag,
        trusts: Any,
        lowest_merit: Scalar,
        entrywise: Flag,
    ) -> tuple["Convergence", Flag, Flag]:
        """Itself after `at`, whether that has converged, and whether it never will."""
        tight = claim | (self.forcing(problem, at.merit, claim) <= _ESTIMATE_RTOL)
        converged = ((at.fresh & tight) | trusts) & (at.error.stop <= 1)
        converged |= at.fresh & (at.residual_norm == 0)
        counts, watched = heard & (at.fresh | claim), claim | (at.error.noise <= 1)
        improved = at.error.relative < MIN_RATE * self.lowest
        if problem.minimises:
            # A step that plainly lowered the objective is no noise, however short it was.
            noise = problem.accuracy.objective_noise * jnp.abs(at.merit)
            watched &= ~(at.merit < lowest_merit - noise)
        lowest = jnp.where(improved, at.error.relative, self.lowest)
        idle = jnp.where(watched & ~improved, self.idle + 1, 0)
        lowest = jnp.where(watched, lowest, jnp.inf)
        new = Convergence(lowest, idle, at.merit, at.error.stop)
        acceptable = (at.error.accept <= 1) & ~entrywise
        stagnant = idle >= jnp.where(acceptable, _PATIENCE_IF_ACCEPTABLE, _PATIENCE)
        return select(counts, new, self), heard & converged, counts & stagnant
