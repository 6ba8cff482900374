"""Anderson acceleration."""

import dataclasses
import enum
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..._core.devices import sum_over_span
from ..._core.results import Code, first_failure
from ..._core.trees import put, select, stop_gradient
from ..._core.vectors import (
    Flag,
    Scalar,
    Vector,
    dot,
    length,
    matmul,
    max_norm,
    max_ratio,
    nonzero_or_one,
    zeros_after,
)
from ..._linear.inverse import gauss_jordan
from ..problem import FixedPoint, Problem
from .base import Status, Tracked, Work, inverse_slope, newton_correction

# A short history is cheap for long vectors; for short ones a long one costs nothing.
_SHORT = 1024
_DEPTHS = ((_SHORT, 20), (2**19, 5), (jnp.inf, 2))
_MAX_RISE, _MAX_REJECTIONS, _BLOW_UP = 2, 3, 1e8
# How many steps may pass with no lower residual: far from a solution, and near one.
_PATIENCE, _PATIENCE_IN_NOISE = 30, 10


class _Stage(enum.IntEnum):
    guarded = 0
    plain = 1
    free = 2


class _Point(eqx.Module):
    y: Vector
    residual: Vector
    merit: Scalar


class _History(eqx.Module):
    """A ring of differences, each divided by the length of that of the residual.

    Attributes:
        residuals: Those of the residual.
        images: Those of the plain step's end point.
        gram: The products of `residuals` with one another.
        used: Which rows hold anything.
    """

    residuals: Float[Array, "depth n"]
    images: Float[Array, "depth n"]
    gram: Float[Array, "depth depth"]
    used: Bool[Array, " depth"]
    next: Int[Array, ""]

    @classmethod
    def empty(cls, y: Vector) -> "_History":
        depth = min(y.size, next(kept for most, kept in _DEPTHS if y.size <= most))
        rows = jnp.broadcast_to(zeros_after(y), (depth, y.size))
        gram = jnp.eye(depth, dtype=y.dtype)
        return cls(rows, rows, gram, jnp.zeros(depth, bool), jnp.int32(0))

    def with_pair(self, residual: Vector, image: Vector, keep: Flag) -> "_History":
        """With one more pair; and, unless `keep`, with nothing at all."""
        size = length(stop_gradient(residual))
        sound, slot = (size > 0) & jnp.isfinite(size), self.next
        unit = lambda x: jnp.where(sound, x, 0) / jnp.where(sound, size, 1)
        residuals = put(self.residuals, slot, unit(residual))
        products = _dots(residuals, unit(residual))
        new = jnp.arange(self.used.size) == slot
        gram = jnp.where(new[None], products[:, None], self.gram)
        # A short history converges faster if it starts afresh than if it slides.
        keep_old = (slot > 0) | (residual.size <= _SHORT)
        return _History(
            residuals,
            put(self.images, slot, unit(image)),
            jnp.where(new[:, None], products[None], gram),
            jnp.where(new, sound, self.used & keep_old) & keep,
            (slot + 1) % self.used.size,
        )

    def extrapolation(self, residual: Vector) -> Vector:
        """What to take from the plain step, to leave the least linearised residual."""
        identity = jnp.eye(self.used.size, dtype=residual.dtype)
        ridge = 100 * jnp.finfo(residual.dtype).eps * (self.used.size > 1)
        both = self.used[:, None] & self.used[None, :]
        inverse = gauss_jordan(jnp.where(both, self.gram + ridge * identity, identity))
        overlap = jnp.where(self.used, _dots(self.residuals, residual), 0)
        return matmul(matmul(inverse, overlap), self.images)


class _State(eqx.Module):
    """The plain step is `-mixing * residual`.

    Attributes:
        history: A `_History`. One of long vectors is dropped during a check.
        rejections: How many trials in a row have been rejected.
        reach: The longest step to try next.
        lowest: The stage's lowest residual, which is `idle` steps old.
        caution: How many times the step the error is taken to be.
        stride: The last step, in tolerances.
        near: It was as short as noise might make it.
    """

    status: Status
    work: Work
    start: _Point
    point: _Point
    history: Any
    mixing: Scalar
    stage: Int[Array, ""]
    rejections: Int[Array, ""]
    reach: Scalar
    lowest: Scalar
    idle: Int[Array, ""]
    caution: Scalar
    stride: Scalar
    near: Flag


class Anderson(Tracked):
    """The default solver for fixed points: Anderson acceleration, with safeguards.

    Each step calls `fn` once, and combines the last few iterates so that their residuals
    cancel (Walker and Ni, 2011). A step that runs against the plain iteration, or that
    keeps raising the residual, gives way to a plain one. If that still leads nowhere,
    the solver starts again with plain iteration alone, so it does not diverge where that
    converges. If that blows up too, it looks for a repelling fixed point.

    Args:
        rtol: The relative error allowed in each unknown. `None` is 1e-9 in float64 and
            1e-5 in float32, or 2e-4 there above 1,024 unknowns. It may be traced.
        atol: The absolute error allowed: a scalar or a pytree like `y0`. `None`
            follows the sizes of `y0` and of the solution.
        linear_solver: For the check of the answer, and for the derivative. The matrix
            is the Jacobian of `y - fn(y)`. `None` chooses by size and structure.

    Example:
        ```python
        iad.fixed_point(lambda y, _: jnp.cos(y), 1.0, solver=iad.Anderson(rtol=1e-6))
        ```
    """

    _takes_correction = True

    def _default_rtol(self, minimises: bool, size: int) -> dict[str, float]:
        # The largest of very many rounding errors leaves less room.
        return {"float64": 1e-9, "float32": 1e-5 if size <= _SHORT else 2e-4}

    def init(self, problem: Problem, y: Vector) -> _State:
        start, zero = _evaluate(problem, y), jnp.int32(0)
        one = jnp.ones((), y.dtype)
        is_map = isinstance(problem, FixedPoint)
        return _State(
            Status(
                start.merit, first_failure((~jnp.isfinite(start.merit), Code.diverged))
            ),
            Work.none().plus(1),
            start,
            start,
            _History.empty(y) if y.size <= _SHORT else None,
            mixing=one if is_map else inverse_slope(problem, y),
            stage=zero,
            rejections=zero,
            reach=jnp.inf * one,
            lowest=start.merit,
            idle=zero,
            caution=3 * one,
            stride=jnp.inf * one,
            near=jnp.array(True),
        )

    def step(
        self, problem: Problem, y: Vector, state: _State
    ) -> tuple[Vector, _State, Flag]:
        last = state.point
        step, plain = _propose(state)
        trial = _evaluate(problem, problem.clip(last.y + step))
        accept = jnp.isfinite(trial.merit) & (
            plain | (trial.merit <= _MAX_RISE * last.merit)
        )
        point = select(accept, trial, last)
        step = stop_gradient(step)
        stride = max_ratio(step, problem.accuracy.aim(stop_gradient(point.y)))
        done = (accept & (stride * state.caution <= 1)) | (point.merit == 0)

        improved = point.merit < state.lowest
        idle = jnp.where(improved, 0, state.idle + 1)
        near = problem.accuracy.within_noise(stop_gradient(point.y), step)
        done |= near & (idle >= _PATIENCE_IN_NOISE) & (state.stage != _Stage.plain)
        blown = point.merit > _BLOW_UP * state.start.merit
        lost = blown | ((idle >= _PATIENCE) & (state.stage == _Stage.guarded))
        # Plain iteration may converge after any length of time without progress.
        lost |= (idle >= 3 * _PATIENCE) & (near | (state.stage == _Stage.free))
        restart = lost & ~done & (state.stage < _Stage.free)
        code = first_failure((lost & ~restart & ~done, Code.diverged))

        change = trial.residual - last.residual
        image = trial.y - last.y - state.mixing * change
        exhausted = state.rejections >= _MAX_REJECTIONS
        point = select(restart, state.start, point)
        state = dataclasses.replace(
            state,
            status=Status(point.merit, code),
            work=state.work.plus(1),
            point=point,
            history=state.history.with_pair(change, image, ~restart & ~exhausted),
            stage=state.stage + restart,
            rejections=jnp.where(accept | restart | exhausted, 0, state.rejections + 1),
            reach=jnp.where(accept | restart, jnp.inf, length(step) / 2),
            lowest=jnp.where(improved | restart, point.merit, state.lowest),
            idle=jnp.where(restart, 0, idle),
            stride=stride,
            near=near,
        )
        return point.y, state, done

    def _equip(self, y: Vector, state: _State) -> _State:
        return dataclasses.replace(state, history=state.history or _History.empty(y))

    def _correction(self, problem: Problem, y: Vector, state: _State) -> Vector:
        # A solve on a budget may end far from the solution, where a check is wasted.
        plausible = problem.backend.direct or state.near | (state.point.merit == 0)
        return newton_correction(problem, y, plausible)

    def _resume(
        self, problem: Problem, y: Vector, state: _State, error: Scalar
    ) -> _State:
        caution = jnp.fmin(2 * error / state.stride, 1e3 * state.caution)
        state = dataclasses.replace(
            state, caution=jnp.maximum(caution, 2 * state.caution)
        )
        stuck = (
            (state.point.merit == 0) | (state.idle >= _PATIENCE_IN_NOISE) | (error <= 1)
        )
        accuracy = problem.accuracy
        noise = (error > 1) & (error <= max_norm(accuracy.noisy(y) / accuracy.allowed(y)))
        # A leap may have landed where the map has only flattened out.
        restart = stuck & ~noise & (state.stage == _Stage.guarded)
        status = Status(
            state.status.merit, first_failure((stuck & ~restart, Code.stalled))
        )
        return dataclasses.replace(
            state,
            status=status,
            history=state.history if y.size <= _SHORT else None,
            point=select(restart, state.start, state.point),
            stage=state.stage + restart,
            lowest=jnp.where(restart, state.start.merit, state.lowest),
            idle=jnp.where(restart, 0, state.idle),
        )


def _evaluate(problem: Problem, y: Vector) -> _Point:
    residual = problem.residual(y)
    return _Point(y, residual, length(stop_gradient(residual)))


def _propose(state: _State) -> tuple[Vector, Flag]:
    """The next step, and whether it is a plain one."""
    residual = state.point.residual
    plain = -state.mixing * residual
    accelerated = plain - state.history.extrapolation(residual)
    # Steps against the plain one lead to repelling fixed points, or off to infinity.
    along = dot(accelerated / nonzero_or_one(state.point.merit), plain) > 0
    allowed = jnp.where(state.stage == _Stage.guarded, along, state.stage == _Stage.free)
    allowed &= state.history.used.any() & (state.rejections < _MAX_REJECTIONS)
    step = jnp.where(allowed, accelerated, plain)
    shrink = jnp.fmin(state.reach / length(stop_gradient(step)), 1)
    return shrink * step, ~allowed


def _dots(rows: Array, x: Vector) -> Array:
    return sum_over_span(matmul(rows, x))
