"""Small inputs on which a derivative or a verdict is easily got wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import implicit_ad as iad
from tests.nonlinear.cubic import DEFAULTS, POSED, SOLVERS, as_kind


@pytest.mark.parametrize("name", SOLVERS)
def test_closures_and_aux_get_derivatives_beside_a_failed_member(name):
    solve, options = SOLVERS[name]

    def outputs(p, a):
        # The square root makes `fn` NaN for a negative `a`.
        fn = lambda x, _: (POSED[solve](x, p * jnp.sqrt(a)), x**2)
        sol = solve(fn, 1.0, has_aux=True, throw=False, **options)
        return jnp.where(sol.ok, jnp.stack([sol.value, sol.aux]), 0)

    total = lambda p: jax.vmap(outputs, (None, 0))(p, jnp.array([1.0, -1.0])).sum(0)
    first, second = jax.jit(lambda p: jax.jvp(jax.jacrev(total), (p,), (1.0,)))(10.0)
    np.testing.assert_allclose(first, [1 / 13, 4 / 13], rtol=1e-7)
    np.testing.assert_allclose(second[0], -12 / 2197, rtol=1e-7)


@pytest.mark.parametrize("name", ["root_find", "fixed_point", "broyden", "brent"])
def test_without_a_root_it_raises_or_has_a_nan_derivative(name):
    solve, options = SOLVERS[name]
    fn = as_kind(solve, lambda x, p: x**2 + p)
    with pytest.raises(RuntimeError, match="did not converge|do not bracket"):
        solve(fn, 0.7, 1.0, **options)
    run = lambda p: solve(fn, 0.7, p, throw=False, **options)
    assert not run(1.0).ok
    assert np.isfinite(run(1.0).value)
    assert np.isnan(jax.grad(lambda p: run(p).value)(1.0))


@pytest.mark.parametrize("name", ["root_find", "fixed_point", "broyden"])
def test_a_member_without_a_root_adds_nothing(name):
    solve, options = SOLVERS[name]
    residual = lambda x, b: jnp.array([jnp.sqrt(x[0]) - b, x[1] - x[0]])

    def first_entry(b):
        sol = solve(as_kind(solve, residual), np.ones(2), b, throw=False, **options)
        return jnp.where(sol.ok, sol.value[0], 0)

    total = lambda s: jax.vmap(first_entry)(s * jnp.array([2.0, -1.0, 3.0])).sum()
    np.testing.assert_allclose(jax.jit(jax.grad(total))(1.0), 26, rtol=1e-8)


@pytest.mark.parametrize("name", [*DEFAULTS, "broyden"])
def test_a_complex_equation_need_not_be_holomorphic(name):
    solve, options = SOLVERS[name]
    fn = as_kind(solve, lambda z, p: z - p * (1 + 2j) + jnp.conj(z) / 2)
    if solve is iad.minimise:
        squares = lambda r: r.real**2 + r.imag**2
        fn = lambda z, p: squares(z - p * (1 + 2j) + jnp.conj(z) / 2)

    def loss(p):
        z = solve(fn, 0j, p, **options).value
        return z.real + z.imag

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(1.0), 14 / 3, rtol=1e-8)


@pytest.mark.parametrize("name", [*DEFAULTS, "broyden", "brent"])
def test_float32_and_a_far_start_need_no_settings(name):
    solve, options = SOLVERS[name]
    options = options | ({"bounds": (0, 2000)} if name == "brent" else {})
    residual = lambda x, large: jnp.where(large, x**2 - 2e6, jnp.arctan(x) - 0.5)
    run = jax.jit(lambda *xs: solve(as_kind(solve, residual), *xs, **options).value)
    root = run(np.float32(1000), True)
    assert root.dtype == np.float32
    np.testing.assert_allclose(root, 1414.2136, rtol=1e-6)
    np.testing.assert_allclose(run(np.float32(4), False), np.tan(0.5), rtol=1e-6)


@pytest.mark.parametrize("name", ["root_find", "broyden", "minimise", "least_squares"])
def test_a_faint_equation_counts_as_much_as_any(name):
    solve, options = SOLVERS[name]
    residual = lambda x, p: np.array([1, 1e-9]) * (x - p)
    fn = as_kind(solve, residual)
    if solve is iad.minimise:
        fn = lambda x, p: jnp.sum(residual(x, p) ** 2)
    total = lambda p: solve(fn, np.zeros(2), p, **options).value.sum()
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(total))(2.0), [4, 2], rtol=1e-9)


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_krylov_derivative_scales_with_the_loss(name):
    solve, _ = SOLVERS[name]
    laplace = lambda u: -jnp.diff(jnp.pad(u, 1), 2) * 51**2
    fn = as_kind(solve, lambda u, p: (laplace(u) - p) / (4 * 51**2))
    if solve is iad.minimise:
        fn = lambda u, p: u @ laplace(u) / 2 - p * u.sum()
    options = {"adjoint": iad.ImplicitAdjoint(iad.Krylov()), "max_steps": 1000}
    loss = lambda p, c: c * solve(fn, np.zeros(50), p, **options).value.mean()
    gradient = jax.jit(jax.grad(loss))
    for c in [1.0, 1e-6, 1e-12]:
        np.testing.assert_allclose(gradient(1.0, c) / c, 0.0849673, rtol=1e-6)


@pytest.mark.parametrize(
    ("solve", "solver"),
    [
        (iad.minimise, None),
        (iad.least_squares, None),
        (iad.minimise, optx.BFGS(1e-10, 1e-10)),
        (iad.minimise, iad.Newton(linear_solver=iad.Krylov(symmetric=True))),
        (iad.minimise, iad.External(lambda _, p: jnp.array([1 - 1e-9, 1 + p]))),
    ],
)
def test_the_derivative_follows_the_active_set(solve, solver):
    residual = lambda x, p: jnp.array([x[0] - p, x[1] - x[0] - p])
    fn = (
        residual
        if solve is iad.least_squares
        else lambda *xs: jnp.sum(residual(*xs) ** 2)
    )

    def minimum(p, cap):
        bounds = None, jnp.array([cap, jnp.inf])
        x = solve(fn, np.zeros(2), p, solver=solver, bounds=bounds).value
        return x, x

    run = jax.jit(jax.jacrev(minimum, (0, 1), has_aux=True))
    (in_p, in_cap), x = run(2.0, 1.0)
    np.testing.assert_allclose([x, in_p, in_cap], [[1, 3], [0, 1], [1, 1]], atol=1e-7)
    if not isinstance(solver, iad.External):
        (in_p, in_cap), x = run(2.0, 5.0)
        np.testing.assert_allclose([x, in_p, in_cap], [[2, 4], [1, 2], [0, 0]], atol=1e-7)


@pytest.mark.parametrize("solve", [iad.least_squares, iad.root_find])
def test_a_trial_that_blows_up_an_inner_ode_is_only_rejected(solve):
    ts = np.linspace(0, 1, 10)

    def misfit(k, _):
        ys = iad.odeint(lambda t, y, k: k * y**2, 1.0, ts, k).value
        return (ys - 1 / (1 - 0.9 * ts))[
            slice(None) if solve is iad.least_squares else -1
        ]

    np.testing.assert_allclose(solve(misfit, 0.1).value, 0.9, rtol=1e-6)


def test_a_root_inside_a_minimum_inside_a_gradient():
    def best_p(target):
        root = lambda p: iad.root_find(POSED[iad.root_find], 1.0, p).value
        return iad.minimise(lambda p, _: (root(p) - target) ** 2, 5.0).value

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(best_p))(2.0), [10, 13], 1e-8)
