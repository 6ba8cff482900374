"""Mass matrices and index-1 DAEs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import implicit_ad as iad
from implicit_ad._compile.context import portable


def square_root(t, y, p):
    return jnp.stack([-y[1], y[1] ** 2 - p * y[0]])


def closed(p, t=1.0):
    root = 1 - jnp.sqrt(p) * t / 2
    return jnp.stack([root**2, jnp.sqrt(p) * root])


@pytest.mark.parametrize(
    ("stepper", "rtol"),
    [
        (iad.Rodas5P(), 1e-7),
        (iad.Radau5(), 1e-7),
        (iad.Kvaerno5(), 1e-7),
        (iad.ImplicitEuler(), 1e-2),
        (iad.ImplicitMidpoint(dt=0.01), 1e-3),
    ],
)
def test_an_inconsistent_start_is_corrected_differentiably(stepper, rtol):
    def loss(p):
        y0, mass = jnp.array([1.0, 0.8]), np.diag([1.0, 0])
        ys = iad.odeint(square_root, y0, [0, 1], p, mass=mass, solver=stepper).value
        return ys[1, 0] + 3 * ys[0, 1], ys

    gradient, ys = jax.grad(loss, has_aux=True)(1.0)
    np.testing.assert_allclose(ys, [[1, 1], closed(1.0)], rtol=rtol)
    np.testing.assert_allclose(gradient, -0.25 + 1.5, rtol=rtol)


@pytest.mark.parametrize("plain_jax", [False, True])
def test_a_singular_mass_need_not_be_diagonal_and_has_a_derivative(plain_jax):
    left, right = jnp.array([[1.0, 2], [3e-6, -1e-6]]), jnp.array([[2.0, 1], [1, -1]])

    def final(m):
        mass = left @ jnp.diag(jnp.stack([m, 0])) @ right
        field = lambda t, u, _: left @ square_root(t, right @ u, 1.0)
        u0 = jnp.linalg.solve(right, jnp.array([1.0, 0.8]))
        with portable(plain_jax):
            return right @ iad.odeint(field, u0, [0, 1], mass=mass).value[-1]

    got = jax.jvp(final, (2.0,), (1.0,))
    expected = jax.jvp(lambda m: closed(1.0, 1 / m), (2.0,), (1.0,))
    np.testing.assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"solver": iad.Tsit5()},
        {"solver": iad.Rodas5P()},
        {"solver": iad.Rodas5P(), "adjoint": iad.BacksolveAdjoint()},
    ],
)
def test_a_regular_mass_matches_the_matrix_exponential(options):
    mass, y0 = np.array([[2.0, 1], [0.5, 3]]), np.array([1.0, 2])
    final = lambda m: iad.odeint(lambda t, y, _: -y, y0, [0, 1], mass=m, **options).value[
        -1, 0
    ]
    inverse, change = np.linalg.inv(mass), np.array([[1.0, -2], [3, 0.5]])
    expected = scipy.linalg.expm_frechet(-inverse, inverse @ change @ inverse)[1] @ y0
    np.testing.assert_allclose(
        (jax.grad(final)(mass) * change).sum(), expected[0], rtol=1e-6
    )


def test_a_mass_acts_on_complex_pytrees():
    y0, mass = (1j, 2.0), np.diag([1j, 2])
    sol = iad.odeint(lambda t, y, _: y, y0, [0, 1], mass=mass, solver=iad.Tsit5())
    np.testing.assert_allclose(sol.value[0][-1], 1j * np.exp(-1j), rtol=1e-7)
    np.testing.assert_allclose(sol.value[1][-1], 2 * np.exp(0.5), rtol=1e-7)


def test_an_output_at_a_jump_sees_the_algebraic_variables_after_it():
    field = lambda t, y, _: jnp.stack([y[1], y[1] - (t > 1) - (t > 2)])
    sol = iad.odeint(field, np.zeros(2), [0, 1, 2], mass=np.array([1.0, 0]), jumps=[2, 1])
    np.testing.assert_allclose(sol.value, [[0, 0], [0, 1], [1, 2]], atol=1e-9)


@pytest.mark.parametrize(
    ("constraint", "name"),
    [
        (lambda t, y: y[0] - jnp.cos(t), "high_index"),
        (lambda t, y: y[0] - 2, "high_index"),
        (lambda t, y: y[1] ** 2 + 1, "inconsistent_start"),
    ],
)
def test_an_ill_posed_dae_is_flagged(constraint, name):
    field = lambda t, y, _: jnp.stack([y[1], constraint(t, y)])
    y0, mass = np.array([1, 0.3]), np.diag([1.0, 0])
    assert iad.odeint(field, y0, [0, 1], mass=mass, throw=False).result.name == name
