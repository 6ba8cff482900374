"""Fit an enzyme's constants through a DAE, in which binding is at equilibrium."""

import jax
import jax.numpy as jnp
import numpy as np

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

ENZYME = 0.5
TIMES = jnp.linspace(0, 8, 17)
# The state is the free substrate and the complex. Only their sum has a rate, so the mass
# matrix is singular and not diagonal.
MASS = np.array([[1.0, 1.0], [0.0, 0.0]])


def field(t, y, constants):
    (substrate, bound), (turnover, dissociation) = y, constants
    equilibrium = substrate * (ENZYME - bound) - dissociation * bound
    return jnp.stack([-turnover * bound, equilibrium])


def free_substrate(constants):
    # Nothing is bound yet, which is inconsistent: the solve finds the equilibrium first.
    return iad.odeint(field, jnp.array([3.0, 0.0]), TIMES, constants, mass=MASS).value[
        :, 0
    ]


def main():
    truth = jnp.array([1.3, 0.8])
    measured = free_substrate(truth) + np.random.default_rng(0).normal(
        0, 0.005, len(TIMES)
    )
    misfit = lambda logs, _: free_substrate(jnp.exp(logs)) - measured
    fitted = jnp.exp(iad.least_squares(misfit, jnp.zeros(2)).value)
    for name, true, found in zip(
        ("turnover", "dissociation"), truth, fitted, strict=True
    ):
        print(f"{name}: fitted {found:.3f}, true {true:.3f}")


if __name__ == "__main__":
    main()
