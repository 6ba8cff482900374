"""Quadratic and linear programs, posed as plain functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import implicit_ad as iad
from implicit_ad._analysis.degree import degree
from implicit_ad._compile.tracing import trace

N, EQUAL, UNEQUAL = 6, 2, 9


def solve(p, smoothing=None):
    return iad.minimise(
        lambda y, p: y @ p["Q"] @ y / 2 + p["q"] @ y,
        jnp.zeros(N),
        p,
        equalities=lambda y, p: p["A"] @ y - p["b"],
        inequalities=lambda y, p: p["G"] @ y - p["h"],
        bounds=(p["lower"], p["upper"]),
        smoothing=smoothing,
        throw=False,
    )


WEIGHTS = np.arange(1.0, N + 1)


@jax.jit
def with_gradient(p):
    loss = lambda p: (WEIGHTS @ (sol := solve(p)).value, sol)
    return jax.grad(loss, has_aux=True)(p)[::-1]


def program(seed, linear=False):
    rng = np.random.default_rng(seed)
    root, y = rng.normal(size=(N, N)), rng.normal(size=N)
    a, g = rng.normal(size=(EQUAL, N)), rng.normal(size=(UNEQUAL, N))
    return {
        "Q": root @ root.T * (not linear),
        "q": 3 * rng.normal(size=N),
        **{"A": a, "b": a @ y, "G": g, "h": g @ y + rng.uniform(0.1, 2, UNEQUAL)},
        **{"lower": y - rng.uniform(0.1, 2, N), "upper": y + rng.uniform(0.1, 2, N)},
    }


def with_scipy(p):
    bounds = np.stack([p["lower"], p["upper"]], 1)
    if not p["Q"].any():
        return scipy.optimize.linprog(p["q"], p["G"], p["h"], p["A"], p["b"], bounds).x
    rows = scipy.optimize.LinearConstraint
    return scipy.optimize.minimize(
        lambda y: (y @ p["Q"] @ y / 2 + p["q"] @ y, p["Q"] @ y + p["q"]),
        np.zeros(N),
        jac=True,
        method="SLSQP",
        bounds=bounds,
        constraints=[rows(p["A"], p["b"], p["b"]), rows(p["G"], ub=p["h"])],
        tol=1e-14,
    ).x


def assert_slope_matches_differences(p, gradient, direction):
    moved = lambda h: with_gradient({k: p[k] + h * direction.get(k, 0) for k in p})[0]
    difference = WEIGHTS @ (moved(1e-7).value - moved(-1e-7).value) / 2e-7
    slope = sum(np.vdot(gradient[k], direction[k]) for k in direction)
    assert_allclose(slope, difference, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("linear", [False, True], ids=["quadratic", "linear"])
def test_random_programs_agree_with_scipy_and_with_differences(linear):
    for seed in range(40):
        p, rng = program(seed, linear), np.random.default_rng(seed)
        sol, gradient = with_gradient(p)
        assert sol.ok
        assert_allclose(sol.value, with_scipy(p), atol=1e-6)
        assert (sol.multipliers.inequalities >= 0).all()
        direction = {k: rng.normal(size=x.shape) for k, x in p.items()}
        assert_slope_matches_differences(p, gradient, direction)


def test_repeated_constraints_leave_the_derivative_of_the_solution():
    for seed in range(10):
        p = program(seed)
        p["A"][1], p["b"][1] = 2 * p["A"][0], 2 * p["b"][0]
        p["G"][5:], p["h"][5:] = p["G"][:4], p["h"][:4]
        sol, gradient = with_gradient(p)
        assert_allclose(
            sol.value, with_scipy(p | {"A": p["A"][:1], "b": p["b"][:1]}), atol=1e-6
        )
        together = {"b": np.array([1.0, 2]), "h": np.r_[1:6, 1:5] / 3, "q": WEIGHTS[::-1]}
        assert_slope_matches_differences(p, gradient, together)


def plain(**changes):
    """The point nearest to `-q`, where the first two inequalities cap two entries."""
    p = {k: np.zeros_like(x) for k, x in program(0).items()}
    p |= {"Q": np.eye(N), "G": np.eye(UNEQUAL, N), "h": np.full(UNEQUAL, np.inf)}
    return p | {"lower": np.full(N, -np.inf), "upper": np.full(N, np.inf)} | changes


def test_a_weakly_active_constraint_counts_as_inactive():
    caps = np.r_[1.0, 0.5, np.full(UNEQUAL - 2, np.inf)]
    upper = np.array([np.inf, np.inf, 1, 0.5, np.inf, 3])
    lower = np.r_[np.full(N - 1, -np.inf), 3]
    sol, gradient = with_gradient(plain(q=-np.ones(N), h=caps, lower=lower, upper=upper))
    assert_allclose(sol.value, [1, 0.5, 1, 0.5, 1, 3], rtol=1e-12)
    assert_allclose(sol.multipliers.inequalities[:3], [0, 0.5, 0], rtol=1e-12)
    assert_allclose(gradient["q"], -WEIGHTS * [1, 0, 1, 0, 1, 0], atol=1e-12)
    assert_allclose(gradient["h"][:2], [0, 2], atol=1e-12)
    assert_allclose(gradient["upper"] + gradient["lower"], [0, 0, 0, 4, 0, 6], atol=1e-12)


def test_a_solution_that_is_not_unique_is_ok_but_has_no_derivative():
    box = {"lower": -np.ones(N), "upper": np.ones(N)}
    sol, gradient = with_gradient(plain(Q=np.zeros((N, N)), q=np.eye(N)[0], **box))
    assert sol.ok and sol.value[0] == -1
    assert np.isnan(gradient["q"]).any()


def test_a_saddle_at_the_start_is_left():
    sol, _ = with_gradient(plain(Q=-np.eye(N), lower=-np.ones(N), upper=np.ones(N)))
    assert_allclose(np.abs(sol.value), 1)


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_the_size_of_the_solution_changes_no_step(size):
    p = program(3) | {"lower": np.full(N, -np.inf), "upper": np.full(N, np.inf)}
    sol, _ = with_gradient(p)
    scaled, _ = with_gradient(p | {k: size * p[k] for k in "qbh"})
    assert_allclose(scaled.value, size * sol.value, rtol=1e-9)
    assert scaled.stats["steps"] == sol.stats["steps"]


def test_an_ill_conditioned_program_is_solved_to_its_rounding():
    basis = np.linalg.qr(program(0)["Q"])[0]
    hessian, y = basis * np.logspace(0, -10, N) @ basis.T, np.arange(N) - 2.5
    a = program(1)["A"] * [[1], [0]]
    sol, _ = with_gradient(plain(Q=hessian, q=-hessian @ y, A=a, b=a @ y))
    assert sol.ok
    assert_allclose(sol.value, y, atol=1e-4)


ROWS = np.eye(UNEQUAL, N)
ROWS[7] = -ROWS[1]
CAPS = np.r_[np.inf, 1, np.full(5, np.inf), -2, np.inf]


@pytest.mark.parametrize(
    "p, name, blamed",
    [
        (plain(G=ROWS, h=CAPS), "infeasible", ("inequalities(y, args)[1]", "args)[7]")),
        (plain(b=np.array([0.0, 1])), "infeasible", ("`equalities(y, args)[1]`",)),
        (plain(h=CAPS.clip(1), lower=np.full(N, 2.0)), "infeasible", ("args)[1]",)),
        (plain(Q=np.diag(np.arange(N) * 1.0), q=np.ones(N)), "unbounded", ("unbounded",)),
        (plain(Q=np.zeros((N, N)), q=np.ones(N), h=CAPS.clip(1)), "unbounded", ("grow",)),
        (
            plain(h=CAPS * np.r_[1, np.nan, np.ones(7)]),
            "nonfinite_constraint",
            (")[1]`",),
        ),
        (plain(q=np.full(N, np.nan)), "nonfinite_start", ("`y0`",)),
        (plain(lower=np.ones(N), upper=np.zeros(N)), "bad_bounds", ("bounds",)),
    ],
)
def test_a_program_with_no_solution_says_why(p, name, blamed):
    sol, gradient = with_gradient(p)
    assert not sol.ok and sol.result.name == name
    assert any(text in sol.result.message for text in blamed)
    assert np.isfinite(sol.value).all() and np.isnan(gradient["q"]).all()


def test_more_equalities_than_unknowns_must_agree():
    def meet(b):
        rows = lambda y, b: jnp.array([y, 2 * y, y]) - b
        return iad.minimise(lambda y, _: y**2, 0.0, b, equalities=rows).value

    b = jnp.array([1.0, 2, 1])
    assert_allclose(jax.jvp(meet, (b,), (b,)), (1, 1))
    with pytest.raises(Exception, match=r"infeasible.*`equalities\(y, args\)\[2\]`"):
        meet(b.at[2].set(3))
    with pytest.raises(Exception, match="must move together"):
        jax.block_until_ready(jax.jvp(meet, (b,), (jnp.eye(3)[0],)))


def test_smoothing_keeps_the_value_and_follows_the_central_path():
    @jax.jit
    def vertex(cost, k, width):
        options = {
            "inequalities": lambda y, _: y - width,
            "bounds": (0, None),
            "throw": False,
        }
        solve = lambda c: iad.minimise(lambda y, c: c * y, 0.5, c, smoothing=k, **options)
        slope = lambda c: jax.jvp(lambda c: solve(c).value, (c,), (1.0,))[1]
        return solve(cost), *jax.jvp(slope, (cost,), (1.0,))

    # The centre solves c = k / y - k / (1 - y).
    centre = lambda c, k: (c + 2 * k - jnp.sqrt(c**2 + 4 * k**2)) / (2 * c)
    sol, slope, bend = vertex(-0.3, 0.1, 1.0)
    assert_allclose([sol.value, sol.multipliers.inequalities], [1, 0.3], rtol=1e-12)
    assert_allclose(slope, jax.grad(centre)(-0.3, 0.1), rtol=1e-8)
    assert_allclose(bend, jax.hessian(centre)(-0.3, 0.1), rtol=1e-8)
    assert_allclose(vertex(-0.3, 0.0, 1.0)[1:], 0, atol=1e-12)
    assert vertex(-0.3, 0.1, 0.0)[0].result.name == "no_centre"


@jax.default_device("cpu")
def test_a_large_projection_is_sparse():
    p = np.random.default_rng(0).normal(size=3000) / 100

    def project(p):
        options = {"equalities": lambda y, _: y.sum() - 1, "bounds": (0, None)}
        sol = iad.least_squares(lambda y, p: y - p, 0 * p, p, **options)
        return sol.value @ sol.value / 2, sol

    gradient, sol = jax.jit(jax.grad(project, has_aux=True))(p)
    level = scipy.optimize.brentq(lambda t: (p - t).clip(0).sum() - 1, -1, 1, xtol=1e-16)
    y = (p - level).clip(0)
    assert sol.stats["linear_solver"] == "sparse"
    assert_allclose(sol.value, y, atol=1e-12)
    assert_allclose(gradient, np.where(y > 0, y - y[y > 0].mean(), 0), atol=1e-12)


def rollout(u):
    return jax.lax.scan(lambda x, u: (0.9 * x + u, x**2), 0.0, u)[1].sum()


@pytest.mark.parametrize(
    "fn, expected",
    [
        (lambda y: jnp.ones(3) @ jnp.diff(jnp.pad(y, (1, 0))) / 2 - y[0], 1),
        (lambda y: jnp.mean((y - 1) ** 2) + y[0] * y[1] + jnp.sum(y**2.0), 2),
        (rollout, 2),
        (lambda y: jax.lax.scan(lambda x, u: (x * u, None), 1.0, y)[0], np.inf),
        (lambda y: jnp.where(y > 0, y, 0).sum(), np.inf),
        (lambda y: jnp.sum(1 / y), np.inf),
        (lambda y: jnp.sum(2.0**y), np.inf),
        (lambda y: y.astype(int).astype(float).sum(), np.inf),
        (lambda y: jax.nn.relu(y).sum(), np.inf),
    ],
)
def test_only_polynomials_have_a_degree(fn, expected):
    assert degree(trace(lambda _, y: fn(y), None, jnp.ones(3))) == expected
