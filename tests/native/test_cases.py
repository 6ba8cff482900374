"""Ordinary programs that are hard on a compiler."""

import jax
import jax.numpy as jnp
import numpy as np

import implicit_ad as iad

TS = np.linspace(0, 1, 5)


def decays(k):
    solve = lambda y0: iad.odeint(lambda t, y, k: -k * y, y0, TS, k).value
    return jax.vmap(solve)(jnp.ones((3, 2)))


def test_the_jacobian_of_a_batch_of_odes():
    found = jax.jacfwd(lambda k: decays(k).sum())(jnp.ones(2))
    np.testing.assert_allclose(found, -3 * np.sum(TS * np.exp(-TS)), rtol=1e-7)


def test_a_fit_through_a_batch_of_odes():
    rates = np.array([0.5, 2.0])
    misfit = lambda k, _: decays(k) - np.exp(-TS[:, None] * rates)
    found = iad.least_squares(misfit, jnp.ones(2)).value
    np.testing.assert_allclose(found, rates, rtol=1e-7)


def test_the_hessian_of_a_batch_of_odes():
    end = lambda x: iad.odeint(lambda t, y, _: -y * y, x, [0, 1]).value[-1]
    x = np.array([1.0, 2, 3])
    found = jax.hessian(lambda x: jax.vmap(end)(x).sum())(x)
    np.testing.assert_allclose(found, np.diag(-2 / (1 + x) ** 3), rtol=1e-6)
