"""Time and peak memory of a value and gradient, at 1, 10 and 100 times the size.

python benchmarks/growth.py [batch] [pde] [steps] [fixed_point]

Each measurement has a process of its own, so that its peak memory is its own.
"""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
from comparison import peak_gigabytes
from pde import bratu
from roots import cubic_batch
from timing import print_table, race

import implicit_ad as iad


def batch(count):
    fn, p = cubic_batch(count, 3)
    return jax.vmap(lambda p: iad.root_find(fn, jnp.zeros(3), p)), p


def pde(unknowns):
    lam = jnp.full((round(unknowns**0.5),) * 2, 5.0)
    return lambda lam: iad.root_find(bratu, jnp.zeros_like(lam), lam), lam


def steps(count):
    field = lambda t, y, k: jnp.sin(t) - k * y - y**3
    options = {"solver": iad.Rodas5P(dt=10 / count), "max_steps": count + 1}
    solve = lambda k: iad.odeint(field, jnp.ones(16), [0, 10], k, **options)
    return solve, jnp.geomspace(1, 1000, 16)


def fixed_point(unknowns):
    fn = lambda y, p: jnp.tanh(0.6 * jnp.roll(y, 1) + 0.3 * jnp.roll(y, -2) + p)
    p = 0.1 * jax.random.normal(jax.random.key(0), (unknowns,))
    return lambda p: iad.fixed_point(fn, jnp.zeros_like(p), p), p


SMALLEST = {"batch": 10_000, "pde": 10_000, "steps": 1000, "fixed_point": 10_000}


def measure(name, size):
    solve, x = globals()[name](size)

    def loss(x):
        sol = solve(x)
        return jnp.mean(sol.value**2), sol.stats["linear_solver"]

    gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))
    timing = race({name: lambda: gradient(x)}, rounds=1 if size > 10**5 else 3)[name]
    return {
        "problem": name,
        "size": f"{size:,}",
        "linear solver": timing.result[0][1],
        "warm": f"{timing.warm:.3f} s",
        "first call": f"{timing.first:.1f} s",
        "peak memory": f"{peak_gigabytes():.2f} GB",
    }


def in_own_process(name, size):
    command = [sys.executable, __file__, "--one", name, str(size)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2], int(sys.argv[3]))))
    else:
        names, factors = sys.argv[1:] or SMALLEST, (1, 10, 100)
        print_table([in_own_process(n, SMALLEST[n] * k) for n in names for k in factors])
