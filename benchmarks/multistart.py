"""Fit Boehm's model from 20 random starts with default settings, beside SciPy.

    python benchmarks/multistart.py

SciPy's reflective trust region is given our compiled residuals and Jacobian. It runs from
each start, with as many evaluations as we have steps. Then it runs from each of our
answers, to see whether it can lower χ² there.
"""

import boehm
import jax
import numpy as np
import scipy.optimize
from timing import once, print_table

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

fit = jax.jit(
    lambda x: iad.least_squares(boehm.misfit, x, bounds=boehm.BOUNDS, throw=False)
)
flat = lambda x: boehm.misfit(x).ravel()
residuals, jacobian = jax.jit(flat), jax.jit(jax.jacfwd(flat))


def peer(x, **options):
    return scipy.optimize.least_squares(
        residuals, x, jacobian, boehm.BOUNDS, max_nfev=256, **options
    )


def main():
    starts = np.random.default_rng(0).uniform(*boehm.BOUNDS, (20, 6))
    first, _ = once(lambda: fit(starts[0]))
    peer(boehm.OPTIMUM)
    seconds, ours = once(lambda: [fit(x) for x in starts])
    peer_seconds, theirs = once(lambda: [peer(x) for x in starts])
    values = np.array([np.sum(residuals(sol.value) ** 2) for sol in ours])
    tight = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}
    gains = 1 - np.array([2 * peer(sol.value, **tight).cost for sol in ours]) / values
    print_table(
        [
            {
                "ok": str(sol.ok),
                "steps": str(sol.stats["steps"]),
                "χ²": f"{value:.6f}",
                "SciPy's gain on it": f"{gain:.0e}",
                "SciPy's χ²": f"{2 * other.cost:.6f}",
                "its evaluations": str(other.nfev),
            }
            for sol, value, gain, other in zip(ours, values, gains, theirs, strict=True)
        ]
    )
    ok = np.array([sol.ok for sol in ours])
    best = lambda values: np.sum(np.array(values) < boehm.CHI_SQUARED * (1 + 1e-6))
    print(
        f"\nOurs: {ok.sum()} ok, {best(values)} at the published optimum, "
        f"{sum(sol.stats['steps'] >= 256 for sol in ours)} out of steps, "
        f"in {seconds:.1f} s after a first call of {first:.0f} s.\n"
        f"SciPy's largest gain on an answer that is ok: {gains[ok].max():.0e} of χ².\n"
        f"SciPy: {sum(x.success for x in theirs)} converged, "
        f"{best([2 * x.cost for x in theirs])} at the optimum, in {peer_seconds:.1f} s."
    )


if __name__ == "__main__":
    main()
