"""Newton's method."""

import jax
import jax.numpy as jnp

from ..._core.vectors import Flag, Vector, max_norm, norm
from ..._linear.backend import Operator
from ..problem import Problem
from .base import AbstractNonlinearSolver


class Newton(AbstractNonlinearSolver):
    """Newton's method with a backtracking line search."""

    def init(self, problem: Problem, y: Vector) -> None:
        return None

    def step(self, problem: Problem, y: Vector, state: None) -> tuple[Vector, None, Flag]:
        value, jacobian = Operator.jacobian(problem.residual, y)
        factors = problem.backend.factorise(jacobian)
        step, _ = problem.backend.solve(factors, jacobian.matvec, -value)
        step = jnp.where(max_norm(value) == 0, 0, step)
        done = ~(max_norm(step / problem.tolerance.scale(y)) > 1)
        worse = lambda t: ~(norm(problem.residual(y + t * step)) < norm(value))
        length = jax.lax.while_loop(
            lambda t: worse(t) & (t > 1e-6) & ~done, lambda t: t / 2, jnp.ones_like(y[0])
        )
        return y + length * step, None, done
