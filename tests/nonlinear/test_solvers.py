"""What each solver is for, against published problems and independent answers."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
import scipy.optimize

import implicit_ad as iad
from tests.nonlinear import minpack
from tests.nonlinear.cubic import POSED, as_kind, cubic

# Each is a system, and the multiple of its standard start.
KNOWN_FAILURES = set()


def test_robust_solves_the_minpack_starts_and_claims_no_others():
    systems, failed = list(minpack.SYSTEMS.values()), set()
    for size in {x0.size for _, x0 in systems}:
        fns, guesses = zip(*(s for s in systems if s[1].size == size), strict=True)
        fn = lambda x, i, fns=fns: jax.lax.switch(i, fns, x)
        solve = jax.jit(lambda x0, i, fn=fn: iad.root_find(fn, x0, i, throw=False))
        for i, x0 in enumerate(guesses):
            for multiple, start in zip((1, 10, 100), minpack.starts(x0), strict=True):
                sol = solve(start, i)
                assert sol.ok == (np.abs(fns[i](sol.value)).max() < 1e-8)
                failed |= set() if sol.ok else {(fns[i].__name__, multiple)}
    assert failed <= KNOWN_FAILURES


def test_robust_gets_past_what_stops_newton():
    fn = lambda y, p: p[0] * y**3 + p[1] * y**2 + p[2] * y + p[3]
    cycle, flat_start = np.array([[1.0, 0, -2, 2], [0, 1, 0, -2]])
    assert not iad.root_find(fn, 0.0, flat_start, solver=iad.Newton(), throw=False).ok
    for p in (cycle, flat_start):
        assert np.abs(np.roots(p) - iad.root_find(fn, 0.0, p).value).min() < 1e-12


def test_anderson_ends_where_plain_iteration_does():
    maps = [
        (lambda y: 2.8 * y * (1 - y), 0.01, 1 - 1 / 2.8),
        (lambda y: y - y * jnp.exp(-(y**2)), 1.5, 0.0),
        (lambda y: jnp.tanh(3 * y), 0.01, 0.99490153),
        (lambda y: jnp.sqrt(y), 1e-6, 1.0),
        (lambda y: y - jnp.clip(y - 30, -1, 1) / 2, 0.0, 30.0),
    ]
    fn = lambda y, i: jax.lax.switch(i, [case[0] for case in maps], y)
    solve = jax.jit(lambda y0, i: iad.fixed_point(fn, y0, i).value)
    for i, (_, y0, limit) in enumerate(maps):
        np.testing.assert_allclose(solve(y0, i), limit, atol=1e-8)


def test_anderson_finds_a_repelling_fixed_point():
    np.testing.assert_allclose(iad.fixed_point(lambda y, _: 3 * y - 4, 0.0).value, 2)


def test_brent_needs_few_steps_and_avoids_a_hole_in_the_domain():
    def fn(y, hole):
        return jnp.where(jnp.abs(y - 1) < hole, jnp.nan, cubic(y, 11.0))

    for hole in (0.0, 0.9):
        sol = iad.root_find(fn, 0.0, jnp.array(hole), solver=iad.Brent(), bounds=(0, 4))
        np.testing.assert_allclose(
            sol.value, scipy.optimize.brentq(cubic, 0, 4, (11,)), 1e-9
        )
        assert sol.stats["steps"] < (30 if hole else 12)


def test_a_fit_with_large_residuals_converges_within_the_default_steps():
    t = np.arange(1, 21) / 5

    def brown_dennis(x, _):
        return (x[0] + t * x[1] - np.exp(t)) ** 2 + (
            x[2] + x[3] * np.sin(t) - np.cos(t)
        ) ** 2

    sol = iad.least_squares(brown_dennis, np.array([25.0, 5, -5, -1]))
    np.testing.assert_allclose(np.sum(brown_dennis(sol.value, None) ** 2), 85822.2, 1e-6)


@pytest.mark.parametrize("n", [10, 600])
def test_bounded_minima_match_scipy(n):
    random = np.random.default_rng(n)
    p = 3 * random.normal(size=n)
    fn = lambda y, _: jnp.sum(jnp.cosh(y) - p * y) + 5 * jnp.sum(jnp.diff(y) ** 2)
    both = jax.jit(jax.value_and_grad(fn))
    options = {"jac": True, "bounds": [(-0.3, 0.4)] * n, "tol": 1e-15}
    expected = scipy.optimize.minimize(both, np.zeros(n), args=(None,), **options).x
    sol = iad.minimise(fn, np.zeros(n), bounds=(-0.3, 0.4))
    np.testing.assert_allclose(sol.value, expected, atol=1e-5)


@pytest.mark.parametrize("solve", POSED)
def test_a_large_problem_forms_nothing_dense(solve):
    n = 100_000
    p = np.linspace(0.1, 1, n)
    residual = lambda y, p: (y + jnp.tanh(y) + y.mean() - p) / 3
    fn = as_kind(solve, residual)
    sol = solve(fn, np.zeros(n), p, solver=iad.Robust(linear_solver=iad.Krylov()))
    np.testing.assert_allclose(residual(sol.value, p), 0, atol=1e-9)


@pytest.mark.parametrize(
    ("solve", "solver"),
    [
        (iad.root_find, optx.Newton(1e-9, 1e-9)),
        (iad.root_find, optx.BestSoFarRootFinder(optx.Chord(1e-9, 1e-9))),
        (iad.root_find, optx.LBFGS(1e-9, 1e-9)),
        (iad.root_find, iad.Newton(linear_solver=lx.QR())),
        (iad.least_squares, optx.LevenbergMarquardt(1e-9, 1e-9)),
        (iad.minimise, optx.NelderMead(1e-9, 1e-9)),
    ],
)
def test_outside_parts_on_a_pytree(solve, solver):
    fn = lambda y, _: {"a": cubic(y["a"], 10.0), "b": y["b"] - y["a"]}
    if solve is iad.minimise:
        fn = lambda y, _: (y["a"] - 2) ** 2 + jnp.sum((y["b"] - y["a"]) ** 2)
    sol = solve(fn, {"a": 1.8, "b": np.ones(1, int)}, solver=solver, max_steps=1000)
    np.testing.assert_allclose([sol.value["a"], *sol.value["b"]], 2, rtol=1e-7)


@pytest.mark.parametrize(
    ("solver", "sign"),
    [
        (optx.Newton(1e-9, 1e-9, linear_solver=lx.Cholesky()), -1),
        (optx.Chord(1e-9, 1e-9, linear_solver=lx.Tridiagonal()), 1),
    ],
)
def test_a_linear_solver_within_optimistix_claims_its_structure(solver, sign):
    matrix = 3 * np.eye(3) - np.eye(3, k=1) - np.eye(3, k=-1)
    fn = lambda y, p: sign * (matrix @ y - p)
    total = lambda p: iad.root_find(fn, np.zeros(3), p, solver=solver).value.sum()
    exact = np.linalg.solve(matrix, np.ones(3))
    np.testing.assert_allclose(jax.grad(total)(np.ones(3)), exact)


@pytest.mark.parametrize(
    ("solver", "reason"),
    [
        (iad.Newton(linear_solver=lx.Triangular()), "upper or lower"),
        (optx.Newton(1e-9, 1e-9, linear_solver=lx.Triangular()), "upper or lower"),
        (optx.GaussNewton(1e-9, 1e-9, linear_solver=lx.Cholesky()), "lx.Normal"),
    ],
)
def test_a_linear_solver_that_cannot_serve_says_why(solver, reason):
    with pytest.raises(ValueError, match=reason):
        iad.root_find(cubic, np.ones(2), 10.0, solver=solver)


def test_tolerances_may_be_traced_and_set_the_work():
    @jax.jit
    def solve(rtol):
        solver = iad.Newton(rtol=rtol, atol={"y": rtol})
        return iad.root_find(
            lambda x, _: {"y": (x["y"] - 1) ** 2}, {"y": 3.0}, solver=solver
        )

    loose, tight = solve(1e-3), solve(1e-9)
    assert abs(tight.value["y"] - 1) < 1e-8 < abs(loose.value["y"] - 1) < 1e-2
    for count in ["steps", "evaluations", "factorisations"]:
        assert 0 < loose.stats[count] < tight.stats[count]


def test_fn_may_hold_a_while_loop():
    def misfit(y, p):
        halve = lambda state: (state[0] + 1, state[1] / 2)
        return jax.lax.while_loop(lambda state: state[0] < 3, halve, (0, y))[1] - p

    np.testing.assert_allclose(iad.least_squares(misfit, 1.0, 2.0).value, 16)


def test_a_factorisation_serves_several_steps():
    w = np.random.default_rng(0).normal(size=(40, 40)) / 10
    sol = iad.root_find(lambda y, _: y - jnp.tanh(w @ y + 1), np.zeros(40))
    assert sol.stats["factorisations"] <= 3
    np.testing.assert_allclose(sol.value, np.tanh(w @ sol.value + 1), atol=1e-9)


def test_a_host_solver_gets_numpy_arrays_of_its_own():
    def scribble(y0, args):
        assert type(y0["z"]) is type(args[0]) is np.ndarray and args[1] == "label"
        y0["z"][...] = np.sqrt(args[0])
        return y0

    fn, solver = (
        lambda y, args: {"z": y["z"] ** 2 - args[0]},
        iad.External(scribble, True),
    )
    solve = lambda p: iad.root_find(
        fn, {"z": 1j * jnp.ones(2)}, (p, "label"), solver=solver
    )
    p = jnp.array([-4, 3 + 4j])
    for run in (solve, jax.jit(solve)):
        np.testing.assert_allclose(run(p).value["z"], [2j, 2 + 1j])


def test_scipy_may_do_a_bounded_fit():
    t = np.linspace(0, 1, 9)
    misfit = lambda b, top: b[0] + b[1] * t - top * t
    fit = lambda b0, top: (
        scipy.optimize.least_squares(misfit, b0, args=(top,), bounds=(0, 1)).x
    )
    options = {"solver": iad.External(fit, host=True), "bounds": (0, 1)}
    solve = lambda top: iad.least_squares(misfit, np.full(2, 0.5), top, **options).value
    np.testing.assert_allclose(
        jax.jvp(solve, (2.0,), (1.0,)), [[0.5, 1], [0.5, 0]], atol=1e-6
    )


def test_a_large_minimum_whose_unknowns_span_many_decades():
    counts = 10 ** np.random.default_rng(0).uniform(-3, 3, 1000)
    sol = iad.minimise(lambda y, k: jnp.sum(y - k * jnp.log(y)), np.ones(1000), counts)
    np.testing.assert_allclose(sol.value, counts, rtol=1e-9)
