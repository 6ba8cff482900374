"""The functions that a compiled program calls on the host. None of them calls JAX.

Each gets the matrix's values and finds its factors in the store, or makes them. So it
is a pure function, up to the tolerance of a solve.
"""

import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from .factorisations import plan_for
from .matrix import Matrix
from .pattern import Pattern
from .store import keeper, store

# XLA makes independent calls at once, and they may be for the same matrix.
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Forget:
    """Drops a pattern's factors, so that no solve depends on the one before it."""

    pattern: Pattern

    def __call__(self, zero: np.ndarray) -> np.ndarray:
        store.discard(lambda key: key[0] == self.pattern.key)
        return zero


@dataclasses.dataclass(frozen=True)
class Solve:
    """Solves with each matrix of a batch. A failure is NaN.

    Attributes:
        pattern: That of the matrices.
        reuse: Whether the factors of the last matrix may precondition this one.
        transpose: Whether to solve with the transpose.
    """

    pattern: Pattern
    reuse: bool
    transpose: bool = False

    def __call__(self, values: np.ndarray, rtol: np.ndarray, b: np.ndarray) -> np.ndarray:
        tightest = min(rtol.flat)
        if values.ndim == 2:
            return self._solve(values, 0, tightest, b)
        x = np.empty_like(b)
        for member, own, part in _members(values):
            x[part] = self._solve(own, member, tightest, b[part])
        return x

    def _solve(self, values: np.ndarray, member: int, rtol: Any, b: np.ndarray) -> Any:
        if self.reuse and not b.any():
            return np.zeros_like(b)
        with _lock, np.errstate(all="ignore"):
            matrix = self._matrix(values, member)
            held = matrix.inverse
            x = matrix.solve(b.reshape(-1, b.shape[-1]), self.transpose, float(rtol))
        if matrix.inverse is not held:
            self._keep(matrix, member)
        return x.reshape(b.shape)

    def _key(self, values: np.ndarray, member: int) -> tuple:
        return self.pattern.key, values.dtype.char, member

    def _matrix(self, values: np.ndarray, member: int) -> Matrix:
        last = store.get(self._key(values, member))
        if last is not None and (last.values == values).all():
            return last
        keeper.start()
        earlier = last.inverse if last is not None and self.reuse else None
        matrix = Matrix(plan_for(self.pattern), values, earlier)
        self._keep(matrix, member)
        return matrix

    def _keep(self, matrix: Matrix, member: int) -> None:
        store.put(self._key(matrix.values, member), matrix, matrix.nbytes)


class IsSingular(Solve):
    """Gives one for each matrix of a batch that is singular, and zero for the others."""

    def __call__(self, values: np.ndarray, _: np.ndarray, like: np.ndarray) -> np.ndarray:
        singular = np.zeros_like(like)
        with _lock, np.errstate(all="ignore"):
            for member, own, part in _members(values):
                matrix = self._matrix(own, member)
                singular[part] = matrix.is_singular()
                self._keep(matrix, member)
        return singular


def _members(values: np.ndarray) -> Iterator[tuple[int, np.ndarray, tuple]]:
    """Each matrix's number and values, and the part of a batch which shares it."""
    shape = values.shape[:-2]
    for member, index in enumerate(np.ndindex(*shape)):
        pairs = zip(index, shape, strict=True)
        yield member, values[index], tuple(i if n > 1 else slice(None) for i, n in pairs)
