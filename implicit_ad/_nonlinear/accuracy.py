"""How close to a solution is close enough, in whatever units the unknowns have."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.layout import Layout
from .._core.samples import Samples
from .._core.tolerance import Tolerance
from .._core.vectors import Flag, Mask, Scalar, Vector, maxima
from .._linear.dense import MAX_DENSE

# Relative errors, for float64 and float32, that noise in `fn` may force upon a solve.
_NOISE = {"float64": 1e-5, "float32": 3e-3}
# An array too long for a dense solve is taken for a field, whose entries pass through
# zero and so are measured against the largest. `small_entries.py` sees to tiny ones.
_MAX_ENTRYWISE = MAX_DENSE
# A solver takes an entry for zero only this far below the precision of its guess.
ZERO = 1e-15
# A solution of lower multiplicity than this lies within as many Newton corrections.
REACH = 16
# Newton's method halves the error of such a solution within as many steps. An attempt
# that has gained nothing in that time is given up.
PATIENCE = REACH
# Each step leaves at most this much of the error, at a multiplicity of up to ten.
MIN_RATE = 0.9


class Error(eqx.Module):
    """An error in `y`, where one is the limit of each of the first three measures.

    Attributes:
        stop: Against the tolerance at which a solver should stop.
        accept: Against the one at which an answer is accepted, which is wider near zero.
        noise: Against what noise in `fn` could account for.
        relative: Against the sizes of the unknowns that miss the first.
    """

    stop: Scalar
    accept: Scalar
    noise: Scalar
    relative: Scalar


class Scale(eqx.Module):
    """The sizes and tolerances of the unknowns at one point. None is ever zero.

    Attributes:
        size: How far each may be expected to move.
        own_size: The same, but the guess counts only for one that is taken for zero.
        unit: That on which it is solved for: its own size, or that of its field.
        unit_tol: The tolerance of an unknown as large as its `unit`.
        noise_tol: The error that the noise of an inner solve may force upon it.
        sizeless: Its guess is only the rounding that an earlier solve left.
    """

    size: Vector
    own_size: Vector
    unit: Vector
    stop_tol: Vector
    accept_tol: Vector
    unit_tol: Vector
    noise_tol: Vector
    sizeless: Mask
    eps: float = eqx.field(static=True)
    noise_level: float = eqx.field(static=True)

    def spread(self) -> "Scale":
        """Itself, with a number for each unknown in every attribute."""
        return jax.tree.map(lambda x: jnp.broadcast_to(x, self.own_size.shape), self)

    def judge(self, error: Vector, known: Any = True) -> Error:
        """The measures of `error`, which are infinite unless it is `known`."""
        missed = jnp.where(jnp.abs(error) <= self.stop_tol, 0, error)
        tolerances = self.stop_tol, self.accept_tol, self.noise_tol
        ratios = maxima(*(error / x for x in tolerances), missed / self.size)
        return Error(*(jnp.where(known, x, jnp.inf) for x in ratios))


class Accuracy(eqx.Module):
    """The errors allowed in each unknown.

    Unless the user gives `atol`, it follows the sizes of the guess and the iterate.

    Attributes:
        tolerance: The solver's `rtol` and `atol`.
        guess: The magnitude of `y0`.
        zero: An entry this small beside its guess is accepted by that size instead of its
            own. `None` if the user gave `atol`.
        samples: If there are any, no entry is measured against another sample's.
    """

    tolerance: Tolerance
    guess: Scalar | Vector
    largest_guess: Scalar
    layout: Layout = eqx.field(static=True)
    zero: float | None = eqx.field(static=True)
    samples: Samples | None = eqx.field(static=True)

    @classmethod
    def of(
        cls, solver: Any, layout: Layout, y0: Vector, rtols: dict, samples: Samples | None
    ) -> "Accuracy":
        tolerance = Tolerance.of(solver, layout, {k: (x, 0.0) for k, x in rtols.items()})
        zero = solver._zero if solver.atol is None else None
        guess, largest = _sizes(jax.lax.stop_gradient(y0), layout, samples)
        return cls(tolerance, guess, largest, layout, zero, samples)

    @property
    def noise_level(self) -> float:
        return _NOISE[self.layout.precision]

    @property
    def objective_noise(self) -> float:
        """The relative change that noise may hide (Hager and Zhang, 2005)."""
        return self.noise_level / 10

    @property
    def has_fields(self) -> bool:
        """Whether some entries are solved for on one scale."""
        return max(self.layout.sizes) > _MAX_ENTRYWISE

    def at(self, y: Vector, entrywise: Any = False) -> Scale:
        """If `entrywise`, even a field's entries stop by their own sizes."""
        return self._at(y, jnp.asarray(entrywise))

    @jax.jit
    def _at(self, y: Vector, entrywise: Flag) -> Scale:
        y, eps = jax.lax.stop_gradient(y), self.layout.eps
        (largest,) = maxima(y)
        largest_guess, samples = self.largest_guess, self.samples
        if samples is not None:
            largest, largest_guess = samples.largest(y), samples.largest(self.guess)
        shared = _magnitude(y, largest, self.layout, samples)
        own = jnp.where(jnp.abs(y) < eps * shared, shared, jnp.abs(y))
        # A guess that is far too large must not loosen the tolerance.
        capped = jnp.minimum(self.guess, jnp.maximum(largest, 1))
        others = jnp.maximum(largest, jnp.minimum(largest_guess, 1))
        reference = jnp.where(self.guess == 0, others, capped)
        size = jnp.maximum(shared, reference)
        size = jnp.where(size == 0, 1, size)
        stop = accept = each = self.tolerance.scale(y)
        if self.zero is not None:
            floor = ZERO * jnp.minimum(reference, 1)
            each, stop = (self.tolerance.scale(x + floor) for x in (own, shared))
            stop = jnp.where(entrywise, each, stop) if self.has_fields else stop
            accept = self.tolerance.scale(shared + self.zero * reference)
        # A guess of rounding errors, left by an earlier solve, says nothing of the units.
        rounding = 100 * eps * jnp.maximum(largest, 1)
        sizeless = self.guess < rounding
        noise = accept + self.noise_level * size + jnp.where(sizeless, rounding, 0)
        own = jnp.where(own <= REACH * (accept if self.zero == 1 else each), size, own)
        unit = own
        if self.has_fields:
            unit = jnp.where(entrywise, own, jnp.maximum(own, shared))
        return Scale(
            size=size,
            own_size=own,
            unit=unit,
            stop_tol=stop,
            accept_tol=accept,
            unit_tol=jnp.maximum(accept, self.tolerance.scale(unit)),
            noise_tol=noise,
            sizeless=sizeless,
            eps=eps,
            noise_level=self.noise_level,
        )


@eqx.filter_jit
def _sizes(y0: Vector, layout: Layout, samples: Samples | None) -> tuple[Vector, Scalar]:
    """The magnitude of each entry of a guess, and the largest."""
    (largest,) = maxima(y0)
    own = largest if samples is None else samples.largest(y0)
    return _magnitude(y0, own, layout, samples), largest


def _magnitude(
    y: Vector, largest: Scalar | Vector, layout: Layout, samples: Samples | None
) -> Scalar | Vector:
    if layout.sizes == [y.size] and y.size > _MAX_ENTRYWISE:
        return largest
    magnitude, start, index = jnp.abs(y), 0, jnp.arange(y.size)
    by_sample = None if samples is None else samples.largest_by_leaf(y)
    for size in layout.sizes:
        if size > _MAX_ENTRYWISE:
            inside = (index >= start) & (index < start + size)
            field = maxima(y[start : start + size])[0] if by_sample is None else by_sample
            magnitude = jnp.where(inside, field, magnitude)
        start += size
    return magnitude
