"""1,000 Robertson systems under vmap, value and gradient, beside tuned Diffrax.

Each member's rate constants are the usual ones times exp(0.3 * N(0, 1)). Each side runs
at its loosest tolerance whose gradient error, over the batch, is at most 1e-6.
"""

import jax
import jax.numpy as jnp
import numpy as np
from comparison import compare
from stiff import PROBLEMS, diffrax_loss, loosest, our_loss


def batched(loss, logs):
    total = lambda logs, rtol: jax.vmap(loss, (0, None))(logs, rtol).sum()
    fn = jax.jit(jax.value_and_grad(total))
    return lambda rtol: lambda: fn(logs, jnp.asarray(rtol))


def main():
    jax.config.update("jax_enable_x64", True)
    problem = PROBLEMS["ROBER"]
    logs = np.log(problem.parameters) + np.random.default_rng(0).normal(0, 0.3, (1000, 3))
    ours, theirs = (batched(make(problem), logs) for make in (our_loss, diffrax_loss))
    reference = np.asarray(ours(1e-10)()[1])
    runs = {"ours": ours, "Diffrax Kvaerno5": theirs}
    runs = {name: at(loosest(at, reference)[0]) for name, at in runs.items()}
    jax.clear_caches()
    gradients = {name: lambda run=run: run()[1] for name, run in runs.items()}
    compare("1,000 ROBER systems", gradients, reference, rounds=5)


if __name__ == "__main__":
    main()
