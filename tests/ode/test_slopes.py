"""Derivatives in a time within a step: that of a switch, an event or an output."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from tests.modes import MODES

LEVELS = np.linspace(0.3, 2, 12)


def at_each_level(mode, fn):
    return jax.lax.map(MODES[mode](fn), LEVELS)


@pytest.mark.parametrize(
    ("mode", "power", "width"), [("jvp", 4, 1e-7), ("jvp-jvp", 2, 1e-5)]
)
def test_a_band_thinner_than_the_tolerance_has_its_derivatives(mode, power, width):
    """This formula's own rounding is `eps / width` at first order, and then that over
    `width` again."""

    def entered(low):
        def field(t, y, p):
            inside = (2 * y[0] - p[0] - p[1]) ** power < (p[1] - p[0]) ** power
            # The last entry's derivative needs short steps, which move the first.
            return jnp.stack([1 + y[0] ** 2, -1.0 * inside, p[2] * jnp.cos(40 * t)])

        fixed, solver = jax.lax.stop_gradient(low), iad.Tsit5(rtol=1e-4)
        p = jnp.stack([low, fixed + width, low - fixed])
        return iad.odeint(field, jnp.zeros(3), [0, 1.2], p, solver=solver).value[-1, 1]

    expected = jax.vmap(MODES[mode](jnp.arctan))(LEVELS)
    np.testing.assert_allclose(at_each_level(mode, entered), expected, rtol=1e-4)


def test_a_threshold_has_a_third_derivative_to_the_tolerance():
    def below(level):
        field = lambda t, y, _: jnp.stack([1 + y[0] ** 2, 1.0 * (y[0] < level)])
        return iad.odeint(field, jnp.zeros(2), [0, 1.2], solver=iad.Tsit5()).value[-1, 1]

    third = lambda fn: MODES["jvp"](MODES["jvp-jvp"](fn))
    found = jax.jit(lambda: jax.lax.map(third(below), LEVELS))()
    np.testing.assert_allclose(found, jax.vmap(third(jnp.arctan))(LEVELS), atol=1e-7)


@pytest.mark.parametrize(
    ("mode", "rates"), [("vjp", [1, 1e2, 1e3, 1e6, 1e9]), ("jvp-jvp", [1, 1e6, 1e9])]
)
def test_an_event_in_a_fast_entry_has_the_slope_of_its_slow_motion(mode, rates):
    """The problem is Prothero and Robinson's, whose solution is tan t at any rate."""

    def time(level, rate):
        field = lambda t, y, _: rate * (jnp.tan(t) - y) + 1 + jnp.tan(t) ** 2
        reached = iad.Event(lambda t, y, _: y - level)
        return iad.odeint(field, 0.0, [0, 1.2], events=reached).event.t

    derivative = lambda x: MODES[mode](lambda level: time(level, x[1]))(x[0])
    points = np.stack(np.meshgrid(LEVELS, rates), axis=-1).reshape(-1, 2)
    expected = jax.vmap(MODES[mode](jnp.arctan))(points[:, 0])
    np.testing.assert_allclose(jax.lax.map(derivative, points), expected, atol=5e-7)


@pytest.mark.parametrize("stepper", [iad.Tsit5, iad.Rodas5P])
def test_an_outputs_time_has_a_second_derivative_to_the_tolerance(stepper):
    def total(t):
        field, ts = lambda t, y, _: 1 / (1 + t * t), jnp.stack([0, t, 2 * t])
        return iad.odeint(field, 0.0, ts, solver=stepper()).value.sum()

    closed = lambda t: jnp.arctan(t) + jnp.arctan(2 * t)
    expected = jax.vmap(MODES["jvp-vjp"](closed))(LEVELS)
    np.testing.assert_allclose(at_each_level("jvp-vjp", total), expected, atol=5e-7)
