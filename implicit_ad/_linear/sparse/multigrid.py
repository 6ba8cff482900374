"""A V-cycle on a classical hierarchy (Ruge and Stüben, 1987), from PyAMG's routines.

PyAMG's own set-up spends half of its time in copying and converting matrices between
those routines, so the levels are put together here.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import scipy

from ..._core.mistakes import require

Sparse: TypeAlias = scipy.sparse.csr_array
Solve = Callable[[np.ndarray], np.ndarray]

_MAX_COARSE, _MAX_LEVELS = 200, 30
_ASYMMETRY = 1e-10
# Ruge and Stüben's share of a row's largest coupling from which on one is strong.
_STRONG = 0.25
# Red and black points are half of a grid each. Eliminating far fewer only fills the rest.
_MIN_ELIMINATED = 0.45
# Classical interpolation costs the cube of a row's length. A longer row than this has so
# many coarse neighbours that direct interpolation from those does as well.
_MAX_CLASSICAL_ROW = 12


def has_pyamg() -> bool:
    return importlib.util.find_spec("pyamg") is not None


def _routines() -> Any:
    return require("pyamg", "multigrid").amg_core


class Hierarchy:
    """An approximate inverse of a real `matrix` that is definite, or nearly so.

    The cycle is symmetric if the matrix is. It keeps no reference to the entries.
    """

    def __init__(self, matrix: Sparse, probe: np.ndarray) -> None:
        image = matrix @ probe
        error = np.abs(image - probe @ matrix).max()
        symmetric = bool(error <= _ASYMMETRY * np.abs(image).max())
        self._levels: list[_Reduction | _Coarsening] = []
        coarse: Sparse | None
        if matrix.shape[0] > _MAX_COARSE and (gone := _independent(matrix)) is not None:
            self._levels.append(reduction := _Reduction(matrix, gone, symmetric))
            coarse = reduction.coarse(matrix)
        else:
            layout = matrix.indices, matrix.indptr
            coarse = Sparse((matrix.data.copy(), *layout), matrix.shape)
        # The first level takes most of the time, so the others can afford two sweeps.
        sweeps = 1
        while coarse is not None and coarse.shape[0] > _MAX_COARSE:
            last = len(self._levels) + 1 == _MAX_LEVELS
            p = None if last else _prolongation(coarse)
            self._levels.append(_Coarsening(coarse, p, sweeps, symmetric))
            coarse, sweeps = None if p is None else p.T.tocsr() @ (coarse @ p), 2
        self._inverse: Any = None if coarse is None else _inverse(coarse.toarray())
        self.nbytes = 12 * sum(level.entries for level in self._levels)

    def __call__(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        if np.iscomplexobj(b):
            return self(b.real, transpose) + 1j * self(b.imag, transpose)
        return self._cycle(0, transpose, np.ascontiguousarray(b))

    def _cycle(self, level: int, transpose: bool, b: np.ndarray) -> np.ndarray:
        if level == len(self._levels):
            return np.einsum("ji,j->i" if transpose else "ij,j->i", self._inverse, b)
        coarser = functools.partial(self._cycle, level + 1, transpose)
        return self._levels[level].solve(b, transpose, coarser)


class _Reduction:
    """The exact elimination of the unknowns that are `gone`, no two of which are coupled.

    On a grid those are the red points (Hageman and Young, 1981, chapter 9), and the
    finest level, which would cost the most, then needs no sweeps.
    """

    def __init__(self, matrix: Sparse, gone: np.ndarray, symmetric: bool) -> None:
        self._kept = np.flatnonzero(~gone).astype(np.int32)
        self._reciprocals = np.where(gone, 1 / matrix.diagonal(), 0)
        self._right = self._left = self._extension(matrix)
        if not symmetric:
            self._left = self._extension(matrix.T.tocsr())
        self.entries = len(gone) + self._right.nnz * (1 if symmetric else 2)

    def _extension(self, matrix: Sparse) -> Sparse:
        """From the unknowns that are kept to all, so that the others' equations hold."""
        columns = matrix[:, self._kept]
        columns.data *= np.repeat(-self._reciprocals, np.diff(columns.indptr))
        count = len(self._kept)
        where = self._kept, np.arange(count, dtype=np.int32)
        return columns + Sparse((np.ones(count), where), columns.shape)

    def coarse(self, matrix: Sparse) -> Sparse:
        """The Schur complement."""
        return matrix[self._kept] @ self._right

    def solve(self, b: np.ndarray, transpose: bool, coarser: Solve) -> np.ndarray:
        left, right = (self._left, self._right)[:: -1 if transpose else 1]
        x = right @ coarser(b @ left)
        x += self._reciprocals * b
        return x


class _Coarsening:
    """So many `sweeps` of Gauss and Seidel, a correction from the next level, and the
    opposite ones. Where the diagonal dominates there is no `prolongation`."""

    def __init__(
        self, matrix: Sparse, prolongation: Sparse | None, sweeps: int, symmetric: bool
    ) -> None:
        self._matrix, self._prolongation = matrix, prolongation
        self._sweeps, self._symmetric = sweeps, symmetric
        self._gauss_seidel = _routines().gauss_seidel
        self.entries = matrix.nnz * (1 if symmetric else 2)
        self.entries += 0 if prolongation is None else prolongation.nnz

    @functools.cached_property
    def _transposed(self) -> Sparse:
        return self._matrix if self._symmetric else self._matrix.T.tocsr()

    def solve(self, b: np.ndarray, transpose: bool, coarser: Solve) -> np.ndarray:
        a, p = self._transposed if transpose else self._matrix, self._prolongation
        x, n = np.zeros_like(b), len(b)

        def smooth(first: int, stop: int, step: int) -> None:
            for _ in range(self._sweeps):
                self._gauss_seidel(*_arrays(a), x, b, first, stop, step)

        smooth(0, n, 1)
        if p is not None:
            x += p @ coarser((b - a @ x) @ p)
        smooth(n - 1, -1, -1)
        return x


def _arrays(matrix: Sparse) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As PyAMG's routines take a matrix."""
    return matrix.indptr, matrix.indices, matrix.data


def _independent(matrix: Sparse) -> np.ndarray | None:
    """Which unknowns to eliminate, if about half are not coupled to each other."""
    n = matrix.shape[0]
    marks = np.full(n, -1, np.int32)
    find = _routines().maximal_independent_set_serial
    if find(n, matrix.indptr, matrix.indices, -1, 1, 0, marks) < _MIN_ELIMINATED * n:
        return None
    # That search takes the pattern for symmetric, so each must see only itself.
    ones = np.ones(matrix.nnz, np.int32)
    seen = Sparse((ones, matrix.indices, matrix.indptr), matrix.shape) @ marks
    gone = (marks == 1) & (seen == 1)
    return gone if _MIN_ELIMINATED * n <= gone.sum() < n else None


def _prolongation(a: Sparse) -> Sparse | None:
    """The interpolation from the coarse unknowns, or `None` if they do not split."""
    routines, n, strong = _routines(), a.shape[0], _strong_couplings(a)
    if not 0 < (count := int((coarse := _splitting(strong)).sum())) < n:
        return None
    classical = a.nnz <= _MAX_CLASSICAL_ROW * n
    if classical:
        routines.remove_strong_FF_connections(n, *_arrays(strong), coarse)
        strong.eliminate_zeros()
    starts = np.empty_like(a.indptr)
    # Both kinds have the same entries.
    routines.rs_direct_interpolation_pass1(n, *_arrays(strong)[:2], coarse, starts)
    columns, weights = np.empty(starts[-1], starts.dtype), np.empty(starts[-1])
    given = n, *_arrays(a), *_arrays(strong), coarse, starts, columns, weights
    if classical:
        routines.rs_classical_interpolation_pass2(*given, True)
    else:
        routines.rs_direct_interpolation_pass2(*given)
    return Sparse((weights, columns, starts), (n, count))


def _strong_couplings(a: Sparse) -> Sparse:
    """Those entries of `a`, and its diagonal."""
    starts, columns, entries = map(np.empty_like, _arrays(a))
    _routines().classical_strength_of_connection_abs(
        a.shape[0], _STRONG, *_arrays(a), starts, columns, entries
    )
    strong = Sparse((entries[: starts[-1]], columns[: starts[-1]], starts), a.shape)
    strong.eliminate_zeros()
    return strong


def _splitting(strong: Sparse) -> np.ndarray:
    """One for each coarse unknown, and zero for the others."""
    n = strong.shape[0]
    rows = np.repeat(np.arange(n, dtype=np.int32), np.diff(strong.indptr))
    layout = strong.indices.copy(), strong.indptr.copy()
    graph = Sparse((strong.indices != rows, *layout), strong.shape)
    graph.eliminate_zeros()
    back, coarse = graph.tocsc(), np.empty(n, np.int32)
    both = graph.indptr, graph.indices, back.indptr, back.indices
    _routines().rs_cf_splitting(n, *both, np.zeros(n, np.int32), coarse)
    return coarse


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """For a singular matrix it is still finite, and magnifies the null vectors."""
    matrix = np.nan_to_num(matrix)
    sizes = np.abs(matrix).max(axis=1, keepdims=True)
    sizes[sizes == 0] = 1
    u, values, v = np.linalg.svd(matrix / sizes)
    return (v.T / np.maximum(values, np.finfo(float).eps ** 1.25)) @ u.T / sizes.T
