"""Each linear solver's time either side of the sizes at which the default changes.

python benchmarks/thresholds.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from pde import bratu
from roots import cubic_batch, gradient
from timing import print_table, race

import implicit_ad as iad
from implicit_ad._linear.dense import DenseLU, Elimination


def batch(n, solver):
    fn, p = cubic_batch(2000, n)
    return jax.vmap(lambda p: iad.root_find(fn, 0 * p, p, solver=solver).value), p


def coupled(n, solver):
    fn, (p,) = cubic_batch(1, n)
    return lambda p: iad.root_find(fn, 0 * p, p, solver=solver).value, p


def stencil(n, solver):
    lam = jnp.full((round(n**0.5),) * 2, 5.0)
    return lambda lam: iad.root_find(bratu, 0 * lam, lam, solver=solver).value, lam


CONTESTS = [
    (batch, (8, 16), {"tiny": Elimination(), "dense": DenseLU()}),
    (coupled, (128, 256, 512), {"dense": DenseLU(), "krylov": iad.Krylov()}),
    (stencil, (144, 256, 576), {"dense": DenseLU(), "sparse": iad.SparseLU()}),
]


def contest(problem, n, solvers):
    runs = {
        k: gradient(*problem(n, iad.Newton(linear_solver=v))) for k, v in solvers.items()
    }
    timings = race(runs)
    np.testing.assert_allclose(*(t.result for t in timings.values()), atol=1e-7)
    times = ", ".join(f"{name} {1e3 * t.warm:.2f} ms" for name, t in timings.items())
    return {"problem": problem.__name__, "unknowns": str(n), "value and gradient": times}


if __name__ == "__main__":
    print_table([contest(f, n, solvers) for f, sizes, solvers in CONTESTS for n in sizes])
