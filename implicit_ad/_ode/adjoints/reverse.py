"""The reverse sweep: a gradient, judged by an estimate of its own error.

A step's error `e` changes the loss by `w . e`, where `w` is the cotangent of a kick that
is added to the step's result. So the gradient of the sum of those terms, with each `w`
held, estimates the error in the gradient. It is pulled back beside the gradient, through
the same linearisation. Judging each step by itself would not do: in a stiff problem,
the errors of neighbouring steps are large and cancel.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..._compile.logs import only_rows
from ..._compile.straightening import short_loop
from ..._compile.trees import (
    blank,
    floats,
    put,
    replace,
    rows_like,
    select,
    take,
    when,
    with_floats,
)
from ..._compile.unstable import unvmap_any, unvmap_max
from ..._core.derivatives import Slot
from ..._core.layout import Layout
from ..._core.vectors import Count, Flag, Scalar, Vector, all_finite, dot
from ..delays.past import Past
from ..equation import finite_part
from ..norms import JITTER, SLACK, Groups, Sizes
from ..tape import Rewind, Tape
from .recurrence import Course, Recurrence, Variation, empty_past, map_nodes, states
from .refinement import Blame, Focus, Outcome, Report, Sweep

Cotangent = list[Array]


class _Bars(eqx.Module):
    """The cotangents of the wanted inputs so far, of the floats of the carry, and of what
    the last step read of the past."""

    inputs: Cotangent
    carry: Cotangent
    reading: Cotangent

    def added_to(self, total: "_Bars") -> "_Bars":
        """A step's own, with the `total` so far for the inputs."""
        inputs = list(map(jnp.add, total.inputs, self.inputs))
        return dataclasses.replace(self, inputs=inputs)


class _Gauge(eqx.Module):
    """The `errors` in the `_Bars`, and the sum of the `size` of each step's share of the
    gradient. The carry's cotangent has had this `peak`, and this `recent` size. An error
    of one tolerance in the state has had at most this `effect` on the loss."""

    errors: _Bars
    size: Sizes
    peak: Cotangent
    recent: Cotangent
    effect: Vector

    def noise(self, carry: PyTree, scale: Vector) -> Cotangent:
        """The level below which each cotangent is lost. That is a rounding error of its
        peak, or less where the state was smaller then, and has such a `scale` now."""
        now = states(with_floats(carry, self.peak))[-1] * scale
        share = jnp.where(now > self.effect, self.effect / now, 1)

        def level(peak: Array) -> Array:
            info = jnp.finfo(peak.dtype)
            peak = peak * share.astype(peak.dtype) if peak.shape == share.shape else peak
            return info.eps * peak + info.tiny / info.eps

        return list(map(level, self.peak))


class _Outputs(eqx.Module):
    """The last output that has yet to be pulled back, and the cotangents of the times
    and of what `save` reads."""

    j: Count
    queries: Cotangent
    readout: Cotangent


class _Pass(eqx.Module):
    """The state of a sweep that has yet to pull back step `i`. With delays, it has the
    cotangents of the `past`'s rows in `row_bars`, and then their errors if it is
    judged."""

    i: Count
    rewind: Rewind
    bars: _Bars
    outputs: _Outputs
    past: Past | None
    row_bars: list[PyTree]
    gauge: _Gauge | None
    blame: Blame | None


@dataclasses.dataclass(frozen=True)
class ReverseSweep(Sweep):
    """Its results are the gradient of `cotangent . outputs` in the `wanted` inputs."""

    cotangent: Slot
    wanted: tuple[int, ...]
    checkpoints: int | None
    sums_errors = True

    @functools.cached_property
    def groups(self) -> Groups:
        return Groups(tuple(Layout.of(self._chosen).sizes))

    @property
    def starts(self) -> np.ndarray:
        return self._groups_of("y0", "on_jump")

    def _groups_of(self, *names: str) -> np.ndarray:
        places = self.places(*names)
        return self.groups.of_arrays([i in places for i in self.wanted])

    def ordinary(self, outputs: list[Array], state: Vector) -> Sizes:
        pairs = [
            (c, x) for c, x in zip(self.cotangent, outputs, strict=False) if c is not None
        ]
        terms = [(abs(c) * jnp.broadcast_to(x, c.shape)).sum() for c, x in pairs]
        loss = sum(x.astype(state.dtype) for x in terms)
        loss = math.prod(map(self.relative_change, self.directions), start=loss)
        inverses = [
            (1 / self.magnitude(i)).astype(self.point[i].dtype) for i in self.wanted
        ]
        return loss * self.groups.measure(self._flat(inverses))

    def zeros(self) -> list[Array]:
        return _zeros(self._chosen)

    @property
    def _chosen(self) -> list[Array]:
        return [self.point[i] for i in self.wanted]

    def _at(self, fn: Callable) -> Callable:
        return lambda chosen, *xs: fn(replace(self.point, self.wanted, chosen), *xs)

    def _flat(self, gradient: Cotangent) -> Vector:
        return Layout.of(gradient).flatten(gradient).astype(self.problem.y0.dtype)

    def run(self, course: Course, focus: Focus | None) -> Outcome:
        steps_of = self.problem, course, self.directions
        plain = Recurrence.of(*steps_of)
        first, pull_start = _vjp(self._at(plain.start), self._chosen)
        reads = self._at(lambda point: (plain.queries(point), plain.readout(point)))
        (queries, readout), pull_reads = _vjp(reads, self._chosen)
        last, pull_last = _vjp(plain.view, first)  # It is linear.
        steps = unvmap_max(course.steps)
        kicks = map_nodes(lambda node: rows_like(node.y, self.problem.error_rows), first)
        kicks, past = focus and kicks, empty_past(self.problem, first)

        def trip(state: _Pass) -> _Pass:
            """One step forwards, which is pulled back if it is the last one left."""
            i, rewind, blame = state.i, state.rewind, state.blame
            carry, due = rewind.state, rewind.position == i
            how = None
            if focus is not None:
                how = Variation(
                    focus.rehearsing & due, focus.locating & due, due, focus.split
                )
            varied = Recurrence.of(*steps_of, how)
            at = rewind.position
            reading, stencil = course.recall(self.problem, state.past, carry, at)
            step = self._at(lambda *inputs: varied.step(*inputs, at, stencil))
            stepped, pull = _vjp(step, self._chosen, carry, kicks, reading)
            following, segment = stepped.carry, stepped.segment
            real, emit = (
                due & (i < course.steps),
                (varied.emit, readout, segment, queries),
            )
            segment_bar, outputs = self._pull_outputs(
                course, i, real, *emit, state.outputs
            )
            old = state.bars, state.gauge, focus and jnp.zeros_like(focus.rtol)
            rows = [floats(take(x, i)) for x in state.row_bars] or [[], []]
            back = lambda: self._back(focus, pull, carry, segment_bar, rows, *old[:2])
            bars, gauge, miss = when(real, back, old)
            row_bars = state.row_bars
            if stencil is not None:
                found = [bars, gauge.errors] if gauge else [bars]
                readings = [with_floats(reading, x.reading) for x in found]
                row_bars = stencil.add_transpose(row_bars, readings, real)
            if blame is not None:
                misses, miss = blame.put(course, jnp.where(due, i, steps), miss)
                count = jnp.maximum(course.steps, 1).astype(miss.dtype)
                blame = Blame(misses, blame.aggregate + miss / count)
            left = i - jnp.int32(due)
            rewind = self._rewound(rewind, course, i, following, left, steps)
            past = course.recorded(state.past, at, stepped)
            return _Pass(left, rewind, bars, outputs, past, row_bars, gauge, blame)

        given = zip(self.cotangent[1:] or [None] * len(last), last, strict=True)
        (carry_bar,) = pull_last(
            [jnp.zeros_like(x) if c is None else c for c, x in given]
        )
        read = blank(lambda: floats(course.recall(self.problem, past, first, steps)[0]))
        bars = _Bars(self.zeros(), carry_bar, read)
        size = jnp.zeros(len(self.groups), self.problem.y0.dtype)
        none, effect = _zeros(carry_bar), jnp.zeros_like(self.problem.y0)
        gauge = _Gauge(_zeros(bars), size, peak=none, recent=none, effect=effect)
        rows = rows_like(take(floats(queries), 0), len(self.problem.ts) + 1)
        outputs = _Outputs(course.reached - 1, rows, _zeros(floats(readout)))
        judged = (gauge, focus.blame) if focus else (None, None)
        stacks = [past.rows] * (2 if focus else 1) if past else []
        row_bars = only_rows(_zeros(stacks), steps + 1)
        rewind = self._rewind(course, first, steps)
        start = _Pass(steps - 1, rewind, bars, outputs, past, row_bars, *judged)
        end = jax.lax.while_loop(lambda state: state.i >= 0, trip, start)
        bars, outputs, history = end.bars, end.outputs, course.history
        history = dataclasses.replace(history, tape=history.tape and end.rewind.tape)
        (from_outputs,) = pull_reads([x[:-1] for x in outputs.queries] + outputs.readout)
        gradient = list(map(jnp.add, bars.inputs, from_outputs))
        if focus is None:
            gradient = list(map(jnp.add, gradient, *pull_start(bars.carry)))
            code = self._code(end.rewind)
            return Report(gradient, size, size, size, size, code), None, history
        assert end.gauge is not None
        report = self._report(focus, gradient, bars.carry, end.gauge, pull_start)
        return report, end.blame, history

    def _rewind(self, course: Course, first: PyTree, steps: Count) -> Rewind:
        if course.history.tape is not None:
            return Rewind.of(course.history.tape, jnp.asarray(course.stale), steps)
        tape = Tape.empty(first, self.problem.max_steps, self.checkpoints)
        yes = jnp.array(True)
        return Rewind.of(tape.record(jnp.int32(0), first, yes), yes, steps)

    def _rewound(
        self,
        rewind: Any,
        course: Course,
        i: Count,
        following: Any,
        left: Count,
        steps: Count,
    ) -> Any:
        """After a trip towards step `i` that gave `following`, with step `left` next."""
        # The tape is read after it is written, or XLA would copy it.
        return rewind.after(i, following).towards(left, steps)

    def _code(self, rewind: Any) -> Count | None:
        return None

    def _back(
        self,
        focus: Focus | None,
        pull: Callable,
        carry: PyTree,
        segment_bar: Cotangent,
        row_bars: list[Cotangent],
        bars: _Bars,
        gauge: Any,
    ) -> tuple[_Bars, _Gauge | None, Scalar | None]:
        """The cotangents before a step and, if it is judged, the gauge and its miss."""
        miss = None
        if focus is None:
            inputs, carried, _, read = pull([*bars.carry, *segment_bar, *row_bars[0]])
            share = _Bars(inputs, carried, read)
        else:
            noise = gauge.noise(carry, self._scale(carry))
            earlier = list(map(_unless_lost, gauge.errors.carry, bars.carry, noise))
            shaken = list(map(_shaken, bars.carry, noise))
            shaken = select(focus.rehearsing, shaken, bars.carry)
            bars = dataclasses.replace(bars, carry=shaken)
            share, error = _pull_twice(
                pull,
                focus,
                bars,
                own=[*shaken, *segment_bar, *row_bars[0]],
                earlier=[*earlier, *_zeros(segment_bar), *row_bars[1]],
                noise=states(with_floats(carry, noise)),
                rows=self.problem.error_rows,
            )
            gauge, miss = self._judge(focus, carry, bars, share, error, gauge)
        return share.added_to(bars), gauge, miss

    def _scale(self, carry: PyTree) -> Vector:
        return self.problem.equation.tolerance.scale(states(carry)[0])

    def _pull_outputs(
        self,
        course: Course,
        i: Count,
        real: Flag,
        emit: Callable,
        readout: PyTree,
        segment: PyTree,
        queries: PyTree,
        outputs: _Outputs,
    ) -> tuple[Cotangent, _Outputs]:
        """The cotangent of step `i`'s segment, from those of its outputs."""
        ys_bar, start = self.cotangent[0], (_zeros(floats(segment)), outputs)
        if ys_bar is None:
            return start

        def owns(j: Count) -> Flag:
            earlier = (i > 0) & course.covers(self.problem, jnp.maximum(i - 1, 0), j)
            return real & (j >= 0) & ~earlier

        def pull_one(state: tuple) -> tuple:
            due, segment_bar, old = state
            pull = _vjp(emit, readout, segment, take(queries, old.j))[1]
            *more, query_bar = pull([take(ys_bar, old.j)])
            sums = [old.readout, segment_bar]
            readout_bar, segment_bar = select(
                due, jax.tree.map(jnp.add, sums, more), sums
            )
            rows = put(old.queries, jnp.where(due, old.j, len(ys_bar)), query_bar)
            j = jnp.where(due, old.j - 1, old.j)
            return owns(j), segment_bar, _Outputs(j, rows, readout_bar)

        more = lambda state: unvmap_any(state[0])
        return short_loop(len(ys_bar), more, pull_one, (owns(outputs.j), *start))[1:]

    def _judge(
        self,
        focus: Focus,
        carry: PyTree,
        before: _Bars,
        share: _Bars,
        error: _Bars,
        old: _Gauge,
    ) -> tuple[_Gauge, Scalar]:
        """The gauge after a step that adds its `share` to the gradient, and its miss."""
        sizes = [
            jnp.maximum(abs(a), abs(b))
            for a, b in zip(before.carry, share.carry, strict=True)
        ]
        peak = list(map(jnp.maximum, old.peak, sizes))
        recent = [
            jnp.maximum(x / 2, size) for x, size in zip(old.recent, sizes, strict=True)
        ]
        size = old.size + self.groups.measure(self._flat(share.inputs))
        own = self.groups.measure(self._flat(error.inputs))
        if (jumps := self._groups_of("jumps")).any():
            # Both sides of a jump add to its derivative in one step, and may cancel.
            nodes = map_nodes(lambda node: abs(node.t), with_floats(carry, recent))
            sides = jnp.stack(jax.tree.leaves(nodes)).sum().astype(size.dtype)
            size += jnp.where(jumps & (own > 0), sides, 0)
        miss = focus.miss(own, size)
        miss = jnp.maximum(
            miss, self._adjoint_miss(focus, carry, error.carry, recent, peak)
        )
        finite = lambda x: jnp.stack(list(map(all_finite, x))).all()
        breaks = finite(before.carry) & ~finite(share.carry)
        errors = error.added_to(old.errors)
        miss = jnp.where(breaks, jnp.inf, miss).astype(focus.rtol.dtype)
        effect = states(with_floats(carry, sizes))[-1] * self._scale(carry)
        return _Gauge(errors, size, peak, recent, jnp.maximum(old.effect, effect)), miss

    def _adjoint_miss(self, focus: Focus, carry: PyTree, *bars: Cotangent) -> Scalar:
        """The error in the state's cotangent beside its recent size, where each entry
        counts as the error allowed in the state. An error that this has not cured
        comes through a small entry, so a `stubborn` sweep judges each alone."""
        equation, worst = self.problem.equation, jnp.zeros_like(focus.rtol)
        scale = self._scale(carry)
        for parts in zip(*(states(with_floats(carry, x)) for x in bars), strict=True):
            error, recent, peak = map(abs, parts)
            allowed, weights = (
                focus.rtol * recent + equation.eps * peak,
                scale / scale.max(),
            )
            together = finite_part(dot(error, weights) / dot(allowed, weights))
            alone = jnp.where(focus.stubborn, finite_part(error / allowed).max(), 0)
            worst = jnp.maximum(worst, jnp.maximum(together, alone))
        return worst

    def _report(
        self,
        focus: Focus,
        gradient: Cotangent,
        carry_bar: Cotangent,
        gauge: _Gauge,
        pull_start: Callable,
    ) -> Report:
        """An input of the start has no shares to add up. Its size is the recent one of
        its cotangent, which may be passing through zero."""
        stacked = jax.tree.map(
            lambda *x: jnp.stack(x), carry_bar, gauge.errors.carry, gauge.recent
        )
        (pulled,) = jax.lax.map(pull_start, stacked)
        share, error, recent = (take(pulled, k) for k in range(3))
        gradient = list(map(jnp.add, gradient, share))
        measure = lambda x: self.groups.measure(self._flat(x))
        error = measure(list(map(jnp.add, gauge.errors.inputs, error)))
        recent, whole = finite_part(measure(recent)), measure(gradient)
        size = jnp.maximum(gauge.size + recent, whole)
        size = jnp.where(size > 0, self.groups.beyond_chance(size, finite_part(error)), 0)
        # An input may be less precise than the state.
        eps = measure([jnp.full_like(x, jnp.finfo(x.dtype).eps) for x in gradient])
        # Tolerances are local: each of the value's steps may add its error. That is a
        # root mean square, of which one entry of the state may have the whole.
        entries = max(self.problem.equation.groups(self.problem.y0).sizes)
        steps, crowd = focus.steps.astype(size.dtype), min(entries**0.5, SLACK)
        tolerated = (steps * crowd + SLACK) * size
        if self.problem.equation.diffusion is not None:
            # Random errors add up as a square root, which random shares hold already.
            tolerated = size + (steps**0.5 * crowd + SLACK) * jnp.maximum(recent, whole)
        # An entry to which no step adds anything has only the estimate's own rounding.
        error = jnp.where(size > 0, finite_part(error), 0)
        allowed = focus.rtol * tolerated + JITTER * eps * size
        return Report(gradient, error, allowed, size, self._flat(gradient))


def _unless_lost(error: Array, bar: Array, noise: Array) -> Array:
    """An error is lost only with its cotangent, since it may cancel another."""
    return jnp.where(abs(bar) + abs(error) > noise, error, 0)


def _shaken(bar: Array, noise: Array) -> Array:
    """For a rehearsal, which shows what `noise` does to all that a faded `bar` feeds."""
    faded = abs(bar) * jnp.finfo(bar.dtype).eps ** 0.5 < noise
    return jnp.where(faded, bar + noise / SLACK, bar)


def _above(x: Array, noise: Array) -> Array:
    return jnp.where(abs(x) > noise, x, 0)


def _pull_twice(
    pull: Callable,
    focus: Focus,
    bars: _Bars,
    own: Cotangent,
    earlier: Cotangent,
    noise: list[Vector],
    rows: int,
) -> tuple[_Bars, _Bars]:
    """A step's share of the gradient, from the cotangents of its `own` results, and of
    the gradient's error, which takes in the `earlier` ones unless it is locating. A
    state's cotangent weighs none of the step's `rows` of errors while below its
    `noise`."""
    earlier = [jnp.where(focus.locating, 0, x) for x in earlier]

    def trip(old: tuple) -> tuple:
        inputs_bar, carry_bar, weights, reading_bar = pull(old[1])
        weights = map(_above, weights, [x[None] for x in noise])
        found = _Bars(inputs_bar, carry_bar, reading_bar)
        return old[0] - 1, [*earlier, *weights], old[3], found

    no_weights = [rows_like(x, rows) for x in noise]
    twice = unvmap_any(~focus.rehearsing)
    start = 1 + jnp.int32(twice), [*own, *no_weights], _zeros(bars), _zeros(bars)
    *_, first, last = short_loop(2, lambda state: state[0] > 0, trip, start)
    return select(twice, first, last), jax.tree.map(finite_part, last)


def _vjp(fn: Callable, *args: PyTree) -> tuple[PyTree, Callable]:
    """`jax.vjp` where a cotangent is a list, with an entry for each float leaf."""

    def on_floats(*leaves: list[Array]) -> tuple[list[Array], PyTree]:
        out = fn(*map(with_floats, args, leaves))
        return floats(out), out

    _, pull, out = jax.vjp(on_floats, *map(floats, args), has_aux=True)
    return out, pull


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)
