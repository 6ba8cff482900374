"""Newton's method."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from ..._core.results import Code, first_failure
from ..._core.trees import stop_gradient
from ..._core.vectors import Flag, Scalar, Vector, all_finite, length, max_norm, max_ratio
from ..._linear.backend import Operator
from ..problem import Problem
from .base import ESTIMATE_RTOL, Status, Tracked, Work
from .line_search import Search, backtrack
from .progress import Progress

_MAX_FORCING = 0.03
# A linear solve that fell short is good enough if its step gains at least this.
_MIN_RATE_IF_UNSOLVED = 0.9


class NewtonState(eqx.Module):
    """`correction` estimates the error. `forcing` is the next linear solve's `rtol`."""

    status: Status
    work: Work
    progress: Progress
    correction: Vector
    forcing: Scalar


class Newton(Tracked):
    """Newton's method with a backtracking line search.

    A step is accepted if it lowers the residual, or if it shortens the next correction,
    a test that does not depend on the scale of the equations (Deuflhard, *Newton Methods
    for Nonlinear Problems*, 2004). A factorisation is reused while convergence is fast.
    With an iterative linear solver the steps are inexact, and tighten as they converge
    (Eisenstat and Walker, 1996). For `minimise` and `least_squares` a trust region takes
    the place of the line search, as in their default solver.

    Args:
        rtol: The relative error allowed in each unknown. `None` is 1e-9 in float64 and
            1e-5 in float32. It may be traced.
        atol: The absolute error allowed: a scalar or a pytree like `y0`. `None`
            follows the sizes of `y0` and of the solution.
        linear_solver: For the Jacobian: `Krylov`, `SparseLU` or a Lineax solver.
            `None` chooses by size and structure.

    Example:
        ```python
        iad.root_find(lambda y, p: y**3 + y - p, 1.0, 10.0, solver=iad.Newton(rtol=1e-6))
        ```
    """

    def init(self, problem: Problem, y: Vector) -> NewtonState:
        unknown, forcing = jnp.full_like(y, jnp.nan), jnp.array(_MAX_FORCING, y.dtype)
        return NewtonState(
            Status.start(y), Work.none(), Progress.start(y), unknown, forcing
        )

    def step(
        self, problem: Problem, y: Vector, state: NewtonState
    ) -> tuple[Vector, NewtonState, Flag]:
        return newton_step(problem, y, state, *problem.linearise(y))

    def _correction(self, problem: Problem, y: Vector, state: NewtonState) -> Vector:
        return state.correction

    def _resume(
        self, problem: Problem, y: Vector, state: NewtonState, error: Scalar
    ) -> NewtonState:
        # It has converged to something else, such as a pole.
        status = Status(state.status.merit, jnp.int32(Code.not_a_solution))
        return dataclasses.replace(state, status=status)


def newton_step(
    problem: Problem,
    y: Vector,
    state: NewtonState,
    value: Vector,
    jacobian: Operator,
    *,
    undamped: Any = False,
    detour: tuple[Flag, Vector] | None = None,
) -> tuple[Vector, NewtonState, Flag]:
    """One linearisation, and the moves that it is good for.

    If `undamped`, any finite residual is accepted. `detour` is a flag, and a direction
    of descent to search instead if that is set.
    """
    factors, exact = problem.factorise(jacobian), max_norm(value) == 0
    newton, found = problem.solve(factors, jacobian, -value, state.forcing)
    # At an exact root the step is zero, but its derivative still corrects the iterate's.
    kept = exact & found & all_finite(newton) & problem.unrolled
    newton = jnp.where(exact & ~kept, 0, newton)
    usable = all_finite(newton) & ~(factors.singular & ~exact)
    turned, direction = detour or (jnp.array(False), newton)
    direction = jnp.where(turned, direction, jnp.where(usable, newton, 0))

    frozen = stop_gradient(problem)
    reuse = problem.backend.direct and not problem.unrolled
    correct = (
        (lambda value: problem.solve(factors, jacobian, -value)[0]) if reuse else None
    )
    start = stop_gradient((y, value, direction))
    end = backtrack(frozen, *start, correct=correct, undamped=undamped, monotone=turned)
    y_next = end.y
    if problem.unrolled:
        y_next = problem.clip(y + jnp.where(kept, 1, end.fraction) * direction)

    estimate = end.direction if reuse else newton
    estimate = jnp.where(turned & (end.moves == 0), newton, estimate)
    estimate = stop_gradient(jnp.where(found | exact, estimate, jnp.nan))
    progress = state.progress.update(frozen, end.y, estimate)
    trusted = problem.backend.direct | (state.forcing <= ESTIMATE_RTOL) | exact
    done = progress.converged & trusted
    if reuse:
        y_next = jnp.where(done, problem.clip(y_next + estimate), y_next)
    stuck = ~done & (end.moves == 0) & (trusted | ~found)
    rate = end.merit / length(start[1])
    unsolved = ~found & ~turned & ~done & (rate > _MIN_RATE_IF_UNSOLVED)
    code = first_failure(
        (unsolved & (not problem.backend.dense), Code.linear_solve_failed),
        (stuck | (progress.stagnant & ~done), Code.stalled),
    )
    forcing = _forcing(frozen, end, rate, estimate)
    work = state.work.plus(1 + end.trials, 1)
    return (
        y_next,
        NewtonState(Status(end.merit, code), work, progress, estimate, forcing),
        done,
    )


def _forcing(problem: Problem, end: Search, rate: Scalar, correction: Vector) -> Scalar:
    """As tight as the convergence is fast, but no tighter than the tolerance needs."""
    expected = rate * max_ratio(correction, problem.accuracy.aim(end.y))
    forcing = jnp.fmin(jnp.maximum(rate**2, 0.1 / expected), _MAX_FORCING)
    last = (expected < 100) | (end.moves == 0)
    return jnp.where(last, ESTIMATE_RTOL, forcing)
