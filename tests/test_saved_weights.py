"""Weights that users saved with a release keep opening.

The files in `fixtures/` were written by version 0.1.0 from `Decay(k=[2, 3])` and a mass
of `[4, 1]`. Never write them again: add new ones beside them.
"""

import pathlib

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import torch

import implicit_ad as iad
from implicit_ad.adapters.tensorflow import KerasLayer
from implicit_ad.adapters.torch import TorchModule

FIXTURES = pathlib.Path(__file__).with_name("fixtures")
EXPECTED = np.exp([-2 / 4, -3 / 1])


class Decay(eqx.Module):
    k: jax.Array

    def __call__(self, t, y, args):
        return -self.k * y


class Model(eqx.Module):
    layer: iad.ODESolve

    def __init__(self, k=(0, 0), mass=(1, 1)):
        field, mass = Decay(jnp.array(k, jnp.float32)), jnp.array(mass, jnp.float32)
        self.layer = iad.ODESolve(field, mass=mass, solver=iad.Tsit5(1e-6))

    def __call__(self, batch):
        return jax.vmap(lambda y0: self.layer(y0, [0, 1])[-1])(batch)


def keras_model(model):
    return keras.Sequential([keras.Input((2,)), KerasLayer(model)])


def test_equinox_weights_open():
    model = eqx.tree_deserialise_leaves(FIXTURES / "layer.eqx", Model())
    np.testing.assert_allclose(
        model(jnp.ones((1, 2), jnp.float32))[0], EXPECTED, rtol=1e-4
    )


def test_a_torch_state_dict_opens():
    module = TorchModule(Model())
    module.load_state_dict(torch.load(FIXTURES / "layer.pt"))
    np.testing.assert_allclose(module(torch.ones(1, 2)).detach()[0], EXPECTED, rtol=1e-4)


def test_keras_weights_open():
    network = keras_model(Model())
    network.load_weights(FIXTURES / "layer.weights.h5")
    np.testing.assert_allclose(
        network(np.ones((1, 2), "float32"))[0], EXPECTED, rtol=1e-4
    )
