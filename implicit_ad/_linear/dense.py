"""Dense factorisations, scaled so that the units of the problem do not matter."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Inexact

from .._compile.calls import in_turn
from .._compile.trees import select
from .._core.vectors import Flag, Vector, matmul, maxima, nonzero_or_one
from .backend import Backend, Factors, Matvec, Operator
from .inverse import gauss_jordan

Matrix = Inexact[Array, "n n"]

# A pivot of the scaled matrix below this many rounding errors is taken to be zero.
_SINGULAR_PIVOT = 4
_MAX_WRITTEN_OUT = 3


class Equilibrated(Backend):
    """Scales rows and then columns to a largest entry of one, and factorises that."""

    dense = True

    @abc.abstractmethod
    def decompose(self, matrix: Matrix) -> tuple[Any, Vector]:
        """A factorisation and its pivots."""

    @abc.abstractmethod
    def substitute(self, decomposition: Any, b: Vector, transpose: bool) -> Vector:
        """The solution with that factorisation."""

    def factorise(self, operator: Operator) -> Factors:
        matrix = operator.matrix()
        rows = 1 / nonzero_or_one(jnp.abs(matrix).max(axis=1))
        matrix = matrix * rows[:, None].astype(matrix.dtype)
        columns = 1 / nonzero_or_one(jnp.abs(matrix).max(axis=0))
        decomposition, pivots = self.decompose(
            matrix * columns[None, :].astype(matrix.dtype)
        )
        floor = _SINGULAR_PIVOT * jnp.finfo(rows.dtype).eps * rows.size**0.5
        singular = maxima(1 / pivots)[0] * floor >= 1
        scales = rows.astype(matrix.dtype), columns.astype(matrix.dtype)
        return Factors((decomposition, *scales), singular)

    def solve(
        self,
        factors: Factors,
        matvec: Matvec,
        b: Vector,
        *,
        transpose: bool = False,
        rtol: Any = None,
    ) -> tuple[Vector, Flag]:
        decomposition, rows, columns = factors.data
        before, after = (columns, rows) if transpose else (rows, columns)
        x = after * self.substitute(decomposition, before * b, transpose)
        return x, jnp.array(True)


class Elimination(Equilibrated):
    """The inverse in plain JAX, for tiny systems and for programs without LAPACK."""

    name = "tiny"

    def decompose(self, matrix: Matrix) -> tuple[Any, Vector]:
        inverse = (_written_out if len(matrix) <= _MAX_WRITTEN_OUT else gauss_jordan)(
            matrix
        )
        # The reciprocal of each pivot is among the sizes of the inverse's rows.
        return inverse, 1 / jnp.abs(inverse).max(axis=1)

    def substitute(self, decomposition: Any, b: Vector, transpose: bool) -> Vector:
        return matmul(b, decomposition if transpose else decomposition.T)


class DenseLU(Equilibrated):
    """LU with partial pivoting, from the platform's library."""

    name = "dense"

    def decompose(self, matrix: Matrix) -> tuple[Any, Vector]:
        lu, _, permutation = in_turn(jax.lax.linalg.lu, matrix)
        return (lu, permutation), jnp.diagonal(lu)

    def substitute(self, decomposition: Any, b: Vector, transpose: bool) -> Vector:
        lu, permutation = decomposition
        if not transpose:
            return in_turn(_substitute, lu, b[permutation])
        x = in_turn(_substitute_transposed, lu, b)
        return jnp.zeros_like(x).at[permutation].set(x, unique_indices=True)


def _substitute(lu: Matrix, b: Vector) -> Vector:
    return solve_triangular(lu, solve_triangular(lu, b, lower=True, unit_diagonal=True))


def _substitute_transposed(lu: Matrix, b: Vector) -> Vector:
    z = solve_triangular(lu, b, trans=1)
    return solve_triangular(lu, z, trans=1, lower=True, unit_diagonal=True)


def _written_out(matrix: Matrix) -> Matrix:
    """The inverse, entry by entry, so that a batch is a few long vectors."""
    identity = np.eye(len(matrix), dtype=matrix.dtype)
    rows = [
        [*jnp.unstack(row), *unit]
        for row, unit in zip(jnp.unstack(matrix), identity, strict=True)
    ]
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            swap = jnp.abs(rows[i][0]) > jnp.abs(rows[k][0])
            rows[k], rows[i] = select(swap, (rows[i], rows[k]), (rows[k], rows[i]))
        unit = 1 / rows[k][0]
        pivot = [unit * x for x in rows[k][1:]]
        less = lambda row, pivot: [
            x - row[0] * p for x, p in zip(row[1:], pivot, strict=True)
        ]
        rows = [pivot if i == k else less(row, pivot) for i, row in enumerate(rows)]
    return jnp.array(rows)
