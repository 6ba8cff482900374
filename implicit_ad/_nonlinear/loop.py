"""The one loop that drives every solver on every kind of problem."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from .._core.results import Code, first_failure
from .._core.trees import select, when
from .._core.vectors import Flag, Scalar, Vector, all_finite
from .check import Verdict, check
from .hindsight import has_grown, look_back
from .problem import Problem
from .solvers.base import AbstractNonlinearSolver, Status

# A solver that was sent back to work must cut its error to this fraction.
_MIN_PROGRESS = 0.9


class Outcome(eqx.Module):
    """Where a solve ended. `y` is the iterate of step `reached`."""

    y: Vector
    code: Int[Array, ""]
    reached: Int[Array, ""]
    stats: dict[str, Array]


class _Best(eqx.Module):
    y: Vector
    merit: Scalar
    step: Int[Array, ""]


class _Iteration(eqx.Module):
    y: Vector
    state: PyTree
    status: Status
    best: _Best
    steps: Int[Array, ""]
    done: Flag


class _Round(eqx.Module):
    """The iteration up to the solver's latest claim, and the verdict on that."""

    iteration: _Iteration
    verdict: Verdict
    checks: Int[Array, ""]
    check_evaluations: Int[Array, ""]
    stalled: Flag
    finished: Flag


def iterate(
    problem: Problem, solver: AbstractNonlinearSolver, y0: Vector, max_steps: int
) -> Outcome:
    """Step until the solver claims success, check that, and go on if it is wrong."""
    y0 = problem.clip(y0)
    state, zero, no = solver.init(problem, y0), jnp.int32(0), jnp.array(False)
    status = solver._status(problem, y0, state)
    best = _Best(y0, jnp.where(jnp.isnan(status.merit), jnp.inf, status.merit), zero)
    nothing = jnp.array(jnp.inf, y0.dtype)
    verdict = Verdict(no, no, no, nothing, nothing, zero)
    start = _Round(
        _Iteration(y0, state, status, best, zero, no), verdict, zero, zero, no, no
    )
    end = jax.lax.while_loop(
        lambda last: ~last.finished,
        lambda last: _next_round(problem, solver, max_steps, last),
        start,
    )
    return _conclude(problem, solver, y0, end)


def _next_round(
    problem: Problem, solver: AbstractNonlinearSolver, max_steps: int, last: _Round
) -> _Round:
    # A solver with no estimate of its error would claim again at once.
    steps = last.iteration.steps
    earliest = steps + (1 if solver._estimates_error else 1 + steps // 2)

    def running(it: _Iteration) -> Flag:
        claims = it.done & (it.steps >= earliest)
        going = (it.steps < max_steps) & (it.status.code == Code.success)
        return going & ~claims & ~last.finished

    it = last.iteration
    it = dataclasses.replace(it, state=solver._equip(it.y, it.state))
    it = jax.lax.while_loop(running, lambda it: _step(problem, solver, it), it)
    settled, y = problem.settle(it.y)
    correction = solver._correction(problem, y, it.state)
    verdict = check(settled, y, correction, solver._slack)
    if solver._takes_correction:
        y = jnp.where(verdict.ok & (verdict.error <= 1), problem.clip(y + correction), y)
    stalled = it.status.code == Code.stalled
    if not solver._estimates_error:
        # It cannot tell when it has come down to noise, where it may even break down.
        gained = verdict.error < _MIN_PROGRESS * last.verdict.error
        stalled |= ((last.checks > 0) & ~gained) | (it.done & (it.steps >= max_steps))
        stalled |= it.status.code == Code.diverged
    stopped = (it.steps >= max_steps) | (it.status.code != Code.success)
    finished = verdict.ok | stalled | stopped
    state, status = solver._resume(problem, y, it.state, verdict.error), it.status
    if solver._estimates_error:
        status = select(finished, status, solver._status(problem, y, state))
    it = dataclasses.replace(it, y=y, state=state, status=status)
    evaluations = last.check_evaluations + verdict.evaluations
    return _Round(it, verdict, last.checks + 1, evaluations, stalled, finished)


def _step(
    problem: Problem, solver: AbstractNonlinearSolver, it: _Iteration
) -> _Iteration:
    y, state, done = _well_formed(solver.step(problem, it.y, it.state), it.y)
    y, steps = problem.clip(y), it.steps + 1
    status = solver._status(problem, y, state)
    finite = all_finite(y)
    code = first_failure((status.code != 0, status.code), (~finite, Code.diverged))
    better = finite & jnp.isfinite(status.merit) & (status.merit <= it.best.merit)
    best = select(better, _Best(y, status.merit, steps), it.best)
    status = dataclasses.replace(status, code=code)
    return _Iteration(y, state, status, best, steps, jnp.asarray(done, bool))


def _well_formed(out: Any, y: Vector) -> tuple[Vector, PyTree, Flag]:
    """What a solver's `step` returned, which a user may have written."""
    triple = isinstance(out, tuple) and len(out) == 3
    if not (triple and jnp.shape(out[0]) == y.shape and jnp.ndim(out[2]) == 0):
        raise TypeError(
            f"A solver's `step` must return `(y, state, done)`: a vector of {y.size} "
            f"entries, any state, and one boolean. It returned {eqx.tree_pformat(out)}."
        )
    return out


def _conclude(
    problem: Problem, solver: AbstractNonlinearSolver, y0: Vector, end: _Round
) -> Outcome:
    it, verdict = end.iteration, end.verdict
    solved = verdict.ok | (end.stalled & verdict.ok_if_stalled)
    last = _Best(it.y, it.status.merit, it.steps)
    suspect = solved & ~verdict.located & has_grown(y0, it.y)
    answer, residual_norm, sound_start, ran_away = when(
        ~solved | suspect | solver._takes_correction,
        lambda: _reviewed(problem, y0, select(solved, last, it.best), solved, suspect),
        (last, verdict.residual_norm, jnp.array(True), jnp.array(False)),
    )
    given_up = it.status.code != Code.success
    specific = given_up & ~jnp.isin(it.status.code, jnp.array(_SYMPTOMS, jnp.int32))
    code = first_failure(
        (~problem.accuracy.tolerance.valid, Code.bad_settings),
        (False if problem.box is None else ~problem.box.valid, Code.bad_bounds),
        (ran_away, Code.diverged),
        (solved, Code.success),
        (specific, it.status.code),
        (~sound_start, Code.nonfinite_start),
        (given_up, it.status.code),
        (end.stalled, Code.not_a_solution),
        (True, Code.max_steps),
    )
    evaluations, factorisations = solver._work(problem, it.state, it.steps, end.checks)
    stats = {
        "steps": it.steps,
        "evaluations": evaluations + end.check_evaluations,
        "factorisations": factorisations,
        "residual_norm": residual_norm,
    }
    return Outcome(answer.y, code, answer.step, stats)


def _reviewed(
    problem: Problem, y0: Vector, answer: _Best, solved: Flag, suspect: Flag
) -> tuple[_Best, Scalar, Flag, Flag]:
    """`answer` or a better `y0`, its residual, and the two flags of `Hindsight`."""
    seen = look_back(problem, y0, answer.y, suspect)
    start = _Best(y0, seen.merits[0], jnp.int32(0)), seen.residual_norms[0]
    better = (~solved | seen.ran_away) & (seen.merits[0] < seen.merits[1])
    end = answer, seen.residual_norms[1]
    best, residual_norm = select(seen.sound_start & better, start, end)
    return best, residual_norm, seen.sound_start, seen.ran_away


def replay(
    problem: Problem,
    solver: AbstractNonlinearSolver,
    y0: Vector,
    steps: Int[Array, ""],
    max_steps: int,
) -> Vector:
    """The iterate after `steps` steps, from a loop that every mode can differentiate."""

    def advance(carry: tuple[Vector, PyTree]) -> tuple[Vector, PyTree]:
        y, state, _ = solver.step(problem, *carry)
        return problem.clip(y), state

    @jax.checkpoint
    def body(carry: tuple[Vector, PyTree], k: Array) -> tuple[tuple, None]:
        return when(k < steps, lambda: advance(carry), carry), None

    y0 = problem.clip(y0)
    state = solver._equip(y0, solver.init(problem, y0))
    (y, _), _ = jax.lax.scan(body, (y0, state), jnp.arange(max_steps))
    return y


# What a start that is not finite also leads to.
_SYMPTOMS = (Code.stalled, Code.diverged, Code.linear_solve_failed, Code.not_a_solution)
