"""Eager calls share compiled solves exactly when they compute the same thing."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from implicit_ad._compile.tracing import trace


def program(fn):
    return trace(lambda fn, x: fn(x), fn, jnp.ones(2)).program


def test_fresh_lambdas_over_different_arrays_are_one_program():
    scaled = lambda a: program(lambda x: jnp.where(x > 0, a * x, 0))
    assert scaled(jnp.ones(2)) == scaled(jnp.zeros(2))
    assert scaled(1.0) == scaled(2.0)
    assert program(lambda x: x**2.0) != program(lambda x: x**3.0)


def test_programs_that_differ_only_in_a_custom_rule_differ():
    def with_slope(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return program(lambda x: identity(x))

    assert with_slope(1.0) != with_slope(2.0)


def test_a_changed_variable_is_seen_by_the_same_function():
    held = {}
    fn = lambda x, _: x - held["p"]
    for held["p"] in (1.0, 2.0):
        np.testing.assert_allclose(iad.root_find(fn, 0.0).value, held["p"])


@pytest.mark.parametrize("threshold", [0, 700])
def test_a_trace_leaves_the_collector_as_it_was_even_if_it_fails(threshold):
    usual, seen = gc.get_threshold(), []

    def fails(x):
        seen.append(gc.get_threshold()[0])
        raise KeyError

    gc.set_threshold(threshold, 9, 8)
    try:
        with pytest.raises(KeyError):
            program(fails)
        assert gc.get_threshold() == (threshold, 9, 8)
    finally:
        gc.set_threshold(*usual)
    assert seen[0] > threshold if threshold else seen[0] == 0
