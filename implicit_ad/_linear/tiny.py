"""Pivoted elimination in plain JAX, for tiny systems and for programs without LAPACK."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.vectors import Vector, matmul
from .dense import Equilibrated, Matrix
from .inverse import invert_in_place

_MAX_UNROLLED = 4


class Elimination(Equilibrated):
    """The inverse by Gauss-Jordan elimination with partial pivoting."""

    name = "tiny"

    def decompose(self, matrix: Matrix) -> tuple[Any, Vector]:
        inverse = invert_in_place(matrix)
        # The reciprocal of each pivot is among the sizes of the inverse's rows.
        return inverse, 1 / jnp.abs(inverse).max(axis=1)

    def substitute(self, decomposition: Any, b: Vector, transpose: bool) -> Vector:
        return matmul(b, decomposition if transpose else decomposition.T)


def gauss_jordan(matrix: Matrix) -> tuple[Matrix, Vector]:
    """The inverse and the pivots. Masks stand in for indexing, to vectorise well."""
    n = len(matrix)
    rows = jnp.arange(n)[:, None]

    def eliminate(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        both, pivots = state
        column = both[:, k][:, None]
        chosen = rows == jnp.argmax(jnp.where(rows >= k, jnp.abs(column), -1))
        row = jnp.where(chosen, both, 0).sum(axis=0, keepdims=True)
        both = jnp.where(chosen, both[k][None], both)
        pivot = row[0, k]
        row = row / pivot
        both = jnp.where(rows == k, row, both - both[:, k][:, None] * row)
        return both, jnp.where(rows[:, 0] == k, pivot, pivots)

    both = jnp.concatenate([matrix, jnp.eye(n, dtype=matrix.dtype)], axis=1)
    start = both, jnp.zeros_like(matrix[0])
    both, pivots = jax.lax.fori_loop(0, n, eliminate, start, unroll=n <= _MAX_UNROLLED)
    return both[:, n:], pivots
