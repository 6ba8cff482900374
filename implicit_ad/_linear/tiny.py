"""Pivoted elimination in plain JAX, for tiny systems and for programs without LAPACK."""

from typing import Any

import jax.numpy as jnp

from .._core.vectors import Vector, matmul
from .dense import Equilibrated, Matrix
from .inverse import gauss_jordan


class Elimination(Equilibrated):
    """The inverse by Gauss-Jordan elimination with partial pivoting."""

    name = "tiny"

    def decompose(self, matrix: Matrix) -> tuple[Any, Vector]:
        inverse = gauss_jordan(matrix)
        # The reciprocal of each pivot is among the sizes of the inverse's rows.
        return inverse, 1 / jnp.abs(inverse).max(axis=1)

    def substitute(self, decomposition: Any, b: Vector, transpose: bool) -> Vector:
        return matmul(b, decomposition if transpose else decomposition.T)
