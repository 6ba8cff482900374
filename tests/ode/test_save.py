"""`save`: a function of the state at each output time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from tests.modes import assert_mode_matches

RATES, TS = np.array([1.0, 2.0, 3.0]), np.array([0.0, 0.4, 1.0])


def field(t, y, p):
    return -p * RATES * y


def observe(t, y, p):
    return {"total": p * jnp.sum(y**2), "pair": y[:2] * t}


def score(saved):
    return jnp.sum(saved["total"]) + jnp.sum(saved["pair"] ** 2)


def exact(p):
    ys = jnp.exp(-p * RATES[None] * TS[:, None])
    return score(jax.vmap(observe, (0, 0, None))(TS, ys, p))


@pytest.mark.parametrize(
    ("mode", "adjoint"),
    [(mode, None) for mode in ("jvp", "vjp-vmap", "jvp-vjp")]
    + [("vjp", iad.BacksolveAdjoint()), ("vjp", iad.InterpolatingAdjoint())],
)
def test_derivatives_reach_the_state_and_what_save_reads(mode, adjoint):
    options = {"save": observe, "solver": iad.Tsit5(), "adjoint": adjoint}
    loss = lambda p: score(iad.odeint(field, np.ones(3), TS, p, **options).value)
    assert_mode_matches(mode, loss, exact, 0.7, rtol=1e-6)


def test_events_and_dense_output_still_hold_states():
    def solve(p):
        stop, save = iad.Event(lambda t, y, p: t - 0.5), lambda t, y, p: 1j * y[0]
        options = {"events": stop, "save": save, "dense": True, "solver": iad.Tsit5()}
        sol = iad.odeint(field, np.ones(3), TS, p, max_steps=64, **options)
        return sol.value, sol.event.y, sol.evaluate(0.25)

    (saved, last, between), (_, _, slope) = jax.jvp(solve, (1.0,), (1.0,))
    np.testing.assert_allclose(saved.imag[:2], np.exp(-TS[:2]), rtol=1e-7)
    assert np.isnan(saved[2])
    np.testing.assert_allclose(last, np.exp(-0.5 * RATES), rtol=1e-7)
    np.testing.assert_allclose(between, np.exp(-0.25 * RATES), rtol=1e-7)
    np.testing.assert_allclose(slope, -0.25 * RATES * between, rtol=1e-6)


def test_memory_follows_what_is_saved():
    def loss(p):
        ts, options = jnp.linspace(0, 1, 20_000), {"solver": iad.Tsit5()}
        decay, mean = lambda t, y, p: -p * y, lambda t, y, p: y.mean()
        return iad.odeint(
            decay, jnp.ones(20_000), ts, p, save=mean, **options
        ).value.sum()

    plan = jax.jit(jax.grad(loss)).lower(1.0).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 0.1 * 20_000**2 * 8


@pytest.mark.parametrize(
    ("save", "error", "message"),
    [
        (lambda t, y, p: None, ValueError, "holds no numbers"),
        (lambda t, y, p: "y", TypeError, r"`save\(t, y, args\)` must be an array"),
        (lambda y: y, TypeError, r"a function `save\(t, y, args\)`"),
        (TS, TypeError, "`save` must be a function"),
    ],
)
def test_mistakes_are_named(save, error, message):
    with pytest.raises(error, match=message):
        iad.odeint(field, np.ones(3), TS, 1.0, save=save)
