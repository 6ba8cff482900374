"""Gradients through convolutional solves, beside the same with XLA's own convolutions.

python benchmarks/convolutions.py
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from comparison import compare

import implicit_ad as iad

BATCH = 8
rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=shape).astype(np.float32)


def convolve(x, w):
    return jax.lax.conv(x, w, (1, 1), "SAME")


def group_norm(x):
    groups = jax.nn.standardize(x.reshape(len(x), 32, -1))
    return groups.reshape(x.shape)


def ode_block(kernels, x, exact):
    """That of torchdiffeq's MNIST example, where time is one more channel."""

    def field(t, y, kernels):
        for w in kernels:
            channels = jnp.full_like(y[:, :1], t), jax.nn.relu(group_norm(y))
            y = convolve(jnp.concatenate(channels, axis=1), w)
        return group_norm(y)

    solver = iad.Tsit5(dt=1 / 256) if exact else iad.Tsit5(1e-3, 1e-3)
    return iad.odeint(field, x, [0, 1], kernels, solver=solver).value[-1]


def equilibrium(w, x, exact):
    fn = lambda z, w: jnp.tanh(convolve(z, w) + x)
    solver = iad.Anderson(rtol=1e-6) if exact else None
    return iad.fixed_point(fn, jnp.zeros_like(x), w, solver=solver).value


def race(title, layer, weights, x):
    def gradient(exact=False):
        jax.clear_caches()
        loss = lambda weights, x: jnp.mean(layer(weights, x, exact) ** 2)
        compiled = jax.jit(jax.grad(loss)).lower(weights, x).compile()
        return lambda: compiled(weights, x)

    runs = {"ours": gradient()}
    with mock.patch("implicit_ad._compile.calls.has_convolution", return_value=False):
        runs["ours, native convolutions"] = gradient()
    shape = " × ".join(map(str, x.shape))
    compare(f"{title}, {shape}", runs, gradient(exact=True)(), rounds=3)


def main():
    kernels, w = normal(2, 64, 65, 3, 3) / 40, normal(16, 16, 3, 3) / 20
    race("A convolutional ODE block", ode_block, kernels, normal(BATCH, 64, 6, 6))
    race("A convolutional equilibrium", equilibrium, w, normal(BATCH, 16, 16, 16) / 2)


if __name__ == "__main__":
    main()
