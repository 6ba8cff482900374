"""1,000 Robertson systems under vmap, value and gradient, beside tuned Diffrax.

Each member's rate constants are the usual ones times exp(0.3 * N(0, 1)). Each side runs
at its loosest tolerance whose gradient error, over the batch, is at most 1e-6.
An argument gives another number of systems.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from comparison import compare
from stiff import PROBLEMS, diffrax_loss, loosest, our_loss


def batched(loss, logs):
    total = lambda logs, rtol: jax.vmap(loss, (0, None))(logs, rtol).sum()
    fn = jax.jit(jax.value_and_grad(total))
    return lambda rtol: lambda: fn(logs, jnp.asarray(rtol))


def main(count: int = 1000) -> None:
    jax.config.update("jax_enable_x64", True)
    problem = PROBLEMS["ROBER"]
    noise = np.random.default_rng(0).normal(0, 0.3, (count, 3))
    logs = np.log(problem.parameters) + noise
    ours, theirs = (batched(make(problem), logs) for make in (our_loss, diffrax_loss))
    reference = np.asarray(ours(1e-10)()[1])
    runs = {"ours": ours, "Diffrax Kvaerno5": theirs}
    runs = {name: at(loosest(at, reference)[0]) for name, at in runs.items()}
    jax.clear_caches()
    gradients = {name: lambda run=run: run()[1] for name, run in runs.items()}
    compare(f"{count:,} ROBER systems", gradients, reference, rounds=5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
