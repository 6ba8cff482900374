"""Trying one step, and deciding whether a discontinuity cuts it short."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from .._compile.trees import select, take, when
from .._core.vectors import Flag, Scalar
from .cuts import arrive, depart
from .delays.breaking import Bounds, Breaking, first_breaking
from .delays.lags import Pieces
from .discontinuities.crossings import Crossing, EventState
from .discontinuities.search import instant
from .discontinuities.switches import Change, Flip, Follower, SwitchState
from .problem import Decision, Node, Problem
from .segment import Segment
from .steppers.base import Step
from .transitions import Passage, passage


@dataclasses.dataclass(frozen=True)
class Lookout:
    """What a step is searched with, if it is `wanted`. See `Follower.change` for
    `crowded` and `measure`. Its delays read these `pieces`, within their `bounds`."""

    events: EventState | None
    follower: Follower | None
    switches: SwitchState | None
    wanted: Flag
    crowded: Flag
    measure: bool
    pieces: Pieces | None = None
    bounds: Bounds | None = None


class Trial(eqx.Module):
    """A step that has yet to be accepted, and the `node` to which it would lead."""

    node: Node
    step: Step
    segment: Segment
    decision: Decision
    crossing: Crossing | None
    flip: Flip | None
    change: Change | None
    passage: Passage | None

    @classmethod
    def of(
        cls, problem: Problem, node: Node, t1: Scalar, stiff: Flag | None, look: Lookout
    ) -> "Trial":
        step, segment = problem.attempt(node, t1, stiff)
        equation = problem.equation_after(node.t, node.modes)
        due = problem.next_jump(node) == node.t if problem.on_jump else jnp.array(False)
        armed = (node.t != problem.ts[-1]) & look.wanted & ~due
        crossing, flip, change = None, None, None
        conditions, end = problem.conditions(node), segment.t1
        if look.follower is not None and look.switches is not None:
            flip = look.follower.look(look.switches, equation, segment, armed)
            # The samples of a whole step may miss an event in the part before a flip.
            beyond = flip.t + problem.direction * instant(flip.t)
            end = jnp.where((flip.t != node.t) & problem.before(beyond, end), beyond, end)
        if look.events is not None:
            crossing = look.events.look(
                conditions, segment, end, armed, look.wanted & ~due
            )

        decision = _earliest(problem, segment, due, crossing, flip)
        decision = dataclasses.replace(decision, stiff=stiff, pieces=look.pieces)
        if problem.lags is not None and look.bounds is not None:
            at = problem.lags, equation, segment, look.bounds, node.y.dtype
            decision = _unless_breaking(decision, first_breaking(*at), armed)
        may_overtake = flip or problem.on_jump or problem.lags
        if look.events is not None and crossing is not None and may_overtake:
            y = select(due, node.y, segment(decision.end, node.y.dtype))
            early = look.events.cut_short(conditions, crossing, decision.end, y)
            overtaken = (crossing.index != decision.event) | (crossing.t != decision.end)
            crossing = select(overtaken, early, crossing)

        arrived = arrive(problem, node, step, segment, decision)
        if look.follower is not None and look.switches is not None and flip is not None:
            assert decision.switch is not None
            flip = dataclasses.replace(flip, index=decision.switch, t=decision.end)
            follower, seen = look.follower, (look.switches, equation, segment, flip)
            change = when(
                problem.restarts(arrived.t, decision),
                lambda: follower.change(*seen, arrived.y, look.crowded, look.measure),
                follower.unchanged(look.switches, flip),
            )
            decision = dataclasses.replace(decision, modes=change.modes)
        following = depart(problem, arrived, segment, decision)
        passed = passage(equation, segment, decision.end, problem.controller.order)
        return cls(following, step, segment, decision, crossing, flip, change, passed)

    def roughness(self, problem: Problem, size: Scalar) -> Any:
        """That of the transitions, and of the functions whose crossings are sought. No
        step resolves a jump, so none limits a `size` near the precision of the times."""
        found = [x.roughness for x in (self.crossing, self.flip) if x is not None]
        if self.passage is not None:
            found.append(self.passage.excess**problem.controller.order)
        if not found:
            return 0
        return jnp.where(
            problem.resolves(self.segment.t1, size), jnp.stack(found).max(), 0
        )


def _earliest(
    problem: Problem,
    segment: Segment,
    due: Flag,
    crossing: Crossing | None,
    flip: Flip | None,
) -> Decision:
    """A dose that is `due` at the start comes first. Of an event and a flip at one time
    the event does, since the flip may stop the motion."""
    cut, event, switch = segment.t1, None, None
    if crossing is not None:
        cut, event = crossing.t, crossing.index
    if flip is not None:
        first = flip.index >= 0
        if event is not None:
            first &= (event < 0) | (problem.direction * (cut - flip.t) > instant(flip.t))
            event = jnp.where(first, -1, event)
        cut, switch = (
            jnp.where(first, flip.t, cut),
            jnp.where(first & ~due, flip.index, -1),
        )
    if problem.on_jump is not None:
        cut = jnp.where(due, segment.t0, cut)
    if not (crossing or flip or problem.on_jump):
        return Decision(segment.t1)
    rooted, rising = (flip.rooted, flip.rising) if flip else (None, None)
    if crossing is not None and event is not None:
        rising = take(crossing.side, jnp.maximum(event, 0)) < 0
        if flip is not None:
            own = crossing.rooted, rising
            rooted, rising = select(event >= 0, own, (flip.rooted, flip.rising))
    return Decision(segment.t1, cut, event, switch, rooted, rising)


def _unless_breaking(decision: Decision, breaking: Breaking, armed: Flag) -> Decision:
    """A breaking point comes last of all that happens at one time."""
    end, none = decision.end, jnp.int32(-1)
    first = armed & (breaking.index >= 0) & (breaking.t < end - instant(end))
    rooted = breaking.rooted if decision.rooted is None else decision.rooted
    later = dataclasses.replace(decision, cut=end, bound=none, rooted=rooted)
    earlier = dataclasses.replace(
        later.passing(decision.t1),
        cut=breaking.t,
        bound=breaking.index,
        rooted=breaking.rooted,
    )
    return select(first, earlier, later)
