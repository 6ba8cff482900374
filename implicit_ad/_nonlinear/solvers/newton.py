"""Newton's method with a line search, by itself and with others to fall back on."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._compile.trees import select, when
from ..._core.results import Code, first_failure
from ..._core.vectors import Count, Flag, Scalar, Vector, irregular, length, maxima
from ..accuracy import MIN_RATE, PATIENCE
from ..descents import steihaug
from ..evaluation import Evaluation, Move, Request, Turn
from ..problem import Problem
from ..searches import Backtracking
from .stepping import Driven

# Up to this size a factorisation costs little more than a step with an old one. A larger
# one serves further steps while each cuts the correction to this fraction.
_SMALL, _REUSE_RATE = 16, 0.5


class _Descent(enum.IntEnum):
    newton = 0
    undamped = 1
    steihaug = 2


class _State(NamedTuple):
    """The search's `direction` is `length` long, in the unknowns' `size` at its start.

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
    idle: Count


class _LineSearch(Driven):
    def _descent(self, attempt: Count) -> Any:
        return _Descent.newton

    def _start(self, problem: Problem, y: Vector) -> _State:
        zero, no = jnp.zeros((), y.dtype), jnp.array(False)
        size = jnp.zeros_like(problem.accuracy.at(y).size)
        return _State(Backtracking.empty(y), size, zero, no, no, no, zero, jnp.int32(0))

    def _receive(self, problem: Problem, state: Any, at: Evaluation, turn: Turn) -> Move:
        search, scale, direct = state.search, at.scale, problem.backend.direct
        descent, direction = jnp.int32(self._descent(turn.attempt)), at.correction
        turned, undamped = descent == _Descent.steihaug, descent == _Descent.undamped
        reuses = direct and at.y.size > _SMALL and not problem.unrolled
        if self._attempts > 1:
            detour = lambda: _gauss_newton(problem, at, search.y, turn.start)
            direction = when(turned & at.fresh & turn.active, detour, direction)
        missed = jnp.where(jnp.abs(at.correction) <= scale.stop_tol, 0, at.correction)
        ratios = (direction / x for x in (scale.stop_tol, scale.size, scale.own_size))
        tolerances, sizes, own, contracted = maxima(*ratios, missed / state.size)

        at_start, finite = turn.start | state.returning, at.merit < jnp.inf
        natural = at.solved & ~at.fresh & finite & ~(turned | at_start)
        accepted = at.fresh | (at.merit <= search.target) | (undamped & finite)
        accepted |= natural & (contracted <= (1 - search.fraction / 2) * state.length)
        fast = (search.fraction == 1) & (contracted <= _REUSE_RATE * state.length)
        chord = reuses & natural & fast & ~undamped
        moved = Backtracking.along(at, direction, tolerances, sizes)
        new = select(accepted | at_start, moved, search.halved())
        renewed = at.fresh | chord
        returning = jnp.where(accepted, ~renewed, state.chord & ~at_start)

        stepped = at.fresh & ~turn.start
        # A point is a step when it is accepted, and not again when it is linearised.
        advanced = accepted & ~at_start
        halved = turn.start | (at.fresh & (at.merit <= state.mark / 2))
        idle = state.idle + jnp.int32(stepped)
        idle = jnp.where(halved | (at.error.noise <= 1), 0, idle)
        impatient = (idle >= PATIENCE) & (turn.attempt + 1 < self._attempts)
        unsolved = jnp.where(at.fresh, ~at.solved & ~turned, state.unsolved)
        # A linear solve that fell short is good enough if its step plainly gains.
        slow = stepped & state.unsolved & (at.merit > MIN_RATE * search.merit)
        stuck = (new.exhausted & ~returning) | (at_start & ~finite)
        blamed = (slow | (stuck & unsolved)) & (not problem.backend.dense)
        stalled = stuck | impatient
        code = first_failure((blamed, Code.linear_solve_failed), (stalled, Code.stalled))
        # Noise in some equations may hide what a very short step gains in others.
        short = (not direct) & at.fresh & (own < problem.accuracy.noise_level)
        target = jnp.where(undamped | short, jnp.finfo(at.y.dtype).max, new.target)
        target = jnp.where(returning, jnp.inf, -jnp.inf if reuses else target)
        y = jnp.where(returning | (code != 0), new.y, new.trial(problem))
        old = state.size, state.length, state.chord
        size, reach, aged = select(renewed, (scale.size, at.error.relative, chord), old)
        mark = jnp.where(halved, at.merit, state.mark)
        state = _State(new, size, reach, returning, aged, unsolved, mark, idle)
        return Move(Request.at(y, target, code, correct=direct), state, advanced, chord)


class Newton(_LineSearch):
    """Newton's method with a backtracking line search.

    A step is accepted if it lowers the residual, or if it shortens the next correction,
    a test that does not depend on the scale of the equations (Deuflhard, *Newton Methods
    for Nonlinear Problems*, 2004). A factorisation is reused while convergence is fast.
    With an iterative linear solver the steps are inexact, and tighten as they converge
    (Eisenstat and Walker, 1996). For `minimise` and `least_squares` a trust region takes
    the place of the line search, as in their default solver.
    It takes the `rtol`, `atol` and `linear_solver` of `AbstractNonlinearSolver`.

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
    It takes the `rtol`, `atol` and `linear_solver` of `AbstractNonlinearSolver`.

    Example:
        ```python
        solver = iad.Robust(rtol=1e-12)
        iad.root_find(lambda y, _: y**3 - 2 * y + 2, 0.0, solver=solver)  # -1.7693
        ```
    """

    _attempts = len(_ATTEMPTS)

    def _descent(self, attempt: Count) -> Count:
        return jax.lax.select_n(attempt, *_DESCENTS.astype(np.int32))

    def _origin(self, problem: Problem, y0: Vector, reached: Vector, k: Count) -> tuple:
        multiple = jax.lax.select_n(k, *_MULTIPLES.astype(y0.dtype))
        largest = problem.accuracy.largest_guess
        size = jnp.where(y0 == 0, jnp.where(largest > 0, largest, 1), y0)
        return jnp.where(multiple == 1, y0, multiple * size * irregular(y0)), 0


def _gauss_newton(problem: Problem, at: Evaluation, last: Vector, start: Flag) -> Vector:
    """A step that lowers the linearised residual, at most twice as long as the last."""
    scale, unit = at.scale.size, jnp.where(at.merit > 0, at.merit, 1)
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
