"""The default solver for minima and fits."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..._compile.trees import select, when
from ..._core.results import Code, first_failure
from ..._core.vectors import Flag, Scalar, Vector, dot, length, maxima, nonzero_or_one
from ..bounds import Box
from ..descents import dogleg, levenberg_marquardt
from ..driver import Move, Turn
from ..evaluation import Evaluation, Request
from ..problem import Fit, Problem
from ..searches import TrustRadius
from .stepping import Driven

# An attempt ends after this many steps that together gain no more than noise could hide.
_PATIENCE = 16
# A fit's first step changes its unknowns by about this fraction. A longer one may push a
# rate to where the data no longer feel it (Transtrum and Sethna, 2012).
_FIRST_RADIUS = 0.1
# A unit shrinks with its unknown, but by no more in a step than NL2SOL's scales may.
_MIN_SHRINK = 0.6


class _State(eqx.Module):
    """Steps lie within `length(step / unit) <= search.radius`.

    Attributes:
        returning: The request that is out is for the model at the search's start.
        mending: It is for the second-order correction of a poor trial.
        mark: The last objective that was plainly lower.
        decrement: The last Newton decrement that was plainly lower.
        idle: The steps since either.
    """

    search: TrustRadius
    unit: Vector
    returning: Flag
    mending: Flag
    mark: Scalar
    decrement: Scalar
    idle: Int[Array, ""]


class TrustRegion(Driven):
    """Newton's method for minima, and Gauss-Newton's for fits, in a trust region.

    The step is Levenberg and Marquardt's or, with no dense model, a dogleg. In a curved
    valley a fit's poor trial is solved for again, with the residuals that it met: a
    second-order correction (Fletcher, 1982). Each attempt goes on from where the last
    ended, or from a lower point that the check has found.
    """

    _attempts = 4
    _gauss_newton = True

    def _linearises(self, problem: Problem) -> bool:
        return True

    def _origin(
        self, problem: Problem, y0: Vector, reached: Vector, attempt: Array
    ) -> Vector:
        return reached

    def _start(self, problem: Problem, y: Vector) -> _State:
        search = TrustRadius.empty(y)
        no, zero = search.hidden, search.merit
        return _State(search, jnp.ones_like(y), no, no, zero, zero, jnp.int32(0))

    def _receive(
        self, problem: Problem, state: _State, at: Evaluation, turn: Turn
    ) -> Move:
        at_start, last = turn.start | state.returning, state.search
        accepted, radius = last.judge(at)
        stepped, mendable, mending = accepted & ~at_start, False, jnp.array(False)
        if at.misfit is not None:
            mendable = ~at.model.secant.helps
            mending = (
                mendable & ~(at_start | at.fresh | state.mending) & (at.merit < jnp.inf)
            )
            at = dataclasses.replace(
                at, model=select(mending, at.model.corrected(at.y, at.misfit), at.model)
            )
        first_unit, first_radius = _first_region(problem, at)
        unit = state.unit if at.model is None else _followed(state.unit, last.y, at.y)
        unit = jnp.where(turn.start, first_unit, jnp.where(stepped, unit, state.unit))
        radius = jnp.where(at_start | mending, last.radius, radius)
        radius = jnp.where(turn.start, first_radius, radius)
        y, merit = select(stepped | at_start, (at.y, at.merit), (last.y, last.merit))
        # The model at the start survives only a rejected trial that had none of its own.
        returning = ~stepped & ~at_start & (at.fresh | (at.model is None))

        step, *trial = _descend(problem, at, y, unit, radius, turn.active & ~returning)
        trial = select(mending, [last.length, last.slope, last.predicted], trial)
        search = dataclasses.replace(last, radius=radius, y=y, merit=merit)
        search, target = search.trying(problem, step, *trial, mendable & ~mending)
        mark, decrement, idle = _progress(problem, state, at, stepped, turn.start)
        futile = ~returning & ~mending & ~(maxima(step / at.scale.stop_tol)[0] > 1)
        code = first_failure(
            (at_start & ~at.fresh, Code.diverged),
            (futile | (idle >= _PATIENCE) | ~(radius > 0), Code.stalled),
        )
        point = jnp.where(returning | (code != 0), y, _landed(problem, y, step))
        request = Request.at(point, jnp.where(returning, jnp.inf, target), code=code)
        state = _State(search, unit, returning, mending, mark, decrement, idle)
        return Move(request, state, stepped)


def _progress(
    problem: Problem, state: _State, at: Evaluation, stepped: Flag, start: Flag
) -> tuple[Scalar, Scalar, Array]:
    """The state's next `mark`, `decrement` and `idle`."""
    noise = problem.accuracy.objective_noise * jnp.abs(at.merit)
    lower = start | (stepped & (at.merit < state.mark - noise))
    decrement = jnp.abs(dot(jnp.where(at.free, at.residual, 0), at.correction))
    nearer = lower | (stepped & at.solved & (decrement < state.decrement / 2))
    return (
        jnp.where(lower, at.merit, state.mark),
        jnp.where(nearer, decrement, state.decrement),
        jnp.where(nearer, 0, state.idle + stepped.astype(jnp.int32)),
    )


def _landed(problem: Problem, y: Vector, step: Vector) -> Vector:
    """`y + step`, which is exactly on any bound that the step was cut at."""
    if (box := problem.box) is None:
        return y + step
    point = jnp.where(step <= box.lower - y, box.lower, y + step)
    return box.clip(jnp.where(step >= box.upper - y, box.upper, point))


def _descend(
    problem: Problem,
    at: Evaluation,
    y: Vector,
    unit: Vector,
    radius: Scalar,
    wanted: Flag,
) -> tuple[Vector, Scalar, Scalar, Scalar]:
    """A step from `y`, its length, the slope along it, and the change that is predicted."""
    box, model = problem.box, at.model
    room = None if box is None else Box(box.lower - y, box.upper - y)
    if model is not None:
        step = levenberg_marquardt(
            model, unit, radius, room, wanted, problem.backend.tiny
        )
        return step, length(step / unit), dot(model.gradient, step), model.change(step)

    def matrix_free() -> tuple[Vector, Scalar, Scalar, Scalar]:
        gradient, newton = (
            jnp.where(at.free, x, 0) for x in (at.residual, at.correction)
        )
        hessian = lambda x: unit * at.jacobian(unit * x)
        step = unit * dogleg(hessian, unit * gradient, newton / unit, radius)
        step = step if room is None else room.clip(step)
        slope = dot(gradient, step)
        return step, length(step / unit), slope, slope + dot(step, at.jacobian(step)) / 2

    return when(
        wanted, matrix_free, (jnp.zeros_like(y), 0 * radius, 0 * radius, 0 * radius)
    )


def _first_region(problem: Problem, at: Evaluation) -> tuple[Vector, Scalar]:
    """The unit of each unknown at the start, and the radius."""
    y, model, radius = at.y, at.model, length(jnp.ones_like(at.y))
    largest, newton = maxima(y, at.correction)
    if model is None:
        # Unequal units would only spoil the conditioning of the iterative solves.
        return jnp.where(largest > 0, largest, nonzero_or_one(newton)), radius
    # An unknown that starts from zero has no size, and takes Moré's (1978) unit.
    natural = length(model.gradient / model.scale) / model.scale
    zero = jnp.abs(y) <= problem.layout.eps**0.5 * jnp.fmin(
        natural, jnp.maximum(largest, 1)
    )
    unit = jnp.where(zero, natural, jnp.abs(y))
    unit = jnp.where((unit > 0) & (unit < jnp.inf), unit, at.scale.size)
    return unit, (_FIRST_RADIUS if isinstance(problem, Fit) else 1) * radius


def _followed(unit: Vector, before: Vector, after: Vector) -> Vector:
    shrink = jnp.maximum(jnp.fmin(jnp.abs(after / before), 1), _MIN_SHRINK)
    return jnp.maximum(shrink * unit, jnp.abs(after))
