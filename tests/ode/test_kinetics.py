"""Reaction networks written as scalar formulas, with many states and many conditions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import implicit_ad as iad
from implicit_ad import _native as native
from tests.native.running import operations


def network(n):
    """Each species turns into the next, and pairs make a third."""
    a, b, c = np.random.default_rng(n).integers(0, n, (3, n // 2)).tolist()

    def rates(t, y, k):
        change = [0.0] * n
        for i in range(n - 1):
            flux = k[i % 3] * 10.0 ** (i % 4) * y[i] / (1 + y[i + 1])
            change[i], change[i + 1] = change[i] - flux, change[i + 1] + flux
        for i, j, m in zip(a, b, c, strict=True):
            flux = k[3] * y[i] * y[j]
            change[i] -= flux
            change[j] -= flux
            change[m] += flux
        return change

    return rates


K = np.array([1.0, 0.7, 1.3, 0.4])


def end_of(rates, y0, k, **options):
    field = lambda t, y, k: jnp.stack(rates(t, y, k))
    return iad.odeint(field, y0, [0, 1], k, **options)


@pytest.mark.parametrize(
    ("n", "stepper"), [(20, iad.Rodas5P), (20, iad.Radau5), (260, iad.Rodas5P)]
)
@jax.default_device("cpu")
def test_a_gradient_agrees_with_differences_of_scipy(n, stepper):
    rates, y0, direction = network(n), np.linspace(1, 2, n), np.array([1, -2, 0.5, 1])

    def loss(k):
        sol = end_of(rates, y0, k, solver=stepper())
        assert sol.stats["linear_solver"] == "sparse"
        return jnp.sum(sol.value[-1] ** 2)

    def reference(k):
        tight = {"method": "LSODA", "rtol": 1e-12, "atol": 1e-13, "args": (k,)}
        return np.sum(scipy.integrate.solve_ivp(rates, (0, 1), y0, **tight).y[:, -1] ** 2)

    value, gradient = jax.jit(jax.value_and_grad(loss))(K)
    above, below = (reference(K + h * direction) for h in (1e-4, -1e-4))
    np.testing.assert_allclose(value, (above + below) / 2, rtol=1e-6)
    np.testing.assert_allclose(gradient @ direction, (above - below) / 2e-4, rtol=1e-5)


@jax.default_device("cpu")
def test_the_copies_of_the_field_depend_on_neither_conditions_nor_doses():
    """Each copy holds one arctangent, which its derivatives do not need."""

    def program(conditions, doses, stepper=iad.Rodas5P):
        def rates(t, y, k):
            first, *rest = network(12)(t, y, k)
            return [first - y[1] * jnp.arctan(y[0] ** 2), *rest]

        def loss(k):
            options = {"jumps": np.linspace(0, 1, doses), "solver": stepper()}
            options["on_jump"] = lambda i, t, y, k: y.at[0].add(k[0])
            one = lambda y0: end_of(rates, y0, k, **options).value.sum()
            return jax.vmap(one)(np.ones((conditions, 12))).sum()

        block = native.read(jax.make_jaxpr(jax.grad(loss))(K))
        return sum(
            op.name == "atan" for op in operations(native.without_dead_code(block))
        )

    assert 0 < program(2, 2) == program(30, 200) <= 12


def test_each_entry_of_a_gradient_in_a_stiff_start_is_right():
    """The fast species starts at rest, so the solution has no initial layer."""
    field = lambda t, y, _: jnp.stack([-y[0] * (1 + t**2 * y[1]), -1e4 * y[1]])
    final = lambda y0: iad.odeint(field, y0, [0, 1]).value[-1, 0]
    # y[0] = y0[0] exp(-t - y0[1] * the integral of t**2 exp(-1e4 t))
    gradient = jax.jit(jax.grad(final))(jnp.array([1.0, 0.0]))
    np.testing.assert_allclose(gradient, np.array([1, -2e-12]) / np.e, rtol=1e-5)


def test_a_stiff_oscillation_needs_no_pivoting():
    matrix = np.array([[0, 1, 0], [-1e12, -1e3, 1e12], [0, 0, -1.0]])
    start = np.array([1, -1.0, 1])
    sol = iad.odeint(lambda t, y, _: matrix @ y, start, [0, 2])
    np.testing.assert_allclose(sol.value[-1], np.exp(-2) * start, rtol=1e-6)


def test_a_start_that_is_already_steady_has_the_derivative_of_a_root():
    field = lambda t, y, k: jnp.stack([k - 1e3 * y[0], y[0] - 1e-2 * y[1]])
    level = lambda k: iad.steady_state(field, jnp.array([1e-3, 0.1]), k).value[1]
    np.testing.assert_allclose(jax.grad(level)(1.0), 0.1, rtol=1e-12)
