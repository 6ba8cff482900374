"""The default adjoint: the exact derivative of the steps that were taken."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._compile.calls import one_kernel
from ..._compile.custom_jvp import fixed_custom_jvp
from ..._compile.trees import floats, is_inexact, partial_jvp, with_floats, without_zeros
from ..._core.derivatives import Derivatives, Slot, attach
from ..._core.results import Code
from ..loop import History, Recording, Tally, Trajectory, integrate
from ..problem import Problem
from .base import AbstractODEAdjoint
from .replay import Recurrence, Replay


class DiscreteAdjoint(AbstractODEAdjoint):
    """Differentiates the steps that the solver took, in every mode and to any order.

    Step sizes carry no derivative, and rejected steps never enter it.

    Args:
        checkpoints: About how many states reverse mode may hold. `None` stores every
            step while that fits in 4 MiB (at least 63 steps and at most 511), and
            beyond that recomputes from checkpoints, within 512 MiB in all.
        error_control: Whether the tolerances also cover the first derivative. The grid
            of a solve that is differentiated, and so its value, may then differ within
            the tolerance from those of a plain call.
    """

    checkpoints: int | None = eqx.field(static=True, default=None)
    error_control: bool = eqx.field(static=True, default=True)

    def __check_init__(self) -> None:
        count = self.checkpoints
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise ValueError(f"`checkpoints` must be a positive integer, not {count!r}.")

    def attach(self, problem: Problem, solution: Any) -> Array:
        return self._solve(problem).ys

    def _solve(self, problem: Problem) -> Trajectory:
        return _trajectory((self, problem), floats(problem))


@functools.partial(fixed_custom_jvp, nondiff_argnums=(0,))
def _trajectory(
    frozen: tuple[DiscreteAdjoint, Problem], point: list[Array]
) -> Trajectory:
    return integrate(frozen[1])


def _trajectory_jvp(frozen: tuple, primals: tuple, tangents: tuple) -> tuple:
    (adjoint, problem), point, direction = frozen, primals[0], without_zeros(tangents[0])
    trajectory, rules = retrace(adjoint, problem, direction)
    outputs = trajectory.ys, trajectory.last, trajectory.segments
    values, dots = partial_jvp(
        lambda point: attach(rules, point, floats(outputs)), point, direction
    )
    trajectory = with_floats(trajectory, values)
    zero = lambda x: x if is_inexact(x) else jnp.zeros(x.shape, jax.dtypes.float0)
    return trajectory, jax.tree.map(zero, with_floats(trajectory, dots))


_trajectory.defjvp(_trajectory_jvp, symbolic_zeros=True)


def retrace(
    adjoint: DiscreteAdjoint, problem: Problem, direction: Slot, skip: Any = False
) -> tuple[Trajectory, "Retraced"]:
    """Solve for the sake of a derivative, in the inputs that `direction` moves."""
    probed = tuple(i for i, t in enumerate(direction) if t is not None)
    if not (problem.steady or (adjoint.error_control and problem.equation.adaptive)):
        probed = ()
    recording = Recording(probed, adjoint.checkpoints)
    run = integrate(_timed_if_needed(problem, probed), recording, skip)
    assert run.history is not None
    rules = Retraced(problem.on_failure, problem, run.history, run.tally, adjoint)
    return dataclasses.replace(run, history=None), rules


def _timed_if_needed(problem: Problem, moving: Any) -> Problem:
    numbered = with_floats(problem, range(len(floats(problem))))
    times = {numbered.t0, numbered.ts, numbered.jumps}
    timed = bool(problem.events) or not times.isdisjoint(moving)
    return dataclasses.replace(problem, timed=timed)


class Retraced(Derivatives):
    """The derivatives of a solve's outputs in `floats(problem)`, on its own grid."""

    problem: Problem
    history: History
    tally: Tally
    adjoint: DiscreteAdjoint

    def _replay(
        self, point: list[Array], directions: list[Slot], wanted: tuple
    ) -> Replay:
        moving = [i for d in directions for i, t in enumerate(d) if t is not None]
        problem = _timed_if_needed(self.problem, [*moving, *wanted])
        recurrence = Recurrence.of(problem, self.history)
        recurrence = functools.reduce(Recurrence.along, directions, recurrence)
        steps = jnp.where(self.tally.code == Code.success, self.tally.steps, 0)
        return Replay(recurrence, point, steps, self.history.owners)

    def forward(self, point: list[Array], directions: list[Slot]) -> tuple:
        rows = self.problem.max_steps + 1 if self.problem.dense else None
        replay = self._replay(point, directions, ())
        return one_kernel(lambda: replay.forward(self.problem.y0, rows)), self.tally.code

    def reverse(
        self,
        point: list[Array],
        directions: list[Slot],
        cotangent: Slot,
        wanted: tuple[int, ...],
    ) -> tuple:
        def gradient() -> list[Array]:
            replay, tape = self._replay(point, directions, wanted), self.history.tape
            if directions:
                tape = replay.record(self.problem.max_steps, self.adjoint.checkpoints)
            return replay.reverse(tape, cotangent, wanted)

        return one_kernel(gradient, tiny=self.problem.equation.tiny), self.tally.code
