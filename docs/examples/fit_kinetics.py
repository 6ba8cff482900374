"""Fit five rate constants to measurements, and find how far each can be trusted.

The fit is a least-squares solve through a stiff ODE solve.

The thermal isomerisation of alpha-pinene was measured by Fuguitt & Hawkins (1947). It is
problem 8 of Dolan, More & Munson, Benchmarking Optimization Software with COPS 3.0
(2004).
"""

import jax
import jax.numpy as jnp

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

TIMES = jnp.array([1230.0, 3060, 4920, 7800, 10680, 15030, 22620, 36420])
# Percentages of alpha-pinene, dipentene, allo-ocimene, pyronene and the dimer.
START = jnp.array([100.0, 0, 0, 0, 0])
MEASURED = jnp.array(
    [
        [88.35, 7.3, 2.3, 0.4, 1.75],
        [76.4, 15.6, 4.5, 0.7, 2.8],
        [65.1, 23.1, 5.3, 1.1, 5.8],
        [50.4, 32.9, 6.0, 1.5, 9.3],
        [37.5, 42.7, 6.0, 1.9, 12.0],
        [25.9, 49.1, 5.9, 2.2, 17.0],
        [14.0, 57.4, 5.1, 2.6, 21.0],
        [4.5, 63.1, 3.8, 2.9, 25.7],
    ]
)


def kinetics(t, y, k):
    return jnp.stack(
        [
            -(k[0] + k[1]) * y[0],
            k[0] * y[0],
            k[1] * y[0] - (k[2] + k[3]) * y[2] + k[4] * y[4],
            k[2] * y[2],
            k[3] * y[2] - k[4] * y[4],
        ]
    )


def misfit(k, measured):
    return iad.odeint(kinetics, START, TIMES, k, t0=0.0).value - measured


@jax.jit
def fit(measured):
    k = iad.least_squares(misfit, jnp.full(5, 1e-4), measured).value
    return iad.uncertainty(misfit, k, measured)


if __name__ == "__main__":
    print(fit(MEASURED))
