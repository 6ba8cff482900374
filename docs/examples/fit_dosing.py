"""Fit a drug's kinetics and its effect to three dosing schedules, from several starts.

The drug is absorbed from the gut and cleared, and it slows the release of a hormone from
its store. Each arm of the study starts from the steady state without the drug. The data
are simulated, with 5% noise. It needs the `plot` and `progress` extras.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

TRUE = {"absorb": 1.2, "clear": 0.25, "potency": 3.0, "release": 0.15, "decay": 0.6}
HOURS = jnp.array([0.5, 1, 2, 4, 7, 11, 14, 18, 26, 30, 36, 48])
# One row for each arm. A time of inf pads the shorter tables.
ARMS = {
    "times": jnp.array([[0, np.inf, np.inf], [0, 24, np.inf], [0, 12, 24]]),
    "doses": jnp.array([[20.0, 0, 0], [10, 10, 0], [2, 4, 8]]),
}
NOISE = 0.05


def field(t, y, args):
    (gut, drug, store, hormone), p = y, args[0]
    released = p["release"] * store / (1 + drug / p["potency"])
    absorbed, feedback = p["absorb"] * gut, 2 / (1 + hormone)
    return jnp.stack(
        [
            -absorbed,
            absorbed - p["clear"] * drug,
            feedback - released,
            released - p["decay"] * hormone,
        ]
    )


def swallow(i, t, y, args):
    return y.at[0].add(args[1][i])


def observe(t, y, args):
    return {"drug": y[1], "hormone": y[3]}


def simulate(log_p, hours):
    p = jax.tree.map(jnp.exp, log_p)
    rest = iad.steady_state(field, jnp.array([0.0, 0, 1, 1]), (p, None)).value

    def arm(times, doses):
        options = {"t0": 0.0, "jumps": times, "on_jump": swallow, "save": observe}
        return iad.odeint(field, rest, hours, (p, doses), **options).value

    return jax.vmap(arm)(ARMS["times"], ARMS["doses"])


def misfit(log_p, data):
    # The assay's error has a floor of 0.1.
    scaled = lambda model, measured: (model - measured) / (NOISE * (measured + 0.1))
    return jax.tree.map(scaled, simulate(log_p, HOURS), data)


@jax.jit
def fit(start, data):
    sol = iad.least_squares(misfit, start, data, bounds=(-5, 5), throw=False)
    errors = iad.uncertainty(misfit, sol.value, data, sigma=1.0)
    squares = sum(jnp.sum(r**2) for r in jax.tree.leaves(misfit(sol.value, data)))
    return jnp.where(sol.ok, squares, jnp.inf), sol.value, errors


def main():
    random, fine = np.random.default_rng(0), jnp.linspace(0, 48, 481)
    curves = jax.jit(lambda log_p: simulate(log_p, fine))
    noisy = lambda x: x + NOISE * (x + 0.1) * random.normal(size=x.shape)
    exact = curves(jax.tree.map(jnp.log, TRUE))
    data = {
        name: noisy(x[:, jnp.searchsorted(fine, HOURS - 1e-9)])
        for name, x in exact.items()
    }

    starts = [{name: jnp.asarray(random.normal()) for name in TRUE} for _ in range(8)]
    fits = [fit(start, data) for start in tqdm(starts, "starts")]
    squares, best, errors = min(fits, key=lambda found: found[0])
    print("chi-squared of each start:", *(f"{found[0]:.1f}" for found in fits))
    print(f"best: {squares:.1f} for {2 * data['drug'].size} measurements")
    for name, value in TRUE.items():
        found, error = np.exp(best[name]), 100 * errors.standard_errors[name]
        print(f"{name:8} true {value:5.2f}, fitted {found:6.3f}, error {error:.1f}%")

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for axis, (name, fitted) in zip(axes, curves(best).items(), strict=True):
        axis.plot(fine, fitted.T, label=["20 once", "10 twice", "2, 4 and 8"])
        axis.set_prop_cycle(None)
        axis.plot(HOURS, data[name].T, "o", markersize=4)
        axis.set(xlabel="hours", ylabel=name)
    axes[0].legend(title="doses")
    figure.savefig("fit_dosing.png", dpi=110)


if __name__ == "__main__":
    main()
