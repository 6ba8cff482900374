"""Solving with a fit's Hessian, whose products are more exact than its entries.

Forming `A' A` squares the condition number of `A`, but the products `A' (A x)` do not.
The formed matrix still gives a basis in which the Hessian is far better conditioned, and
in that it is formed again from products. This is shifted CholeskyQR2 (Fukaya et al.,
2020), and serves while `A` itself is regular to within rounding.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.vectors import Flag, Matrix, Vector, matmul, nonzero_or_one
from .backend import Backend, Factors, Operator, map_products
from .cholesky import cholesky
from .dense import MAX_DENSE, DenseLU, Truncated


class Whitened(Backend):
    """For a symmetric matrix whose first `n` unknowns are a fit's. Any others are the
    multipliers of constraints."""

    name: str = eqx.field(static=True)  # type: ignore[misc]
    inner: Backend
    n: int = eqx.field(static=True)
    dense = True
    pins = True

    def factorise(self, operator: Operator) -> Factors:
        basis = self._basis(operator.matrix())
        matrix = matmul(basis, map_products(operator.matvec, basis).T)
        factors = self.inner.factorise(Operator.of(matrix))
        return Factors((factors, basis), factors.singular)

    def solve(self, factors: Factors, _: Any, b: Vector, __: Any, rtol: Any) -> tuple:
        inner, basis = factors.data
        ok: Flag
        x, ok = self.inner.solve(inner, lambda v: v, matmul(basis, b), False, rtol)
        return matmul(x, basis), ok

    def truncated(self, size: int) -> Backend:
        # Scaling would make a direction that is flat in this basis look like any other.
        inner = self.inner.truncated(size)
        inner = Truncated(balances=False) if isinstance(inner, Truncated) else inner
        return dataclasses.replace(self, inner=inner)

    def _basis(self, matrix: Matrix) -> Matrix:
        """As rows. A direction that only constraints fix takes its scale from them."""
        n, eps = self.n, jnp.finfo(matrix.dtype).eps
        rows, identity = matrix[n:, :n], jnp.eye(n, dtype=matrix.dtype)
        softness = jnp.sum(rows**2, axis=1) - jnp.diagonal(matrix)[n:]
        gram = matrix[:n, :n] + matmul(rows.T / nonzero_or_one(softness)[None], rows)
        scales = jax.lax.rsqrt(nonzero_or_one(jnp.abs(jnp.diagonal(gram))))
        factor = cholesky(scales[:, None] * gram * scales[None] + 16 * n * eps * identity)
        basis = jnp.where(factor.positive, factor.inverse(), identity) * scales[None]
        rest = jnp.eye(len(rows), dtype=matrix.dtype)
        return jax.scipy.linalg.block_diag(basis, rest) if len(rows) else basis


def finer_than(backend: Backend, n: int, size: int) -> Backend | None:
    """One that tells the small singular values of a fit of `n` unknowns from zero, for a
    matrix of this `size`, unless `backend` does or the matrix is too large to form."""
    return None if backend.dense or size > MAX_DENSE else Whitened("dense", DenseLU(), n)
