"""A batch of any size gives what its members give alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from tests.nonlinear.awkward import NOT_ROOTS, ROOTS
from tests.nonlinear.cubic import POSED, exact


@pytest.mark.parametrize("solve", POSED)
def test_a_large_batch_has_each_members_value_and_derivative(solve):
    p = np.linspace(1, 20, 101)
    both = jax.value_and_grad(lambda p: solve(POSED[solve], 1.0, p).value)
    expected = jax.vmap(jax.value_and_grad(exact))(p)
    np.testing.assert_allclose(jax.jit(jax.vmap(both))(p), expected, rtol=1e-9)


@pytest.mark.parametrize(("n", "dtype"), [(3, np.float64), (5, np.float32)])
def test_members_with_many_roots_find_the_ones_that_they_find_alone(n, dtype):
    random = np.random.default_rng(0)
    w = np.roll(np.eye(n), 1, axis=0) + random.normal(size=(n, n)) / 3
    fn = lambda y, p: w.astype(dtype) @ (y + 1.3 * jnp.sin(y)) - p
    solve = lambda p: iad.root_find(fn, jnp.zeros_like(p), p, throw=False)
    p = (3 * random.normal(size=(11, 7, n))).astype(dtype)
    together = jax.jit(jax.vmap(jax.vmap(solve)))(p)
    wide = jax.jit(jax.vmap(solve))(p.reshape(-1, n))
    alone = jax.jit(lambda p: jax.lax.map(solve, p))(p.reshape(-1, n))
    # A long search is chaotic, so rounding decides where it ends.
    direct = np.asarray(alone.stats["steps"] < 12)
    assert direct.mean() > 0.5
    for batch in (together, wide):
        found, ok = batch.value.reshape(-1, n), batch.ok.ravel()
        assert ok[direct].all()
        eps = np.finfo(dtype).eps
        np.testing.assert_allclose(found[direct], alone.value[direct], atol=eps**0.7)
        with jax.default_matmul_precision("highest"):
            residuals = jax.vmap(fn)(found, p.reshape(-1, n))
        assert np.abs(residuals[ok]).max() < eps**0.6


def test_a_large_batch_tells_roots_from_what_only_looks_like_one():
    cases = list((ROOTS | NOT_ROOTS).values())
    fn = lambda y, i: jax.lax.switch(i, [case[0] for case in cases], y)
    solve = lambda y0, i: iad.root_find(fn, y0, i, max_steps=2000, throw=False)
    index = np.resize(np.arange(len(cases)), 70)
    sol = jax.jit(jax.vmap(solve))(np.array([cases[i][1] for i in index]), index)
    np.testing.assert_array_equal(sol.ok, index < len(ROOTS))
    roots = [case[2] for case in ROOTS.values()]
    np.testing.assert_allclose(sol.value[: len(roots)], roots, rtol=1e-7, atol=1e-15)


def test_failed_and_singular_members_of_a_large_batch_can_be_masked():
    def member(s, a):
        sol = iad.root_find(lambda y, a: y**2 - s * a, 1.0, a, throw=False)
        return jnp.where(sol.ok & (a != 0), sol.value, 0)

    a = np.arange(-3.0, 80)
    total = lambda s: jax.vmap(member, (None, 0))(s, a).sum()
    found = jax.jit(jax.value_and_grad(total))(1.0)
    np.testing.assert_allclose(found, np.sqrt(a[a > 0]).sum() * np.array([1, 0.5]), 1e-10)
