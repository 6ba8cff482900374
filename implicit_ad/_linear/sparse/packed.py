"""A sparse matrix in the program, with every row padded to the longest (ELLPACK)."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from ..._core.vectors import Vector


class Packed(NamedTuple):
    """Each row of the matrix is a column of these, so that its sums are of vectors.

    Attributes:
        entries: Zero in the padding.
        columns: That of each entry. The padding repeats its row's last, if any.
    """

    entries: Array
    columns: np.ndarray

    @classmethod
    def of(cls, numbers: Vector, places: scipy.sparse.csr_array) -> "Packed":
        """The entries are those of `numbers` at the `places` that a matrix stores."""
        lengths = np.diff(places.indptr)
        depth = np.arange(lengths.max(initial=1))[:, None]
        which = np.maximum(places.indptr[:-1] + np.minimum(depth, lengths - 1), 0)
        table = lambda x: np.append(x, 0)[which]
        entries = gathered(numbers, table(places.data))
        return cls(jnp.where(depth < lengths, entries, 0), table(places.indices))

    @classmethod
    def saddle(cls, h: "Packed", j: "Packed", transposed: "Packed") -> "Packed":
        """`[[H, J'], [J, 0]]`."""
        n = h.columns.shape[1]
        entries = jnp.concatenate([h.entries, transposed.entries])
        # With no rows in `J`, the padding of its transpose has no column to point at.
        offset = n if j.columns.size else 0
        columns = np.concatenate([h.columns, transposed.columns + offset])
        depth = max(len(columns), len(j.columns))
        padding = lambda x: ((0, depth - len(x)), (0, 0))
        return cls(
            jnp.hstack([jnp.pad(x, padding(x)) for x in (entries, j.entries)]),
            np.hstack([np.pad(x, padding(x)) for x in (columns, j.columns)]),
        )

    def scaled(self, scales: Vector, diagonal: Vector) -> "Packed":
        """A square one with `scales` on both sides, and then `diagonal` added."""
        entries = jnp.vstack([scales[None] * self._terms(scales), diagonal])
        return Packed(entries, np.vstack([self.columns, np.arange(len(diagonal))]))

    def pattern(self, columns: int) -> scipy.sparse.csr_array:
        """Where it may have entries, if it has so many `columns`."""
        count = self.columns.shape[1]
        where = np.tile(np.arange(count), len(self.columns)), self.columns.ravel()
        ones = np.ones(self.columns.size, bool)
        return scipy.sparse.csr_array((ones, where), (count, columns))

    def times(self, v: Vector) -> Vector:
        return self._terms(v).sum(axis=0)

    def norms(self, v: Vector) -> Vector:
        """The length of each row of the matrix times `diag(v)`."""
        return jnp.sqrt((self._terms(v) ** 2).sum(axis=0))

    def _terms(self, v: Vector) -> Array:
        if not v.size:
            return self.entries
        return self.entries * gathered(v, self.columns)


def gathered(x: Vector, places: np.ndarray) -> Array:
    """`x[places]`, for places that are known to be in range."""
    return x.at[places.astype(np.int32)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
