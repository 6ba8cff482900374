"""Steady PDEs on a grid, value and gradient, beside Optimistix and a SciPy loop.

python benchmarks/pde.py [bratu] [contrast]
"""

import sys

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import scipy.sparse
import scipy.sparse.linalg
from comparison import compare, peak_gigabytes
from timing import once

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)


def bratu(u, lam):
    """-Laplace(u) - lam * exp(u) on the unit square, with u = 0 on its edge."""
    p = jnp.pad(u, 1)
    neighbours = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]
    return (4 * u - neighbours) * (len(u) + 1) ** 2 - lam * jnp.exp(u)


def gradient(solve, x):
    """A call that gives the gradient of mean(u^2), having computed the value too."""
    both = jax.jit(jax.value_and_grad(lambda x: jnp.mean(solve(x) ** 2)))
    return lambda: both(x)[1]


def newton_with_scipy(residual, jacobian, n, **options):
    """The root, by a factorisation for each step, and the adjoint of mean(u^2)."""
    factorise = lambda u: scipy.sparse.linalg.splu(jacobian(u).tocsc(), **options)
    u = np.zeros(n)
    for _ in range(100):
        value = residual(u)
        step, length = factorise(u).solve(value), 1.0
        if np.abs(step).max() < 1e-9 * np.abs(u).max():
            u = u - step
            return u, factorise(u).solve(2 * u / n, "T")
        size = np.linalg.norm(value)
        while np.linalg.norm(residual(u - length * step)) > size and length > 1e-6:
            length /= 2
        u = u - length * step
    raise RuntimeError("The SciPy loop did not converge.")


def differences(m):
    """The differences across the faces of an m by m grid, along each axis."""
    d = scipy.sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(m + 1, m)) * (m + 1)
    eye = scipy.sparse.eye_array(m)
    return scipy.sparse.kron(d, eye).tocsr(), scipy.sparse.kron(eye, d).tocsr()


def run_bratu(m=256):
    lam, zero = jnp.full((m, m), 5.0), jnp.zeros((m, m))
    ours = gradient(lambda lam: iad.root_find(bratu, zero, lam).value, lam)
    once(ours)
    print(f"Our first call peaked at {peak_gigabytes():.2f} GB.")
    jax.clear_caches()

    def with_cg(rtol):
        cg, tags = lx.CG(rtol, rtol), frozenset([lx.positive_semidefinite_tag])
        options = {"adjoint": optx.ImplicitAdjoint(cg), "tags": tags}
        solver = optx.Newton(1e-6, 1e-6, linear_solver=cg)
        return lambda lam: optx.root_find(bratu, solver, zero, lam, **options).value

    dx, dy = differences(m)
    laplace = dx.T @ dx + dy.T @ dy
    u, adjoint = newton_with_scipy(
        lambda u: laplace @ u - 5 * np.exp(u),
        lambda u: laplace - scipy.sparse.diags_array(5 * np.exp(u)),
        m * m,
    )
    peers = {f"Optimistix, CG to {t}": gradient(with_cg(t), lam) for t in (1e-6, 1e-10)}
    exact = (adjoint * np.exp(u)).reshape(m, m)
    compare(f"Bratu, {m}²", {"ours": ours, **peers}, exact, rounds=5)


def conductances(log_k, m):
    """The harmonic mean of k on each face, for k that is constant on blocks."""
    block = np.arange(m) * len(log_k) // m
    k = jnp.pad(jnp.exp(log_k)[block][:, block], 1, mode="edge")
    mean = lambda a, b: 2 * a * b / (a + b)
    return mean(k[1:, 1:-1], k[:-1, 1:-1]), mean(k[1:-1, 1:], k[1:-1, :-1])


def diffusion(u, faces):
    """-div(k grad u) + u^3 - 10."""
    p = jnp.pad(u, 1)
    across = jnp.diff(faces[0] * jnp.diff(p[:, 1:-1], axis=0), axis=0)
    along = jnp.diff(faces[1] * jnp.diff(p[1:-1], axis=1), axis=1)
    return -(across + along) * (len(u) + 1) ** 2 + u**3 - 10


def run_contrast(m=128):
    log_k = jnp.asarray(np.random.default_rng(0).uniform(-7, 7, (10, 10)))
    faces = jax.jit(lambda log_k: conductances(log_k, m))
    residual = lambda u, log_k: diffusion(u, faces(log_k))
    pull_back = jax.jit(lambda u, w: jax.vjp(lambda x: residual(u, x), log_k)[1](w)[0])
    dx, dy = differences(m)

    def with_scipy(**options):
        kx, ky = (scipy.sparse.diags_array(np.ravel(k)) for k in faces(log_k))
        stiffness = dx.T @ kx @ dx + dy.T @ ky @ dy
        u, adjoint = newton_with_scipy(
            lambda u: stiffness @ u + u**3 - 10,
            lambda u: stiffness + scipy.sparse.diags_array(3 * u**2),
            m * m,
            **options,
        )
        return pull_back(u.reshape(m, m), -adjoint.reshape(m, m))

    solve = lambda log_k: iad.root_find(diffusion, jnp.zeros((m, m)), faces(log_k)).value
    runs = {
        "ours": gradient(solve, log_k),
        "SciPy Newton": with_scipy,
        "SciPy Newton, MMD order": lambda: with_scipy(permc_spec="MMD_AT_PLUS_A"),
    }
    compare(f"High-contrast diffusion, {m}²", runs, with_scipy(), rounds=5)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["bratu", "contrast"]:
        {"bratu": run_bratu, "contrast": run_contrast}[name]()
