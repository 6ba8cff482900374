"""Solving with the Jacobian at a computed root, which a derivative needs to be regular.

A solver stops just short of a multiple root, where the Jacobian is small but regular.
Kantorovich's test tells: over the Newton correction that is left, the Jacobian changes by
a half at a double root, by more at a higher one, and by next to nothing at a simple one.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._compile.trees import when
from .._core.results import Code, first_failure
from .._core.vectors import Flag, Scalar, Vector, dots, maxima
from .backend import ROUGH, Backend, Factors, Matvec, Operator

MAX_DRIFT = 0.25
# Where a function is exactly zero, it is probed this many rounding errors away.
FAR_IN_EPS, NEAR_IN_EPS = 1024, 64


def linearise(
    fn: Matvec, y: Vector, step: Vector, along: Vector
) -> tuple[Operator, Vector]:
    """The Jacobian at `y`, and the change over `step` in its product with `along`."""
    _, jacobian = Operator.jacobian(fn, y)
    points = jnp.stack([y + step, y])
    products = jax.vmap(lambda point: jax.jvp(fn, (point,), (along,))[1])(points)
    return jacobian, products[0] - products[1]


class AtRoot(eqx.Module):
    """The factors of a Jacobian `J`, and `drift`, its change along the unit `direction`.

    `product` is `J` for a symmetric matrix whose products need no call of the function.
    """

    factors: Factors
    direction: Vector
    drift: Vector
    product: Callable | None

    @classmethod
    def of(cls, backend: Backend, fn: Any, y: Vector, left: Vector, own: Any) -> Any:
        size, largest = maxima(left, y)
        eps = jnp.finfo(y.dtype).eps
        # A shorter correction is lost in rounding, and a longer one leads to no root.
        telling = (size > 100 * eps * largest) & (size < 8 * eps**0.25 * (1 + largest))
        step, unit = jnp.where(telling, left, 0), jnp.where(telling, 1 / size, 0)
        # A product with the step itself could underflow.
        at = y, step, unit * step
        jacobian, change = linearise(fn, *at) if own is None else own(*at)
        factors = backend.certify(backend.factorise(jacobian))
        product = None if own is None else jacobian.matvec
        return cls(factors, unit * step, jnp.where(telling, change, 0), product)

    def solve(self, backend: Backend, matvec: Matvec, b: Vector, transpose: bool) -> Any:
        """The solution with `matvec`, which is `J` or its `transpose`, and a code."""
        # Either way round, the test is of `direction . J^-1 drift`.
        test, other = (self.direction, self.drift)[:: 1 if transpose else -1]
        matvec = self.product or matvec
        z, x, ok = backend.solve_at_root(self.factors, matvec, test, b, transpose)
        drift, square = dots((z, other), (self.direction, self.direction))
        singular = self.factors.singular | (jnp.abs(drift) > MAX_DRIFT * square)
        unconverged = ~ok, Code.unconverged_derivative
        return x, first_failure((singular, Code.singular_derivative), unconverged)


def correction_at(backend: Backend, fn: Matvec, y: Vector) -> Vector:
    """The Newton correction at a root that comes with none."""
    value, jacobian = Operator.jacobian(fn, y)
    factors = backend.factorise(jacobian)
    correction, found = backend.solve(factors, jacobian.matvec, -value, False, ROUGH)
    ulps = jnp.array([NEAR_IN_EPS, FAR_IN_EPS], y.dtype) * jnp.finfo(y.dtype).eps
    probed = lambda: is_plateau(*jax.lax.map(lambda h: maxima(fn(y + h * y))[0], ulps))
    plateau = when(maxima(value)[0] == 0, probed, jnp.array(False))
    return unrounded(jnp.where(found, correction, 0), y, plateau)


def is_plateau(near: Scalar, far: Scalar) -> Flag:
    """Whether a zero is only rounding, from the function's size at the two probes.

    From a simple root it grows in proportion. On a plateau it is zero or, at random, a
    few rounding errors. Beyond one, it grows as a higher power.
    """
    proportional = near * (FAR_IN_EPS / NEAR_IN_EPS)
    return (near == 0) | (far < proportional / 2) | (far > 2 * proportional)


def unrounded(correction: Vector, y: Vector, plateau: Flag) -> Vector:
    """`correction` or, on the `plateau` where rounding hides a multiple root, about what
    it would have been."""
    # A double root's plateau is as wide as the square root of the precision. One that
    # underflow makes is as wide as `y`.
    limits = jnp.finfo(y.dtype)
    width = jnp.where(jnp.abs(y) < limits.tiny**0.125, 0.5, 4 * limits.eps**0.5)
    return jnp.where(plateau, -width * y, correction)
