"""From the steps to what a solve returns."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._functions import compile_or
from .._nonlinear import root_find
from .._state import HORIZON, never_crossed
from .adaptive import adaptive_steps
from .field import FlatField, Step
from .grid import grid_for, grid_steps
from .scan import recorded, scanned


def on_grid(
    field: FlatField,
    t: Tensor,
    method: str,
    options: dict[str, Any],
    compiled: bool | None,
) -> Any:
    """The states at `t`, by a fixed-grid method."""
    _check_sorted(t)
    grid = grid_for(field, t, options)

    def in_jax() -> Callable[[], Any]:
        recording = recorded(field, t)
        return lambda: scanned(field, recording, t, grid, method, options)

    def in_torch() -> Callable[[], Any]:
        states = _states_at(field, t, grid_steps(field, grid, method, options))
        return lambda: states

    return compile_or(in_jax, in_torch, compiled, field.func)()


def steered(
    field: FlatField,
    t: Tensor,
    event_fn: Any,
    rtol: Any,
    atol: Any,
    options: dict[str, Any],
) -> Any:
    """The states at `t`, or the event's time and states, by adaptive steps in Torch."""
    _check_sorted(t)
    if event_fn is None:
        return _states_at(field, t, adaptive_steps(field, t, rtol, atol, options))
    span = torch.stack([t[0], HORIZON * (t[1] - t[0]).detach().sign()])
    return _until_event(
        field, t[0], event_fn, adaptive_steps(field, span, rtol, atol, options)
    )


def _check_sorted(t: Tensor) -> None:
    if not ((t.diff() >= 0).all() or (t.diff() <= 0).all()):
        raise ValueError("`t` must be sorted, increasing or decreasing, with no NaN.")


def _states_at(field: FlatField, t: Tensor, steps: Iterable[Step]) -> Any:
    sign = -1 if t[-1] < t[0] else 1
    wanted = (sign * t).tolist()
    states = [field.ravel(field.y0)] * wanted.count(wanted[0])
    for step in steps:
        reached = sign * step.end.item()
        while len(states) < len(wanted) and wanted[len(states)] <= reached:
            if wanted[len(states)] == reached:
                states.append(step.y)
            else:
                theta = (t[len(states)] - step.start) / (step.end - step.start)
                states.append(step.within(theta))
    return field.unravel(torch.stack(states))


def _until_event(
    field: FlatField, t0: Tensor, event_fn: Callable[..., Tensor], steps: Iterable[Step]
) -> tuple[Tensor, Any]:
    """When an entry of `event_fn` first crosses zero, and the states at `t0` and then."""
    y0 = field.ravel(field.y0)
    values = lambda t, y: event_fn(t.to(t0.dtype), field.unravel(y)).reshape(-1)
    signs = values(t0, y0).detach().sign()
    for step in steps:
        before, signs = signs, values(step.end, step.y).detach().sign()
        if (crossed := (before != 0) & (signs != before)).any():
            break
    else:
        never_crossed()
    time = lambda theta: step.start + theta * (step.end - step.start)
    height = lambda at, _: (before * values(time(at), step.within(at)))[crossed].min()
    middle = torch.tensor(0.5).to(y0.real)
    theta = root_find(height, middle, bounds=(0.0, 1.0), compiled=False).value
    return time(theta).to(t0.dtype), field.unravel(torch.stack([y0, step.within(theta)]))
