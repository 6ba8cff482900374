"""Success is judged by the problem's own condition, in any units."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
import scipy.linalg

import implicit_ad as iad
from tests.linear.problems import laplacian
from tests.nonlinear.awkward import NOT_ROOTS, ROOTS

SCALES = [1e-12, 1.0, 1e12]
ROOT_FINDERS = {
    "robust": None,
    "newton": iad.Newton(),
    "broyden": iad.Broyden(),
    "anderson": iad.Anderson(),
}


def scalar_solver(functions, solve=iad.root_find, **options):
    """`solve` for the function of a given name, with one compilation for them all."""

    @jax.jit
    def run(index, y0, bounds):
        fn = lambda y, _: jax.lax.switch(index, list(functions.values()), y)
        return solve(fn, y0, bounds=bounds, throw=False, **options)

    return lambda name, y0, bounds=None: run(list(functions).index(name), y0, bounds)


def coupled(u):
    """Zero at (2, 1)."""
    return jnp.array([u[0] ** 3 + u[0] + u[1] - 11, u[1] + jnp.tanh(u[0] - 2) - 1])


def bowl(u):
    """Least at (2, 1)."""
    return jnp.cosh(u[0] - 2) + (u[1] - 1) ** 2 + (u[0] - 2 * u[1]) ** 4


def misfit(u):
    """Least, but not zero, at (2, 1)."""
    return jnp.concatenate([coupled(u) - 0.1, coupled(u) + 0.1])


@pytest.mark.parametrize(
    ("solve", "fn", "solver"),
    [
        (iad.root_find, coupled, None),
        (iad.root_find, coupled, iad.Broyden()),
        (iad.root_find, coupled, iad.Anderson()),
        (iad.minimise, bowl, None),
        (iad.least_squares, misfit, None),
    ],
)
def test_units_do_not_matter(solve, fn, solver):
    @jax.jit
    def run(equations, unknowns):
        scaled = lambda y, _: equations * fn(y / unknowns)
        return solve(scaled, unknowns * np.array([1.5, 0.5]), solver=solver)

    # Anderson's plain step needs the unknowns to share their units.
    mixed = [] if isinstance(solver, iad.Anderson) else [[1e-12, 1e12]]
    for equations in SCALES:
        for unknowns in np.array([[s, s] for s in SCALES] + mixed):
            np.testing.assert_allclose(
                run(equations, unknowns).value / unknowns, [2, 1], 1e-8
            )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fixed_point_of_any_size_is_found_from_zero(dtype):
    run = jax.jit(lambda s: iad.fixed_point(lambda y, s: s * jnp.cos(y / s), 0 * s, s))
    for scale in SCALES:
        value = run(dtype(scale)).value
        assert value.dtype == dtype
        np.testing.assert_allclose(
            value / scale, 0.7390851332, np.finfo(dtype).eps ** 0.6
        )


@functools.cache
def root_finder(name):
    functions = {key: case[0] for key, case in (ROOTS | NOT_ROOTS).items()}
    return scalar_solver(functions, solver=ROOT_FINDERS[name], max_steps=2000)


@pytest.mark.parametrize("case", ROOTS)
@pytest.mark.parametrize("solver", ["robust", "newton", "broyden"])
def test_awkward_roots_are_found(solver, case):
    _, y0, root = ROOTS[case]
    sol = root_finder(solver)(case, y0)
    assert sol.ok, sol.result
    np.testing.assert_allclose(sol.value, root, rtol=1e-7, atol=1e-15 * (root == 0))


@pytest.mark.parametrize("case", NOT_ROOTS)
@pytest.mark.parametrize("solver", ROOT_FINDERS)
def test_no_root_is_no_success(solver, case):
    fn, y0 = NOT_ROOTS[case]
    sol = root_finder(solver)(case, y0)
    assert not sol.ok
    assert abs(fn(sol.value)) <= abs(fn(jnp.asarray(y0)))


@pytest.mark.parametrize("solver", [iad.Brent(), optx.Bisection(1e-10, 1e-10)])
def test_a_bracket_round_a_pole_or_a_jump_is_no_success(solver):
    functions = {key: NOT_ROOTS[key][0] for key in ["pole", "jump"]} | {"tan": jnp.tan}
    solve = scalar_solver(functions, solver=solver)
    assert not solve("pole", 0.5, (-1.0, 2.0)).ok
    assert not solve("jump", 0.5, (-1.0, 2.0)).ok
    assert not solve("tan", 1.2, (1.0, 2.0)).ok
    np.testing.assert_allclose(solve("tan", 2.5, (2.0, 4.0)).value, np.pi, rtol=1e-9)


def test_one_decayed_equation_among_sound_ones_is_no_success():
    fn = lambda y, _: jnp.array([jnp.exp(-y[0]), y[1] - 1])
    assert not iad.root_find(fn, np.array([800.0, 0.0]), throw=False).ok


@pytest.mark.parametrize(
    ("solve", "fn"),
    [
        (iad.root_find, lambda y, _: np.array([0.3, 0.7]) * (y.sum() - 1.1)),
        (iad.least_squares, lambda y, _: y.sum() - np.array([1.0, 1.2, 1.1])),
        (iad.minimise, lambda y, _: jnp.cosh(y.sum() - 1.1)),
    ],
)
def test_a_solution_that_is_not_isolated_is_ok(solve, fn):
    np.testing.assert_allclose(solve(fn, np.array([0.2, 3.0])).value.sum(), 1.1, 1e-9)


@pytest.mark.parametrize(
    ("solve", "dtype"),
    [
        (iad.minimise, np.float64),
        (iad.minimise, np.float32),
        (iad.fixed_point, np.float64),
    ],
)
def test_a_network_is_solved_only_if_its_load_balances(solve, dtype):
    energy = lambda y, a: y @ a[0] @ y / 2 - a[1] @ y
    relaxed = lambda y, a: y - (a[0] @ y - a[1]) / 10
    fn = energy if solve is iad.minimise else relaxed
    run = jax.jit(lambda a: solve(fn, np.zeros(5, dtype), a, throw=False))
    for seed in range(100):
        random = np.random.default_rng(seed)
        links, load = random.uniform(size=(5, 5)), random.uniform(size=5)
        laplacian = np.diag((links + links.T).sum(1)) - links - links.T
        assert not run((laplacian.astype(dtype), load.astype(dtype))).ok
        load -= load.mean()
        sol = run((laplacian.astype(dtype), load.astype(dtype)))
        assert sol.ok, sol.result
        np.testing.assert_allclose(laplacian @ sol.value, load, atol=1e-4)


MINIMA = {
    "quartic": (lambda y: y**4, 1.0, 0.0),
    "offset": (lambda y: 1e12 + (y - 3) ** 2 + (y - 3) ** 4, 1.0, 3.0),
    "concave start": (lambda y: -jnp.exp(-((y - 1) ** 2)), 4.0, 1.0),
    "inflected start": (lambda y: y**4 - 4 * y, 0.0, 1.0),
    "beside a maximum": (lambda y: (y**2 - 1) ** 2, 1e-6, 1.0),
    "steep start": (lambda y: jnp.exp(y) - y, 60.0, 0.0),
    "hinge": (lambda y: jnp.maximum(1 - y, 0) ** 2, 3.0, 3.0),
    "far": (lambda y: (y - 1e12) ** 2, 1.0, 1e12),
    "edge of the domain": (lambda y: y - 1e-6 * jnp.log(y), 5.0, 1e-6),
    "infinite slope on the way": (lambda y: y - jnp.sqrt(y), 2.0, 0.25),
    "infinite curvature on the way": (lambda y: y**1.5 - 0.15 * y, 2.0, 0.01),
    "almost at an infinite slope": (lambda y: y - jnp.sqrt(y), 1.5 + 1e-15, 0.25),
    "narrow and far": (lambda y: -jnp.exp(-((y - 2.5e6) ** 2)), 2.5e6 + 0.3, 2.5e6),
}
NOT_MINIMA = {
    "line": (lambda y: y, 1.0),
    "faint line": (lambda y: 1e-30 * y, 1.0),
    "cap": (lambda y: -(y**2), 1.0),
    "top of a cap": (lambda y: -(y**2), 0.0),
    "cubic": (lambda y: y**3, 1.0),
    "logarithm": (jnp.log, 1.0),
    "decay": (lambda y: jnp.exp(-y), 0.0),
    "plateau": (lambda y: -jnp.exp(-(y**2)), 40.0),
    "saturation": (lambda y: -jnp.tanh(y), 1.0),
}


@functools.cache
def minimiser(name):
    functions = {key: case[0] for key, case in (MINIMA | NOT_MINIMA).items()}
    solver = {"default": None, "bfgs": optx.BFGS(1e-8, 1e-8)}[name]
    return scalar_solver(functions, iad.minimise, solver=solver, max_steps=2000)


@pytest.mark.parametrize("case", MINIMA)
def test_awkward_minima_are_found(case):
    _, y0, minimum = MINIMA[case]
    sol = minimiser("default")(case, y0)
    assert sol.ok, sol.result
    np.testing.assert_allclose(sol.value, minimum, rtol=1e-8, atol=1e-15 * (minimum == 0))


@pytest.mark.parametrize("case", NOT_MINIMA)
@pytest.mark.parametrize("solver", ["default", "bfgs"])
def test_an_unbounded_or_flat_objective_is_no_success(solver, case):
    sol = minimiser(solver)(case, NOT_MINIMA[case][1])
    assert not sol.ok
    assert np.isfinite(sol.value)


def test_a_short_step_of_a_slow_map_is_no_success():
    slow = lambda y, _: y - 1e-7 * (y - 1)
    plain = optx.FixedPointIteration(1e-6, 1e-6)
    assert not iad.fixed_point(slow, 0.0, solver=plain, throw=False).ok
    np.testing.assert_allclose(iad.fixed_point(slow, 0.0).value, 1, rtol=1e-8)


def test_a_solver_that_stops_early_is_sent_back_to_work():
    plain = optx.FixedPointIteration(1e-6, 1e-6)
    sol = iad.fixed_point(lambda y, _: 0.99 * y + 0.01, 0.0, solver=plain, max_steps=9999)
    np.testing.assert_allclose(sol.value, 1, rtol=2e-5)


def test_a_map_that_converges_only_after_a_long_rise_is_solved():
    # The Riccati equation of a double integrator with a short time step.
    a, b, eye = np.array([[1, 0.01], [0, 1]]), np.array([[5e-5], [0.01]]), np.eye(2)
    gain = lambda p: b.T @ p @ a / (1 + b.T @ p @ b)
    sol = iad.fixed_point(
        lambda p, _: eye + a.T @ p @ (a - b @ gain(p)), eye, max_steps=5000
    )
    exact = scipy.linalg.solve_discrete_are(a, b, eye, np.eye(1))
    np.testing.assert_allclose(sol.value, exact, rtol=1e-8)


@pytest.mark.parametrize(("dtype", "terms"), [(np.float32, 6), (np.float64, 12)])
def test_a_fits_derivative_does_not_square_its_condition_number(dtype, terms):
    t = np.linspace(0, 1, 50)
    design = np.vander(t, terms).astype(dtype)
    fit = lambda b: iad.least_squares(lambda x, b: design @ x - b, 0 * b[:terms], b).value
    found = jax.jacrev(fit)((np.sin(3 * t) + 0.01 * np.cos(99 * t)).astype(dtype))
    exact = np.linalg.pinv(np.float64(design))
    allowed = np.linalg.cond(design) * np.finfo(dtype).eps * np.abs(exact).max()
    np.testing.assert_allclose(found, exact, atol=allowed)


def test_a_slow_mode_among_many_fast_ones_converges_too():
    rates = np.append(np.linspace(0, 0.5, 399), 1 - 1e-6)
    sol = iad.fixed_point(lambda y, _: 1 + rates * (y - 1), np.zeros(400))
    np.testing.assert_allclose(sol.value, 1, rtol=1e-8)


@pytest.mark.parametrize("solver", [None, iad.Broyden()])
def test_float32_stops_at_its_noise_floor(solver):
    n = 100
    grid = np.arange(1, n + 1, dtype=np.float32) / (n + 1)
    poisson = lambda u, _: jnp.diff(jnp.pad(u, 1), 2) * (n + 1) ** 2 + 2
    sol = iad.root_find(poisson, np.zeros(n, np.float32), solver=solver)
    np.testing.assert_allclose(sol.value, grid * (1 - grid), rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fit_with_no_residual_and_a_parameter_of_zero(dtype):
    t = np.linspace(0, 1, 20, dtype=dtype)
    fn = lambda b, _: b[0] * jnp.exp(-b[1] * t) + b[2] - 2 * np.exp(-3 * t)
    sol = iad.least_squares(fn, np.ones(3, dtype))
    np.testing.assert_allclose(sol.value, [2, 3, 0], atol=100 * np.finfo(dtype).eps)


def test_an_outside_answer_is_checked_in_any_units():
    @jax.jit
    def accepts(answer, equations, unknowns):
        fn = lambda y, _: equations * coupled(y / unknowns)
        solver = iad.External(lambda y0, _: answer * unknowns)
        return iad.root_find(fn, unknowns * np.ones(2), solver=solver, throw=False).ok

    for equations in SCALES:
        for unknowns in SCALES:
            assert accepts(np.array([2, 1 + 1e-8]), equations, unknowns)
            assert not accepts(np.array([2, 1 + 1e-3]), equations, unknowns)


def long_rod(u, load):
    return laplacian(u) * (len(u) + 1) ** 2 - load


def test_a_guess_is_no_solution_because_iterations_failed_on_its_correction():
    solver = iad.Newton(linear_solver=iad.Krylov(max_steps=20))
    sol = iad.root_find(long_rod, np.zeros(50_000), 1.0, solver=solver, throw=False)
    assert sol.result.name == "linear_solve_failed"


def test_a_narrow_band_is_solved_at_any_length():
    x = np.linspace(0, 1, 400_002)[1:-1]
    sol = iad.root_find(long_rod, 0 * x, 1.0)
    np.testing.assert_allclose(sol.value, x * (1 - x) / 2, atol=1e-8)


def test_a_root_may_pass_through_zero_where_its_equation_cancels():
    rate = lambda p: iad.root_find(lambda r, p: jnp.exp(r) - 1 - p, 0 * p, p).value
    both = jax.jit(jax.value_and_grad(rate))
    for p in np.float32([0, 1e-7, 1e-6, -1e-5, 3e-5, 1e-3]):
        np.testing.assert_allclose(both(p), [np.log1p(p), 1 / (1 + p)], atol=1e-6)


def test_an_inner_solve_excuses_no_contradiction_beyond_its_noise():
    @jax.jit
    def solve(gap):
        inner = lambda p: iad.root_find(lambda y, p: y**3 + y - p, 1.0, p).value
        fn = lambda p, _: inner(p.sum()) - 2 - gap * jnp.arange(2)
        return iad.root_find(fn, jnp.array([4.0, 5.0]), throw=False)

    np.testing.assert_allclose(solve(0.0).value.sum(), 10, rtol=1e-9)
    assert solve(0.0).ok and not solve(1e-7).ok


def test_a_stall_is_put_down_to_an_inner_loop_only_as_far_as_that_is_noisy():
    @jax.jit
    def solve(level, slope):
        def fn(y, _):
            loop = lambda x: (x[0] + 1, level * jnp.sin(1e13 * x[1]))
            _, wobble = jax.lax.while_loop(lambda x: x[0] < 1, loop, (0, y))
            # A wrong slope makes Newton's steps overshoot.
            return jax.lax.stop_gradient((1 - slope) * (y - 2) + wobble) + slope * (y - 2)

        return iad.root_find(fn, 2 + 1e-6, throw=False)

    noisy, smooth = solve(1e-7, 1.0), solve(0.0, 0.501)
    assert noisy.ok and abs(noisy.value - 2) < 1e-6
    assert not smooth.ok or abs(smooth.value - 2) < 2e-8


def test_a_loose_tolerance_finds_no_pole_among_many_saturating_equations():
    rng = np.random.default_rng(0)
    w, x = (
        np.float32(rng.normal(size=(32, 32)) / 7),
        np.float32(rng.normal(size=(2048, 32))),
    )
    fn = lambda z, _: jnp.tanh(z @ w + 0.3 * x)
    solve = lambda rtol: iad.fixed_point(
        fn, 0 * x, solver=iad.Anderson(rtol), throw=False
    )
    solve, exact = jax.jit(solve), np.zeros(x.shape)
    for _ in range(100):
        exact = np.tanh(exact @ w + 0.3 * x)
    for rtol in (0.1, 0.05, 0.02):
        sol = solve(rtol)
        assert sol.ok and np.abs(sol.value - exact).max() < rtol


@pytest.mark.parametrize("kind", [iad.least_squares, iad.minimise])
def test_a_float32_gradient_does_not_depend_on_the_units(kind):
    times = np.linspace(0, 4, 20, dtype=np.float32)
    design = np.stack([np.ones(20), times], axis=1)

    def squared_slope(tilt, height, duration):
        def misfit(y, tilt):
            return y[0] + y[1] * (times * height / duration) - height * (1 + tilt * times)

        fn = (
            misfit if kind is iad.least_squares else lambda *xs: jnp.sum(misfit(*xs) ** 2)
        )
        return kind(fn, jnp.stack([2 * height, duration]), tilt).value[1] ** 2

    gradient, slope = jax.jit(jax.grad(squared_slope)), np.linalg.pinv(design)[1] @ times
    for height, duration in np.float32([(1, 1), (1e6, 2e-9), (1e-9, 1e3)]):
        found = gradient(np.float32(0.5), height, duration) / duration**2
        np.testing.assert_allclose(found, slope**2, rtol=1e-4)
