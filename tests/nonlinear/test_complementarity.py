"""Complementarity problems, against closed forms and published solutions."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import implicit_ad as iad
from tests.modes import assert_mode_matches


def kojima_shindo(y, scales):
    a, b, c, d = y
    return scales * jnp.array(
        [
            3 * a**2 + 2 * a * b + 2 * b**2 + c + 3 * d - 6,
            2 * a**2 + a + b**2 + 10 * c + 2 * d - 2,
            3 * a**2 + a * b + 2 * b**2 + 2 * c + 9 * d - 9,
            a**2 + 3 * b**2 + 2 * c + 3 * d - 3,
        ]
    )


@pytest.mark.parametrize("scales", [np.ones(4), np.array([1e9, 1e-9, 1, 1e4])])
@pytest.mark.parametrize("start", [0.0, 1.0, 100.0])
def test_kojima_and_shindos_problem_ends_at_one_of_its_two_solutions(start, scales):
    y = iad.complementarity(
        kojima_shindo, np.full(4, start), scales, bounds=(0, None)
    ).value
    solutions = np.array([[1, 0, 3, 0], [1.5**0.5, 0, 0, 0.5]])
    assert np.abs(y - solutions).max(axis=1).min() < 1e-9


def contact(p):
    """The first entry is capped at `p`, the second is free, and the third is on the
    floor."""
    forces = lambda y, _: jnp.array([y[0] - 9, y[1] ** 3 - y[0], 1 + y[1] * y[2]])
    bounds = jnp.array([0, -jnp.inf, p / 4]), jnp.array([p, jnp.inf, jnp.inf])
    return iad.Complementarity(forces, bounds=bounds)(jnp.ones(3)).prod()


@pytest.mark.parametrize("mode", ["value", "jvp", "vjp", "jvp-vjp", "vjp-vjp"])
def test_the_derivative_flows_into_the_active_bounds(mode):
    assert_mode_matches(mode, contact, lambda p: p ** (7 / 3) / 4, 2.0, rtol=1e-9)


@jax.jit
def clipped(p, k):
    def solve(p):
        bounds = jnp.array([0, 0, 0, 0, 2.0]), jnp.array([1, 1, 1, jnp.inf, 2])
        sol = iad.complementarity(
            lambda y, p: y - p, 0 * p, p, bounds=bounds, smoothing=k, throw=False
        )
        return sol.value, sol.ok

    return jax.jvp(solve, (p,), (jnp.ones(5),), has_aux=True)


def test_a_bound_that_does_not_press_counts_as_inactive():
    value, slope, _ = clipped(np.array([1.0, 0, 3, -1, 0]), 0.0)
    assert_allclose(value, [1, 0, 1, 0, 2], atol=1e-14)
    assert_allclose(slope, [1, 1, 0, 0, 0], atol=1e-12)


def test_smoothing_keeps_the_value_and_follows_the_central_path():
    p, k = np.array([1.0, 0.5, 3, -1, 0]), 0.05
    value, slope, _ = clipped(p, k)
    assert_allclose(value, [1, 0.5, 1, 0, 2], atol=1e-14)
    inner = lambda roots: roots[(roots > 0) & (roots < 1)].item()
    # y - p = k / y - k / (1 - y) is a cubic.
    y = np.array([inner(np.roots([-1, 1 + x, 2 * k - x, -k])) for x in p[:3]])
    one_sided = 0.5 + 0.5 * p[3] / np.sqrt(p[3] ** 2 + 4 * k)
    assert_allclose(
        slope, [*1 / (1 + k / y**2 + k / (1 - y) ** 2), one_sided, 0], rtol=1e-8
    )


def test_a_failure_has_no_derivative():
    _, slope, ok = clipped(np.array([np.nan, 0, 0, 0, 0]), 0.0)
    assert not ok and np.isnan(slope).all()
    with pytest.raises(eqx.EquinoxRuntimeError, match="did not converge"):
        iad.complementarity(
            kojima_shindo, np.ones(4), np.ones(4), bounds=(0, None), max_steps=1
        )
    with pytest.raises(ValueError, match="For complementarity"):
        iad.complementarity(lambda y, _: y.sum(), np.ones(2), bounds=(0, None))


@jax.default_device("cpu")
def test_a_string_on_a_floor_takes_few_steps_on_a_fine_mesh():
    n, depth, load = 3999, 0.05, 10.0

    def area(depth):
        forces = lambda u, load: load - jnp.diff(jnp.pad(u, 1), 2) * (n + 1) ** 2
        sol = iad.complementarity(forces, jnp.zeros(n), load, bounds=(-depth, None))
        return sol.value.sum() / (n + 1), sol

    (value, sol), slope = jax.jit(jax.value_and_grad(area, has_aux=True))(depth)
    free = (2 * depth / load) ** 0.5  # The length of each end that hangs as a parabola.
    assert_allclose([value, slope], [-depth * (1 - 2 * free / 3), free - 1], rtol=5e-4)
    assert sol.stats["linear_solver"] == "sparse" and sol.stats["factorisations"] < 30
