"""Trying one step, and deciding whether an event or a switch cuts it short."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from .._compile.trees import select, when
from .._core.vectors import Flag, Scalar
from .controller import smallest_step
from .crossings import Crossing, EventState, instant
from .problem import Decision, Node, Problem
from .segment import Segment
from .steppers.base import Step
from .switches.locating import Flip, SwitchState, next_modes


class Trial(eqx.Module):
    """A step that has yet to be accepted, and the `node` to which it would lead."""

    node: Node
    step: Step
    segment: Segment
    decision: Decision
    crossing: Crossing | None
    flip: Flip | None

    @classmethod
    def of(
        cls,
        problem: Problem,
        node: Node,
        t1: Scalar,
        events: EventState | None,
        switches: SwitchState | None,
        wanted: Flag,
    ) -> "Trial":
        step, segment = problem.attempt(node, t1)
        equation = problem.equation_after(node.t, node.modes)
        due = problem.next_jump(node) == node.t if problem.on_jump else jnp.array(False)
        armed = (node.t != problem.ts[-1]) & wanted & ~due
        rtol = equation.tolerance.rtol
        crossing = events.look(problem.events, segment, rtol, armed) if events else None
        flip = switches.look(equation, segment, armed) if switches else None
        if events and crossing and flip:
            # Of the two at one time, the event is first: the flip may stop the motion.
            lead = problem.direction * (crossing.t - flip.t)
            flips = (flip.index >= 0) & ((crossing.index < 0) | (lead > instant(flip.t)))
            flip = dataclasses.replace(flip, index=jnp.where(flips, flip.index, -1))
            y = segment(flip.t, rtol.dtype)
            cut = events.cut_short(problem.events, crossing, flip.t, y)
            crossing = select(flips, cut, crossing)
        if problem.on_jump and events and crossing:
            cut = events.cut_short(problem.events, crossing, node.t, node.y)
            crossing = select(due, cut, crossing)
        if problem.on_jump and flip:
            index, t = select(due, (jnp.int32(-1), node.t), (flip.index, flip.t))
            flip = dataclasses.replace(flip, index=index, t=t)
        first = crossing or flip
        end, event = first.t if first else None, crossing.index if crossing else None
        if problem.on_jump and not first:
            end = jnp.where(due, node.t, t1)
        decision = Decision(t1, end, event)
        if flip is not None:
            decision = dataclasses.replace(
                decision, switch=flip.index, rooted=flip.rooted
            )
        arrived = problem.arrive(node, step, segment, decision)
        if flip is not None:
            at, y = dataclasses.replace(flip, t=(crossing or flip).t), arrived.y
            choose = lambda: next_modes(equation, problem.moving, at, segment, y)
            modes = when(problem.restarts(arrived.t, decision), choose, node.modes)
            decision = dataclasses.replace(decision, modes=modes)
        return cls(
            problem.depart(arrived, decision), step, segment, decision, crossing, flip
        )

    def roughness(self, problem: Problem, size: Scalar) -> Any:
        """That of the functions whose crossings are sought. No step resolves one that
        jumps, so they do not limit a step of `size` near the precision of the times."""
        found = [x.roughness for x in (self.crossing, self.flip) if x is not None]
        if not found:
            return 0
        end = self.segment.t1 if problem.steady else problem.ts[-1]
        resolved = size > 16 * smallest_step(abs(problem.t0) + abs(end))
        return jnp.where(resolved, jnp.stack(found).max(), 0)
