"""The one loop. Each trip serves one request, from the solver or from the test of success."""

import dataclasses
import enum
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from .._compile.trees import put, select, when
from .._compile.unstable import unvmap_any
from .._core import progress
from .._core.results import Code, first_failure
from .._core.solution import History
from .._core.vectors import Flag, Scalar, Vector, maxima
from .._linear.regularity import unrounded
from . import verify
from .bounds import Held
from .convergence import Convergence
from .evaluation import Evaluation, Evaluator, Request
from .problem import Problem
from .verify import Check, Probe

Count = Int[Array, ""]

# No search takes more trials for a step than there are powers of two in a float.
_MAX_TRIALS = 2**11


@dataclasses.dataclass(frozen=True)
class Settings:
    """The user's keywords that shape the loop."""

    max_steps: int
    history: bool = False
    progress: bool = False


class Turn(eqx.Module):
    """Where a solver stands when it is given an evaluation.

    After any check it starts afresh, so what it makes of one meanwhile does not matter.

    Attributes:
        start: This is the first point of an attempt, or the first after a check.
        attempt: How many attempts have failed.
        active: Its next request will be served.
    """

    start: Flag
    attempt: Count
    active: Flag


class Move(eqx.Module):
    """A solver's answer to an evaluation.

    Attributes:
        stepped: The point is its next iterate.
        trusts: The correction there is sound, although the Jacobian is an old one.
    """

    request: Request
    state: PyTree
    stepped: Flag
    trusts: Any = False


class Phase(enum.IntEnum):
    solve = 0
    check = 1
    finish = 2
    done = 3


class Best(eqx.Module):
    """The best iterate, with the first merit's soundness and the best ones' top residual."""

    y: Vector
    merit: Scalar
    step: Count
    top_residual: Scalar
    sound_start: Flag


class Record(eqx.Module):
    """The latest iterate and, if they are wanted, the measures of them all."""

    y: Vector
    history: History | None


class LoopState(eqx.Module):
    """`code` is why the solver gave up while a check is made, and at last the result."""

    phase: Count
    request: Request
    solver: PyTree
    model: PyTree
    check: Check
    start: Flag
    attempt: Count
    entrywise: Flag
    convergence: Convergence
    best: Best
    record: Record | None
    code: Count
    stats: dict[str, Array]
    held: Held | None


class Outcome(eqx.Module):
    """Where a solve ended. `y` is the iterate of step `reached`."""

    y: Vector
    code: Count
    reached: Count
    stats: dict[str, Array]
    correction: Vector
    held: Held | None
    history: History | None


@dataclasses.dataclass(frozen=True)
class Driver:
    """Runs `solver`, which has the private methods of `solvers.base.Method`, from `y0`."""

    problem: Problem
    solver: Any
    y0: Vector
    settings: Settings

    @property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.problem, self.solver._gauss_newton)

    def run(self, skip: Any = False) -> Outcome:
        running = lambda loop: unvmap_any(loop.phase != Phase.done)
        start = self.start(self.settings.history)
        phase = jnp.where(skip, int(Phase.done), start.phase)
        end = jax.lax.while_loop(
            running, self.trip, dataclasses.replace(start, phase=phase)
        )
        problem, claim, stats = self.problem, end.check.claim, end.stats
        ok = end.code == Code.success
        code = first_failure(
            (~problem.accuracy.tolerance.valid, Code.bad_settings),
            (False if problem.box is None else ~problem.box.valid, Code.bad_bounds),
            (True, end.code),
        )
        if self.settings.progress:
            self._report(
                stats["steps"], stats["residual_norm"], jnp.array(True), last=True
            )
        left = jnp.where(ok, unrounded(claim.correction, claim.y, end.check.plateau), 0)
        reached = jnp.where(ok, stats["steps"] + self.solver._polished, end.best.step)
        history = None
        if end.record is not None:
            history = jax.tree.map(lambda x: x[:-1], end.record.history)
        return Outcome(end.request.y, code, reached, stats, left, end.held, history)

    def start(self, record: bool) -> LoopState:
        problem, y = self.problem, self.problem.clip(self.y0)
        zero, no, infinite = jnp.int32(0), jnp.array(False), jnp.array(jnp.inf, y.dtype)
        history = None
        if self.settings.history:
            history = History(
                *[jnp.full(self.settings.max_steps + 1, jnp.nan, y.dtype)] * 3
            )
        bounded = problem.minimises and problem.box is not None
        counts = dict.fromkeys(["steps", "evaluations", "factorisations"], zero)
        return LoopState(
            phase=zero,
            request=self._first_request(y),
            solver=self.solver._start(problem, y),
            model=self._evaluator.empty_model(y),
            check=Check.empty(problem, y),
            start=~no,
            attempt=zero,
            entrywise=no,
            convergence=Convergence.start(y),
            best=Best(y, infinite, zero, jnp.zeros_like(infinite), no),
            record=Record(y, history) if record else None,
            code=zero,
            stats=counts | {"residual_norm": infinite},
            held=Held(*[jnp.zeros_like(y, bool)] * 2) if bounded else None,
        )

    def _first_request(self, y: Vector) -> Request:
        return Request.at(
            y, jnp.inf if self.solver._linearises(self.problem) else -jnp.inf
        )

    def trip(self, loop: LoopState) -> LoopState:
        request, solving = loop.request, loop.phase == Phase.solve
        # In a batch a linearisation costs as much for one member as for all, so a member
        # that wants one waits for those that are still taking cheap steps.
        cheap = unvmap_any(solving & (request.linearise_below == -jnp.inf))
        waits = solving & cheap & (request.linearise_below == jnp.inf)
        served = ~waits & (loop.phase != Phase.done)
        below = jnp.where(served, request.linearise_below, -jnp.inf)
        forcing = lambda merit: loop.convergence.forcing(
            self.problem, merit, request.claim
        )
        asked = dataclasses.replace(request, linearise_below=below)
        at = self._evaluator(asked, loop.model, forcing, loop.entrywise)
        stats = loop.stats | {
            "evaluations": loop.stats["evaluations"] + served.astype(jnp.int32),
            "factorisations": loop.stats["factorisations"] + at.fresh.astype(jnp.int32),
        }
        new = dataclasses.replace(loop, model=at.model, stats=stats)
        new, stepped = self._solve(new, at, solving & served)
        new = self._check(new, at, loop.phase == Phase.check)
        return self._finish(new, at, loop.phase == Phase.finish, stepped)

    def _solve(
        self, loop: LoopState, at: Evaluation, heard: Flag
    ) -> tuple[LoopState, Flag]:
        """Give the solver its evaluation, and begin a check if one is due."""
        problem, request, max_steps = self.problem, loop.request, self.settings.max_steps
        turn = Turn(loop.start, loop.attempt, heard & ~request.claim)
        move = self.solver._receive(problem, loop.solver, at, turn)
        stepped = heard & move.stepped & (loop.stats["steps"] < max_steps)
        steps = loop.stats["steps"] + stepped.astype(jnp.int32)
        best = _improved(loop.best, at, heard, steps, loop.stats["evaluations"] == 1)
        convergence, converged, stagnant = loop.convergence.update(
            problem,
            at,
            heard,
            request.claim,
            move.trusts,
            loop.best.merit,
            loop.entrywise,
        )
        due = converged | stagnant | (heard & request.claim)
        code = first_failure(
            (stagnant & ~converged, Code.stalled),
            (request.code != 0, request.code),
            (converged, Code.not_a_solution),
        )
        stalled = (code == Code.stalled) | (code == Code.diverged)
        settled = (code != 0) & (loop.entrywise | ~converged)
        begin = lambda: verify.begin(
            problem, loop.check, at, self.solver._slack, stalled, settled
        )
        spent = self._is_spent(steps, loop.stats)
        onward = select(~spent, move.request, Request.at(best.y, code=Code.max_steps))
        # A solve on a budget may end so far from a solution that a check is wasted.
        far = at.residual_norm > problem.accuracy.noise_level * best.top_residual
        quits = heard & ~due & spent & far & (not problem.backend.direct)
        onward = select(quits, Request.at(best.y, gradient=True), onward)
        check, request = when(due, begin, (loop.check, select(heard, onward, request)))
        phase = jnp.where(
            due, int(Phase.check), jnp.where(quits, int(Phase.finish), loop.phase)
        )
        return dataclasses.replace(
            loop,
            phase=phase,
            request=request,
            solver=move.state,
            check=check,
            start=loop.start & ~heard,
            convergence=convergence,
            best=best,
            code=first_failure((due, code), (quits, Code.max_steps), (True, loop.code)),
            stats=loop.stats | {"steps": steps},
        ), stepped

    def _is_spent(self, steps: Count, stats: dict[str, Array]) -> Flag:
        trials = jax.lax.div(stats["evaluations"], jnp.int32(_MAX_TRIALS))
        return (steps >= self.settings.max_steps) | (
            trials > steps + self.solver._attempts
        )

    def _check(self, loop: LoopState, at: Evaluation, heard: Flag) -> LoopState:
        """Give the check its evaluation and, if it is over, act on its verdict."""

        def receive() -> tuple:
            check, request = verify.receive(self.problem, loop.check, at)
            going = dataclasses.replace(loop, check=check, request=request)
            return changing(select(check.probe == Probe.over, self._judged(going), going))

        names = (
            "check",
            "request",
            "phase",
            "start",
            "attempt",
            "entrywise",
            "convergence",
            "code",
        )
        changing = lambda loop: {name: getattr(loop, name) for name in names}
        return dataclasses.replace(loop, **when(heard, receive, changing(loop)))

    def _judged(self, loop: LoopState) -> LoopState:
        """Finish, or go on from the corrected point, or start another attempt."""
        problem, solver, check, best = self.problem, self.solver, loop.check, loop.best
        claim, verdict = check.claim, verify.verdict(problem, check, best.top_residual)
        stuck = (loop.code != 0) & ~verdict.uneven
        more = ~verdict.ok & ~self._is_spent(loop.stats["steps"], loop.stats)
        retries = more & stuck & best.sound_start & (loop.attempt + 1 < solver._attempts)
        going, attempt = (
            retries | (more & ~stuck),
            loop.attempt + retries.astype(jnp.int32),
        )

        corrects = solver._polished & jnp.where(
            verdict.ok, claim.error <= 1, claim.error < jnp.inf
        )
        if claim.free is not None:
            corrects |= ~claim.free
        corrected = jnp.where(corrects, claim.y + claim.correction, claim.y)
        lower = claim.y if check.descent is None else check.descent.lower
        origin = jnp.where(
            retries, solver._origin(problem, self.y0, lower, attempt), corrected
        )
        answer = jnp.where(
            verdict.ok, corrected, jnp.where(verdict.ran_away, self.y0, best.y)
        )
        y = problem.clip(jnp.where(going, origin, answer))
        code = first_failure(
            (verdict.ok, Code.success),
            (~best.sound_start & _is_symptom(loop.code), Code.nonfinite_start),
            (verdict.ran_away, Code.diverged),
            (stuck, loop.code),
            (True, Code.max_steps),
        )
        afresh = retries | verdict.uneven
        return dataclasses.replace(
            loop,
            phase=jnp.where(going, jnp.int32(Phase.solve), int(Phase.finish)),
            request=select(going, self._first_request(y), Request.at(y, gradient=True)),
            start=jnp.array(True),
            attempt=attempt,
            entrywise=loop.entrywise | verdict.uneven,
            convergence=select(afresh, Convergence.start(y), loop.convergence),
            code=code,
        )

    def _finish(
        self, loop: LoopState, at: Evaluation, last: Flag, stepped: Flag
    ) -> LoopState:
        """Measure the answer, if this is the `last` trip, and note each step."""
        steps, ok = loop.stats["steps"], loop.code == Code.success
        # The last correction may have left the domain of `fn`.
        astray = last & ok & (at.merit == jnp.inf)
        y = jnp.where(astray, loop.check.claim.y, loop.request.y)
        norm = jnp.where(astray, loop.check.claim.residual_norm, at.residual_norm)
        record = loop.record
        if record is not None:
            record = self._recorded(
                record, at, steps, stepped, last & ok & ~astray & (steps > 0)
            )
        if self.settings.progress:
            self._report(steps, at.residual_norm, stepped)
        return dataclasses.replace(
            loop,
            phase=jnp.where(last, int(Phase.done), loop.phase),
            request=dataclasses.replace(loop.request, y=y),
            record=record,
            stats=loop.stats
            | {"residual_norm": jnp.where(last, norm, loop.stats["residual_norm"])},
            held=select(last, at.held, loop.held),
        )

    def _recorded(
        self, record: Record, at: Evaluation, steps: Count, stepped: Flag, amends: Flag
    ) -> Record:
        history = record.history
        if history is not None:
            row = jnp.where(stepped | amends, steps - 1, self.settings.max_steps)
            moved = jnp.where(amends, history.step_norm[row], maxima(at.y - record.y)[0])
            objective = at.merit if self.problem.minimises else at.merit**2 / 2
            history = put(history, row, History(at.residual_norm, objective, moved))
        return Record(jnp.where(stepped, at.y, record.y), history)

    def _report(
        self, steps: Count, residual: Scalar, due: Flag, last: bool = False
    ) -> None:
        total = self.settings.max_steps
        progress.report_steps(self.problem.name, total, steps, residual, due, last)


def _improved(best: Best, at: Evaluation, heard: Flag, steps: Count, first: Flag) -> Best:
    sound = (at.merit < jnp.inf) & (at.residual_norm < jnp.inf)
    top = jnp.maximum(best.top_residual, at.residual_norm)
    new = Best(at.y, at.merit, steps, top, best.sound_start | first)
    return select(heard & sound & (at.merit <= best.merit), new, best)


def _is_symptom(code: Count) -> Flag:
    """Whether a start that is not finite also leads to it."""
    return (code >= Code.stalled) & (code <= Code.linear_solve_failed)
