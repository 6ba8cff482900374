"""What crossing between TensorFlow and JAX costs, beside native TensorFlow.

The function is sin(x) * sum(x^2) on 8 floats, forward and backward, so nearly all of the
time is overhead. Run: python benchmarks/tensorflow_overhead.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from summary import record
from timing import print_table, race

from implicit_ad.adapters.tensorflow import from_tf, to_tf

ROUNDS = 2000
X = np.linspace(0.1, 0.8, 8)

in_jax = lambda x: jnp.sin(x) * jnp.sum(x**2)
native = lambda x: tf.sin(x) * tf.reduce_sum(x**2)


def with_gradient(fn):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(fn(x))
        return loss, tape.gradient(loss, x)

    return step


def main():
    jax.config.update("jax_enable_x64", True)
    x, same = tf.constant(X), lambda fn: fn
    graph = lambda fn: tf.function(fn, autograph=False)
    compiled = lambda fn: tf.function(fn, autograph=False, jit_compile=True)
    outward = lambda stage, fn: (stage(with_gradient(fn)), x)
    inward = jax.jit(jax.value_and_grad(lambda x: from_tf(native)(x).sum()))
    cases = {
        "to_tf, eager": (same, outward(same, to_tf(in_jax))),
        "to_tf, tf.function": (graph, outward(graph, to_tf(in_jax))),
        "portable to_tf, jit_compile": (
            compiled,
            outward(compiled, to_tf(in_jax, portable=True)),
        ),
        "from_tf under jax.jit, beside eager": (same, (inward, X)),
    }
    rows = []
    for name, (stage, (step, argument)) in cases.items():
        peer = stage(with_gradient(native))
        runs = {"ours": lambda: step(argument), "native": lambda: peer(x)}  # noqa: B023
        ours, theirs = race(runs, ROUNDS).values()
        np.testing.assert_allclose(ours.result[1], theirs.result[1], rtol=1e-12)
        record(name, {"ours": ours, "native TensorFlow": theirs})
        rows.append(
            {
                "Call": name,
                "Ours (µs)": f"{ours.warm * 1e6:.0f}",
                "Native (µs)": f"{theirs.warm * 1e6:.0f}",
                "Ratio": f"{ours.warm / theirs.warm:.2f}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
