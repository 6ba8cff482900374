import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import implicit_ad as iad
from implicit_ad.adapters.tensorflow import KerasLayer
from tests.adapters.tensorflow.tapes import f64

Y = np.linspace(-1, 1, 20)[:, None] * np.array([1.0, 0.5])
X = Y**3 + np.array([2.0, 3.0]) * Y


class Spring(eqx.Module):
    """The displacements under a batch of loads."""

    stiffness: jax.Array
    order: jax.Array = eqx.field(default_factory=lambda: jnp.arange(2))

    def __call__(self, loads):
        fn = lambda y, load: y**3 + self.stiffness[self.order] * y - load
        solve = lambda load: (
            iad.root_find(fn, jnp.zeros(2), load, solver=iad.Newton()).value
        )
        return jax.vmap(solve)(loads)


def model_of(stiffness, **options):
    layer = KerasLayer(Spring(jnp.array(stiffness)), **options)
    return keras.Sequential([keras.Input((2,), dtype="float64"), layer])


@pytest.mark.parametrize("portable", [False, True])
def test_fit_finds_the_weights_through_a_solve(portable):
    model = model_of([1.5, 2.5], portable=portable)
    assert model.output_shape == (None, 2)
    model.compile(keras.optimizers.SGD(30.0), "mse", jit_compile=portable)
    model.fit(X, Y, batch_size=8, epochs=40, shuffle=False, verbose=0)
    assert_allclose(model.get_weights()[0], [2.0, 3.0], rtol=1e-2)


@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras"])
def test_weights_save_and_load(tmp_path, name):
    linear = lambda seed: KerasLayer(eqx.nn.Linear(2, 2, key=jax.random.key(seed)))
    trained, fresh = (
        keras.Sequential([keras.Input(batch_shape=(2,), dtype="float64"), linear(seed)])
        for seed in (0, 1)
    )
    save = trained.save if name.endswith(".keras") else trained.save_weights
    save(tmp_path / name)
    fresh.load_weights(tmp_path / name)
    module = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    assert_allclose(fresh(X[0]), module(X[0]), rtol=1e-14)


@pytest.mark.parametrize("saved", [{}, {"source": "another process's"}])
def test_loading_a_whole_model_says_what_to_do(saved):
    with pytest.raises(ValueError, match="load_weights"):
        KerasLayer.from_config({"name": "layer", "trainable": True, **saved})


class Scale(eqx.Module):
    factor: jax.Array

    def __call__(self, x, power=1):
        return self.factor * x**power


@pytest.mark.parametrize("extra", [(), (3,)])
def test_clones_and_copies_have_weights_of_their_own(extra):
    layer = KerasLayer(Scale(jnp.array(2.0)), portable=True, trainable=False)
    inputs = keras.Input((2,), dtype="float64")
    model = keras.Model(inputs, layer(inputs, *extra))
    layer.set_weights([np.array(5.0)])
    cloned, copied = keras.models.clone_model(model), copy.deepcopy(model)
    alone = copy.deepcopy(layer)
    layer.set_weights([np.array(7.0)])
    unit = Scale(1.0)(Y, *extra)
    assert_allclose([cloned(Y), copied(Y)], [2 * unit, 5 * unit])
    assert_allclose(alone(Y, *extra), 5 * unit)
    assert alone.supports_jit and not alone.trainable


def test_a_portable_model_exports(tmp_path):
    model = model_of([2.0, 3.0], portable=True)
    model.export(tmp_path / "model", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "model")
    assert_allclose(loaded.serve(X), Y)


def test_only_floating_arrays_of_the_function_are_trainable():
    class Decay(eqx.Module):
        rate: jax.Array
        count: jax.Array

        def __call__(self, t, y, args):
            return -self.rate * y

    field = Decay(jnp.array(2.0), jnp.array(1))
    layer = KerasLayer(iad.ODESolve(field, mass=jnp.array([[2.0]])))
    assert [weight.name for weight in layer.trainable_weights] == ["field.rate"]
    assert {weight.name for weight in layer.non_trainable_weights} == {
        "field.count",
        "mass",
    }
    with tf.GradientTape() as tape:
        final = layer(f64([1.0]), f64([0.0, 1.0]), None)[-1]
    (gradient,) = tape.gradient(final, layer.trainable_weights)
    assert_allclose(gradient, -np.exp(-1) / 2, rtol=1e-5)


def test_a_layer_takes_numbers_and_has_solve():
    layer = KerasLayer(iad.RootFind(lambda x, p: x**3 + x - p))
    assert_allclose(layer(1.0, f64(10.0)), 2.0)
    assert layer.solve(1.0, f64(10.0)).ok


def test_a_keras_layer_is_not_an_equinox_module():
    with pytest.raises(TypeError, match="Equinox module"):
        KerasLayer(keras.layers.Dense(1))
