"""A stiff heat equation with a cubic sink, value and gradient, beside Diffrax.

python benchmarks/heat.py
"""

import diffrax
import jax
import jax.numpy as jnp
from comparison import compare, relative_error
from timing import race

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

END = 0.1


def field(t, u, k):
    """(k u')' - u^3 on the unit interval, with u = 0 at its ends."""
    return jnp.diff(k * jnp.diff(jnp.pad(u, 1))) * len(k) ** 2 - u**3


def gradient(solve, n):
    """A call that gives the gradient of mean(u^2) at the end in the diffusivity."""
    x = jnp.linspace(0, 1, n + 2)[1:-1]
    u0 = 2 * jnp.sin(jnp.pi * x) + jnp.sin(5 * jnp.pi * x)
    k = 1 + 0.5 * jnp.sin(2 * jnp.pi * jnp.linspace(0, 1, n + 1))
    both = jax.jit(jax.value_and_grad(lambda k: jnp.mean(solve(u0, k) ** 2)))
    return lambda: both(k)[1]


def ours(solver=None):
    ts = jnp.array([0, END])
    return lambda u0, k: iad.odeint(field, u0, ts, k, solver=solver).value[-1]


def with_diffrax(u0, k):
    controller = diffrax.PIDController(1e-6, 1e-8, pcoeff=0.3, icoeff=0.4)
    term, solver = diffrax.ODETerm(field), diffrax.Kvaerno5()
    solution = diffrax.diffeqsolve(
        term, solver, 0, END, None, u0, k, stepsize_controller=controller
    )
    return solution.ys[-1]


if __name__ == "__main__":
    tight = ours(iad.Rodas5P(1e-10, 1e-12))
    runs = {
        "ours": gradient(ours(), 1000),
        "Diffrax Kvaerno5": gradient(with_diffrax, 1000),
    }
    compare("Heat equation, 1,000 unknowns", runs, gradient(tight, 1000)(), rounds=1)
    sizes = race({"small": runs["ours"], "large": gradient(ours(), 10_000)}, rounds=5)
    error = relative_error(sizes["large"].result, gradient(tight, 10_000)())
    print(
        f"\nWith 10,000 unknowns: {1e3 * sizes['large'].warm:.0f} ms, which is "
        f"{sizes['large'].warm / sizes['small'].warm:.1f} times as long, "
        f"with a gradient error of {error:.0e}."
    )
