"""The solution near one time, with the derivatives that its equation gives it there.

An interpolant loses about two digits with each derivative in time. The field loses none,
except in a stiff entry, where it multiplies the state's error by the fast rate.
"""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._compile.trees import stop_gradient, when
from .._core.vectors import Flag, Scalar, Vector
from .equation import Equation, finite_part

Path = Callable[[Scalar], Vector]


class Taylor(eqx.Module):
    """The state and its first few `derivatives` at the time `origin`."""

    origin: Scalar
    derivatives: tuple[Vector, ...]

    def __call__(self, t: Scalar) -> Vector:
        y, *rest = self.derivatives
        dt = (t - self.origin).astype(y.dtype)
        return sum((x * dt**k / math.factorial(k) for k, x in enumerate(rest, 1)), y)

    def then(self, derivative: Vector) -> "Taylor":
        return Taylor(self.origin, (*self.derivatives, derivative))

    def forcing(self, equation: Equation) -> Vector:
        """The mass times the next derivative, by the `equation`."""
        field = lambda t: equation.field(t, self(t))
        return in_time(field, len(self.derivatives) - 1, self.origin)


def from_state(equation: Equation, t: Scalar, y: Vector, order: int) -> Taylor:
    return _series(Taylor(t, (y,)), order, Taylor.forcing, equation)


def from_implicit_step(
    equation: Equation, along: Path, t: Scalar, order: int, shift: Scalar, stiff: Flag
) -> Taylor:
    """At a time in a step that has the interpolant `along`, and is implicit if `stiff`.

    Each derivative starts as the interpolant's. Its defect in the equation corrects the
    slow modes, and its defect in the equation's derivative corrects the fast ones, as in
    a DAE. `inv(mass - shift * J)` tells the two apart.
    """

    def following(series: Taylor, equation: Equation) -> Vector:
        k, mass = len(series.derivatives), equation.mass_product
        forcing = series.forcing(equation)

        def corrected() -> Vector:
            matrix = equation.factorise(t, series.derivatives[0], shift)
            solve = lambda defect: finite_part(matrix.solve(defect))
            own = in_time(along, k, t)
            new = own + solve(forcing - mass(own))
            # A slow entry keeps the field's own digits, so a thin band's edges cancel.
            slow = (abs(forcing - new) <= abs(own - new) / 2) & (equation.mass is None)
            defect = series.then(new).forcing(equation) - mass(in_time(along, k + 1, t))
            change = shift * solve(defect)
            return jnp.where(slow, forcing, new + change - solve(mass(change)))

        return when(stiff, corrected, forcing)

    return _series(Taylor(t, (along(t),)), order, following, equation)


def _series(
    series: Taylor, order: int, following: Callable, equation: Equation
) -> Taylor:
    """For derivatives up to this `order`, which need none of its last term."""
    for _ in range(order - 1):
        series = series.then(following(series, equation))
    return series.then(stop_gradient(following(*stop_gradient((series, equation)))))


def in_time(fn: Callable, order: int, t: Any) -> Any:
    """A derivative of `fn`. Given many times, each row of `fn` depends on one."""
    if not order:
        return fn(t)
    return jax.jvp(lambda t: in_time(fn, order - 1, t), (t,), (jnp.ones_like(t),))[1]
