"""Ordinary problems in which a small residual goes with a wrong answer or derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.special

import implicit_ad as iad

# Ten times the default tolerance.
CLOSE = 1e-8


def value_and_slopes(solve, p):
    """The solution at the scalar `p`, and a number's forward and reverse derivatives.

    `solve(p)` returns that number and the solution.
    """

    def run(p):
        _, forward, sol = jax.jvp(solve, (p,), (jnp.ones_like(p),), has_aux=True)
        return sol, jnp.stack([forward, jax.grad(lambda p: solve(p)[0])(p)])

    return jax.jit(run)(p)


def second_difference(u):
    return jnp.diff(jnp.pad(u, 1), 2) * (len(u) + 1) ** 2


@pytest.mark.parametrize("n", [999, 10_000])
@jax.default_device("cpu")
def test_a_control_problem_on_a_fine_mesh_has_the_right_derivative(n):
    wave, middle = np.sin(np.pi * np.arange(1, n + 1) / (n + 1)), n // 2

    def solve(a):
        sol = iad.minimise(
            lambda y, a: jnp.mean((y["u"] - a * wave) ** 2 + 0.01 * y["f"] ** 2),
            {"u": jnp.zeros(n), "f": jnp.zeros(n)},
            a,
            equalities=lambda y, _: second_difference(y["u"]) + y["f"],
            throw=False,
        )
        return sol.value["u"][middle], sol

    # The wave is an eigenvector of the second difference, so `u` is a multiple of it.
    eigenvalue = (2 * (n + 1) * np.sin(np.pi / (2 * (n + 1)))) ** 2
    gain = 1 / (1 + 0.01 * eigenvalue**2)
    assert gain == pytest.approx(0.5066, abs=5e-5)
    allowed = max(CLOSE, 10 * np.finfo(float).eps * 4 * (n + 1) ** 2 / eigenvalue)
    sol, slopes = value_and_slopes(solve, 1.0)
    assert sol.ok
    np.testing.assert_allclose(sol.value["u"], gain * wave, rtol=0, atol=allowed * gain)
    np.testing.assert_allclose(slopes, gain * wave[middle], rtol=allowed)


def test_nearly_parallel_constraints_have_the_right_derivative_in_float32():
    risks, returns = np.float32([1, 2, 4]), np.float32([1.001, 1.002, 1.003])
    target = np.float32(1.0022)

    def solve(r):
        sol = iad.minimise(
            lambda w, _: risks @ w**2,
            jnp.full(3, 1 / 3, "float32"),
            r,
            equalities=lambda w, r: (w.sum() - 1, returns @ w - r),
            throw=False,
        )
        return sol.value[0], sol

    rows = np.stack([np.ones(3), returns])
    gains = np.linalg.pinv(rows / np.sqrt(risks)) / np.sqrt(risks)[:, None]
    assert gains[0, 1] == pytest.approx(-615.4, abs=0.1)
    allowed = 10 * np.linalg.cond(rows) * np.finfo("float32").eps
    sol, slopes = value_and_slopes(solve, target)
    assert sol.ok
    np.testing.assert_allclose(sol.value, gains @ [1, target], rtol=allowed)
    np.testing.assert_allclose(slopes, gains[0, 1], rtol=allowed)


def test_a_constraint_that_does_not_bind_leaves_an_ill_conditioned_fit_alone():
    years = np.arange(2000.0, 2021.0)
    data = 2 + np.cos((years - 2000) / 5)
    powers = np.vander(years, 4)
    sol = iad.least_squares(
        lambda c, _: powers @ c - data,
        jnp.zeros(4),
        inequalities=lambda c, _: powers[-1] @ c - 100,
    )

    # NumPy fits in a centred variable, where the problem is well conditioned.
    free = np.polynomial.Polynomial.fit(years, data, 3)(years)
    assert free[-1] == pytest.approx(1.398, abs=5e-4)
    assert np.sum((free - data) ** 2) == pytest.approx(0.0106, abs=5e-5)
    kappa = np.linalg.cond(powers / np.linalg.norm(powers, axis=0))
    allowed = 10 * kappa * np.finfo(float).eps
    np.testing.assert_allclose(powers @ sol.value, free, rtol=allowed)


def test_a_minimum_very_near_its_bound_is_not_taken_to_be_on_it():
    def solve(s):
        sol = iad.minimise(
            lambda x, s: x * jnp.log(x) - x + s * x,
            1.0,
            s,
            bounds=(0, None),
            inequalities=lambda x, _: x - 2,
            throw=False,
        )
        return jnp.log(sol.value), sol

    sol, slopes = value_and_slopes(solve, 35.0)
    assert sol.ok
    np.testing.assert_allclose(sol.value, np.exp(-35.0), rtol=CLOSE)
    np.testing.assert_allclose(slopes, -1, rtol=CLOSE)


def van_der_pol(t, y, mu):
    return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]


def cycle_by_scipy(mu):
    """The amplitude and the period, from the last two maxima of a long run."""
    crest = lambda t, y, mu: y[1]
    crest.direction = -1
    options = {"args": (mu,), "events": crest, "rtol": 1e-11, "atol": 1e-11}
    run = scipy.integrate.solve_ivp(van_der_pol, (0, 40), [2, 0], "DOP853", **options)
    return np.array([run.y_events[0][-1, 0], np.diff(run.t_events[0])[-1]])


def test_a_cycle_of_no_amplitude_gives_its_period_no_derivative():
    def gap(unknowns, mu):
        start, period = jnp.array([unknowns[0], 0]), unknowns[1]
        field = lambda t, y, mu: period * jnp.stack(van_der_pol(t, y, mu))
        return iad.odeint(field, start, [0.0, 1.0], mu, throw=False).value[-1] - start

    def solve(mu):
        sol = iad.root_find(gap, jnp.array([2.0, 5.0]), mu, throw=False)
        return sol.value[1], sol

    slope = (cycle_by_scipy(1.001) - cycle_by_scipy(0.999))[1] / 0.002
    assert slope == pytest.approx(0.7316, abs=5e-5)
    sol, slopes = value_and_slopes(solve, 1.0)
    # The noise of an adaptive solve may leave a relative error of 1e-5.
    if sol.ok and np.allclose(abs(sol.value), cycle_by_scipy(1.0), rtol=1e-5):
        np.testing.assert_allclose(slopes, slope, rtol=1e-4)
    else:
        assert np.isnan(slopes).all()


@pytest.mark.parametrize("guess", [(0.0, 0.0), (2.0, 2.0), (0.5, 3.0)], ids=str)
def test_an_expanded_double_root_has_no_derivative(guess):
    fn = lambda y, p: jnp.array([y[0] ** 2 - 2 * y[0] + 1 - p, y[1] ** 3 + y[1] - 2])

    def solve(p):
        sol = iad.root_find(fn, jnp.array(guess), p, throw=False)
        return sol.value[0], sol

    sol, slopes = value_and_slopes(solve, 0.0)
    assert sol.ok
    np.testing.assert_allclose(sol.value, 1, rtol=10 * np.finfo(float).eps ** 0.5)
    assert np.isnan(slopes).all()


def test_a_distant_guess_does_not_hide_a_contradiction():
    fn = lambda y, _: y.sum() - jnp.array([1, 1.0001])
    assert not iad.root_find(fn, jnp.array([1e6, 2e6]), throw=False).ok


@jax.default_device("cpu")
def test_a_beam_that_is_singular_to_rounding_is_right_or_fails():
    n = 14_999
    fn = lambda u, _: second_difference(second_difference(u)) - 1
    sol = iad.root_find(fn, jnp.zeros(n), throw=False)
    assert not sol.ok or sol.value[n // 2] == pytest.approx(5 / 384, rel=0.01)


def test_a_saddle_with_no_curvature_is_no_minimum():
    ball = lambda y, _: y @ y - 1
    sol = iad.minimise(
        lambda y, _: y.prod(), jnp.zeros(3), inequalities=ball, throw=False
    )
    assert not sol.ok or sol.value.prod() == pytest.approx(-(3**-1.5), rel=CLOSE)


@pytest.mark.parametrize("clamped", [False, True], ids=["pinned", "clamped"])
@jax.default_device("cpu")
def test_a_straight_chain_at_twice_its_buckling_load_is_no_minimum(clamped):
    """Its ends stay on one line, and its joints are springs."""
    n = 400
    # The links in half a wave of the buckled shape.
    half_wave = (n + 1) / 2 if clamped else n
    load = 2 * (np.pi * n / half_wave) ** 2

    def energy(angles, load):
        bends = jnp.diff(jnp.pad(angles, 1) if clamped else angles)
        return n * jnp.sum(bends**2) / 2 + load * jnp.cos(angles).mean()

    level = lambda angles, _: jnp.sin(angles).mean()
    sol = iad.minimise(energy, jnp.zeros(n), load, equalities=level, throw=False)

    # Euler's elastica bears (2 K(m) / pi)**2 times the buckling load, at a largest angle
    # of 2 asin(sqrt(m)). The chain differs from it by a term in the square of a link.
    excess = lambda m: (2 * scipy.special.ellipk(m) / np.pi) ** 2 - 2
    angle = 2 * np.arcsin(np.sqrt(scipy.optimize.brentq(excess, 0, 0.99)))
    buckled = pytest.approx(angle, rel=(np.pi / half_wave) ** 2)
    assert not sol.ok or abs(sol.value).max() == buckled


def test_an_ill_conditioned_fit_keeps_its_digits_under_a_constraint_that_binds():
    years = np.arange(2000.0, 2021)
    data, powers = 2 + np.cos((years - 2000) / 5), np.vander(years, 4)
    sol = iad.least_squares(
        lambda c, _: powers @ c - data,
        jnp.zeros(4),
        equalities=lambda c, _: powers[-1] @ c - 1.5,
    )

    # In the years since the last, the constraint only fixes the constant term.
    centred = np.vander(years - years[-1], 4)[:, :3]
    exact = 1.5 + centred @ np.linalg.lstsq(centred, data - 1.5)[0]
    kappa = np.linalg.cond(powers / np.linalg.norm(powers, axis=0))
    allowed = 10 * kappa * np.finfo(float).eps
    np.testing.assert_allclose(powers @ sol.value, exact, rtol=allowed)


def membrane(u, load):
    slopes = jnp.diff(jnp.pad(u, 1)) * (len(u) + 1)
    return (jnp.sum(slopes**2) / 2 + load * u.sum()) / (len(u) + 1)


@jax.default_device("cpu")
def test_the_steps_to_an_obstacle_do_not_grow_with_the_mesh():
    n, depth, load = 4000, 0.5, 10.0

    def solve(load):
        sol = iad.minimise(membrane, jnp.zeros(n), load, bounds=(-depth, None))
        return sol.value.sum() / (n + 1), sol

    sol, slopes = value_and_slopes(solve, load)
    # It touches the floor this far from each end, to within a cell.
    edge = np.sqrt(2 * depth / load)
    np.testing.assert_allclose(
        sol.value.sum() / (n + 1), depth * (2 * edge / 3 - 1), 1 / n
    )
    np.testing.assert_allclose(slopes, -depth * edge / 3 / load, rtol=3 / (edge * n))
    assert sol.stats["steps"] < 32 and sol.stats["factorisations"] < 64


def test_a_minimum_may_be_any_point_at_which_the_objective_meets_a_floor():
    """The Hessian of the Lagrangian then cancels, as in Hock and Schittkowski's 101."""
    cost = lambda y, _: jnp.sum(jnp.array([3.1, 0.7, 1.9]) * y**2.5) + 1 / jnp.prod(y)
    floor = lambda y, _: 30 - cost(y, None)
    solve = lambda y0: iad.minimise(cost, y0, inequalities=floor, bounds=(0.1, 10)).value
    starts = np.random.default_rng(0).uniform(3, 6, (8, 3))
    for y in jax.jit(lambda starts: jax.lax.map(solve, starts))(starts):
        np.testing.assert_allclose(cost(y, None), 30, rtol=CLOSE)


def sombrero(y, _):
    return (y[0] ** 2 + y[1] ** 2 - 1.3) ** 2 + (y[2] - 1) ** 2


def lennard_jones(x, _):
    i, j = np.triu_indices(len(x), 1)
    attraction = jnp.sum((x[i] - x[j]) ** 2, axis=1) ** -3
    return 4 * jnp.sum(attraction**2 - attraction)


TABLE = np.random.default_rng(1).normal(size=(5, 4))
BIPYRAMID = 1.1 * np.array(
    [[0, 0, 0], [1, 0, 0], [0.5, 0.9, 0], [0.5, 0.3, 0.8], [0.5, 0.3, -0.8]]
)
# The objective, the centre and the spread of the starts, and the least value. That of
# five atoms is Wales and Doye's (1997), and that of two factors Eckart and Young's.
SYMMETRIC = {
    "a circle": (sombrero, np.zeros(3), 1, 0),
    "a cluster that may turn": (lennard_jones, BIPYRAMID, 0.05, -9.103852),
    "factors of a matrix": (
        lambda y, _: jnp.sum((y[:5] @ y[5:].T - TABLE) ** 2),
        np.zeros((9, 2)),
        1,
        np.sum(np.linalg.svd(TABLE, compute_uv=False)[2:] ** 2),
    ),
}


@pytest.mark.parametrize("name", SYMMETRIC)
def test_a_minimum_on_a_curved_set_is_found_from_every_start(name):
    fn, centre, spread, least = SYMMETRIC[name]
    starts = centre + spread * np.random.default_rng(0).normal(size=(50, *centre.shape))
    lowest = lambda y0: fn(iad.minimise(fn, y0).value, None)
    found = jax.jit(lambda starts: jax.lax.map(lowest, starts))(starts)
    np.testing.assert_allclose(found, least, rtol=1e-7, atol=1e-15)
