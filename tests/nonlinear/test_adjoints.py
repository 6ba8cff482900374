"""The approximate adjoints give the approximations that they say they do."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import implicit_ad as iad
from tests.modes import assert_mode_matches
from tests.nonlinear.cubic import POSED, SOLVERS, cubic, exact

G = np.array([[0.5, 0.3], [-0.2, 0.4]])


def affine(y, p):
    return G @ y + p


def jacobians(**options):
    solve = lambda p: iad.fixed_point(affine, np.zeros(2), p, **options).value
    return [
        differentiate(solve)(np.ones(2)) for differentiate in (jax.jacfwd, jax.jacrev)
    ]


def series(matrix, terms):
    return sum(np.linalg.matrix_power(matrix, k) for k in range(terms))


@pytest.mark.parametrize("terms", [1, 4])
def test_neumann_keeps_that_many_terms(terms):
    for jacobian in jacobians(adjoint=iad.NeumannAdjoint(terms)):
        np.testing.assert_allclose(jacobian, series(G, terms), atol=1e-14)


def test_phantom_differentiates_damped_steps():
    damped = 0.3 * np.eye(2) + 0.7 * G
    for jacobian in jacobians(adjoint=iad.PhantomAdjoint(5, 0.7)):
        np.testing.assert_allclose(jacobian, 0.7 * series(damped, 5), atol=1e-14)


def test_a_long_series_has_the_second_derivative_too():
    fn, adjoint = POSED[iad.fixed_point], iad.NeumannAdjoint(30)
    root = lambda p: iad.fixed_point(fn, 1.0, p, adjoint=adjoint).value
    assert_mode_matches("vjp-vjp", root, exact, 10.0, rtol=1e-8)


def test_a_series_that_diverges_is_a_failure():
    adjoint = iad.NeumannAdjoint(9)
    root = lambda p, **options: (
        iad.root_find(cubic, 1.0, p, adjoint=adjoint, **options).value
    )
    assert np.isnan(jax.grad(root)(10.0, throw=False))
    with pytest.raises(RuntimeError, match="did not converge"):
        jax.block_until_ready(jax.grad(root)(10.0))


def test_unrolling_differentiates_just_the_steps_taken():
    def iterate(y0, p):
        solver, adjoint = optx.FixedPointIteration(1e-9, 1e-9), iad.UnrolledAdjoint()
        options = {"max_steps": 3, "accept_unconverged": True}
        return iad.fixed_point(
            affine, y0, p, solver=solver, adjoint=adjoint, **options
        ).value

    in_y0, in_p = jax.jacrev(iterate, (0, 1))(np.zeros(2), np.ones(2))
    np.testing.assert_allclose(in_y0, np.linalg.matrix_power(G, 3), atol=1e-14)
    np.testing.assert_allclose(in_p, series(G, 3), atol=1e-14)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("root_find", "vjp"),
        ("fixed_point", "vjp-vmap"),
        ("minimise", "vjp"),
        ("broyden", "vjp"),
        ("newton", "jvp-vjp"),
    ],
)
def test_unrolling_a_converged_solve_is_nearly_exact(name, mode):
    solve, options = SOLVERS[name]
    options = options | {"adjoint": iad.UnrolledAdjoint(), "max_steps": 30}
    root = lambda p: solve(POSED[solve], 1.0, p, **options).value
    assert_mode_matches(mode, root, exact, 11.0, rtol=1e-6)


def test_unrolling_newton_is_exact_even_from_the_root_itself():
    options = {"adjoint": iad.UnrolledAdjoint(), "max_steps": 4}
    root = lambda p: iad.root_find(lambda y, p: y**2 - p, 3.0, p, **options).value
    np.testing.assert_allclose(jax.jacfwd(root)(9.0), 1 / 6)


@pytest.mark.parametrize("solver", [iad.Brent(), iad.External(lambda y0, p: y0)])
def test_unrolling_refuses_steps_that_have_no_derivative(solver):
    with pytest.raises(ValueError, match="cannot differentiate the steps"):
        iad.root_find(
            cubic, 1.0, 10.0, solver=solver, adjoint=iad.UnrolledAdjoint(), bounds=(0, 5)
        )


def test_settings_are_validated():
    with pytest.raises(ValueError, match="positive integer"):
        iad.NeumannAdjoint(0)
    with pytest.raises(ValueError, match="damping"):
        iad.PhantomAdjoint(3, 1.5)


@pytest.mark.parametrize("throw", [True, False])
def test_a_budget_gives_the_derivative_at_the_iterate(throw):
    def solve(p):
        fn = lambda y, p: p * jnp.cos(y)
        sol = iad.fixed_point(
            fn, 0.0, p, max_steps=2, accept_unconverged=True, throw=throw
        )
        return sol.value, sol

    gradient, sol = jax.grad(solve, has_aux=True)(1.0)
    assert (sol.result.name, sol.ok, sol.stats["steps"]) == ("max_steps", False, 2)
    np.testing.assert_allclose(gradient, np.cos(sol.value) / (1 + np.sin(sol.value)))
