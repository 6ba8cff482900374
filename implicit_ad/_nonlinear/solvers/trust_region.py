"""The default solver for minima and fits."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from ..._compile.trees import select, when
from ..._core.results import Code, first_failure
from ..._core.vectors import Count, Flag, Scalar, Vector, dot, length, maxima
from ..accuracy import PATIENCE
from ..bounds import Box
from ..constrained.path import follow
from ..descents import dogleg, levenberg_marquardt
from ..evaluation import Evaluation, Move, Request, Turn
from ..problem import Fit, Problem
from ..searches import TrustRadius
from .stepping import Driven

# A fit's first step changes its unknowns by about this fraction. A longer one may push a
# rate to where the data no longer feel it (Transtrum and Sethna, 2012).
_FIRST_RADIUS = 0.1
# A unit shrinks with its unknown, but by no more in a step than NL2SOL's scales may.
_MIN_SHRINK = 0.6


class _Progress(NamedTuple):
    """The last objective and Newton decrement to fall plainly, and the steps since."""

    merit: Scalar
    decrement: Scalar
    idle: Count

    def after(self, problem: Problem, at: Evaluation, stepped: Flag, start: Flag) -> Any:
        noise = problem.accuracy.objective_noise * jnp.abs(at.merit)
        lower = start | (stepped & (at.merit < self.merit - noise))
        decrement = jnp.abs(dot(jnp.where(at.free, at.residual, 0), at.correction))
        nearer = lower | (stepped & at.solved & (decrement < self.decrement / 2))
        idle = self.idle + jnp.int32(stepped)
        rest = select(nearer, (decrement, 0), (self.decrement, idle))
        return _Progress(jnp.where(lower, at.merit, self.merit), *rest)


class _Contact(NamedTuple):
    """How many unknowns are `free`, and how many steps in a row have changed that."""

    free: Count
    changes: Count

    def after(self, at: Evaluation, stepped: Flag, start: Flag) -> "_Contact":
        free = jnp.sum(at.free, dtype=jnp.int32)
        changes = jnp.where(start | (free == self.free), 0, self.changes + 1)
        return select(stepped | start, _Contact(free, changes), self)


class _State(NamedTuple):
    """Steps lie within `length(step / unit) <= search.radius`. The request that is out
    may be `returning` to the search's start for its model, or `mending` a poor trial."""

    search: TrustRadius
    unit: Vector
    returning: Flag
    mending: Flag
    progress: _Progress
    contact: _Contact | None


class TrustRegion(Driven):
    """Newton's method for minima, and Gauss-Newton's for fits, in a trust region.

    The step is Levenberg and Marquardt's or, with no dense model, a dogleg. In a curved
    valley a fit's poor trial is solved for again, with the residuals that it met: a
    second-order correction (Fletcher, 1982). Each attempt goes on from where the last
    ended, or from a lower point that the check has found. On a mesh with bounds, it first
    follows the interior path, and an attempt ends if the edge of the contact only creeps.
    """

    _attempts, _gauss_newton = 4, True

    def _origin(self, problem: Problem, y0: Vector, reached: Vector, k: Count) -> tuple:
        if not _may_creep(problem):
            return reached, 0
        return when(k > 0, lambda: follow(problem, reached), (reached, jnp.int32(0)))

    def _start(self, problem: Problem, y: Vector) -> _State:
        zero, no = jnp.zeros((), y.dtype), jnp.array(False)
        search = TrustRadius(zero, y, zero, zero, zero, zero, no)
        progress = _Progress(zero, zero, jnp.int32(0))
        contact = _Contact(jnp.int32(0), jnp.int32(0)) if _may_creep(problem) else None
        return _State(search, jnp.ones_like(y), no, no, progress, contact)

    def _receive(self, problem: Problem, state: Any, at: Evaluation, turn: Turn) -> Move:
        at_start, last, unit = turn.start | state.returning, state.search, state.unit
        # The rounding of entries that have converged would hide what small ones gain.
        rounded = jnp.abs(at.correction) <= 4 * problem.layout.eps * jnp.abs(at.y)
        at = at._replace(correction=jnp.where(rounded, 0, at.correction))
        accepted, radius = last.judge(at)
        stepped, mendable, mending = accepted & ~at_start, False, jnp.array(False)
        if at.misfit is not None:
            mendable, mended = ~at.model.secant.helps, at.model.corrected(at.y, at.misfit)
            poor = ~at_start & ~at.fresh & (at.merit < jnp.inf)
            mending = mendable & poor & ~state.mending
            at = at._replace(model=select(mending, mended, at.model))
        if at.model is not None or problem.backend.direct:
            shrink = jnp.maximum(jnp.fmin(jnp.abs(at.y / last.y), 1), _MIN_SHRINK)
            unit = jnp.where(stepped, jnp.maximum(shrink * unit, jnp.abs(at.y)), unit)
        radius = jnp.where(at_start | mending, last.radius, radius)
        unit, radius = select(turn.start, _first_region(problem, at), (unit, radius))
        y, merit = select(stepped | at_start, (at.y, at.merit), (last.y, last.merit))
        # The model at the start survives only a rejected trial that had none of its own.
        returning = ~stepped & ~at_start & (at.fresh | (at.model is None))

        step, *trial = _descend(problem, at, y, unit, radius, turn.active & ~returning)
        trial = select(mending, last[3:6], (length(step / unit), *trial))
        search = TrustRadius._make([radius, y, merit, *trial, last.hidden])
        search, target = search.trying(problem, step, mendable & ~mending)
        progress = state.progress.after(problem, at, stepped, turn.start)
        contact, creeps = state.contact, jnp.array(False)
        if contact is not None:
            contact = contact.after(at, stepped, turn.start)
            creeps = (contact.changes >= PATIENCE) & (turn.attempt + 1 < self._attempts)
        futile = ~returning & ~mending & ~(maxima(step / at.scale.stop_tol)[0] > 1)
        code = first_failure(
            (at_start & ~at.fresh, Code.diverged),
            (futile | ~(radius > 0), Code.stalled),
            # A valley that is followed ever more slowly may have no end.
            ((progress.idle >= PATIENCE) | creeps, Code.not_a_solution),
        )
        point = y + step if problem.box is None else problem.box.landed(y, step)
        point = jnp.where(returning | (code != 0), y, point)
        request = Request.at(point, jnp.where(returning, jnp.inf, target), code)
        state = _State(search, unit, returning, mending, progress, contact)
        return Move(request, state, stepped)


def _may_creep(problem: Problem) -> bool:
    """Whether a step frees only the neighbours of the unknowns that are free already."""
    return problem.box is not None and problem.backend.name in ("sparse", "multigrid")


def _descend(
    problem: Problem, at: Evaluation, y: Vector, unit: Vector, radius: Scalar, due: Flag
) -> tuple[Vector, Scalar, Scalar]:
    """A step from `y`, the slope along it, and the change that is predicted."""
    box, model = problem.box, at.model
    room = None if box is None else Box(box.lower - y, box.upper - y)
    if model is not None:
        step = levenberg_marquardt(model, unit, radius, room, due, problem.backend.tiny)
        return step, dot(model.gradient, step), model.change(step)

    def matrix_free() -> tuple[Vector, Scalar, Scalar]:
        moving = at.free & ~(at.solved & (at.correction == 0))
        gradient, newton = select(moving, (at.residual, at.correction), (0, 0))
        hessian = lambda x: unit * at.jacobian(unit * x)
        step = unit * dogleg(hessian, unit * gradient, newton / unit, radius)
        step = step if room is None else room.clip(step)
        slope = dot(gradient, step)
        return step, slope, slope + dot(step, at.jacobian(step)) / 2

    return when(due, matrix_free, (jnp.zeros_like(y), 0 * radius, 0 * radius))


def _first_region(problem: Problem, at: Evaluation) -> tuple[Vector, Scalar]:
    """The unit of each unknown at the start, and the radius."""
    size, model, radius = jnp.abs(at.y), at.model, length(jnp.ones_like(at.y))
    largest, newton = maxima(size, at.correction)
    if model is None:
        # Unequal units would only spoil the conditioning of the iterative solves.
        return jnp.where(largest > 0, largest, jnp.where(newton > 0, newton, 1)), radius
    # An unknown that starts from zero has no size, and takes Moré's (1978) unit.
    natural = length(model.gradient / model.scale) / model.scale
    floor = problem.layout.eps**0.5 * jnp.fmin(natural, jnp.maximum(largest, 1))
    unit = jnp.where(size <= floor, natural, size)
    unit = jnp.where((unit > 0) & (unit < jnp.inf), unit, at.scale.size)
    return unit, (_FIRST_RADIUS if isinstance(problem, Fit) else 1) * radius
