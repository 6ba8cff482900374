"""Derivatives against finite differences, on random well-posed problems."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import implicit_ad as iad

N = 5
PROBLEMS = {
    iad.root_find: lambda y, w, p: y + y**3 / 2 + w @ y - p,
    iad.fixed_point: lambda y, w, p: jnp.tanh(w @ y + p),
    iad.minimise: lambda y, w, p: jnp.sum(jnp.cosh(y) + jnp.exp(w @ y) - p * y),
    iad.least_squares: lambda y, w, p: jnp.concatenate([y - p, jnp.sin(w @ y) / 2 - 0.2]),
}


@functools.cache
def value_and_gradient(solve):
    def loss(w, p, weights, units):
        fn = lambda y, w: PROBLEMS[solve](y / units, w, p)
        if solve is iad.fixed_point:
            fn = lambda y, w: units * PROBLEMS[solve](y / units, w, p)
        return weights @ (solve(fn, np.zeros(N), w).value / units)

    return jax.jit(jax.value_and_grad(loss, (0, 1)))


@pytest.mark.parametrize("solve", PROBLEMS)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32 - 1), decades=st.sampled_from([0, 2, 6]))
def test_gradients_match_finite_differences(solve, seed, decades):
    random = np.random.default_rng(seed)
    w, dw = random.normal(size=(2, N, N))
    w *= 0.8 / np.linalg.norm(w, 2)
    p, dp, weights = random.normal(size=(3, N))
    units = 10 ** random.uniform(-decades, decades, N)
    run = lambda h: value_and_gradient(solve)(w + h * dw, p + h * dp, weights, units)
    in_w, in_p = run(0)[1]
    h = 1e-3
    difference = (8 * (run(h)[0] - run(-h)[0]) - run(2 * h)[0] + run(-2 * h)[0]) / (
        12 * h
    )
    np.testing.assert_allclose(np.sum(in_w * dw) + in_p @ dp, difference, 1e-5, 1e-5)
