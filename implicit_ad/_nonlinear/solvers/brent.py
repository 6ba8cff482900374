"""Brent's method."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from ..._compile.trees import select
from ..._core.results import Code, first_failure
from ..._core.vectors import Count, Flag, Scalar, Vector
from ..evaluation import Evaluation, Move, Request, Turn
from ..problem import Problem
from .stepping import Driven


class Sample(NamedTuple):
    """A point and the residual there."""

    x: Scalar
    f: Scalar


class _State(NamedTuple):
    """The root lies between `best` and `far`.

    Attributes:
        previous: What `best` was before.
        step: The last step.
        older_step: The one before it.
        calls: The evaluations so far: of the guess, of the two bounds, and then trials.
    """

    best: Sample
    far: Sample
    previous: Sample
    step: Scalar
    older_step: Scalar
    calls: Count


class Brent(Driven):
    """Brent's method for one unknown, within the bracket that `bounds` gives.

    It interpolates where that is fast and bisects where it is not, so it always closes
    in on a change of sign (Brent, *Algorithms for Minimization without Derivatives*,
    1973). If that turns out to be a pole or a jump, the solve fails.
    It takes the `rtol` and `atol` of `AbstractNonlinearSolver`.

    Example:
        ```python
        iad.root_find(lambda y, _: jnp.cos(y) - y, 0.5, solver=iad.Brent(), bounds=(0, 1))
        ```
    """

    def _linearises(self, problem: Problem) -> bool:
        return False

    def _start(self, problem: Problem, y: Vector) -> _State:
        sample = Sample(y[0], y[0])
        return _State(sample, sample, sample, y[0], y[0], jnp.int32(0))

    def _receive(self, problem: Problem, state: Any, at: Evaluation, turn: Turn) -> Move:
        box = problem.box
        assert box is not None
        new, last, count = Sample(at.y[0], at.residual[0]), state.best, state.calls
        crossed = (jnp.sign(new.f) != jnp.sign(last.f)) | (count == 2)
        steps = select(crossed, (new.x - last.x,) * 2, (state.step, state.older_step))
        best, far = _ordered(new, select(crossed, last, state.far))
        best, previous = select(count < 2, new, best), select(best.x == new.x, last, new)
        moved = _State(best, far, previous, steps[0], steps[1], count)
        hole = jnp.isnan(new.f) & (count > 2)
        state = select(hole, state, moved)

        resolution = problem.tolerance(state.best.x[None])[0] / 2
        step, older_step = _next_step(state, resolution)
        width = state.far.x - state.best.x
        # After a NaN, try another part of the bracket; these are spread all over it.
        elsewhere = ((5**0.5 - 1) / 2 * count.astype(width.dtype)) % 1 * width
        done = (count >= 2) & ((state.best.f == 0) | (jnp.abs(width) <= 2 * resolution))
        y = (state.best.x + jnp.where(done, 0, jnp.where(hole, elsewhere, step)))[None]
        y = jnp.where(count > 1, y, jnp.where(count == 0, box.lower, box.upper))
        unbracketed = (count == 2) & ~brackets(last, new)
        code = first_failure((unbracketed, Code.no_sign_change), (done, Code.stalled))
        count += jnp.int32(turn.active)
        state = state._replace(step=step, older_step=older_step, calls=count)
        return Move(Request.at(y, code=code), state, turn.active & (count > 3))


def brackets(a: Sample, b: Sample) -> Flag:
    return jnp.isfinite(a.x - b.x) & (jnp.sign(a.f) * jnp.sign(b.f) <= 0)


def _ordered(a: Sample, b: Sample) -> tuple[Sample, Sample]:
    return select(jnp.abs(a.f) <= jnp.abs(b.f), (a, b), (b, a))


def _next_step(state: _State, resolution: Scalar) -> tuple[Scalar, Scalar]:
    """The step from the best point, and the one that the next must be half as long as."""
    half = (state.far.x - state.best.x) / 2
    step = _interpolation(state.previous, state.best, state.far)
    inside = (step / half >= 0) & (step / half < 1.5)
    fast = jnp.abs(step) < jnp.abs(state.older_step) / 2
    gaining = jnp.abs(state.best.f) < jnp.abs(state.previous.f)
    trusted = inside & fast & gaining & (jnp.abs(state.older_step) >= resolution)
    step, older_step = select(trusted, (step, state.step), (half, half))
    shortest = jnp.sign(half) * jnp.minimum(resolution, jnp.abs(half))
    return jnp.where(jnp.abs(step) < resolution, shortest, step), older_step


def _interpolation(a: Sample, b: Sample, c: Sample) -> Scalar:
    """From `b` to the zero of `x` as a quadratic in `f`, or a line if `a` is `c`."""
    # Ratios of residuals neither overflow nor depend on their units.
    weight = lambda p, q: b.f / (b.f - p.f) * (q.f / (q.f - p.f))
    quadratic = (a.x - b.x) * weight(a, c) + (c.x - b.x) * weight(c, a)
    return jnp.where(a.x == c.x, (a.x - b.x) * (b.f / (b.f - a.f)), quadratic)
