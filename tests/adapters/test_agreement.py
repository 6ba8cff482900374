"""The same JAX functions through every adapter, compared with JAX itself.

Each driver returns a function's outputs, and three derivatives of the sum of their
squares: its gradient, its slope in a direction, and its Hessian times that direction.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pyadjoint
import pytest
import tensorflow as tf
import torch
from numpy.testing import assert_allclose

import implicit_ad as iad
from implicit_ad.adapters.pyadjoint import array, to_pyadjoint
from implicit_ad.adapters.tensorflow import from_tf, to_tf
from implicit_ad.adapters.torch import from_torch, to_torch

POINT = np.array([0.5, -1.0, 2.0]), np.array(1.5)
DIRECTION = np.array([1.0, 0.5, -2.0]), np.array(0.25)


def root(x, k):
    fn = lambda y, x: y**3 + k * y + 0.1 * y[::-1] - x
    return [iad.root_find(fn, jnp.zeros(3), x, solver=iad.Newton()).value]


def trajectory(x, k):
    field = lambda t, y, k: -k * y + jnp.sin(y[::-1])
    return [iad.odeint(field, x, jnp.arange(3.0), k, solver=iad.Tsit5(dt=0.25)).value]


FUNCTIONS = {
    "mixing": lambda x, k: [jnp.sin(x) * jnp.sum(x**2) * k],
    "several outputs": lambda x, k: [x[::-1] * k, jnp.outer(x, x), jnp.exp(k * x[0])],
    "an input passed through": lambda x, k: [x, k * x, x],
    "an unused input": lambda x, k: [jnp.cumprod(x)],
    "root": root,
    "trajectory": trajectory,
}


def squares(outputs, total):
    return sum(total(y**2) for y in outputs)


@functools.cache
def in_jax(fn):
    def both(*point):
        loss = lambda *point: (squares(ys := fn(*point), jnp.sum), ys)
        return jax.value_and_grad(loss, (0, 1), has_aux=True)(*point)

    run = jax.jit(lambda point, direction: jax.jvp(both, point, direction))
    ((_, outputs), gradient), ((slope, _), action) = run(POINT, DIRECTION)
    return outputs, gradient, slope, action


def in_torch(fn):
    bridged = to_torch(fn)
    point = [torch.tensor(x, requires_grad=True) for x in POINT]
    direction = [torch.tensor(v) for v in DIRECTION]
    outputs = bridged(*point)
    grad = functools.partial(torch.autograd.grad, inputs=point, materialize_grads=True)
    gradient = grad(squares(outputs, torch.sum), create_graph=True)
    action = grad(sum((g * v).sum() for g, v in zip(gradient, direction, strict=True)))
    loss = lambda *point: squares(bridged(*point), torch.sum)
    _, slope = torch.func.jvp(loss, tuple(x.detach() for x in point), tuple(direction))
    return jax.tree.map(torch.Tensor.detach, (outputs, gradient, slope, action))


def in_tensorflow(fn):
    point = [tf.Variable(x) for x in POINT]
    direction = [tf.constant(v) for v in DIRECTION]
    zero = tf.UnconnectedGradients.ZERO
    with tf.autodiff.ForwardAccumulator(point, direction) as accumulator:
        with tf.GradientTape() as tape:
            outputs = to_tf(fn)(*point)
            loss = squares(outputs, tf.reduce_sum)
        gradient = tape.gradient(loss, point, unconnected_gradients=zero)
    return outputs, gradient, accumulator.jvp(loss), accumulator.jvp(gradient, zero)


def in_pyadjoint(fn):
    overload = lambda pair: [array(pair[0]), pyadjoint.AdjFloat(pair[1])]
    point = overload(POINT)
    with pyadjoint.set_working_tape():
        pyadjoint.continue_annotation()
        try:
            outputs = to_pyadjoint(fn)(*point)
            loss = squares(outputs, lambda y: y.sum() if np.ndim(y) else y)
        finally:
            pyadjoint.pause_annotation()
        functional = pyadjoint.ReducedFunctional(
            loss, list(map(pyadjoint.Control, point))
        )
    gradient, direction = functional.derivative(), overload(DIRECTION)
    return outputs, gradient, functional.tlm(direction), functional.hessian(direction)


def assert_agree(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(np.asarray(a), b, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize("driver", [in_torch, in_tensorflow, in_pyadjoint])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_derivatives_agree_with_jax(name, driver):
    assert_agree(driver(FUNCTIONS[name]), in_jax(FUNCTIONS[name]))


@pytest.mark.parametrize("driver", [in_torch, in_tensorflow, in_pyadjoint])
def test_float64_stays_float64_with_x64_off(driver):
    with jax.enable_x64(False):
        found = driver(FUNCTIONS["mixing"])
    assert_agree(found, in_jax(FUNCTIONS["mixing"]))


@pytest.mark.parametrize("driver", [in_jax, in_torch, in_tensorflow, in_pyadjoint])
def test_torch_and_tensorflow_code_runs_under_every_framework(driver):
    sine = from_torch(torch.sin)
    norm = from_tf(lambda x: tf.reduce_sum(x**2))
    found = driver(lambda x, k: [sine(x) * norm(x) * k])
    assert_agree(found, in_jax(FUNCTIONS["mixing"]))
