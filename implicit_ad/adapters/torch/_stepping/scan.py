"""The steps of a fixed grid as one compiled loop, for a field that can be recorded."""

from typing import Any

import jax
import jax.numpy as jnp
from torch import Tensor

from .._call import Export
from .._functions import solve
from .._recorder import Recording, Unrecordable, record
from .._state import padded
from .field import FlatField
from .formulas import FORMULAS, between, chord, hermite, is_cubic


def recorded(field: FlatField, t: Tensor) -> Recording:
    """The field, unless each evaluation must be a call of its own."""
    if field.is_watched():
        raise Unrecordable("has step callbacks")
    y0 = field.ravel(field.y0)
    recording = record(field, (t[0].to(y0.dtype.to_real()), y0))
    if recording.draw.is_of_any():
        recording.draw.rewind()
        raise Unrecordable("draws random numbers, which a fixed grid does at each stage")
    return recording


def scanned(
    field: FlatField,
    recording: Recording,
    t: Tensor,
    grid: Tensor,
    method: str,
    options: dict[str, Any],
) -> Any:
    """The states at the times `t`, from steps along `grid`."""
    flags = is_cubic(options), "perturb" in options, field.recompute
    y0, times = field.ravel(field.y0), padded(t)
    outputs = None if grid is t else times
    states = solve(_SCAN, recording, y0, padded(grid), outputs, method, *flags)
    return field.unravel(states[: len(t)])


def _scan(
    f: Any,
    y0: Any,
    grid: Any,
    t: Any,
    method: str,
    cubic: bool,
    perturb: bool,
    recompute: bool,
) -> Any:
    cubic = cubic and t is not None

    def advance(y: Any, start: Any, end: Any) -> tuple:
        rate = between(f, start, end, y.real.dtype) if perturb else f
        slope, h = rate(start, y), (end - start).astype(y.real.dtype)
        y1 = y + FORMULAS[method](rate, start, y, h, slope)
        return (y1, h * slope, h * f(end, y1)) if cubic else (y1,)

    def step(y: Any, ends: Any) -> tuple:
        skip = lambda y, *_: (y, 0 * y, 0 * y) if cubic else (y,)
        results = jax.lax.cond(ends[0] != ends[1], advance, skip, y, *ends)
        return results[0], results

    body = jax.checkpoint(step, prevent_cse=False) if recompute else step
    ys, *slopes = jax.lax.scan(body, y0, (grid[:-1], grid[1:]))[1]
    ys = jnp.concatenate([y0[None], ys])
    if t is None or len(grid) == 1:
        return ys if t is None else jnp.broadcast_to(y0, (len(t), len(y0)))
    sign = jnp.where(grid[-1] < grid[0], -1, 1)
    i = jnp.searchsorted(sign * grid, sign * t)
    reached, before = grid[i] == t, jnp.maximum(i - 1, 0)
    theta = (t - grid[before]) / jnp.where(reached, 1, grid[i] - grid[before])
    curve: Any = hermite if cubic else chord
    parts = ys[before], ys[i] - ys[before], *(k[before] for k in slopes)
    inside = curve(*parts, theta[:, None].astype(y0.real.dtype))
    return jnp.where(reached[:, None], ys[i], inside)


_SCAN = Export(_scan)
