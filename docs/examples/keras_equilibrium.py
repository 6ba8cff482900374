"""Train a Keras model whose middle layer is a root solve.

The layer returns the state z with z = tanh(W z + x). Keras trains W, and the dense layers
on either side, with gradients from the implicit function theorem.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np

import implicit_ad as iad
from implicit_ad.adapters.tensorflow import KerasLayer

WIDTH = 4


class Equilibrium(eqx.Module):
    weight: jax.Array

    def __call__(self, batch):
        # A norm below one makes the map a contraction, so that the root is unique.
        weight = self.weight / (1 + jnp.linalg.norm(self.weight))
        residual = lambda z, x: z - jnp.tanh(weight @ z + x)
        solve = lambda x: iad.root_find(residual, jnp.zeros_like(x), x).value
        return jax.vmap(solve)(batch)


def main():
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (256, 2)).astype(np.float32)
    y = np.sin(x[:, :1]) + 0.5 * np.tanh(x[:, 1:])

    start = rng.normal(0, 0.3, (WIDTH, WIDTH)).astype(np.float32)
    model = keras.Sequential(
        [
            keras.Input((2,)),
            keras.layers.Dense(WIDTH),
            KerasLayer(Equilibrium(jnp.asarray(start))),
            keras.layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "mse")
    losses = model.fit(x, y, batch_size=32, epochs=30, verbose=0).history["loss"]
    for epoch in (0, 9, 19, 29):
        print(f"epoch {epoch + 1:2}: loss {losses[epoch]:.5f}")
    assert losses[-1] < losses[0] / 10


if __name__ == "__main__":
    main()
