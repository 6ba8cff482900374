"""The explicit methods that torchdiffeq runs on a fixed grid.

Each formula gives the change in `y`, from the field `f` and the slope `k1 = f(t, y)`. It
serves tensors and JAX arrays alike.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

import implicit_ad as iad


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


def is_cubic(options: dict[str, Any]) -> bool:
    if (interp := options.get("interp", "linear")) not in ("linear", "cubic"):
        raise ValueError(f'`interp` must be "linear" or "cubic", but is {interp!r}.')
    return interp == "cubic"


def chord(y: Any, change: Any, theta: Any) -> Any:
    return y + theta * change


def hermite(y: Any, change: Any, first: Any, last: Any, theta: Any) -> Any:
    """The cubic whose slopes in `theta` are `first` and `last` at its ends."""
    bend = (1 - theta) * (first - change) + theta * (change - last)
    return chord(y, change, theta) + theta * (1 - theta) * bend


def between(f: Any, start: Any, end: Any, dtype: Any) -> Any:
    """A JAX field, at times held strictly inside a step, for a jump at either end."""
    a, b = (jax.lax.stop_gradient(x).astype(dtype) for x in (start, end))
    a, b = jnp.nextafter(a, b), jnp.nextafter(b, a)

    def inside(t: Any, y: Any) -> Any:
        exact = jax.lax.stop_gradient(t)
        return f(jnp.clip(exact, jnp.minimum(a, b), jnp.maximum(a, b)) + (t - exact), y)

    return inside


class FixedStepper(iad.AbstractStepper):
    """The same formulas in our loop, which can locate an event."""

    method: str = "euler"
    cubic: bool = False
    perturb: bool = False
    order: ClassVar[int] = 1  # only an adaptive controller reads it

    def step(self, equation: Any, t: Any, y: Any, dt: Any, state: Any) -> iad.Step:
        h, f = dt.astype(y.dtype), equation.field
        f = between(f, t, t + h, y.dtype) if self.perturb else f
        slope = f(t, y)
        change = FORMULAS[self.method](f, t, y, h, slope)
        curve = Partial(chord, y, change)
        if self.cubic:
            last = equation.field(t + h, y + change)
            curve = Partial(hermite, y, change, h * slope, h * last)
        return iad.Step(y + change, None, curve)
