"""One sparse matrix on the host, solved by its own factors or with those of another."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from .factorisations import LU, Plan

# A factorisation costs about as much as this many solves with it.
_SOLVES_PER_FACTORISATION = 24
_MAX_ITERATIONS = 12
_RTOL_FLOOR = {8: 1e-12, 4: 1e-7}
_BACKWARD_ERROR = 1e-14


class Inverse(NamedTuple):
    """The factors of `diag(rows) A diag(columns)`."""

    lu: LU
    rows: np.ndarray
    columns: np.ndarray

    def __call__(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        """The solution for `b`, or for each row of `b`."""
        before, after = (self.rows, self.columns)[:: -1 if transpose else 1]
        return after * self.lu.solve((before * b).T, transpose).T


class Matrix:
    """The matrix with these compressed values. All its arithmetic is in 64 bits.

    Attributes:
        values: What `Pattern.compress` gave.
        usable: Whether it is finite, and all within the pattern.
        inverse: Its factorisation if `exact`, and otherwise that of an earlier matrix.
    """

    def __init__(self, plan: Plan, values: np.ndarray, earlier: Inverse | None) -> None:
        self.plan, self.values = plan, values.copy()
        self.inverse, self.exact = earlier, False
        self._spent = 0
        self._precision = np.finfo(values.dtype)
        wide = np.result_type(values.dtype, np.float64)
        self._entries = values.reshape(-1)[plan.pattern.sources].astype(wide, copy=False)
        self.finite = bool(np.isfinite(self._entries).all())
        self.usable = self.finite and not (plan.pattern.given and self._misses_entries())

    @property
    def nbytes(self) -> int:
        factors = 0 if self.inverse is None else self.inverse.lu.nbytes
        return 2 * self.values.nbytes + self._entries.nbytes + factors

    def solve(self, b: np.ndarray, transpose: bool, rtol: float) -> np.ndarray:
        """The solution for each row of `b`, or NaN."""
        b = b.astype(self._entries.dtype, copy=False)
        if self.usable and not self.exact and len(b) == 1:
            x = self._iterate(b[0], transpose, rtol)
            if x is not None:
                return x[None]
        if self.usable and not self.exact:
            self._factorise()
        if self.inverse is None or not self.usable:
            return np.where(b.any(axis=1, keepdims=True), np.nan, b)
        x = self.inverse(b, transpose)
        return x if self.plan.banded else self._refine(x, b, transpose)

    def is_singular(self) -> bool:
        """Whether the scaled matrix is within its own rounding of a singular one."""
        if not self.usable:
            return not self.finite
        (rows, columns), eps = self._scales, self._precision.eps
        probe = self.plan.pattern.probe
        x = self.solve((probe / rows)[None], False, 1e-2 / len(probe) ** 0.5)[0] / columns
        length = _norm(x)
        if length * eps < 1e-4:
            return False
        # A step of inverse iteration, for the smallest singular value.
        x = self.solve((x.conj() / length / columns)[None], True, 1e-2)[0] / rows
        return not _norm(x) * eps < 1

    @functools.cached_property
    def _sparse(self) -> scipy.sparse.csr_array:
        matrix = self.plan.pattern.matrix
        layout = matrix.indices, matrix.indptr
        return scipy.sparse.csr_array((self._entries, *layout), matrix.shape)

    def _product(self, transpose: bool) -> Callable[[np.ndarray], np.ndarray]:
        matrix = self._sparse.T if transpose else self._sparse
        return lambda x: (matrix @ x.T).T

    @functools.cached_property
    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        """Multipliers that bring the sum of each row, and then each column, to one."""
        pattern, sizes = self.plan.pattern, np.abs(self._entries)
        rows = _reciprocal(np.bincount(pattern.rows, sizes))
        sums = np.bincount(pattern.matrix.indices, sizes * rows[pattern.rows])
        return rows, _reciprocal(sums)

    def _misses_entries(self) -> bool:
        probe = self.plan.pattern.probe
        error = np.abs(self._sparse @ probe - self.values[-1])
        return not np.all(error * self._scales[0] <= self._precision.eps**0.5)

    def _factorise(self) -> None:
        self.inverse = None  # The old factors go before the new ones are made.
        pattern, (rows, columns) = self.plan.pattern, self._scales
        scales = rows[pattern.rows] * columns[pattern.matrix.indices]
        lu = self.plan.factorise(self._entries * scales)
        self.inverse = None if lu is None else Inverse(lu, rows, columns)
        self.exact = True

    def _refine(self, x: np.ndarray, b: np.ndarray, transpose: bool) -> np.ndarray:
        """`x` after a step of refinement, if preferring diagonal pivots lost accuracy."""
        assert self.inverse is not None
        weights, units = self._scales[::-1] if transpose else self._scales
        residual = b - self._product(transpose)(x)
        error = np.abs(weights * residual).max(axis=1)
        if np.any(error > _BACKWARD_ERROR * np.abs(x / units).max(axis=1)):
            return x + self.inverse(residual, transpose)
        return x

    def _iterate(self, b: np.ndarray, transpose: bool, rtol: float) -> np.ndarray | None:
        """Generalised conjugate residuals, preconditioned by the earlier factors.

        It gives up as soon as its rate shows that a factorisation would be quicker.
        """
        inverse, weights = self.inverse, self._scales[transpose]
        if inverse is None or self._spent >= _SOLVES_PER_FACTORISATION:
            return None
        product = self._product(transpose)
        rtol = max(rtol, _RTOL_FLOOR[self._precision.dtype.itemsize])
        unit = np.abs(weights * b).max()
        x, residual = np.zeros_like(weights * b), weights * b / unit
        start = _norm(residual)
        searched: list[tuple[np.ndarray, np.ndarray]] = []
        for step in range(1, _MAX_ITERATIONS + 1):
            self._spent += 1
            direction = inverse(residual / weights, transpose)
            image = weights * product(direction)
            for old_direction, old_image in searched:
                overlap = _dot(old_image, image)
                direction -= overlap * old_direction
                image -= overlap * old_image
            length = _norm(image)
            searched.append((direction / length, image / length))
            weight = _dot(image, residual) / length**2
            x, residual = x + weight * direction, residual - weight * image
            reduction = _norm(residual) / start
            if reduction <= rtol:
                return x * unit
            # The first steps are the slowest, so they get two more steps' credit.
            if not reduction <= rtol ** ((step - 2) / _MAX_ITERATIONS):
                break
        return None


# BLAS would wake its threads for these, and they would contend with XLA's.
def _dot(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.einsum("i,i->", u.conj(), v)


def _norm(x: np.ndarray) -> np.ndarray:
    return np.sqrt(_dot(x, x).real)


def _reciprocal(x: np.ndarray) -> np.ndarray:
    return 1 / np.where(x > 0, x, 1)
