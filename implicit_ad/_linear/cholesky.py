"""Cholesky's factorisation, which also tells whether a matrix is positive definite."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jaxtyping import Array

from .._compile.calls import in_turn
from .._compile.context import portable
from .._compile.trees import take
from .._core.vectors import Flag, Matrix, Vector, matmul

# Up to this size a call of the library costs more than the arithmetic.
_MAX_PLAIN = 32


class _Factor(NamedTuple):
    """The lower triangular `L` of `L L'`."""

    lower: Matrix

    @property
    def positive(self) -> Flag:
        return self.lower[-1, -1] > 0

    def solve(self, b: Vector) -> Vector:
        return in_turn(lambda lower, b: cho_solve((lower, True), b), self.lower, b)


class _InverseFactor(_Factor):
    """The inverse of that."""

    def solve(self, b: Vector) -> Vector:
        return matmul(matmul(self.lower, b), self.lower)


def cholesky(matrix: Matrix) -> _Factor:
    """A factor, which can `solve` if the matrix is `positive`."""
    if len(matrix) > _MAX_PLAIN and not portable.value:
        factorise = lambda x: jax.lax.linalg.cholesky(x, symmetrize_input=False)
        return _Factor(in_turn(factorise, matrix))
    index = jnp.arange(len(matrix), dtype=jnp.int32)

    # The eliminated columns make room for those of the inverse.
    def eliminate(k: Array, a: Matrix) -> Matrix:
        row = take(a, k)
        pivot = take(row, k)
        factors = jnp.where(index > k, row / jnp.where(pivot > 0, pivot, jnp.nan), 0)
        cleared = jnp.where((index > k)[:, None] & (index == k)[None], 0, a)
        return cleared - factors[:, None] * jnp.where(index == k, 1, row)[None]

    a = jax.lax.fori_loop(np.int32(0), np.int32(len(matrix)), eliminate, matrix)
    diagonal = index[:, None] == index[None]
    pivots = jnp.where(diagonal, a, 0).sum(axis=1)
    unit = jnp.where(index[:, None] > index[None], a, diagonal.astype(a.dtype))
    scales = jax.lax.rsqrt(jnp.where(pivots > 0, pivots, jnp.nan))
    return _InverseFactor(scales[:, None] * unit)
