"""Our own ODE solves, of functions written in Torch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import implicit_ad as iad

from ._call import Export
from ._functions import Function, prepare, solve
from ._methods import refuse_others
from ._state import HORIZON, like_state, never_crossed, padded, real_dtype

_FIRST_STEP = 1e-6


def in_jax(
    func: Callable[..., Any],
    y0: Any,
    t: Tensor,
    event_fn: Callable[..., Any] | None,
    compiled: bool | None,
    events: Any = (),
    args: Any = None,
    **options: Any,
) -> Any:
    """What the adapter's `odeint` returns. `options` are those of `iad.odeint`."""
    start = torch.as_tensor(options.get("t0", t[0])).to(t.device, real_dtype(y0))
    field = prepare(func, (start, y0), like_state, compiled)

    def crossing(fn: Any, source: str = "", *index: Tensor) -> Function:
        finish = lambda y, *xs: like_state(y, xs[-2], xs[-1], source) if source else y
        return prepare(fn, (*index, start, y0), finish, compiled, (args,))

    if options.get("on_jump") is not None:
        first = torch.zeros((), dtype=torch.int32, device=t.device)
        options["on_jump"] = crossing(options["on_jump"], "`on_jump`", first)
    if options.get("save") is not None:
        refuse_others(["save"] * (event_fn is not None), (), "A solve with `event_fn`")
        options["save"] = crossing(options["save"])
    events = [
        dataclasses.replace(
            event,
            condition=crossing(event.condition),
            reset=event.reset and crossing(event.reset, "An event's `reset`"),
        )
        for event in ([events] if isinstance(events, iad.Event) else events)
    ]
    # A field compares the time with a jump in its own precision, so the solve must too.
    times = t if options.get("jumps") is not None or t.is_mps else t.double()
    if event_fn is None:
        states = solve(_STATES, field, y0, ts := padded(times), events, **options)
        return states if ts is times else jax.tree.map(lambda y: y[: len(t)], states)
    heights = prepare(event_fn, (start, y0), lambda x, t, y: x.reshape(-1), compiled)
    found, when, states = solve(_UNTIL, field, y0, times, events, heights, **options)
    if options.get("throw", True) and not found:
        never_crossed()
    return when.to(t.dtype), states


def settle(
    func: Any, y0: Any, t: Tensor, args: tuple, compiled: bool | None, options: Any
) -> iad.Solution:
    """The steady state of `func(t, y, *args)`."""
    finish = functools.partial(like_state, source="`field`")
    return solve(_STEADY, prepare(func, (t, y0), finish, compiled, args), y0, **options)


def _taking_args(fn: Any) -> Any:
    return fn and jax.tree_util.Partial(_without_last, fn)


def _without_last(fn: Any, *inputs: Any) -> Any:
    return fn(*inputs[:-1])


def _solution(field: Any, y0: Any, t: Any, events: list, **options: Any) -> iad.Solution:
    events = [
        dataclasses.replace(
            e, condition=_taking_args(e.condition), reset=_taking_args(e.reset)
        )
        for e in events
    ]
    options |= {k: _taking_args(options.get(k)) for k in ("on_jump", "save")}
    return iad.odeint(_taking_args(field), y0, t, events=events, **options)


def _until_event(
    field: Any, y0: Any, t: Any, events: list, heights: Any, **options: Any
) -> tuple[Any, Any, Any]:
    entry = lambda i, t, y: heights(t, y)[i]
    crossings = [
        iad.Event(functools.partial(entry, i)) for i in range(heights.result.size)
    ]
    solver = options["solver"]
    if solver.dt is None and solver.dt0 is None:  # it must not be a share of the horizon
        options["solver"] = dataclasses.replace(solver, dt0=_FIRST_STEP)
    end = jnp.where(t[1] < t[0], -HORIZON, HORIZON).astype(t.dtype)
    solution = _solution(field, y0, jnp.stack([t[0], end]), events + crossings, **options)
    event = solution.event
    assert event is not None
    states = jax.tree.map(lambda ys, y: jnp.stack([ys[0], y]), solution.value, event.y)
    return event.index >= 0, event.t, states


_STATES = Export(lambda *args, **options: _solution(*args, **options).value)
_UNTIL = Export(_until_event)
_STEADY = Export(
    lambda f, y0, **options: iad.steady_state(_taking_args(f), y0, **options)
)
