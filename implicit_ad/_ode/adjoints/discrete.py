"""The default adjoint: the derivative of the steps, split where it needs finer ones."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._analysis.transitions import has_other_transitions
from ..._compile.calls import as_solve, can_keep
from ..._compile.custom_jvp import fixed_custom_jvp
from ..._compile.trees import (
    floats,
    is_inexact,
    partial_jvp,
    rows_like,
    stop_gradient,
    with_floats,
    without_zeros,
)
from ..._core.derivatives import Derivatives, Slot, attach
from ..._core.layout import Layout
from ..._core.results import Code, first_failure
from ..._core.solution import Solution
from ..._core.vectors import Count, Scalar, Vector, max_norm
from ..equation import finite_part
from ..loop import integrate
from ..outcome import to_solution
from ..problem import Node, Problem
from ..tape import Tape
from ..trajectory import History, Stats, Trajectory
from .base import AbstractODEAdjoint, unserved_jump
from .forward import ForwardSweep
from .recurrence import Course
from .refinement import Report, Sweep, refined
from .reverse import ReverseSweep


class DiscreteAdjoint(AbstractODEAdjoint):
    """Differentiates the solver's steps, in every mode and to any order.

    Step sizes carry no derivative, and rejected steps never enter it. Differentiating a
    solve never changes its value.

    Args:
        checkpoints: About how many states reverse mode may hold. `None` stores every
            step while that fits in 4 MiB (at least 63 steps and at most 511), and
            beyond that recomputes from checkpoints, within 512 MiB in all.
        error_control: Whether the tolerances also cover each derivative, which then
            splits the steps that are too long for it. With a fixed `dt`, whether a
            derivative fails where it would leave out a jump of the field or, from the
            second order on, a kink.
    """

    stochastic = True
    checkpoints: int | None = eqx.field(static=True, default=None)
    error_control: bool = eqx.field(static=True, default=True)

    def __check_init__(self) -> None:
        count = self.checkpoints
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise ValueError(f"`checkpoints` must be a positive integer, not {count!r}.")

    def attach(self, problem: Problem, solution: Any) -> Array:
        return _trajectory((self, problem), floats(problem)).ys

    def _solve(self, problem: Problem, layout: Layout) -> Solution:
        run = _trajectory((self, problem), floats(problem))
        source = _Source.of(Retraced.of(self, problem, run)) if problem.dense else None
        return to_solution(problem, run, layout, source)

    def _watching(self, problem: Problem) -> Problem:
        """`problem`, whose solve looks for the jumps that its derivative would miss."""
        assert problem.switches is not None
        if problem.cuts_steps:
            program, findings = problem.switches.program, problem.switches.findings
            unread = findings.unread or has_other_transitions(program)
            return dataclasses.replace(problem, unread=unread)
        jumps = problem.switches.only(lambda site: site.jump and self.error_control)
        return dataclasses.replace(problem, unserved=jumps)

    def _tape(self, problem: Problem, node: Node) -> Tape | None:
        if problem.lags is not None:  # A sweep starts by filling its own past.
            return None
        return Tape.empty(node, problem.max_steps, self.checkpoints)

    def _reverse_sweep(self, order: int) -> type[ReverseSweep]:
        return ReverseSweep


@functools.partial(fixed_custom_jvp, nondiff_argnums=(0,))
def _trajectory(
    frozen: tuple[DiscreteAdjoint, Problem], point: list[Array]
) -> Trajectory:
    # A dense solution may be differentiated later, with no second solve.
    adjoint, problem = frozen
    return integrate(adjoint._watching(problem) if problem.dense else problem)


def _trajectory_jvp(frozen: tuple, primals: tuple, tangents: tuple) -> tuple:
    (adjoint, problem), point, direction = frozen, primals[0], without_zeros(tangents[0])
    tape = functools.partial(adjoint._tape, problem)
    run = integrate(adjoint._watching(problem), tape, spare=not problem.dense)
    rules = Retraced.of(adjoint, problem, run)
    crossed = run.stats.crossed if problem.dense else None
    stats = dataclasses.replace(run.stats, crossed=crossed)
    run = dataclasses.replace(run, history=None, stats=stats)
    outputs = floats((run.ys, run.last))

    def attached(point: list[Array]) -> list[Array]:
        moved = with_floats(problem, point).with_equation(tolerance=run.tolerance)
        return attach(rules, floats(moved), outputs)

    values, dots = partial_jvp(attached, point, direction)
    rest = floats(run)[len(outputs) :]
    dots = with_floats(run, [*dots, *map(jnp.zeros_like, rest)])
    zero = lambda x: x if is_inexact(x) else jnp.zeros(x.shape, jax.dtypes.float0)
    return with_floats(run, [*values, *rest]), jax.tree.map(zero, dots)


_trajectory.defjvp(_trajectory_jvp, symbolic_zeros=True)


class Retraced(Derivatives):
    """The derivatives of a solve's outputs and last node, in `floats(problem)`.

    The problem has the tolerance that its value found, and `rtol` is a derivative's. With
    no `history`, it is solved again. Each entry of the outputs has had this `peak`.
    """

    problem: Problem
    history: History | None
    stats: Stats
    last: Node
    peak: Vector
    rtol: Scalar
    adjoint: DiscreteAdjoint

    @classmethod
    def of(
        cls, adjoint: DiscreteAdjoint, problem: Problem, run: Trajectory
    ) -> "Retraced":
        # A derivative has no `atol` of its own. One that is loose beside the whole
        # solution stands for a relative tolerance.
        seen = run.ys.ravel() if problem.save is None else run.last.y
        tolerance, size = stop_gradient((run.tolerance, (problem.y0, seen)))
        unit = jnp.maximum(jnp.maximum(*map(max_norm, size)), 1)
        rtol = jnp.maximum(tolerance.rtol, jnp.min(tolerance.atol) / unit)
        problem = problem.with_equation(tolerance=tolerance)
        peak = finite_part(abs(stop_gradient(run.ys))).max(axis=0)
        found = run.history, run.stats, stop_gradient(run.last), peak
        return cls(problem.on_failure, problem, *found, rtol, adjoint)

    def in_batch(self, members: Any) -> "Retraced":
        kept = self.problem.dense or can_keep(self.history, members)
        return self if kept else dataclasses.replace(self, history=None)

    def forward(self, point: list[Array], directions: list[Slot]) -> tuple:
        report, code = self.judged(self.sweep(point, directions))
        return report.results, code

    def reverse(
        self, point: list[Array], directions: list[Slot], cotangent: Slot, wanted: tuple
    ) -> tuple:
        report, code = self.judged(self.sweep(point, directions, cotangent, wanted))
        return report.results, code

    def sweep(
        self,
        point: list[Array],
        directions: list[Slot],
        cotangent: Slot | None = None,
        wanted: tuple = (),
    ) -> Sweep:
        problem, order = self.problem, len(directions) + (cotangent is not None)
        switches = problem.equation.switches
        if problem.switches is not None and problem.cuts_steps:
            switches = problem.switches.for_order(order)
        moving = {
            *wanted,
            *(i for d in directions for i, t in enumerate(d) if t is not None),
        }
        numbered: Any = with_floats(problem, range(len(point)))
        times = {numbered.t0, numbered.ts, numbered.jumps}
        timed = bool(problem.events or switches or problem.lags)
        timed |= not times.isdisjoint(moving)
        problem = dataclasses.replace(
            problem, timed=timed, order=order, moving=tuple(sorted(moving))
        )
        plain = problem.equation.adaptive and problem.equation.mass is None
        if problem.lags is not None:
            lags = problem.lags.for_derivatives(order, numbered.lags.constant in moving)
            problem, plain = dataclasses.replace(problem, lags=lags), False
        problem = dataclasses.replace(problem, saltates=timed and plain and order == 1)
        problem = problem.with_equation(switches=switches)
        if cotangent is None:
            return ForwardSweep(problem, point, directions)
        kind, checkpoints = self.adjoint._reverse_sweep(order), self.adjoint.checkpoints
        return kind(problem, point, directions, cotangent, wanted, checkpoints)

    def judged(self, sweep: Sweep) -> tuple[Report, Count]:
        problem, reverse = sweep.problem, isinstance(sweep, ReverseSweep)

        def run() -> tuple[Report, Count]:
            course, code = self._course(problem, taped=reverse and not sweep.directions)
            if len(sweep.directions) + reverse > 1:
                kinked = (code == Code.success) & self._misses_kink(problem)
                code = jnp.where(kinked, jnp.int32(Code.switch_not_served), code)
            if not (self.adjoint.error_control and problem.equation.adaptive):
                report = sweep.run(course, None)[0]
                own = code if report.code is None else report.code
                return report, jnp.where(code == Code.success, own, code)
            report, failed = refined(sweep, course, self.rtol, self._ordinary(sweep))
            return report, jnp.where(failed, jnp.int32(Code.derivative_max_steps), code)

        return as_solve(run, anchor=self.stats.steps)

    def _ordinary(self, sweep: Sweep) -> Array:
        problem, tolerance = self.problem, self.problem.equation.tolerance
        state = tolerance.scale(jnp.maximum(abs(problem.y0), abs(self.last.y)))
        state /= tolerance.rtol
        rows = jnp.maximum(self.peak, state) if problem.save is None else self.peak
        last = dataclasses.replace(self.last, y=state)
        return sweep.ordinary([rows, *map(abs, floats(last))], state)

    def _misses_kink(self, problem: Problem) -> Any:
        """Whether steps that are not cut cross a kink that moves. Only a derivative of
        the second order or more needs to know, so it takes those steps again."""
        if (
            problem.cuts_steps
            or problem.switches is None
            or not self.adjoint.error_control
        ):
            return False
        if (switches := problem.switches.for_order(2)) is None:
            return False
        again = dataclasses.replace(
            problem, unserved=switches, curved=True, progress=False, dense=False, order=0
        )
        run = integrate(again, None, self.stats.code != Code.success, in_units=True)
        return unserved_jump(again, run.stats, problem.moving)

    def _course(self, problem: Problem, taped: bool) -> tuple[Course, Count]:
        """The value's steps or, if they will not serve, those of another solve."""
        history, stats, code = self.history, self.stats, self.stats.code
        doubt, last, watching = stats.doubt, self.last, self.adjoint._watching(problem)
        other_cuts = problem.equation.switches != self.problem.equation.switches
        other_cuts |= problem.lags is not None and problem.lags.derivatives > 1
        if history is None or other_cuts:
            again = dataclasses.replace(watching, progress=False, dense=False)
            if again.lags is not None:
                tighter = again.lags.tolerance(again.equation)
                again = again.with_equation(tolerance=tighter)
            again = dataclasses.replace(again, unserved=None, saltates=False, order=0)
            tape = lambda node: self.adjoint._tape(again, node) if taped else None
            run = integrate(again, tape, code != Code.success, in_units=True)
            history, stats, code = run.history, run.stats, _own_code(stats, run.stats)
            doubt, last = stats.doubt, run.last
        assert history is not None
        missed = unserved_jump(watching, self.stats, problem.moving)
        code = first_failure(
            (code != Code.success, code),
            (doubt != Code.success, doubt),
            (missed, Code.switch_not_served),
        )
        history = history if taped else dataclasses.replace(history, tape=None)
        steps = jnp.where(code == Code.success, stats.steps, 0)
        history, stiff = history.up_to(problem, steps), stats.factorisations > 0
        # Steps that were shortened for a delay's sake have not used the tolerance.
        used = self.stats if problem.lags is not None else stats
        counts = {"stiff": stiff, "full_steps": used.full_steps}
        return Course(history, steps, stats.reached, last=last, **counts), code


def _own_code(value: Stats, own: Stats) -> Count:
    """The derivative's solve may end steps at more kinks, but must take one course."""
    course = lambda s: jnp.stack([s.code, s.firings, s.ended_by])
    return first_failure(
        (value.code != Code.success, value.code),
        (own.code == Code.too_many_switches, Code.derivative_max_steps),
        (own.code == Code.ode_max_steps, Code.derivative_max_steps),
        ((course(own) != course(value)).any(), Code.derivative_off_course),
    )


class _Source(eqx.Module):
    """Zeros for the states at any times, with the derivatives of a solve that has those
    times as its outputs. It leaves `jit` with the solution, so it holds only arrays."""

    arrays: Retraced
    rest: Any = eqx.field(static=True)

    @classmethod
    def of(cls, rules: Retraced) -> "_Source":
        states = dataclasses.replace(rules.problem, save=None)
        peak = rules.peak if rules.problem.save is None else abs(rules.last.y)
        rules = dataclasses.replace(rules, problem=states, peak=peak)
        arrays, rest = eqx.partition(rules, eqx.is_array)
        leaves, treedef = jax.tree.flatten(rest)
        return cls(arrays, (treedef, tuple(leaves)))

    def __call__(self, times: Array) -> Array:
        rules = eqx.combine(self.arrays, jax.tree.unflatten(*self.rest))
        problem = rules.problem
        order = jnp.argsort(stop_gradient(problem.direction * times))
        ts = jnp.concatenate([times[order], problem.ts[-1:]])
        problem = dataclasses.replace(problem, ts=ts)
        rules = dataclasses.replace(rules, problem=problem)
        zeros = [rows_like(problem.y0, len(ts))]
        return attach(rules, floats(problem), zeros)[0][jnp.argsort(order)]
