"""What a solve returns, from its steps."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._nonlinear import root_find
from .field import FlatField, Step


def states_at(field: FlatField, t: Tensor, steps: Iterable[Step]) -> Any:
    """The states at the times `t`."""
    if not ((t.diff() >= 0).all() or (t.diff() <= 0).all()):
        raise ValueError("`t` must be sorted, increasing or decreasing, with no NaN.")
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


def until_event(
    field: FlatField, t0: Tensor, event_fn: Callable[..., Tensor], steps: Iterable[Step]
) -> tuple[Tensor, Any] | None:
    """When an entry of `event_fn` first crosses zero, and the states at `t0` and then."""
    y0 = field.ravel(field.y0)
    values = lambda t, y: event_fn(t.to(t0.dtype), field.unravel(y)).reshape(-1)
    signs = values(t0, y0).detach().sign()
    for step in steps:
        before, signs = signs, values(step.end, step.y).detach().sign()
        if (crossed := (before != 0) & (signs != before)).any():
            break
    else:
        return None
    time = lambda theta: step.start + theta * (step.end - step.start)
    height = lambda at, _: (before * values(time(at), step.within(at)))[crossed].min()
    middle = torch.tensor(0.5).to(y0.real)
    theta = root_find(height, middle, bounds=(0.0, 1.0), compiled=False).value
    return time(theta).to(t0.dtype), field.unravel(torch.stack([y0, step.within(theta)]))
