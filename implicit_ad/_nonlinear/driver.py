"""The one loop. Each trip serves one request, from the solver or the test of success."""

import enum
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._compile.trees import put, select, when
from .._compile.unstable import unvmap_any
from .._core.display import report_steps
from .._core.results import Code, first_failure
from .._core.solution import History
from .._core.vectors import Count, Flag, Scalar, Vector, maxima
from .._linear.regularity import unrounded
from . import verify
from .bounds import Held
from .convergence import Convergence
from .evaluation import Evaluation, Evaluator, Move, Request, Turn
from .problem import Problem

# No search takes more trials for a step than there are powers of two in a float.
_MAX_TRIALS = 2**11


class Phase(enum.IntEnum):
    solve = 0
    check = 1
    finish = 2
    done = 3


class Best(eqx.Module):
    """The best iterate, the top residual of those before it, and if `y0` was finite."""

    y: Vector
    merit: Scalar
    step: Count
    top_residual: Scalar
    sound_start: Flag

    def after(self, at: Evaluation, heard: Flag, steps: Count, first: Flag) -> "Best":
        sound = (at.merit < jnp.inf) & (at.residual_norm < jnp.inf)
        top = jnp.maximum(self.top_residual, at.residual_norm)
        new = Best(at.y, at.merit, steps, top, self.sound_start | first)
        return select(heard & sound & (at.merit <= self.merit), new, self)


class Course(eqx.Module):
    """What the next trip is for. `start` and `attempt` are as in `Turn`.

    Attributes:
        code: Why the solver gave up, while a check is made, and at last the result.
        entrywise: Even a field's entries are to meet their own tolerances.
    """

    phase: Count
    request: Request
    code: Count
    convergence: Convergence
    start: Flag
    attempt: Count
    entrywise: Flag


class Stats(eqx.Module):
    steps: Count
    evaluations: Count
    factorisations: Count
    residual_norm: Scalar


class LoopState(eqx.Module):
    """`latest` is the latest iterate. It, and the `history`, are kept only if wanted."""

    course: Course
    solver: PyTree
    model: PyTree
    check: verify.Check
    best: Best
    stats: Stats
    held: Held | None
    latest: Any
    history: History | None


class Outcome(eqx.Module):
    """Where a solve ended. `y` is the iterate of step `reached`."""

    y: Vector
    code: Count
    reached: Count
    stats: Stats
    correction: Vector
    held: Held | None = None
    history: History | None = None


@dataclass(frozen=True)
class Driver:
    """Runs `solver`, which is a `solvers.base.Method`, from `y0`."""

    problem: Problem
    solver: Any
    y0: Vector
    max_steps: int = 2**31 - 1
    history: bool = False
    progress: bool = False

    def run(self, skip: Any = False) -> Outcome:
        running = lambda loop: unvmap_any(loop.course.phase != Phase.done)
        end = jax.lax.while_loop(running, self.trip, self.start(self.history, skip))
        problem, claim, stats = self.problem, end.check.claim, end.stats
        ok = end.course.code == Code.success
        code = first_failure(
            (~problem.accuracy.tolerance.valid, Code.bad_settings),
            (False if problem.box is None else ~problem.box.valid, Code.bad_bounds),
            (True, end.course.code),
        )
        self._report(stats.steps, stats.residual_norm, jnp.array(True), last=True)
        left = jnp.where(ok, unrounded(claim.correction, claim.y, end.check.plateau), 0)
        reached = jnp.where(ok, stats.steps + int(self.solver._polished), end.best.step)
        rows = jax.tree.map(lambda x: x[:-1], end.history)
        return Outcome(end.course.request.y, code, reached, stats, left, end.held, rows)

    def start(self, record: bool, skip: Any = False) -> LoopState:
        problem, y = self.problem, self.problem.clip(self.y0)
        zero, no, infinite = jnp.int32(0), jnp.array(False), jnp.array(jnp.inf, y.dtype)
        phase = jnp.where(skip, int(Phase.done), zero)
        rows = lambda: [jnp.full(self.max_steps + 1, jnp.nan, y.dtype)] * 3
        bounded = problem.minimises and problem.box is not None
        return LoopState(
            Course(phase, self._first(y), zero, Convergence.start(y), ~no, zero, no),
            self.solver._start(problem, y),
            Evaluator(problem, self.solver._gauss_newton).empty_model(y),
            verify.Check.empty(problem, y),
            Best(y, infinite, zero, jnp.zeros_like(infinite), no),
            Stats(zero, zero, zero, infinite),
            Held(*[jnp.zeros_like(y, bool)] * 2) if bounded else None,
            y if record else None,
            History(*rows()) if self.history else None,
        )

    def _first(self, y: Vector) -> Request:
        linearises = self.solver._linearises(self.problem)
        return Request.at(y, jnp.inf if linearises else -jnp.inf)

    def trip(self, loop: LoopState) -> LoopState:
        problem, course, stats = self.problem, loop.course, loop.stats
        request, solving = course.request, course.phase == Phase.solve
        # In a batch a linearisation costs as much for one member as for all, so a member
        # that wants one waits for those that are still taking cheap steps.
        cheap = unvmap_any(solving & (request.linearise_below == -jnp.inf))
        waits = solving & cheap & (request.linearise_below == jnp.inf)
        served = ~waits & (course.phase != Phase.done)
        below = jnp.where(served, request.linearise_below, -jnp.inf)
        asked = replace(request, linearise_below=below)
        forcing = lambda merit: course.convergence.forcing(problem, merit, request.claim)
        evaluate = Evaluator(problem, self.solver._gauss_newton, forcing)
        at = evaluate(asked, loop.model, course.entrywise)
        stats = replace(stats, evaluations=stats.evaluations + jnp.int32(served))
        stats = replace(stats, factorisations=stats.factorisations + jnp.int32(at.fresh))
        new = replace(loop, model=at.model, stats=stats)
        new, stepped = self._solve(new, at, solving & served)
        receive, unchanged = lambda: self._check(new, at), (new.check, new.course)
        check, onward = when(course.phase == Phase.check, receive, unchanged)
        last = course.phase == Phase.finish
        return self._finish(replace(new, check=check, course=onward), at, last, stepped)

    def _solve(self, loop: LoopState, at: Evaluation, heard: Flag) -> tuple:
        """The solver's turn, which may begin a check, and whether it took a step."""
        problem, course, request = self.problem, loop.course, loop.course.request
        turn = Turn(course.start, course.attempt, heard & ~request.claim)
        move: Move = self.solver._receive(problem, loop.solver, at, turn)
        stepped = heard & move.stepped & (loop.stats.steps < self.max_steps)
        stats = replace(loop.stats, steps=loop.stats.steps + jnp.int32(stepped))
        best = loop.best.after(at, heard, stats.steps, stats.evaluations == 1)
        facts = request.claim, move.trusts, loop.best.merit, course.entrywise
        trend, converged, stagnant = course.convergence.update(problem, at, heard, *facts)
        due = converged | stagnant | (heard & request.claim)
        code = first_failure(
            (stagnant & ~converged, Code.stalled),
            (request.code != 0, request.code),
            (converged, Code.not_a_solution),
        )
        stalled = (code == Code.stalled) | (code == Code.diverged)
        settled, slack = (code != 0) & course.entrywise, self.solver._slack
        begin = lambda: verify.begin(problem, loop.check, at, slack, stalled, settled)
        spent = self._is_spent(stats)
        onward = select(spent, Request.at(best.y, code=Code.max_steps), move.request)
        # A solve on a budget may end so far from a solution that a check is wasted.
        far = at.residual_norm > problem.accuracy.noise_level * best.top_residual
        quits = heard & ~due & spent & far & (not problem.backend.direct)
        onward = select(quits, Request.at(best.y, gradient=True), onward)
        check, request = when(due, begin, (loop.check, select(heard, onward, request)))
        phase = jnp.where(quits, int(Phase.finish), course.phase)
        phase = jnp.where(due, int(Phase.check), phase)
        code = first_failure((due, code), (quits, Code.max_steps), (True, course.code))
        attempt = course.start & ~heard, course.attempt, course.entrywise
        loop = replace(loop, course=Course(phase, request, code, trend, *attempt))
        loop = replace(loop, solver=move.state, check=check, best=best, stats=stats)
        return loop, stepped

    def _is_spent(self, stats: Stats) -> Flag:
        rounds = jax.lax.div(stats.evaluations, jnp.int32(_MAX_TRIALS))
        endless = rounds > stats.steps + self.solver._attempts
        return (stats.steps >= self.max_steps) | endless

    def _check(self, loop: LoopState, at: Evaluation) -> tuple[verify.Check, Course]:
        """The check's turn. At its end: finish, or go on, or start another attempt."""
        problem, solver, course, best = self.problem, self.solver, loop.course, loop.best
        check, probe = verify.receive(problem, loop.check, at)
        claim, code = check.claim, course.code
        ok, uneven, ran_away = verify.verdict(problem, check, best.top_residual)
        stuck, more = (code != 0) & ~uneven, ~ok & ~self._is_spent(loop.stats)
        retry = more & stuck & best.sound_start & (course.attempt + 1 < solver._attempts)
        going, attempt = retry | (more & ~stuck), course.attempt + jnp.int32(retry)

        corrects = solver._polished & (claim.error < jnp.inf) & (~ok | (claim.error <= 1))
        corrects |= False if claim.free is None else ~claim.free
        corrected = jnp.where(corrects, claim.y + claim.correction, claim.y)
        lower = claim.y if check.descent is None else check.descent.lower
        anew = solver._origin(problem, self.y0, lower, attempt)
        answer = jnp.where(ok, corrected, jnp.where(ran_away, self.y0, best.y))
        y = problem.clip(jnp.where(going, jnp.where(retry, anew, corrected), answer))
        # A start that is not finite leads to each of these too.
        symptom = (Code.stalled <= code) & (code <= Code.linear_solve_failed)
        code = first_failure(
            (ok, Code.success),
            (~best.sound_start & symptom, Code.nonfinite_start),
            (ran_away, Code.diverged),
            (stuck, code),
            (True, Code.max_steps),
        )
        phase = jnp.where(going, jnp.int32(Phase.solve), int(Phase.finish))
        request = select(going, self._first(y), Request.at(y, gradient=True))
        trend = select(retry | uneven, Convergence.start(y), course.convergence)
        entrywise = course.entrywise | uneven
        judged = Course(phase, request, code, trend, jnp.array(True), attempt, entrywise)
        return check, select(check.is_over, judged, replace(course, request=probe))

    def _finish(self, loop: LoopState, at: Evaluation, last: Flag, stepped: Flag) -> Any:
        """Measure the answer, if this is the `last` trip, and note each step."""
        course, claim, stats = loop.course, loop.check.claim, loop.stats
        ok = last & (course.code == Code.success)
        # The last correction may have left the domain of `fn`.
        astray = ok & (at.merit == jnp.inf)
        request = replace(course.request, y=jnp.where(astray, claim.y, course.request.y))
        phase = jnp.where(last, int(Phase.done), course.phase)
        norm = jnp.where(astray, claim.residual_norm, at.residual_norm)
        stats = replace(stats, residual_norm=jnp.where(last, norm, stats.residual_norm))
        if (history := loop.history) is not None:
            amends = ok & ~astray & (stats.steps > 0)
            row = jnp.where(stepped | amends, stats.steps - 1, self.max_steps)
            moved = jnp.where(amends, history.step_norm[row], *maxima(at.y - loop.latest))
            objective = at.merit if self.problem.minimises else at.merit**2 / 2
            history = put(history, row, History(at.residual_norm, objective, moved))
        self._report(stats.steps, at.residual_norm, stepped)
        latest = None if loop.latest is None else jnp.where(stepped, at.y, loop.latest)
        loop = replace(loop, stats=stats, held=select(last, at.held, loop.held))
        course = replace(course, phase=phase, request=request)
        return replace(loop, course=course, latest=latest, history=history)

    def _report(self, steps: Count, norm: Scalar, due: Flag, last: bool = False) -> None:
        if self.progress:
            report_steps((self.problem.name, self.max_steps, last), steps, norm, due)
