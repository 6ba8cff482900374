"""Roots without sparsity, value and gradient, beside Optimistix.

python benchmarks/roots.py [batch] [dense] [million]
"""

import sys

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
from comparison import compare

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)


def gradient(solve, x):
    """A call that gives the gradient of sum(y^2), having computed the value too."""
    both = jax.jit(jax.value_and_grad(lambda x: jnp.sum(solve(x) ** 2)))
    return lambda: both(x)[1]


def cubic_batch(count, n):
    """The equations y + y^3 / 2 + W y = p, and `count` values of p."""
    random = np.random.default_rng(0)
    w = jnp.asarray(0.3 * random.normal(size=(n, n)) / n**0.5)
    fn = lambda y, p: y + y**3 / 2 + w @ y - p
    return fn, jnp.asarray(random.normal(size=(count, n)))


def run_batch(count=10_000, sizes=(3, 8)):
    for n in sizes:
        fn, p = cubic_batch(count, n)
        runs = {}
        for name, library, solver in [
            ("ours", iad, iad.Robust(1e-10, 1e-10)),
            ("Optimistix Newton", optx, optx.Newton(1e-10, 1e-10)),
        ]:

            def solve(p, library=library, solver=solver, fn=fn):
                y0 = jnp.zeros_like(p)
                return library.root_find(fn, y0=y0, args=p, solver=solver).value

            runs[name] = gradient(jax.vmap(solve), p)
        y = jax.vmap(solve)(p)
        transposed = np.swapaxes(jax.vmap(jax.jacfwd(fn))(y, p), 1, 2)
        exact = np.linalg.solve(transposed, 2 * y[..., None])[..., 0]
        compare(f"{count:,} roots of {n} unknowns", runs, exact)


def run_dense(n=500):
    random = np.random.default_rng(0)
    w = jnp.asarray(0.9 * random.normal(size=(n, n)) / n**0.5)
    args, zero = (w, jnp.asarray(random.normal(size=n))), jnp.zeros(n)
    fn = lambda y, args: y - jnp.tanh(args[0] @ y + args[1])

    def optimistix(**linear):
        solver, adjoint = (
            optx.Newton(1e-9, 1e-9, **linear),
            optx.ImplicitAdjoint(**linear),
        )
        return lambda args: optx.root_find(fn, solver, zero, args, adjoint=adjoint).value

    runs = {
        "ours": gradient(lambda args: iad.root_find(fn, zero, args).value, args),
        "Optimistix Newton": gradient(optimistix(), args),
        "Optimistix Newton, GMRES": gradient(
            optimistix(linear_solver=lx.GMRES(1e-9, 1e-9)), args
        ),
    }
    y = np.asarray(optimistix()(args))
    slope = 1 - y**2
    in_p = slope * np.linalg.solve((np.eye(n) - slope[:, None] * w).T, 2 * y)
    compare(f"Dense root, {n} unknowns", runs, (np.outer(in_p, y), in_p))


if __name__ == "__main__":
    million = lambda: run_batch(1_000_000, [3])
    for name in sys.argv[1:] or ["batch", "dense"]:
        {"batch": run_batch, "dense": run_dense, "million": million}[name]()
