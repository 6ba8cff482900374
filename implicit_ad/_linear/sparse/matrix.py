"""A sparse matrix on the host, solved by factors or a hierarchy, perhaps another's."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from .factorisations import LU, Plan
from .multigrid import Hierarchy
from .pattern import probe
from .policy import Policy
from .store import return_free_memory

# A factorisation costs about as much as this many solves with it.
_SOLVES_PER_FACTORISATION = 24
# The most iterations on the factors, and on the hierarchy, of an earlier matrix.
_MAX_ITERATIONS, _MAX_STALE_CYCLES = 12, 20
_RTOL_FLOOR = {8: 1e-12, 4: 1e-7}
_BACKWARD_ERROR = 1e-14
# A free body has six null vectors.
_MAX_PINNINGS = 7
# What Python holds for a matrix, however small.
_OVERHEAD = 8192
# A pass over the entries takes so many at a time, whose temporaries stay in the cache.
_CHUNK = 2**15
# The inverse of a matrix of more bytes takes hundreds of megabytes.
_LARGE = 2**24


class Inverse(NamedTuple):
    """The factors of `diag(rows) A diag(columns)`, or a multigrid cycle for that.
    `None` stands for ones."""

    lu: LU
    rows: np.ndarray | None
    columns: np.ndarray | None
    cycles: bool = False

    def __call__(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        """The solution for `b`, or for each row of `b`."""
        before, after = (self.rows, self.columns)[:: -1 if transpose else 1]
        return _times(after, self.lu.solve(_times(before, b).T, transpose).T)


class Matrix:
    """The matrix with these compressed values. All its arithmetic is in 64 bits.

    Attributes:
        values: What `Pattern.compress` gave.
        usable: Whether it is finite, and all within the pattern.
        inverse: Its `own`, or else that of an `earlier` matrix, which is then spent: this
            one takes over its arrays, since fresh pages cost more than filling them.
        stalled: Multigrid has failed, on it or on the earlier one.
        pinned: It was singular, and has been changed to hold some unknowns.
    """

    def __init__(
        self, plan: Plan, values: np.ndarray, policy: Policy, earlier: Matrix | None
    ) -> None:
        self.plan, self.policy = plan, policy
        self.inverse: Inverse | None = None if earlier is None else earlier.inverse
        self.stalled: bool = policy.automatic and earlier is not None and earlier.stalled
        self.own, self.pinned, self._spent = False, False, 0
        self._precision = np.finfo(values.dtype)
        sources, wide = plan.pattern.sources, np.result_type(values.dtype, np.float64)
        self.values: np.ndarray = (
            np.empty_like(values) if earlier is None else earlier.values
        )
        self._entries: np.ndarray = (
            np.empty(len(sources), wide) if earlier is None else earlier._entries
        )
        self.values[...] = values
        for start in range(0, len(sources), _CHUNK):
            part = slice(start, start + _CHUNK)
            self._entries[part] = values.take(sources[part])
        finite = bool(np.isfinite(self._entries).all())
        self.usable = finite and not (plan.pattern.given and self._misses_entries())

    @property
    def nbytes(self) -> int:
        factors = 0 if self.inverse is None else self.inverse.lu.nbytes
        return 2 * self.values.nbytes + self._entries.nbytes + factors + _OVERHEAD

    def solve(self, b: np.ndarray, transpose: bool, rtol: float) -> np.ndarray:
        """The solution for each row of `b`, or NaN."""
        b = b.astype(self._entries.dtype, copy=False)
        while self.usable:
            if (inverse := self.inverse) is not None and self.own and not inverse.cycles:
                x = inverse(b, transpose)
                return x if self.plan.banded else self._refine(x, b, transpose)
            if inverse is not None and (inverse.cycles or len(b) == 1):
                if (x := self._iterate_each(b, transpose, rtol)) is not None:
                    return x
                self.stalled |= self.own
            del inverse  # The old one goes before the new one is made.
            if not self._renew():
                break
        return np.where(b.any(axis=1, keepdims=True), np.nan, b)

    @functools.cached_property
    def _sparse(self) -> scipy.sparse.csr_array:
        return self._with(self._entries)

    def _with(self, entries: np.ndarray) -> scipy.sparse.csr_array:
        matrix = self.plan.pattern.matrix
        return scipy.sparse.csr_array(
            (entries, matrix.indices, matrix.indptr), matrix.shape
        )

    def _product(self, transpose: bool) -> Callable[[np.ndarray], np.ndarray]:
        matrix = self._sparse.T if transpose else self._sparse
        return lambda x: (matrix @ x.T).T

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        """Multipliers that bring the sum of each row to one."""
        starts, sums = self.plan.pattern.matrix.indptr, []
        count = max(_CHUNK * (len(starts) - 1) // len(self._entries), 1)
        for first in range(0, len(starts) - 1, count):
            # No row is empty, since each has its diagonal.
            bounds = starts[first : first + count + 1]
            sizes = np.abs(self._entries[bounds[0] : bounds[-1]])
            sums.append(np.add.reduceat(sizes, bounds[:-1] - bounds[0]))
        return _reciprocal(np.concatenate(sums))

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        """Those that then do so for each column."""
        return _reciprocal(self._rows @ self._with(np.abs(self._entries)))

    def _misses_entries(self) -> bool:
        error = np.abs(self._sparse @ probe(len(self._rows)) - self.values[-1])
        return not np.all(error * self._rows <= self._precision.eps**0.5)

    def _renew(self) -> bool:
        """Make its own inverse, by the next method that is left, if there is one."""
        pattern, tried = self.plan.pattern, self.own and self.inverse is None
        self.inverse, self.own = None, True
        if self._entries.nbytes > _LARGE:
            return_free_memory()
        if not (tried or self.stalled) and self.policy.cycles(pattern):
            self.inverse = self._regular(self._hierarchy)
            self.stalled = self.inverse is None
        if not tried and self.inverse is None and self.policy.factorises(pattern):
            self.inverse = self._regular(self._factors)
        return self.inverse is not None

    def _regular(self, invert: Callable[[], Inverse | None]) -> Inverse | None:
        """The inverse, once an unknown is pinned for each null vector.

        That leaves a solution of a consistent system, and is as well conditioned.
        """
        for _ in range(_MAX_PINNINGS):
            inverse = invert()
            if inverse is None or self.policy.stepper:
                return inverse
            if not (pins := self._floating(inverse)).size:
                return inverse
            del inverse
            self._entries[self.plan.pattern.diagonal[pins]] += self._pin(pins)
            self.pinned = True
        return None

    def _floating(self, inverse: Inverse) -> np.ndarray:
        """In each connected part that has a null vector, the unknown where that peaks."""
        rows, columns, n = self._rows, self._columns, self.plan.pattern.size
        # The rounding errors of the entries average out along a vector that is smooth.
        least = max(np.finfo(float).eps, 4 * self._precision.eps / n**0.5)
        x = inverse(probe(n) / rows, False) / columns
        if not (length := _norm(x)) * least > 1e-4:
            return np.zeros(0, int)
        left = inverse(x.conj() / length / columns, True) / rows
        graph = self._with(self._entries != 0).copy()
        graph.eliminate_zeros()
        count, parts = scipy.sparse.csgraph.connected_components(graph, directed=False)
        before, after = (
            np.bincount(parts, np.abs(v) ** 2, count) ** 0.5 for v in (x / length, left)
        )
        order = np.lexsort((np.abs(x * left), parts))
        peaks = order[np.cumsum(np.bincount(parts)) - 1]
        return peaks[after * least > before]

    def _pin(self, pins: np.ndarray) -> np.ndarray:
        """What to add to their diagonal entries: as much as the row, with their sign."""
        diagonal = self._entries[self.plan.pattern.diagonal[pins]].real
        return np.where(diagonal < 0, -1, 1) / self._rows[pins]

    def _factors(self) -> Inverse | None:
        pattern, rows, columns = self.plan.pattern, self._rows, self._columns
        scaled = self._entries * (rows[pattern.rows] * columns[pattern.matrix.indices])
        lu = self.plan.factorise(scaled)
        if lu is None and not self.policy.stepper:
            # One rounding error lets an exactly singular matrix be examined.
            scaled[pattern.diagonal] += np.finfo(float).eps / 2
            lu = self.plan.factorise(scaled)
        return None if lu is None else Inverse(lu, rows, columns)

    def _hierarchy(self) -> Inverse | None:
        """For the real part, with a positive diagonal. A sweep needs no zero there."""
        signs = np.sign(self._sparse.diagonal().real)
        if not signs.all():
            return None
        entries, rows = self._entries.real, None if signs.min() > 0 else signs
        flipped = entries if rows is None else entries * rows[self.plan.pattern.rows]
        cycle = Hierarchy(self._with(np.ascontiguousarray(flipped)), probe(len(signs)))
        return Inverse(LU(cycle, cycle.nbytes), rows, None, cycles=True)

    def _refine(self, x: np.ndarray, b: np.ndarray, transpose: bool) -> np.ndarray:
        """`x` after a step of refinement, if preferring diagonal pivots lost accuracy."""
        assert self.inverse is not None
        weights, units = (self._rows, self._columns)[:: -1 if transpose else 1]
        residual = b - self._product(transpose)(x)
        error = np.abs(weights * residual).max(axis=1)
        if np.any(error > _BACKWARD_ERROR * np.abs(x / units).max(axis=1)):
            return x + self.inverse(residual, transpose)
        return x

    def _iterate_each(self, b: np.ndarray, transpose: bool, rtol: float) -> Any:
        x = np.zeros_like(b)
        for i in np.flatnonzero(b.any(axis=1)):
            if not np.isfinite(b[i]).all():
                x[i] = np.nan
            elif (found := self._iterate(b[i], transpose, rtol)) is not None:
                x[i] = found
            else:
                return None
        return x

    def _iterate(self, b: np.ndarray, transpose: bool, rtol: float) -> np.ndarray | None:
        """Generalised conjugate residuals on earlier factors, or on a hierarchy flexible
        conjugate gradients (Notay, 2000), whose residual may rise before it falls.

        It gives up as soon as its rate shows that it would not end in time.
        """
        inverse: Any = self.inverse
        size, weights = (
            self._precision.dtype.itemsize,
            self._columns if transpose else self._rows,
        )
        if inverse.cycles:
            floor, most = self.policy.rtol, self.policy.max_steps
            # The first steps are the slowest, so they get some steps' credit.
            most, credit = (
                (most, most / 4) if self.own else (min(most, _MAX_STALE_CYCLES), 4)
            )
            tested = lambda direction, image: _times(inverse.rows, direction)
        elif self._spent < _SOLVES_PER_FACTORISATION:
            floor, most, credit = _RTOL_FLOOR[size], _MAX_ITERATIONS, 2
            tested = lambda direction, image: weights**2 * image
        else:
            return None
        product, rtol = self._product(transpose), max(rtol, floor)
        unit = np.abs(weights * b).max()
        x, residual, spare = np.zeros_like(b), b / unit, np.empty_like(b)
        start = _norm(weights * residual)
        searched: Any = collections.deque(maxlen=1 if inverse.cycles else None)
        for step in range(1, most + 1):
            self._spent += 1
            direction = inverse(residual, transpose)
            image = product(direction)
            for old_direction, old_image, old_test, old_square in searched:
                overlap = _dot(old_test, image) / old_square
                direction -= np.multiply(overlap, old_direction, out=spare)
                image -= np.multiply(overlap, old_image, out=spare)
            test = tested(direction, image)
            square = _dot(test, image)
            searched.append((direction, image, test, square))
            weight = _dot(test, residual) / square
            x += np.multiply(weight, direction, out=spare)
            residual -= np.multiply(weight, image, out=spare)
            reduction = _norm(np.multiply(weights, residual, out=spare)) / start
            if reduction <= rtol:
                return x * unit
            if step > credit and not reduction <= max(rtol, 1e-16) ** (
                (step - credit) / most
            ):
                break
        return None


def _times(scales: np.ndarray | None, x: np.ndarray) -> np.ndarray:
    return x if scales is None else scales * x


# BLAS would wake its threads for these, and they would contend with XLA's.
def _dot(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.einsum("i,i->", u.conj(), v)


def _norm(x: np.ndarray) -> np.ndarray:
    return np.sqrt(_dot(x, x).real)


def _reciprocal(x: np.ndarray) -> np.ndarray:
    return 1 / np.where(x > 0, x, 1)
