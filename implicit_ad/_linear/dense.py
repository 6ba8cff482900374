"""Dense factorisations, scaled so that the units of the problem do not matter."""

import abc
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from .._compile.calls import in_turn
from .._compile.trees import select
from .._core.vectors import Flag, Matrix, Vector, matmul, maxima, nonzero_or_one
from .backend import Backend, Factors, Matvec, Operator
from .spectrum import jacobi, null_tolerance, rank_tolerance

_MAX_WRITTEN_OUT, _MAX_CHOSEN, _SWEEPS = 3, 8, 8
# The most unknowns for a dense matrix by default. Its singular values take a second.
MAX_DENSE = 256
_IN_RANGE: Any = {"keepdims": False, "allow_negative_indices": False}


class Inverse(Backend):
    """For a stepper, which solves many times with a small matrix. A product with the
    inverse costs a fraction of two triangular solves."""

    name: str = eqx.field(static=True)  # type: ignore[misc]
    dense = True

    def factorise(self, operator: Operator) -> Factors:
        return Factors(gauss_jordan(operator.matrix()), jnp.array(False))

    def solve(self, factors: Factors, _: Any, b: Vector, transpose: bool, __: Any) -> Any:
        return matmul(b, factors.data if transpose else factors.data.T), jnp.array(True)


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
        return self._factorise(operator.matrix())

    @jax.jit
    def _factorise(self, matrix: Matrix) -> Factors:
        rows = 1 / nonzero_or_one(jnp.abs(matrix).max(axis=1))
        matrix = matrix * rows[:, None].astype(matrix.dtype)
        columns = 1 / nonzero_or_one(jnp.abs(matrix).max(axis=0))
        matrix = matrix * columns[None].astype(matrix.dtype)
        decomposition, pivots = self.decompose(matrix)
        singular = maxima(1 / pivots)[0] * _least_pivot(matrix) >= 1
        scales = rows.astype(matrix.dtype), columns.astype(matrix.dtype)
        return Factors((decomposition, *scales), singular)

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        decomposition, rows, columns = factors.data
        before, after = (columns, rows) if transpose else (rows, columns)
        x = after * self.substitute(decomposition, before * b, transpose)
        return x, jnp.array(True)

    def truncated(self, size: int) -> Backend:
        return self if self.pins and size > MAX_DENSE else Truncated()


def _least_pivot(matrix: Matrix) -> float:
    return rank_tolerance(len(matrix), float(jnp.finfo(matrix.dtype).eps))


class Elimination(Equilibrated):
    """The inverse in plain JAX, for tiny systems and for programs without LAPACK."""

    name = "tiny"

    def decompose(self, matrix: Matrix) -> tuple[Any, Vector]:
        small = len(matrix) <= _MAX_WRITTEN_OUT
        inverse = _written_out(matrix) if small else gauss_jordan(matrix)
        # The reciprocal of each pivot is among the sizes of the inverse's rows.
        return inverse, 1 / jnp.abs(inverse).max(axis=1)

    def substitute(self, decomposition: Any, b: Vector, transpose: bool) -> Vector:
        return matmul(b, decomposition if transpose else decomposition.T)


class DenseLU(Equilibrated):
    """LU with partial pivoting, from the platform's library.

    A null pivot is replaced by one, which pins its unknown.
    """

    name = "dense"
    pins = True

    def decompose(self, matrix: Matrix) -> tuple[Any, Vector]:
        lu, permutation = in_turn(_lu, matrix)
        pivots = jnp.diagonal(lu)
        if not self.stepper:
            null, index = jnp.abs(pivots) <= _least_pivot(matrix), np.arange(len(lu))
            lu = lu.at[index, index].set(jnp.where(null, 1, pivots), unique_indices=True)
        return (lu, permutation), pivots

    def substitute(self, decomposition: Any, b: Vector, transpose: bool) -> Vector:
        lu, permutation = decomposition
        if not transpose:
            return in_turn(_substitute, lu, b[permutation])
        x = in_turn(_substitute_transposed, lu, b)
        return jnp.zeros_like(x).at[permutation].set(x, unique_indices=True)


class Truncated(Backend):
    """The pseudo-inverse. Pivots can hide a singular matrix, but its spectrum cannot.

    Attributes:
        balances: Whether to scale the matrix first, as its units are not known. If
            not, it is in the basis of a factorisation, and has the rounding of that too.
    """

    name = "dense"
    dense = pins = True
    balances: bool = eqx.field(static=True, default=True)

    def factorise(self, operator: Operator) -> Factors:
        matrix = operator.matrix()
        if operator.unit_terms:
            # Scaling would make these as large as the rest.
            matrix = jnp.where(jnp.abs(matrix) <= _least_pivot(matrix), 0, matrix)
        return Factors(self._inverse(matrix, operator.excess), jnp.array(False))

    def solve(self, factors: Factors, _: Any, b: Vector, transpose: bool, __: Any) -> Any:
        return matmul(b, factors.data if transpose else factors.data.T), jnp.array(True)

    @jax.jit
    def _inverse(self, matrix: Matrix, excess: Any) -> Matrix:
        matrix = jnp.where(jnp.isfinite(matrix), matrix, 0)
        ones = jnp.ones_like(matrix[0])
        rows, columns = _balancing(matrix) if self.balances else (ones, ones)
        values, right, images = jacobi(rows[:, None] * matrix * columns[None])
        least = null_tolerance(len(matrix), jnp.finfo(matrix.dtype).eps) * values.max()
        if not self.balances:
            least = _least_pivot(matrix) * jnp.maximum(values.max(), 1)
        weights = jnp.where(values <= excess * least, 0, 1 / values)[:, None]
        inverse = matmul((weights * right).T, weights * images)
        return columns[:, None] * inverse * rows[None]


def _balancing(matrix: Matrix) -> tuple[Vector, Vector]:
    """Scales that bring the rows and columns towards equal sums, so that the rank does
    not depend on the units (Sinkhorn and Knopp, 1967)."""
    sizes = jnp.abs(matrix)

    def sweep(_: Array, scales: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        rows = 1 / nonzero_or_one(matmul(sizes, scales[1]))
        return rows, 1 / nonzero_or_one(matmul(rows, sizes))

    return jax.lax.fori_loop(0, _SWEEPS, sweep, (jnp.ones_like(sizes[0]),) * 2)


def _lu(matrix: Matrix) -> tuple[Matrix, Array]:
    library: Any = lambda matrix: tuple(jax.lax.linalg.lu(matrix)[::2])
    if jnp.finfo(matrix.dtype).bits == 32:
        return library(matrix)
    return jax.lax.platform_dependent(matrix, tpu=_plain_lu, default=library)


def _plain_lu(matrix: Matrix) -> tuple[Matrix, Array]:
    """The same without a library, since a TPU's has no float64."""
    index = jnp.arange(len(matrix), dtype=jnp.int32)

    def eliminate(k: Array, state: tuple[Matrix, Array]) -> tuple[Matrix, Array]:
        p = jax.lax.argmax(
            jnp.where(index < k, -1, jnp.abs(state[0][:, k])), 0, jnp.int32
        )
        a, order = (
            x[jnp.where(index == k, p, jnp.where(index == p, k, index))] for x in state
        )
        factors = jnp.where(index > k, a[:, k] / nonzero_or_one(a[k, k]), 0)
        a -= factors[:, None] * jnp.where(index > k, a[k], 0)[None]
        return jnp.where(
            (index > k)[:, None] & (index == k)[None], factors[:, None], a
        ), order

    return jax.lax.fori_loop(
        np.int32(0), np.int32(len(matrix)), eliminate, (matrix, index)
    )


def _substitute(lu: Matrix, b: Vector) -> Vector:
    return solve_triangular(lu, solve_triangular(lu, b, lower=True, unit_diagonal=True))


def _substitute_transposed(lu: Matrix, b: Vector) -> Vector:
    z = solve_triangular(lu, b, trans=1)
    return solve_triangular(lu, z, trans=1, lower=True, unit_diagonal=True)


def _written_out(matrix: Matrix) -> Matrix:
    """The inverse, entry by entry, so that a batch is a few long vectors."""
    pairs = zip(jnp.unstack(matrix), np.eye(len(matrix), dtype=matrix.dtype), strict=True)
    rows = [[*jnp.unstack(row), *unit] for row, unit in pairs]
    less = lambda row, pivot: [row[j + 1] - row[0] * p for j, p in enumerate(pivot)]
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            swap = jnp.abs(rows[i][0]) > jnp.abs(rows[k][0])
            rows[k], rows[i] = select(swap, (rows[i], rows[k]), (rows[k], rows[i]))
        unit = 1 / rows[k][0]
        pivot = [unit * x for x in rows[k][1:]]
        rows = [pivot if i == k else less(row, pivot) for i, row in enumerate(rows)]
    return jnp.array(rows)


def gauss_jordan(matrix: Array) -> Array:
    """The inverse, by elimination with partial pivoting. No row moves until the end."""
    index = jnp.arange(len(matrix), dtype=jnp.int32)

    line = functools.partial(jax.lax.dynamic_index_in_dim, **_IN_RANGE)

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, turns = state
        column = line(a, k, axis=1)
        p = jax.lax.argmax(jnp.where(turns < 0, jnp.abs(column), -1), 0, jnp.int32)
        row = jnp.where(index == k, 1, line(a, p)) / line(column, p)
        rest = jnp.where((index == k)[None], 0, a) - column[:, None] * row[None]
        chosen = index == p
        return jnp.where(chosen[:, None], row[None], rest), jnp.where(chosen, k, turns)

    start = matrix, jnp.full_like(index, -1)
    a, turns = jax.lax.fori_loop(np.int32(0), np.int32(len(matrix)), eliminate, start)
    pivots = jnp.sum(jnp.where(turns[None] == index[:, None], index[None], 0), axis=1)
    return _permuted(_permuted(a, pivots, 0), turns, 1)


def _permuted(a: Array, order: Array, axis: int) -> Array:
    """In the lanes of a batch, choosing among a few entries is quicker than indexing."""
    if len(a) > _MAX_CHOSEN:
        return jnp.take(a, order, axis, mode="clip")
    which = jax.lax.broadcast_in_dim(order, a.shape, (axis,))
    lines = [jnp.broadcast_to(x, a.shape) for x in jnp.split(a, len(a), axis)]
    return jax.lax.select_n(which, *lines)
