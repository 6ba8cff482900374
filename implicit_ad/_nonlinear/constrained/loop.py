"""The loop of a constrained solve. Each trip expands the program at one point.

An attempt takes interior steps until they are short, guesses the active set, and takes
Newton steps on that alone. If those fail it goes back, and tries again nearer the end. An
attempt that stalls short of feasibility is followed by one that only restores it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ..._compile.trees import put, select, when
from ..._core.display import report_steps
from ..._core.solution import History
from ..._core.vectors import Count, Flag, Mask, Scalar, Vector, maxima, noise
from ..._linear.backend import Backend
from ..bounds import Held
from ..driver import Stats
from . import attempts, barrier
from .attempts import Attempt, Best
from .barrier import Barrier, Point
from .expansion import Expansion, expander
from .newton import Solve, System, Units, next_shift
from .optimality import Verdict, judge, runs_away
from .program import Program

# The active set is tried once a step is this short, and again at a tenth of that gap.
_NEAR, _AGAIN = 1e-2, 0.1
_MAX_CHANGES, _PATIENCE = 2, 5
# The quick solve serves a quadratic program for so many steps, while the active set's
# converge at this rate and none is so long that it may follow a flat direction.
_QUICK_STEPS, _QUICK_RATE, _QUICK_REACH = 30, 1e-2, 1e3


class Guess(NamedTuple):
    """The active set that is being tried, if it is `on`.

    Attributes:
        interior: Where to go back to.
        error: That of its last step.
        due: The gap below which the next may be tried.
    """

    on: Flag
    active: Mask
    interior: Point
    error: Scalar
    changes: Count
    due: Scalar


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


class Steps(NamedTuple):
    """Newton's step to a barrier of zero, and that to `mu`, from a shifted Hessian that
    `is_convex` along them."""

    affine: Point
    centred: Point
    mu: Scalar
    shift: Scalar
    is_convex: Flag


@dataclass(frozen=True)
class Loop:
    """Solves `program` from `y0` or, given a positive `target`, finds the point at which
    each slack times its multiplier is that."""

    program: Program
    backend: Backend
    y0: Vector
    target: Any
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
        begun = loop.point, loop.barrier, loop.guess, loop.attempt
        begun = when(loop.attempt.fresh, lambda: self._begin(loop, at), begun)
        point, state, guess, attempt = begun
        point, polishing = _settled(at, point, guess.on, restoring), guess.on
        units = Units.at(at, jnp.maximum(jnp.abs(y), attempt.typical), state.units)
        loop = replace(loop, point=point, barrier=state, guess=guess, attempt=attempt)
        steps = self._steps(loop, at, units)

        affine, (length,) = steps.affine, maxima(steps.affine.y / units.sizes)
        # Tapia's indicators: a row is active if its slack falls faster than its multiplier.
        falls = affine.slacks * point.multipliers < affine.multipliers * point.slacks
        active = jnp.where(
            polishing, guess.active, at.program.equal | (at.unequal & falls)
        )
        last = jnp.where(polishing, guess.error, jnp.inf)
        test = lambda: judge(at, point, affine, active, state, units, last)
        short = (length <= at.program.problem.accuracy.noise_level) & (state.damping == 0)
        verdict = when(polishing | short, test, Verdict.none(active, length))

        centring = (self.target > 0) & ~restoring
        centred = self._is_centred(at, point, steps, units) & (state.damping == 0)
        solved = jnp.where(centring, centred, verdict.stationary)
        wanted = ~(polishing | solved) & (steps.is_convex | self.backend.dense)
        flags = state._replace(mu=steps.mu), units, restoring, wanted
        onward, advanced, found, trials = barrier.advance(
            at, point, steps.centred, *flags
        )
        if not self.backend.dense:
            damped = state._replace(damping=next_shift(steps.shift, loop.shift))
            onward, advanced = select(wanted, (onward, advanced), (point, damped))
        gap = jnp.where(at.unequal.any(), barrier.gap(point, at.unequal), length)
        vanished = at.unequal.any() & (gap < jnp.finfo(y.dtype).eps ** 0.5 * state.first)
        enters = wanted & ~centring & ((length < _NEAR) | vanished) & (gap <= guess.due)
        new, guess = self._follow(at, loop, affine, verdict, onward, enters, gap, length)

        far = maxima(y / attempt.typical)[0] > 10
        away = lambda: runs_away(at, point, attempt.typical, attempt.gradient)
        (force,) = maxima(point.multipliers * units.rows)
        blocked = (force > units.objective / jnp.finfo(y.dtype).eps ** 0.5) & ~restoring
        stuck = wanted & (~found | (advanced.stalls >= _PATIENCE))
        end = attempts.End(
            solved=solved & steps.is_convex,
            saddle=solved & ~steps.is_convex,
            away=when(far, away, jnp.array(False)),
            stuck=~polishing & ~solved & (stuck | ~(length < jnp.inf)),
            blocked=~polishing & ~solved & blocked,
            spent=loop.stats.steps >= self.max_steps,
        )
        final = select(centring, steps.centred, affine)
        binding = jnp.where(centring, at.present, verdict.binding)
        corrects = centring | (verdict.error <= 1)
        here = Best.at(at, point, final, binding, units, solved & corrects)
        attempt, best, restart = attempts.after(
            attempt, loop.best, here, at, end, self.y0
        )
        zeros = jnp.zeros_like(point.slacks)
        new = select(attempt.fresh, Point(restart, zeros, zeros), new)

        slow = (polishing & (verdict.error > _QUICK_RATE * last)) | (
            length > _QUICK_REACH
        )
        careful = loop.careful | slow | attempt.fresh | (loop.stats.steps >= _QUICK_STEPS)
        shift = jnp.where(steps.shift > state.damping, steps.shift, loop.shift)
        stats, history = self._count(loop, here, new, trials, best)
        state = select(polishing, state, advanced)
        return LoopState(new, state, guess, attempt, best, shift, careful, stats, history)

    def _begin(self, loop: LoopState, at: Expansion) -> tuple:
        attempt = attempts.begin(loop.attempt, at)
        sizes, restoring = jnp.maximum(jnp.abs(at.y), attempt.typical), attempt.restoring
        point, state = barrier.start(at, sizes, restoring, self.target * ~restoring)
        due = jnp.where(at.unequal.any(), _AGAIN * state.mu, jnp.inf)
        return point, state, loop.guess._replace(on=jnp.array(False), due=due), attempt

    def _steps(self, loop: LoopState, at: Expansion, units: Units) -> Steps:
        point, state, polishing = loop.point, loop.barrier, loop.guess.on
        slacks, inside = point.slacks, at.unequal & ~polishing
        multipliers = jnp.where(inside, point.multipliers, 1)
        on = jnp.where(polishing, loop.guess.active, at.present)
        system = System(at, units, slacks / multipliers + state.softness, on)
        stationarity = at.gradient + at.pull(point.multipliers)
        rows = at.values - state.softness * point.multipliers
        least = jnp.where(polishing, 0, state.damping)
        shift, quick = (
            system.condensed(least, loop.shift) if self.backend.dense else (least, None)
        )
        target = jnp.where(loop.attempt.restoring, 0, self.target)
        exact = at.program.quadratic & (shift == 0) & (loop.shift == 0) & ~loop.careful

        def both(solve: Solve) -> tuple[Point, Point, Scalar]:
            def one(last: tuple, second: Flag) -> tuple:
                affine = last[1]
                residuals = stationarity, rows + slacks
                mu = barrier.next_mu(at, point, affine, state, exact, *residuals)
                # Mehrotra's corrector is for a model that is exact and convex.
                corrects = exact & (mu > target)
                mu = jnp.maximum(mu, target)
                products = mu - jnp.where(corrects, affine.slacks * affine.multipliers, 0)
                aim = jnp.where(inside & second, products / multipliers, 0)
                # On the active set the second solve looks for negative curvature.
                probe = (not self.backend.dense) & second & polishing
                a = jnp.where(
                    probe, units.objective * noise(at.y, 0) / units.sizes, stationarity
                )
                dy, dm = solve(a, jnp.where(probe, 0, rows + aim))
                ds = aim - slacks - slacks / multipliers * dm
                if at.bounded:
                    ds = jnp.concatenate([at.program.split(ds)[0], dy, -dy])
                return (affine, Point(dy, jnp.where(inside, ds, 0), dm), mu), None

            zero = jax.tree.map(jnp.zeros_like, point)
            return jax.lax.scan(one, (zero, zero, state.mu), jnp.array([False, True]))[0]

        careful = lambda: both(system.augmented(self.backend, shift))
        if quick and at.program.quadratic and at.y.dtype == jnp.float64:
            found = when(loop.careful, careful, both(quick))
        else:
            found = careful()
        if self.backend.dense:
            return Steps(*found, shift, shift == least)
        return Steps(
            *found, shift, system.curves_up(shift, found[1].y, found[1].multipliers)
        )

    def _is_centred(self, at: Expansion, point: Point, steps: Steps, units: Units) -> Any:
        """Whether one more step, converging quadratically, meets the tolerance there."""
        if isinstance(self.target, int):
            return False
        step, rtol = steps.centred, at.program.problem.accuracy.tolerance.rtol
        pairs = (step.slacks, point.slacks), (step.multipliers, point.multipliers)
        changes = [jnp.where(at.unequal, dx / x, 0) for dx, x in pairs]
        changes += [(at.values + point.slacks) / units.rows]
        (length,) = maxima(jnp.concatenate([step.y / units.sizes, *changes]))
        return (steps.mu == self.target) & (length <= rtol**0.5)

    def _follow(
        self, at: Expansion, loop: LoopState, affine: Point, verdict: Verdict, *rest: Any
    ) -> tuple[Point, Guess]:
        """The next point: on the active set, or `onward` in the interior, or back there."""
        (onward, enters, gap, length), point, guess = rest, loop.point, loop.guess
        changed = guess.on & (verdict.active != guess.active).any()
        changes = jnp.where(guess.on, guess.changes + jnp.int32(changed), 0)
        stays = guess.on & verdict.gaining & (changes <= _MAX_CHANGES) & (length < 0.5)
        fractions = barrier.longest(point, affine, at.unequal & ~guess.on)
        y, slacks, multipliers = barrier.moved(point, affine, *fractions)
        if (box := at.program.problem.box) is not None:
            y = box.snap(box.clip(y), Held(*at.program.split(verdict.active)[1:]))
        trial = Point(
            y, jnp.zeros_like(slacks), jnp.where(verdict.active, multipliers, 0)
        )
        interior, on = select(guess.on, guess.interior, onward), enters | stays
        error = jnp.where(stays & ~changed, verdict.error, jnp.inf)
        due = jnp.where(enters, _AGAIN * gap, guess.due)
        return select(on, trial, interior), Guess(
            on, verdict.active, interior, error, changes, due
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


def _settled(at: Expansion, point: Point, polishing: Flag, restoring: Flag) -> Point:
    """`point`, with what need not be iterated for."""
    slacks, multipliers = point.slacks, point.multipliers
    if at.bounded:
        # A bound's slack is the distance itself, unless that has rounded to zero.
        own = at.unequal & ~at.program.general & ~polishing & (at.values < 0)
        slacks = jnp.where(own, -at.values, slacks)
    level = polishing & ~restoring & ~at.gradient.any()
    return Point(point.y, slacks, jnp.where(level, 0, multipliers))
