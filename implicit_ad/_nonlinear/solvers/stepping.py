"""Between the two protocols: a solver that has a `step`, and one that makes requests."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..._compile.trees import select, stop_gradient, when
from ..._core.results import Code, first_failure
from ..._core.vectors import Flag, Vector, all_finite, everywhere, length
from ..._linear.backend import Operator, linear_solve
from ..adjoints import with_derivative_of
from ..driver import Driver, LoopState, Move, Phase, Settings, Turn
from ..evaluation import Evaluation, Request
from ..problem import Problem
from .base import AbstractNonlinearSolver, Method


class _Stepping(eqx.Module):
    """The solver may claim success again once it has taken `earliest` steps."""

    inner: PyTree
    steps: Int[Array, ""]
    earliest: Int[Array, ""]


class Stepper(Method):
    """A `solver` with a `step` of its own, which calls `fn` wherever it likes."""

    solver: AbstractNonlinearSolver = eqx.field(kw_only=True)
    _polished = False

    @property
    def _slack(self) -> float:  # type: ignore[override]
        return self.solver._slack

    def init(self, problem: Problem, y: Vector) -> PyTree:
        return self.solver.init(problem, y)

    def step(
        self, problem: Problem, y: Vector, state: PyTree
    ) -> tuple[Vector, PyTree, Flag]:
        out = self.solver.step(problem, y, state)
        triple = isinstance(out, tuple) and len(out) == 3
        if not (triple and jnp.shape(out[0]) == y.shape and jnp.ndim(out[2]) == 0):
            raise TypeError(
                f"A solver's `step` must return `(y, state, done)`: a vector of {y.size} "
                f"entries, any state, and one boolean. It returned {eqx.tree_pformat(out)}."
            )
        return problem.clip(out[0]), out[1], jnp.asarray(out[2], bool)

    def _start(self, problem: Problem, y: Vector) -> _Stepping:
        return _Stepping(self.init(problem, y), jnp.int32(0), jnp.int32(0))

    def _receive(
        self, problem: Problem, state: _Stepping, at: Evaluation, turn: Turn
    ) -> Move:
        def advance() -> tuple[Request, _Stepping]:
            y, inner, done = self.step(problem, at.y, state.inner)
            # With no estimate of its error, it would claim again at once.
            steps = state.steps + 1
            claim = done & (steps >= state.earliest)
            earliest = jnp.where(claim, steps + 1 + steps // 2, state.earliest)
            failure = self.solver._failure(inner)
            code = first_failure((failure != 0, failure), (~all_finite(y), Code.diverged))
            return Request.at(y, claim=claim, code=code), _Stepping(
                inner, steps, earliest
            )

        failure = self.solver._failure(state.inner)
        idle = Request.at(at.y, code=failure), state
        return Move(*when(turn.active & (failure == 0), advance, idle), ~turn.start)


class Driven(Method):
    """A method whose `step` runs the loop until it has taken one.

    The derivative of a step is that of the same fraction of Newton's.
    """

    def init(self, problem: Problem, y: Vector) -> LoopState:
        return self._driver(problem, y).start(record=True)

    def step(
        self, problem: Problem, y: Vector, state: LoopState
    ) -> tuple[Vector, LoopState, Flag]:
        assert state.record is not None
        frozen, state = stop_gradient((y, state))
        moved = ~everywhere(frozen == state.record.y)
        state = select(moved, self.init(problem, frozen), state)
        going = lambda new: (
            (new.phase != Phase.done) & (new.stats["steps"] == state.stats["steps"])
        )
        end = jax.lax.while_loop(going, self._driver(problem, state.best.y).trip, state)
        done = end.phase == Phase.done
        y_next = jnp.where(done, end.request.y, end.record.y)
        end = dataclasses.replace(end, record=dataclasses.replace(end.record, y=y_next))
        return with_derivative_of(_newton_step, y_next, (problem, y, y_next)), end, done

    def _driver(self, problem: Problem, y: Vector) -> Driver:
        problem, solver, y = stop_gradient((problem, self, y))
        return Driver(problem, solver, y, Settings(2**31 - 1))


def _newton_step(problem: Problem, y: Vector, y_next: Vector) -> Vector:
    residual, jacobian = Operator.jacobian(lambda y: _fixed_at_bounds(problem, y), y)
    backend, frozen = stop_gradient((problem.backend, (problem, y)))
    factors = backend.factorise(
        Operator.jacobian(lambda y: _fixed_at_bounds(frozen[0], y), frozen[1])[1]
    )
    newton = linear_solve(backend, factors, jacobian.matvec, -residual)
    taken, whole = stop_gradient((length(y_next - y), length(newton)))
    # At an exact root the step is zero, but its derivative still corrects the iterate's.
    fraction = jnp.where(
        whole <= length(problem.tolerance(y)), 1, jnp.fmin(taken / whole, 1)
    )
    return problem.clip(y + jnp.where(factors.singular, 0, fraction * newton))


def _fixed_at_bounds(problem: Any, y: Vector) -> Vector:
    if not problem.minimises or problem.box is None:
        return problem.residual(y)
    held = problem.box.holds(y, stop_gradient(problem.merit_and_gradient(y)[1]))
    return dataclasses.replace(problem, held=held).residual(y)
