"""A neural ODE's value and gradient in float32, beside Diffrax.

    python benchmarks/neural_ode.py [small] [large]

Both sides use Tsit5, each at its loosest tolerance whose gradient error is at most 1e-3.
Each has its own default precision of products, which on a GPU is lower for Diffrax.
"""

import sys
from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from comparison import compare, relative_error

import implicit_ad as iad

# The number of trajectories, of states in each, and of hidden units.
SIZES = {"small": (64, 16, 64), "large": (4096, 128, 1024)}
TOLERANCES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5)
MAX_ERROR = 1e-3


def field(t: jax.Array, y: jax.Array, weights: list[jax.Array]) -> jax.Array:
    return jnp.tanh(y @ weights[0]) @ weights[1]


def ours(weights: list[jax.Array], y0: jax.Array, rtol: jax.Array) -> jax.Array:
    sol = iad.odeint(field, y0, [0, 2], weights, solver=iad.Tsit5(rtol, rtol))
    return jnp.mean(sol.value[-1] ** 2)


def theirs(weights: list[jax.Array], y0: jax.Array, rtol: jax.Array) -> jax.Array:
    problem = diffrax.ODETerm(field), diffrax.Tsit5(), 0, 2, None, y0, weights
    controller = diffrax.PIDController(rtol, rtol)
    return jnp.mean(diffrax.diffeqsolve(*problem, stepsize_controller=controller).ys ** 2)


def race(count: int, states: int, width: int) -> None:
    random = np.random.default_rng(0)
    shapes = (states, width), (width, states)
    weights = [2 * random.normal(size=shape) / shape[0] ** 0.5 for shape in shapes]
    y0 = random.normal(size=(count, states))
    with jax.enable_x64(True):
        exact = jax.device_get(jax.jit(jax.grad(theirs))(weights, y0, 1e-9))
    point = jax.tree.map(jnp.float32, (weights, y0))

    def loosest(loss: Callable) -> Callable:
        both = jax.jit(jax.value_and_grad(loss))
        for tolerance in map(jnp.float32, TOLERANCES):
            run = lambda rtol=tolerance: both(*point, rtol)[1]
            if relative_error(jax.device_get(run()), exact) <= MAX_ERROR:
                break
        print(f"{loss.__name__}: tolerance {tolerance:.0e}")
        return run

    runs = {"ours": loosest(ours), "Diffrax Tsit5": loosest(theirs)}
    jax.clear_caches()
    compare(f"Neural ODE, {count:,} × {states}, {width:,} hidden", runs, exact, rounds=7)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["small"]:
        race(*SIZES[name])
