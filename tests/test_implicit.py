"""The rule, with solvers that JAX cannot differentiate."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

import implicit_ad as iad
from tests.modes import MODES, assert_mode_matches


def sqrt(p, **options):
    """Heron's iteration, with `p` closed over by both functions."""

    def heron(args, closure):
        far = lambda state: (abs(state[0] ** 2 - p) > 1e-14) & (state[1] < 60)
        step = lambda state: ((state[0] + p / state[0]) / 2, state[1] + 1)
        root, steps = jax.lax.while_loop(far, step, (closure, 0))
        return {"x": root}, {"steps": steps, "method": args}

    rewrite = lambda root, residual, args, closure: {"x": root["x"] ** 2 - p}
    return iad.implicit_jvp(heron, rewrite, "heron", 1.0, **options)


converged = lambda residual: residual["steps"] < 60


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"success": converged, "throw": False}])
def test_closed_over_arrays_get_derivatives_in_every_mode(mode, options):
    assert_mode_matches(mode, lambda p: sqrt(p, **options)[0]["x"], jnp.sqrt, 2.0, 1e-12)


def test_the_residual_and_the_closure_carry_no_derivative():
    def solve(p, c):
        rewrite = lambda x, r, p, c: x - p * c * r
        return sum(iad.implicit_jvp(lambda p, c: (p * c * p, p), rewrite, p, c))

    assert jax.grad(solve, (0, 1))(2.0, 3.0) == (6, 0)
    assert sqrt(2.0)[1]["method"] == "heron"


def test_outside_jit_the_solver_may_be_scipy():
    def cube_root(p):
        solve = lambda p, _: (
            scipy.optimize.brentq(lambda x: x**3 - float(p), 0, 9),
            None,
        )
        return iad.implicit_jvp(solve, lambda x, _, p, __: x**3 - p, p)[0]

    np.testing.assert_allclose(jax.grad(jax.grad(cube_root))(8.0), -1 / 144)


@pytest.mark.parametrize(
    "solver", [None, lx.LU(), lx.Cholesky(), lx.CG(1e-10, 1e-10), lx.GMRES(1e-10, 1e-10)]
)
def test_any_lineax_solver_serves_for_a_loss_of_any_scale(solver):
    matrix = -(jnp.eye(5) + 1)

    def loss(b):
        solve = lambda b, _: (jnp.linalg.solve(matrix, b), None)
        rewrite = lambda x, _, b, __: matrix @ x - b
        return 1e-12 * iad.implicit_jvp(solve, rewrite, b, linear_solver=solver)[0][0]

    expected = 1e-12 * np.linalg.inv(matrix)[0]
    np.testing.assert_allclose(jax.grad(loss)(jnp.ones(5)), expected, rtol=1e-8)


def test_a_failure_raises_or_has_a_nan_derivative():
    with pytest.raises(RuntimeError, match="success"):
        sqrt(-2.0, success=converged)
    failed = lambda p: sqrt(p, success=converged, throw=False)[0]["x"]
    assert np.isnan([MODES[m](failed)(jnp.array(-2.0)) for m in ("jvp", "vjp-vjp")]).all()


def test_a_mixed_derivative_of_a_failure_is_nan():
    def failed(a, b):
        options = {"success": lambda _: False, "throw": False}
        rewrite = lambda x, *_: x - a * b
        return iad.implicit_jvp(lambda *_: (1.0, None), rewrite, None, **options)[0]

    assert jnp.isnan(jax.grad(jax.grad(failed, 0), 1)(1.0, 2.0))


@pytest.mark.parametrize("mode", ["vjp", "jvp-vjp", "vjp-jvp", "third"])
def test_masked_failures_contribute_nothing_even_if_all_fail(mode):
    def masked(s, weights):
        def inside(a):
            solve = lambda *_: (s * jnp.sqrt(a), None)
            rewrite = lambda x, *_: x**3 - (s * jnp.sqrt(a)) ** 3
            options = {"success": lambda _: a > 0, "throw": False}
            return jnp.where(
                a > 0, iad.implicit_jvp(solve, rewrite, None, **options)[0], 0
            )

        return jnp.sum(jax.jit(jax.vmap(inside))(weights) ** 4)

    for weights, total in [([4.0, -1, 9], 97), ([-4.0, -1, -9], 0)]:
        fn = lambda s, weights=weights: masked(s, jnp.array(weights))
        assert_mode_matches(mode, fn, lambda s, total=total: total * s**4, 1.0, 1e-12)


def test_masking_does_not_copy_a_shared_weight_for_each_member():
    def loss(w, xs):
        def member(x):
            options = {"success": lambda _: x[0] > 0, "throw": False}
            rewrite = lambda y, *_: y - jnp.sum(jnp.tanh(w @ x))
            return iad.implicit_jvp(lambda *_: (1.0, None), rewrite, None, **options)[0]

        return jax.vmap(member)(xs).sum()

    w, xs = jnp.ones((200, 200)), jnp.ones((200, 200))
    memory = jax.jit(jax.grad(loss)).lower(w, xs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20 * w.nbytes


@pytest.mark.parametrize("root", [0.0, 1e-9])
def test_a_singular_root_has_no_derivative_even_if_it_is_slightly_off(root):
    def solve(p, throw):
        rewrite = lambda x, _, p, __: x**3 - p**3
        return iad.implicit_jvp(lambda *_: (root, None), rewrite, p, throw=throw)[0]

    assert jnp.isnan(jax.jacfwd(solve)(0.0, False))
    with pytest.raises(Exception, match="singular"):
        jax.block_until_ready(jax.grad(solve)(0.0, True))


def test_a_system_that_is_not_square_is_refused():
    with pytest.raises(ValueError, match="not square"):
        iad.implicit_jvp(lambda *_: (jnp.ones(2), None), lambda x, *_: x[0], None)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1))
def test_complex_linear_systems_match_jax_in_both_parts(seed):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, 4, 3))
    x = jnp.asarray(real + 1j * imaginary)
    direct = lambda x: jnp.linalg.solve(x[:3] + 6 * jnp.eye(3), x[3].conj())

    def implicit(x):
        rewrite = lambda y, _, x, __: (x[:3] + 6 * jnp.eye(3)) @ y - x[3].conj()
        return iad.implicit_jvp(lambda x, _: (direct(x), None), rewrite, x)[0]

    gradient = lambda fn: jax.grad(lambda x: jnp.abs(fn(x)).sum())(x)
    np.testing.assert_allclose(gradient(implicit), gradient(direct), rtol=1e-10)
