"""The steps of a solve as a recurrence, with every decision fixed.

A derivative of order k is a first derivative of the recurrence that has been extended
with k - 1 tangents, so one forward and one reverse sweep serve every order.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..._compile.trees import floats, stop_gradient, take, when, with_floats
from ..._core.derivatives import Slot
from ..._core.vectors import Count, Flag, Scalar, Vector
from ..cuts import anchored, arrive, depart, path_near
from ..delays.past import Past, Reading, Row, Stencil
from ..discontinuities.frozen import Modes
from ..norms import SLACK
from ..problem import Decision, Node, Problem, output
from ..segment import Segment
from ..steppers.base import Step
from ..tangents import Dual, push
from ..trajectory import History, decision_at
from ..transitions import passage, reader

# As `Problem.errors`: at the end of a step, inside it, and in its delayed states.
Errors = Float[Array, "rows n"]


class Stepped(NamedTuple):
    """A step's next `carry`, its `segment`, its `row` of the past if it has delays, and
    its `errors` if it is judged. Each has its tangents."""

    carry: PyTree
    segment: PyTree
    row: PyTree
    errors: PyTree


@dataclasses.dataclass(frozen=True)
class Variation:
    """How a judged sweep departs from the steps that were taken. If `jittered`, each
    starts a few rounding errors away. If `afresh`, the stepper forgets earlier steps.
    If `strict`, a step that fails gives NaN. If steps have been `split`, one fails
    if that has moved a steep transition into it."""

    jittered: Flag
    afresh: Flag | None = None
    strict: Any = True
    split: Any = False


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A solve as functions of `point`, its float inputs.

    `step(point, carry, kicks, reading, i, stencil)` gives a `Stepped`. It adds any
    `kicks` as if they were its errors. With delays, `stencil` gave it that `reading`. The
    outputs are `emit(readout(point), segment, query)` for each row of `queries(point)`,
    and `view` of the last carry.
    """

    start: Callable[[list[Array]], PyTree]
    step: Callable[..., Stepped]
    queries: Callable[[list[Array]], PyTree]
    readout: Callable[[list[Array]], PyTree]
    emit: Callable[[PyTree, PyTree, PyTree], Vector]
    view: Callable[[PyTree], list[Array]]

    @classmethod
    def of(
        cls,
        problem: Problem,
        course: "Course",
        directions: list[Slot],
        variation: Variation | None = None,
    ) -> "Recurrence":
        def step(
            point: list[Array],
            node: Node,
            kicks: Errors | None,
            reading: Reading | None,
            i: Count,
            stencil: Stencil | None,
        ) -> Stepped:
            moved, decision = with_floats(problem, point), course.decision(i)
            start = node.t
            if reading is not None and stencil is not None:
                if kicks is not None:
                    reading = reading.kicked(kicks[2:])
                moved = moved.reading(stencil, reading, start)
                node = anchored(moved, node)
            if variation is not None:
                node = _varied(moved, node, decision.t1, i, variation)
            step, segment = moved.attempt(node, decision.t1, decision.stiff)
            errors = None
            if variation is not None:
                moved_in = _misses_transition(moved, segment, decision, variation.split)
                step = dataclasses.replace(step, ok=step.ok & ~moved_in)
                errors = _errors(moved, node, step, segment, decision)
                step = _unless_failed(step, variation.strict)
            if kicks is not None:
                step = dataclasses.replace(step, y=step.y + kicks[0])
                kicked = _Kicked(step.interpolant, kicks[:2])
                segment = Segment(segment.t0, segment.t1, kicked)
            row = moved.lags and Row.of(moved.lags, start, segment, node.y.dtype)
            piece = _Piece(segment, node.modes, decision.stiff)
            node = arrive(moved, node, step, segment, decision)
            return Stepped(depart(moved, node, segment, decision), piece, row, errors)

        # The field gives the derivatives in an output's time, unless it reads a past.
        timed = with_floats(problem, range(len(floats(problem)))).ts in problem.moving
        timed &= problem.lags is None

        def readout(point: list[Array]) -> Any:
            moved = with_floats(problem, point)
            return dataclasses.replace(moved, ts=moved.ts[-1:]) if timed else moved.save

        def emit(read: Any, piece: _Piece, t: Scalar) -> Vector:
            if not timed:
                return output(read, t, piece.segment(t, problem.y0.dtype))
            path = path_near(read, piece.segment, t, piece.modes, piece.stiff)
            return output(read.save, t, path(t))

        recurrence = cls(
            start=lambda point: with_floats(problem, point).start(),
            step=step,
            queries=lambda point: with_floats(problem, point).ts,
            readout=readout,
            emit=emit,
            view=floats,
        )
        for direction in directions:
            recurrence = recurrence._along(direction)
        return recurrence

    def _along(self, direction: Slot) -> "Recurrence":
        """The recurrence whose outputs are the derivatives of this one's."""

        def step(
            point: list[Array], carry: Dual, kicks: Any, reading: Any, *place: Any
        ) -> Stepped:
            inputs = [x or Dual(None, None) for x in (carry, kicks, reading)]
            both = push(lambda *xs: self.step(*xs, *place), point, direction, *inputs)
            return Stepped(*map(Dual, both.value, both.tangent))

        def tangent(fn: Callable) -> Callable:
            return lambda *xs: push(lambda _, *xs: fn(*xs), (), [], *xs).tangent

        return Recurrence(
            start=lambda point: push(self.start, point, direction),
            step=step,
            queries=lambda point: push(self.queries, point, direction),
            readout=lambda point: push(self.readout, point, direction),
            emit=tangent(self.emit),
            view=tangent(self.view),
        )


@dataclasses.dataclass(frozen=True)
class Course:
    """The first `steps` steps of a `history`, which give `reached` outputs. Its tape may
    be `stale`. Some of them are implicit if it is `stiff`, and `full_steps` are as in
    `Stats`. They end on the `last` node."""

    history: History
    steps: Count
    reached: Count
    stale: Any = False
    stiff: Any = True
    full_steps: Any = 0
    last: Node | None = None

    def decision(self, i: Count) -> Decision:
        return decision_at(self.history.decisions, i, self.history.known(self.steps))

    def covers(self, problem: Problem, i: Count, j: Count) -> Flag:
        """Whether step `i` reaches the time of output `j`."""
        return problem.covers(self.decision(i), take(problem.ts, j))

    def recall(
        self, problem: Problem, past: Past | None, carry: PyTree, i: Count
    ) -> tuple[PyTree, Stencil | None]:
        """What step `i` from `carry` reads of the `past`, and where."""
        if past is None or problem.lags is None:
            return None, None
        node = jax.tree.leaves(carry, is_leaf=lambda x: isinstance(x, Node))[0]
        equation, decision = problem.equation_after(node.t, node.modes), self.decision(i)
        assert decision.pieces is not None
        at = i, decision.pieces, node.t, node.y, decision.t1
        stencil = past.stencil(problem.lags, equation, *at)
        return stencil.read(past.rows), stencil

    def recorded(self, past: Past | None, i: Count, stepped: Stepped) -> Past | None:
        if past is None:
            return None
        is_segment = lambda x: isinstance(x, Segment)
        segment = jax.tree.leaves(stepped.segment, is_leaf=is_segment)[0]
        pieces = self.decision(i).pieces
        assert pieces is not None
        return past.record(i, pieces, segment, stepped.row)


def empty_past(problem: Problem, carry: PyTree) -> Past | None:
    """With room for the rows of `carry`, and so of its tangents, if there are delays."""
    if (lags := problem.lags) is None:
        return None
    row = map_nodes(lambda node: Row.like(lags, node.t, node.y), carry)
    return Past.empty(row, problem.max_steps)


def map_nodes(fn: Callable[[Node], Any], carry: PyTree) -> PyTree:
    """`fn` of the node and of each of its tangents, in the shape of `carry`."""
    return jax.tree.map(fn, carry, is_leaf=lambda x: isinstance(x, Node))


def states(carry: PyTree) -> list[Vector]:
    """The state, and then its tangents. That of the highest order is last."""
    return jax.tree.leaves(map_nodes(lambda node: node.y, carry))


def _varied(problem: Problem, node: Node, t1: Scalar, i: Count, how: Variation) -> Node:
    # The signs alternate, so that the jitter does not add up.
    node = problem.jittered(node, t1, jnp.where(how.jittered, 1 - 2 * (i & 1), 0))
    if how.afresh is None or not floats(node.state):
        return node
    return jax.lax.cond(how.afresh, lambda: problem.initialised(node), lambda: node)


def _misses_transition(
    problem: Problem, segment: Segment, decision: Decision, wanted: Any
) -> Flag:
    problem, segment, end = stop_gradient((problem, segment, decision.end))
    equation, no = problem.equation_after(segment.t0), jnp.array(False)
    if reader(equation) is None:
        return no

    def misses() -> Flag:
        # A switch at either end may have moved in too, and an argument may jump there.
        margin = (end - segment.t0) / SLACK**3
        inner = segment.part(segment.t0 + margin, end - margin)
        found = passage(equation, inner, inner.t1, problem.controller.order)
        assert found is not None
        return (found.excess > SLACK) & problem.resolves(end, abs(end - segment.t0))

    return when(jnp.asarray(wanted), misses, no)


def _errors(
    problem: Problem, node: Node, step: Step, segment: Segment, decision: Decision
) -> Errors:
    """A step that is cut at once has none."""
    errors = problem.errors(node, step, segment, decision)
    if decision.cut is None:
        return errors
    return jnp.where(decision.cut == segment.t0, 0, errors)


def _unless_failed(step: Step, strict: Any) -> Step:
    """A part of a split step may fail."""
    sound = jnp.where(strict & ~step.ok, jnp.nan, 1).astype(step.y.dtype)
    return dataclasses.replace(step, y=sound * step.y)


class _Piece(eqx.Module):
    """A step's `segment`, with the `modes` in which it was taken, `stiff` or not."""

    segment: Segment
    modes: Modes | None
    stiff: Flag | None


class _Kicked(eqx.Module):
    interpolant: Callable[[Scalar], Vector]
    kicks: Errors

    def __call__(self, theta: Scalar) -> Vector:
        end, inside = self.kicks
        return self.interpolant(theta) + theta * (end + 4 * (1 - theta) * inside)
