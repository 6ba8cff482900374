"""A dense quadratic model of an objective.

A fit's is Gauss-Newton's, or that with the structured secant term of NL2SOL (Dennis, Gay
and Welsch, 1981), whichever better predicted the last step.
"""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.vectors import Flag, Scalar, Vector, diagonal, dots, matmul, norm
from .._linear.spectrum import Spectrum
from .bounds import Mask

Matrix = Float[Array, "n n"]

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
        step = y - self.y
        gradient = matmul(columns, misfit)
        change = gradient - matmul(self.columns, self.misfit)
        missed = gradient - matmul(self.columns, misfit)
        bent = matmul(self.second, step)
        actual, predicted, bend = dots((step, missed), (step, bent), (step, change))
        sizing = jnp.fmin(jnp.abs(actual / predicted), 1)
        error, v = missed - sizing * bent, change / bend
        update = jnp.outer(error, v) + jnp.outer(v, error - jnp.sum(error * step) * v)
        known = (self.columns != 0).any()
        sound = known & (bend > 0) & jnp.isfinite(update).all()
        second = sizing * self.second + jnp.where(sound, update, 0)
        helps = self._augments(misfit, step, actual, predicted, noise)
        return Secant(y, misfit, columns, second, helps)

    def _augments(
        self,
        misfit: Vector,
        step: Vector,
        actual: Scalar,
        predicted: Scalar,
        noise: float,
    ) -> Flag:
        """Whether to use `second`, which `predicted` the `actual` curvature of `step`."""
        linear = self.misfit + matmul(step, self.columns)
        pairs = ((x, x) for x in (self.misfit, linear, misfit))
        before, expected, after = dots(*pairs)
        miss = jnp.where(
            jnp.abs(after - before) < noise * before, actual, after - expected
        )
        bias = jnp.where(self.helps, _FUZZ, 1 / _FUZZ)
        better = jnp.abs(miss - predicted) < bias * jnp.abs(miss)
        return better & (after > (1 - _FAST) * before)


class Quadratic(eqx.Module):
    """The Hessian on the `free` entries, as the `spectrum` of `H / outer(scale, scale)`.

    Attributes:
        scale: The root of its diagonal: for a fit, the lengths of the Jacobian's columns.
        rounding: How large rounding may make an entry of `gradient / scale`.
    """

    gradient: Vector
    spectrum: Spectrum
    scale: Vector
    free: Mask
    rounding: Scalar
    secant: Secant | None = None

    @classmethod
    def of(
        cls,
        y: Vector,
        gradient: Vector,
        curvature: Matrix | Secant,
        free: Mask,
        size: Vector,
        plain: bool,
    ) -> "Quadratic":
        secant = curvature if isinstance(curvature, Secant) else None
        both, held = free[:, None] & free[None], jnp.diag(~free).astype(y.dtype)
        if isinstance(curvature, Secant):
            columns, gram = curvature.columns, ~curvature.helps
            second = jnp.where(gram, 0, curvature.second)
            matrix = matmul(columns, columns.T) + second
            squares = jnp.sum(columns**2, axis=1) + jnp.abs(diagonal(second))
            terms = norm(curvature.misfit)
        else:
            columns, gram = jnp.zeros((y.size, 0), y.dtype), jnp.array(False)
            matrix, terms = (curvature + curvature.T) / 2, jnp.zeros((), y.dtype)
            squares = jnp.abs(diagonal(matrix))
        # An unknown with no curvature takes its scale from its slope.
        squares = jnp.where(squares > 0, squares, jnp.abs(gradient) / size)
        scale = jnp.sqrt(jnp.where(free & (squares > 0), squares, 1))
        factor = jnp.where(free[:, None], columns / scale[:, None], 0)
        matrix = jnp.where(both, matrix / scale[:, None] / scale[None], held)
        spectrum = Spectrum.of(jnp.concatenate([factor.T, held]), matrix, gram, plain)
        gradient = jnp.where(free, gradient, 0)
        terms += norm(gradient / scale) + norm(jnp.where(free, scale * y, 0))
        eps = 4 * y.size * jnp.finfo(y.dtype).eps
        return cls(gradient, spectrum, scale, free, eps * terms, secant)

    @property
    def regular(self) -> Flag:
        return (self.spectrum.values > 0).all()

    @property
    def slopes(self) -> Vector:
        """The gradient along each eigenvector. Along a flat one, rounding is no slope."""
        slopes = matmul(self.spectrum.vectors, self.gradient / self.scale)
        noise = (self.spectrum.values == 0) & (jnp.abs(slopes) <= self.rounding)
        return jnp.where(noise, 0, slopes)

    def corrected(self, y: Vector, misfit: Vector) -> "Quadratic":
        """A fit's model, with its residuals shifted so as to be `misfit` at `y`."""
        assert self.secant is not None
        columns = self.secant.columns
        gradient = matmul(columns, misfit - matmul(y - self.secant.y, columns))
        return dataclasses.replace(self, gradient=jnp.where(self.free, gradient, 0))

    def newton(self) -> Vector:
        """The shortest step to the minimum along the directions that curve upwards."""
        values = self.spectrum.values
        return self.combine(jnp.where(values > 0, -self.slopes / values, 0))

    def combine(self, weights: Vector) -> Vector:
        """A sum of the eigenvectors, in the units of the unknowns."""
        return jnp.where(
            self.free, matmul(weights, self.spectrum.vectors) / self.scale, 0
        )

    def change(self, step: Vector) -> Scalar:
        """The change in the objective that it predicts."""
        along = matmul(self.spectrum.vectors, self.scale * step)
        return jnp.sum(along * (self.slopes + self.spectrum.values * along / 2))
