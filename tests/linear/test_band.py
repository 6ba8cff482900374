"""The band's factorisations in the program, against NumPy's dense ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose

from implicit_ad._linear.backend import Operator
from implicit_ad._linear.sparse.band import BandLU, Condensed
from implicit_ad._linear.sparse.packed import Packed
from implicit_ad._linear.sparse.pattern import Pattern

N = 90


def packed(matrix):
    places = scipy.sparse.csr_array(matrix)
    numbers, places.data = jnp.append(places.data, 0), np.arange(places.nnz)
    return Packed.of(numbers, places)


def stages(reach, rows):
    """A Hessian with no diagonal and a Jacobian, whose bands are hidden by shuffling."""
    random = np.random.default_rng(reach)
    near = np.abs(np.arange(N)[:, None] - np.arange(N)) <= reach
    hessian, jacobian = near * random.normal(size=(2, N, N))
    hessian, order = np.triu(hessian, 1), random.permutation(N)
    return (hessian + hessian.T)[order][:, order], jacobian[::3][:rows, order]


@pytest.mark.parametrize(("reach", "rows"), [(1, 0), (2, 30), (9, 30)])
def test_a_saddle_with_zeros_on_its_diagonal_is_solved(reach, rows):
    h, j = stages(reach, rows)
    dense = np.block([[h, j.T], [j, np.zeros((rows, rows))]])
    backend, b = BandLU(Pattern.of(dense, given=False)), np.cos(np.arange(N + rows))

    @jax.jit
    def solve(b):
        saddle = Packed.saddle(packed(h), packed(j), packed(j.T))
        factors = backend.factorise(Operator(saddle.times, b, (), packed=saddle))
        return backend.solve(factors, saddle.times, b, False, None)

    (x, ok), exact = solve(b), np.linalg.solve(dense, b)
    assert ok
    assert_allclose(x, exact, atol=1e-14 * np.linalg.cond(dense) * np.abs(exact).max())


@pytest.mark.parametrize("rows", [0, 30])
def test_a_condensed_band_is_positive_from_its_least_eigenvalue_on(rows):
    (h, j), weights = stages(2, rows), np.linspace(1, 9, rows)
    dense = h + j.T * weights @ j

    @jax.jit
    def test(more):
        matrix = Condensed.of(packed(h), packed(j), jnp.array(weights))
        return matrix.is_positive(more), matrix.diagonal

    for free in (np.arange(N) >= 0, np.arange(N) % 2 == 0):
        least = np.linalg.eigvalsh(dense[free][:, free])[0]
        for margin in (-1e-9, 1e-9):
            positive, diagonal = test(np.where(free, margin - least, np.inf))
            assert positive == (margin > 0)
    assert_allclose(diagonal, dense.diagonal(), rtol=1e-14)
