"""Iterative refinement, for a Hessian whose products are more exact than its entries.

Forming `A^T A` squares the condition number of `A`. The products `A^T (A x)` do not, so
corrections that are based on them win the lost digits back.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.vectors import Flag, Scalar, Vector, maxima
from .backend import Backend, Factors, Matvec, Operator

# The relative size of a correction at which to stop, and the largest that may be left.
_LIMITS = {"float64": (1e-10, 1e-5), "float32": (1e-4, 1e-2)}
_MIN_GAIN = 0.7


class Refined(Backend):
    """A dense solve fails if its corrections stop shrinking while they are large."""

    name: str = eqx.field(static=True)  # type: ignore[misc]
    inner: Backend
    dense = True

    def factorise(self, operator: Operator) -> Factors:
        return self.inner.factorise(operator)

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        solve = lambda b: self.inner.solve(factors, matvec, b, transpose, None)[0]
        if rtol is not None:
            return solve(b), jnp.array(True)
        aim, allowed = _LIMITS[b.dtype.name]

        def correct(last: tuple[Vector, Scalar, Flag]) -> tuple[Vector, Scalar, Flag]:
            correction = solve(b - matvec(last[0]))
            (error,) = maxima(correction)
            gaining = error < _MIN_GAIN * last[1]
            return jnp.where(gaining, last[0] + correction, last[0]), error, gaining

        (size,) = maxima(x := solve(b))
        wanted = lambda last: last[2] & (last[1] > aim * size)
        x, error, _ = jax.lax.while_loop(wanted, correct, (x, size, ~factors.singular))
        return x, error <= allowed * maxima(x)[0]
