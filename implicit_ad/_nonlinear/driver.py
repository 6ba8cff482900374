"""The one pipeline: step until the solver offers a point, test it, and end or go on.

Each trip of the inner loop serves one request of the solver, so a rejected trial and a
fallback's restart are just trips, and the program holds `fn` at one place.
"""

import enum
from collections.abc import Callable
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
from .._linear.conditioning import Conditioning
from .._linear.regularity import Evidence
from .accuracy import REACH
from .bounds import Held
from .checks import Check, Judgement, Offer
from .convergence import Convergence
from .evaluation import Evaluation, Evaluator, Move, Request, Turn
from .problem import Problem

# No search takes more trials for a step than there are powers of two in a float.
_MAX_TRIALS = 2**11
# The evaluations of a test that leaves no doubt: its rounding, its answer and each side.
_TEST_EVALUATIONS = 4


class Phase(enum.IntEnum):
    """A solve that has failed needs one trip to `finish`, by measuring its best point."""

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
    """What comes next. `start` and `attempt` are as in `Turn`.

    Attributes:
        code: Why the solver gave up, while its point is tested, and at last the result.
        entrywise: Even a field's entries are to meet their own tolerances.
        corrected: The request is for a point that a test has corrected, which is a step.
    """

    phase: Count
    request: Request
    code: Count
    convergence: Convergence
    start: Flag
    attempt: Count
    entrywise: Flag
    corrected: Flag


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
    offer: Offer
    evidence: Evidence
    best: Best
    stats: Stats
    latest: Any
    history: History | None


class Outcome(eqx.Module):
    """Where a solve ended. `y` is the iterate of step `reached`."""

    y: Vector
    code: Count
    reached: Count
    stats: Stats
    evidence: Evidence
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
        end = self.advance(self.start(self.history, skip), lambda _, due: unvmap_any(due))
        problem, stats, ok = self.problem, end.stats, end.course.code == Code.success
        code = first_failure(
            (~problem.accuracy.tolerance.valid, Code.bad_settings),
            (False if problem.box is None else ~problem.box.valid, Code.bad_bounds),
            (True, end.course.code),
        )
        self._report(stats.steps, stats.residual_norm, jnp.array(True), last=True)
        evidence = end.evidence.only_if(ok)
        if not problem.minimises:
            evidence = evidence.with_factors(problem.backend, end.model.factors)
        reached = jnp.where(ok, stats.steps + int(self.solver._polished), end.best.step)
        rows = jax.tree.map(lambda x: x[:-1], end.history)
        y, held = end.course.request.y, end.offer.held
        return Outcome(y, code, reached, stats, evidence, held, rows)

    def advance(self, loop: LoopState, wanted: Callable[[Any, Flag], Flag]) -> LoopState:
        """`loop`, after trips and tests for as long as `wanted(loop, some are due)`."""

        def needs_trip(loop: LoopState) -> Flag:
            phase = loop.course.phase
            return wanted(loop, (phase == Phase.solve) | (phase == Phase.finish))

        def until_tested(loop: LoopState) -> LoopState:
            return self._test(jax.lax.while_loop(needs_trip, self._trip, loop))

        unfinished = lambda loop: wanted(loop, loop.course.phase != Phase.done)
        return jax.lax.while_loop(unfinished, until_tested, loop)

    def start(self, record: bool, skip: Any = False) -> LoopState:
        problem, y = self.problem, self.problem.clip(self.y0)
        zero, no, infinite = jnp.int32(0), jnp.array(False), jnp.array(jnp.inf, y.dtype)
        phase, zeros = jnp.where(skip, int(Phase.done), zero), jnp.zeros_like(y)
        rows = lambda: [jnp.full(self.max_steps + 1, jnp.nan, y.dtype)] * 3
        bounded = problem.minimises and problem.box is not None
        held = Held(zeros > 0, zeros > 0) if bounded else None
        size = jnp.broadcast_to(problem.accuracy.at(y).size, y.shape)
        return LoopState(
            Course(phase, self._first(y), zero, Convergence.start(y), ~no, zero, no, no),
            self.solver._start(problem, y),
            self._evaluator().empty_model(y),
            Offer(y, infinite, zeros, zeros, held),
            Evidence.of(zeros, zeros, size, size, Conditioning(zeros, zeros, no)),
            Best(y, infinite, zero, jnp.zeros_like(infinite), no),
            Stats(zero, zero, zero, infinite),
            y if record else None,
            History(*rows()) if self.history else None,
        )

    def _evaluator(self) -> Evaluator:
        return Evaluator(self.problem, self.solver._gauss_newton, self.solver._polished)

    def _first(self, y: Vector) -> Request:
        linearises = self.solver._linearises(self.problem)
        return Request.at(y, jnp.inf if linearises else -jnp.inf)

    def _trip(self, loop: LoopState) -> LoopState:
        problem, course, stats = self.problem, loop.course, loop.stats
        request, solving = course.request, course.phase == Phase.solve
        # In a batch a linearisation costs as much for one member as for all, so a member
        # that wants one waits for those that are still taking cheap steps.
        cheap = unvmap_any(solving & (request.linearise_below == -jnp.inf))
        heard = solving & ~(cheap & (request.linearise_below == jnp.inf))
        last = course.phase == Phase.finish
        below = jnp.where(heard, request.linearise_below, -jnp.inf)
        forcing = lambda merit: course.convergence.forcing(problem, merit, request.claim)
        evaluate = replace(self._evaluator(), forcing=forcing)
        at = evaluate(
            replace(request, linearise_below=below), loop.model, course.entrywise
        )
        stats = replace(stats, evaluations=stats.evaluations + jnp.int32(heard | last))
        stats = replace(stats, factorisations=stats.factorisations + jnp.int32(at.fresh))
        loop, stepped = self._step(replace(loop, model=at.model, stats=stats), at, heard)
        return self._record(loop, at, stepped, last)

    def _step(self, loop: LoopState, at: Evaluation, heard: Flag) -> tuple:
        """The solver's turn, which may lead to a test, and whether it took a step."""
        problem, course, request = self.problem, loop.course, loop.course.request
        turn = Turn(course.start, course.attempt, heard & ~request.claim)
        move: Move = self.solver._receive(problem, loop.solver, at, turn)
        stepped = heard & (move.stepped | course.corrected)
        stepped &= loop.stats.steps < self.max_steps
        stats = replace(loop.stats, steps=loop.stats.steps + jnp.int32(stepped))
        best = loop.best.after(at, heard, stats.steps, stats.evaluations == 1)
        trend, converged, stagnant = course.convergence.update(
            problem,
            at,
            heard,
            request.claim,
            move.trusts,
            loop.best.merit,
            course.entrywise,
        )
        ready, spent = (
            converged | stagnant | (heard & request.claim),
            self._is_spent(stats),
        )
        code = first_failure(
            (stagnant & ~converged, Code.stalled), (request.code != 0, request.code)
        )
        # The test needs the Jacobian at that very point.
        due = ready & (at.fresh | request.claim)
        # With an iterative solver the test is costly, and a long correction would fail.
        early = due & (code == 0) & at.solved & (at.error.accept > 1) & ~spent
        early &= self.solver._polished and not problem.backend.direct
        due &= ~early
        onward = select(spent, Request.at(best.y, code=Code.max_steps), move.request)
        onward = select(ready, Request.at(at.y, code=code, claim=True), onward)
        onward = select(early, self._first(problem.clip(at.y + at.correction)), onward)
        # A solve on a budget may end so far from a solution that a test is wasted.
        far = at.residual_norm > problem.accuracy.noise_level * best.top_residual
        quits = heard & ~ready & spent & far & (not problem.backend.direct)
        onward = select(quits, Request.at(best.y, gradient=True), onward)
        phase = jnp.where(quits, int(Phase.finish), course.phase)
        course = replace(
            course,
            phase=jnp.where(due, int(Phase.check), phase),
            request=select(heard, onward, request),
            code=first_failure((due, code), (quits, Code.max_steps), (True, course.code)),
            convergence=trend,
            start=(course.start & ~heard) | early,
            corrected=(course.corrected & ~heard) | early,
        )
        offered = Offer(at.y, at.merit, at.residual, at.correction, at.held)
        offer = select(due | (loop.course.phase == Phase.finish), offered, loop.offer)
        loop = replace(loop, course=course, solver=move.state, offer=offer)
        return replace(loop, best=best, stats=stats), stepped

    def _is_spent(self, stats: Stats) -> Flag:
        rounds = jax.lax.div(stats.evaluations, jnp.int32(_MAX_TRIALS))
        endless = rounds > stats.steps + self.solver._attempts
        return (stats.steps >= self.max_steps) | endless

    def _record(self, loop: LoopState, at: Evaluation, stepped: Flag, last: Flag) -> Any:
        """Note each step, and the residual of a failure if this is its `last` trip."""
        stats, history = loop.stats, loop.history
        if history is not None:
            row = jnp.where(stepped, stats.steps - 1, self.max_steps)
            (moved,) = maxima(at.y - loop.latest)
            objective = self._objective(at.merit)
            history = put(history, row, History(at.residual_norm, objective, moved))
        self._report(stats.steps, at.residual_norm, stepped)
        latest = None if loop.latest is None else jnp.where(stepped, at.y, loop.latest)
        norm = jnp.where(last, at.residual_norm, stats.residual_norm)
        phase = jnp.where(last, int(Phase.done), loop.course.phase)
        loop = replace(loop, latest=latest, history=history)
        course = replace(loop.course, phase=phase)
        return replace(loop, course=course, stats=replace(stats, residual_norm=norm))

    def _objective(self, merit: Scalar) -> Scalar:
        return merit if self.problem.minimises else merit**2 / 2

    def _test(self, loop: LoopState) -> LoopState:
        """Judge the point on offer, if there is one."""
        course, offer = loop.course, loop.offer

        def judged() -> tuple[Course, Evidence, Stats, History | None]:
            check = Check.of(self._evaluator(), offer, loop.model, course.entrywise)
            stalled = (course.code == Code.stalled) | (course.code == Code.diverged)
            start = self.problem.clip(self.y0)
            spent = self._is_spent(loop.stats)
            found = check.judge(self.solver, start, stalled, course.entrywise, spent)
            stats, history = self._amended(loop, found)
            onward, more = self._after(loop, found)
            stats = replace(stats, factorisations=stats.factorisations + more)
            return onward, found.verdict.evidence, stats, history

        unchanged = course, loop.evidence, loop.stats, loop.history
        new = when(course.phase == Phase.check, judged, unchanged)
        return replace(loop, course=new[0], evidence=new[1], stats=new[2], history=new[3])

    def _after(self, loop: LoopState, found: Judgement) -> tuple[Course, Count]:
        """End, or go on from the corrected point, or start another attempt, for which
        the solver may need some factorisations."""
        problem, solver, course, best = self.problem, self.solver, loop.course, loop.best
        verdict, bound = found.verdict, found.verdict.bound
        more = ~verdict.ok & ~self._is_spent(loop.stats)
        able = (course.code == 0) | ((course.code == Code.stalled) & solver._polished)
        promising = found.uneven | (verdict.unfinished & able)
        # A solver without an estimate of its error may have offered any point.
        promising |= (course.code == 0) & ~bound.located & ~bound.ran_away
        retry = more & ~promising & best.sound_start
        retry &= course.attempt + 1 < solver._attempts
        resumes, attempt = more & promising, course.attempt + jnp.int32(retry)

        k = jnp.where(retry, attempt, 0)
        # A drift that was only chance does not recur from early on its way.
        early = self.y0 + (found.lower - self.y0) / REACH
        reached = jnp.where(bound.ran_away, early, found.lower)
        anew, factorisations = solver._origin(problem, self.y0, reached, k)
        y = jnp.where(retry, anew, jnp.where(bound.ran_away, self.y0, best.y))
        y = problem.clip(jnp.where(verdict.ok | resumes, bound.answer.y, y))
        code = first_failure((course.code != 0, course.code), (True, Code.not_a_solution))
        # A start that is not finite leads to each of these too.
        symptom = (Code.stalled <= code) & (code <= Code.linear_solve_failed)
        imprecise = ~bound.determined & (code != Code.max_steps) & bound.located
        code = first_failure(
            (verdict.ok, Code.success),
            (~best.sound_start & symptom, Code.nonfinite_start),
            (bound.ran_away, Code.diverged),
            (imprecise, Code.imprecise),
            (promising, Code.max_steps),
            (True, code),
        )
        going = retry | resumes
        phase = jnp.where(verdict.ok, int(Phase.done), jnp.int32(Phase.finish))
        course = Course(
            phase=jnp.where(going, int(Phase.solve), phase),
            request=select(going, self._first(y), Request.at(y, gradient=True)),
            code=code,
            convergence=select(
                retry | found.uneven, Convergence.start(y), course.convergence
            ),
            start=jnp.array(True),
            attempt=attempt,
            entrywise=course.entrywise | found.uneven,
            corrected=resumes & solver._polished,
        )
        return course, factorisations

    def _amended(self, loop: LoopState, found: Judgement) -> tuple[Stats, History | None]:
        """The counts after a test. A success's last step ends at the point returned."""
        answer, history = found.verdict.bound.answer, loop.history
        (norm,), steps = maxima(answer.residual), loop.stats.steps
        if history is not None:
            row = jnp.where(found.verdict.ok & (steps > 0), steps - 1, self.max_steps)
            last = History(norm, self._objective(answer.merit), history.step_norm[row])
            history = put(history, row, last)
        evaluations = loop.stats.evaluations + _TEST_EVALUATIONS
        return replace(loop.stats, evaluations=evaluations, residual_norm=norm), history

    def _report(self, steps: Count, norm: Scalar, due: Flag, last: bool = False) -> None:
        if self.progress:
            report_steps((self.problem.name, self.max_steps, last), steps, norm, due)
