"""LAPACK's banded LU and SuperLU, for matrices that share a pattern."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from .pattern import Pattern
from .store import Owned, keeper

MAX_BAND = 32
# A diagonal entry is the pivot if it is this large beside the rest of its column.
_PIVOT_THRESHOLD = 0.01
# Narrow panels suit the small supernodes of a stencil.
_SUPERNODES = {"panel_size": 4, "relax": 2}
_SYMMETRIC_MODE: dict[str, Any] = {"options": {"SymmetricMode": True}}
_SYMMETRIC_MODE["diag_pivot_thresh"] = _PIVOT_THRESHOLD


class LU(NamedTuple):
    """`solve(b, transpose)`, for a vector or columns `b`, and the memory it holds."""

    solve: Callable[[np.ndarray, bool], np.ndarray]
    nbytes: int


class Plan:
    """How to factorise the matrices of one pattern.

    Attributes:
        banded: Whether some order of the unknowns puts the entries in a narrow band.
    """

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        order, self._lower, self._upper = pattern.band
        self._order = None if (np.diff(order) == 1).all() else order
        self.banded = self._lower + self._upper <= MAX_BAND
        if self.banded:
            # LAPACK's layout, by columns, with room above for the fill from pivoting.
            place = np.argsort(order)
            rows, columns = place[pattern.rows], place[pattern.matrix.indices]
            self._height = 2 * self._lower + self._upper + 1
            level = self._lower + self._upper + rows - columns
            self._slots = columns * self._height + level

    def factorise(self, entries: np.ndarray) -> LU | None:
        """The factors of a scaled matrix, or `None` if it is exactly singular."""
        return self._band_lu(entries) if self.banded else self._super_lu(entries)

    def _band_lu(self, entries: np.ndarray) -> LU | None:
        band = np.zeros((self.pattern.size, self._height), entries.dtype)
        band.reshape(-1)[self._slots] = entries
        widths = self._lower, self._upper
        if widths == (1, 1) and len(band) > 2:
            gttrf, gttrs = scipy.linalg.get_lapack_funcs(("gttrf", "gttrs"), [entries])
            *factors, info = gttrf(band[:-1, 3], band[:, 2], band[1:, 1])
            solve = lambda b, transpose: gttrs(*factors, b, "NT"[transpose])[0]
        else:
            gbtrf, gbtrs = scipy.linalg.get_lapack_funcs(("gbtrf", "gbtrs"), [entries])
            lu, pivots, info = gbtrf(band.T, *widths, overwrite_ab=True)
            solve = lambda b, transpose: gbtrs(lu, *widths, b, pivots, int(transpose))[0]
        return None if info else LU(_reordered(solve, self._order), band.nbytes)

    def _super_lu(self, entries: np.ndarray) -> LU | None:
        # Rows read as columns: SuperLU gets the transpose, which it solves with faster.
        matrix = self.pattern.matrix
        layout = matrix.indices, matrix.indptr
        transposed = scipy.sparse.csc_array((entries, *layout), matrix.shape)
        order, options = None, {}
        # With a weak diagonal, pivoting would undo a symmetric order and fill the
        # factors. SuperLU's default order allows for any pivots.
        if np.sum(np.abs(transposed.diagonal()) < _PIVOT_THRESHOLD) <= MAX_BAND:
            order, permuted = self._minimum_degree
            layout = permuted.indices, permuted.indptr
            entries = entries[permuted.data]
            transposed = scipy.sparse.csc_array((entries, *layout), matrix.shape)
            options = {"permc_spec": "NATURAL", **_SYMMETRIC_MODE}
        try:
            lu = Owned(scipy.sparse.linalg.splu, transposed, **options, **_SUPERNODES)
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            return None
        solve = lambda b, transpose: lu.value.solve(b, "TN"[transpose])
        return LU(_reordered(solve, order), lu.value.nnz * (entries.itemsize + 4))

    @functools.cached_property
    def _minimum_degree(self) -> tuple[np.ndarray, scipy.sparse.csr_array]:
        """The order, and the matrix in that order of each entry's old position."""
        matrix = self.pattern.matrix
        dominant = (matrix + matrix.nnz * scipy.sparse.eye_array(*matrix.shape)).tocsc()
        # SciPy gives an order only with a factorisation. This one drops every entry.
        drop = {"drop_tol": 1e30, "fill_factor": 1, "permc_spec": "MMD_AT_PLUS_A"}
        spilu = functools.partial(scipy.sparse.linalg.spilu, **drop, **_SYMMETRIC_MODE)
        order = keeper.run(lambda: np.argsort(spilu(dominant).perm_c))
        numbered = np.arange(1, matrix.nnz + 1), matrix.indices, matrix.indptr
        permuted = scipy.sparse.csr_array(numbered, matrix.shape)[order][:, order]
        permuted.sort_indices()
        permuted.data -= 1
        return order, permuted


@functools.lru_cache(maxsize=8)
def plan_for(pattern: Pattern) -> Plan:
    return Plan(pattern)


def _reordered(solve: Callable, order: np.ndarray | None) -> Callable:
    def in_order(b: np.ndarray, transpose: bool) -> np.ndarray:
        permuted = solve(b[order], transpose)
        x = np.empty_like(permuted)
        x[order] = permuted
        return x

    return solve if order is None else in_order
