"""Every mode and order, and what happens to derivatives when a solve fails."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from tests.modes import MODES, assert_mode_matches


def quadratic_decay(k, **options):
    """Depends on `k` through the field, the start and an output between the ends."""
    sol = iad.odeint(lambda t, y, _: -k * y**2, k, [0, 0.4, 1], **options)
    return sol.value[1] + sol.value[2]


def exact(k):
    return k / (1 + 0.4 * k**2) + k / (1 + k**2)


@pytest.mark.parametrize("mode", MODES)
def test_the_default_stepper_has_every_mode(mode):
    assert_mode_matches(mode, quadratic_decay, exact, 2.0, rtol=1e-5)


@pytest.mark.parametrize(
    ("solver", "mode", "rtol"),
    [
        (iad.Tsit5(), "jvp-jvp", 1e-5),
        (iad.Tsit5(), "vjp-vjp", 1e-5),
        (iad.Kvaerno5(), "vjp-jvp", 1e-5),
        (iad.Radau5(), "vjp-jvp", 1e-5),
        (iad.ImplicitEuler(dt=1e-4), "vjp-jvp", 1e-2),
        (iad.ImplicitMidpoint(dt=1e-3), "vjp-jvp", 1e-4),
    ],
)
def test_other_steppers_have_second_derivatives(solver, mode, rtol):
    fn = lambda k: quadratic_decay(k, solver=solver)
    assert_mode_matches(mode, fn, exact, 2.0, rtol=rtol)


def test_a_hessian_in_the_parameter_the_state_and_the_times():
    def final(x):
        field, solver = lambda t, y, k: -k * t * y, iad.Tsit5(1e-11, 1e-11)
        return iad.odeint(field, x[1], x[3:], x[0], t0=x[2], solver=solver).value.sum()

    closed = lambda x: jnp.sum(x[1] * jnp.exp(-x[0] * (x[3:] ** 2 - x[2] ** 2) / 2))
    x = jnp.array([2.0, 1.5, 0.2, 0.5, 1.0, 1.0])
    np.testing.assert_allclose(jax.hessian(final)(x), jax.hessian(closed)(x), atol=2e-5)


def test_fields_of_a_module_get_derivatives():
    class Decay(eqx.Module):
        k: jax.Array

        def __call__(self, t, y, args):
            return -self.k * y

    gradient = jax.grad(lambda m: iad.odeint(m, m.k, [0, 1]).value[-1])(
        Decay(jnp.array(2.0))
    )
    np.testing.assert_allclose(gradient.k, -np.exp(-2), rtol=1e-7)


@pytest.mark.parametrize("checkpoints", [1, 7, None])
def test_checkpoints_do_not_change_the_gradient(checkpoints):
    def loss(k, end):
        sol = iad.odeint(
            lambda t, y, k: jnp.stack([y[1], -k * y[0]]),
            jnp.array([1.0, 0.0]),
            end * jnp.array([0, 0.3, 1]),
            k,
            solver=iad.Tsit5(dt=0.01),
            adjoint=iad.DiscreteAdjoint(checkpoints),
        )
        return sol.value[:, 0].sum()

    closed = lambda k, end: jnp.cos(k**0.5 * 0.3 * end) + jnp.cos(k**0.5 * end)
    batch = lambda f: jax.vmap(jax.grad(f), (None, 0))(2.0, jnp.array([0.07, 5.11, 12.0]))
    np.testing.assert_allclose(batch(loss), batch(closed), rtol=1e-8)


@pytest.mark.parametrize(("checkpoints", "states"), [(10, 80), (None, 800)])
def test_a_long_gradient_holds_few_states(checkpoints, states):
    def loss(k):
        adjoint, solver = iad.DiscreteAdjoint(checkpoints), iad.Tsit5(dt=1e-5)
        options = {"solver": solver, "adjoint": adjoint, "max_steps": 100_000}
        return iad.odeint(lambda t, y, k: -k * y, k, [0, 1], k, **options).value.sum()

    k = jnp.ones(10_000)
    memory = jax.jit(jax.grad(loss)).lower(k).compile().memory_analysis()
    # Tsit5 carries its first slope beside the state.
    assert memory.temp_size_in_bytes < states * 2 * k.nbytes


def blowing_up(s, a):
    """`y(1) = 1 / (1 - s * sqrt(a))`, unless that blows up or the field is NaN."""
    field = lambda t, y, a: s * jnp.sqrt(a) * y**2
    return iad.odeint(field, 1.0, [0, 1], a, solver=iad.Tsit5(), throw=False)


@pytest.mark.parametrize("mode", ["jvp", "vjp", "jvp-vjp", "vjp-jvp"])
def test_masked_failures_contribute_nothing(mode):
    def masked(s):
        sol = jax.vmap(blowing_up, (None, 0))(s, jnp.array([0.25, -1.0, 4.0, 0.04]))
        return jnp.sum(jnp.where(sol.ok, sol.value[:, -1], 0) ** 2)

    closed = lambda s: (1 - 0.5 * s) ** -2 + (1 - 0.2 * s) ** -2
    assert_mode_matches(mode, masked, closed, 1.0, rtol=1e-6)


@pytest.mark.parametrize("mode", ["jvp", "vjp", "vjp-vjp"])
def test_an_unmasked_failure_has_a_nan_derivative(mode):
    assert jnp.isnan(MODES[mode](lambda s: blowing_up(s, 4.0).value[-1])(jnp.array(1.0)))


def test_a_program_that_returns_only_a_gradient_still_raises():
    final = lambda k: iad.odeint(lambda t, y, k: k * y**2, 1.0, [0, 1], k).value[-1]
    with pytest.raises(Exception, match="blows? up"):
        jax.block_until_ready(jax.jit(jax.grad(final))(2.0))


def test_a_derivative_that_is_not_finite_raises():
    field = lambda t, y, p: jnp.sqrt(p) - y
    final = lambda p: iad.odeint(field, 1.0, [0, 1], p, solver=iad.Tsit5()).value[-1]
    with pytest.raises(Exception, match="derivative of the solve is not finite"):
        jax.block_until_ready(jax.grad(final)(0.0))


def test_an_inner_solve_that_fails_at_a_trial_step_only_rejects_it():
    def field(t, y, k):
        root = iad.root_find(lambda x, _: x**2 - y, 1.0, solver=iad.Newton())
        return -k * root.value**3

    solver = iad.Tsit5(dt0=0.5)
    final = lambda k: iad.odeint(field, 1.0, [0, 1], k, solver=solver).value[-1]
    np.testing.assert_allclose(jax.grad(final)(100.0), -(51.0**-3), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, jnp.float64),
        ({"mass": jnp.array([[1.0, 1], [0, 0]]), "jumps": [0.5]}, jnp.float32),
        (
            {"solver": iad.Tsit5(), "events": [iad.Event(lambda t, y, k: y[0])]},
            jnp.float32,
        ),
        ({"solver": iad.Kvaerno5(), "adjoint": iad.BacksolveAdjoint()}, jnp.float32),
        ({"solver": iad.Radau5()}, jnp.float32),
        (
            {"solver": iad.ImplicitEuler(), "adjoint": iad.InterpolatingAdjoint()},
            jnp.float32,
        ),
        ({"solver": iad.ImplicitMidpoint(dt=0.1)}, jnp.float32),
    ],
)
def test_a_gradient_exports_for_accelerators(options, dtype):
    def loss(k):
        ts = jnp.array([0, 1], dtype)
        sol = iad.odeint(lambda t, y, k: -k * y, k, ts, k, throw=False, **options)
        return sol.value.sum()

    export = jax.export.export(
        jax.jit(jax.value_and_grad(loss)), platforms=["cuda", "tpu"]
    )
    exported = export(jnp.ones(2, dtype))
    assert [x.dtype for x in exported.out_avals] == [dtype, dtype]
    assert "callback" not in exported.mlir_module()


@pytest.mark.device
def test_a_stiff_gradient_runs_on_the_device():
    gradient = jax.grad(quadratic_decay)(2.0)
    assert gradient.device.platform == jax.default_backend()
    np.testing.assert_allclose(gradient, jax.grad(exact)(2.0), rtol=1e-6)


def test_a_large_batch_with_a_failure_has_each_members_gradient():
    def total(ks):
        field = lambda t, y, k: jnp.array([[-1.0, 0], [1, 0]]) @ (k * y**2)
        solve = lambda k: iad.odeint(field, np.array([1.0, 0]), [0, 1], k, throw=False)
        sol = jax.vmap(solve)(ks)
        return jnp.where(sol.ok, sol.value[:, -1, 1], 0).sum()

    ks = jnp.linspace(0.1, 9, 70).at[5].set(-2.0)
    expected = jnp.where(ks > 0, (1 + ks) ** -2, 0)
    np.testing.assert_allclose(jax.grad(total)(ks), expected, rtol=1e-6)
