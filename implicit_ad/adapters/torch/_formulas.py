"""The explicit methods that torchdiffeq runs on a fixed grid.

Each formula gives the change in `y`, from the field `f` and the slope `k1 = f(t, y)`. It
serves tensors and JAX arrays alike.
"""

from typing import Any, ClassVar

import jax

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
