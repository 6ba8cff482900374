import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy

import implicit_ad as iad
from implicit_ad._linear import choice
from implicit_ad._linear.sparse import matrix, policy
from tests.linear.problems import (
    assert_solves,
    backend_for,
    both_solves,
    laplacian,
    laplacian_matrix,
    root,
)

M = 24
GRID = laplacian_matrix(M, M).toarray()
SOLVES = both_solves(iad.Multigrid(sparsity=GRID), M * M)
WIND = np.tril(GRID, -1) + np.diag(-np.tril(GRID, -1).sum(axis=1))


@pytest.fixture
def built(monkeypatch):
    """A list that grows by one for each hierarchy."""
    calls, original = [], matrix.Hierarchy
    monkeypatch.setattr(matrix, "Hierarchy", lambda *x: calls.append(1) or original(*x))
    return calls


@pytest.mark.parametrize(
    "given", [GRID, -GRID, GRID + WIND / 10, GRID + 9 * np.eye(M * M)]
)
def test_solves_with_a_matrix_and_its_transpose(given):
    assert_solves(SOLVES, given, 1e-7)


@pytest.mark.parametrize(
    "given",
    [
        GRID - 0.1 * np.eye(M * M),
        GRID - 3.1 * np.eye(M * M),
        GRID - 4 * np.eye(M * M),
        GRID + 100 * WIND,
        GRID + 30 * (np.triu(GRID) - np.tril(GRID)),
        GRID * np.random.default_rng(0).normal(size=GRID.shape),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_indefinite_or_unsymmetric_matrix_is_solved_or_fails(given):
    b = np.cos(np.arange(M * M))
    for (x, ok), a in zip(SOLVES(given, b), (given, given.T), strict=True):
        assert not ok or np.abs(a @ x - b).max() < 1e-8


def diffusion(coefficients, neighbours):
    """Between cells that share a face, or with more `neighbours` an edge too."""
    shape, n = coefficients.shape, coefficients.size
    cells = np.indices(shape).reshape(len(shape), n).T
    i, j = scipy.spatial.KDTree(cells).query_pairs(neighbours, output_type="ndarray").T
    weights = 1 / (1 / coefficients.flat[i] + 1 / coefficients.flat[j])
    graph = scipy.sparse.coo_array((weights, (i.astype("i"), j.astype("i"))), (n, n))
    held = scipy.sparse.diags_array(1.0 * (cells[:, 0] == 0))
    return scipy.sparse.csr_array(scipy.sparse.csgraph.laplacian(graph + graph.T) + held)


@pytest.mark.parametrize("shape", [(60, 60), (16, 16, 16)])
@pytest.mark.parametrize("neighbours", [1.1, 1.5])
@pytest.mark.parametrize("contrast", [1, 1e4])
def test_each_cycle_gains_most_of_a_digit(shape, neighbours, contrast):
    inclusion = np.pad(np.full(np.array(shape) - 10, contrast), 5, constant_values=1)
    a = diffusion(inclusion.astype(float), neighbours)
    exact = np.random.default_rng(0).normal(size=a.shape[0])
    cycle = functools.partial(matrix.Hierarchy(a, exact), transpose=False)
    inverse = scipy.sparse.linalg.LinearOperator(a.shape, cycle, dtype=float)
    x, _ = scipy.sparse.linalg.cg(a, a @ exact, rtol=0, maxiter=15, M=inverse)
    np.testing.assert_allclose(x, exact, atol=1e-8)


@pytest.mark.parametrize("neighbours", [1.1, 1.5])
def test_a_hierarchy_outlives_its_entries_and_has_a_transpose(neighbours):
    a = diffusion(np.ones((40, 40)), neighbours)
    a.data *= np.random.default_rng(0).uniform(0.99, 1, a.nnz) ** (a.data < 0)
    u, v = np.random.default_rng(1).normal(size=(2, 1600))
    cycle = matrix.Hierarchy(a, u)
    a.data[:] = np.nan
    assert u @ cycle(v, False) == pytest.approx(v @ cycle(u, True), rel=1e-12)


def test_a_failure_names_the_reason():
    fn = lambda u, p: laplacian(u) - 3.1 * u - p
    with pytest.raises(Exception, match="`Multigrid` needs a matrix that is definite"):
        root(fn, jnp.zeros((M, M)), 1.0, iad.Multigrid())


def test_one_hierarchy_serves_the_solve_and_the_gradient(built):
    def total(lam):
        fn = lambda u, lam: laplacian(u) * (M + 1) ** 2 - lam * jnp.exp(u)
        sol = root(fn, jnp.zeros((M, M)), lam, iad.Multigrid())
        assert sol.stats["linear_solver"] == "multigrid"
        return sol.value.sum(), sol.value

    gradient, u = jax.jit(jax.grad(total, has_aux=True))(4.0)
    source = np.exp(np.ravel(u))
    exact = np.linalg.solve(GRID * (M + 1) ** 2 - np.diag(4 * source), source).sum()
    np.testing.assert_allclose(gradient, exact, rtol=1e-8)
    assert len(built) == 1


@jax.default_device("cpu")
def test_the_default_falls_back_where_multigrid_stalls(built):
    m = 310

    @jax.jit
    @jax.grad
    def gradient(source, shift):
        fn = lambda u, _: laplacian(u) + shift * u - source
        sol = iad.root_find(fn, jnp.zeros((m, m)))
        assert sol.stats["linear_solver"] == "multigrid"
        return sol.value.sum()

    for shift in (0.0, -0.51):
        built.clear()
        found = gradient(np.ones((m, m)), shift).ravel()
        np.testing.assert_allclose(
            laplacian_matrix(m, m) @ found + shift * found, 1, 1e-7
        )
        assert len(built) == 1


@jax.default_device("cpu")
def test_a_missing_extra_is_mentioned_once_where_it_costs_much(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyamg", None)
    monkeypatch.setattr(policy, "has_pyamg", lambda: False)
    fresh = functools.cache(choice._mention_multigrid.__wrapped__)
    monkeypatch.setattr(choice, "_mention_multigrid", fresh)
    grid = lambda m: backend_for(lambda y: laplacian(y.reshape(m, m)).ravel(), m * m).name
    with pytest.warns(UserWarning, match=r"implicit_ad\[multigrid\]") as caught:
        assert [grid(310), grid(560), grid(560)] == ["sparse", "krylov", "krylov"]
    assert len(caught) == 1
    with pytest.raises(ImportError, match="multigrid"):
        iad.Multigrid()


@pytest.mark.parametrize("setting", [{"rtol": -1}, {"max_steps": 0}, {"max_steps": 1.5}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        iad.Multigrid(**setting)
