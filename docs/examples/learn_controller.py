"""Learn a controller's cost from its plans, through its constrained optimum.

A cart is steered to rest, with limits on its force and its speed. The demonstrations are
simulated, with a little noise. A fit recovers the weights of their cost.

    python learn_controller.py [PLOT.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

STEPS, DT, MAX_FORCE, MAX_SPEED = 20, 0.25, 1.0, 1.2
STARTS = np.array([[4.0, 0.0], [-2.0, 0.5], [1.0, 1.0], [0.5, -0.5]])


def states(forces, start):
    speeds = start[1] + DT * jnp.cumsum(forces)
    return start[0] + DT * jnp.cumsum(speeds), speeds


def plan(log_weights, start):
    def cost(forces, start):
        squares = jnp.array([x @ x for x in states(forces, start)])
        return jnp.exp(log_weights) @ squares + forces @ forces

    def too_fast(forces, start):
        speeds = states(forces, start)[1]
        return speeds - MAX_SPEED, -speeds - MAX_SPEED

    limits = {"inequalities": too_fast, "bounds": (-MAX_FORCE, MAX_FORCE)}
    return iad.minimise(cost, jnp.zeros(STEPS), start, **limits).value


def plans(log_weights):
    return jax.vmap(plan, (None, 0))(log_weights, STARTS)


def draw(shown, path):
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.3), layout="constrained")
    t = DT * np.arange(STEPS)
    for (label, forces), style in zip(shown.items(), ("k.", "C1--", "C0-"), strict=True):
        axes[0].plot(t, forces[0], style, label=label)
        axes[1].plot(t + DT, states(forces[0], STARTS[0])[1], style)
    for ax, name, limit in zip(
        axes, ("force", "speed"), (MAX_FORCE, MAX_SPEED), strict=True
    ):
        ax.axhline(-limit, color="grey", linewidth=0.5)
        ax.set(xlabel="time", ylabel=name)
    axes[0].legend()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    truth, guess = np.log([3.0, 0.5]), np.log([0.1, 2.0])
    shown = plans(truth) + 0.002 * np.random.default_rng(0).normal(
        size=(len(STARTS), STEPS)
    )
    fit = iad.least_squares(lambda w, shown: plans(w) - shown, guess, shown)
    for name, true, found in zip(("position", "speed"), truth, fit.value, strict=True):
        print(
            f"Weight of the {name}: true {np.exp(true):.3f}, learnt {np.exp(found):.3f}"
        )
    if len(sys.argv) > 1:
        draw(
            {"shown": shown, "before": plans(guess), "learnt": plans(fit.value)},
            sys.argv[1],
        )
