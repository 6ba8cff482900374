"""The one loop that integrates every problem. JAX never differentiates it.

Under `vmap` it runs until every member is done, and masks only the small part of its
state. A mask on the buffers would copy them at every step.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._compile.calls import one_kernel
from .._compile.trees import floats, put, rows_like, select, stop_gradient, take
from .._compile.unstable import unvmap_any
from .._core.display import report_end, report_fraction
from .._core.results import Code, first_failure
from .._core.vectors import Flag, Scalar, Vector, all_finite, rms
from .controller import Pace, smallest_step
from .crossings import Sighting, Watch, carry_on, look
from .probe import Probe, probe_direction
from .problem import Decision, Node, Problem
from .segment import Segment
from .settling import Settling
from .steppers.base import Step
from .tangents import Pushed, push
from .tape import Tape

Count = Int[Array, ""]


class Tally(eqx.Module):
    """What happened in a solve. `reached` counts the outputs that it gave."""

    code: Count
    steps: Count
    attempts: Count
    evaluations: Count
    factorisations: Count
    reached: Count
    ended_by: Count


class History(eqx.Module):
    """What a derivative needs to retrace the steps, and which step gave each output."""

    decisions: Decision
    owners: Int[Array, " times"]
    tape: Tape


class Trajectory(eqx.Module):
    """A solve's outputs `ys`, its last node and, if it is dense, its stacked segments."""

    ys: Float[Array, "times n"]
    last: Node
    segments: Segment | None
    tally: Tally
    history: History | None


@dataclasses.dataclass(frozen=True)
class Recording:
    """Asks for a `History`. The tolerance also covers derivatives in the entries
    `probed` of `floats(problem)`."""

    probed: tuple[int, ...] = ()
    checkpoints: int | None = None


class _Front(eqx.Module):
    """The small part of the loop's state."""

    node: Pushed[Node]
    pace: Pace
    probe: Probe | None
    watch: Watch | None
    settling: Settling | None
    tally: Tally
    done: Flag


class _Trial(eqx.Module):
    """A step that has been tried, and has yet to be accepted."""

    node: Node
    step: Step
    segment: Segment
    seen: Sighting | None

    @property
    def decision(self) -> Decision:
        return Decision(self.segment.t1, self.seen.firing if self.seen else None)


def integrate(
    problem: Problem, recording: Recording | None = None, skip: Any = False
) -> Trajectory:
    """Solve `problem`, without derivatives. With `skip`, stop at the start."""
    problem = stop_gradient(problem)
    run = lambda: _integrate(problem, recording, skip)
    return one_kernel(run, tiny=problem.equation.tiny)


def _integrate(problem: Problem, recording: Recording | None, skip: Any) -> Trajectory:
    probed = recording.probed if recording else ()
    loop = _Loop(problem, probe_direction(floats(problem), probed) if probed else None)
    front = loop.start(skip)
    rows = problem.max_steps + 1
    ys = rows_like(problem.y0, len(problem.ts) + 1)
    history = segments = None
    if recording or problem.dense:
        trial = jax.eval_shape(lambda: loop.attempt(front).value)
        segments = rows_like(trial.segment, rows + 1) if problem.dense else None
    if recording:
        history = History(
            rows_like(trial.decision, rows),
            jnp.full(len(ys), -1, jnp.int32),
            Tape.empty(front.node.value, problem.max_steps, recording.checkpoints),
        )
    front, ys, segments, history, _ = jax.lax.while_loop(
        lambda carry: unvmap_any(~carry[0].done),
        lambda carry: loop.advance(*carry),
        (front, ys, segments, history, jnp.int32(-1)),
    )
    if problem.progress:
        report_end("odeint", front.tally.code == Code.success)
    segments = jax.tree.map(lambda x: x[:rows], segments)
    return Trajectory(ys[:-1], front.node.value, segments, front.tally, history)


@dataclasses.dataclass(frozen=True)
class _Loop:
    problem: Problem
    direction: list[Array | None] | None  # The probe's, in `floats(problem)`.

    def _push(self, fn: Callable, *inputs: Pushed) -> Pushed:
        return push(fn, self.problem, self.direction, *inputs)

    def start(self, skip: Any) -> _Front:
        problem, pushed = self.problem, self._push(Problem.start)
        node, equation = pushed.value, problem.equation_after(problem.t0)
        span = jnp.where(problem.steady, 1, abs(problem.ts[-1] - node.t))
        span = jnp.where(span > 0, span, 1e-3 * jnp.maximum(abs(node.t), 1))
        slope, scale = equation.field(node.t, node.y), equation.tolerance.scale(node.y)
        watched = (node.y, pushed.tangent.y) if self.direction else (node.y,)
        code, zero = problem.check_start(node), jnp.int32(0)
        return _Front(
            node=pushed,
            pace=problem.controller.start(node.t, span, node.y, slope, scale),
            probe=Probe.start(*watched) if self.direction else None,
            watch=Watch.start(problem.events, node.t, node.y) if problem.events else None,
            settling=Settling.start(node.t, watched) if problem.steady else None,
            tally=Tally(code, zero, zero, zero + 1, zero, zero, zero - 1),
            done=(code != Code.success) | skip,
        )

    def attempt(self, front: _Front) -> Pushed[_Trial]:
        t, controller = front.node.value.t, self.problem.controller
        t1 = controller.propose(
            front.pace, t, self.problem.next_stop(t), self.problem.direction
        )

        def trial(problem: Problem, node: Node) -> _Trial:
            step, segment = problem.attempt(node, t1)
            seen = None
            if front.watch is not None:
                events, frozen = self.problem.events, stop_gradient(segment)
                armed = (t != self.problem.ts[-1]) & ~front.done
                seen = look(events, front.watch, frozen, node.y.dtype, armed)
            node = problem.conclude(node, step, segment, seen.firing if seen else None)
            return _Trial(node, step, segment, seen)

        return self._push(trial, front.node)

    def advance(
        self,
        front: _Front,
        ys: Array,
        segments: Segment | None,
        history: History | None,
        shown: Count,
    ) -> tuple:
        """One attempt at a step, and what it writes to the buffers."""
        problem, i = self.problem, front.tally.steps
        pushed = self.attempt(front)
        trial = pushed.value
        probe, error = self._error(front, pushed)
        accepted = (error <= 1) & ~front.done
        owners = history and history.owners
        reached, ys, owners = self._emit(front, trial, accepted, ys, owners)
        if segments is not None:
            row = jnp.where(accepted, i, problem.max_steps + 1)
            segments = put(segments, row, trial.segment)
        if history is not None:
            # A rejected step's row is overwritten, or lies beyond the last.
            decisions = put(history.decisions, i, trial.decision)
            history = History(decisions, owners, history.tape.record(i, front.node.value))
        front = self._next(front, pushed, probe, error, accepted, reached)
        if problem.progress:
            done = (front.node.value.t - problem.t0) / (problem.ts[-1] - problem.t0)
            shown = report_fraction("odeint", shown, done, ~front.done)
        return front, ys, segments, history, shown

    def _error(self, front: _Front, pushed: Pushed[_Trial]) -> tuple[Any, Scalar]:
        """The step's error relative to the tolerance; infinite if it failed."""
        problem, node, trial = self.problem, front.node.value, pushed.value
        tolerance, step = problem.equation.tolerance, trial.step
        sound = step.ok & all_finite(step.y)
        if not problem.equation.adaptive:
            return front.probe, jnp.where(sound, jnp.zeros((), node.y.dtype), jnp.inf)

        def worst(step: Step) -> Vector:
            assert step.error is not None
            if step.interpolation_error is None:
                return step.error
            inside = jnp.where(self._interpolates(trial), step.interpolation_error, 0)
            return jnp.maximum(jnp.abs(step.error), jnp.abs(inside))

        size = jnp.maximum(jnp.abs(node.y), jnp.abs(step.y))
        error = rms(worst(step) / tolerance.scale(size))
        error = jnp.where(sound & ~jnp.isnan(error), error, jnp.inf)
        if front.probe is None:
            return None, error
        tangent = pushed.tangent.step
        s = jnp.maximum(jnp.abs(front.node.tangent.y), jnp.abs(tangent.y))
        probe, s_error = front.probe.judge(tolerance, size, s, worst(tangent), error <= 1)
        # At a kink of the field, the tangent's error is only of first order in the step.
        resolved = front.pace.size > 16 * smallest_step(node.t)
        return probe, jnp.where(resolved, jnp.maximum(error, s_error), error)

    def _interpolates(self, trial: _Trial) -> Any:
        problem, segment = self.problem, trial.segment
        if problem.dense or problem.events:
            return True
        after_start = problem.before(segment.t0, problem.ts)
        return (after_start & problem.before(problem.ts, segment.t1)).any()

    def _emit(
        self, front: _Front, trial: _Trial, accepted: Flag, ys: Array, owners: Any
    ) -> tuple[Count, Array, Any]:
        """Write the outputs that this step covers. One at the time of a jump or a reset
        is left to the next step, and so sees the state after it."""
        problem, count, end = self.problem, len(self.problem.ts), trial.node.t
        inclusive = ~problem.restarts(end, trial.decision.firing)
        time = lambda j: take(problem.ts, jnp.minimum(j, count - 1))

        def covered(j: Count) -> Flag:
            within = problem.before(time(j), end) | (inclusive & (time(j) == end))
            return accepted & (j < count) & within

        def emit(carry: tuple) -> tuple:
            j, due, ys, owners = carry
            row = jnp.where(due, j, count)
            ys = put(ys, row, trial.segment(time(j), ys.dtype))
            owners = None if owners is None else put(owners, row, front.tally.steps)
            j = jnp.where(due, j + 1, j)
            return j, covered(j), ys, owners

        start = front.tally.reached, covered(front.tally.reached), ys, owners
        j, _, ys, owners = jax.lax.while_loop(lambda c: unvmap_any(c[1]), emit, start)
        return j, ys, owners

    def _next(
        self,
        front: _Front,
        pushed: Pushed[_Trial],
        probe: Probe | None,
        error: Scalar,
        accepted: Flag,
        reached: Count,
    ) -> _Front:
        problem, trial, old = self.problem, pushed.value, front.tally
        firing = trial.decision.firing
        node = select(accepted, pushed.part(lambda trial: trial.node), front.node)
        restart = problem.restarts(node.value.t, firing)
        pace = problem.controller.update(
            front.pace, node.value.t, trial.segment.t1, error, restart
        )
        finished, checks = reached == len(problem.ts), []
        watch, settling, ended_by = front.watch, front.settling, old.ended_by
        if watch is not None:
            assert trial.seen is not None and firing is not None
            new_watch, piled = carry_on(problem.events, watch, trial.seen, node.value.y)
            watch = select(accepted, new_watch, watch)
            ends = accepted & (firing.index >= 0) & ~restart
            ended_by, finished = jnp.where(ends, firing.index, ended_by), finished | ends
            checks.append((accepted & piled, Code.events_pile_up))
        if settling is not None:
            settling = self._settle(settling, node, probe)
            checks.append((settling.given_up | finished, Code.no_steady_state))
            finished = settling.settled
        code = first_failure(
            (node.value.code != Code.success, node.value.code),
            *checks,
            (~accepted & self._cannot_shrink(front), self._step_failure()),
            (
                ~finished & (old.attempts + 1 >= problem.max_steps),
                self._out_of_steps(front),
            ),
        )
        tally = Tally(
            code=code,
            steps=jnp.where(accepted, old.steps + 1, old.steps),
            attempts=old.attempts + 1,
            evaluations=old.evaluations + trial.step.evaluations.astype(jnp.int32),
            factorisations=old.factorisations
            + trial.step.factorisations.astype(jnp.int32),
            reached=reached,
            ended_by=ended_by,
        )
        settling, tally = select(front.done, (front.settling, old), (settling, tally))
        done = front.done | finished | (code != Code.success)
        return _Front(node, pace, probe, watch, settling, tally, done)

    def _settle(self, old: Settling, node: Pushed[Node], probe: Probe | None) -> Settling:
        equation, t, y = self.problem.equation, node.value.t, node.value.y
        slope = self._push(lambda p, node: p.equation.field(t, node.y), node)
        if probe is None:
            scale = equation.tolerance.scale(y)
            return old.update(equation, t, (y,), (slope.value,), (scale,))
        s, tolerance = node.tangent.y, equation.tolerance
        scales = tolerance.scale(y), probe.scale(tolerance, y, s)
        return old.update(equation, t, (y, s), (slope.value, slope.tangent), scales)

    def _cannot_shrink(self, front: _Front) -> Any:
        if not self.problem.equation.adaptive:
            return True
        return front.pace.size <= 1.5 * smallest_step(front.node.value.t)

    def _step_failure(self) -> Code:
        adaptive = self.problem.equation.adaptive
        return Code.step_underflow if adaptive else Code.fixed_step_failed

    def _out_of_steps(self, front: _Front) -> Any:
        log = front.node.value.log
        if self.problem.steady:
            return Code.no_steady_state
        if log is None:
            return Code.ode_max_steps
        mostly_events = 2 * log.counts.sum(dtype=jnp.int32) > front.tally.steps
        return jnp.where(mostly_events, Code.events_pile_up, Code.ode_max_steps)
