"""Fits through an ODE to measured data, against published values."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from benchmarks import boehm
from tests.scripts import ROOT

FREE = np.array([0, 2, 3, 5])


@pytest.fixture(scope="module")
def fit():
    return jax.jit(lambda x: iad.least_squares(boehm.misfit, x, bounds=boehm.BOUNDS))


def assert_is_boehms_optimum(x):
    assert (x[1], x[4]) == boehm.BOUNDS
    np.testing.assert_allclose(np.sum(boehm.misfit(x) ** 2), boehm.CHI_SQUARED, atol=2e-6)


def test_a_bounded_fit_with_flat_directions_converges_and_stays(fit):
    first = fit(boehm.OPTIMUM)
    assert first.stats["steps"] < 20
    assert_is_boehms_optimum(first.value)
    assert_is_boehms_optimum(fit(first.value).value)


def test_its_standard_errors_know_no_bounds(fit):
    @jax.jit
    def errors(x):
        held = lambda free, x: boehm.misfit(x.at[FREE].set(free))
        of_four = iad.uncertainty(held, x[FREE], x, sigma=1).standard_errors
        return of_four, iad.uncertainty(boehm.misfit, x, sigma=1).standard_errors

    of_four, of_six = errors(boehm.OPTIMUM)
    np.testing.assert_allclose(of_four, [0.697, 0.209, 0.524, 0.0445], rtol=2e-3)
    np.testing.assert_allclose(of_six[FREE], [0.702, 0.234, 0.526, 0.0549], rtol=3e-3)
    # The published optimum stops short of the bounds. These are from central differences
    # of SciPy's LSODA, at the stationary point.
    of_four, of_six = errors(fit(boehm.OPTIMUM).value)
    np.testing.assert_allclose(of_four, [0.694963, 0.208816, 0.522328, 0.044449], 1e-4)
    np.testing.assert_allclose(of_six[1], 33, atol=0.5)
    np.testing.assert_allclose(of_six[4], 7e4, atol=5e3)


def test_the_same_fit_converges_as_a_minimum():
    objective = lambda x, _: jnp.sum(boehm.misfit(x) ** 2)
    assert_is_boehms_optimum(
        iad.minimise(objective, boehm.OPTIMUM, bounds=boehm.BOUNDS).value
    )


def test_the_derivative_of_a_fit_in_its_data_has_the_full_hessian():
    example = runpy.run_path(str(ROOT / "docs" / "examples" / "fit_kinetics.py"))
    misfit, start = example["misfit"], jnp.full(5, 1e-4)
    fit = lambda data: iad.least_squares(misfit, start, data).value
    slopes = jax.jit(jax.jacrev(fit))(example["MEASURED"])
    errors = np.sqrt(19.872167 / 35 * np.sum(slopes**2, axis=(1, 2)))
    # From the matrix exponential and SciPy's least_squares.
    expected = [5.0933e-07, 4.8909e-07, 3.2901e-06, 2.6634e-05, 9.7101e-06]
    np.testing.assert_allclose(errors, expected, rtol=1e-4)
