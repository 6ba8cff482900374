"""Minima under nonlinear constraints, and their derivatives."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import implicit_ad as iad
from tests.modes import assert_mode_matches
from tests.nonlinear.hock_schittkowski import PROBLEMS


@pytest.mark.parametrize("number", PROBLEMS)
def test_a_published_optimum_has_the_multipliers_for_its_slopes(number):
    problem = PROBLEMS[number]
    y0 = jnp.array(problem.start, float)
    kinds = problem.equalities, problem.inequalities

    @jax.jit
    def solve(offsets):
        moved = [lambda y, p, i=i: jnp.array(kinds[i](*y)) + p[i] for i in (0, 1)]
        options = {"equalities": moved[0], "inequalities": moved[1]}
        objective = lambda y, _: problem.objective(*y)
        sol = iad.minimise(objective, y0, offsets, bounds=problem.bounds, **options)
        return problem.objective(*sol.value), sol.multipliers

    zeros, split = jax.flatten_util.ravel_pytree([np.zeros(len(f(*y0))) for f in kinds])
    value, found = solve(split(zeros))
    assert_allclose(
        value, problem.optimum, rtol=2e-8 * (1 + 4 * (number == 106)), atol=1e-15
    )
    change = lambda h: solve(split(h))[0] - solve(split(-h))[0]
    slopes = [(8 * change(h) - change(2 * h)) / 12e-4 for h in 1e-4 * np.eye(len(zeros))]
    multipliers = np.concatenate([found.equalities, found.inequalities])
    assert_allclose(multipliers, slopes, rtol=2e-5, atol=1e-8)


def highest(p):
    """The top of an ellipse, tilted by `p`, and its multiplier."""
    objective = lambda y, p: -y["u"] - p * y["v"]
    inside = lambda y, _: {"rim": y["u"] ** 2 + p * y["v"] ** 2 - 1, "far": y["u"] - 9}
    sol = iad.minimise(objective, {"u": 3.0, "v": -2.0}, p, inequalities=inside)
    return sol.value["u"] + 3 * sol.multipliers.inequalities["rim"]


@pytest.mark.parametrize(
    "mode", ["jvp", "vjp", "jvp-vjp", "vjp-vjp", "third", "vjp-vmap"]
)
def test_the_solution_and_its_multiplier_have_every_mode(mode):
    exact = lambda p: (1 + p) ** -0.5 + 1.5 * (1 + p) ** 0.5
    assert_mode_matches(mode, highest, exact, 0.7, rtol=1e-9)


def nearest_on_sphere(centre, y0, units=(1.0, 1.0)):
    objective = lambda y, _: units[0] * jnp.sum((y - centre) ** 2)
    sphere = lambda y, _: units[1] * (y @ y - 1)
    return iad.minimise(objective, y0, equalities=sphere, history=True)


on_sphere = jax.jit(nearest_on_sphere)
CENTRE = np.array([2.0, -1.0, 2.0])


@pytest.mark.parametrize(
    "y0", [0 * CENTRE, -CENTRE / 3], ids=["no gradient", "a maximum"]
)
def test_a_degenerate_start_is_left(y0):
    assert_allclose(on_sphere(CENTRE, y0, (1.0, 1.0)).value, CENTRE / 3, rtol=1e-10)


@pytest.mark.parametrize("units", [(1e-12, 1e9), (1e12, 1e-9)])
def test_units_change_only_the_multiplier(units):
    sol = on_sphere(CENTRE, np.ones(3), units)
    assert_allclose(sol.value, CENTRE / 3, rtol=1e-10)
    assert_allclose(sol.multipliers.equalities, 2 * units[0] / units[1], rtol=1e-9)
    assert sol.multipliers.inequalities is None
    steps = int(sol.stats["steps"])
    assert steps == on_sphere(CENTRE, np.ones(3), (1.0, 1.0)).stats["steps"]
    assert np.isfinite(sol.history.objective).sum() == steps


def test_a_constraint_with_no_gradient_at_the_start_is_solved_in_float32():
    def project(p):
        ball = lambda y, _: jnp.linalg.norm(y) - 1
        return iad.least_squares(lambda y, p: y - p, 0 * p, p, inequalities=ball).value[0]

    value, gradient = jax.jit(jax.value_and_grad(project))(np.float32(CENTRE))
    assert value.dtype == np.float32
    assert_allclose([value, *gradient], [2 / 3, 5 / 27, 2 / 27, -4 / 27], rtol=1e-5)


def test_an_entropy_keeps_its_solution_off_the_bounds():
    @jax.jit
    def softmax(logits):
        objective = lambda y, x: jnp.sum(y * (jnp.log(y) - x))
        total = lambda y, _: y.sum() - 1
        solve = lambda x: iad.minimise(
            objective, 0 * x, x, equalities=total, bounds=(0, None)
        )
        return jax.jvp(lambda x: solve(x).value, (logits,), (jnp.eye(4)[0],))

    for logits in ([1.0, 0, -1, 2], [1.0, 0, -20, -200]):
        p = scipy.special.softmax(logits)
        value, slope = softmax(np.array(logits))
        assert_allclose(value, p, rtol=1e-8, atol=1e-11)
        assert_allclose(slope, p * (np.eye(4)[0] - p[0]), rtol=1e-7, atol=1e-11)


def test_the_example_on_which_interior_steps_jam_is_solved():
    # Wächter and Biegler, Mathematical Programming 88 (2000).
    rows = lambda y, _: jnp.array([y[0] ** 2 - y[1] - 1, y[0] - y[2] - 0.5])
    options = {"equalities": rows, "bounds": (jnp.array([-jnp.inf, 0, 0]), None)}
    sol = iad.minimise(lambda y, _: y[0], jnp.array([-2.0, 3, 1]), **options)
    assert_allclose(sol.value, [1, 0, 0.5], atol=1e-10)


def in_two_discs(gap, throw=False):
    def discs(y, gap):
        return {
            "left": y @ y - 4,
            "right": jnp.array([-1, (y[0] - gap) ** 2 + y[1] ** 2 - 1]),
        }

    rooted = lambda y, gap: discs(y, jnp.sqrt(gap) ** 2)
    return iad.minimise(
        lambda y, _: y[0], jnp.ones(2), gap, inequalities=rooted, throw=throw
    )


def test_failed_members_name_their_constraints_and_can_be_masked():
    def total(scale, gaps):
        sols = jax.vmap(in_two_discs)(scale * gaps)
        return jnp.where(sols.ok, sols.value[:, 0], 0).sum(), sols.result

    slope, result = jax.jit(jax.grad(total, has_aux=True))(
        1.0, jnp.array([2.0, 5, -1, 0.5])
    )
    assert_allclose(slope, 2.5, rtol=1e-9)
    assert result.name == ["success", "infeasible", "nonfinite_constraint", "success"]
    assert "The worst constraint is `inequalities(y, args)['" in result.message[1]
    assert "is `inequalities(y, args)['right'][1]`." in result.message[2]
    assert "worst" not in result.message[0]


def test_a_compiled_failure_raises_with_the_constraint():
    with pytest.raises(eqx.EquinoxRuntimeError, match=r"not finite.*\['right'\]\[1\]"):
        jax.block_until_ready(eqx.filter_jit(in_two_discs)(jnp.array(-1.0), True))


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"inequalities": lambda y, _: y <= 1}, TypeError, "Write `a - b`"),
        ({"inequalities": lambda y: y}, TypeError, r"inequalities\(y, args\)"),
        ({"equalities": jnp.ones(2)}, TypeError, "must be a function"),
        ({"equalities": lambda y, _: None}, TypeError, "returned None"),
        ({"smoothing": -1.0}, ValueError, "not negative"),
        ({"smoothing": 1.0, "solver": iad.Broyden()}, TypeError, "`Broyden` cannot"),
        (
            {"smoothing": 1.0, "adjoint": iad.NeumannAdjoint(2)},
            TypeError,
            "Leave `adjoint`",
        ),
    ],
)
def test_a_mistake_is_explained(options, error, text):
    with pytest.raises(error, match=text):
        iad.minimise(lambda y, _: y**2, 1.0, **options)


def test_a_solve_without_constraints_holds_none_of_this(monkeypatch):
    monkeypatch.setattr("implicit_ad._nonlinear.solve.solve_constrained", None)
    solve = lambda: iad.minimise(lambda y, _: y**2, 1.0, bounds=(0.5, None))
    assert jax.eval_shape(solve).multipliers is None


class Plane(eqx.Module):
    normal: jax.Array

    def __call__(self, y, _):
        return self.normal @ y - 1


def test_a_layer_trains_the_module_that_is_its_constraint():
    misfit = lambda y, p: y - p
    layer = iad.LeastSquares(misfit, equalities=Plane(jnp.array([1.0, 2.0])))
    gradient = eqx.filter_grad(lambda layer: layer(jnp.zeros(2), 0.0)[0])(layer)
    assert_allclose(gradient.equalities.normal, [3 / 25, -4 / 25], rtol=1e-10)
    assert jax.tree.leaves(iad.LeastSquares(misfit)) == [misfit]


def test_a_swing_up_that_is_far_from_convex_takes_few_steps():
    """Two coupled pendulums with weak motors. Without the inertia, steps head for
    saddles, and the heavier ones are never solved."""
    count, upright = 80, np.array([np.pi, np.pi, 0, 0])

    def rates(x, u, weight):
        coupling = jnp.sin(x[1] - x[0]) / 2
        first = u[0] - weight * jnp.sin(x[0]) + coupling * x[3] ** 2
        second = u[1] - 4 * jnp.sin(x[1]) - coupling * x[2] ** 2
        return jnp.stack([x[2], x[3], first, second])

    def defects(z, weight):
        x, h = z["x"], 3 / count
        slopes = jax.vmap(rates, (0, 0, None))((x[1:] + x[:-1]) / 2, z["u"], weight)
        return x[0], x[1:] - x[:-1] - h * slopes, x[-1] - upright

    effort = lambda z, _: jnp.mean(z["u"] ** 2)
    guess = {"x": np.linspace(0, upright, count + 1), "u": np.zeros((count, 2))}
    bounds = [{"x": sign * np.inf, "u": sign * 4.5} for sign in (-1, 1)]

    @jax.jit
    def solve(weight):
        sol = iad.minimise(effort, guess, weight, equalities=defects, bounds=bounds)
        forces = jax.vjp(defects, sol.value, weight)[1](sol.multipliers.equalities)[0]
        slopes = jax.tree.map(jnp.add, jax.grad(effort)(sol.value, weight), forces)
        return sol, slopes, defects(sol.value, weight)

    for weight in (5.0, 5.5, 6.0, 6.5):
        sol, slopes, broken = solve(weight)
        held = np.abs(sol.value["u"]) == 4.5
        assert held.any()
        assert np.all((slopes["u"] * sol.value["u"])[held] < 0)
        for zeros in (*broken, slopes["x"], slopes["u"][~held]):
            assert_allclose(zeros, 0, atol=1e-9)
        if jax.default_backend() == "cpu":
            assert sol.stats["steps"] <= 40


@pytest.mark.parametrize("bounded", [False, True])
def test_a_row_may_cut_less_than_the_tolerance_off_a_vertex(bounded):
    def solve(gap):
        def rows(y, _):
            cut = 2 + gap - y[0] - y[1]
            return jnp.stack([cut, 1 - y[0]] + ([] if bounded else [1 - y[1]]))

        bounds = (jnp.array([-jnp.inf, 1.0]), None) if bounded else None
        cost = lambda y, _: 2 * y[0] + y[1]
        return iad.minimise(
            cost, jnp.full(2, 3.0), inequalities=rows, bounds=bounds
        ).value

    gaps = np.outer([1, -1], np.logspace(-15, -7, 17)).ravel()
    found = jax.jit(lambda gaps: jax.lax.map(solve, gaps))(gaps)
    np.testing.assert_allclose(found[:, 0], 1, rtol=1e-8)
    np.testing.assert_allclose(found[:, 1], 1 + np.maximum(gaps, 0), rtol=1e-8)


def test_linear_programs_whose_rows_nearly_meet_in_one_vertex():
    @jax.jit
    def solve(rows, limits, costs, lower):
        options = {
            "inequalities": lambda y, _: rows @ y - limits,
            "bounds": (lower, None),
        }
        return iad.minimise(lambda y, _: costs @ y, jnp.ones(5), **options).value

    rng = np.random.default_rng(0)
    for gap in np.logspace(-16, -9, 60):
        vertex, rows = rng.normal(size=5), rng.normal(size=(12, 5))
        rows *= -np.sign(rows.sum(axis=1))[:, None]
        limits, held = rows @ vertex + gap * rng.normal(size=12), rng.random(5) < 0.3
        costs = held - rows.T @ rng.uniform(0.5, 2, 12)
        found = solve(rows, limits, costs, np.where(held, vertex, -np.inf))
        np.testing.assert_allclose(found, vertex, rtol=0, atol=1e-8 + 100 * gap)


def test_a_circle_of_minima_is_reached_from_any_side():
    """With `r` for the square of the radius, `r + z**2` is least on `r exp(z) = 2 e`."""

    def solve(y0):
        row = lambda y, _: jnp.log(2) + 1 - y[2] - jnp.log(y[0] ** 2 + y[1] ** 2)
        return iad.minimise(lambda y, _: y @ y, y0, inequalities=row).value

    starts = np.random.default_rng(0).normal(size=(100, 3))
    x, y, z = jax.jit(lambda starts: jax.lax.map(solve, starts))(starts).T
    assert_allclose([x**2 + y**2 - 1, z], 1, rtol=1e-8)
