"""Complementarity between a function and bounds, posed as a root."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from .._core.vectors import Scalar, Vector, nonzero_or_one
from .._linear.probes import row_norms
from .bounds import Held
from .claims import EXPLAINED
from .problem import Problem


class Complementarity(Problem):
    """Each `fn(y)` is zero, or presses `y` against a bound.

    Attributes:
        weights: Turn each equation into the units of its unknown.
        smoothing: If positive, each distance to a bound times its multiplier.
        held: Once it is solved, the entries that the bounds hold.
        exact: With `smoothing`, the value that is to be returned.
    """

    weights: Vector | None = None
    smoothing: Scalar | None = None
    held: Held | None = None
    exact: Vector | None = None
    name = "complementarity"

    def weighted(self, y: Vector) -> "Complementarity":
        """Itself, with the `weights` that the Jacobian at `y` suggests."""
        sizes = jnp.broadcast_to(self.accuracy.at(y).size, y.shape)
        values, jacobian = jax.linearize(lambda y: self.fn(y)[0], y)
        norms = row_norms(jacobian, sizes)
        norms = jnp.where((norms > 0) & (norms < jnp.inf), norms, jnp.abs(values))
        return replace(self, weights=sizes / jnp.where(norms > 0, norms, 1))

    def solved(self, y: Vector, noise: Vector | None = None) -> "Complementarity":
        """Itself, with the active set at `y`. A bound is inactive unless it presses by
        more than rounding explains, its own or the `noise` that it leaves in `y`."""
        box: Any = self.box
        margin, force = self.accuracy.at(y).accept_tol, self.weights * self.fn(y)[0]
        rounding = 32 * self.layout.eps * self.accuracy.at(y).size
        if noise is not None:
            _, change = jax.jvp(lambda y: self.fn(y)[0], (y,), (noise,))
            rounding = jnp.fmax(rounding, EXPLAINED * jnp.abs(self.weights * change))
        pressing = jnp.abs(force) > jnp.maximum(
            rounding, jnp.abs(box.clip(y - force) - y)
        )
        if self.smoothing is not None:
            pressing &= self.smoothing == 0
        return replace(
            self, held=box.holds(y, jnp.where(pressing, force, 0), 16 * margin)
        )

    def own_form(self, y: Vector) -> "Complementarity":
        # The smooth form takes a small force for a small error, even if it pulls away.
        return self.solved(y)

    def residual(self, y: Vector) -> Vector:
        box, k = self.box, self.smoothing
        if box is None:
            return self.fn(y)[0]
        if self.held is None:
            return self._reformulated(y)
        values = self.fn(placed := box.snap(y, self.held))[0]
        if k is not None:
            for bound in (box.lower, box.upper):
                inside = jnp.isfinite(bound) & self.held.free & (k > 0)
                values += jnp.where(inside, k / jnp.where(inside, bound - placed, 1), 0)
        return jnp.where(self.held.free, values, y - jax.lax.stop_gradient(placed))

    def on_bounds(self, y: Vector) -> Vector:
        y = self.box.snap(y, self.held)  # type: ignore[union-attr, arg-type]
        return y if self.exact is None else self.exact + (y - jax.lax.stop_gradient(y))

    def _reformulated(self, y: Vector) -> Vector:
        """Each bound gives a function that is zero just where the condition holds. The
        two have one sign, so a mean of them is too. It favours the nearer bound."""
        box: Any = self.box
        inside, (low, high) = box.clip(y), map(jnp.isfinite, (box.lower, box.upper))
        force = self.weights * self.fn(inside)[0]
        below = jnp.where(low, inside - jnp.where(low, box.lower, 0), 0)
        above = jnp.where(high, jnp.where(high, box.upper, 0) - inside, 0)
        k = 0 if self.smoothing is None else self.weights * self.smoothing  # type: ignore[operator]
        pressure = lambda room: jnp.where(room > 0, k / nonzero_or_one(room), 0)
        lower = _fischer_burmeister(below, force + pressure(above), k)
        upper = -_fischer_burmeister(above, pressure(below) - force, k)
        share = jnp.where(
            low & high, below / nonzero_or_one(below + above), high.astype(y.dtype)
        )
        mean = jnp.where(low | high, (1 - share) * lower + share * upper, force)
        return jnp.where(box.lower == box.upper, y - box.lower, mean + (y - inside))


def _fischer_burmeister(a: Vector, b: Vector, k: Any) -> Vector:
    """Zero just where `a` and `b` are not negative and their product is `k` (Fischer,
    1992; Kanzow, 1996)."""
    unit = jax.lax.stop_gradient(nonzero_or_one(jnp.abs(a) + jnp.abs(b) + jnp.sqrt(k)))
    a, b, k = a / unit, b / unit, k / unit / unit
    square = a * a + b * b + 2 * k
    root = jnp.where(square > 0, jnp.sqrt(nonzero_or_one(square)), 0)
    # The second form cancels where the sum is positive.
    positive = a + b > 0
    quotient = 2 * (a * b - k) / jnp.where(positive, a + b + root, 1)
    return unit * jnp.where(positive, quotient, a + b - root)
