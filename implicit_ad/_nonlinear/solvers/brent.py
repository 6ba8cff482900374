"""Brent's method."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp

from ..._core.results import Code, first_failure
from ..._core.trees import select
from ..._core.vectors import Flag, Scalar, Vector
from ..problem import Problem
from .base import Status, Tracked, Work


class Sample(eqx.Module):
    """A point and the residual there."""

    x: Scalar
    f: Scalar


class _State(eqx.Module):
    """The root lies between `best` and `far`.

    Attributes:
        previous: What `best` was before.
        step: The last step.
        older_step: The one before it.
        shrink: The fraction of the next step to take, after trials that were NaN.
    """

    status: Status
    work: Work
    best: Sample
    far: Sample
    previous: Sample
    step: Scalar
    older_step: Scalar
    shrink: Scalar


class Brent(Tracked):
    """Brent's method for one unknown, within the bracket that `bounds` gives.

    It interpolates where that is fast and bisects where it is not, so it always closes
    in on a change of sign (Brent, *Algorithms for Minimization without Derivatives*,
    1973). If that turns out to be a pole or a jump, the solve fails.

    Args:
        rtol: The relative error allowed. `None` is 1e-9 in float64 and 1e-5 in float32.
            It may be traced.
        atol: The absolute error allowed. `None` follows the size of the solution.
        linear_solver: For the derivative, which is a division. Leave it as `None`.

    Example:
        ```python
        iad.root_find(lambda y, _: jnp.cos(y) - y, 0.5, solver=iad.Brent(), bounds=(0, 1))
        ```
    """

    _takes_correction = True

    def init(self, problem: Problem, y: Vector) -> _State:
        lower, upper, code = bracket(problem)
        best, far = _ordered(upper, lower)
        width = upper.x - lower.x
        status = Status(jnp.full_like(width, jnp.inf), code)
        return _State(
            status, Work.none().plus(2), best, far, far, width, width, 0 * width + 1
        )

    def step(
        self, problem: Problem, y: Vector, state: _State
    ) -> tuple[Vector, _State, Flag]:
        last = state.best
        step, older_step = _next_step(state, _resolution(problem, last))
        x = last.x + state.shrink * step
        new = Sample(x, problem.residual(x[None])[0])
        crossed = jnp.sign(new.f) != jnp.sign(last.f)
        step, older_step = select(crossed, (x - last.x,) * 2, (step, older_step))
        best, far = _ordered(new, select(crossed, last, state.far))
        previous = select(best.x == x, last, new)
        one = jnp.ones_like(x)
        moved = _State(
            state.status, state.work, best, far, previous, step, older_step, one
        )
        retry = dataclasses.replace(state, shrink=_next_shrink(state, step))
        state = select(jnp.isnan(new.f) | (last.f == 0), retry, moved)

        best = state.best
        width = jnp.abs(state.far.x - best.x)
        done = (best.f == 0) | (width <= 2 * _resolution(problem, best))
        status = Status(jnp.abs(best.f), jnp.int32(0))
        return (
            best.x[None],
            dataclasses.replace(state, status=status, work=state.work.plus(1)),
            done,
        )

    def _resume(
        self, problem: Problem, y: Vector, state: _State, error: Scalar
    ) -> _State:
        status = Status(state.status.merit, jnp.int32(Code.stalled))
        return dataclasses.replace(state, status=status)


def bracket(problem: Problem) -> tuple[Sample, Sample, jax.Array]:
    """The two bounds, and a failure unless the residual changes sign between them."""
    assert problem.box is not None
    ends = jnp.stack([problem.box.lower, problem.box.upper])
    x, f = ends[:, 0], jax.lax.map(problem.residual, ends)[:, 0]
    sound = jnp.isfinite(x).all() & (jnp.sign(f[0]) * jnp.sign(f[1]) <= 0)
    return (
        Sample(x[0], f[0]),
        Sample(x[1], f[1]),
        first_failure((~sound, Code.no_sign_change)),
    )


def _ordered(a: Sample, b: Sample) -> tuple[Sample, Sample]:
    return select(jnp.abs(a.f) <= jnp.abs(b.f), (a, b), (b, a))


def _resolution(problem: Problem, sample: Sample) -> Scalar:
    return problem.tolerance(sample.x[None])[0] / 2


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


def _next_shrink(state: _State, step: Scalar) -> Scalar:
    """After a NaN, try another part of the bracket; these are spread all over it."""
    golden = (5**0.5 - 1) / 2
    fraction = (golden * state.work.evaluations.astype(step.dtype)) % 1
    return fraction * (state.far.x - state.best.x) / step
