"""Explicit methods on a fixed grid, with the formulas and the grid of torchdiffeq.

With no step size to choose and no equation to solve, the steps are a few Torch
operations, so they run in Torch and its autograd differentiates them.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import torch
from torch import Tensor

import implicit_ad as iad

# Each formula gives the change in `y`, from the field `f` and the slope `k1 = f(t, y)`.
# They serve tensors and JAX arrays alike.


def _euler(f: Any, t: Any, y: Any, h: Any, k1: Any) -> Any:
    return h * k1


def _midpoint(f: Any, t: Any, y: Any, h: Any, k1: Any) -> Any:
    return h * f(t + h / 2, y + h / 2 * k1)


def _heun2(f: Any, t: Any, y: Any, h: Any, k1: Any) -> Any:
    return h * (k1 + f(t + h, y + h * k1)) / 2


def _heun3(f: Any, t: Any, y: Any, h: Any, k1: Any) -> Any:
    k2 = f(t + h / 3, y + h / 3 * k1)
    k3 = f(t + 2 * h / 3, y + 2 * h / 3 * k2)
    return h * (k1 + 3 * k3) / 4


def _three_eighths(f: Any, t: Any, y: Any, h: Any, k1: Any) -> Any:
    k2 = f(t + h / 3, y + h / 3 * k1)
    k3 = f(t + 2 * h / 3, y + h * (k2 - k1 / 3))
    k4 = f(t + h, y + h * (k1 - k2 + k3))
    return h * (k1 + 3 * (k2 + k3) + k4) / 8


FORMULAS = {
    "euler": _euler,
    "midpoint": _midpoint,
    "heun2": _heun2,
    "heun3": _heun3,
    "rk4": _three_eighths,  # Kutta's 3/8 rule, and not the classical method
}


def uniform_grid(t: Tensor, step_size: Any) -> Tensor:
    """Steps of `step_size` from `t[0]`, and a last one that ends at `t[-1]`."""
    if not step_size > 0:
        raise ValueError(f"`step_size` must be positive, but is {step_size}.")
    span = t[-1] - t[0]
    n_points = int(torch.ceil(span.abs() / step_size + 1))
    counts = torch.arange(n_points - 1, dtype=t.dtype, device=t.device)
    return torch.cat([t[0] + counts * step_size * span.sign().detach(), t[-1:]])


def integrate(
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


class FixedStepper(iad.AbstractStepper):
    """The same formulas in our loop, which can locate an event."""

    method: str = "euler"
    order: ClassVar[int] = 1  # only an adaptive controller reads it

    def step(self, equation: Any, t: Any, y: Any, dt: Any, state: Any) -> iad.Step:
        h = dt.astype(y.dtype)
        change = FORMULAS[self.method](equation.field, t, y, h, equation.field(t, y))
        return iad.Step(y + change, None, jax.tree_util.Partial(_chord, y, change))


def _chord(y: Any, change: Any, theta: Any) -> Any:
    return y + theta * change
