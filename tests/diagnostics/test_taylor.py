import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad


def sine_with(first, second):
    """A sine whose first and second derivatives are off by these factors."""
    cosine = jax.custom_jvp(jnp.cos)
    cosine.defjvps(lambda t, y, x: -second * jnp.sin(x) * t)
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvps(lambda t, y, x: first * cosine(x) * t)
    return sine


X = np.array([0.3, 1.1, 2.0])


def test_right_rules_show_orders_one_two_and_three():
    check = iad.check_derivatives(sine_with(1, 1), X)
    assert check.ok
    np.testing.assert_allclose(check.orders, [1, 2, 3], atol=0.2)


def test_float32_tells_right_from_wrong():
    check = lambda first: iad.check_derivatives(sine_with(first, 1), X.astype(np.float32))
    assert check(1).ok and not check(1.1).ok


@pytest.mark.parametrize(
    ("factors", "orders"),
    [((1.001, 1), [1, 1, 1]), ((1, 1.05), [1, 2, 2]), ((0, 1), [1, 1, 1])],
)
def test_a_planted_wrong_rule_is_caught(factors, orders):
    check = iad.check_derivatives(sine_with(*factors), X)
    assert not check.ok and "WRONG" in str(check)
    np.testing.assert_allclose(check.orders, orders, atol=0.2)


def test_a_feature_far_narrower_than_its_position_is_resolved():
    peak = lambda x: jnp.exp(-((x - 6563) ** 2))
    assert iad.check_derivatives(peak, 6563.5).ok
    assert not iad.check_derivatives(lambda x: peak(jax.lax.stop_gradient(x)), 6563.5).ok


def test_a_function_with_only_reverse_mode_is_checked_in_that():
    def square_with(slope):
        square = jax.custom_vjp(jnp.square)
        square.defvjp(lambda x: (x**2, x), lambda x, c: (slope * x * c,))
        return iad.check_derivatives(square, X)

    assert square_with(2).ok and "first, forward" in square_with(2).missing
    assert not square_with(2.1).ok


def test_a_wrong_transpose_shows_as_forward_against_reverse():
    matrix = jnp.array([[2.0, 1], [0, 1]])
    solve = lambda _, b: jnp.linalg.solve(matrix, b)
    fn = lambda b: jax.lax.custom_linear_solve(lambda x: matrix @ x, b, solve, solve)
    verdicts = {
        c.name: c.ok for c in iad.check_derivatives(fn, X[:2], order=1).comparisons
    }
    assert (
        verdicts["first, forward / differences"]
        and not verdicts["first, forward / reverse"]
    )


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: 3 * x, 1.0),
        (lambda x: x**2, 0.0),
        (lambda x: 1e-12 * jnp.log(x["a"]) * x["n"], {"a": 1e-9, "n": 3}),
        (lambda z: (jnp.abs(z), z * z), 3 + 4j),
        (lambda x: jnp.sqrt(x - 1), 1.01),
    ],
)
def test_awkward_but_right_functions_pass(fn, x):
    assert iad.check_derivatives(fn, x).ok


def test_an_adaptive_solve_passes_and_plots():
    field = lambda t, y, k: -k * y**2
    solve = lambda k: iad.odeint(field, 1.0, [0, 1], k, solver=iad.Tsit5()).value[-1]
    check = iad.check_derivatives(solve, 2.0)
    assert check.ok
    np.testing.assert_allclose(check.orders, [1, 2, 3], atol=0.2)
    assert len(check.plot().axes[0].lines) == 3
