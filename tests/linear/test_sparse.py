import functools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental.sparse import BCOO, BCSR

import implicit_ad as iad
from implicit_ad._linear import backend as backend_module
from implicit_ad._linear.backend import Operator
from implicit_ad._linear.sparse import factorisations, pattern
from implicit_ad._linear.sparse.store import Store, keeper, store
from tests.linear.problems import (
    assert_solves,
    backend_for,
    both_solves,
    derivative_only,
    laplacian,
    laplacian_matrix,
    matrices,
    root,
)
from tests.modes import MODES

M = 24
GRID = iad.SparseLU(laplacian_matrix(M, M))


@pytest.fixture
def factorised(monkeypatch):
    """A list that grows by one at each factorisation."""
    monkeypatch.setattr("implicit_ad._linear.sparse.store._IDLE_SECONDS", 3600)
    calls, original = [], factorisations.Plan.factorise
    counted = lambda *args: calls.append(1) or original(*args)
    monkeypatch.setattr(factorisations.Plan, "factorise", counted)
    return calls


def structured():
    random = np.random.default_rng(0)
    fill = lambda mask: np.where(mask, random.normal(size=mask.shape), 0)
    line, grid = laplacian_matrix(80).toarray(), laplacian_matrix(M, M).toarray()
    border = np.ones((80, 1))
    return {
        "tridiagonal": fill(line),
        "ring": fill(np.roll(np.eye(80), 1, 0) + np.roll(np.eye(80), -1, 0))
        + 3 * np.eye(80),
        "grid": grid + fill(grid) / 4,
        "weak diagonal": grid[::-1],
        "bordered": np.block([[line, border], [border.T, np.zeros((1, 1))]]),
        "complex band": np.eye(80) + (1 + 2j) * fill(line),
        "complex grid": np.eye(M * M) + (1 + 2j) * grid,
        "rows": matrices(40)["rows"],
    }


@pytest.mark.parametrize("name", structured())
def test_solves_with_a_matrix_and_its_transpose(name):
    matrix = structured()[name]
    assert_solves(both_solves(iad.SparseLU(matrix), len(matrix)), matrix, 1e-9)


def test_products_go_in_pieces_of_any_count(monkeypatch):
    monkeypatch.setattr(backend_module, "_MAX_ENTRIES", 1)
    vectors = jnp.arange(1.0, 3 * 301 + 1).reshape(301, 3)
    inner = lambda v: jax.jvp(
        jax.vmap(jnp.cumsum), (jnp.ones((2, 3)),), (jnp.stack([v, v]),)
    )
    found = backend_module.map_products(lambda v: inner(v)[1][0], vectors)
    np.testing.assert_array_equal(found, np.cumsum(vectors, axis=1))


def test_a_long_row_takes_one_product():
    assert iad.SparseLU(structured()["bordered"]).sparsity.products < 10


@pytest.mark.parametrize("mode", ["jvp", "jvp-vjp", "vjp-vjp", "vmap-vjp", "vjp-vmap"])
def test_every_mode(mode):
    weights = np.linspace(1, 2, M * M).reshape(M, M)
    fn = lambda y, p: laplacian(y**2 - p * weights) + jnp.triu(y**2 - p * weights)

    def total(p):
        y = jax.lax.stop_gradient(jnp.sqrt(p * weights))
        return derivative_only(fn, y, p, GRID).sum()

    exact = lambda p: jnp.sqrt(p * weights).sum()
    found, right = (jax.jit(MODES[mode](f))(2.0) for f in (total, exact))
    np.testing.assert_allclose(found, right, rtol=1e-8)


def bratu(u, lam):
    return laplacian(u) * (len(u) + 1) ** 2 - lam * jnp.exp(u)


def test_one_factorisation_serves_the_solve_and_the_gradient(factorised):
    def total(lam):
        u = root(bratu, jnp.zeros((M, M)), lam, GRID).value
        return u.sum(), u

    both = jax.jit(jax.grad(total, has_aux=True))
    gradient, u = jax.block_until_ready(both(4.0))
    assert len(factorised) == 1
    source = np.exp(np.ravel(u))
    jacobian = laplacian_matrix(M, M) * (M + 1) ** 2 - scipy.sparse.diags_array(
        4 * source
    )
    exact = scipy.sparse.linalg.spsolve(jacobian.tocsc(), source).sum()
    np.testing.assert_allclose(bratu(u, 4.0), 0, atol=1e-7)
    np.testing.assert_allclose(gradient, exact, rtol=1e-10)
    # What the host holds from other calls leaves no trace.
    jax.block_until_ready(both(6.0))
    assert both(4.0)[0] == gradient


def test_a_batch_of_any_size_keeps_a_factorisation_for_each_member(factorised):
    line = laplacian_matrix(12).toarray()
    solver, scales = iad.SparseLU(line), np.linspace(1, 2, 1025)
    fn = lambda y, k: k * laplacian(y) - 1
    first = lambda k: derivative_only(
        fn, np.linalg.solve(line, np.ones(12)) / k, k, solver
    )[0]
    gradient = jax.jit(jax.vmap(jax.grad(first)))(scales)
    np.testing.assert_allclose(gradient, -6 / scales**2, rtol=1e-10)
    assert len(factorised) == len(scales)


def test_many_right_hand_sides_share_a_factorisation(factorised):
    solution = lambda p: derivative_only(lambda y, p: laplacian(y) - p, 0 * p, p, GRID)
    jacobian = jax.jit(jax.jacfwd(solution))(jnp.zeros((M, M))).reshape(M * M, M * M)
    np.testing.assert_allclose(
        laplacian_matrix(M, M) @ jacobian, np.eye(M * M), atol=1e-11
    )
    assert len(factorised) == 1


@pytest.mark.parametrize("stepper", [iad.Rodas5P, iad.Radau5])
def test_a_stiff_gradient(stepper):
    # The pattern leaves out the diagonal, which is always added.
    off_diagonal = laplacian_matrix(12).toarray() < 0
    solver = stepper(1e-8, 1e-10, linear_solver=iad.SparseLU(off_diagonal))
    field, y0 = lambda t, y, k: -k * laplacian(y), np.arange(12.0)
    end = lambda k: iad.odeint(field, y0, [0, 1], k, solver=solver).value[-1].sum()
    matrix = laplacian_matrix(12).toarray()
    exact = -(matrix @ scipy.linalg.expm(-5 * matrix) @ y0).sum()
    np.testing.assert_allclose(jax.jit(jax.grad(end))(5.0), exact, rtol=1e-6)


def test_broyden_unrolls_beside_a_sparse_solver():
    matrix = laplacian_matrix(12).toarray()
    solver = iad.Broyden(linear_solver=iad.SparseLU(matrix))
    options = {"solver": solver, "adjoint": iad.UnrolledAdjoint(), "max_steps": 40}
    fn = lambda y, p: 5 * y + laplacian(y) - p
    root = lambda p: iad.root_find(fn, np.zeros(12), p, **options).value
    exact = np.linalg.solve(5 * np.eye(12) + matrix, np.ones(12))
    np.testing.assert_allclose(jax.jacfwd(root)(1.0), exact, rtol=1e-6)


def test_a_large_stiff_gradient_needs_no_settings():
    n = 300
    field, y0 = lambda t, y, k: -k * laplacian(y), np.cos(np.arange(n) / 9)

    def end(k):
        sol = iad.odeint(field, y0, [0, 0.5, 1], k)
        assert sol.stats["linear_solver"] == "sparse"
        return sol.value[-1] @ y0

    matrix = laplacian_matrix(n).toarray()
    exact = -y0 @ matrix @ scipy.linalg.expm(-5 * matrix) @ y0
    np.testing.assert_allclose(jax.jit(jax.grad(end))(5.0), exact, rtol=1e-6)


@pytest.mark.parametrize("shape, dtype", [((50,), np.float32), ((M, M), np.float64)])
def test_a_singular_matrix_fails_loudly(shape, dtype):
    # No flux leaves, so any constant can be added. Rounding hides the zero pivot.
    ones = jnp.ones(shape, dtype)
    fn = lambda y, p: (laplacian(y) - laplacian(ones) * y) / 3 - p
    solver = iad.SparseLU(laplacian_matrix(*shape))
    total = lambda p, throw: derivative_only(fn, ones, p, solver, throw).sum()
    gradient = jax.jit(jax.grad(total), static_argnums=1)
    assert np.isnan(gradient(0 * ones, False)).all()
    with pytest.raises(Exception, match="singular"):
        jax.block_until_ready(gradient(0 * ones, True))


def test_a_missed_entry_is_caught():
    fn = lambda y, p: laplacian(y).at[3].add(1e-4 * y[20]) - p
    solver = iad.SparseLU(laplacian_matrix(30))
    with pytest.raises(Exception, match="pattern misses"):
        root(fn, jnp.zeros(30), 1.0, solver)
    total = lambda p: derivative_only(fn, jnp.zeros(30), p, solver).sum()
    assert np.isnan(jax.jit(jax.grad(total))(0.0))


def test_a_failed_member_does_not_disturb_a_batch():
    line = laplacian_matrix(30).toarray()
    solves = jax.vmap(both_solves(iad.SparseLU(line), 30), (0, None))
    (x, ok), _ = solves(np.stack([line, 0 * line, np.nan * line, 2 * line]), np.ones(30))
    assert ok.tolist() == [True, False, False, True]
    np.testing.assert_allclose(line @ x[0], 1)
    np.testing.assert_allclose(line @ x[3], 0.5)


@pytest.mark.parametrize("form", [jnp.asarray, scipy.sparse.csc_matrix, BCOO.fromdense])
def test_a_pattern_may_take_any_usual_form(form):
    matrix = np.triu(laplacian_matrix(6).toarray())
    found = iad.SparseLU(form(matrix)).sparsity.matrix.toarray()
    np.testing.assert_array_equal(found, matrix != 0)


def test_a_pattern_may_be_asdexs_rows_and_columns():
    given = types.SimpleNamespace(rows=[0, 2], cols=[1, 0], shape=(3, 3))
    found = iad.SparseLU(given).sparsity.matrix.toarray()
    np.testing.assert_array_equal(found, [[1, 1, 0], [0, 1, 0], [1, 0, 1]])


def test_a_bad_pattern_is_named():
    with pytest.raises(ValueError, match="square"):
        iad.SparseLU(np.ones((2, 3)))
    with pytest.raises(ValueError, match="4 real unknowns"):
        root(bratu, jnp.zeros(4), 1.0, iad.SparseLU(np.eye(3)))
    with pytest.raises(TypeError, match="traced"):
        jax.jit(iad.SparseLU)(jnp.eye(3))


def test_the_colouring_separates_the_columns_of_each_row():
    grid = GRID.sparsity
    colours = pattern._colour(grid.rows, grid.matrix.indices, grid.size)
    pairs = set(zip(grid.rows, colours[grid.matrix.indices], strict=True))
    assert len(pairs) == grid.matrix.nnz and colours.max() < 13


def test_float64_survives_where_it_is_enabled_for_one_thread():
    n, errors = 200_000, []
    solver = iad.SparseLU(scipy.sparse.eye_array(n))

    def run():
        with jax.enable_x64(True):
            fn = lambda v: 3 * v
            backend = backend_for(fn, n, solver)
            factors = lambda b: backend.factorise(Operator(fn, b, (b,)))
            solve = jax.jit(lambda b: backend.solve(factors(b), fn, b, False, None)[0])
            errors.extend(
                np.abs(3 * np.asarray(solve(np.ones(n))) - 1).max() for _ in range(9)
            )

    jax.config.update("jax_enable_x64", False)
    try:
        (thread := threading.Thread(target=run)).start()
        thread.join()
    finally:
        jax.config.update("jax_enable_x64", True)
    assert len(errors) == 9 and max(errors) < 1e-15


def test_the_store_is_bounded():
    bounded = Store(nbytes=35)
    for key in range(10):
        bounded.put(key, "small", 10)
    assert len(bounded) == 3 and bounded.pop(0) is None
    bounded.put("large", "large", 95)
    assert len(bounded) == 1 and bounded.nbytes == 95


def test_the_host_releases_its_factors():
    matrix = structured()["grid"]
    jax.block_until_ready(both_solves(GRID, M * M)(matrix, np.ones(M * M)))
    assert store.nbytes > 0
    keeper.release()
    assert store.nbytes == len(store) == 0


INDICES = np.random.default_rng(0).integers(0, 36, 36)
KERNEL = np.arange(1.0, 10).reshape(3, 3)
STORED = laplacian_matrix(6, 6).toarray()
COO, CSR = BCOO.fromdense(STORED), BCSR.fromdense(STORED)


def fluxes(y, reverse=False):
    """The carry is the last cell's flux, and a count."""
    cell = lambda c, u: ((jnp.sin(u), c[1] + 1), u**2 - c[0] * y[c[1] % 3])
    return jax.lax.scan(cell, (y[5] * jnp.ones(2), 0), y.reshape(18, 2), reverse=reverse)[
        1
    ]


def assembled(y):
    def element(i, total):
        nodes = jnp.asarray(INDICES.reshape(18, 2))[i]
        return total.at[nodes].add(y[nodes[::-1]] ** 2)

    return jax.lax.fori_loop(0, 18, element, y)


def coupled_root(b):
    return iad.root_find(lambda x, b: x + x.sum() ** 3 - b, b, b).value


def swing(start):
    field = lambda t, x, _: jnp.stack([x[1], -jnp.sin(x[0])])
    return iad.odeint(field, start, [0.0, 1.0], solver=iad.Tsit5()).value[-1]


def sweeps(y):
    return jax.lax.scan(lambda u, _: (u + jnp.roll(u, 1) ** 2, None), y, length=3)[0]


FUNCTIONS = {
    "scan": lambda y: fluxes(y).ravel(),
    "reversed scan": lambda y: fluxes(y, True).ravel(),
    "recurrence": lambda y: jax.lax.scan(lambda c, u: (c / 2 + u, c * u), 1.0, y)[1],
    "assembly": assembled,
    "sweeps": sweeps,
    "map": lambda y: jax.lax.map(lambda i: y[i] * y[(i + 2) % 36], jnp.arange(36)),
    "bcoo": lambda y: COO @ y**2,
    "bcsr": lambda y: CSR @ y**2,
    "stencil": lambda y: bratu(y.reshape(6, 6), 2.0).ravel(),
    "roll": lambda y: jax.nn.softplus(jnp.roll(y, 3)) * y,
    "gather": lambda y: y[INDICES] * y[(jnp.arange(36) + 5) % 36],
    "scatter": lambda y: y.at[INDICES].add(y**2).at[0].set(y[7]),
    "convolve": lambda y: jax.scipy.signal.convolve(
        y.reshape(6, 6), KERNEL, "same"
    ).ravel(),
    "blocks": lambda y: jnp.tanh(y.reshape(12, 3) @ KERNEL / 30).ravel(),
    "channels": lambda y: jax.lax.conv(
        y.reshape(1, 2, 3, 6), np.ones((2, 2, 1, 3)), (1, 1), "SAME"
    ).ravel(),
    "einsum": lambda y: jnp.einsum(
        "jbk,bij->ibk", y.reshape(3, 2, 6), np.ones((2, 3, 3))
    ).ravel(),
    "windows": lambda y: jax.lax.dynamic_update_slice(y[::-1], y[3:9] * y[0], (20,)),
    "scalars": lambda y: jnp.stack([y[i] * y[5 * i % 36] for i in range(36)]),
    "transposed": lambda y: jnp.tile(y.reshape(4, 9).T.ravel()[:18], 2),
    "constraint": lambda y: jnp.append(y[1:] * y[:-1], y.sum()),
    "inner roots": lambda y: jax.vmap(coupled_root)(y.reshape(12, 3)).ravel(),
    "shooting": lambda y: jnp.roll(y, 2) - jax.vmap(swing)(y.reshape(18, 2)).ravel(),
}


class TestDetection:
    @pytest.mark.parametrize("name", FUNCTIONS)
    def test_finds_the_pattern_of_the_jacobian(self, name):
        fn, y = FUNCTIONS[name], jnp.linspace(0.5, 1, 36)
        exact = (jax.jacfwd(fn)(y) != 0) | np.eye(36, dtype=bool)
        found = backend_for(fn, 36, iad.SparseLU()).pattern
        np.testing.assert_array_equal(found.matrix.toarray(), exact)

    @pytest.mark.parametrize("form", ["scan", "loop", "bcoo"])
    @jax.default_device("cpu")
    def test_the_default_finds_a_large_problem_sparse(self, form):
        n = 20_000
        matrix = BCOO.from_scipy_sparse(scipy.sparse.eye(n, k=1) + scipy.sparse.eye(n))
        write = lambda y: lambda i, out: out.at[i].set(y[i] + y[i + 1])
        pairs = {
            "scan": lambda y: jax.lax.scan(lambda c, u: (u, u + c), 0.0, y, reverse=True)[
                1
            ],
            "loop": lambda y: jax.lax.fori_loop(0, n - 1, write(y), y),
            "bcoo": lambda y: matrix @ y,
        }[form]
        backend = backend_for(lambda y: pairs(y) + y**3, n, None)
        assert backend.name == "sparse" and backend.pattern.matrix.nnz == 2 * n - 1

    def test_covers_every_branch_and_coefficient(self):
        def fn(y):
            shifted = jax.lax.cond(
                y[0] > 0, lambda: jnp.roll(y, 1), lambda: jnp.roll(y, 2)
            )
            return shifted + np.zeros(9) * jnp.roll(y, 3)

        assert backend_for(fn, 9, iad.SparseLU()).pattern.matrix.nnz == 4 * 9

    def test_is_repeated_only_for_new_indices(self, monkeypatch):
        calls, original = [], pattern.Pattern.of
        counted = lambda *args, **given: calls.append(1) or original(*args, **given)
        monkeypatch.setattr(pattern.Pattern, "of", counted)
        for scale, by in [(1.0, 1), (2.0, 1), (2.0, 4)]:
            scales, indices = np.full(7, scale), np.roll(np.arange(7), by)
            fn = functools.partial(lambda a, i, y: a * y[i], scales, indices)
            found = backend_for(fn, 7, iad.SparseLU()).pattern.matrix
            assert found[np.arange(7), indices].all()
        assert len(calls) == 2

    @pytest.mark.parametrize(
        "fn, reason",
        [(lambda y: jnp.fft.fft(y).real, "fft"), (lambda y: y - y.mean(), "too dense")],
    )
    def test_says_why_it_cannot(self, fn, reason):
        with pytest.raises(ValueError, match=f"{reason}.*Pass the pattern"):
            backend_for(fn, 100_000, iad.SparseLU())
