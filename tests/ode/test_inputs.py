"""Ordinary inputs work, and mistakes get a message in the user's terms."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest

import implicit_ad as iad


def decay(t, y, k):
    return jax.tree.map(lambda x: -k * x, y)


def test_pytrees_integers_and_a_tolerance_for_each_leaf():
    y0 = {"a": 1, "b": (np.array([[1.0, 2.0]]), jnp.float32(3))}
    solver = iad.Rodas5P(1e-6, {"a": 1e-8, "b": 1e-6})
    sol = iad.odeint(decay, y0, range(3), 0.5, solver=solver)
    expected = np.exp(-0.5 * np.arange(3))
    np.testing.assert_allclose(sol.value["a"], expected, rtol=1e-5)
    np.testing.assert_allclose(sol.value["b"][0][:, 0, 1], 2 * expected, rtol=1e-5)
    assert sol.value["b"][1].dtype == jnp.float32


def test_times_may_decrease_repeat_or_not_move():
    @jax.jit
    @jax.jacrev
    def slopes(ts):
        return iad.odeint(decay, 1.0, ts, 1.0, solver=iad.Tsit5()).value

    for ts in ([2.0, 1, 1, -1], [0.0, 0, 1, 1], [3.0, 3, 3, 3]):
        ts = jnp.array(ts)
        expected = jax.jacrev(lambda ts: jnp.exp(ts[0] - ts))(ts)
        np.testing.assert_allclose(slopes(ts), expected, rtol=1e-5, atol=1e-9)


def test_a_complex_field_need_not_be_holomorphic():
    def final(p):
        field = lambda t, z, p: 1j * p * jnp.abs(z) ** 2 * z
        return iad.odeint(field, 2.0, [0, 1], p).value[-1].imag

    np.testing.assert_allclose(jax.grad(final)(0.3), 8 * np.cos(1.2), rtol=1e-6)


@pytest.mark.parametrize("stepper", [iad.Rodas5P, iad.Tsit5, iad.Kvaerno5, iad.Radau5])
def test_float32_stays_float32_beside_float64_times(stepper):
    def final(k):
        field = lambda t, y, k: -k * y * jnp.cos(t)
        y = iad.odeint(field, k, np.array([0, 0.5, 1.0]), k, solver=stepper()).value[-1]
        assert y.dtype == jnp.float32
        return y

    expected = jax.grad(lambda k: k * jnp.exp(-k * np.sin(1)))(2.0)
    np.testing.assert_allclose(jax.grad(final)(jnp.float32(2)), expected, rtol=1e-3)


def test_a_float64_parameter_widens_a_float32_start():
    sol = iad.odeint(decay, jnp.float32(1), [0, 1], np.float64(1), solver=iad.Tsit5())
    np.testing.assert_allclose(sol.value[-1], np.exp(-1), rtol=3e-8)


def test_strict_promotion_without_x64():
    final = lambda k: iad.odeint(decay, jnp.ones(2), [0, 0.5, 1], k).value[-1, 0]
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jax.enable_x64(False), strict[0], strict[1]:
        np.testing.assert_allclose(jax.grad(final)(2.0), -np.exp(-2), rtol=1e-3)


def test_first_and_largest_steps_are_honoured():
    solver = iad.Tsit5(1e-3, 1e-3, dt0=0.01, dtmax=0.125)
    sol = iad.odeint(decay, 1.0, [1.0], 1.0, t0=0.0, solver=solver, dense=True)
    steps = np.diff(sol.step_ts[: sol.stats["steps"] + 1])
    assert steps[0] == 0.01 and steps.max() == pytest.approx(0.125)
    assert steps.sum() == pytest.approx(1)


@pytest.mark.parametrize("linear_solver", [None, lx.QR(), iad.Krylov()])
def test_a_stepper_takes_any_linear_solver(linear_solver):
    rates = jnp.logspace(0, 3, 40)

    def total(k):
        solver = iad.Rodas5P(linear_solver=linear_solver)
        return (
            iad.odeint(decay, jnp.ones(40), [0, 1], k * rates, solver=solver)
            .value[-1]
            .sum()
        )

    np.testing.assert_allclose(jax.grad(total)(1.0), -rates @ jnp.exp(-rates), rtol=1e-6)


@jax.jit
def flagged(y0, ts, k, dt0):
    solver = iad.Rodas5P(dt0=dt0)
    field = lambda t, y, k: k * y**2
    return iad.odeint(field, y0, ts, k, solver=solver, max_steps=2000, throw=False)


@pytest.mark.parametrize(
    ("inputs", "name"),
    [
        ((1.0, [0, 2, 1.0], -1.0, 0.1), "bad_times"),
        ((1.0, [0, np.nan, 1], -1.0, 0.1), "bad_times"),
        ((1.0, [0, 1, np.inf], -1.0, 0.1), "bad_times"),
        ((np.nan, [0, 1, 2.0], -1.0, 0.1), "ode_nonfinite_start"),
        ((1.0, [0, 1, 2.0], np.nan, 0.1), "ode_nonfinite_start"),
        ((1.0, [0, 1, 2.0], -1.0, 0.0), "bad_settings"),
        ((1.0, [0, 0.5, 2.0], 1.0, 0.1), "step_underflow"),
        ((1.0, [0, 1, 1e300], -1e-300, 1e-200), "success"),
    ],
)
def test_bad_values_are_flagged_with_their_cause(inputs, name):
    sol = flagged(*map(jnp.array, inputs))
    assert sol.result.name == name
    assert sol.ok == (name == "success") == jnp.isfinite(sol.value[-1])


def test_a_blow_up_keeps_the_times_that_it_reached():
    sol = flagged(*map(jnp.array, (1.0, [0, 0.5, 2.0], 1.0, 0.1)))
    np.testing.assert_allclose(sol.value, [1, 2, np.nan], rtol=1e-7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_steps": 3}, "max_steps"),
        ({"ts": [0, 2, 1]}, "sorted"),
        ({"ts": 1.0}, "one-dimensional"),
        ({"ts": []}, "empty"),
        ({"y0": iad.Tsit5()}, "solver"),
        ({"y0": "one"}, "pytree of arrays"),
        ({"solver": iad.Tsit5}, "must be a stepper"),
        ({"adjoint": iad.ImplicitAdjoint()}, "ODE adjoint"),
        ({"field": lambda t, y, k: y[0]}, "structure and shapes"),
        ({"field": lambda t, y, k: {"y": y}}, "structure and shapes"),
        ({"solver": iad.Tsit5(atol=np.ones(3))}, "`atol`"),
        ({"mass": np.eye(3)}, "`mass` must be"),
        ({"mass": np.diag([1.0, 0])}, "singular"),
        ({"events": [lambda t, y, k: y]}, "Event"),
        ({"events": [iad.Event(lambda t, y, k: y[0] > 0)]}, "one real number"),
        ({"max_steps": 0}, "positive integer"),
        ({"y0": np.ones(10**6), "dense": True}, "Lower `max_steps`"),
    ],
)
def test_mistakes_raise_with_a_remedy(changes, message):
    call = {"field": decay, "y0": np.ones(2), "ts": [0, 1], "solver": iad.Tsit5()}
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        iad.odeint(**call | changes, args=1.0)


@pytest.mark.parametrize("stepper", [iad.ImplicitEuler, iad.Radau5])
def test_a_stage_with_no_solution_fails_a_fixed_step_and_shrinks_an_adaptive_one(stepper):
    solve = lambda **size: iad.odeint(
        lambda t, y, _: y**2, 1.0, [0, 0.95], solver=stepper(**size), throw=False
    )
    assert solve(dt=0.95).result.name == "fixed_step_failed"
    np.testing.assert_allclose(solve(dt0=0.95).value[-1], 20, rtol=0.1)


def test_a_progress_bar_runs_under_jit_and_grad(capsys):
    def final(k):
        return iad.odeint(decay, 1.0, [0, 1], k, solver=iad.Tsit5(), progress=True).value[
            -1
        ]

    gradient = jax.jit(jax.grad(final))(2.0)
    jax.effects_barrier()
    np.testing.assert_allclose(gradient, -np.exp(-2), rtol=1e-6)
    assert "100%" in capsys.readouterr().err
