"""The progress along a grid of fixed steps, which does not depend on the state.

It runs on past a step that fails. So the members of a batch that share their times share
it too, and a kernel finds each step's place once for all its lanes.
"""

import equinox as eqx
import jax.numpy as jnp

from .._compile.trees import select
from .._core.vectors import Count, Flag, Scalar
from .problem import Problem


class Clock(eqx.Module):
    """So many `steps` have led to the time `t`, and `reached` so many outputs."""

    t: Scalar
    steps: Count
    reached: Count
    running: Flag

    @classmethod
    def start(cls, problem: Problem) -> "Clock | None":
        """None if the state has a say in the steps."""
        reacts = problem.events or problem.lags or problem.jumps_move_state
        if problem.equation.adaptive or problem.steady or reacts:
            return None
        return cls(problem.t0, jnp.int32(0), jnp.int32(0), jnp.array(True))

    def after(self, problem: Problem, t: Scalar, reached: Count) -> "Clock":
        new = Clock(t, self.steps + 1, reached, reached < len(problem.ts))
        return select(self.running, new, self)
