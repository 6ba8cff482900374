"""The differentiable passage from one step to the next, across whatever cuts it.

A jump, a dose, an event, a switch and a delay's breaking point are all cuts. Each has a
time, which is a function of what it depends on, and may change the state or the field.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._compile.trees import stop_gradient
from .._core.vectors import Flag, Scalar, Vector
from .._linear.dense import Elimination
from .discontinuities.boundary import to_boundary
from .discontinuities.events import reset_by
from .discontinuities.frozen import Modes
from .discontinuities.switches import of_switch
from .norms import JITTER
from .problem import Decision, Node, Problem
from .segment import Segment
from .steppers.base import Step
from .steppers.stages import as_root
from .taylor import Path, from_implicit_step, from_state


def arrive(
    problem: Problem, node: Node, step: Step, segment: Segment, decision: Decision
) -> Node:
    """The node at the end of a step, or where it is cut, after any reset or dose."""
    end = dataclasses.replace(node, t=segment.t1, y=step.y, state=step.state)
    if decision.cut is None and problem.jumps is None:
        return end

    def cross(end: Node) -> Node:
        path = path_near(problem, segment, decision.end, node.modes, decision.stiff)
        t, dtype = _time_of_cut(problem, node, path, decision), end.y.dtype
        # An interpolant need not end exactly on the step's result.
        whole = decision.uneventful & (decision.end == decision.t1)
        offset = jnp.where(whole, end.y - segment(segment.t1, dtype), 0)
        before = path(t) + offset
        new = _acted(problem, dataclasses.replace(end, t=t, y=before), decision)
        new = new if new.origin is None else dataclasses.replace(new, origin=t)
        if not problem.saltates:
            return new
        fixed = path(stop_gradient(t)) + offset
        shift = jnp.where(problem.restarts(t, decision), fixed - before, 0)
        return dataclasses.replace(new, y=new.y + shift)

    return _only_if(~decision.uneventful | problem.is_jump(decision.end), cross, end)


def path_near(
    problem: Problem, segment: Segment, t: Scalar, modes: Modes | None, stiff: Flag | None
) -> Path:
    """The state near a time in a step. A fixed step has its interpolant's derivatives."""
    dtype = problem.y0.dtype
    along = lambda t: segment(t, dtype)
    moves = problem.order and problem.timed
    if not (moves and (problem.equation.adaptive or problem.lags)):
        return along
    equation, t = problem.equation_after(segment.t0, modes), segment.carried(t)
    if not problem.stepper.implicit:
        return from_state(equation, t, along(t), problem.order)
    shift = stop_gradient(segment.t1 - segment.t0).astype(dtype) / problem.stepper.order
    stiff = jnp.array(True) if stiff is None else stiff
    return from_implicit_step(equation, along, t, problem.order, shift, stiff)


def anchored(problem: Problem, node: Node) -> Node:
    """`node`, carried by its field from a cut that moves back to a fixed time.

    This is the second half of a saltation, for a delay equation. Its field after the cut
    is known only once the next step has read the past. A step that moved with the cut
    would pass the error of its interpolant's slope on to all that reads it.
    """

    def carry(node: Node) -> Node:
        equation, fixed = (
            problem.equation_after(node.t, node.modes),
            stop_gradient(node.t),
        )
        path = from_state(equation, node.t, node.y, problem.order)
        return dataclasses.replace(node, t=fixed, y=path(fixed))

    return _only_if(jnp.asarray(node.origin == node.t), carry, node)


def _time_of_cut(problem: Problem, node: Node, path: Path, decision: Decision) -> Scalar:
    """`decision.end`, as a function of all that it depends on."""
    known = decision.end
    if not problem.order:
        return known
    if problem.jumps is not None:
        jump = problem.next_jump(node) if problem.on_jump else problem.next_stop(node.t)
        known = jnp.where(decision.uneventful & (jump == known), jump, known)
    if node.origin is not None:
        # An event or a flip that is no root is set off by the last discontinuity.
        drift = node.origin - stop_gradient(node.origin)
        known += jnp.where(decision.uneventful, 0, drift)
    gaps, which = [lambda t, _: t - known], jnp.int32(0)
    equation = problem.equation_after(node.t, node.modes)
    rooted: Any = decision.rooted
    if (event := decision.event) is not None:
        gaps.append(lambda t, y: problem.conditions(node).of(event, t, y))
        crosses = event >= 0 if decision.switch is None else (event >= 0) & rooted
        which = jnp.where(crosses, len(gaps) - 1, which)
    if (switch := decision.switch) is not None:
        gaps.append(lambda t, y: of_switch(equation.gaps(t, y), switch))
        which = jnp.where((switch >= 0) & rooted, len(gaps) - 1, which)
    sense = jnp.zeros_like(known)
    if decision.rising is not None:
        sense = jnp.where(decision.rising, 1, -1) * problem.direction * (which > 0)
    if (bound := decision.bound) is not None and (lags := problem.lags) is not None:
        gaps.append(lambda t, y: lags.gap(equation, t, y, bound))
        which = jnp.where((bound >= 0) & rooted, len(gaps) - 1, which)
    if len(gaps) == 1:
        return known
    gap = lambda t, y: jax.lax.switch(which, gaps, t, y)
    if problem.equation.adaptive:
        gap = _on_boundary(gap, path, decision.end, sense)
    return as_root(decision.end, lambda t: gap(t, path(t)), Elimination(stepper=True))


def _on_boundary(gap: Callable, path: Path, cut: Scalar, sense: Scalar) -> Callable:
    """`gap`, whose boundary is moved along the `path` until that crosses it at the `cut`,
    as the value did. It is NaN if no boundary nearby is crossed in that `sense`."""
    cut, sense = stop_gradient((cut, sense))
    y, slope = stop_gradient(jax.jvp(path, (cut,), (jnp.ones_like(cut),)))

    def moved(t: Scalar, y: Vector, shift: Scalar) -> Scalar:
        return gap(t + shift, y + slope * shift.astype(y.dtype))

    precision = jnp.finfo(cut.dtype).eps * abs(cut)
    shift, found = to_boundary(lambda shift: moved(cut, y, shift), sense, precision)
    return lambda t, y: moved(t, y, shift) * jnp.where(found, 1, jnp.nan).astype(t.dtype)


def _acted(problem: Problem, node: Node, decision: Decision) -> Node:
    """`node`, after the event that fires there or the dose that is due."""

    def fired(node: Node) -> Node:
        assert node.log is not None and decision.event is not None
        y = reset_by(problem.events, decision.event, node.t, node.y)
        log = node.log.add(decision.event, node.t, node.y)
        return dataclasses.replace(node, y=y, log=log)

    def dosed(node: Node) -> Node:
        assert problem.on_jump is not None and node.passed is not None
        y = problem.on_jump(node.passed, node.t, node.y)
        return dataclasses.replace(node, y=y, passed=node.passed + 1)

    if decision.event is not None:
        node = _only_if(decision.event >= 0, fired, node)
    if problem.on_jump is None:
        return node
    due = decision.uneventful & (problem.next_jump(node) == decision.end)
    return _only_if(due, dosed, node)


def depart(problem: Problem, node: Node, segment: Segment, decision: Decision) -> Node:
    """The node from which the next step starts."""
    if decision.cut is None and problem.jumps is None:
        return node
    if (switches := problem.equation.switches) is not None:
        # A switch that was released is frozen again without a restart.
        assert node.modes is not None and decision.modes is not None
        modes = jnp.where(node.modes == switches.released, decision.modes, node.modes)
        node = dataclasses.replace(node, modes=modes)

    def restart(old: Node) -> Node:
        new = dataclasses.replace(old, modes=decision.modes)
        return problem.restarted(
            _saltated(problem, old, new, segment) if problem.saltates else new
        )

    return _only_if(problem.restarts(node.t, decision), restart, node)


def _saltated(problem: Problem, old: Node, new: Node, segment: Segment) -> Node:
    """`new`, moved from its own time to a fixed one, by the difference of the fields
    on either side (Aizerman & Gantmakher, 1958). Unlike the steps' own slopes, those
    cancel exactly in each entry that the discontinuity does not touch."""
    t, dtype = stop_gradient(new.t), new.y.dtype
    sides = (
        problem.equation_after(segment.t0, old.modes),
        problem.equation_after(t, new.modes),
    )
    (left, right), y, z = stop_gradient((sides, segment(t, dtype), new.y))
    y = jnp.where(abs(y - z) <= JITTER * left.eps * abs(z), z, y)
    kick = (left.field(t, y) - right.field(t, z)) * (new.t - t).astype(dtype)
    return dataclasses.replace(new, t=t, y=new.y + kick)


def _only_if(condition: Flag, fn: Callable[[Node], Node], node: Node) -> Node:
    return jax.lax.cond(condition, lambda: fn(node), lambda: node)
