"""The default solver for minima and fits."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..._compile.trees import select, when
from ..._core.results import Code, first_failure
from ..._core.vectors import Flag, Scalar, Vector, dot, length, maxima, nonzero_or_one
from ..bounds import Box
from ..convergence import objective_noise
from ..descents import dogleg, levenberg_marquardt
from ..driver import Move, Turn
from ..evaluation import Evaluation, Request
from ..problem import Fit, Problem
from ..searches import TrustRadius
from .stepping import Driven

# An attempt ends after this many steps that together gain no more than noise could hide.
_PATIENCE = 16


class _State(eqx.Module):
    """Steps lie within `length(step / unit) <= search.radius`.

    Attributes:
        returning: The request that is out is for the model at the search's start.
        mark: The last objective that was plainly lower. `idle` counts the steps since.
    """

    search: TrustRadius
    unit: Vector
    returning: Flag
    mark: Scalar
    idle: Int[Array, ""]


class TrustRegion(Driven):
    """Newton's method for minima, and Gauss-Newton's for fits, in a trust region.

    The step is Levenberg and Marquardt's or, with no dense model, a dogleg. Each attempt
    goes on from where the last ended, or from a lower point that the check has found.
    """

    _attempts = 4
    _gauss_newton = True

    def _linearises(self, problem: Problem) -> bool:
        return True

    def _origin(self, problem: Problem, y0: Vector, reached: Vector, attempt: Array) -> Vector:
        return reached

    def _start(self, problem: Problem, y: Vector) -> _State:
        search = TrustRadius.empty(y)
        return _State(search, jnp.ones_like(y), search.hidden, search.merit, jnp.int32(0))

    def _receive(self, problem: Problem, state: _State, at: Evaluation, turn: Turn) -> Move:
        at_start, search = turn.start | state.returning, state.search
        accepted, radius = search.judge(at)
        stepped = accepted & ~at_start
        unit, first_radius = _metric(problem, at, state.unit, turn.start)
        unit = jnp.where(stepped | turn.start, unit, state.unit)
        radius = jnp.where(turn.start, first_radius, jnp.where(at_start, search.radius, radius))
        y, merit = select(stepped | at_start, (at.y, at.merit), (search.y, search.merit))
        search = dataclasses.replace(search, radius=radius, y=y, merit=merit)
        # The model at the start survives only a rejected trial that had none of its own.
        returning = ~stepped & ~at_start & (at.fresh | (at.model is None))

        step, slope, predicted = _descend(problem, at, y, unit, radius, turn.active & ~returning)
        search, target = search.trying(problem, step, length(step / unit), slope, predicted)
        plain = turn.start | (stepped & (merit < state.mark - objective_noise(problem, merit)))
        idle = jnp.where(plain, 0, state.idle + stepped.astype(jnp.int32))
        futile = ~returning & ~(maxima(step / at.scale.stop_tol)[0] > 1)
        code = first_failure(
            (at_start & ~at.fresh, Code.diverged),
            (futile | (idle >= _PATIENCE) | ~(radius > 0), Code.stalled),
        )
        trial = jnp.where(returning | (code != 0), y, _landed(problem, y, step))
        request = Request.at(trial, jnp.where(returning, jnp.inf, target), code=code)
        mark = jnp.where(plain, merit, state.mark)
        return Move(request, _State(search, unit, returning, mark, idle), stepped)


def _landed(problem: Problem, y: Vector, step: Vector) -> Vector:
    """`y + step`, which is exactly on any bound that the step was cut at."""
    if (box := problem.box) is None:
        return y + step
    point = jnp.where(step <= box.lower - y, box.lower, y + step)
    return box.clip(jnp.where(step >= box.upper - y, box.upper, point))


def _descend(
    problem: Problem, at: Evaluation, y: Vector, unit: Vector, radius: Scalar, wanted: Flag
) -> tuple[Vector, Scalar, Scalar]:
    """A step from `y`, the gradient's product with it, and the change that is predicted."""
    box, model = problem.box, at.model
    room = None if box is None else Box(box.lower - y, box.upper - y)
    if model is not None:
        step = levenberg_marquardt(model, unit, radius, room, wanted, problem.backend.tiny)
        return step, dot(model.gradient, step), model.change(step)

    def matrix_free() -> tuple[Vector, Scalar, Scalar]:
        gradient, newton = (jnp.where(at.free, x, 0) for x in (at.residual, at.correction))
        hessian = lambda x: unit * at.jacobian(unit * x)
        step = unit * dogleg(hessian, unit * gradient, newton / unit, radius)
        step = step if room is None else room.clip(step)
        slope = dot(gradient, step)
        return step, slope, slope + dot(step, at.jacobian(step)) / 2

    return when(wanted, matrix_free, (jnp.zeros_like(y), 0 * radius, 0 * radius))


def _metric(problem: Problem, at: Evaluation, unit: Vector, start: Flag) -> tuple[Vector, Scalar]:
    """The unit of each unknown, and the radius to start with."""
    import os
    mode, R = os.environ.get("METRIC", "size"), float(os.environ.get("R", 0.1))
    y, model = at.y, at.model
    if model is None:
        # Unequal units would only spoil the conditioning of the iterative solves.
        largest, newton = maxima(y, at.correction)
        first = jnp.where(largest > 0, largest, nonzero_or_one(newton))
        return jnp.where(start, first, unit), length(jnp.ones_like(y))
    if mode == "more":
        unit = jnp.where(start, 1 / model.scale, jnp.minimum(unit, 1 / model.scale))
        r = length(y / unit)
        return unit, R * jnp.where(r > 0, r, nonzero_or_one(length(model.gradient * unit)))
    natural = length(model.gradient / model.scale) / model.scale
    zero = jnp.abs(y) <= 1e-8 * jnp.fmin(natural, jnp.maximum(maxima(y)[0], 1))
    first = jnp.where(zero, natural, jnp.abs(y))
    first = jnp.where((first > 0) & (first < jnp.inf), first, at.scale.size)
    unit = jnp.where(start, first, jnp.maximum(unit, jnp.abs(y)))
    return unit, (R if isinstance(problem, Fit) else 1) * length(jnp.ones_like(y))
