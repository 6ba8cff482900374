"""A dense quadratic model of an objective.

A fit's is Gauss-Newton's, or that with the structured secant term of NL2SOL (Dennis, Gay
and Welsch, 1981), whichever better predicted the last step.
"""

from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.vectors import Flag, Mask, Matrix, Scalar, Vector, dots, matmul, norm
from .._linear.conditioning import Linearisation, Solve
from .._linear.spectrum import rank_tolerance, spectrum

# NL2SOL changes to the other model only if that erred this many times less.
_FUZZ = 1.5
# While steps gain this much, the residuals are taken for small (Fletcher and Xu, 1987).
_FAST = 0.2


class Secant(eqx.Module):
    """A fit at `y`. `second` estimates the part of its Hessian that `J'J` leaves out."""

    y: Vector
    misfit: Vector
    columns: Float[Array, "n m"]
    second: Matrix
    helps: Flag

    def moved(self, y: Vector, misfit: Vector, columns: Array, noise: float) -> "Secant":
        """The fit at `y`. Its objective has this relative `noise`."""
        step, gradient = y - self.y, matmul(columns, misfit)
        change = gradient - matmul(self.columns, self.misfit)
        missed, bent = gradient - matmul(self.columns, misfit), matmul(self.second, step)
        actual, predicted, bend = dots((step, missed), (step, bent), (step, change))
        sizing = jnp.fmin(jnp.abs(actual / predicted), 1)
        error, v = missed - sizing * bent, change / bend
        update = jnp.outer(error, v) + jnp.outer(v, error - jnp.sum(error * step) * v)
        sound = (self.columns != 0).any() & (bend > 0) & jnp.isfinite(update).all()
        second = sizing * self.second + jnp.where(sound, update, 0)

        linear = self.misfit + matmul(step, self.columns)
        old, expected, new = dots(*((x, x) for x in (self.misfit, linear, misfit)))
        miss = jnp.where(jnp.abs(new - old) < noise * old, actual, new - expected)
        bias = jnp.where(self.helps, _FUZZ, 1 / _FUZZ)
        better = jnp.abs(miss - predicted) < bias * jnp.abs(miss)
        return Secant(y, misfit, columns, second, better & (new > (1 - _FAST) * old))


class Quadratic(eqx.Module):
    """A Hessian `H` on the `free` entries: the spectrum of `H / outer(scale, scale)`.

    Attributes:
        scale: The root of its diagonal: for a fit, the lengths of the Jacobian's columns.
        second: The part of `H` that is not a fit's `J' J`.
        rounding: How large rounding may make an entry of `gradient / scale`.
    """

    gradient: Vector
    values: Vector
    vectors: Matrix
    scale: Vector
    free: Mask
    second: Matrix
    rounding: Scalar
    secant: Any

    @classmethod
    def of(
        cls,
        y: Vector,
        gradient: Vector,
        curvature: Any,
        free: Mask,
        size: Any,
        plain: Any,
    ) -> "Quadratic":
        """From a `curvature` that is the Hessian or a `Secant`."""
        secant = curvature if isinstance(curvature, Secant) else None
        if secant is None:
            columns, gram = jnp.zeros((y.size, 0), y.dtype), jnp.array(False)
            second, terms = (curvature + curvature.T) / 2, jnp.zeros((), y.dtype)
        else:
            columns, gram = secant.columns, ~secant.helps
            second, terms = jnp.where(gram, 0, secant.second), norm(secant.misfit)
        squares = jnp.sum(columns**2, axis=1) + jnp.abs(second.ravel()[:: y.size + 1])
        # An unknown with no curvature takes its scale from its slope.
        squares = jnp.where(squares > 0, squares, jnp.abs(gradient) / size)
        scale = jnp.sqrt(jnp.where(free & (squares > 0), squares, 1))
        factor, held = columns / scale[:, None], jnp.diag(~free).astype(y.dtype)
        matrix = matmul(factor, factor.T) + second / scale[:, None] / scale[None]
        factor = jnp.concatenate([jnp.where(free[None], factor.T, 0), held])
        matrix = jnp.where(jnp.outer(free, free), matrix, held)
        gradient, eps = jnp.where(free, gradient, 0), y.size * jnp.finfo(y.dtype).eps
        terms += norm(gradient / scale) + norm(jnp.where(free, scale * y, 0))
        values, vectors = spectrum(factor, matrix, gram, plain)
        return cls(
            gradient, values, vectors, scale, free, second, 4 * eps * terms, secant
        )

    @property
    def regular(self) -> Flag:
        return (self.values > 0).all()

    @property
    def slopes(self) -> Vector:
        """The gradient along each eigenvector. Along a flat one, rounding is no slope."""
        slopes = matmul(self.vectors, self.gradient / self.scale)
        return jnp.where((self.values == 0) & (abs(slopes) <= self.rounding), 0, slopes)

    def corrected(self, y: Vector, misfit: Vector) -> "Quadratic":
        """A fit's model, with its residuals shifted so as to be `misfit` at `y`."""
        columns = self.secant.columns
        gradient = matmul(columns, misfit - matmul(y - self.secant.y, columns))
        return replace(self, gradient=jnp.where(self.free, gradient, 0))

    def newton(self) -> Vector:
        """The shortest step to the minimum along the directions that curve upwards."""
        return self.combine(jnp.where(self.values > 0, -self.slopes / self.values, 0))

    def combine(self, weights: Vector) -> Vector:
        """A sum of the eigenvectors, in the units of the unknowns."""
        return jnp.where(self.free, matmul(weights, self.vectors) / self.scale, 0)

    def whitened(self, z: Vector) -> Vector:
        """A step, from coordinates in which `H` is the identity or flat."""
        return self.combine(self._lengths * z)

    def whitened_gradient(self, gradient: Vector) -> Vector:
        """A gradient in those coordinates."""
        return self._lengths * matmul(self.vectors, gradient / self.scale)

    @property
    def _lengths(self) -> Vector:
        return jnp.where(self.values > 0, self.values, 1) ** -0.5

    def change(self, step: Vector) -> Scalar:
        """The change in the objective that it predicts."""
        along = matmul(self.vectors, self.scale * step)
        return jnp.sum(along * (self.slopes + self.values * along / 2))


@dataclass(frozen=True)
class Spectral(Linearisation):
    """The Hessian of a `model`, whose every solve is by the pseudo-inverse."""

    model: Quadratic

    def product(self, v: Vector) -> Vector:
        model, moving = self.model, jnp.where(self.model.free, v, 0)
        image = matmul(model.second, moving)
        if model.secant is not None:
            image += matmul(model.secant.columns, matmul(moving, model.secant.columns))
        return jnp.where(model.free, image, v)

    def solve(self, b: Vector, rtol: Any) -> tuple[Vector, Flag]:
        model, curved = self.model, self.model.values != 0
        slopes = matmul(model.vectors, jnp.where(model.free, b, 0) / model.scale)
        x = model.combine(jnp.where(curved, slopes / model.values, 0))
        return jnp.where(model.free, x, b), curved.all()

    def truncated(self, excess: Scalar) -> Solve:
        values = self.model.values
        if self.model.secant is None:
            least = rank_tolerance(values.size, jnp.finfo(values.dtype).eps)
            null = jnp.abs(values) <= excess * least * jnp.abs(values).max()
            values = jnp.where(null & (excess > 1), 0, values)
        return Spectral(replace(self.model, values=values)).solve
