"""The default root finder: the cheap method first, and others if that fails."""

import dataclasses
import enum

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..._core.noise import irregular
from ..._core.results import Code
from ..._core.trees import select, stop_gradient, when
from ..._core.vectors import (
    Flag,
    Scalar,
    Vector,
    all_finite,
    length,
    matmul,
    nonzero_or_one,
)
from ..._linear.backend import Operator
from ..problem import Problem
from .base import Status, Tracked, Work
from .newton import Newton, NewtonState, newton_step
from .subproblem import steihaug

# A stage ends after this many steps that fail to halve its residual.
_PATIENCE = 16
_MAX_CG_STEPS = 200


class _Method(enum.IntEnum):
    line_search = 0
    undamped = 1
    trust_region = 2


# Each stage's method, and roughly what multiple of the guess it starts from. The last
# stage has unlimited patience.
_STAGES = (
    (_Method.line_search, 1.0),
    (_Method.undamped, 1.0),
    (_Method.trust_region, 1.0),
    (_Method.line_search, 0.01),
    (_Method.trust_region, 4.0),
    (_Method.line_search, -2.0),
    (_Method.line_search, 1.0),
)
_METHODS, _MULTIPLES = map(np.array, zip(*_STAGES, strict=True))
_LAST = len(_STAGES) - 1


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
    then from displaced starts. The fallbacks form no dense matrix unless the linear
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
            jacobian = jacobian.formed()
        method = jnp.asarray(_METHODS)[state.stage]
        turned = method == int(_Method.trust_region)
        descent = lambda: _descent(problem, y, value, jacobian, state.radius, turned)
        detour = None if problem.unrolled else (turned, when(turned, descent, 0 * y))
        undamped = method == int(_Method.undamped)
        y_next, newton, done = newton_step(
            problem, y, state.newton, value, jacobian, undamped=undamped, detour=detour
        )
        moved = stop_gradient(length((y_next - y) / _scale(problem, y)))
        state = dataclasses.replace(state, newton=newton, radius=2 * moved)
        return y_next, *_supervised(stop_gradient(problem), y_next, state, done)

    def _correction(self, problem: Problem, y: Vector, state: _State) -> Vector:
        return state.newton.correction

    def _resume(
        self, problem: Problem, y: Vector, state: _State, error: Scalar
    ) -> _State:
        newton = Newton()._resume(problem, y, state.newton, error)
        last = state.stage == _LAST
        newton = select(last, newton, state.newton)
        return dataclasses.replace(state, newton=newton, restart=~last)


def _supervised(
    problem: Problem, y: Vector, state: _State, done: Flag
) -> tuple[_State, Flag]:
    """The state and the claim, where a stage that is getting nowhere claims too.

    It may have reached a singular root, which only the check can tell.
    """
    merit, code = state.status.merit, state.status.code
    halved = merit <= state.mark / 2
    idle = jnp.where(halved, 0, state.idle + 1)
    # At the level of noise no other method would do better.
    near = problem.accuracy.within_noise(y, state.newton.correction)
    near &= all_finite(state.newton.correction)
    failing = ~near & ((code != Code.success) | (idle >= _PATIENCE))
    # Only the guess itself has to be in the domain of `fn`.
    restart = failing & (state.stage < _LAST) & (jnp.isfinite(merit) | (state.stage > 0))
    newton = dataclasses.replace(
        state.newton, status=Status(merit, jnp.where(restart, 0, code))
    )
    mark = jnp.where(halved, merit, state.mark)
    state = dataclasses.replace(
        state, newton=newton, restart=restart, mark=mark, idle=idle
    )
    return state, done | restart


def _restarted(problem: Problem, y: Vector, state: _State) -> tuple[Vector, _State]:
    """The start of the next stage, if that is due."""

    def next_stage() -> tuple[Vector, _State]:
        y0, stage = state.y0, state.stage + 1
        size = stop_gradient(jnp.where(y0 == 0, _scale(problem, y0), y0))
        multiple = jnp.asarray(_MULTIPLES, y.dtype)[stage]
        start = jnp.where(multiple == 1, y0, multiple * size * irregular(y))
        fresh = Robust().init(problem, y0)
        newton = dataclasses.replace(fresh.newton, work=state.work)
        return problem.clip(start), dataclasses.replace(fresh, newton=newton, stage=stage)

    return when(state.restart, next_stage, (y, state))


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
        matrix = jacobian.dense
        backward = lambda v: scale * matmul(v, matrix) / size
    try:
        gradient = jnp.where(wanted, backward(value / size), 0)
    except ValueError:
        # `fn` holds a `lax.while_loop`, which has no transpose. The stage is skipped.
        return jnp.zeros_like(y)
    steps, rtol = min(4 * y.size, _MAX_CG_STEPS), problem.layout.eps**0.5
    return scale * steihaug(lambda v: backward(forward(v)), gradient, radius, rtol, steps)
