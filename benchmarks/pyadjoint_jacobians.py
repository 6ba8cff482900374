"""Time and memory of pointwise Jacobians, beside the same blocks from JAX alone.

The law is implicit, with 6 components at each point. Memory is the peak of the whole
process before the peer runs at that size. Run: python benchmarks/pyadjoint_jacobians.py
"""

import resource
import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_table, race

import implicit_ad as iad
from implicit_ad.adapters.pyadjoint import to_pyadjoint


def stress(strain):
    return iad.root_find(lambda s, e: s + (s @ s) * s - e, jnp.zeros(6), strain).value


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main():
    jax.config.update("jax_enable_x64", True)
    law = to_pyadjoint(jax.vmap(stress), pointwise=True)
    peer = jax.jit(jax.vmap(jax.jacfwd(stress)))
    # The largest comes first, so that its peak includes no other compilation.
    rows = []
    for n in (100_000, 10_000, 1_000):
        strain = np.random.default_rng(0).normal(size=(n, 6)) / 4
        law.jacobian(strain)
        peak = f"{peak_megabytes():.0f}" if not rows else ""
        runs = {"ours": lambda: law.jacobian(strain)[0][0], "jax": lambda: peer(strain)}  # noqa: B023
        ours, theirs = race(runs, rounds=5).values()
        np.testing.assert_allclose(ours.result, theirs.result, atol=1e-10)
        rows.append(
            {
                "Points": f"{n:,}",
                "Time (ms)": f"{ours.warm * 1e3:.0f}",
                "Per point (µs)": f"{ours.warm / n * 1e6:.1f}",
                "Ratio to `vmap(jacfwd)`": f"{ours.warm / theirs.warm:.2f}",
                "Peak memory (MB)": peak,
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
