"""Standard errors, against NIST's certified values, SciPy and closed forms."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.optimize
from jax.test_util import check_grads

import implicit_ad as iad

T = np.linspace(0, 2, 12)
DATA = 2 * np.exp(-T) + 0.05 * np.cos(17 * T)
model = lambda t, a, k: a * jnp.exp(-k * t)
misfit = lambda y, data: model(T, y[0], y[1]) - data


def test_it_gives_the_certified_deviations_of_nists_boxbod():
    # NIST Statistical Reference Datasets, from Box, Hunter and Hunter (1978).
    x, data = np.array([1, 2, 3, 5, 7, 10]), np.array([109, 149, 149, 191, 213, 224])
    fn = lambda b, _: b[0] * (1 - jnp.exp(-b[1] * x)) - data
    errors = iad.uncertainty(fn, iad.least_squares(fn, np.ones(2)).value).standard_errors
    np.testing.assert_allclose(errors, [12.354515176, 0.10455993237], rtol=1e-9)


@pytest.mark.parametrize("sigma", [None, 0.1, 0.05 + T / 10])
def test_the_covariance_is_scipys(sigma):
    known = {} if sigma is None else {"sigma": sigma + 0 * T, "absolute_sigma": True}
    y, covariance = scipy.optimize.curve_fit(model, T, DATA, [1, 1], **known)
    found = iad.uncertainty(misfit, y, DATA, sigma=sigma)
    np.testing.assert_allclose(found.covariance, covariance, rtol=1e-4)


def test_pytrees_aux_and_units_carry_through_to_the_table_and_the_plot():
    def fn(y, _):
        residuals = misfit([1e-12 * y["a"], 1e12 * y["k"][0]], DATA)
        return {"early": residuals[:5], "late": residuals[5:]}, "aux"

    y, sigma = {"a": 2e12, "k": np.array([1e-12])}, {"early": 1, "late": np.full(7, 2)}
    found = iad.uncertainty(fn, y, sigma=sigma, has_aux=True)
    weighted = (
        jax.jacfwd(misfit)(np.array([2.0, 1]), DATA) / np.repeat([1, 2], [5, 7])[:, None]
    )
    a, k = np.sqrt(np.diag(np.linalg.inv(weighted.T @ weighted))) * [1e12, 1e-12]
    np.testing.assert_allclose(found.standard_errors["a"], a)
    np.testing.assert_allclose(found.standard_errors["k"], [k])
    assert str(found).splitlines()[2].split()[:3] == [
        "y['k'][0]",
        "1.00000e-12",
        f"{k:.4e}",
    ]
    figure = found.plot()
    assert [bar.get_width() for bar in figure.axes[0].patches] == pytest.approx(
        [a / 2e12, k / 1e-12]
    )
    plt.close(figure)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_what_the_data_do_not_determine_has_an_infinite_error(dtype):
    t, data = dtype(T), dtype(DATA)
    # Only the product of the first two counts, and the last is not used.
    fn = lambda y, _: model(t, y[0] * y[1], y[2]) - data
    found = iad.uncertainty(fn, dtype([0.004, 500, 1, 3]), sigma=1)
    reduced = iad.uncertainty(misfit, np.array([2.0, 1]), DATA, sigma=1).standard_errors
    expected = [np.inf, np.inf, reduced[1], np.inf]
    np.testing.assert_allclose(found.standard_errors, expected, rtol=1e-5)
    assert str(found).count("inf") == 3
    plt.close(found.plot())


def test_a_perfect_fit_does_not_hide_what_is_not_determined():
    found = iad.uncertainty(lambda y, _: y[0] * T + 0 * y[1], np.zeros(2))
    np.testing.assert_array_equal(found.standard_errors, [0, np.inf])


def test_it_has_derivatives_through_the_fit_and_where_singular_values_coincide():
    def errors(data):
        y = iad.least_squares(misfit, np.ones(2), data).value
        return iad.uncertainty(misfit, y, data).standard_errors

    check_grads(jax.jit(errors), (DATA,), order=1, eps=1e-6)
    level = lambda s: iad.uncertainty(
        lambda y, s: s * y, np.ones(3), s, sigma=1
    ).covariance[0, 0]
    curvature = jax.jit(jax.vmap(jax.hessian(level)))(np.array([1.0, 2]))
    np.testing.assert_allclose(curvature, [6, 6 / 16])


@pytest.mark.parametrize(
    ("fn", "sigma", "message"),
    [
        (lambda y, _: y[:1], 1.0, "at least 2 residuals, but `fn` returns 1"),
        (lambda y, _: y, None, "at least 3 residuals without `sigma`"),
        (misfit, np.ones(3), "like the residuals"),
        (misfit, np.ones((12, 1)), "like the residuals"),
        (misfit, -1.0, "positive"),
        (misfit, T, "positive"),
        (lambda y, data: jnp.log(-y[0]) + data, None, "not finite"),
        (lambda y, data: jnp.sqrt(y[0] - 1) + data, None, "not finite"),
    ],
)
def test_bad_input_is_refused_also_under_jit(fn, sigma, message):
    run = lambda y, sigma: iad.uncertainty(fn, y, DATA, sigma=sigma).standard_errors
    with pytest.raises(ValueError, match=message):
        run(np.ones(2), sigma)
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(jax.jit(run)(np.ones(2), sigma))


def test_the_table_has_the_digits_that_the_error_leaves():
    day = 2459000.12345678
    found = iad.uncertainty(lambda y, _: (y - day) * np.ones(4), day, sigma=2e-5)
    assert "2.4590001234568e+06  1.0000e-05" in str(found)
