"""The one loop that integrates every problem. JAX never differentiates it.

Under `vmap` it runs until every member is done, and masks only the small part of its
state. A mask on the buffers would copy them at every step.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._compile.calls import as_solve
from .._compile.straightening import short_loop
from .._compile.trees import put, rows_like, select, stop_gradient, take
from .._compile.unstable import unvmap_any
from .._core.display import report_end, report_fraction
from .._core.results import Code, first_failure
from .._core.vectors import Count, Flag, Scalar, all_finite, anywhere, everywhere
from .clock import Clock
from .controller import ControllerState, smallest_step
from .delays.breaking import Memory, Tracker
from .delays.excerpt import Excerpt
from .delays.recall import Recall
from .discontinuities.crossings import EventState
from .discontinuities.switches import Follower, SwitchState, of_switch
from .doubts import Doubts
from .problem import Node, Problem, output
from .regrowth import Regrowth
from .segment import Segment
from .settling import Settling, time_scale
from .stiffness import Stiffness
from .stochastic.bands import nearby_jumps
from .stochastic.pulses import with_jumps
from .tape import Tape
from .trajectory import History, Stats, Trajectory
from .trial import Lookout, Trial
from .units import Units

# A step with this share of the tolerance is within a small factor of the longest.
_FULL = 0.01


class _LoopState(eqx.Module):
    """The small part of the loop's state."""

    node: Node
    clock: Clock | None
    controller: ControllerState
    stiffness: Stiffness | None
    units: Units | None
    regrowth: Regrowth | None
    events: EventState | None
    switches: SwitchState | None
    doubts: Doubts
    settling: Settling | None
    tracker: Tracker | None
    stats: Stats
    done: Flag


class _Buffers(eqx.Module):
    """The large part. The last row of each takes the writes that are not wanted."""

    ys: Array
    segments: Segment | None
    history: History | None
    memory: Memory | None
    shown: Count


def integrate(
    problem: Problem,
    tape: Callable[[Node], Tape | None] | None = None,
    skip: Any = False,
    in_units: bool = False,
    spare: bool = False,
) -> Trajectory:
    """Solve `problem`, without derivatives. Given a way to make a `tape`, it keeps a
    `History`. With `skip`, it stops at the start. Its tolerance may be `in_units` that an
    earlier solve has found. A large batch does not keep a history that is `spare`."""
    problem = stop_gradient(problem)
    solve = lambda: _integrate(_Loop.of(problem, not in_units), tape, skip)
    run, history = as_solve(solve, spare=spare)
    return dataclasses.replace(run, history=history)


def _integrate(
    loop: "_Loop", tape: Callable | None, skip: Any
) -> tuple[Trajectory, History | None]:
    problem, first = loop.problem, loop.start(skip)
    rows, segments = problem.max_steps + 1, None
    if problem.dense:
        stiff = problem.undecided(first.node).stiff
        segment = jax.eval_shape(
            lambda: problem.attempt(first.node, problem.t0, stiff)[1]
        )
        segments = rows_like(segment, rows + 1)
    history = tape and History.empty(problem, first.node, tape(first.node))
    ys = problem.blank_outputs(len(problem.ts) + 1)
    lags, at = problem.lags, (problem.t0, problem.y0)
    memory = Memory.empty(lags, *at, problem.max_steps) if lags else None
    start = first, _Buffers(ys, segments, history, memory, jnp.int32(-1))

    def run_and_review(carry: tuple) -> tuple:
        state, buffers = loop.run(*carry)
        return loop.review(first, state), buffers

    if first.units is None and first.settling is None:
        state, buffers = loop.run(*start)
    else:
        state, buffers = jax.lax.while_loop(_unfinished, run_and_review, start)
    if problem.progress:
        report_end("odeint", state.stats.code == Code.success)
    ys, segments = jax.tree.map(lambda x: x[:-1], (buffers.ys, buffers.segments))
    tolerance = loop.in_units(state).equation.tolerance
    history = buffers.history
    if history is not None and state.clock is not None:
        history = dataclasses.replace(history, rows=state.clock.steps)
    history = history and history.up_to(problem, state.stats.steps)
    doubts = state.doubts
    stats = dataclasses.replace(state.stats, doubt=doubts.code, crossed=doubts.crossed)
    return Trajectory(ys, state.node, segments, stats, tolerance, None), history


def _unfinished(carry: tuple) -> Flag:
    return unvmap_any(~carry[0].done)


@dataclasses.dataclass(frozen=True)
class _Loop:
    problem: Problem
    finds_units: bool
    follower: Follower | None

    @classmethod
    def of(cls, problem: Problem, finds_units: bool) -> "_Loop":
        switches = problem.equation.switches or problem.unserved
        equation = problem.as_watched().equation
        follower = Follower.of(switches, equation) if switches else None
        return cls(problem, finds_units, follower)

    def start(self, skip: Any) -> _LoopState:
        problem, node = self.problem, self.problem.start()
        equation, t, y = problem.equation_after(problem.t0), node.t, node.y
        span = time_scale(equation, t, y) if problem.steady else abs(problem.ts[-1] - t)
        span = jnp.where(span > 0, span, 1e-3 * jnp.maximum(abs(t), 1))
        slope, tolerance, units = equation.field(t, y), equation.tolerance, None
        if tolerance.ceiling is not None and equation.adaptive and self.finds_units:
            change = span.astype(y.dtype) * abs(slope)
            if equation.diffusion is not None:
                change += jnp.sqrt(span).astype(y.dtype) * equation.diffusion.strength(
                    t, y
                )
            units = Units.start(equation.groups(y), y, change)
            tolerance = units.tolerance(tolerance)
        code, scale = problem.check_start(node), tolerance.scale(y)
        implicit = problem.stepper.implicit and not problem.chooses_stepper
        scaled = y / scale, slope / scale, equation.groups(y)
        follower = None if node.modes is None else self.follower
        return _LoopState(
            node=node,
            clock=Clock.start(problem),
            controller=problem.controller.start(t, span, *scaled, implicit),
            stiffness=Stiffness.start(t, y) if problem.chooses_stepper else None,
            units=units,
            regrowth=Regrowth.start(equation.groups(y), y) if units else None,
            events=EventState.start(problem.conditions(node), t, y)
            if problem.events
            else None,
            switches=follower.start(t) if follower else None,
            doubts=Doubts.start(problem, node, self.follower),
            settling=Settling.start(t, y) if problem.steady else None,
            tracker=Tracker.start(problem.lags, equation, t) if problem.lags else None,
            stats=Stats.start(code),
            done=(code != Code.success) | skip,
        )

    def run(self, state: _LoopState, buffers: _Buffers) -> tuple[_LoopState, _Buffers]:
        advance = lambda carry: self._advance(*carry)
        return jax.lax.while_loop(_unfinished, advance, (state, buffers))

    def in_units(self, state: _LoopState) -> Problem:
        if state.units is None:
            return self.problem
        tolerance = state.units.tolerance(self.problem.equation.tolerance)
        return self.problem.with_equation(tolerance=tolerance)

    def review(self, first: _LoopState, state: _LoopState) -> _LoopState:
        """`state` if its solve stands. If not, one that goes on, or starts again."""
        ok, node = (state.stats.code == Code.success) & ~first.done, state.node
        equation = self.in_units(state).equation_after(node.t, node.modes)
        if state.units is not None and state.regrowth is not None:
            regrows = (state.stats.code == Code.state_underflow) & ~first.done
            stands, units = state.units.review(equation.tolerance.rtol)
            possible, deeper = state.units.deeper(state.regrowth)
            again = dataclasses.replace(first, units=select(regrows, deeper, units))
            state = select((ok & ~stands) | (regrows & possible), again, state)
            ok &= stands
        if state.settling is not None:
            rests = (node.y == first.node.y) & (equation.field(node.t, node.y) == 0)
            stable, settling = state.settling.review(
                equation, node.y, ok, ok & everywhere(rests), self.problem.limits
            )
            resumed = dataclasses.replace(state, settling=settling, done=jnp.array(False))
            state = select(ok & ~stable, resumed, state)
        return state

    def _advance(self, state: _LoopState, buffers: _Buffers) -> tuple:
        """One attempt at a step, and what it writes to the buffers."""
        problem, node, clock = self.in_units(state), state.node, state.clock
        i, reached, going = state.stats.steps, state.stats.reached, ~state.done
        if clock is not None:
            node = dataclasses.replace(node, t=clock.t)
            i, reached, going = clock.steps, clock.reached, clock.running
        start = node
        if state.tracker is not None:
            problem = problem.with_excerpt(state.tracker.excerpt)
        if state.stiffness is not None:
            at = problem.equation_after(node.t, node.modes), node.t, node.y
            size = jnp.minimum(state.controller.size, self._longest(state))
            stiffness = state.stiffness.before(
                *at, size, state.stats.attempts, ~state.done
            )
            state = dataclasses.replace(state, stiffness=stiffness)
        t1, stiff = (
            self._propose(state, node),
            state.stiffness.stiff if state.stiffness else None,
        )
        if state.units is not None:
            node, t1 = state.units.rehearsal(problem, node, t1)
        recall, follower, memory = None, self.follower, buffers.memory
        if state.tracker is not None and memory is not None:
            recall = Recall.of(problem, state.tracker, memory, i, node, t1)
            problem = recall.problem
            follower = follower and Follower.of(follower.switches, problem.equation)
        lookout = Lookout(
            events=state.events,
            follower=follower,
            switches=state.switches,
            wanted=~state.done,
            crowded=state.stats.flips > problem.max_steps // 2,
            measure=problem.unserved is not None,
            pieces=recall.tracker.pieces if recall else None,
            bounds=recall.bounds if recall else None,
        )
        trial = Trial.of(problem, node, t1, stiff, lookout)
        error, accepted, units = self._judge(problem, state, trial, recall)
        reached, ys = self._emit(reached, trial, going if clock else accepted, buffers.ys)
        segments, history, shown = buffers.segments, buffers.history, buffers.shown
        if segments is not None:
            row = jnp.where(accepted, i, problem.max_steps + 1)
            segments = put(segments, row, trial.segment)
        history = history and history.record(i, start, trial.decision, going)
        checks: list = []
        if recall is not None:
            memory, tracker, checks = recall.after(trial, accepted)
            state = dataclasses.replace(state, tracker=tracker)
        loop = dataclasses.replace(self, follower=follower)
        new = loop._next(problem, state, trial, error, accepted, reached, checks)
        if units is not None:
            # A rehearsal is as long as the attempt that it repeats.
            controller = select(units.rehearsing, state.controller, new.controller)
            new = dataclasses.replace(new, controller=controller)
            units = select(state.done, state.units, units)
        if problem.progress:
            done = (new.node.t - problem.t0) / (problem.ts[-1] - problem.t0)
            shown = report_fraction("odeint", shown, done, ~new.done)
        new = dataclasses.replace(new, units=units)
        return new, _Buffers(ys, segments, history, memory, shown)

    def _longest(self, state: _LoopState) -> Any:
        """The limit on the next step, whatever its error."""
        problem, t = self.problem, state.node.t
        limits: list[Any] = [
            state.settling and state.settling.longest_step(t),
            state.stiffness and state.stiffness.longest,
            problem.limits and problem.limits.longest(t, problem.direction),
        ]
        given: Any = [jnp.maximum(x, smallest_step(t)) for x in limits if x is not None]
        return functools.reduce(jnp.minimum, given) if given else jnp.inf

    def _propose(self, state: _LoopState, node: Node) -> Scalar:
        problem, t, controller = self.problem, node.t, state.controller
        size = jnp.minimum(controller.size, self._longest(state))
        if problem.equation.diffusion is not None:
            return problem.equation.diffusion.path.next_time(t, size)
        controller = dataclasses.replace(controller, size=size)
        if problem.on_jump is not None:
            # Only the derivatives at its start are read from a step that is cut at once.
            short = jnp.maximum(
                problem.equation.eps**0.25 * controller.size, smallest_step(t)
            )
            size = jnp.where(problem.next_jump(node) == t, short, controller.size)
            controller = dataclasses.replace(controller, size=size)
        stop = problem.next_stop(t)
        return problem.controller.propose(controller, t, stop, problem.direction)

    def _judge(
        self, problem: Problem, state: _LoopState, trial: Trial, recall: Recall | None
    ) -> tuple:
        """The step's error relative to the tolerance, infinite if it failed; whether it
        is accepted; and the units after it."""
        equation, step, units = problem.equation, trial.step, state.units
        sound = step.ok & all_finite(step.y)
        if not equation.adaptive:
            return jnp.where(sound, 0, jnp.inf), sound & ~state.done, None
        last = step.y
        if trial.decision.cut is not None:
            # Beyond its cut a step follows a field that no longer holds, to any size.
            end = trial.decision.end
            last = select(end == trial.segment.t1, last, trial.segment(end, last.dtype))
        tolerance, size = equation.tolerance, jnp.maximum(abs(state.node.y), abs(last))
        if units is not None and equation.diffusion is not None:
            # An entry that noise can carry through zero keeps no relative accuracy there.
            span = (problem.ts[-1] - problem.t0).astype(size.dtype)
            spread = span**0.5 * equation.diffusion.strength(state.node.t, state.node.y)
            size = jnp.maximum(size, jnp.minimum(spread, units.groups.spread(units.peak)))
        errors = abs(problem.errors(state.node, step, trial.segment, trial.decision))
        error = jnp.maximum(errors[0], errors[1])
        if (nearby := nearby_jumps(problem, trial.segment)) is not None:
            error = jnp.maximum(error, nearby.error)
        if recall is not None:
            error = jnp.maximum(error, recall.error(errors[2:], size, step.y))

        def relative(error: Array, atol: Any) -> Scalar:
            scale = dataclasses.replace(tolerance, atol=atol).scale(size)
            return jnp.where(
                sound, equation.groups(size).largest_rms(error / scale), jnp.inf
            )

        if units is not None:
            assert tolerance.ceiling is not None
            lax = relative(error, units.loosest(tolerance.ceiling))
            units, error = units.without_noise(error, tolerance.ceiling)
        own = relative(error, tolerance.atol)
        ratio = jnp.maximum(own, trial.roughness(problem, state.controller.size))
        ratio = with_jumps(problem, state.node, trial.segment, ratio)
        ratio = ratio if nearby is None else nearby.excused(ratio)
        accepted = (ratio <= 1) & ~state.done
        if units is not None:
            accepted &= ~units.rehearsing
            rehearse = (own > 1) & (lax <= 1) & ~units.rehearsing
            units = units.after(accepted, rehearse, last, error)
        return ratio, accepted, units

    def _emit(
        self, j: Count, trial: Trial, accepted: Flag, ys: Array
    ) -> tuple[Count, Array]:
        """Write the outputs that this step covers, from the `j`th on."""
        problem, count = self.problem, len(self.problem.ts)
        time = lambda j: take(problem.ts, jnp.minimum(j, count - 1))
        due = lambda j: accepted & (j < count) & problem.covers(trial.decision, time(j))

        def emit(carry: tuple) -> tuple:
            j, wanted, ys = carry
            row = output(problem.save, time(j), trial.segment(time(j), problem.y0.dtype))
            ys = put(ys, jnp.where(wanted, j, count), row)
            j = jnp.where(wanted, j + 1, j)
            return j, due(j), ys

        j, _, ys = short_loop(count, lambda c: unvmap_any(c[1]), emit, (j, due(j), ys))
        return j, ys

    def _next(
        self,
        problem: Problem,
        state: _LoopState,
        trial: Trial,
        error: Scalar,
        accepted: Flag,
        reached: Count,
        checks: list,
    ) -> _LoopState:
        old, node = state.stats, select(accepted, trial.node, state.node)
        clock, t = state.clock, node.t
        if clock is not None:
            clock = clock.after(problem, trial.node.t, reached)
            t, reached = clock.t, jnp.where(accepted, reached, old.reached)
        restart = problem.restarts(t, trial.decision)
        controller = problem.controller.update(
            state.controller, t, trial.segment.t1, error, restart
        )
        finished, checks = reached == len(problem.ts), [*checks]
        events, switches, settling = state.events, state.switches, state.settling
        firings, ended_by = old.firings, old.ended_by
        jumped = jnp.array(False)
        if node.passed is not None:
            jumped = node.passed != state.node.passed
            checks.append((jumped & ~all_finite(node.y), Code.nonfinite_jump))
        if events is not None and trial.crossing is not None:
            new, piled = events.after(
                problem.conditions(node), trial.crossing, node.y, jumped, restart
            )
            events = select(accepted, new, events)
            fired = accepted & (trial.crossing.index >= 0)
            firings, ends = firings + jnp.int32(fired), fired & ~restart
            ended_by = jnp.where(ends, trial.crossing.index, ended_by)
            finished |= ends
            checks.append((accepted & piled, Code.events_pile_up))
        flipped, timed = jnp.array(False), jnp.array(False)
        if self.follower and trial.flip is not None and trial.change is not None:
            new_switches = SwitchState.after(trial.flip, trial.change)
            switches = select(accepted, new_switches, switches)
            flipped = accepted & (trial.flip.index >= 0)
            in_time = jnp.asarray(self.follower.switches.each(lambda site: site.timed))
            timed = flipped & (of_switch(jnp.int32(in_time), trial.flip.index) > 0)
        equation = problem.equation_after(node.t, node.modes)
        dt, stiffness, regrowth = node.t - state.node.t, state.stiffness, state.regrowth
        if stiffness is not None:
            left, budget = abs(problem.ts[-1] - node.t), problem.max_steps - old.attempts
            length = abs(trial.segment.t1 - trial.segment.t0)
            new_stiffness = stiffness.after(equation, length, left, budget, restart)
            stiffness = select(accepted, new_stiffness, stiffness)
            leap = jnp.where(accepted & (not problem.steady), stiffness.leap, 0)
            controller = problem.controller.at_least(controller, node.t, leap)
        if regrowth is not None and state.units is not None:
            least = state.units.least(self.problem.equation.tolerance)
            explicit = trial.step.factorisations == 0
            shrinks = explicit & (abs(node.y) < abs(state.node.y))
            growing = equation
            if state.tracker is not None:
                growing = Excerpt.of(equation).undelayed_below(least).given_to(equation)
            regrowth = regrowth.after(growing, node.t, node.y, dt, least, shrinks)
            checks.append((anywhere(regrowth.found), Code.state_underflow))
        if settling is not None:
            settling = settling.update(equation, node.t, node.y, timed, problem.ts[-1])
            checks.append((finished, Code.no_steady_state))
            finished = settling.settled
        doubts = state.doubts.after(problem, self.follower, state.node, trial, accepted)
        spent = ~finished & (old.attempts + 1 >= problem.max_steps)
        stuck = (
            Code.step_underflow if problem.equation.adaptive else Code.fixed_step_failed
        )
        code = first_failure(
            (node.code != Code.success, node.code),
            *checks,
            (~(error <= 1) & self._cannot_shrink(state), stuck),
            (spent, self._out_of_steps(old, doubts)),
        )
        full = (error > _FULL) | (state.controller.size <= self._longest(state))
        stats = Stats(
            code=code,
            steps=jnp.where(accepted, old.steps + 1, old.steps),
            full_steps=old.full_steps + jnp.int32(accepted & full),
            attempts=old.attempts + 1,
            evaluations=old.evaluations + trial.step.evaluations.astype(jnp.int32),
            factorisations=old.factorisations
            + trial.step.factorisations.astype(jnp.int32),
            reached=reached,
            firings=firings,
            ended_by=ended_by,
            flips=old.flips + jnp.int32(flipped),
            doubt=old.doubt,
        )
        settling, stats = select(state.done, (state.settling, old), (settling, stats))
        done = state.done | finished | (code != Code.success)
        return _LoopState(
            node=node,
            clock=clock,
            controller=controller,
            stiffness=stiffness,
            units=state.units,
            regrowth=regrowth,
            events=events,
            switches=switches,
            doubts=doubts,
            settling=settling,
            tracker=state.tracker,
            stats=stats,
            done=done,
        )

    def _cannot_shrink(self, state: _LoopState) -> Any:
        if not self.problem.equation.adaptive:
            return True
        if (diffusion := self.problem.equation.diffusion) is not None:
            return state.controller.size <= diffusion.path.finest
        return state.controller.size <= 1.5 * smallest_step(state.node.t)

    def _out_of_steps(self, stats: Stats, doubts: Doubts) -> Any:
        if self.problem.steady:
            return Code.no_steady_state
        return first_failure(
            (2 * stats.firings > stats.steps, Code.events_pile_up),
            (4 * stats.flips > stats.steps, Code.too_many_switches),
            (doubts.code == Code.switch_chatters, Code.too_many_switches),
            (True, Code.ode_max_steps),
        )
