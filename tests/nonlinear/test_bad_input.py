"""A mistake or a hopeless problem gets a clear error, or a flag and a NaN derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import implicit_ad as iad
from tests.nonlinear.cubic import POSED, cubic

same = lambda y, _: y
total = lambda y, _: y.sum()
PRECONDITIONED = iad.Newton(linear_solver=iad.Krylov(preconditioner=lambda v: v))


class Forgetful(iad.AbstractNonlinearSolver):
    def init(self, problem, y):
        return None

    def step(self, problem, y, state):
        return y, state


@pytest.mark.parametrize(
    ("solve", "fn", "y0", "options", "message"),
    [
        (iad.root_find, lambda y, _: y[:2], np.ones(3), {}, "not square"),
        (iad.root_find, lambda y, _: None, 1.0, {}, "must return an array"),
        (iad.root_find, same, iad.Newton(), {}, "Pass a solver by keyword"),
        (iad.root_find, 1.0, 1.0, {}, "must be a function"),
        (iad.root_find, same, 1.0, {"solver": "newton"}, "`solver` must be"),
        (iad.root_find, lambda y: y, 1.0, {}, "even if `args` is unused"),
        (iad.root_find, same, 1.0, {"solver": iad.Newton}, r"Call it: `Newton\(\)`"),
        (iad.root_find, same, 1.0, {"adjoint": optx.ImplicitAdjoint()}, "optimistix"),
        (iad.root_find, same, 1.0, {"max_steps": -1}, "`max_steps` must"),
        (iad.root_find, same, 1.0, {"has_aux": True}, "must return a pair"),
        (iad.root_find, same, 1.0, {"bounds": 0.0}, "must be a pair"),
        (iad.root_find, same, np.ones(2), {"bounds": (np.ones(3), 2)}, "like `y0`"),
        (iad.minimise, total, np.ones(2), {"bounds": [(0, 1), (2, 3)]}, "each unknown"),
        (iad.minimise, total, np.ones(2), {"bounds": ((0, None),) * 2}, "each unknown"),
        (iad.root_find, same, 1.0, {"solver": Forgetful()}, r"`\(y, state, done\)`"),
        (
            iad.root_find,
            same,
            1.0,
            {"solver": PRECONDITIONED},
            r"preconditioner\(y, args",
        ),
        (iad.root_find, same, 1j, {"bounds": (0, 1)}, "real unknowns"),
        (iad.root_find, same, 1.0, {"solver": iad.Brent()}, "needs a bracket"),
        (iad.root_find, same, np.ones(2), {"solver": iad.Brent()}, "one real scalar"),
        (iad.fixed_point, lambda y, _: (y, y), 1.0, {}, "structure and shapes of `y0`"),
        (iad.minimise, same, np.ones(2), {}, "one real scalar"),
        (iad.minimise, same, 1.0, {"solver": optx.Dogleg(1e-6, 1e-6)}, "needs residuals"),
        (
            iad.root_find,
            same,
            1.0,
            {"solver": iad.External(lambda y, _: (y, y))},
            "structure",
        ),
        (
            iad.root_find,
            same,
            1.0,
            {"solver": iad.External(lambda y, _: float(y))},
            "host",
        ),
    ],
)
def test_a_mistake_is_caught_while_tracing(solve, fn, y0, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: solve(fn, y0, **options))


def assert_fails(run, name, message):
    """`run(p, throw)` must fail for this reason at `p = 10`."""
    with pytest.raises(RuntimeError, match=message):
        run(jnp.array(10.0), True)
    value = lambda p: (lambda sol: (jnp.sum(sol.value), sol))(run(p, False))
    gradient, sol = jax.grad(value, has_aux=True)(jnp.array(10.0))
    assert (sol.ok, sol.result.name) == (False, name)
    assert np.isnan(gradient)
    return sol


@pytest.mark.parametrize("solve", POSED)
def test_a_guess_of_nan_and_too_few_steps(solve):
    start = lambda y0: (
        lambda p, throw: solve(POSED[solve], y0, p, max_steps=1, throw=throw)
    )
    assert_fails(start(np.nan), "nonfinite_start", "not finite")
    sol = assert_fails(start(4.0), "max_steps", "within `max_steps`")
    assert 0 < sol.value < 4


def test_bounds_that_exclude_the_root_or_everything():
    within = lambda *bounds: (
        lambda p, throw: iad.root_find(
            cubic, 0.5, p, bounds=bounds, throw=throw, max_steps=300
        )
    )
    assert assert_fails(within(0.0, 1.0), "stalled", "did not converge").value == 1
    assert_fails(within(3.0, 1.0), "bad_bounds", "lower bound is above")


@pytest.mark.parametrize("solver", [iad.Brent(), optx.Bisection(1e-9, 1e-9)])
def test_a_bracket_with_no_sign_change(solver):
    options = {"solver": solver, "bounds": (3, 4)}
    run = lambda p, throw: iad.root_find(cubic, 3.5, p, throw=throw, **options)
    assert_fails(run, "no_sign_change", "change sign")


def test_a_map_that_diverges():
    run = lambda p, throw: iad.fixed_point(lambda y, p: y**2 + p, 1.0, p, throw=throw)
    assert np.isfinite(assert_fails(run, "diverged", "did not converge").value)


def test_a_negative_tolerance():
    run = lambda p, throw: iad.root_find(
        cubic, 1.0, p, solver=iad.Newton(-1.0), throw=throw
    )
    assert_fails(run, "bad_settings", "not negative")


def test_a_krylov_solve_that_stalls():
    # GMRES gains nothing on a cyclic shift until it has been all the way round.
    fn = lambda y, p: jnp.roll(y, 1) - p * np.eye(30)[0]
    solver = iad.Newton(linear_solver=iad.Krylov(max_steps=5))
    run = lambda p, throw: iad.root_find(fn, np.zeros(30), p, solver=solver, throw=throw)
    assert_fails(run, "linear_solve_failed", "preconditioner")


def broken(y0, p):
    raise ZeroDivisionError("in the library")


@pytest.mark.parametrize(
    ("solve", "name", "message"),
    [
        (broken, "external_raised", "in the library"),
        (lambda y0, p: "two", "external_raised", "must return the solution"),
        (lambda y0, p: np.nan, "diverged", "non-finite"),
        (lambda y0, p: 2.01, "not_a_solution", "own condition"),
    ],
)
def test_an_outside_solver_that_raises_or_returns_rubbish(solve, name, message):
    solver = iad.External(solve, host=True)
    run = lambda p, throw: iad.root_find(cubic, 1.0, p, solver=solver, throw=throw)
    assert np.isfinite(assert_fails(run, name, message).value)


def test_one_member_may_make_an_outside_solver_raise():
    solver = iad.External(lambda y0, p: 1 / float(p), host=True)
    run = lambda p: iad.root_find(
        lambda y, p: p * y - 1, 1.0, p, solver=solver, throw=False
    )
    assert jax.vmap(run)(jnp.array([2.0, 0.0])).result.name == [
        "success",
        "external_raised",
    ]


@pytest.mark.parametrize(
    ("solve", "fn", "y0"),
    [
        (iad.root_find, lambda y, p: y**2 - p, 1.0),
        (iad.root_find, lambda y, p: y**2 - 2 * y + 1 - p, 3.0),
        (iad.root_find, lambda y, p: y**3 - p, np.float32(1)),
        (iad.minimise, lambda y, p: y**4 - p * y, 1.0),
        (iad.least_squares, lambda y, p: y.sum() - p - np.arange(3), np.ones(2)),
    ],
)
def test_a_singular_answer_is_ok_but_has_no_derivative(solve, fn, y0):
    total = lambda p, throw: solve(fn, y0, p, throw=throw).value.sum()
    assert solve(fn, y0, 0.0).ok
    assert np.isnan(jax.grad(total)(0.0, False))
    with pytest.raises(RuntimeError, match="singular"):
        jax.block_until_ready(jax.grad(total)(0.0, True))


@pytest.mark.parametrize("power", [2, 3, 5, 7])
def test_underflow_does_not_hide_a_multiple_root(power):
    # The solve ends where `y**power` underflows, which is elsewhere on a GPU.
    root = lambda p, y0: (
        iad.root_find(lambda y, p: y**power - p, y0, p, throw=False).value
    )
    slope = jax.jit(jax.grad(root))
    starts = np.linspace(1, 2, 40, dtype=np.float32)
    assert np.isnan([slope(np.float32(0), y0) for y0 in starts]).all()


@pytest.mark.parametrize("outside", [False, True])
def test_rounding_does_not_hide_a_double_root(outside):
    # Around the root the residual is zero or a rounding error, at random.
    def root(p, a, y0):
        fn = lambda y, p: y**2 - 2 * a * y + a**2 - p
        solve = lambda p, _: (iad.root_find(fn, y0, p, throw=False).value, None)
        condition = lambda y, _, p, __: fn(y, p)
        if outside:
            return iad.implicit_jvp(solve, condition, p, throw=False)[0]
        return solve(p, None)[0]

    slope = jax.jit(jax.grad(root))
    for a in np.arange(1.0, 20):
        assert np.isnan([slope(0.0, a, k * a) for k in (-1, 1.7, 3, 5)]).all(), a
        assert slope(4.0, a, 2 * a + 2) == pytest.approx(0.25)
