"""Broyden's method."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._compile.trees import put, select, when
from ..._core.results import Code, first_failure
from ..._core.vectors import Flag, Scalar, Vector, dot, length, maxima, nonzero_or_one
from ..driver import Move, Turn
from ..evaluation import Evaluation, Request
from ..problem import Problem
from ..searches import Backtracking
from .base import inverse_slope
from .stepping import Driven

_MEMORY = 20
# A direction that needs a shorter step than this calls for a new inverse.
_MIN_FRACTION = 2.0**-3


class _Updates(eqx.Module):
    """The `count` factors `I + u v^T` that follow a first guess at the inverse Jacobian."""

    u: Float[Array, "memory n"]
    v: Float[Array, "memory n"]
    count: Int[Array, ""]

    def extended(self, step: Vector, direction: Vector, guess: Vector) -> tuple:
        """With one more, from a `step` along `direction`; and the next direction, for
        which the first guess is `guess`."""
        apply = lambda j, x: x + dot(self.v[j], x) * self.u[j]
        onward = jax.lax.fori_loop(0, self.count, apply, guess)
        predicted, v = direction - onward, step / nonzero_or_one(length(step))
        overlap = dot(v, predicted)
        u = jnp.where(overlap == 0, 0, (step - predicted) / overlap)
        rows = put((self.u, self.v), self.count, (u, v))
        return _Updates(*rows, self.count + 1), onward + dot(v, onward) * u


class _State(eqx.Module):
    """`slope` is the first guess, if there is no factorisation."""

    search: Backtracking
    updates: _Updates
    slope: Scalar
    returning: Flag


class Broyden(Driven):
    """Broyden's "good" method with limited memory and a line search (Broyden, 1965).

    Most steps call `fn` once. The inverse Jacobian is a first guess with up to 20
    updates of rank one, and is restarted when those run out or stop helping. The guess
    is a true factorisation if the linear solver is a direct one, and otherwise a multiple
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

    def _linearises(self, problem: Problem) -> bool:
        return problem.backend.direct

    def _start(self, problem: Problem, y: Vector) -> _State:
        rows, search = jnp.zeros_like(y, shape=(_MEMORY, y.size)), Backtracking.empty(y)
        updates = _Updates(rows, rows, jnp.int32(0))
        return _State(search, updates, search.merit, jnp.array(False))

    def _receive(
        self, problem: Problem, state: _State, at: Evaluation, turn: Turn
    ) -> Move:
        search, updates, slope, direct = (
            state.search,
            state.updates,
            state.slope,
            problem.backend.direct,
        )
        at_start, guess = (
            at.fresh if direct else turn.start | state.returning,
            at.correction,
        )
        if not direct:
            slope = when(at_start, lambda: inverse_slope(at.jacobian, at.residual), slope)
            guess = -slope * at.residual
        stepped = ~at_start & (at.merit <= search.target)
        extend = lambda: updates.extended(at.y - search.y, search.direction, guess)
        updates, direction = when(stepped, extend, (updates, guess))
        updates = eqx.tree_at(
            lambda u: u.count, updates, jnp.where(at_start, 0, updates.count)
        )
        tolerances, sizes, relative = maxima(
            direction / at.scale.stop_tol,
            direction / at.scale.size,
            search.direction / at.scale.own_size,
        )
        moved = stepped | at_start
        search = select(
            moved, Backtracking.along(at, direction, tolerances, sizes), search.halved()
        )
        # Where only noise can be left, the true correction tells more than the merit.
        claim = jnp.where(moved, tolerances <= 1, relative < problem.accuracy.noise_level)
        renewed = updates.count == 0
        failing = search.exhausted | (~renewed & (search.fraction < _MIN_FRACTION))
        returning = (failing & ~renewed) | (updates.count == _MEMORY)
        stuck = (failing & renewed & ~claim) | (turn.start & (at.merit == jnp.inf))
        y = jnp.where(returning | ~moved & claim, search.y, search.trial(problem))
        below = jnp.where(returning & direct, jnp.inf, -jnp.inf)
        code = first_failure((stuck, Code.stalled))
        request = Request.at(y, below, correct=direct, claim=claim, code=code)
        return Move(
            request,
            _State(search, updates, slope, returning),
            stepped | (at.fresh & state.returning) | (at.fresh & ~turn.start),
        )
