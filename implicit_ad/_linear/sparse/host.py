"""The functions that a compiled program calls on the host.

Each gets the matrix's values and finds its factors in the store, or makes them. So it
is a pure function, up to the tolerance of a solve. Any indices of a mesh come first.
"""

import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._compile.callback import members
from .factorisations import plan_for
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
    """Solves for each row of `b` to its own `rtol`, with each matrix of a batch. A
    failure is NaN.

    Attributes:
        source: The pattern of the matrices, or what finds it.
        reuse: Whether the factors of the last matrix may precondition this one.
    """

    source: Pattern | Finder
    policy: Policy
    reuse: bool
    transpose: bool = False

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        *given, rtol, b = arrays
        x, rtols = np.full_like(b, np.nan), rtol.reshape(-1, rtol.shape[-1]).min(axis=0)
        for matrix, part in self._matrices(given, b.ndim - 2):
            for row, tolerance in enumerate(rtols.tolist()):
                where = *part, row
                right = b[where].reshape(-1, b.shape[-1])
                found = (
                    matrix.solve(right, self.transpose, tolerance)
                    if right.any()
                    else right
                )
                x[where] = found.reshape(x[where].shape)
        return x

    def _matrices(self, given: list, depth: int) -> Iterator[tuple[Matrix, tuple]]:
        """Each matrix that has a pattern, and the part of the batch which shares it."""
        for member, ((*indices, values), part) in enumerate(members(given, depth)):
            source, key = self.source, (self.source, values.dtype.char, member)
            pattern = source if isinstance(source, Pattern) else source.pattern(indices)
            if pattern is None:
                continue
            if len(values) > pattern.products:
                values = np.concatenate([values[: pattern.products - 1], values[-1:]])
            with _lock, np.errstate(all="ignore"):
                matrix = self._matrix(store.get(key), pattern, values)
                store.put(key, matrix, matrix.nbytes)
                yield matrix, part
                store.put(key, matrix, matrix.nbytes)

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


class IsSingular(Solve):
    """Gives one for each matrix of a batch that is singular, and zero for the others."""

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        *given, _, like = arrays
        singular = np.zeros_like(like)
        for matrix, part in self._matrices(given, like.ndim - 2):
            singular[part] = matrix.is_singular()
        return singular
