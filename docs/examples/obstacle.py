"""Which parts of an obstacle hold up a membrane?

A loaded membrane, fixed at its edge, rests on two bumps. One gradient gives the change in
its mean height for a change in the obstacle at each point. Only the rim of the contact
lifts more than the membrane directly above it.

    python obstacle.py [PLOT.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

SIZE, LOAD = 64, 4.0
X, Y = np.meshgrid(*[np.linspace(0, 1, SIZE + 2)[1:-1]] * 2)


def forces(u, load):
    """What the obstacle has to bear: the load, less the pull of the membrane."""
    p = jnp.pad(u, 1)
    neighbours = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]
    return load + (4 * u - neighbours) * (SIZE + 1) ** 2


def mean_height(obstacle):
    u = iad.complementarity(
        forces, jnp.zeros_like(X), LOAD, bounds=(obstacle, None)
    ).value
    return u.mean(), u


def draw(panels, contact, path):
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
    for ax, (title, field) in zip(axes, panels.items(), strict=True):
        figure.colorbar(ax.imshow(field, origin="lower", extent=(0, 1, 0, 1)))
        ax.set(title=title, xlabel="x", ylabel="y")
    axes[1].contour(X, Y, contact, [0.5], colors="white", linewidths=0.8)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    bump = lambda x, y, top: top - 3 * ((X - x) ** 2 + (Y - y) ** 2)
    obstacle = np.maximum(bump(0.35, 0.4, 0.15), bump(0.7, 0.7, 0.05))
    both = jax.jit(jax.value_and_grad(mean_height, has_aux=True))
    (height, u), sensitivity = both(obstacle)
    difference = (both(obstacle + 1e-6)[0][0] - height) / 1e-6
    print(f"In contact: {np.mean(u == obstacle):.1%} of the membrane")
    print(f"Lifting the whole obstacle, by the gradient: {sensitivity.sum():.5f}")
    print(f"Lifting the whole obstacle, by a difference: {difference:.5f}")
    if len(sys.argv) > 1:
        panels = {"Obstacle": obstacle.clip(-0.2), "Membrane, and its contact": u}
        draw(panels | {"Sensitivity": sensitivity}, u == obstacle, sys.argv[1])
