"""The loop of a constrained solve. Each trip expands the program at one point.

An attempt takes interior steps until they are short, guesses the active set, and takes
Newton steps on that alone. If those fail it goes back, and tries again nearer the end. An
attempt that stalls short of feasibility is followed by one that only restores it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ..._compile.trees import put, select, when
from ..._core.display import report_steps
from ..._core.solution import History
from ..._core.vectors import Count, Flag, Scalar, Vector, maxima
from ..._linear.backend import Backend
from ..driver import Stats
from . import attempts
from .active_set import Guess
from .attempts import Attempt, Best
from .barrier import Barrier, Point, advance, start
from .expansion import Expansion, expander
from .newton import Units, next_shift
from .optimality import Verdict, judge, runs_away
from .program import Program
from .steps import Stepper, Steps

_PATIENCE = 5
# The quick solve serves a quadratic program for so many steps, while the active set's
# converge at this rate and none is so long that it may follow a flat direction.
_QUICK_STEPS, _QUICK_RATE, _QUICK_REACH = 30, 1e-2, 1e3


class LoopState(eqx.Module):
    """`shift` is the last that convexity needed, and `careful` ends the quick solves."""

    point: Point
    barrier: Barrier
    guess: Guess
    attempt: Attempt
    best: Best
    shift: Scalar
    careful: Flag
    stats: Stats
    history: History | None


@dataclass(frozen=True)
class Loop:
    """Solves `program` from `y0` or, given a positive `target`, finds the point at which
    each slack times its multiplier is that."""

    program: Program
    backend: Backend
    y0: Vector
    target: Scalar | None
    max_steps: int
    history: bool = False
    progress: bool = False

    def run(self, skip: Any = False) -> LoopState:
        expand = expander(self.program, self.backend.dense, self.y0)
        trip = lambda loop: self._trip(loop, expand)
        end = jax.lax.while_loop(lambda s: ~s.attempt.done, trip, self._start(skip))
        self._report(end.stats, jnp.array(True), last=True)
        return end

    def _start(self, skip: Any) -> LoopState:
        attempt, y = attempts.first(self.program, self.y0, skip)
        rows, zero = (
            jnp.zeros(self.program.general.shape, y.dtype),
            jnp.zeros((), y.dtype),
        )
        count, no, point = jnp.int32(0), jnp.array(False), Point(y, rows, rows)
        units = Units(attempt.typical, rows + 1, zero + 1)
        blank = [jnp.full(self.max_steps + 1, jnp.nan, y.dtype)] * 3
        return LoopState(
            point,
            Barrier(zero, zero, units, rows, rows, zero, count),
            Guess(no, rows > 0, point, zero, count, zero),
            attempt,
            Best.start(self.program.problem.clip(self.y0), units),
            zero,
            no,
            Stats(count, count, count, zero + jnp.inf),
            History(*blank) if self.history else None,
        )

    def _trip(self, loop: LoopState, expand: Callable[..., Expansion]) -> LoopState:
        restoring, y = loop.attempt.restoring, loop.point.y
        at = expand(y, loop.point.multipliers, (~restoring).astype(y.dtype))
        target = jnp.where(
            restoring, 0, jnp.zeros((), y.dtype) if self.target is None else self.target
        )
        begun = loop.point, loop.barrier, loop.guess, loop.attempt
        begun = when(loop.attempt.fresh, lambda: _begin(loop, at, target), begun)
        point, barrier, guess, attempt = begun
        point = _settled(at, point, guess.on, restoring)
        units = Units.at(at, jnp.maximum(jnp.abs(y), attempt.typical), barrier.units)
        stepper = Stepper(at, units, point, barrier, guess, target)
        steps = stepper.steps(self.backend, loop.shift, loop.careful)
        (length,) = maxima(steps.affine.y / units.sizes)
        verdict, solved, here = self._judge(stepper, steps, length)

        wanted = ~(guess.on | solved) & (steps.convex | self.backend.dense)
        aimed = barrier._replace(mu=steps.mu)
        onward, advanced, found, trials = advance(
            at, point, steps.centred, aimed, units, restoring, wanted
        )
        if not self.backend.dense:
            damped = barrier._replace(damping=next_shift(steps.shift, loop.shift))
            onward, advanced = select(wanted, (onward, advanced), (point, damped))
        enters = wanted & (target == 0) & guess.is_due(at, point, barrier, length)
        new, followed = guess.follow(
            at, point, steps.affine, length, verdict, onward, enters
        )
        slow = guess.on & (verdict.error > _QUICK_RATE * guess.error) & steps.rough
        followed = followed._replace(error=jnp.where(slow, jnp.inf, followed.error))

        far = maxima(y / attempt.typical)[0] > 10
        away = lambda: runs_away(at, point, attempt.typical, attempt.gradient)
        (force,) = maxima(point.multipliers * units.rows)
        blocked = (force > units.objective / jnp.finfo(y.dtype).eps ** 0.5) & ~restoring
        stuck = wanted & (~found | (advanced.stalls >= _PATIENCE))
        end = attempts.End(
            solved=solved & steps.convex,
            saddle=solved & ~steps.convex,
            away=when(far, away, jnp.array(False)),
            stuck=~guess.on & ~solved & (stuck | ~(length < jnp.inf)),
            blocked=~guess.on & ~solved & blocked,
            spent=loop.stats.steps >= self.max_steps,
        )
        attempt, best, restart = attempts.after(
            attempt, loop.best, here, at, end, self.y0
        )
        new = select(attempt.fresh, Point(restart, *[jnp.zeros_like(at.values)] * 2), new)

        careful = loop.careful | slow | attempt.fresh | (length > _QUICK_REACH)
        careful |= loop.stats.steps >= _QUICK_STEPS
        shift = jnp.where(steps.shift > barrier.damping, steps.shift, loop.shift)
        states = new, select(guess.on, barrier, advanced), followed, attempt, best
        return LoopState(
            *states, shift, careful, *self._count(loop, here, new, trials, best)
        )

    def _judge(
        self, stepper: Stepper, steps: Steps, length: Scalar
    ) -> tuple[Verdict, Flag, Best]:
        """The test on the active set, whether the point is stationary, and its record."""
        at, point, barrier, guess = (
            stepper.at,
            stepper.point,
            stepper.barrier,
            stepper.guess,
        )
        active = guess.rows(at, point, steps.affine)
        # A quick solve stagnates before rounding does.
        last = jnp.where(guess.on & ~steps.rough, guess.error, jnp.inf)
        test = lambda: judge(
            at, point, steps.affine, active, barrier, stepper.units, last
        )
        short = (length <= at.program.problem.accuracy.noise_level) & (
            barrier.damping == 0
        )
        verdict = when(guess.on | short, test, Verdict.none(active, length))
        # An interior step may end on a bound, where the functions need not be smooth.
        found = (
            verdict.stationary,
            steps.affine,
            verdict.binding,
            guess.on & (verdict.error <= 1),
        )
        if self.target is not None:
            centre = stepper.arrives(steps), steps.centred, at.present, jnp.array(True)
            found = select(stepper.target > 0, centre, found)
        solved, step, binding, corrects = found
        return (
            verdict,
            solved,
            Best.at(at, point, step, binding, stepper.units, solved & corrects),
        )

    def _count(
        self, loop: LoopState, here: Best, new: Point, trials: Count, best: Best
    ) -> tuple:
        old, history = loop.stats, loop.history
        stepped = old.steps < self.max_steps
        evaluations = old.evaluations + 1 + trials
        counts = old.steps + jnp.int32(stepped), evaluations, old.factorisations + 1
        stats = Stats(*counts, best.residual_norm)
        if history is not None:
            row = History(
                here.residual_norm, here.objective, *maxima(new.y - loop.point.y)
            )
            history = put(history, old.steps, row)
        self._report(replace(stats, residual_norm=here.residual_norm), stepped)
        return stats, history

    def _report(self, stats: Stats, due: Flag, last: bool = False) -> None:
        if self.progress:
            bar = self.program.problem.name, self.max_steps, last
            report_steps(bar, stats.steps, stats.residual_norm, due)


def _begin(loop: LoopState, at: Expansion, target: Scalar) -> tuple:
    attempt = attempts.begin(loop.attempt, at)
    sizes = jnp.maximum(jnp.abs(at.y), attempt.typical)
    point, barrier = start(at, sizes, attempt.restoring, target)
    return point, barrier, loop.guess.anew(at, barrier), attempt


def _settled(at: Expansion, point: Point, polishing: Flag, restoring: Flag) -> Point:
    """`point`, with what need not be iterated for."""
    slacks, multipliers = point.slacks, point.multipliers
    if at.bounded:
        # A bound's slack is the distance itself, unless that has rounded to zero.
        own = at.unequal & ~at.program.general & ~polishing & (at.values < 0)
        slacks = jnp.where(own, -at.values, slacks)
    level = polishing & ~restoring & ~at.gradient.any()
    return Point(point.y, slacks, jnp.where(level, 0, multipliers))
