"""Where a Jacobian's entries are, and how to get them all from a few products."""

from __future__ import annotations

import functools
import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Inexact

from ..backend import Operator, map_products

# A row with this many more entries than the rest is cheaper by a transposed product.
_LONG_ROW = 32
# Products with more entries than this are made one by one, which saves their memory.
_MAX_AT_ONCE = 2**20


class Band(NamedTuple):
    """An `order` of the unknowns, and how far the entries then reach below the diagonal
    and above it."""

    order: np.ndarray
    lower: int
    upper: int


class Pattern:
    """A square sparsity pattern with its diagonal. It compares by value.

    Attributes:
        matrix: The pattern, in sorted compressed rows.
        given: Whether it comes from a user or from their data, so that it is checked.
    """

    def __init__(self, matrix: scipy.sparse.csr_array, given: bool, key: bytes) -> None:
        self.matrix, self.given, self.key = matrix, given, key
        self.size = matrix.shape[0]

    @classmethod
    def of(cls, entries: Any, *, given: bool) -> "Pattern":
        """From a SciPy array, all of whose stored entries count."""
        entries = scipy.sparse.coo_array(entries)
        diagonal = np.arange(entries.shape[0])
        where = [np.concatenate([x, diagonal]).astype(np.int32) for x in entries.coords]
        ones = np.ones(len(where[0]), bool)
        matrix = scipy.sparse.csr_array((ones, where), entries.shape)
        matrix.sum_duplicates()
        content = matrix.indptr.tobytes() + matrix.indices.tobytes() + bytes([given])
        key = hashlib.sha256(content).digest()
        return _shared(cls(matrix, given, key))

    @classmethod
    def at(cls, where: list[tuple[int, int]], n: int) -> "Pattern":
        """From each entry's row and column."""
        entries = np.ones(len(where), bool), np.array(where, np.int32).reshape(-1, 2).T
        return cls.of(scipy.sparse.coo_array(entries, (n, n)), given=False)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self.key == other.key

    def __repr__(self) -> str:
        return f"Pattern(size={self.size}, entries={self.matrix.nnz})"

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The row of each entry."""
        lengths = np.diff(self.matrix.indptr)
        return np.repeat(np.arange(self.size, dtype=np.int32), lengths)

    @functools.cached_property
    def diagonal(self) -> np.ndarray:
        """Which of the entries are on it."""
        return np.flatnonzero(self.rows == self.matrix.indices)

    @functools.cached_property
    def long_rows(self) -> np.ndarray:
        """Rows, such as an integral constraint, that would each take many colours."""
        lengths = np.diff(self.matrix.indptr)
        longest = np.argsort(-lengths, kind="stable")
        products = np.arange(self.size) + lengths[longest]
        best = int(np.argmin(products))
        return np.sort(longest[: best if products[best] + _LONG_ROW < products[0] else 0])

    @functools.cached_property
    def colours(self) -> np.ndarray:
        """A colour for each column, such that no two in a row are alike."""
        short = ~np.isin(self.rows, self.long_rows)
        return _colour(self.rows[short], self.matrix.indices[short], self.size)

    @functools.cached_property
    def products(self) -> int:
        """The number of rows that `compress` returns."""
        return int(self.colours.max()) + 1 + self.given + len(self.long_rows)

    def compress(self, operator: Operator) -> Inexact[Array, "products n"]:
        """The long rows, the sum of the columns of each colour, and last, if the
        pattern was given, the product with `probe`."""
        dtype = operator.like.dtype
        count = int(self.colours.max()) + 1

        def product(colour: Array) -> Array:
            seed = (self.colours == colour).astype(dtype)
            if self.given:
                seed = jnp.where(colour < count, seed, probe(self.size).astype(dtype))
            return operator.matvec(seed)

        each = map_products if count * self.size <= _MAX_AT_ONCE else jax.lax.map
        columns = each(product, jnp.arange(count + self.given, dtype=np.int32))
        if not len(self.long_rows):
            return columns
        transpose = jax.linear_transpose(operator.matvec, operator.like)
        units = jax.nn.one_hot(self.long_rows, self.size, dtype=dtype)
        (rows,) = jax.vmap(transpose)(units)
        return jnp.concatenate([rows, columns])

    @functools.cached_property
    def sources(self) -> np.ndarray:
        """Where each entry is in the flattened result of `compress`."""
        rows, columns, long = self.rows, self.matrix.indices, self.long_rows
        by_colour = (len(long) + self.colours[columns].astype(np.intp)) * self.size + rows
        by_row = np.searchsorted(long, rows) * self.size + columns
        sources = np.where(np.isin(rows, long), by_row, by_colour)
        return sources.astype(np.min_scalar_type(self.products * self.size))

    @functools.cached_property
    def band(self) -> Band:
        """In the reverse Cuthill-McKee order, unless its own is as narrow."""
        order, rows, columns = np.arange(self.size), self.rows, self.matrix.indices
        if (width := np.ptp(rows - columns)) > 2:
            narrow = scipy.sparse.csgraph.reverse_cuthill_mckee(self.matrix)
            place = np.argsort(narrow).astype(np.int32)
            if np.ptp(place[rows] - place[columns]) < width:
                order, rows, columns = narrow, place[rows], place[columns]
        lower, upper = (rows - columns).max(), (columns - rows).max()
        return Band(order, max(1, int(lower)), max(1, int(upper)))

    @functools.cached_property
    def separator(self) -> int:
        """About how many unknowns cut the problem in two.

        A factorisation fills a dense block of that size.
        """
        graph = self.matrix + self.matrix.T
        degrees = np.diff(graph.indptr)
        ordinary = degrees <= 10 * np.median(degrees) + _LONG_ROW
        graph = graph[ordinary][:, ordinary]
        place = np.argsort(scipy.sparse.csgraph.reverse_cuthill_mckee(graph, True))
        rows, columns = graph.nonzero()
        return int(np.abs(place[rows] - place[columns]).max() + np.sum(~ordinary))


@functools.lru_cache(maxsize=4)
def probe(n: int) -> np.ndarray:
    """A fixed random vector, with no small entries."""
    random = np.random.default_rng(0)
    return (random.choice([-1, 1], n) * random.uniform(0.5, 1.5, n)).astype(np.float32)


@functools.lru_cache(maxsize=8)
def _shared(pattern: Pattern) -> Pattern:
    """A recent pattern that equals this one, and so need not be coloured again."""
    return pattern


def _colour(rows: np.ndarray, columns: np.ndarray, n: int) -> np.ndarray:
    """In turn, if a short cycle keeps the diagonals apart, as for a stencil. Otherwise
    each takes the first colour that fits."""
    offsets = np.flatnonzero(np.bincount(columns - rows + n))
    longest = int(np.bincount(rows).max())
    for cycle in range(len(offsets), longest + longest // 2 + 1):
        if len(set((offsets % cycle).tolist())) == len(offsets):
            return np.arange(n, dtype=np.int32) % cycle
    where = np.ones(len(rows), bool), (rows, columns)
    by_column = scipy.sparse.csc_array(where, (n, n))
    taken, colours = [0] * n, np.zeros(n, np.int32)
    for j, members in enumerate(np.split(by_column.indices, by_column.indptr[1:-1])):
        mask = 0
        for i in members.tolist():
            mask |= taken[i]
        lowest_free = ~mask & (mask + 1)
        colours[j] = lowest_free.bit_length() - 1
        for i in members.tolist():
            taken[i] |= lowest_free
    return colours
