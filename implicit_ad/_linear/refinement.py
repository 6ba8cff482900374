"""Iterative refinement, for a Hessian whose products are more exact than its entries.

Forming `A^T A` squares the condition number of `A`. The products `A^T (A x)` do not, so
corrections that are based on them win the lost digits back.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.vectors import Flag, Scalar, Vector, maxima
from .backend import Backend, Factors, Matvec, Operator
from .hybrid import Hybrid

# The relative size of a correction at which to stop, and the largest that may be left.
_LIMITS = {"float64": (1e-10, 1e-5), "float32": (1e-4, 1e-2)}
_MIN_GAIN = 0.7


def refined(backend: Backend) -> Backend:
    """`backend`, with refinement wherever it forms the matrix."""
    if isinstance(backend, Hybrid):
        return dataclasses.replace(backend, reserve=refined(backend.reserve))
    return _Refined(backend.name, backend) if backend.dense else backend


class _State(eqx.Module):
    x: Vector
    error: Scalar
    gaining: Flag


class _Refined(Backend):
    """A dense solve fails if its corrections stop shrinking while they are large."""

    name: str = eqx.field(static=True)  # type: ignore[misc]
    inner: Backend
    dense = True

    def factorise(self, operator: Operator) -> Factors:
        return self.inner.factorise(operator)

    def solve(
        self,
        factors: Factors,
        matvec: Matvec,
        b: Vector,
        *,
        transpose: bool = False,
        rtol: Any = None,
    ) -> tuple[Vector, Flag]:
        solve = lambda b: self.inner.solve(factors, matvec, b, transpose=transpose)[0]
        if rtol is not None:
            return solve(b), jnp.array(True)
        aim, allowed = _LIMITS[b.dtype.name]

        def correct(last: _State) -> _State:
            correction = solve(b - matvec(last.x))
            error = maxima(correction)[0]
            gaining = error < _MIN_GAIN * last.error
            return _State(jnp.where(gaining, last.x + correction, last.x), error, gaining)

        x = solve(b)
        (size,) = maxima(x)
        wanted = lambda last: last.gaining & (last.error > aim * size)
        end = jax.lax.while_loop(wanted, correct, _State(x, size, ~factors.singular))
        return end.x, end.error <= allowed * maxima(end.x)[0]
