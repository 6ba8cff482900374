"""Pure Neumann conditions and floating networks, whose level is free."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from tests.linear.problems import laplacian

# One for each of tiny, dense, a band, SuperLU and multigrid.
SHAPES = [(6,), (12, 12), (1000,), (40, 40), (310, 310)]


def neumann(u, source):
    return laplacian(u) - laplacian(jnp.ones_like(u)) * u - source


def waves(shape):
    """A field whose sources sum to zero, and those sources."""
    grids = np.meshgrid(*(np.linspace(0, 1, n) for n in shape), indexing="ij")
    u = np.cos(3 * sum(grids)) + grids[0] ** 3
    return u, np.asarray(neumann(u, 0))


@functools.partial(jax.jit, static_argnums=1)
def solve(source, linear_solver=None):
    solver = iad.Robust(linear_solver=linear_solver)
    return iad.root_find(neumann, 0 * source, source, solver=solver, throw=False)


@pytest.mark.parametrize(
    "shape, linear_solver", [*((s, None) for s in SHAPES), ((12, 12), iad.Krylov())]
)
def test_it_is_solved_if_it_is_consistent(shape, linear_solver):
    u, source = waves(shape)
    sol = solve(source, linear_solver)
    assert sol.ok and sol.stats["steps"] <= 10
    np.testing.assert_allclose(sol.value - sol.value.mean(), u - u.mean(), atol=1e-6)
    assert np.abs(sol.value).max() < 10
    if u.size < 10_000:
        assert not solve(source + 1e-3 * np.abs(source).max(), linear_solver).ok


def test_each_floating_part_of_a_network_has_its_own_level():
    u, source = waves((300,))
    fn = lambda v, s: jax.vmap(neumann)(v, s)
    sol = iad.root_find(fn, jnp.zeros((9, 300)), np.outer(np.arange(1, 10), source))
    np.testing.assert_allclose(
        np.diff(sol.value), np.outer(np.arange(1, 10), np.diff(u)), atol=1e-7
    )


@jax.default_device("cpu")
def test_its_derivative_fails_and_the_remedy_stays_sparse():
    u, source = waves((40, 40))
    pinned = lambda v, s: neumann(v, s).at[0, 0].set(v[0, 0])

    def last(fn, scale):
        sol = iad.root_find(fn, 0 * source, scale * source)
        assert sol.stats["linear_solver"] == "sparse"
        return sol.value[-1, -1]

    slope = jax.jit(jax.grad(last, 1), static_argnums=0)
    with pytest.raises(Exception, match="pin one unknown"):
        jax.block_until_ready(slope(neumann, 2.0))
    np.testing.assert_allclose(slope(pinned, 2.0), u[-1, -1] - u[0, 0], rtol=1e-9)
