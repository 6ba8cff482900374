"""A `while_loop` has no gradient in JAX, but has one inside a solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad


def sqrt(x):
    """By Heron's method, for as many rounds as it takes."""
    more = lambda r: jnp.abs(r * r - x) > 1e-15 * x
    root = jax.lax.while_loop(more, lambda r: (r + x / r) / 2, x + 1)
    return (root + x / root) / 2


def root(p):
    return iad.root_find(lambda y, p: sqrt(y) - p, 3.0, p).value


def minimum(p):
    return iad.minimise(lambda y, p: (sqrt(y) - p) ** 2, 3.0, p).value


def constrained(p):
    within = lambda y, p: sqrt(y) - p
    return iad.minimise(lambda y, _: -y, 1.0, p, inequalities=within).value


def flow(p, solver=None):
    field = lambda t, y, p: 2 * sqrt(y) * (p - 1)
    times = jnp.array([0.0, 1.0])
    return iad.odeint(field, 1.0, times, p, solver=solver).value[-1]


def stiff_flow(p):
    return flow(p, solver=iad.Rodas5P())


@pytest.mark.parametrize("square", [root, minimum, constrained, flow, stiff_flow])
def test_both_modes_pass_through_a_while_loop(square):
    both = jax.jit(lambda p: (*jax.value_and_grad(square)(p), jax.jacfwd(square)(p)))
    np.testing.assert_allclose(both(1.5), [2.25, 3, 3], rtol=1e-7)


def test_so_does_a_second_derivative():
    np.testing.assert_allclose(jax.jit(jax.grad(jax.grad(root)))(1.5), 2, rtol=1e-7)
