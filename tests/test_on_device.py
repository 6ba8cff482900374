"""For whatever device there is. On a CPU they run only when asked for, by `-m device`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import implicit_ad as iad
from tests.linear.problems import laplacian, laplacian_matrix, root

pytestmark = pytest.mark.device
TOLERANCES = [(np.float32, 2e-3), (np.float64, 1e-6)]
CPU = jax.default_backend() == "cpu"


def assert_on_device(x):
    assert {device.platform for device in x.devices()} == {jax.default_backend()}


@pytest.mark.parametrize("dtype, rtol", TOLERANCES)
@pytest.mark.parametrize("n", [3, 50, 1000, 100_000])
def test_a_batch_of_roots_and_its_gradient(n, dtype, rtol):
    # For a uniform p on a ring the differences vanish, so y^3 + y = p and y = 2.
    fn = lambda y, p: y**3 + y + (y - jnp.roll(y, 1)) - p

    def mean(p):
        sol = iad.root_find(fn, jnp.ones(n, dtype), p)
        assert CPU or sol.stats["linear_solver"] not in ("multigrid", "sparse")
        return sol.value.mean()

    value, gradient = jax.jit(jax.vmap(jax.value_and_grad(mean)))(jnp.full(4, 10, dtype))
    assert_on_device(gradient)
    np.testing.assert_allclose(value, 2, rtol=rtol)
    np.testing.assert_allclose(gradient, 1 / 13, rtol=rtol)


@pytest.mark.parametrize("dtype, rtol", TOLERANCES)
@pytest.mark.parametrize("stepper", [iad.Tsit5, iad.Rodas5P, iad.Kvaerno5, iad.Radau5])
def test_an_ode_and_its_gradient(stepper, dtype, rtol):
    field, ts = lambda t, y, k: -k * y, jnp.array([0, 1], dtype)
    solver = stepper(rtol / 100, rtol / 1000)
    end = lambda k: iad.odeint(field, jnp.ones(40, dtype), ts, k, solver=solver).value[
        -1, 0
    ]
    gradient = jax.grad(end)(jnp.array(2, dtype))
    assert_on_device(gradient)
    np.testing.assert_allclose(gradient, -np.exp(-2), rtol=rtol)


def test_a_given_sparse_solver_calls_the_host():
    solver = iad.SparseLU(laplacian_matrix(50))
    fn = lambda u, p: laplacian(u) * 51**2 - p
    gradient = jax.grad(lambda p: root(fn, jnp.zeros(50), p, solver).value.mean())(1.0)
    assert_on_device(gradient)
    np.testing.assert_allclose(gradient, 52 / (12 * 51), rtol=1e-9)


def test_a_solve_on_the_cpu_of_a_machine_with_a_device_gets_the_sparse_solver():
    fn = lambda u, p: laplacian(u) * 401**2 - p

    @jax.jit
    def mean(p):
        sol = iad.root_find(fn, jnp.zeros(400), p)
        chosen.append(sol.stats["linear_solver"])
        return sol.value.mean()

    chosen = []
    for device in (jax.devices()[0], jax.devices("cpu")[0], "cpu"):
        with jax.default_device(device):
            np.testing.assert_allclose(jax.grad(mean)(1.0), 402 / (12 * 401), rtol=1e-6)
    assert chosen[0] == ("sparse" if CPU else "krylov+dense")
    assert set(chosen[1:]) == {"sparse"}


@pytest.mark.parametrize("default", [None, "cpu"])
def test_only_a_program_for_the_cpu_holds_kernels(default):
    field = lambda t, y, k: -k * y * y
    end = lambda k: iad.odeint(field, np.ones(3), [0, 1], k, solver=iad.Tsit5()).value
    slope = jax.jit(jax.grad(lambda k: end(k)[-1, 0]))
    with jax.default_device(default):
        for device in (jax.devices("cpu")[0], jax.devices()[0]):
            k = jax.device_put(1.0, device)
            text = slope.lower(k).as_text()
            assert ("implicit_ad_kernel" in text) == (device.platform == "cpu")
            assert slope(k).devices() == {device}
            np.testing.assert_allclose(slope(k), -0.25, rtol=1e-6)


@pytest.mark.parametrize(
    "read", [jax.block_until_ready, np.asarray, lambda x: float(x + 1)]
)
def test_a_derivative_that_fails_raises_when_it_is_read(read):
    slope = jax.grad(lambda p: iad.root_find(lambda y, p: y**2 - p, 1.0, p).value)
    for fn in (slope, jax.jit(slope)):
        with pytest.raises((RuntimeError, ValueError), match="singular"):
            read(fn(0.0))
        np.testing.assert_allclose(fn(4.0), 0.25)


def test_a_float32_network_keeps_its_accuracy():
    w = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32) / 8
    solver, ones = iad.Tsit5(1e-5, 1e-6), np.ones((64, 64), np.float32)
    field = lambda t, y, k: k * y @ w
    end = lambda k: iad.odeint(field, ones, [0, 1], k, solver=solver).value[-1, 0]
    exact = ones[0] @ w.astype(float) @ scipy.linalg.expm(w.astype(float))
    np.testing.assert_allclose(jax.jacfwd(end)(np.float32(1)), exact, atol=5e-5)


@pytest.mark.parametrize("dtype, rtol", TOLERANCES)
def test_a_batch_of_projections_on_the_simplex(dtype, rtol):
    options = {"bounds": (0, np.inf), "equalities": lambda y, _: y.sum() - 1}
    distance = lambda y, p: jnp.sum((y - p) ** 2)
    first = lambda p: iad.minimise(distance, jnp.ones(3, dtype), p, **options).value[0]
    gradient = jax.vmap(jax.grad(first))(jnp.tile(jnp.array([1, 0.8, -1], dtype), (4, 1)))
    assert_on_device(gradient)
    np.testing.assert_allclose(gradient, [[0.5, -0.5, 0]] * 4, atol=rtol)
