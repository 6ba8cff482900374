"""Retracing the steps of a solve, forwards or backwards, to any order.

A derivative of order k is a first derivative of the recurrence that has been extended
with k - 1 tangents, so one forward and one reverse loop serve every order. Each is as
long as the steps that were taken.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._compile.trees import floats, put, replace, rows_like, select, take, with_floats
from ..._compile.unstable import unvmap_any, unvmap_max
from ..._core.derivatives import Slot
from ..._core.vectors import Flag, Vector
from ..loop import History
from ..problem import Node, Problem
from ..segment import Segment
from ..tangents import Pushed, push
from ..tape import Index, Rewind, Tape, recall


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A solve whose decisions are fixed, as functions of `point`, its float inputs.

    Its outputs are `emit(segment, query)` for each row of `queries(point)`, `view` of the
    last carry and, if it is dense, `view` of each segment.
    """

    start: Callable[[list[Array]], PyTree]
    step: Callable[[list[Array], PyTree, Index], tuple[PyTree, PyTree]]
    queries: Callable[[list[Array]], PyTree]
    emit: Callable[[PyTree, PyTree], Vector]
    view: Callable[[PyTree], list[Array]]

    @classmethod
    def of(cls, problem: Problem, history: History) -> "Recurrence":
        def step(point: list[Array], node: Node, i: Index) -> tuple[Node, Segment]:
            moved, decision = with_floats(problem, point), take(history.decisions, i)
            step, segment = moved.attempt(node, decision.t1)
            return moved.conclude(node, step, segment, decision.firing), segment

        return cls(
            start=lambda point: with_floats(problem, point).start(),
            step=step,
            queries=lambda point: with_floats(problem, point).ts,
            emit=lambda segment, t: segment(t, problem.y0.dtype),
            view=floats,
        )

    def along(self, direction: Slot) -> "Recurrence":
        """The recurrence whose outputs are the derivatives of this one's."""

        def step(point: list[Array], carry: Pushed, i: Index) -> tuple[Pushed, Pushed]:
            both = push(lambda p, c: self.step(p, c, i), point, direction, carry)
            return both.part(lambda x: x[0]), both.part(lambda x: x[1])

        def tangent(fn: Callable) -> Callable:
            return lambda *xs: push(lambda _, *xs: fn(*xs), (), [], *xs).tangent

        return Recurrence(
            start=lambda point: push(self.start, point, direction),
            step=step,
            queries=lambda point: push(self.queries, point, direction),
            emit=tangent(self.emit),
            view=tangent(self.view),
        )


@dataclasses.dataclass(frozen=True)
class Replay:
    """`recurrence` at `point` for `steps` steps. `owners` gives each output's step."""

    recurrence: Recurrence
    point: list[Array]
    steps: Index
    owners: Array

    def _owns(self, i: Index, j: Index) -> Flag:
        """Whether step `i` gives output `j`. The last entry of `owners` is no output."""
        real = (i < self.steps) & (j >= 0) & (j < len(self.owners) - 1)
        return real & (take(self.owners, j) == i)

    def _advance(self, carry: PyTree, i: Index) -> tuple[PyTree, PyTree]:
        new, segment = self.recurrence.step(self.point, carry, i)
        return select(i < self.steps, new, carry), segment

    def forward(self, y: Vector, dense_rows: int | None) -> list[Array]:
        """The outputs: rows like `y`, the last node's floats, then the segments'."""
        recurrence, count = self.recurrence, len(self.owners) - 1
        queries, carry = recurrence.queries(self.point), recurrence.start(self.point)
        dense = None
        if dense_rows is not None:
            segment = lambda: recurrence.view(self._advance(carry, jnp.int32(0))[1])
            dense = rows_like(jax.eval_shape(segment), dense_rows)

        def body(i: Index, state: tuple) -> tuple:
            carry, j, ys, dense = state
            carry, segment = self._advance(carry, i)

            def emit(inner: tuple) -> tuple:
                j, ys = inner
                due, row = self._owns(i, j), recurrence.emit(segment, take(queries, j))
                return jnp.where(due, j + 1, j), put(ys, jnp.where(due, j, count), row)

            more = lambda inner: unvmap_any(self._owns(i, inner[0]))
            j, ys = jax.lax.while_loop(more, emit, (j, ys))
            if dense is not None:
                rows = [jnp.where(i < self.steps, x, 0) for x in recurrence.view(segment)]
                dense = put(dense, i, rows)
            return carry, j, ys, dense

        zero = jnp.int32(0)
        start = carry, zero, rows_like(y, count + 1), dense
        carry, _, ys, dense = jax.lax.fori_loop(zero, unvmap_max(self.steps), body, start)
        return [ys[:-1], *recurrence.view(carry), *(dense or ())]

    def record(self, max_steps: int, checkpoints: int | None) -> Tape:
        def body(i: Index, state: tuple) -> tuple:
            return self._advance(state[0], i)[0], state[1].record(i, state[0])

        carry = self.recurrence.start(self.point)
        start = carry, Tape.empty(carry, max_steps, checkpoints)
        return jax.lax.fori_loop(jnp.int32(0), unvmap_max(self.steps), body, start)[1]

    def reverse(
        self, tape: Tape, cotangent: Slot, wanted: tuple[int, ...]
    ) -> list[Array]:
        """The gradient of `cotangent . outputs` in the `wanted` entries of `point`."""
        recurrence, steps = self.recurrence, unvmap_max(self.steps)
        chosen = [self.point[i] for i in wanted]
        at = lambda fn: lambda chosen, *xs: fn(replace(self.point, wanted, chosen), *xs)
        first, pull_start = _vjp(at(recurrence.start), chosen)
        queries, pull_queries = _vjp(at(recurrence.queries), chosen)
        last, pull_last = _vjp(recurrence.view, first)  # It is linear.
        ys_bar, dense_bar = cotangent[0], cotangent[1 + len(last) :]
        (carry_bar,) = pull_last(_or_zeros(cotangent[1 : 1 + len(last)], last))

        def body(done: Index, state: tuple) -> tuple:
            i = steps - 1 - done
            bars, outputs, rewind = state
            advance = lambda carry, i: recurrence.step(self.point, carry, i)[0]
            carry, rewind = recall(tape, rewind, i, steps, advance)
            step = lambda chosen, carry: at(recurrence.step)(chosen, carry, i)
            (_, segment), pull = _vjp(step, chosen, carry)
            shown, pull_view = _vjp(recurrence.view, segment)
            (segment_bar,) = pull_view(_or_zeros(take(dense_bar, i), shown))
            if ys_bar is not None:
                args = i, segment, queries, ys_bar
                segment_bar, *outputs = self._pull_outputs(*args, segment_bar, *outputs)
            chosen_bar, carry_bar = pull([*bars[1], *segment_bar])
            new = list(map(jnp.add, bars[0], chosen_bar)), carry_bar
            return select(i < self.steps, new, bars), outputs, rewind

        zeros = lambda xs: [jnp.zeros_like(x) for x in xs]
        reached = jnp.sum(self.owners[:-1] >= 0, dtype=jnp.int32)
        queries_bar = rows_like(take(floats(queries), 0), len(self.owners))
        start = (zeros(chosen), carry_bar), [reached - 1, queries_bar], Rewind.empty(tape)
        bars, (_, queries_bar), _ = jax.lax.fori_loop(jnp.int32(0), steps, body, start)
        parts = (
            bars[0],
            *pull_start(bars[1]),
            *pull_queries([x[:-1] for x in queries_bar]),
        )
        return [a + b + c for a, b, c in zip(*parts, strict=True)]

    def _pull_outputs(
        self, i: Index, segment: PyTree, queries: PyTree, ys_bar: Array, *start: Any
    ) -> tuple:
        """Add the cotangents of the outputs of step `i` to those of its segment."""

        def pull_one(state: tuple) -> tuple:
            segment_bar, j, queries_bar = state
            due, pull = (
                self._owns(i, j),
                _vjp(self.recurrence.emit, segment, take(queries, j))[1],
            )
            more, query_bar = pull([take(ys_bar, j)])
            segment_bar = select(due, list(map(jnp.add, segment_bar, more)), segment_bar)
            row = jnp.where(due, j, len(ys_bar))
            return segment_bar, jnp.where(due, j - 1, j), put(queries_bar, row, query_bar)

        more = lambda state: unvmap_any(self._owns(i, state[1]))
        return jax.lax.while_loop(more, pull_one, start)


def _vjp(fn: Callable, *args: PyTree) -> tuple[PyTree, Callable]:
    """`jax.vjp` where a cotangent is a list, with an entry for each float leaf."""

    def on_floats(*leaves: list[Array]) -> tuple[list[Array], PyTree]:
        out = fn(*map(with_floats, args, leaves))
        return floats(out), out

    _, pull, out = jax.vjp(on_floats, *map(floats, args), has_aux=True)
    return out, pull


def _or_zeros(cotangents: Slot, like: list[Array]) -> list[Array]:
    pairs = zip(cotangents or [None] * len(like), like, strict=True)
    return [jnp.zeros_like(x) if c is None else c for c, x in pairs]
