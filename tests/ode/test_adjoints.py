"""The continuous adjoints, and steppers and adjoints written by a user."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from tests.modes import assert_mode_matches

CONTINUOUS = [iad.BacksolveAdjoint, iad.InterpolatingAdjoint]


class Decay(eqx.Module):
    k: jax.Array

    def __call__(self, t, y, args):
        return -self.k * t * y


@pytest.mark.parametrize(
    ("solver", "adjoint"),
    [
        (iad.Rodas5P(), iad.BacksolveAdjoint()),
        (iad.Tsit5(), iad.BacksolveAdjoint(iad.Radau5(), seminorm=True)),
        (iad.Tsit5(dt=0.01), iad.BacksolveAdjoint()),
        (iad.Kvaerno5(), iad.InterpolatingAdjoint()),
        (iad.Rodas5P(), iad.InterpolatingAdjoint(iad.Tsit5(), seminorm=True)),
    ],
)
def test_continuous_adjoints_reach_the_field_the_start_and_the_times(solver, adjoint):
    def loss(x):
        sol = iad.odeint(
            Decay(x[0]), x[0], x[2:], t0=x[1], solver=solver, adjoint=adjoint
        )
        return 1e-12 * jnp.sum(sol.value**2)

    closed = lambda x: jnp.sum(x[0] ** 2 * jnp.exp(-x[0] * (x[2:] ** 2 - x[1] ** 2)))
    x = jnp.array([2.0, 0.1, 0.5, 0.5, 1.0])
    np.testing.assert_allclose(1e12 * jax.grad(loss)(x), jax.grad(closed)(x), rtol=2e-6)


@pytest.mark.parametrize("adjoint", CONTINUOUS)
def test_continuous_adjoints_resolve_a_forcing_that_is_switched_off(adjoint):
    field, options = lambda t, y, p: -y + p * jnp.sin(20 * t), {"solver": iad.Tsit5()}
    final = lambda p: iad.odeint(
        field, 0.0, [0, 10], p, adjoint=adjoint(), **options
    ).value[-1]
    np.testing.assert_allclose(jax.grad(final)(0.0), -0.0264742, rtol=1e-5)


def stiff_final(k, **options):
    return iad.odeint(
        lambda t, y, k: -k * (y - jnp.cos(t)), 0.0, [0, 1], k, **options
    ).value[-1]


def test_interpolation_is_stable_where_a_backsolve_says_that_it_is_lost():
    gradient = jax.grad(stiff_final)(1e3, adjoint=iad.InterpolatingAdjoint())
    np.testing.assert_allclose(gradient, -8.40388e-7, rtol=1e-3)
    with pytest.raises(Exception, match="lost the forward trajectory"):
        jax.block_until_ready(jax.grad(stiff_final)(1e3, adjoint=iad.BacksolveAdjoint()))


def test_a_lost_backsolve_gives_nan_and_spares_the_rest_of_its_batch():
    options = {"adjoint": iad.BacksolveAdjoint(), "solver": iad.Tsit5(), "throw": False}
    slopes = jax.vmap(jax.grad(lambda k: stiff_final(k, **options)))(
        jnp.array([1.0, 40.0])
    )
    closed = lambda k: k * (k * jnp.cos(1) + jnp.sin(1) - k * jnp.exp(-k)) / (1 + k**2)
    np.testing.assert_allclose(slopes, [jax.grad(closed)(1.0), np.nan], rtol=1e-6)


@pytest.mark.parametrize("derivative", [jax.jacfwd, lambda f: jax.grad(jax.grad(f))])
def test_continuous_adjoints_refuse_modes_that_they_lack(derivative):
    final = lambda k: stiff_final(k, adjoint=iad.BacksolveAdjoint(), solver=iad.Tsit5())
    with pytest.raises(NotImplementedError, match="first-order reverse mode only"):
        derivative(final)(1.0)


def test_a_backsolve_takes_the_same_memory_for_any_number_of_steps():
    def memory(steps):
        options = {"solver": iad.Tsit5(dt=1 / steps), "max_steps": steps}
        loss = lambda k: stiff_final(k, adjoint=iad.BacksolveAdjoint(), **options)
        return (
            jax.jit(jax.grad(loss))
            .lower(1.0)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert memory(100) == memory(100_000)


class AdamsBashforth(iad.AbstractStepper):
    """Two steps of any sizes; its state is the last slope and the last step."""

    order = 2

    def init(self, equation, t, y):
        return equation.field(t, y), jnp.ones_like(t)

    def step(self, equation, t, y, dt, state):
        slope, (last_slope, last_dt) = equation.field(t, y), state
        correction = dt**2 / 2 * (slope - last_slope) / last_dt
        y1 = y + dt * slope + correction
        line = jax.tree_util.Partial(_line, y, y1)
        return iad.Step(y1, correction, line, state=(slope, dt))


def _line(y0, y1, theta):
    return y0 + theta * (y1 - y0)


class RetraceWithScan(iad.AbstractODEAdjoint):
    """Takes the recorded steps again in a padded scan, which JAX differentiates."""

    dense = True

    def attach(self, problem, solution):
        stepper, equation = problem.stepper, problem.equation
        ts = jnp.where(jnp.isnan(solution.step_ts), problem.ts[-1], solution.step_ts)

        def step(carry, span):
            taken = stepper.step(equation, span[0], carry[0], span[1] - span[0], carry[1])
            return (taken.y, taken.state), None

        start = problem.y0, stepper.init(equation, problem.t0, problem.y0)
        (y, _), _ = jax.lax.scan(step, start, (ts[:-1], ts[1:]))
        return jnp.stack([problem.y0, y])


@pytest.mark.parametrize("mode", ["jvp", "vjp-vmap", "jvp-vjp", "vjp-vjp"])
@pytest.mark.parametrize(
    ("options", "rtol"),
    [
        ({"solver": AdamsBashforth(1e-7, 1e-7)}, 1e-4),
        ({"solver": iad.Tsit5(), "adjoint": RetraceWithScan(), "max_steps": 64}, 1e-6),
    ],
    ids=["stepper", "adjoint"],
)
def test_a_users_own_part_works_in_every_mode(options, rtol, mode):
    final = lambda k: iad.odeint(lambda t, y, k: -k * y, 1.0, [0, 1], k, **options).value[
        -1
    ]
    assert_mode_matches(mode, final, lambda k: jnp.exp(-k), 2.0, rtol)
