"""The peak memory of a gradient through 100,000 Tsit5 steps of 10,000 unknowns."""

import jax
import jax.numpy as jnp
from comparison import peak_gigabytes, relative_error
from timing import once, print_table

import implicit_ad as iad


def total(k):
    options = {"solver": iad.Tsit5(dt=1e-5), "max_steps": 100_000}
    sol = iad.odeint(lambda t, y, k: -k * y, jnp.ones_like(k), [0, 1], k, **options)
    return sol.value[-1].sum()


def main():
    jax.config.update("jax_enable_x64", True)
    k = jnp.linspace(0.5, 2, 10_000)
    seconds, gradient = once(lambda: jax.jit(jax.grad(total))(k))
    row = {
        "peak memory of the process": f"{peak_gigabytes():.2f} GB",
        "time": f"{seconds:.0f} s",
        "gradient error": f"{relative_error(gradient, -jnp.exp(-k)):.0e}",
    }
    print_table([row])


if __name__ == "__main__":
    main()
