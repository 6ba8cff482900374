"""Samples of a function's rounding error, against its error in a wider precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from implicit_ad._analysis.formulas.reading import with_formulas
from implicit_ad._analysis.rounding import has_own_tolerance, rounding_error
from implicit_ad._compile.tracing import trace
from implicit_ad._core.vectors import noise

MATRIX = np.float32(np.linalg.qr(np.random.default_rng(0).normal(size=(64, 64)))[0])


def rotated(y):
    turn = lambda _, z: (0.6 * z[0] - 0.8 * z[1], 0.8 * z[0] + 0.6 * z[1])
    return jax.lax.fori_loop(0, 100, turn, (y, y / 2))[0]


def heron(y):
    step = lambda state: ((state[0] + y / state[0]) / 2, state[1] + 1)
    return jax.lax.while_loop(lambda state: state[1] < 30, step, (y, 0))[0]


def deep(y):
    for _ in range(12):
        y = jnp.tanh(MATRIX @ y) + y / 2
    return y


FUNCTIONS = {
    "a plain formula": lambda y: jnp.exp(y) * y / (1 + y),
    "cancellation": lambda y: (y * y + 4096) - (4096 + y),
    "a branch": lambda y: jax.lax.cond(
        y[0] > 0, lambda: (y + 512) * y - 512 * y, lambda: y
    ),
    "a loop that magnitudes would overstate": rotated,
    "an iteration that corrects itself": heron,
    "a deep network": deep,
}


def samples_of(fn, y):
    def sample(seed):
        random = lambda like, stream: noise(like, 16 * seed + stream)
        return rounding_error(fn, y, np.zeros_like(y), random)

    return jax.jit(lambda: jax.lax.map(sample, jnp.arange(16)))()


def rms(x):
    return np.sqrt(np.mean(np.square(np.float64(x))))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_sample_is_somewhat_larger_than_the_true_error(name):
    fn, y = FUNCTIONS[name], np.float32(np.random.default_rng(1).uniform(1, 2, 64))
    true = jax.jit(fn)(y) - jax.jit(fn)(np.float64(y))
    assert 1 < rms(samples_of(fn, y)) / rms(true) < 40


def test_only_an_iteration_or_a_host_call_has_a_tolerance_of_its_own():
    host = lambda y: jax.pure_callback(np.sqrt, y, y)
    found = [has_own_tolerance(jax.make_jaxpr(f)(1.0)) for f in (heron, host, rotated)]
    assert found == [True, True, False]


def in_scalars(fn):
    """`fn` of each entry in turn, as one graph of formulas."""
    by_entry = lambda _, y: jnp.stack([fn(x) for x in y])
    return with_formulas(trace(by_entry, None, np.ones(16, np.float32)))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", ["a plain formula", "cancellation"])
def test_a_graph_of_formulas_rounds_at_each_node(name, batched):
    fn, graph = FUNCTIONS[name], in_scalars(FUNCTIONS[name])
    y = np.float32(np.random.default_rng(1).uniform(1, 2, (4, 16) if batched else 16))
    true = jax.jit(fn)(y) - jax.jit(fn)(np.float64(y))
    assert 1 < rms(samples_of(jax.vmap(graph) if batched else graph, y)) / rms(true) < 40


@pytest.mark.parametrize("fn", [lambda x: x**5, lambda x: jnp.exp(-1 / x)])
def test_a_graph_that_has_underflowed_keeps_an_error(fn):
    scaled, y = lambda x: 1e30 * fn(x), np.full(16, 1e-10, np.float32)
    assert 0.2 < rms(samples_of(in_scalars(scaled), y)) / rms(samples_of(scaled, y)) < 5
