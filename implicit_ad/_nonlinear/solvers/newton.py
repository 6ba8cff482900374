"""Newton's method."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..._core.results import Code, first_failure
from ..._core.trees import select, stop_gradient
from ..._core.vectors import Flag, Scalar, Vector, all_finite, length, max_norm
from ..._linear.backend import Operator
from ..problem import Problem
from .base import ESTIMATE_RTOL, Status, Tracked, Work
from .progress import Progress

_SUFFICIENT_DECREASE = 1e-4
_MIN_FRACTION = 2.0**-30
_MAX_FORCING = 0.03
# A factorisation serves further steps while each cuts the error to this fraction.
_REUSE_RATE = 0.5
# Up to this size a factorisation costs little more than a step with an old one.
_SMALL, _MOVES_IF_SMALL, _MOVES_IF_LARGE = 16, 3, 40


class NewtonState(eqx.Module):
    """`correction` estimates the error. `forcing` is the next linear solve's `rtol`."""

    status: Status
    work: Work
    progress: Progress
    correction: Vector
    forcing: Scalar


class Search(eqx.Module):
    """The moves made with one Jacobian. The next trial is `y + fraction * direction`."""

    y: Vector
    merit: Scalar
    direction: Vector
    fraction: Scalar
    moves: Int[Array, ""]
    trials: Int[Array, ""]
    over: Flag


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

    def correction(self, problem: Problem, y: Vector, state: NewtonState) -> Vector:
        return state.correction

    def resume(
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
    newton = jnp.where(exact, 0, newton)
    usable = all_finite(newton) & ~(factors.singular & ~exact)
    turned, direction = detour or (jnp.array(False), newton)
    direction = jnp.where(turned, direction, jnp.where(usable, newton, 0))

    frozen = stop_gradient(problem)
    reuse = problem.backend.direct and not problem.unrolled
    correct = (
        (lambda value: problem.solve(factors, jacobian, -value)[0]) if reuse else None
    )
    start = stop_gradient((y, length(value), direction))
    end = _search(frozen, *start, correct, undamped, monotone=turned)
    y_next = problem.clip(y + end.fraction * direction) if problem.unrolled else end.y

    estimate = end.direction if reuse else newton
    estimate = jnp.where(turned & (end.moves == 0), newton, estimate)
    estimate = stop_gradient(jnp.where(found | exact, estimate, jnp.nan))
    progress = state.progress.update(frozen, end.y, estimate)
    trusted = problem.backend.direct | (state.forcing <= ESTIMATE_RTOL) | exact
    done = progress.converged & trusted
    if reuse:
        y_next = jnp.where(done, problem.clip(y_next + estimate), y_next)
    stuck = ~done & (end.moves == 0) & (trusted | ~found)
    code = first_failure(
        (stuck & ~found & all_finite(value), Code.linear_solve_failed),
        (stuck | (progress.stagnant & ~done), Code.stalled),
    )
    forcing = _forcing(frozen, end, end.merit / start[1], estimate)
    work = state.work.plus(1 + end.trials, 1)
    return (
        y_next,
        NewtonState(Status(end.merit, code), work, progress, estimate, forcing),
        done,
    )


def _search(
    problem: Problem,
    y: Vector,
    merit: Scalar,
    direction: Vector,
    correct: Callable[[Vector], Vector] | None,
    undamped: Any,
    monotone: Flag,
) -> Search:
    """Backtrack along `direction`; then, given `correct`, go on with chord steps.

    Without `correct`, the `fraction` of the result is that of the move made.
    """
    excess = lambda direction: problem.accuracy.excess(y, direction)
    max_moves = _MOVES_IF_SMALL if y.size <= _SMALL else _MOVES_IF_LARGE

    def attempt(last: Search) -> Search:
        trial = problem.clip(last.y + last.fraction * last.direction)
        value = problem.residual(trial)
        merit, first, before = length(value), last.moves == 0, excess(last.direction)
        accept = merit < (1 - _SUFFICIENT_DECREASE * last.fraction) * last.merit
        accept |= first & all_finite(value) & (undamped | (before == 0))
        moved = Search(
            trial, merit, last.direction, last.fraction, last.moves + 1, 0, True
        )
        if correct is None:
            # Noise may hide the gain of a very short step.
            accept |= all_finite(value) & (before < problem.accuracy.noise_level**2)
        else:
            direction = correct(value)
            after = excess(direction)
            accept |= ~monotone & (after <= (1 - last.fraction / 2) * before)
            fast = (last.fraction == 1) & (after < _REUSE_RATE * before) & ~monotone
            more = fast & (after > 0) & (last.moves + 1 < max_moves) & ~undamped
            moved = dataclasses.replace(moved, direction=direction, over=~more)
        shorter = last.fraction / 2
        hopeless = (excess(shorter * last.direction) == 0) | (shorter < floor)
        over = ~first | hopeless
        stayed = dataclasses.replace(
            last, fraction=jnp.where(over, 0, shorter), over=over
        )
        accept &= all_finite(trial) & all_finite(value)
        return dataclasses.replace(select(accept, moved, stayed), trials=last.trials + 1)

    # An overshoot by many orders of magnitude needs as many halvings.
    floor = _MIN_FRACTION / jnp.maximum(excess(direction), 1)
    floor = jnp.maximum(floor, jnp.finfo(y.dtype).tiny)
    zero, idle = jnp.int32(0), ~(all_finite(direction) & (max_norm(direction) > 0))
    fraction = jnp.where(idle, 0, jnp.ones_like(merit))
    start = Search(y, merit, direction, fraction, zero, zero, idle)
    undamped = jnp.asarray(undamped)
    return jax.lax.while_loop(lambda search: ~search.over, attempt, start)


def _forcing(problem: Problem, end: Search, rate: Scalar, correction: Vector) -> Scalar:
    """As tight as the convergence is fast, but no tighter than the tolerance needs."""
    expected = rate * max_norm(correction / problem.tolerance(end.y))
    forcing = jnp.fmin(jnp.maximum(rate**2, 0.1 / expected), _MAX_FORCING)
    last = (expected < 100) | (end.moves == 0)
    return jnp.where(last, ESTIMATE_RTOL, forcing)
