"""Each sample of a fixed point converges. With `batch_axis`, so does its gradient."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad

BATCH, WIDTH, SLOW = 24, 16, 5
rng = np.random.default_rng(0)
BASIS, _ = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))
W = np.float32(BASIS * np.linspace(-1, 1, WIDTH) @ BASIS.T)
# One sample contracts slowly. Its input and its cotangent are far below the others'.
RATES = np.float32(np.where(np.arange(BATCH) == SLOW, 0.95, 0.1)[:, None])
X, COTANGENT = np.float32(
    rng.normal(size=(2, BATCH, WIDTH)) * np.where(RATES > 0.5, 1e-8, 1)
)
ANDERSON = iad.Anderson(linear_solver=iad.Krylov())


def solve(x, **options):
    return iad.fixed_point(lambda z, _: RATES * (z @ W) + x, 0 * X, **options)


def errors(found, b):
    """Each sample's relative error, where the symmetric layer's input is `b`."""
    matrices = np.eye(WIDTH) - RATES[..., None] * np.float64(W)
    exact = np.linalg.solve(matrices, b[..., None])[..., 0]
    return np.abs(found - exact).max(axis=1) / np.abs(exact).max(axis=1)


def test_a_slow_sample_and_its_gradient_are_accurate_with_a_batch_axis():
    value, pull = jax.vjp(lambda x: solve(x, solver=ANDERSON, batch_axis=0).value, X)
    assert errors(value, X).max() < 1e-4
    assert errors(*pull(COTANGENT), COTANGENT).max() < 1e-4


def test_a_sample_that_runs_out_of_steps_fails_the_solve():
    assert not solve(X, batch_axis=0, solver=ANDERSON, max_steps=8, throw=False).ok


@pytest.mark.parametrize("solver", [ANDERSON, iad.Anderson(1e-5, 0.0), iad.Newton()])
def test_samples_of_any_size_are_accurate_without_a_batch_axis(solver):
    def fn(z, args, xp=jnp):
        x, sizes, rates = args
        return (sizes * xp.tanh(rates * (z.reshape(X.shape) / sizes @ W) + x)).ravel()

    # The array is flat, so that its shape gives no hint of the samples.
    run = jax.jit(lambda *args: iad.fixed_point(fn, 0 * X.ravel(), args, solver=solver))
    rng = np.random.default_rng(1)
    for rates in (RATES, rng.uniform(0, 0.95, RATES.shape), 0 * RATES + 0.5):
        x, sizes = 0.1 * rng.normal(size=X.shape), 10 ** rng.uniform(-12, 0, RATES.shape)
        args = [np.float32(a) for a in (x, sizes, rates)]
        exact = np.zeros(X.size)
        for _ in range(1000):
            exact = fn(exact, args, np)
        error = np.abs(run(*args).value - exact).reshape(X.shape).max(axis=1)
        assert np.all(error <= 1e-4 * np.abs(exact).reshape(X.shape).max(axis=1))


def test_the_tail_of_a_field_is_accurate_entry_by_entry():
    source = np.eye(1, 400, dtype=np.float32)[0]
    fn = lambda z, _: (
        0.6 * jnp.pad(z, (1, 0))[:-1] + 0.33 * jnp.pad(z, (0, 1))[1:] + source
    )
    exact = np.linalg.solve(np.eye(400) - jax.jacfwd(fn)(np.zeros(400), None), source)
    found = iad.fixed_point(fn, 0 * source, solver=ANDERSON).value
    assert exact[-1] < 1e-15
    np.testing.assert_allclose(found, exact, rtol=1e-4, atol=1e-18)


def test_a_small_sample_with_no_fixed_point_fails_the_solve():
    drifts = np.float32(RATES > 0.5)
    fn = lambda z, _: (1 - drifts) * (z @ W / 2 + X) + drifts * (z + 1e-9 + z * z)
    assert not iad.fixed_point(fn, 0 * X, solver=ANDERSON, throw=False).ok


def test_a_layer_takes_a_negative_axis_of_unlike_leaves_and_gains_no_leaf():
    def fn(z, x):
        wave, level = z
        return RATES.T * (W @ wave) + x * np.complex64(1j), level / 2 + x[0]

    layer = iad.FixedPoint(fn, solver=ANDERSON, batch_axis=-1)
    assert jax.tree.leaves(layer) == [fn]
    wave, level = eqx.filter_jit(layer)((np.complex64(0 * X.T), 0 * X[:, 0]), X.T)
    assert errors(wave.imag.T, X).max() < 1e-4
    np.testing.assert_allclose(level, 2 * X[:, 0], rtol=1e-4)


def test_samples_that_are_coupled_still_get_their_gradient():
    fn = lambda z, x: (z + z.mean(axis=0)) / 4 + x
    options = {"solver": ANDERSON, "batch_axis": 0}
    loss = lambda x: iad.fixed_point(fn, 0 * X, x, **options).value[0] @ COTANGENT[0]
    inverse = np.linalg.inv(0.75 * np.eye(BATCH) - 0.25 / BATCH)
    exact = np.outer(inverse[0], COTANGENT[0])
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(X), exact, atol=1e-5)


@pytest.mark.parametrize(
    ("shapes", "axis", "error", "message"),
    [
        ([(3, 2), ()], 0, ValueError, "must have that axis"),
        ([(3, 2)], -3, ValueError, "must have that axis"),
        ([(3, 2), (2, 3)], 0, ValueError, "same number of samples"),
        ([(3, 2)], (0, 1), TypeError, "Python integer"),
    ],
)
def test_an_axis_that_the_leaves_do_not_share_is_refused(shapes, axis, error, message):
    with pytest.raises(error, match=message):
        iad.fixed_point(lambda z, _: z, list(map(jnp.zeros, shapes)), batch_axis=axis)


def test_a_sample_whose_solution_is_zero_holds_up_no_other():
    x = X.copy()
    x[:2] = 0
    fn = lambda z, p: jax.nn.relu(z @ W / 2 + p * x)
    options = {"solver": ANDERSON, "batch_axis": 0}
    total = lambda p: iad.fixed_point(fn, 0 * x, p, **options).value.sum()
    # The layer is homogeneous in `p`.
    value, slope = jax.jit(jax.value_and_grad(total))(np.float32(1))
    np.testing.assert_allclose(slope, value, rtol=1e-4)
