"""Problems whose scales, curvature or rules mislead a solver, for each kind of solve."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from tests.compilation import counting_compilations
from tests.nonlinear.cubic import POSED, as_kind, exact

OBJECTIVES = [iad.minimise, iad.least_squares]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("solve", OBJECTIVES)
def test_a_line_in_unix_milliseconds_is_right_or_not_ok(solve, dtype):
    i = np.arange(20)
    t, data = (1.7e12 + 1000 * i).astype(dtype), (np.sin(i) + i / 10).astype(dtype)
    misfit = lambda b, _: b[0] + b[1] * t - data
    sol = solve(as_kind(solve, misfit), np.zeros(2, dtype), throw=False)
    if (solve, dtype) == (iad.least_squares, np.float64):
        assert sol.ok
    if dtype == np.float64 and sol.ok:
        np.testing.assert_allclose(1000 * sol.value[1], 0.0753136, rtol=1e-5)
    elif sol.ok:
        # In float32 the times are all one number, so any line through the mean fits.
        np.testing.assert_allclose(np.mean(misfit(sol.value, None)), 0, atol=1e-5)


@pytest.mark.parametrize("solve", POSED)
def test_new_numbers_and_fresh_lambdas_compile_nothing(solve):
    def slope(p):
        fn = lambda x, p: POSED[solve](jax.nn.relu(x), p)
        return jax.grad(lambda p: solve(fn, 1.0, p).value)(p)

    slope(2.0)
    with counting_compilations() as compilations:
        found = slope(3.0)
    assert compilations == []
    np.testing.assert_allclose(found, jax.grad(exact)(3.0), rtol=1e-7)


@pytest.mark.parametrize("solve", POSED)
def test_a_custom_rule_that_is_swapped_takes_effect(solve):
    identity = jax.custom_jvp(lambda p: p)
    fn = as_kind(solve, lambda x, p: x - identity(p))
    for slope in (1.0, 5.0):
        identity.defjvp(lambda xs, ts, slope=slope: (xs[0], slope * ts[0]))
        np.testing.assert_allclose(
            jax.grad(lambda p: solve(fn, 1.0, p).value)(2.0), slope
        )


def test_a_failure_is_nan_where_equinox_is_set_not_to_raise():
    script = """
import jax, jax.numpy as jnp, implicit_ad as iad
for solve, fn in [
    (iad.root_find, lambda x, p: x**2 + p),
    (iad.fixed_point, lambda x, p: x + x**2 + p),
    (iad.minimise, lambda x, p: p * x),
    (iad.least_squares, lambda x, p: jnp.sqrt(-p) + x),
]:
    print(*jax.jit(jax.value_and_grad(lambda p: solve(fn, 0.5, p).value))(1.0))
"""
    env = os.environ | {"EQX_ON_ERROR": "nan"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert printed.split() == ["nan"] * 8


@pytest.mark.parametrize("n", [30, 300])
@pytest.mark.parametrize("solve", OBJECTIVES)
def test_a_saddle_with_one_way_down_among_many_is_left(solve, n):
    fn = lambda x, _: jnp.sum(x**2) - 2 * x[-1] ** 2 + x[-1] ** 4
    if solve is iad.least_squares:
        fn = lambda x, _: jnp.append(x[:-1], x[-1] ** 2 - 0.5)
    x = solve(fn, np.zeros(n)).value
    np.testing.assert_allclose(np.abs(x), np.eye(n)[-1] * 0.5**0.5, atol=1e-8)


@pytest.mark.parametrize("bounds", [None, (0, None)])
def test_a_fit_leaves_a_saddle_where_its_jacobian_is_zero(bounds):
    t = np.arange(5.0)
    misfit = lambda y, s: s * y[0] * (1 - jnp.exp(-y[1] * t)) - 2 * (1 - 0.5**t)
    for sign in (1.0,) if bounds else (1.0, -1.0):
        sol = iad.least_squares(
            misfit, np.zeros(2), np.array(sign), bounds=bounds, throw=False
        )
        assert not sol.ok or np.abs(misfit(sol.value, sign)).max() < 1e-9
        assert np.abs(sol.value).min() > 0


@pytest.mark.parametrize("solve", POSED)
def test_each_entry_of_a_long_array_meets_its_own_tolerance(solve):
    r = np.logspace(-7, 7, 300)
    fn = {
        iad.root_find: lambda y, s: y**2 - s * r**2,
        iad.fixed_point: lambda y, s: (y + s * r**2 / y) / 2,
        iad.minimise: lambda y, s: jnp.sum(y**4 / 4 - s**1.5 * r**3 * y),
        iad.least_squares: lambda y, s: y**2 - s * r**2,
    }[solve]
    run = lambda s: solve(fn, np.ones(300), s).value
    y, slope = jax.jit(lambda s: jax.jvp(run, (s,), (1.0,)))(1.0)
    np.testing.assert_allclose(y, r, rtol=1e-7)
    np.testing.assert_allclose(slope, r / 2, rtol=1e-7)


@jax.custom_vjp
def power(x, k):
    return x**k


power.defvjp(
    lambda x, k: (x**k, (x, k)), lambda at, c: (c * at[1] * at[0] ** (at[1] - 1), None)
)


@pytest.mark.parametrize("solve", POSED)
def test_a_function_with_only_a_reverse_rule_has_derivatives(solve):
    residual = lambda x, p: (power(x, 3) + x - p) / 20
    fn = as_kind(solve, residual)
    if solve is iad.minimise:
        fn = lambda x, p: power(x, 4) / 4 + x**2 / 2 - p * x
    first = jax.grad(lambda p: solve(fn, 1.0, p).value)
    found = jax.jit(jax.value_and_grad(first))(10.0)
    np.testing.assert_allclose(found, [1 / 13, -12 / 2197], rtol=1e-8)


def test_an_ode_with_a_new_number_compiles_nothing():
    slope = jax.grad(
        lambda k: iad.odeint(lambda t, y, k: -k * y, 1.0, [0, 1], k).value[-1]
    )
    slope(2.0)
    with counting_compilations() as compilations:
        found = slope(3.0)
    assert compilations == []
    np.testing.assert_allclose(found, -np.exp(-3), rtol=1e-5)


@pytest.mark.parametrize(
    "rule", [lambda c: jnp.where(c == 0, 0, c), lambda c: c * jnp.minimum(1, 10 / abs(c))]
)
def test_a_reverse_rule_may_guard_or_clip_its_cotangent(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, c: (rule(c),))
    root = lambda p: iad.root_find(lambda y, p: identity(y) + 2 * y - p, 0.0, p).value
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(root))(3.0), [1, 1 / 3])
