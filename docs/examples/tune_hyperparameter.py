"""Tune the strength of a regulariser by differentiating through the training.

A logistic regression is trained with `minimise`. Its loss on held-out data is a function
of the penalty, and an outer `minimise` finds the best penalty from the derivatives of
that function. A search over a grid, which needs none, confirms the answer.
"""

import jax
import jax.numpy as jnp
import numpy as np

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

FEATURES = 30


def make_data(random, truth, count):
    x = random.normal(size=(count, FEATURES))
    return x, np.sign(x @ truth + random.logistic(size=count))


def logistic_loss(weights, data):
    x, labels = data
    return jnp.mean(jax.nn.softplus(-labels * (x @ weights)))


def main():
    random = np.random.default_rng(0)
    truth = 0.5 * random.normal(size=FEATURES)
    training, held_out = make_data(random, truth, 100), make_data(random, truth, 500)

    def training_loss(weights, log_penalty):
        penalty = jnp.exp(log_penalty) * jnp.sum(weights**2) / 2
        return logistic_loss(weights, training) + penalty

    def held_out_loss(log_penalty, _=None):
        weights = iad.minimise(training_loss, np.zeros(FEATURES), log_penalty).value
        return logistic_loss(weights, held_out)

    start = np.log(1e-3)
    best = iad.minimise(held_out_loss, start, bounds=(np.log(1e-6), np.log(1e2)))
    grid = np.linspace(np.log(1e-4), 0, 201)
    losses = jax.vmap(held_out_loss)(np.append(grid, [start, best.value]))
    on_grid = np.argmin(losses[:-2])

    report = lambda name, log_penalty, loss: print(
        f"{name:<22} penalty {np.exp(log_penalty):.4f}, held-out loss {loss:.5f}"
    )
    report("At the start:", start, losses[-2])
    report(f"After {best.stats['steps']} steps:", best.value, losses[-1])
    report(f"Best of {grid.size} on a grid:", grid[on_grid], losses[on_grid])


if __name__ == "__main__":
    main()
