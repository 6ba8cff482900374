"""How close to a solution is close enough, in whatever units the unknowns have."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.layout import Layout
from .._core.tolerance import Tolerance
from .._core.vectors import Flag, Scalar, Vector, max_norm, max_ratio

# Relative errors, for float64 and float32, that noise in `fn` may force upon a solve.
_NOISE = {"float64": 1e-5, "float32": 3e-3}
# A longer array is taken for a field, whose entries pass through zero and so are
# measured against the largest of them.
_MAX_ENTRYWISE = 256
# A solver takes an entry for zero only this far below the precision of its guess.
_ZERO = 1e-15


class Accuracy(eqx.Module):
    """The errors allowed in each unknown.

    Unless the user gives `atol`, it follows the sizes of the guess and the iterate. A
    size or an error that every unknown shares, as in one field, may be a scalar.

    Attributes:
        tolerance: The solver's `rtol` and `atol`.
        guess: The magnitude of `y0`.
        zero: An entry this small beside its guess is measured against that size
            instead of its own. `None` if the user gave `atol`.
    """

    tolerance: Tolerance
    guess: Scalar | Vector
    layout: Layout = eqx.field(static=True)
    zero: float | None = eqx.field(static=True)

    @classmethod
    def of(
        cls, solver: Any, layout: Layout, y0: Vector, rtols: dict[str, float], zero: float
    ) -> "Accuracy":
        defaults = {name: (rtol, 0.0) for name, rtol in rtols.items()}
        tolerance = Tolerance.of(solver, layout, defaults)
        guess = _magnitude(jax.lax.stop_gradient(y0), layout)
        return cls(tolerance, guess, layout, zero if solver.atol is None else None)

    @property
    def noise_level(self) -> float:
        return _NOISE[self.layout.precision]

    def size(self, y: Vector) -> Vector:
        """A typical size for each unknown, which is never zero."""
        size = jnp.maximum(_magnitude(y, self.layout), self._reference(y))
        return jnp.where(size == 0, 1, size)

    def own_size(self, y: Vector) -> Vector:
        """As `size`, but the guess counts only for an unknown that is taken for zero."""
        magnitude = _magnitude(y, self.layout)
        negligible = self.allowed(y) if self.zero == 1 else self.aim(y)
        return jnp.where(magnitude <= negligible, self.size(y), magnitude)

    def aim(self, y: Vector) -> Vector:
        """The error at which a solver should stop."""
        if self.zero is None:
            return self.tolerance.scale(y)
        floor = _ZERO * jnp.minimum(self._reference(y), 1)
        return self.tolerance.scale(_magnitude(y, self.layout) + floor)

    def allowed(self, y: Vector) -> Vector:
        """The error at which an answer is accepted. It differs from `aim` near zero."""
        if self.zero is None:
            return self.tolerance.scale(y)
        return self.tolerance.scale(
            _magnitude(y, self.layout) + self.zero * self._reference(y)
        )

    def noisy(self, y: Vector) -> Vector:
        """The error that is accepted when noise keeps the solver from doing better."""
        rounding = 100 * self.layout.eps * jnp.maximum(max_norm(y), 1)
        # A guess of rounding errors, left by an earlier solve, says nothing of the units.
        rounding = jnp.where(self.guess < rounding, rounding, 0)
        return self.allowed(y) + self.noise_level * self.size(y) + rounding

    def within_noise(self, y: Vector, error: Vector) -> Flag:
        """Whether noise could account for `error`. It cannot if that is NaN."""
        return max_ratio(error, self.noisy(y)) <= 1

    def blur(self, objective: Scalar) -> Scalar:
        """The change in an objective that noise may hide."""
        return self.noise_level**1.5 * jnp.abs(objective)

    def excess(self, y: Vector, error: Vector) -> Scalar:
        """The largest relative error among the unknowns that miss their aim, or zero."""
        aim = self.aim(y)
        missed = ~((jnp.abs(error) if aim.ndim else max_norm(error)) <= aim)
        if missed.ndim:
            return max_norm(jnp.where(missed, error / self.size(y), 0))
        return jnp.where(missed, max_ratio(error, self.size(y)), 0)

    def _reference(self, y: Vector) -> Vector:
        # A guess that is far too large must not loosen the tolerance.
        largest = max_norm(y)
        capped = jnp.minimum(self.guess, jnp.maximum(largest, 1))
        others = jnp.maximum(largest, jnp.minimum(max_norm(self.guess), 1))
        return jnp.where(self.guess == 0, others, capped)


def _magnitude(y: Vector, layout: Layout) -> Scalar | Vector:
    sizes = layout.sizes
    if max(sizes) <= _MAX_ENTRYWISE:
        return jnp.abs(y)
    if len(sizes) == 1:
        return max_norm(y)
    parts = [
        jnp.abs(x) if x.size <= _MAX_ENTRYWISE else jnp.full_like(x, max_norm(x))
        for x in jnp.split(y, np.cumsum(sizes)[:-1])
    ]
    return jnp.concatenate(parts)
