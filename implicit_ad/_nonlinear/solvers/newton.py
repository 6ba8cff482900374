"""Newton's method with a line search, by itself and with others to fall back on."""

import enum
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..._compile.trees import select, when
from ..._core.noise import irregular
from ..._core.results import Code, first_failure
from ..._core.vectors import Flag, Scalar, Vector, length, maxima, nonzero_or_one
from ..descents import steihaug
from ..driver import Move, Turn
from ..evaluation import Evaluation, Request
from ..problem import Problem
from ..searches import Backtracking
from .stepping import Driven

# Up to this size a factorisation costs little more than a step with an old one. A larger
# one serves further steps while each cuts the correction to this fraction.
_SMALL, _REUSE_RATE = 16, 0.5
# A linear solve that fell short is good enough if its step gains at least this.
_MIN_RATE_IF_UNSOLVED = 0.9
# An attempt ends after this many steps that fail to halve its residual.
_PATIENCE = 16


class _Descent(enum.IntEnum):
    newton = 0
    undamped = 1
    steihaug = 2


class _State(eqx.Module):
    """The search's `direction` is `length` long, in the `size` of the unknowns at its start.

    Attributes:
        returning: The request that is out is for a Jacobian at that start.
        chord: The direction comes from an older Jacobian.
        unsolved: It comes from a linear solve that fell short.
        mark: The residual that the attempt has to halve. `idle` counts its steps since.
    """

    search: Backtracking
    size: Vector
    length: Scalar
    returning: Flag
    chord: Flag
    unsolved: Flag
    mark: Scalar
    idle: Int[Array, ""]


class _LineSearch(Driven):
    def _linearises(self, problem: Problem) -> bool:
        return True

    def _descent(self, attempt: Array) -> Any:
        return _Descent.newton

    def _start(self, problem: Problem, y: Vector) -> _State:
        zero, no = jnp.zeros((), y.dtype), jnp.array(False)
        size = jnp.zeros_like(problem.accuracy.at(y).size)
        return _State(Backtracking.empty(y), size, zero, no, no, no, zero, jnp.int32(0))

    def _receive(
        self, problem: Problem, state: _State, at: Evaluation, turn: Turn
    ) -> Move:
        search, direct, descent = (
            state.search,
            problem.backend.direct,
            self._descent(turn.attempt),
        )
        reuses = direct and at.y.size > _SMALL and not problem.unrolled
        turned, undamped = (
            descent == int(_Descent.steihaug),
            descent == int(_Descent.undamped),
        )
        direction = at.correction
        if self._attempts > 1:
            detour = lambda: _gauss_newton(problem, at, search.y, turn.start)
            direction = when(turned & at.fresh & turn.active, detour, direction)
        tolerances, sizes, own, contracted = maxima(
            *(
                direction / x
                for x in (at.scale.stop_tol, at.scale.size, at.scale.own_size)
            ),
            jnp.where(jnp.abs(at.correction) <= at.scale.stop_tol, 0, at.correction)
            / state.size,
        )

        at_start = turn.start | state.returning
        natural = at.solved & ~at.fresh & (at.merit < jnp.inf) & ~(turned | at_start)
        accepted = (
            at.fresh | (at.merit <= search.target) | (undamped & (at.merit < jnp.inf))
        )
        accepted |= natural & (contracted <= (1 - search.fraction / 2) * state.length)
        fast = (search.fraction == 1) & (contracted <= _REUSE_RATE * state.length)
        chord = (
            reuses & natural & fast & (not isinstance(undamped, jax.Array) or ~undamped)
        )
        moved = Backtracking.along(at, direction, tolerances, sizes)
        new = select(accepted | at_start, moved, search.halved())
        renewed = at.fresh | chord
        returning = jnp.where(accepted, ~renewed, state.chord & ~at_start)

        stepped = at.fresh & ~turn.start
        halved = turn.start | (at.fresh & (at.merit <= state.mark / 2))
        idle = jnp.where(
            halved | (at.error.noise <= 1), 0, state.idle + stepped.astype(jnp.int32)
        )
        impatient = (idle >= _PATIENCE) & (turn.attempt + 1 < self._attempts)
        unsolved = jnp.where(
            at.fresh, ~at.solved & (descent != int(_Descent.steihaug)), state.unsolved
        )
        slow = (
            stepped & state.unsolved & (at.merit > _MIN_RATE_IF_UNSOLVED * search.merit)
        )
        stuck = (new.exhausted & ~returning) | (at_start & (at.merit == jnp.inf))
        code = first_failure(
            (
                (slow | (stuck & unsolved)) & (not problem.backend.dense),
                Code.linear_solve_failed,
            ),
            (stuck | impatient, Code.stalled),
        )
        # Noise in some equations may hide what a very short step gains in others.
        short = (not direct) & at.fresh & (own < problem.accuracy.noise_level)
        target = jnp.where(undamped | short, jnp.finfo(at.y.dtype).max, new.target)
        target = jnp.where(returning, jnp.inf, -jnp.inf if reuses else target)
        y = jnp.where(returning | (code != 0), new.y, new.trial(problem))
        state = _State(
            new,
            jnp.where(renewed, at.scale.size, state.size),
            jnp.where(renewed, at.error.relative, state.length),
            returning,
            jnp.where(renewed, chord, state.chord),
            unsolved,
            jnp.where(halved, at.merit, state.mark),
            idle,
        )
        return Move(
            Request.at(y, target, correct=direct, code=code), state, stepped, chord
        )


class Newton(_LineSearch):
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


# Each attempt's descent, and roughly what multiple of the guess it starts from.
_ATTEMPTS = (
    (_Descent.newton, 1.0),
    (_Descent.undamped, 1.0),
    (_Descent.steihaug, 1.0),
    (_Descent.newton, 0.01),
    (_Descent.steihaug, 4.0),
    (_Descent.newton, -2.0),
    (_Descent.newton, 1.0),
)
_DESCENTS, _MULTIPLES = map(np.array, zip(*_ATTEMPTS, strict=True))


class Robust(_LineSearch):
    """The default solver for roots: `Newton`, with other methods to fall back on.

    If Newton's line search stalls, it starts again from `y0` without damping, which can
    leap over a local minimum of the residual. After that it takes Gauss-Newton steps in
    a trust region (Steihaug, 1983), which cope with a singular Jacobian: from `y0`, and
    then from displaced starts. The fallbacks form no dense matrix unless the linear
    solver does, and under `vmap` they cost nothing until a member needs them.

    Args:
        rtol: The relative error allowed in each unknown. `None` is 1e-9 in float64 and
            1e-5 in float32. It may be traced.
        atol: The absolute error allowed: a scalar or a pytree like `y0`. `None`
            follows the sizes of `y0` and of the solution.
        linear_solver: For the Jacobian: `Krylov`, `SparseLU` or a Lineax solver.
            `None` chooses by size and structure.

    Example:
        ```python
        solver = iad.Robust(rtol=1e-12)
        iad.root_find(lambda y, _: y**3 - 2 * y + 2, 0.0, solver=solver)  # -1.7693
        ```
    """

    _attempts = len(_ATTEMPTS)

    def _descent(self, attempt: Array) -> Array:
        return jax.lax.select_n(attempt, *_DESCENTS.astype(np.int32))

    def _origin(
        self, problem: Problem, y0: Vector, reached: Vector, attempt: Array
    ) -> Vector:
        multiple = jax.lax.select_n(attempt, *_MULTIPLES.astype(y0.dtype))
        size = jnp.where(y0 == 0, nonzero_or_one(problem.accuracy.largest_guess), y0)
        return jnp.where(multiple == 1, y0, multiple * size * irregular(y0))


def _gauss_newton(problem: Problem, at: Evaluation, last: Vector, start: Flag) -> Vector:
    """A step that lowers the linearised residual, at most twice as long as the last."""
    scale, unit = at.scale.size, nonzero_or_one(at.merit)
    forward = lambda v: at.jacobian(scale * v) / unit
    backward = lambda v: jax.linear_transpose(forward, at.y)(v)[0]
    try:
        gradient = backward(at.residual / unit)
    except ValueError:
        # `fn` holds a `lax.while_loop`, which has no transpose. The attempt is skipped.
        return jnp.zeros_like(at.y)
    radius = jnp.where(start, 1, 2 * length((at.y - last) / scale))
    normal = lambda v: backward(forward(v))
    return scale * steihaug(normal, gradient, radius, problem.layout.eps**0.5)
