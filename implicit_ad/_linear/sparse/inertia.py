"""Whether a sparse Hessian curves down along its constraints, by Sylvester's law.

For `[[H, J'], [J, -D]]`, it does not if `H + weight J' J` is positive definite for some
weight (Finsler, 1937). Elimination with diagonal pivots tells that by their signs. A
dense row of `J` would fill the matrix, so it stays as a border, with one negative pivot.
"""

from functools import partial

import numpy as np
import scipy

from .factorisations import MAX_BAND
from .store import keeper

_LONG_ROW = 64
_DIAGONAL_PIVOTS = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}


def negative_curvature(matrix: scipy.sparse.csr_array, n: int, eps: float) -> np.ndarray:
    """A direction in which it curves down by more than rounding, or zeros.

    `H` is the first `n` rows and columns, whose entries have the precision `eps`.
    """
    found = np.zeros(matrix.shape[0])
    if not np.isfinite(matrix.data).all():
        return found
    hessian, rows, diagonal = matrix[:n, :n], matrix[n:, :n], np.abs(matrix.diagonal())
    hessian = hessian + hessian.T
    rows.eliminate_zeros()
    # Without constraints any scale will do. With them, the caller has chosen the units.
    scales = np.ones(n)
    if n == len(found):
        scales = 1 / np.sqrt(np.where(diagonal > 0, diagonal, diagonal.max() or 1))
    hessian.data *= scales[_row_of_each(hessian)] * scales[hessian.indices] / 2
    softness, unit = diagonal[n:], _row_sums(hessian, np.abs(hessian.data)).max()
    squares = _row_sums(rows, rows.data**2)
    # A small weight keeps every digit of `H`, and a large one holds the direction closer.
    weights = (1, eps**-0.25, eps**-0.5)[: 3 if rows.nnz else 1]
    for weight in weights:
        compliance = np.maximum(softness, squares / (weight * (unit or 1)))
        whole = _penalised(hessian, rows, compliance, eps)
        definite = _is_definite_band(whole) if whole.shape[0] == n else None
        if definite is False and weight != weights[-1]:
            continue
        if definite or (direction := keeper.run(partial(_downward, whole, n))) is None:
            return found
    found[:n] = scales * direction
    return found


def _penalised(
    hessian: scipy.sparse.csr_array,
    rows: scipy.sparse.csr_array,
    compliance: np.ndarray,
    eps: float,
) -> scipy.sparse.csc_array:
    """`H + J' J / compliance` and its rounding, with the long rows as a border."""
    lengths, block = np.diff(rows.indptr), hessian
    long, short = lengths > _LONG_ROW, (lengths > 0) & (lengths <= _LONG_ROW)
    if short.any():
        weighted = rows[short]
        weighted.data /= np.sqrt(compliance[short])[_row_of_each(weighted)]
        block = hessian + weighted.T @ weighted
    sizes = _row_sums(block, np.abs(block.data))
    block = block + _diagonal(16 * eps * np.where(sizes > 0, sizes, sizes.max() or 1))
    if not long.any():
        return block.T  # It is symmetric, and this is the layout that SuperLU takes.
    whole = [[block, rows[long].T], [rows[long], _diagonal(-compliance[long])]]
    return scipy.sparse.block_array(whole, format="csc")


# SciPy's own ways to do these three take longer than a small factorisation.
def _row_of_each(matrix: scipy.sparse.csr_array) -> np.ndarray:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def _row_sums(matrix: scipy.sparse.csr_array, entries: np.ndarray) -> np.ndarray:
    return np.bincount(_row_of_each(matrix), entries, matrix.shape[0])


def _diagonal(entries: np.ndarray) -> scipy.sparse.csr_array:
    places = np.arange(len(entries) + 1, dtype=np.int32)
    return scipy.sparse.csr_array((entries, places[:-1], places), (len(entries),) * 2)


def _is_definite_band(matrix: scipy.sparse.csc_array) -> bool | None:
    """By Cholesky's factorisation, or `None` if it is no narrow band."""
    place = np.argsort(scipy.sparse.csgraph.reverse_cuthill_mckee(matrix, True))
    i, j = place[_row_of_each(matrix)], place[matrix.indices]
    if (width := (i - j).max()) > MAX_BAND:
        return None
    band, lower = np.zeros((width + 1, len(place)), order="F"), i >= j
    band[(i - j)[lower], j[lower]] = matrix.data[lower]
    return scipy.linalg.lapack.dpbtrf(band, lower=True, overwrite_ab=True)[1] == 0


def _downward(matrix: scipy.sparse.csc_array, n: int) -> np.ndarray | None:
    """A direction of negative curvature in the first `n` unknowns, if there is one."""
    try:
        lu = scipy.sparse.linalg.splu(matrix, "MMD_AT_PLUS_A", **_DIAGONAL_PIVOTS)
    except RuntimeError:  # A pivot is exactly zero.
        return None
    pivots, k = lu.U.diagonal(), matrix.shape[0] - n
    if np.sum(pivots < 0) <= k:
        return None
    # The matrix is negative definite on these columns of the inverse of `U`.
    chosen = np.argsort(pivots)[: k + 1]
    columns = lu.L[:, chosen].toarray() * np.sqrt(-pivots[chosen])
    vectors = lu.solve(columns[lu.perm_r])
    # Some sum of them meets the border's equations, and so has the form that is wanted.
    mixture = np.linalg.svd((matrix @ vectors)[n:])[2][-1] if k else np.ones(1)
    return vectors[:n] @ mixture
