"""The functions that a compiled program calls on the host.

Each gets the matrix's values and finds its factors in the store, or makes them. So it
is a pure function, up to the tolerance of a solve. Any indices of a mesh come first.
"""

import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from ..._compile.callback import members
from .factorisations import plan_for
from .inertia import negative_curvature
from .matrix import Matrix
from .mesh import Finder
from .pattern import Pattern
from .policy import Policy
from .store import keeper, store

# XLA makes independent calls at once, and they may be for the same matrix.
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Forget:
    """Drops the factors for a `source`, so that no solve depends on the one before it."""

    source: Pattern | Finder

    def __call__(self, zero: np.ndarray) -> np.ndarray:
        store.discard(lambda key: key[0] == self.source)
        return zero


@dataclasses.dataclass(frozen=True)
class Solve:
    """Solves for `b` to `rtol`, with each matrix of a batch. A failure is NaN.

    Attributes:
        source: The pattern of the matrices, or what finds it.
        reuse: Whether the factors of the last matrix may precondition this one.
        exact: Whether a singular matrix is a failure.
    """

    source: Pattern | Finder
    policy: Policy
    reuse: bool
    transpose: bool = False
    exact: bool = False

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        *given, rtol, b = arrays
        x = np.full_like(b, np.nan)
        for matrix, part in self._matrices(given, b.ndim - 1):
            right = b[part].reshape(-1, b.shape[-1])
            if right.any():
                right = matrix.solve(right, self.transpose, float(rtol.min()))
            if not (self.exact and matrix.pinned):
                x[part] = right.reshape(x[part].shape)
        return x

    def _matrices(self, given: list, depth: int) -> Iterator[tuple[Matrix, tuple]]:
        """Each matrix that has a pattern, and the part of the batch which shares it."""
        for index, (member, part) in enumerate(members(given, depth)):
            pattern, values = self._unpack(member)
            if pattern is None:
                continue
            key = self.source, values.dtype.char, index
            with _lock, np.errstate(all="ignore"):
                matrix = self._matrix(store.pop(key), pattern, values)
                store.put(key, matrix, matrix.nbytes)
                yield matrix, part
                store.put(key, matrix, matrix.nbytes)

    def _unpack(self, member: list) -> tuple[Pattern | None, np.ndarray]:
        *indices, values = member
        source = self.source
        pattern = source if isinstance(source, Pattern) else source.pattern(indices)
        if pattern is not None and len(values) > pattern.products:
            values = np.concatenate([values[: pattern.products - 1], values[-1:]])
        return pattern, values

    def _matrix(self, last: Any, pattern: Pattern, values: np.ndarray) -> Matrix:
        known = last is not None and (last.plan.pattern, last.policy) == (
            pattern,
            self.policy,
        )
        if known and np.array_equal(last.values, values):
            return last
        keeper.start()
        return Matrix(
            plan_for(pattern), values, self.policy, last if known and self.reuse else None
        )


@dataclasses.dataclass(frozen=True)
class NegativeCurvature(Solve):
    """Gives `inertia.negative_curvature` for each matrix of a batch, or NaN for one that
    is too large to factorise."""

    n: int = 0

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        *given, like = arrays
        found = np.full_like(like, np.nan)
        for member, part in members(given, like.ndim - 1):
            pattern, values = self._unpack(member)
            if pattern is not None and self.policy.factorises(pattern):
                entries = values.take(pattern.sources).astype(float)
                layout = pattern.matrix.indices, pattern.matrix.indptr
                matrix = scipy.sparse.csr_array((entries, *layout), pattern.matrix.shape)
                eps = float(np.finfo(values.dtype).eps)
                found[part] = negative_curvature(matrix, self.n, eps)
        return found
