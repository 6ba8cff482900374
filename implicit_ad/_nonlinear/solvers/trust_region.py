"""The default solver for minima and fits."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jaxtyping import Array, Int

from ..._core.results import Code, first_failure
from ..._core.trees import select, stop_gradient, when
from ..._core.vectors import (
    Flag,
    Scalar,
    Vector,
    all_finite,
    diagonal,
    dot,
    length,
    max_norm,
    max_ratio,
    nonzero_or_one,
)
from ..._linear.backend import Operator
from ..problem import Fit, Quadratic, restrict
from .base import ESTIMATE_RTOL, Status, Tracked, Work
from .progress import Progress
from .secant import Curvature, missed_curvature
from .subproblem import levenberg, steihaug, to_boundary

_RADIUS_RULE: Any = optx.ClassicalTrustRegion(
    high_cutoff=0.75, low_cutoff=0.1, high_constant=2.0, low_constant=0.4
)
_MAX_CG_STEPS = 100
_MAX_TRIALS = 60
# An ill-conditioned fit still gains digits over dozens of steps that noise hides.
_MAX_UNSEEN = 64
_CAUTIOUS, _NEGLIGIBLE = 0.04, 1e-8
_EXCELLENT, _LEAP = 0.01, 4.0


class _Move(eqx.Module):
    """The last step, for the next gradient to judge.

    Attributes:
        step: The change in `y`.
        gradient: The gradient before it.
        predicted: The change in the objective that the model predicted.
        unseen: Noise in the objective hid the true change.
    """

    step: Vector
    gradient: Vector
    predicted: Scalar
    unseen: Flag


class _State(eqx.Module):
    """Steps lie within `length(scale * step) <= radius`.

    `curvature` is the part of a dense fit's Hessian that Gauss-Newton leaves out, as
    far as the steps have shown it. `unseen` counts the steps whose gain noise has hidden.
    """

    status: Status
    work: Work
    progress: Progress
    correction: Vector
    scale: Vector
    radius: Scalar
    move: _Move
    curvature: Curvature | None
    unseen: Int[Array, ""]


class _Trial(eqx.Module):
    y: Vector
    merit: Scalar
    move: _Move
    radius: Scalar
    accepted: Flag
    count: Int[Array, ""]


class TrustRegion(Tracked):
    """Newton's method for minima, and Gauss-Newton's for fits, in a trust region.

    The step is Levenberg and Marquardt's, or without a dense Hessian a dogleg from
    Steihaug's point to Newton's. Optimistix's classical rule accepts it and sets the
    next radius. Each unknown is measured against the largest size that it has had, and
    those that a bound holds are left out.
    """

    def init(self, problem: Any, y: Vector) -> _State:
        zeros, zero = jnp.zeros_like(y), jnp.zeros((), y.dtype)
        secant = isinstance(problem, Fit) and problem.backend.dense
        return _State(
            Status.start(y),
            Work.none(),
            Progress.start(y),
            correction=jnp.full_like(y, jnp.nan),
            scale=zeros,
            radius=zero,
            move=_Move(zeros, zeros, zero, jnp.array(False)),
            curvature=jnp.outer(zeros, zeros) if secant else None,
            unseen=jnp.int32(0),
        )

    def step(self, problem: Any, y: Vector, state: _State) -> tuple[Vector, _State, Flag]:
        model = problem.model(y)
        model, curvature = _with_secant(problem, y, model, state)
        free = problem.free(y, model.gradient)
        gradient = jnp.where(free, model.gradient, 0)
        hessian = restrict(model.hessian, free)
        factors = problem.factorise(hessian)
        newton, found = problem.solve(factors, hessian, -gradient, ESTIMATE_RTOL)
        exact = max_norm(gradient) == 0
        newton = jnp.where(exact, 0, newton)
        correction = stop_gradient(jnp.where(found | exact, newton, jnp.nan))

        frozen, at, gradient = stop_gradient((problem, y, gradient))
        known = state.status.merit < jnp.inf
        merit = stop_gradient(jnp.where(known, state.status.merit, model.objective))
        progress = _progress(frozen, at, merit, correction, state)
        local = Quadratic(merit, gradient, hessian.constant())
        whole = Quadratic(merit, stop_gradient(model.gradient), model.hessian.constant())
        scale, radius = _region(frozen, at, whole, state)
        stop = progress.converged | progress.stagnant | ~all_finite(gradient)
        trial = _search(frozen, at, local, stop_gradient(newton), scale, radius, stop)
        move = dataclasses.replace(trial.move, gradient=stop_gradient(model.gradient))

        y_next = jnp.where(progress.converged, frozen.clip(at + correction), trial.y)
        if problem.unrolled:
            y_next += _tangent_of(problem, y, newton, found, y_next - at, scale)
        done = progress.converged
        code = first_failure(
            (~(all_finite(gradient) & jnp.isfinite(merit)), Code.diverged),
            (~done & ~trial.accepted, Code.stalled),
        )
        status, work = Status(trial.merit, code), state.work.plus(1 + trial.count, 1)
        unseen = state.unseen + move.unseen
        rest = correction, scale, trial.radius, move, stop_gradient(curvature), unseen
        onward = y_next, _State(status, work, progress, *rest)
        smooth = all_finite(gradient)
        if hessian.dense is not None:
            smooth &= all_finite(hessian.dense)
        back = ~smooth & ~done & jnp.isfinite(merit) & (max_norm(state.move.step) > 0)
        y_next, state = select(back, _retreat(y, state), onward)
        # If the minimum is not isolated, no correction shrinks: only the check can tell.
        near = frozen.accuracy.within_noise(at, correction)
        adrift = move.unseen & ~near & (unseen >= _MAX_UNSEEN)
        return y_next, state, done | adrift

    def _correction(self, problem: Any, y: Vector, state: _State) -> Vector:
        return state.correction

    def _resume(self, problem: Any, y: Vector, state: _State, error: Scalar) -> _State:
        code = first_failure((state.progress.converged, Code.not_a_solution))
        return dataclasses.replace(state, status=Status(state.status.merit, code))


def _progress(
    problem: Any, y: Vector, merit: Scalar, correction: Vector, state: _State
) -> Progress:
    # A step that plainly lowered the objective is no noise, however short it was.
    plain = -state.move.predicted > problem.accuracy.blur(merit)
    progress = select(plain & ~state.move.unseen, Progress.start(y), state.progress)
    return progress.update(problem, y, correction, patience=5)


def _retreat(y: Vector, state: _State) -> tuple[Vector, _State]:
    """Take back half of a step that has ended where the derivatives are not finite, as
    they are at the edge of a square root's domain."""
    step = state.move.step / 2
    state = dataclasses.replace(
        state,
        status=Status.start(y),
        work=state.work.plus(1, 1),
        radius=length(state.scale * step) / 2,
        move=dataclasses.replace(state.move, step=step, unseen=jnp.array(False)),
    )
    return y - step, state


def _search(
    problem: Any,
    y: Vector,
    model: Quadratic,
    newton: Vector,
    scale: Vector,
    radius: Scalar,
    skip: Flag,
) -> _Trial:
    """Shrink the region until a step within it is accepted."""
    accuracy = problem.accuracy
    change = lambda step: dot(step, model.gradient + model.hessian.matvec(step) / 2)
    blur = accuracy.blur(model.objective)

    def attempt(last: _Trial) -> _Trial:
        intended = _step_within(problem, model, newton, scale, last.radius)
        trial = problem.clip(y + intended)
        step, merit = trial - y, problem.merit(trial)
        predicted, actual = change(step), merit - model.objective
        factor, seen = _judge(predicted, actual)
        short = max_norm(intended / nonzero_or_one(y)) <= accuracy.noise_level
        unseen = ~seen & (short | ((-predicted <= blur) & (actual <= blur)))
        accepted = (seen | unseen) & (predicted < 0) & jnp.isfinite(merit)
        factor = jnp.where(accepted, jnp.maximum(factor, 1), _RADIUS_RULE.low_constant)
        radius = factor * jnp.fmin(length(scale * intended), last.radius)
        move = _Move(step, model.gradient, predicted, unseen)
        moved = _Trial(trial, merit, move, radius, accepted, last.count + 1)
        futile = max_ratio(intended, accuracy.aim(y)) <= 1e-3
        count = jnp.where(futile, _MAX_TRIALS + moved.count, moved.count)
        return select(
            accepted, moved, dataclasses.replace(last, radius=radius, count=count)
        )

    no, still = jnp.array(False), jnp.zeros_like(y)
    move = _Move(still, still, jnp.zeros_like(radius), no)
    start = _Trial(y, model.objective, move, radius, no, jnp.int32(0))
    searching = lambda last: ~skip & ~last.accepted & (last.count < _MAX_TRIALS)
    end = jax.lax.while_loop(searching, attempt, start)
    return dataclasses.replace(end, count=end.count % _MAX_TRIALS)


def _judge(predicted: Scalar, actual: Scalar) -> tuple[Scalar, Flag]:
    """The factor for the radius, and whether to accept the step."""
    # The rule needs the model only along the step, where it is a number.
    one, zero = jnp.ones_like(actual), jnp.zeros_like(actual)
    model = optx.FunctionInfo.EvalGradHessian(
        zero, predicted, lx.DiagonalLinearOperator(zero)
    )
    outcome, state = optx.FunctionInfo.Eval(actual), _RADIUS_RULE.init(zero, model)
    factor, accept, _, _ = _RADIUS_RULE.step(False, zero, one, model, outcome, state)
    # A model that is all but exact may be trusted much further.
    factor = jnp.where(jnp.abs(actual / predicted - 1) < _EXCELLENT, _LEAP, factor)
    return factor.astype(actual.dtype), accept


def _step_within(
    problem: Any, model: Quadratic, newton: Vector, scale: Vector, radius: Scalar
) -> Vector:
    """A step within the region that lowers the model."""
    hessian = lambda x: model.hessian.matvec(x / scale) / scale
    gradient, target = model.gradient / scale, scale * newton
    change = lambda x: dot(x, gradient + hessian(x) / 2)
    fits, dense = length(target) <= radius, model.hessian.dense
    inner = steihaug(hessian, gradient, radius, 0.1, min(2 * scale.size, _MAX_CG_STEPS))
    if dense is None:
        onward = to_boundary(inner / radius, (target - inner) / radius)
        outer = inner + jnp.minimum(onward, 1) * (target - inner)
    else:
        matrix = dense / scale[:, None] / scale[None, :]
        outer = levenberg(problem, matrix, gradient, radius, wanted=~fits)
    outer = jnp.where(fits, target, outer)
    # With negative curvature the Newton point is a saddle, and may be the worse.
    return jnp.where(change(outer) <= 0.9 * change(inner), outer, inner) / scale


def _first_sizes(y: Vector, model: Quadratic) -> Vector:
    """How far each unknown may be expected to move: its own size, unless that is zero."""
    gradient, hessian, largest = model.gradient, model.hessian, max_norm(y)
    if hessian.dense is None:
        # Unequal sizes would only spoil the conditioning of the iterative solves.
        unit = gradient / nonzero_or_one(length(gradient))
        steepest = max_norm(gradient) / jnp.abs(dot(unit, hessian.matvec(unit)))
        sizes = jnp.full_like(y, jnp.where(largest > 0, largest, 10 * steepest))
    else:
        stiffness = jnp.sqrt(jnp.abs(diagonal(hessian.dense)))
        natural = length(jnp.where(stiffness > 0, gradient / stiffness, 0)) / stiffness
        zero = jnp.abs(y) <= _NEGLIGIBLE * jnp.fmin(natural, jnp.maximum(largest, 1))
        sizes = jnp.where(zero, natural, jnp.abs(y))
    return jnp.where(jnp.isfinite(sizes) & (sizes > 0), sizes, nonzero_or_one(largest))


def _region(
    problem: Any, y: Vector, model: Quadratic, state: _State
) -> tuple[Vector, Scalar]:
    """The scale and the radius for this step."""
    first, dense = state.work.evaluations == 0, model.hessian.dense is not None
    sizes = when(first, lambda: _first_sizes(y, model), 1 / state.scale)
    scale = 1 / (jnp.maximum(sizes, jnp.abs(y)) if dense else sizes)
    # A bold first step can strand a fit where some parameter has no effect.
    start = _CAUTIOUS if isinstance(problem, Fit) and dense else 1.0
    radius = _reviewed(state.radius, state.move, model.gradient, scale)
    return scale, jnp.where(first, start * length(jnp.ones_like(y)), radius)


def _reviewed(radius: Scalar, move: _Move, gradient: Vector, scale: Vector) -> Scalar:
    """The radius, once the slopes at both ends have judged a step that went unseen."""
    factor, _ = _judge(move.predicted, dot(move.step, move.gradient + gradient) / 2)
    return jnp.where(move.unseen, factor * length(scale * move.step), radius)


def _with_secant(
    problem: Any, y: Vector, model: Quadratic, state: _State
) -> tuple[Quadratic, Curvature | None]:
    if state.curvature is None:
        return model, None
    curvature = missed_curvature(
        state.curvature,
        model,
        problem.accuracy,
        step=state.move.step,
        gradient=state.move.gradient,
        correction=state.correction,
    )
    hessian = Operator.of_matrix(model.hessian.matrix() + curvature, y)
    return Quadratic(model.objective, model.gradient, hessian), curvature


def _tangent_of(
    problem: Any, y: Vector, newton: Vector, found: Flag, step: Vector, scale: Vector
) -> Vector:
    """Zero, with the derivative of a step that is a fixed fraction of Newton's."""
    fraction = length(scale * step) / stop_gradient(length(scale * newton))
    moved = y + jnp.where(found, jnp.fmin(fraction, 1) * newton, 0)
    moved = problem.clip(moved)
    return moved - stop_gradient(moved)
