"""Steps on torchdiffeq's fixed grids."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .field import FlatField, Step
from .formulas import FORMULAS, chord, hermite, is_cubic


def grid_steps(
    field: FlatField, grid: Tensor, method: str, options: dict[str, Any]
) -> Iterator[Step]:
    """The steps along `grid`."""
    cubic, y = is_cubic(options), field.ravel(field.y0)

    def advance(start: Tensor, end: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        rate = field.between(start, end) if options.get("perturb") else field
        slope = rate(start, y)
        change = FORMULAS[method](rate, start, y, end - start, slope)
        return (y + change).to(y.dtype), slope

    def curve(start: Tensor, end: Tensor, y: Tensor, y1: Tensor, k: Any, at: Any) -> Any:
        if not cubic:
            return chord(y, y1 - y, at)
        return hermite(y, y1 - y, (end - start) * k, (end - start) * field(end, y1), at)

    times = grid.unbind()
    for start, end in zip(times, times[1:], strict=False):
        field.report("step", start, y, end - start)
        y1, slope = field.run(advance, start, end, y)
        step = Step(start, end, y1, functools.partial(curve, start, end, y, y1, slope))
        field.report_backward(("step",), step)
        yield step
        y = y1


def grid_for(field: FlatField, t: Tensor, options: dict[str, Any]) -> Tensor:
    """The times at which the steps end, from the first of `t` to the last."""
    if "step_size" in options and "grid_constructor" in options:
        raise ValueError("Give `step_size` or `grid_constructor`, but not both.")
    if "step_size" in options:
        return _uniform_grid(t, options["step_size"])
    if "grid_constructor" not in options:
        return t
    grid = options["grid_constructor"](field.func, field.y0, t)
    if grid[0].item() != t[0].item() or grid[-1].item() != t[-1].item():
        raise ValueError("The grid from `grid_constructor` must run from t[0] to t[-1].")
    return grid


def _uniform_grid(t: Tensor, step_size: Any) -> Tensor:
    """Steps of `step_size` from `t[0]`, and a last one that ends at `t[-1]`."""
    if not step_size > 0:
        raise ValueError(f"`step_size` must be positive, but is {step_size}.")
    span = t[-1] - t[0]
    n_points = int(torch.ceil(span.abs() / step_size + 1))
    counts = torch.arange(n_points - 1, dtype=t.dtype, device=t.device)
    return torch.cat([t[0] + counts * step_size * span.sign().detach(), t[-1:]])
