"""The default root finder: the cheap method first, and others if that fails."""

import dataclasses
import enum

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..._core.results import Code
from ..._core.trees import select, stop_gradient
from ..._core.vectors import (
    Flag,
    Scalar,
    Vector,
    all_finite,
    length,
    max_norm,
    nonzero_or_one,
)
from ..._linear.backend import Operator
from ..check import irregular
from ..problem import Problem, as_operator, matmul
from .base import Status, Tracked, Work, when
from .newton import Newton, NewtonState, newton_step
from .steihaug import steihaug

# A stage ends after this many steps that fail to halve its residual.
_PATIENCE = 16
_MAX_CG_STEPS = 200


class _Stage(enum.IntEnum):
    line_search = 0
    undamped = 1
    trust_region = 2
    displaced = 3


class _State(eqx.Module):
    """`mark` is the residual that the stage has to halve; `idle` counts its attempts."""

    newton: NewtonState
    y0: Vector
    stage: Int[Array, ""]
    restart: Flag
    mark: Scalar
    idle: Int[Array, ""]
    radius: Scalar

    @property
    def status(self) -> Status:
        return self.newton.status

    @property
    def work(self) -> Work:
        return self.newton.work


class Robust(Tracked):
    """The default solver for roots: `Newton`, with other methods to fall back on.

    If Newton's line search stalls, it starts again from `y0` without damping, which can
    leap over a local minimum of the residual. After that it takes Gauss-Newton steps in
    a trust region (Steihaug, 1983), which cope with a singular Jacobian: from `y0`, and
    then from a displaced start. The fallbacks form no dense matrix unless the linear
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

    def init(self, problem: Problem, y: Vector) -> _State:
        zero, infinite = jnp.int32(0), jnp.array(jnp.inf, y.dtype)
        newton, radius = Newton().init(problem, y), jnp.ones_like(infinite)
        return _State(newton, y, zero, jnp.array(False), infinite, zero, radius)

    def step(
        self, problem: Problem, y: Vector, state: _State
    ) -> tuple[Vector, _State, Flag]:
        y, state = _restarted(problem, y, state)
        value, jacobian = problem.linearise(y)
        if problem.backend.dense:
            jacobian = as_operator(jacobian.matrix(), y)
        turned = state.stage >= _Stage.trust_region
        descent = lambda: _descent(problem, y, value, jacobian, state.radius, turned)
        detour = None if problem.unrolled else (turned, when(turned, descent, 0 * y))
        undamped = state.stage == _Stage.undamped
        y_next, newton, done = newton_step(
            problem, y, state.newton, value, jacobian, undamped=undamped, detour=detour
        )
        moved = stop_gradient(length((y_next - y) / _scale(problem, y)))
        state = dataclasses.replace(state, newton=newton, radius=2 * moved)
        return y_next, _supervised(stop_gradient(problem), y_next, state, done), done

    def correction(self, problem: Problem, y: Vector, state: _State) -> Vector:
        return state.newton.correction

    def resume(self, problem: Problem, y: Vector, state: _State, error: Scalar) -> _State:
        newton = Newton().resume(problem, y, state.newton, error)
        last = state.stage == _Stage.displaced
        newton = select(last, newton, state.newton)
        return dataclasses.replace(state, newton=newton, restart=~last)


def _supervised(problem: Problem, y: Vector, state: _State, done: Flag) -> _State:
    """`state`, with a stage that is getting nowhere marked for its successor."""
    merit, code = state.status.merit, state.status.code
    halved = merit <= state.mark / 2
    idle = jnp.where(halved, 0, state.idle + 1)
    # At the level of noise no other method would do better.
    near = max_norm(state.newton.correction / problem.accuracy.noisy(y)) <= 1
    near &= all_finite(state.newton.correction)
    failing = ~done & ~near & ((code != Code.success) | (idle >= _PATIENCE))
    restart = failing & (state.stage < _Stage.displaced) & jnp.isfinite(merit)
    # A singular root ends the last stage too, and is for the check to recognise.
    status = Status(merit, jnp.where(restart, 0, code))
    return dataclasses.replace(
        state,
        newton=dataclasses.replace(state.newton, status=status),
        restart=restart,
        mark=jnp.where(halved, merit, state.mark),
        idle=idle,
    )


def _restarted(problem: Problem, y: Vector, state: _State) -> tuple[Vector, _State]:
    """The start of the next stage, if that is due."""
    fresh = Robust().init(problem, state.y0)
    newton = dataclasses.replace(fresh.newton, work=state.work)
    fresh = dataclasses.replace(fresh, newton=newton, stage=state.stage + 1)
    shift = stop_gradient(_scale(problem, state.y0)) * (irregular(y) - 0.25)
    displaced = fresh.stage == _Stage.displaced
    start = jnp.where(displaced, problem.clip(state.y0 + shift), state.y0)
    return select(state.restart, (start, fresh), (y, state))


def _scale(problem: Problem, y: Vector) -> Vector:
    return problem.accuracy.size(y)


def _descent(
    problem: Problem,
    y: Vector,
    value: Vector,
    jacobian: Operator,
    radius: Scalar,
    wanted: Flag,
) -> Vector:
    """A step that lowers the linearised residual, no longer than `radius`."""
    scale, size = _scale(problem, y), nonzero_or_one(length(value))
    forward = lambda v: jacobian.matvec(scale * v) / size
    if jacobian.dense is None:
        backward = lambda v: jax.linear_transpose(forward, y)(v)[0]
    else:
        backward = lambda v: scale * matmul(v, jacobian.dense) / size
    gradient = jnp.where(wanted, backward(value / size), 0)
    steps, rtol = min(4 * y.size, _MAX_CG_STEPS), problem.layout.eps**0.5
    return scale * steihaug(lambda v: backward(forward(v)), gradient, radius, rtol, steps)
