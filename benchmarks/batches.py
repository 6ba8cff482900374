"""A batch under `vmap`, beside `lax.map` over the same members.

Each is a sum over the members, with its gradient.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from stiff_problems import ROBER
from timing import print_table, race

import implicit_ad as iad

RANDOM = np.random.default_rng(0)
TS = np.linspace(0, 3, 30)


def robertson(k):
    return iad.odeint(ROBER.field, ROBER.y0, [0, 1e5], k * ROBER.parameters).value[-1, 0]


def oscillator(mu):
    field = lambda t, y, mu: jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])
    return iad.odeint(field, np.array([1.0, 0]), [0, 5], mu, solver=iad.Tsit5()).value[
        -1, 0
    ]


def steady(k):
    field = lambda t, y, k: jnp.stack([1 - k * y[0] * y[1], k * y[0] - y[1]])
    return iad.steady_state(field, np.ones(2), k).value[0]


def fit(rate):
    data = jnp.exp(-rate * TS) + 0.01 * np.cos(17 * TS)
    misfit = lambda p, data: p[1] * jnp.exp(-p[0] * TS) - data
    return iad.least_squares(misfit, np.ones(2), data).value.sum()


CASES = {
    "ROBER": (robertson, lambda n: RANDOM.uniform(0.5, 2, n)),
    "Van der Pol": (oscillator, lambda n: RANDOM.uniform(1, 1.1, n)),
    "Van der Pol, one member stiff": (oscillator, lambda n: np.r_[300, np.ones(n - 1)]),
    "A steady state": (steady, lambda n: RANDOM.uniform(1, 9, n)),
    "A fit": (fit, lambda n: RANDOM.uniform(0.1, 9, n)),
}


def ratio(fn, x) -> str:
    batches = {"vmap": jax.vmap(fn), "map": lambda x: jax.lax.map(fn, x)}
    total = lambda batch: jax.jit(jax.value_and_grad(lambda x: batch(x).sum()))
    times = race({k: functools.partial(total(fn), x) for k, fn in batches.items()})
    batch, loop = times["vmap"].warm, times["map"].warm
    return f"{1e3 * batch:.1f} ms, {batch / loop:.2f}"


def main():
    jax.config.update("jax_enable_x64", True)
    sizes = 8, 1000
    print_table(
        [
            {"Members": name} | {f"{n:,}": ratio(fn, draw(n)) for n in sizes}
            for name, (fn, draw) in CASES.items()
        ]
    )


if __name__ == "__main__":
    main()
