import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from tests.modes import MODES, assert_mode_matches


@functools.partial(iad.fixed_custom_jvp, nondiff_argnums=(0,))
def opaque_exp(settings, x, offset=0.0):
    return settings["apply"](jax.lax.stop_gradient(settings["rate"] * x + offset))


@opaque_exp.defjvp
def opaque_exp_jvp(settings, primals, tangents):
    y = opaque_exp(settings, *primals)
    return y, y * (settings["rate"] * tangents[0] + tangents[1])


@pytest.mark.parametrize("mode", MODES)
def test_the_rule_is_used_and_tracers_among_the_settings_get_no_derivative(mode):
    fn = jax.jit(lambda x: opaque_exp({"apply": jnp.exp, "rate": x, "name": object()}, x))
    exact = lambda x: jnp.exp(jax.lax.stop_gradient(x) * x)
    assert_mode_matches(mode, fn, exact, 0.7, rtol=1e-12)


def test_keywords_reach_the_rule_by_position():
    fn = lambda x: opaque_exp({"apply": jnp.exp, "rate": 2.0}, offset=x, x=1.0)
    np.testing.assert_allclose(jax.grad(fn)(0.5), np.exp(2.5))


def test_outside_jit_the_function_sees_concrete_values():
    settings = {"apply": lambda x: jnp.asarray(np.exp(x)), "rate": 2.0}
    np.testing.assert_allclose(jax.grad(opaque_exp, 1)(settings, 0.5), 2 * np.e)


def test_a_rule_may_be_batched_where_its_function_is_not():
    zero = iad.fixed_custom_jvp(lambda x: jnp.zeros(()))
    zero.defjvp(lambda primals, tangents: (zero(*primals), primals[0] * tangents[0]))
    xs = jnp.arange(3.0)
    np.testing.assert_array_equal(
        jax.grad(lambda x: jax.jit(jax.vmap(zero))(x).sum())(xs), xs
    )


def test_a_linear_function_with_a_rule_can_be_transposed():
    double = iad.fixed_custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda primals, tangents: (double(*primals), double(*tangents)))
    assert jax.grad(jax.jit(double))(1.0) == 2


def test_a_missing_rule_is_an_error():
    with pytest.raises(AttributeError, match="defjvp"):
        iad.fixed_custom_jvp(jnp.sin)(1.0)
