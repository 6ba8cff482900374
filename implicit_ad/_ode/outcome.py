"""From a trajectory to the `Solution` that the user sees."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from .._compile.trees import stop_gradient
from .._core.layout import Layout
from .._core.results import Code, Result
from .._core.solution import EventEnd, EventRecord, Label, Solution
from .events import EventLog
from .loop import Tally, Trajectory
from .problem import Problem
from .segment import DenseOutput


def to_solution(problem: Problem, run: Trajectory, layout: Layout) -> Solution:
    tally, last = run.tally, run.last
    event, dense = None, None
    records = () if last.log is None else _records(last.log, layout)
    if last.log is not None:
        ended = lambda x: jnp.where(tally.ended_by >= 0, x, jnp.nan)
        event = EventEnd(ended(last.t), layout.unflatten(ended(last.y)), tally.ended_by)
    if run.segments is not None:
        # A last step that only starts after a reset at the end goes beyond it.
        end = jnp.where(problem.before(problem.ts[-1], last.t), problem.ts[-1], last.t)
        direction = stop_gradient(problem.direction)
        dense = DenseOutput(run.segments, tally.steps, end, direction, layout)
    return Solution(
        value=layout.unflatten(_first(tally.reached, run.ys)),
        ok=tally.code == Code.success,
        result=Result(tally.code),
        stats=statistics(problem, tally),
        event=event,
        records=records,
        step_ts=None if dense is None else dense.step_ts,
        _dense=dense,
    )


def statistics(problem: Problem, tally: Tally) -> dict[str, Any]:
    backend = problem.equation.backend
    return {
        "steps": tally.steps,
        "rejected_steps": tally.attempts - tally.steps,
        "evaluations": tally.evaluations,
        "factorisations": tally.factorisations,
        "linear_solver": Label("none" if backend is None else backend.name),
    }


def _records(log: EventLog, layout: Layout) -> tuple[EventRecord, ...]:
    return tuple(
        EventRecord(_first(count, ts), layout.unflatten(_first(count, ys)), count)
        for count, ts, ys in zip(log.counts, log.ts, log.ys, strict=True)
    )


def _first(count: Array, rows: Array) -> Array:
    """The first `count` rows, and NaN for the rest.

    The NaN is added, not selected, so that an unmasked use of it still has a cotangent.
    """
    filled = jnp.arange(len(rows), dtype=jnp.int32) < count
    padding = jnp.where(filled, 0, jnp.nan).astype(rows.dtype)
    return rows + padding.reshape(-1, *(1,) * (rows.ndim - 1))
