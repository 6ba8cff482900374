"""Bratu's equation with no settings, value and gradient, beside a Newton loop on PyAMG.

python benchmarks/multigrid.py POINTS DIMENSIONS
"""

import functools
import sys

import jax.numpy as jnp
import numpy as np
import pyamg
import scipy.sparse
import scipy.sparse.linalg
from comparison import compare, peak_gigabytes
from pde import gradient
from timing import once

import implicit_ad as iad


def bratu(u, lam):
    p, inside = jnp.pad(u, 1), [slice(1, -1)] * u.ndim
    along = lambda axis, part: p[(*inside[:axis], part, *inside[axis + 1 :])]
    sides = slice(2, None), slice(-2)
    neighbours = sum(along(axis, part) for axis in range(u.ndim) for part in sides)
    return (2 * u.ndim * u - neighbours) * (len(u) + 1) ** 2 - lam * jnp.exp(u)


def with_pyamg(laplace, rtol):
    """Inexact Newton steps and the adjoint, all on the first Jacobian's hierarchy."""
    u = np.zeros(laplace.shape[0])
    jacobian = lambda u: laplace - scipy.sparse.diags_array(5 * np.exp(u))
    cycle = pyamg.ruge_stuben_solver(jacobian(u).tocsr()).aspreconditioner()
    solve = lambda b, rtol: scipy.sparse.linalg.cg(jacobian(u), b, rtol=rtol, M=cycle)[0]
    start = np.linalg.norm(value := laplace @ u - 5 * np.exp(u))
    while (left := np.linalg.norm(value) / start) > rtol:
        u -= solve(value, max(min(left, 0.01), 0.1 * rtol / left))
        value = laplace @ u - 5 * np.exp(u)
    return solve(2 * u / len(u), rtol) * np.exp(u)


def main(m, dimensions):
    shape = (m,) * dimensions
    lam, zero = jnp.full(shape, 5.0), jnp.zeros(shape)
    ours = gradient(lambda lam: iad.root_find(bratu, zero, lam).value, lam)
    first, _ = once(ours)
    print(f"Our first call took {first:.1f} s, and peaked at {peak_gigabytes():.2f} GB.")
    laplace = pyamg.gallery.poisson(shape, format="csr") * (m + 1) ** 2
    peer = functools.partial(with_pyamg, scipy.sparse.csr_array(laplace))
    runs = {"ours": lambda: ours().ravel(), "Newton on PyAMG": lambda: peer(1e-8)}
    title = f"Bratu, {m:,}{'²³'[dimensions - 2]}"
    compare(title, runs, peer(3e-10), rounds=2)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
