"""Broyden's method."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._core.results import Code, first_failure
from ..._core.trees import put, select, stop_gradient, when
from ..._core.vectors import Flag, Scalar, Vector, all_finite, dot, length, nonzero_or_one
from ..._linear.backend import Factors
from ..problem import Problem
from .base import Status, Tracked, Work, inverse_slope
from .line_search import backtrack
from .progress import Progress

_MEMORY = 20


class _Inverse(eqx.Module):
    """An inverse Jacobian: a first guess, and then `count` factors `I + u v^T`.

    The guess is a factorisation, or else a multiple of the identity.
    """

    guess: Factors | Scalar
    u: Float[Array, "memory n"]
    v: Float[Array, "memory n"]
    count: Int[Array, ""]

    def __call__(self, problem: Problem, b: Vector) -> Vector:
        if isinstance(self.guess, Factors):
            x, _ = problem.backend.solve(self.guess, lambda v: v, b)
        else:
            x = self.guess * b

        def update(j: Array, x: Vector) -> Vector:
            return x + jnp.where(j < self.count, dot(self.v[j], x), 0) * self.u[j]

        return jax.lax.fori_loop(
            0, _MEMORY if problem.unrolled else self.count, update, x
        )


class _State(eqx.Module):
    """`direction` is the next step, unless `restart` asks for a new inverse first."""

    status: Status
    work: Work
    progress: Progress
    value: Vector
    direction: Vector
    inverse: _Inverse
    restart: Flag


class Broyden(Tracked):
    """Broyden's "good" method with limited memory and a line search (Broyden, 1965).

    Most steps call `fn` once. The inverse Jacobian is a first guess with up to 20
    updates of rank one, and is restarted when those run out or stop helping. The guess
    is a true factorisation if the linear solver is a dense one, and otherwise a multiple
    of the identity, which suits equations like `y - g(y) = 0`.

    Args:
        rtol: The relative error allowed in each unknown. `None` is 1e-9 in float64 and
            1e-5 in float32. It may be traced.
        atol: The absolute error allowed: a scalar or a pytree like `y0`. `None`
            follows the sizes of `y0` and of the solution.
        linear_solver: For the first guess, the check of the answer and the derivative.
            `None` chooses by size and structure.

    Example:
        ```python
        iad.root_find(lambda y, p: y**3 + y - p, 1.0, 10.0, solver=iad.Broyden())
        ```
    """

    _takes_correction = True

    def init(self, problem: Problem, y: Vector) -> _State:
        shape = jax.eval_shape(lambda: _first_guess(problem, y))
        guess = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shape)
        rows, value = jnp.zeros_like(y, shape=(_MEMORY, y.size)), problem.residual(y)
        return _State(
            Status(length(stop_gradient(value)), jnp.int32(0)),
            Work.none().plus(1),
            Progress.start(y),
            value,
            direction=jnp.zeros_like(y),
            inverse=_Inverse(guess, rows, rows, jnp.int32(0)),
            restart=jnp.array(True),
        )

    def step(
        self, problem: Problem, y: Vector, state: _State
    ) -> tuple[Vector, _State, Flag]:
        frozen, fresh = stop_gradient(problem), state.restart
        inverse, direction = _restarted(problem, y, state)
        start = stop_gradient((y, state.value, direction))
        search = backtrack(frozen, *start, persistent=fresh)
        y_next, value, moved = search.y, search.value, search.moves > 0
        if problem.unrolled:
            y_next = problem.clip(y + search.fraction * direction)
            value = problem.residual(y_next)
        inverse, direction = _updated(problem, inverse, y_next - y, direction, value)

        estimate = jnp.where(moved, stop_gradient(direction), start[2])
        estimate = jnp.where(search.merit == 0, 0, estimate)
        progress = state.progress.update(frozen, search.y, estimate, patience=8)
        stuck = ~progress.converged & (progress.stagnant | (fresh & ~moved))
        status = Status(search.merit, first_failure((stuck, Code.stalled)))
        work = state.work.plus(search.trials + fresh, fresh & _factorises(problem))
        restart = ~moved | (inverse.count == _MEMORY) | ~all_finite(direction)
        state = _State(status, work, progress, value, direction, inverse, restart)
        return y_next, state, progress.converged

    def _resume(
        self, problem: Problem, y: Vector, state: _State, error: Scalar
    ) -> _State:
        # The updates misjudged the error. If a new inverse does too, give up.
        futile = (state.inverse.count <= 1) | (state.status.merit == 0)
        status = Status(state.status.merit, first_failure((futile, Code.stalled)))
        return dataclasses.replace(state, status=status, restart=jnp.array(True))


def _factorises(problem: Problem) -> bool:
    # A solve on the host cannot be unrolled.
    return problem.backend.dense or (problem.backend.direct and not problem.unrolled)


def _first_guess(problem: Problem, y: Vector) -> Factors | Scalar:
    problem, y = stop_gradient((problem, y))
    if _factorises(problem):
        return problem.factorise(problem.linearise(y)[1])
    return inverse_slope(problem, y)


def _restarted(problem: Problem, y: Vector, state: _State) -> tuple[_Inverse, Vector]:
    """The inverse and the direction, which are new if the state asks for that."""
    guess = when(state.restart, lambda: _first_guess(problem, y), state.inverse.guess)
    count = jnp.where(state.restart, 0, state.inverse.count)
    inverse = dataclasses.replace(state.inverse, guess=guess, count=count)
    return inverse, when(
        state.restart, lambda: -inverse(problem, state.value), state.direction
    )


def _updated(
    problem: Problem, inverse: _Inverse, step: Vector, direction: Vector, value: Vector
) -> tuple[_Inverse, Vector]:
    """The inverse that maps the change in the residual to `step`, and its next step."""
    mapped = inverse(problem, value)
    predicted = mapped + direction
    v = step / nonzero_or_one(length(stop_gradient(step)))
    overlap = dot(v, predicted)
    u = select(overlap == 0, 0 * step, (step - predicted) / nonzero_or_one(overlap))
    slot = inverse.count
    inverse = _Inverse(
        inverse.guess, put(inverse.u, slot, u), put(inverse.v, slot, v), slot + 1
    )
    return inverse, -(mapped + dot(v, mapped) * u)
