"""What controlling the gradient's error costs on a ReLU network's ODE, at 1e-3.

python benchmarks/relu.py
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from comparison import compare
from jax.flatten_util import ravel_pytree

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)


def main():
    """64 trajectories of 16 states, through two layers of 64."""
    network = eqx.nn.MLP(16, 16, 64, 2, key=jax.random.key(0))
    weights, rest = eqx.partition(network, eqx.is_array)
    x, unravel = ravel_pytree(jax.tree.map(lambda w: 2 * w, weights))
    y0 = jax.random.normal(jax.random.key(1), (64, 16))
    field = lambda t, y, weights: jax.vmap(eqx.combine(weights, rest))(y)

    def gradient(tolerance, error_control):
        options = {
            "solver": iad.Tsit5(tolerance, tolerance),
            "adjoint": iad.DiscreteAdjoint(error_control=error_control),
        }
        solve = lambda x: iad.odeint(field, y0, [0, 2], unravel(x), **options)
        fn = jax.jit(jax.value_and_grad(lambda x: jnp.mean(solve(x).value[-1] ** 2)))
        return lambda: fn(x)[1]

    runs = {"ours": gradient(1e-3, True), "ours, uncontrolled": gradient(1e-3, False)}
    compare("A ReLU network's ODE, 64 × 16", runs, gradient(1e-9, False)())


if __name__ == "__main__":
    main()
