"""Anderson acceleration."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._compile.devices import sum_over_span
from ..._compile.trees import put, select, stop_gradient, when
from ..._core.results import Code, first_failure
from ..._core.vectors import Count, Flag, Scalar, Vector, dot, length, matmul, maxima
from ..._linear.backend import Operator
from ..._linear.dense import gauss_jordan
from ..evaluation import Evaluation, Move, Request, Turn
from ..problem import FixedPoint, Problem
from .base import Method, inverse_slope

# A short history is cheap for long vectors; for short ones a long one costs nothing.
_SHORT = 1024
_DEPTHS = ((_SHORT, 20), (2**19, 5), (jnp.inf, 2))
_MAX_RISE, _MAX_REJECTIONS, _BLOW_UP = 2, 3, 1e8
# How many steps may pass with no lower residual: far from a solution, and near one.
_PATIENCE, _PATIENCE_IN_NOISE = 30, 10
# How many times the step the error is taken to be.
_CAUTION = 3


class _Attempt(enum.IntEnum):
    guarded = 0
    plain = 1
    free = 2


class _Point(NamedTuple):
    y: Vector
    residual: Vector
    merit: Scalar


class _History(NamedTuple):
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
    next: Count

    @classmethod
    def empty(cls, y: Vector) -> "_History":
        depth = min(y.size, next(kept for most, kept in _DEPTHS if y.size <= most))
        rows = jnp.broadcast_to(0 * jnp.nan_to_num(stop_gradient(y)), (depth, y.size))
        gram = jnp.eye(depth, dtype=y.dtype)
        return cls(rows, rows, gram, jnp.zeros(depth, bool), jnp.int32(0))

    def with_pair(self, residual: Vector, image: Vector, keep: Flag) -> "_History":
        """With one more pair; and, unless `keep`, with nothing at all."""
        size = length(stop_gradient(residual))
        sound, slot = (size > 0) & jnp.isfinite(size), self.next
        unit = lambda x: jnp.where(sound, x, 0) / jnp.where(sound, size, 1)
        residuals = put(self.residuals, slot, unit(residual))
        products = _dots(residuals, unit(residual))
        new = jnp.arange(self.used.size, dtype=slot.dtype) == slot
        gram = jnp.where(new[None], products[:, None], self.gram)
        # A short history converges faster if it starts afresh than if it slides.
        keep_old = (slot > 0) | (residual.size <= _SHORT)
        gram = jnp.where(new[:, None], products[None], gram)
        images = put(self.images, slot, unit(image))
        used = jnp.where(new, sound, self.used & keep_old) & keep
        return _History(residuals, images, gram, used, (slot + 1) % self.used.size)

    def extrapolation(self, residual: Vector) -> Vector:
        """What to take from the plain step, to leave the least linearised residual."""
        identity = jnp.eye(self.used.size, dtype=residual.dtype)
        ridge = 100 * jnp.finfo(residual.dtype).eps * (self.used.size > 1)
        both = self.used[:, None] & self.used[None, :]
        inverse = gauss_jordan(jnp.where(both, self.gram + ridge * identity, identity))
        overlap = jnp.where(self.used, _dots(self.residuals, residual), 0)
        return matmul(matmul(inverse, overlap), self.images)


class _State(NamedTuple):
    """The plain step from `point` is `-mixing * residual`.

    Attributes:
        plain: The trial that is out is such a step.
        rejections: How many trials in a row have been rejected.
        first: The attempt's first residual.
        lowest: Its lowest, which is `idle` steps old.
    """

    point: _Point
    history: _History
    mixing: Scalar
    plain: Flag
    rejections: Count
    first: Scalar
    lowest: Scalar
    idle: Count


class Anderson(Method):
    """The default solver for fixed points: Anderson acceleration, with safeguards.

    Each step calls `fn` once, and combines the last few iterates so that their residuals
    cancel (Walker and Ni, 2011). A step that runs against the plain iteration, or that
    keeps raising the residual, gives way to a plain one. If that still leads nowhere,
    the solver starts again with plain iteration alone, so it does not diverge where that
    converges. If that blows up too, it looks for a repelling fixed point.
    It takes the arguments of `AbstractNonlinearSolver`, but in float32 above 1,024
    unknowns `rtol=None` is 2e-4. Its `linear_solver` serves the check and the derivative,
    with the Jacobian of `y - fn(y)`.

    Example:
        ```python
        iad.fixed_point(lambda y, _: jnp.cos(y), 1.0, solver=iad.Anderson(rtol=1e-6))
        ```
    """

    _attempts = len(_Attempt)

    def _default_rtol(self, minimises: bool, size: int) -> dict[str, float]:
        # The largest of very many rounding errors leaves less room.
        usual = super()._default_rtol(minimises, size)
        return usual if size <= _SHORT else usual | {"float32": 2e-4}

    def _linearises(self, problem: Problem) -> bool:
        return False

    def _start(self, problem: Problem, y: Vector) -> _State:
        one, zero = jnp.ones((), y.dtype), jnp.int32(0)
        point, history = _Point(y, y, one), _History.empty(y)
        return _State(point, history, one, jnp.array(True), zero, one, one, zero)

    def _receive(self, problem: Problem, state: Any, at: Evaluation, turn: Turn) -> Move:
        if not isinstance(problem, FixedPoint):
            slope = lambda: inverse_slope(at.jacobian, at.residual)
            state = state._replace(mixing=when(turn.start, slope, state.mixing))
        trial = _Point(at.y, at.residual, at.merit)
        request, state = _advance(problem, state, trial, at.scale, turn)
        return Move(request, state, ~turn.start)

    def init(self, problem: Problem, y: Vector) -> tuple:
        state = self._start(problem, y)
        if not isinstance(problem, FixedPoint):
            frozen = stop_gradient(problem)
            residual, jacobian = Operator.jacobian(frozen.residual, stop_gradient(y))
            state = state._replace(mixing=inverse_slope(jacobian.matvec, residual))
        turn = Turn(jnp.array(True), jnp.int32(0), jnp.array(True))
        return *_evaluate(problem, state, y, turn), y, y, turn.attempt

    def step(self, problem: Problem, y: Vector, state: tuple) -> tuple[Vector, Any, Flag]:
        request, inner, y0, last, attempt = state
        lost = (request.code != 0) & (attempt + 1 < self._attempts)
        moved = (y != last).any()
        turn = Turn(lost | moved, attempt + jnp.int32(lost), jnp.array(True))
        trial = jnp.where(lost, y0, jnp.where(moved, y, request.y))
        onward, inner = _evaluate(problem, inner, trial, turn)
        y = inner.point.y
        return y, (onward, inner, y0, y, turn.attempt), onward.claim


def _evaluate(problem: Problem, state: _State, y: Vector, turn: Turn) -> tuple:
    residual, scale = problem.residual(y), problem.accuracy.at(y)
    merit = jnp.nan_to_num(length(stop_gradient(residual)), nan=jnp.inf, posinf=jnp.inf)
    return _advance(problem, state, _Point(y, residual, merit), scale, turn)


def _advance(problem: Any, state: _State, trial: _Point, scale: Any, turn: Turn) -> Any:
    last, mixing, (start, attempt, _) = state.point, state.mixing, turn
    tolerable = state.plain | (trial.merit <= _MAX_RISE * last.merit)
    accept = start | (tolerable & (trial.merit < jnp.inf))
    point, moved = select(accept, trial, last), trial.y - last.y
    change, spent = trial.residual - last.residual, state.rejections >= _MAX_REJECTIONS
    history = state.history.with_pair(change, moved - mixing * change, ~start & ~spent)
    rejections = jnp.where(accept | spent, 0, state.rejections + 1)

    plain = -mixing * point.residual
    accelerated = plain - history.extrapolation(point.residual)
    # Steps against the plain one lead to repelling fixed points, or off to infinity.
    along = dot(accelerated, point.residual) * mixing < 0
    allowed = jnp.where(attempt == _Attempt.guarded, along, attempt == _Attempt.free)
    allowed &= history.used.any() & (rejections < _MAX_REJECTIONS)
    step = jnp.where(allowed, accelerated, plain)
    ratios = step / scale.stop_tol, step / scale.noise_tol
    stride, noise, size, tried = maxima(*ratios, step, moved)
    step *= jnp.where(accept, 1, jnp.fmin(tried / (2 * size), 1))

    improved, near = start | (point.merit < state.lowest), noise <= 1
    idle = jnp.where(improved, 0, state.idle + 1)
    first = jnp.where(start, point.merit, state.first)
    claim = accept & (_CAUTION * stride <= 1)
    claim |= near & (idle >= _PATIENCE_IN_NOISE) & (attempt != _Attempt.plain)
    lost = ~(point.merit <= _BLOW_UP * first) | (point.merit == jnp.inf)
    lost |= (idle >= _PATIENCE) & (attempt == _Attempt.guarded)
    # Plain iteration may converge after any length of time without progress.
    lost |= (idle >= 3 * _PATIENCE) & (near | (attempt == _Attempt.free))
    y = jnp.where(lost, point.y, problem.clip(point.y + step))
    lowest = jnp.where(improved, point.merit, state.lowest)
    state = _State(point, history, mixing, ~allowed, rejections, first, lowest, idle)
    code = first_failure((lost & ~claim, Code.diverged))
    return Request.at(y, code=code, claim=claim), state


def _dots(rows: Array, x: Vector) -> Array:
    return sum_over_span(matmul(rows, x))
