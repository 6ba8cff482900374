import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import implicit_ad as iad


def lorenz(rho, end):
    def field(t, y, rho):
        a, b, c = y
        return jnp.stack([10 * (b - a), a * (rho - c) - b, a * b - 8 / 3 * c])

    return iad.odeint(field, jnp.ones(3), [0, end], rho, solver=iad.Tsit5()).value[-1, 0]


def decay(k, solver=None, **options):
    field, solver = lambda t, y, k: -k * y, solver or iad.Tsit5()
    return iad.odeint(field, 1.0, [0, 1], k, solver=solver, **options).value[-1]


def root(p, **options):
    return iad.root_find(lambda y, p: y**3 + y - p, 1.0, p, **options).value


def halving(p, **options):
    """2 p, to which the plain iteration converges slowly enough to show its tolerance."""
    return iad.fixed_point(lambda y, p: y / 2 + p, 0.0, p, **options).value


def true_digits(found, exact):
    return -np.log10(np.abs(found / exact - 1))


def test_chaos_is_not_ok_over_a_long_span_and_is_over_a_short_one():
    fn = jax.jit(lorenz)
    long = iad.check_tolerances(lambda rho: fn(rho, 30.0), 28.0)
    assert not long.ok and not long.reasons and long.derivative.digits[0] < 4
    assert "CHANGED" in str(long) and "chaotic" in str(long)
    assert iad.check_tolerances(lambda rho: fn(rho, 1.0), 28.0).ok


def test_the_digits_are_the_true_ones_under_jit_with_a_warm_cache():
    fn = jax.jit(lambda k: decay(k, iad.Tsit5(1e-3, 1e-5), max_steps=8))
    before = fn(2.0)
    first, second = (iad.check_tolerances(fn, 2.0, rtol=r) for r in (1e-2, 1e-6))
    assert first.ok and not second.ok and not second.reasons
    for part, exact in (second.value, np.exp(-2)), (second.derivative, -np.exp(-2)):
        np.testing.assert_allclose(part.digits, true_digits(part.given, exact), atol=0.1)
    assert fn(2.0) == before


def test_a_backward_solver_is_tightened_too():
    adjoint = iad.BacksolveAdjoint(solver=iad.Tsit5(1e-2, 1e-2))
    check = iad.check_tolerances(lambda k: decay(k, adjoint=adjoint), 3.0, rtol=1e-6)
    assert not check.ok and not check.reasons and check.value.digits[0] > 6
    digits = true_digits(check.derivative.given, -np.exp(-3))
    np.testing.assert_allclose(check.derivative.digits, digits, atol=0.2)


def test_a_fit_of_a_pytree_is_ok():
    t = np.linspace(0, 1, 5)

    def fit(x):
        misfit = lambda k, data: jnp.exp(-k * t) - data
        k = iad.least_squares(misfit, 1.0, x["data"]).value
        return {"k": x["count"] * k * x["phase"], "label": x["label"], "constant": 1.5}

    x = {"data": np.exp(-3 * t), "phase": 1j, "count": 2, "label": "a"}
    check = iad.check_tolerances(fit, x)
    assert check.ok and "d/dx['data'][4]" in str(check)
    np.testing.assert_allclose(check.value.tight, [1.5, 6j])


def test_a_root_is_ok_in_float32_with_only_a_reverse_rule():
    fn = jax.custom_vjp(root)
    fn.defvjp(lambda p: (root(p),) * 2, lambda y, bar: (bar / (3 * y**2 + 1),))
    with jax.enable_x64(False):
        check = iad.check_tolerances(fn, 10.0)
    assert check.ok and 20 < check.factor < 100
    np.testing.assert_allclose(check.derivative.tight, 1 / 13, rtol=1e-6)


def test_an_optimistix_solver_is_driven_further():
    solver = optx.FixedPointIteration(1e-3, 1e-3)
    check = iad.check_tolerances(lambda p: halving(p, solver=solver), 1.0)
    assert not check.ok and not check.reasons
    assert true_digits(check.value.tight, 2) > true_digits(check.value.given, 2) + 1


@pytest.mark.parametrize("solver", [iad.Krylov(rtol=1e-2), lx.CG(1e-2, 1e-2)])
def test_an_iterative_linear_solver_is_tightened(solver):
    diagonal, adjoint = np.linspace(1, 10, 40), iad.ImplicitAdjoint(solver)
    residual = lambda y, b: diagonal * y - b
    fn = lambda b: iad.root_find(residual, 0 * diagonal, b, adjoint=adjoint).value.sum()
    check = iad.check_tolerances(fn, np.ones(40))
    assert not check.ok and not check.reasons
    given, tight = check.derivative.given, check.derivative.tight
    assert abs(tight * diagonal - 1).max() < abs(given * diagonal - 1).max() / 10


def test_a_small_real_entry_counts_and_a_zero_does_not():
    def fn(x):
        turn = lambda t, y, _: jnp.stack([-y[1], y[0]])
        start, ts = jnp.array([x[0], 0]), [0, np.pi]
        y = iad.odeint(turn, start, ts, solver=iad.Tsit5()).value[-1]
        return y.at[0].add(1e-7 * decay(x[1], iad.Tsit5(1e-2, 1e-2)) + x[2] * y[1])

    check = iad.check_tolerances(jax.jit(fn), np.array([1.0, 3.0, 1.0]))
    assert np.isnan(check.value.digits).tolist() == [False, True]  # cos(pi), sin(pi)
    assert np.isnan(check.derivative.digits).tolist() == [False, False, True]
    assert not check.ok and check.derivative.digits[1] < 4 < check.derivative.digits[0]


def test_the_derivative_of_a_conserved_quantity_is_only_rounding():
    def total(k):
        field = lambda t, y, k: jnp.array([-1, 0.3, 0.7]) * k * y[0]
        return (
            iad.odeint(field, jnp.ones(3), [0, 1], k, solver=iad.Tsit5()).value[-1].sum()
        )

    check = iad.check_tolerances(jax.jit(total), 1.7)
    assert check.ok and abs(check.derivative.given[0]) < 1e-14


def test_a_traced_tolerance_is_seen_on_every_call():
    fn = eqx.filter_jit(lambda k, solver: decay(k, solver))
    at = lambda rtol: lambda k: fn(k, iad.Tsit5(jnp.array(rtol)))
    assert iad.check_tolerances(at(1e-8), 2.0).ok
    check = iad.check_tolerances(at(2e-15), 2.0)
    assert not check.ok and "rounding" in check.reasons[0]


def own_root(p):
    solve = lambda p, _: (jnp.sqrt(p), None)
    return iad.implicit_jvp(solve, lambda y, _, p, __: y**2 - p, p)[0]


OBSTACLES = {
    "fixed `dt`": lambda k: decay(k, iad.Tsit5(dt=0.1)),
    "`External`": lambda p: halving(p, solver=iad.External(lambda y0, p: 2 * p)),
    "`implicit_jvp`": own_root,
    "`NeumannAdjoint`": lambda p: halving(p, adjoint=iad.NeumannAdjoint(3)),
    "`ODEStep`": lambda y: iad.ODEStep(lambda t, y, _: -y, iad.Tsit5())(0.0, y, 0.1),
    "`max_steps`": lambda k: decay(k, iad.Tsit5(1e-7, 1e-9), max_steps=20, dense=True),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_tightened_is_not_ok_and_says_why(reason):
    check = iad.check_tolerances(jax.jit(OBSTACLES[reason]), 2.0)
    assert not check.ok and reason in check.reasons[0] and reason in str(check)


def test_a_function_compiled_ahead_of_time_is_not_ok():
    compiled = jax.jit(decay).lower(jnp.asarray(2.0)).compile()
    check = iad.check_tolerances(compiled, 2.0)
    assert not check.ok and "No solve" in str(check)


def test_a_solve_that_fails_quietly_is_not_ok():
    check = iad.check_tolerances(lambda k: decay(k, max_steps=1, throw=False), 50.0)
    assert not check.ok and "not finite" in str(check)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: iad.check_tolerances(2.0, jnp.sin), "`x` holds no"),
        (lambda: iad.check_tolerances(None, 2.0), "`fn` must be a function"),
        (lambda: iad.check_tolerances(lambda x, y: x, 2.0), "`fn` must be a function"),
        (lambda: iad.check_tolerances(lambda x: 1, 2.0), "returns no floating"),
        (lambda: iad.check_tolerances(jnp.sin, 2.0, rtol=0), "between 0 and 1"),
        (lambda: iad.check_tolerances(jnp.sin, 2.0, rtol=None), "between 0 and 1"),
        (lambda: jax.jit(lambda x: iad.check_tolerances(jnp.sin, x))(2.0), "outside"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
