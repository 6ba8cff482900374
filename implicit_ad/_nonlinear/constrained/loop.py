"""The loop of a constrained solve. Each trip expands the program at one point.

An attempt takes interior steps until they are short, guesses the active set, and takes
Newton steps on that alone. If those fail it goes back, and tries again nearer the end. An
attempt that stalls short of feasibility is followed by one that only restores it. Each
point that an attempt ends on goes to the test of success.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ..._compile.trees import blank, put, select, when
from ..._core.display import report_steps
from ..._core.results import Code, first_failure
from ..._core.solution import History
from ..._core.vectors import Count, Flag, Scalar, Vector, maxima
from ..._linear.backend import Backend
from ..driver import Stats
from . import attempts
from .active_set import Guess
from .attempts import Attempt, Best
from .barrier import Barrier, Point, advance, start, with_distances
from .check import Tested, judge
from .expansion import Expansion, expander
from .newton import Units, next_shift
from .optimality import Progress, assess, runs_away
from .program import Program
from .steps import Stepper, Steps
from .warm import Warm

_PATIENCE = 5
# The quick solve serves a quadratic program for so many steps, while the active set's
# converge at this rate and none is so long that it may follow a flat direction.
_QUICK_STEPS, _QUICK_RATE, _QUICK_REACH = 30, 1e-2, 1e3


class LoopState(eqx.Module):
    """A solve between two trips.

    Attributes:
        shift: The last that convexity needed.
        delta: As in `Steps`.
        careful: There are to be no more quick solves.
        latest: The point of the last trip.
    """

    point: Point
    barrier: Barrier
    guess: Guess
    attempt: Attempt
    best: Best
    shift: Scalar
    delta: Scalar
    careful: Flag
    latest: Vector
    stats: Stats
    history: History | None


@dataclass(frozen=True)
class Loop:
    """Solves `program` from `y0` or, given a positive `target`, finds the point at which
    each slack times its multiplier is that. It may have a `warm` start."""

    program: Program
    backend: Backend
    y0: Vector
    warm: Warm | None
    target: Scalar | None
    max_steps: int
    history: bool = False
    progress: bool = False

    def run(self, skip: Any = False) -> tuple[LoopState, Tested]:
        expand = expander(self.program, self._stepping, self.y0)
        stepping = lambda loop: ~loop.attempt.done

        def until_tested(state: tuple[LoopState, Tested]) -> tuple[LoopState, Tested]:
            trip = lambda loop: self._trip(loop, expand)
            return self._test(jax.lax.while_loop(stepping, trip, state[0]))

        first = self._start(skip)
        start = first, blank(lambda: self._test(first)[1])
        unfinished = lambda state: stepping(state[0]) | state[1].polishing
        end = jax.lax.while_loop(unfinished, until_tested, start)
        self._report(end[0].stats, jnp.array(True), last=True)
        return end

    def _test(self, loop: LoopState) -> tuple[LoopState, Tested]:
        """Judge the best point. If it fails, correct it or start another attempt."""
        solved, best, stats = loop.attempt.code == Code.success, loop.best, loop.stats
        tested, n = self._judge(best, self.target, solved), self.y0.size
        spent = ~solved | (stats.steps >= self.max_steps)
        polishing = tested.polishing & ~spent
        failure = first_failure(
            (~solved, loop.attempt.code), (~polishing, tested.failure)
        )
        attempt = attempts.after_test(loop.attempt, failure, spent)

        # A saddle must not pass for the best iterate of a later attempt.
        objective = jnp.where(attempt.done, best.objective, jnp.inf)
        best = best._replace(y=tested.z[:n], objective=objective)
        best = best._replace(multipliers=tested.multipliers, binding=tested.binding)
        y = attempts.inside(self.program, tested.restart, attempt.typical)
        history = loop.history
        if history is not None:
            row = History(
                best.residual_norm, best.objective, *maxima(best.y - loop.best.y)
            )
            history = put(history, jnp.where(polishing, stats.steps, self.max_steps), row)
        stats = replace(stats, steps=stats.steps + jnp.int32(polishing))
        stats = replace(stats, factorisations=stats.factorisations + 1)
        loop = replace(loop, best=best, attempt=attempt, stats=stats, history=history)
        loop = replace(loop, point=loop.point._replace(y=y))
        return loop, tested._replace(polishing=polishing)

    @property
    def _stepping(self) -> Backend:
        return self.backend.for_steps(self.y0.dtype)

    @functools.cached_property
    def _judge(self) -> Callable[..., Tested]:
        """It is jitted so that it is traced once, for its types and for the program."""
        return jax.jit(functools.partial(judge, self.program, self.backend, self.y0))

    def _start(self, skip: Any) -> LoopState:
        warm = jnp.array(False) if self.warm is None else self.warm.usable
        warm &= True if self.target is None else self.target == 0
        attempt, y = attempts.first(self.program, self.y0, warm, skip)
        y = y if self.warm is None else jnp.where(warm, self.warm.y, y)
        rows, zero = (
            jnp.zeros(self.program.general.shape, y.dtype),
            jnp.zeros((), y.dtype),
        )
        count, point = jnp.int32(0), Point(y, rows, rows)
        empty = [jnp.full(self.max_steps + 1, jnp.nan, y.dtype)] * 3
        stats, history = Stats(count, count, count, zero + jnp.inf), History(*empty)
        if self.warm is not None:
            given = rows.at[: len(self.program.rows)].set(self.warm.multipliers)
            point = point._replace(multipliers=jnp.where(warm, given, 0))
        if self.warm is not None and (free := self.warm.free) is not None:
            stats = select(warm, free.stats, stats)
            if free.history is not None:
                longer = lambda x, blank: blank.at[:-1].set(jnp.where(warm, x, jnp.nan))
                history = jax.tree.map(longer, free.history, history)
        units = Units(attempt.typical, rows + 1, zero + 1)
        return LoopState(
            point,
            Barrier.empty(units),
            Guess.none(point),
            attempt,
            Best.start(self.program.problem.clip(self.y0), units),
            zero,
            zero,
            warm,
            y,
            stats,
            history if self.history else None,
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
        steps = stepper.steps(self._stepping, loop.shift, loop.delta, loop.careful)
        (length,) = maxima(steps.affine.y / units.sizes)
        progress, solved, here = self._assess(stepper, steps, length, attempt.warm)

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
            at, point, steps.affine, length, progress, onward, enters, attempt.warm
        )
        slow = guess.on & (progress.error > _QUICK_RATE * guess.error) & steps.rough
        followed = followed._replace(error=jnp.where(slow, jnp.inf, followed.error))

        far = (maxima(y / attempt.typical)[0] > 10) & ~attempt.warm
        away = lambda: runs_away(at, point, attempt.typical, attempt.gradient)
        (force,) = maxima(point.multipliers * units.rows)
        blocked = (force > units.objective / jnp.finfo(y.dtype).eps ** 0.5) & ~restoring
        stuck = wanted & (~found | (advanced.stalls >= _PATIENCE))
        # Rows that contradict each other give huge multipliers, which spoil the Hessian.
        (pull,) = maxima(new.multipliers * units.rows)
        spoilt = pull > units.objective / jnp.finfo(y.dtype).eps ** (1 / 3)
        cools, stepped = attempt.warm & (~followed.on | spoilt), ~loop.attempt.fresh
        end = attempts.End(
            solved=solved & steps.convex,
            saddle=solved & ~steps.convex,
            away=when(far, away, jnp.array(False)),
            stuck=~solved & (cools | (~guess.on & (stuck | ~(length < jnp.inf)))),
            blocked=~guess.on & ~solved & blocked,
            spent=loop.stats.steps + jnp.int32(stepped) >= self.max_steps,
        )
        attempt, best, restart = attempts.after(
            attempt, loop.best, here, at, end, self.y0
        )
        new = select(attempt.fresh, Point(restart, *[jnp.zeros_like(at.values)] * 2), new)

        careful = loop.careful | slow | attempt.fresh | (length > _QUICK_REACH)
        careful &= ~cools
        careful |= loop.stats.steps >= _QUICK_STEPS
        shift = jnp.where(steps.shift > barrier.damping, steps.shift, loop.shift)
        stats, history = self._count(loop, here, stepped, trials, best)
        return LoopState(
            point=new,
            barrier=select(guess.on, barrier, advanced),
            guess=followed,
            attempt=attempt,
            best=best,
            shift=shift,
            delta=steps.delta,
            careful=careful,
            latest=y,
            stats=stats,
            history=history,
        )

    def _assess(
        self, stepper: Stepper, steps: Steps, length: Scalar, warm: Flag
    ) -> tuple[Progress, Flag, Best]:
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
        test = lambda: assess(
            at, point, steps.affine, active, barrier, stepper.units, last, warm
        )
        short = (length <= at.program.problem.accuracy.noise_level) & (
            barrier.damping == 0
        )
        progress = when(guess.on | short, test, Progress.none(active, length))
        # An interior step may end on a bound, where the functions need not be smooth.
        found = (
            progress.stationary,
            steps.affine,
            progress.binding,
            guess.on & (progress.error <= 1),
        )
        if self.target is not None:
            centre = stepper.arrives(steps), steps.centred, at.present, jnp.array(True)
            found = select(stepper.target > 0, centre, found)
        solved, step, binding, corrects = found
        return (
            progress,
            solved,
            Best.at(at, point, step, binding, stepper.units, solved & corrects),
        )

    def _count(
        self, loop: LoopState, here: Best, stepped: Flag, trials: Count, best: Best
    ) -> tuple[Stats, History | None]:
        """After a trip to `here`, which a step led to if it `stepped`."""
        old, history = loop.stats, loop.history
        counts = old.steps + jnp.int32(stepped), old.evaluations + 1 + trials
        stats = Stats(*counts, old.factorisations + 1, best.residual_norm)
        if history is not None:
            (moved,) = maxima(loop.point.y - loop.latest)
            row = History(here.residual_norm, here.objective, moved)
            history = put(history, jnp.where(stepped, old.steps, self.max_steps), row)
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
    guess, given = loop.guess.anew(at, barrier), loop.point.multipliers
    # A warm start holds the rows that have multipliers, and the bounds that it lies on.
    active = at.program.equal | jnp.where(at.program.general, given > 0, at.values >= 0)
    active, never = active & at.present, jnp.full_like(target, jnp.inf)
    held = Guess(attempt.warm, active, point, never, jnp.int32(0), guess.due)
    on_active_set = Point(at.y, jnp.zeros_like(given), jnp.where(active, given, 0))
    undamped = barrier._replace(damping=jnp.zeros_like(target))
    warm, cold = (on_active_set, undamped, held), (point, barrier, guess)
    return *select(attempt.warm, warm, cold), attempt


def _settled(at: Expansion, point: Point, polishing: Flag, restoring: Flag) -> Point:
    """`point`, with what need not be iterated for."""
    point = select(polishing, point, with_distances(at, point))
    level = polishing & ~restoring & ~at.gradient.any()
    return point._replace(multipliers=jnp.where(level, 0, point.multipliers))
