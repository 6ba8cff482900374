"""Integrating on torchdiffeq's fixed grids.

With no step size to choose and no equation to solve, the steps are a few Torch
operations, so they run in Torch and its autograd differentiates them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ._formulas import FORMULAS
from ._methods import refuse_others
from ._state import like_state
from ._trees import split


def on_grid(
    func: Callable[[Tensor, Any], Any],
    y0: Any,
    t: Tensor,
    method: str,
    options: dict[str, Any],
    recompute: bool,
) -> Any:
    """The states at `t`. With `recompute`, the backward pass redoes each step."""
    allowed = ["step_size", "grid_constructor", "interp"]
    refuse_others(options, allowed, f"The method {method!r}")
    if "step_size" in options and "grid_constructor" in options:
        raise ValueError("Give `step_size` or `grid_constructor`, but not both.")
    if (interp := options.get("interp", "linear")) not in ("linear", "cubic"):
        raise ValueError(f'`interp` must be "linear" or "cubic", but is {interp!r}.')
    if not ((t.diff() >= 0).all() or (t.diff() <= 0).all()):
        raise ValueError("`t` must be sorted, increasing or decreasing, with no NaN.")
    grid = t
    if "step_size" in options:
        grid = _uniform_grid(t, options["step_size"])
    elif "grid_constructor" in options:
        grid = options["grid_constructor"](func, y0, t)
    parts, outline = split(y0)

    def ravel(y: Any) -> Tensor:
        if isinstance(y, Tensor):
            return y.reshape(-1)
        return torch.cat([x.reshape(-1) for x in split(y)[0]])

    def unravel(flat: Tensor) -> Any:
        if isinstance(y0, Tensor):
            return flat.reshape(flat.shape[:-1] + y0.shape)
        pieces = flat.split([x.numel() for x in parts], -1)
        return outline.unflatten(map(_restore, pieces, parts))

    def rate(t: Tensor, y: Tensor) -> Tensor:
        state = unravel(y)
        return ravel(like_state(func(t.to(y.dtype.to_real()), state), t, state))

    def step(t: Tensor, y: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        slope = rate(t, y)
        return (y + FORMULAS[method](rate, t, y, h, slope)).to(y.dtype), slope

    if recompute and torch.is_grad_enabled():
        step = functools.partial(checkpoint, step, use_reentrant=False)
    cubic_field = rate if interp == "cubic" else None
    return unravel(_integrate(step, ravel(y0), t, grid, cubic_field))


def _restore(flat: Tensor, like: Tensor) -> Tensor:
    """`flat` in the dtype of `like`, with its last axis in that shape."""
    values = flat if like.is_complex() else flat.real
    return values.reshape(flat.shape[:-1] + like.shape).to(like.dtype)


def _uniform_grid(t: Tensor, step_size: Any) -> Tensor:
    """Steps of `step_size` from `t[0]`, and a last one that ends at `t[-1]`."""
    if not step_size > 0:
        raise ValueError(f"`step_size` must be positive, but is {step_size}.")
    span = t[-1] - t[0]
    n_points = int(torch.ceil(span.abs() / step_size + 1))
    counts = torch.arange(n_points - 1, dtype=t.dtype, device=t.device)
    return torch.cat([t[0] + counts * step_size * span.sign().detach(), t[-1:]])


def _integrate(
    step: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
    y0: Tensor,
    t: Tensor,
    grid: Tensor,
    cubic_field: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    """The states at `t`, interpolated between steps along `grid`.

    `step(t, y, h)` returns the next state and the slope at `y`. Interpolation is linear
    unless `cubic_field` gives the slope at the end of a step.
    """
    sign = -1 if t[-1] < t[0] else 1
    wanted, ends = (sign * t).tolist(), (sign * grid).tolist()
    if ends[0] != wanted[0] or ends[-1] != wanted[-1]:
        raise ValueError("The grid from `grid_constructor` must run from t[0] to t[-1].")
    states = [y0] * wanted.count(wanted[0])
    times, y = grid.unbind(), y0
    for start, end, reached in zip(times, times[1:], ends[1:], strict=False):
        h = end - start
        y_end, slope = step(start, y, h)
        while len(states) < len(wanted) and wanted[len(states)] <= reached:
            if wanted[len(states)] == reached:
                states.append(y_end)
                continue
            theta, change = (t[len(states)] - start) / h, y_end - y
            state = y + theta * change
            if cubic_field is not None:  # Hermite's correction to the chord
                early, late = h * slope - change, change - h * cubic_field(end, y_end)
                state = state + theta * (1 - theta) * ((1 - theta) * early + theta * late)
            states.append(state)
        y = y_end
    return torch.stack(states)
