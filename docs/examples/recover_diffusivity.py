"""Recover a diffusivity field from noisy observations of a nonlinear PDE.

The state solves -div(k grad u) + u^3 = source on the unit square, on a 128 by 128 grid.
Two experiments with different sources are observed at every fourth point, with noise,
and L-BFGS fits log k to them. Each gradient goes through `root_find` with its defaults.

python docs/examples/recover_diffusivity.py [picture.png]  (the plot extra)
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

N, STRIDE, NOISE = 128, 4, 0.002
axis = np.linspace(0, 1, N + 2)[1:-1]
X, Y = np.meshgrid(axis, axis)
SOURCES = np.stack([np.full((N, N), 20.0), 80 * np.sin(2 * np.pi * (X + Y))])


def residual(u, args):
    log_k, source = args
    u_all, log_k = jnp.pad(u, 1), jnp.pad(log_k, 1, mode="edge")
    down = jnp.exp((log_k[1:] + log_k[:-1]) / 2) * jnp.diff(u_all, axis=0)
    across = jnp.exp((log_k[:, 1:] + log_k[:, :-1]) / 2) * jnp.diff(u_all, axis=1)
    divergence = jnp.diff(down, axis=0)[:, 1:-1] + jnp.diff(across, axis=1)[1:-1]
    return -divergence * (N + 1) ** 2 + u**3 - source


def states(log_k, guesses):
    solve = lambda guess, source: iad.root_find(residual, guess, (log_k, source))
    return jax.vmap(solve)(guesses, SOURCES)


def observe(u):
    return u[:, STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE]


def smooth_field(weights):
    """A sum of cosines, in which rough ones cost more weight: the prior on log k."""
    waves = np.arange(len(weights))
    cosines = np.cos(np.pi * np.outer(axis, waves))
    damping = 1 / (3 + np.hypot(*np.meshgrid(waves, waves)))
    return cosines @ (damping * weights) @ cosines.T


def loss(weights, guesses, data):
    sol = states(smooth_field(weights), guesses)
    misfit = jnp.mean((observe(sol.value) - data) ** 2) / NOISE**2
    return 1e-3 * (misfit + 25 * jnp.sum(weights**2) / data.size), sol


def fit(data, waves=14, iterations=60):
    both = jax.jit(jax.value_and_grad(loss, has_aux=True))
    guesses = jnp.zeros_like(SOURCES)

    def objective(weights):
        nonlocal guesses
        (value, sol), gradient = both(weights.reshape(waves, -1), guesses, data)
        guesses = sol.value  # The next solve starts from this one.
        return float(value), np.ravel(gradient)

    options = {"maxiter": iterations, "maxcor": 30}
    found = scipy.optimize.minimize(
        objective, np.zeros(waves**2), jac=True, method="L-BFGS-B", options=options
    )
    return smooth_field(found.x.reshape(waves, -1)), guesses


def draw(truth, data, found, path):
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
    limits = {"cmap": "RdBu_r", "vmin": -1.2, "vmax": 1.2}
    panels = [
        ("True log k", truth, limits),
        ("Observed u (first experiment)", data[0], {}),
        ("Recovered log k", found, limits),
    ]
    for ax, (title, field, style) in zip(axes, panels, strict=True):
        figure.colorbar(ax.imshow(field, origin="lower", extent=(0, 1, 0, 1), **style))
        ax.set(title=title, xlabel="x", ylabel="y")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    bump = lambda x, y, width: np.exp(-((X - x) ** 2 + (Y - y) ** 2) / (2 * width**2))
    truth = (
        1.2 * bump(0.3, 0.65, 0.12) - bump(0.7, 0.3, 0.1) + 0.6 * bump(0.75, 0.78, 0.08)
    )
    exact = states(truth, jnp.zeros_like(SOURCES))
    clean = observe(exact.value)
    data = clean + NOISE * np.random.default_rng(0).normal(size=clean.shape)

    found, u = fit(data)
    print("Linear solver:", exact.stats["linear_solver"])
    print(f"Misfit over noise: {np.std(observe(u) - data) / NOISE:.2f}")
    print(f"Error in log k: {np.linalg.norm(found - truth) / np.linalg.norm(truth):.1%}")
    if len(sys.argv) > 1:
        draw(truth, data, found, sys.argv[1])
