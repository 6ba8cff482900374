"""The first call: CPU seconds to trace and compile, each in a fresh process.

    python benchmarks/first_call.py [root] [fit] [leaves]

Each figure is the least of three runs.
"""

import pathlib
import runpy
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from roots import cubic_batch
from timing import print_table

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

KINETICS = pathlib.Path(__file__).parent.parent / "docs" / "examples" / "fit_kinetics.py"


def root(n, peer=False):
    fn, (p,) = cubic_batch(1, n)
    solve, solver = (
        (optx.root_find, optx.Newton(1e-9, 1e-9)) if peer else (iad.root_find, None)
    )
    loss = lambda p: jnp.sum(solve(fn, y0=jnp.zeros(n), args=p, solver=solver).value ** 2)
    return jax.value_and_grad(loss), p


def kinetics(part):
    example, start = runpy.run_path(str(KINETICS)), jnp.full(5, 1e-4)
    misfit, measured = example["misfit"], example["MEASURED"]
    fit = lambda data: iad.least_squares(misfit, start, data).value
    jacobian = jax.jacfwd(lambda k: misfit(k, measured))
    parts = {"fit": (fit, measured), "jacrev": (jax.jacrev(fit), measured)}
    return parts.get(part, (jacobian, start))


def whole(y, p):
    return y + y**3 / 2 + 0.3 * jnp.roll(y, 1) - p


def stacked(y, p):
    return list(whole(jnp.stack(y), p))


def leaf_by_leaf(y, p):
    return [x + x**3 / 2 + 0.3 * y[i - 1] - p[i] for i, x in enumerate(y)]


def leaves(fn):
    p = jnp.asarray(np.random.default_rng(0).normal(size=100))
    y0 = jnp.zeros(100) if fn is whole else [0.0] * 100
    loss = lambda p: jnp.sum(jnp.asarray(iad.root_find(fn, y0, p).value) ** 2)
    return jax.value_and_grad(loss), p


PROGRAMS = {
    "A root's gradient, 3 unknowns": lambda: root(3),
    "Optimistix's, 3 unknowns": lambda: root(3, peer=True),
    "A root's gradient, 500 unknowns": lambda: root(500),
    "Optimistix's, 500 unknowns": lambda: root(500, peer=True),
    "A fit through an ODE": lambda: kinetics("fit"),
    "`jacrev` of that fit": lambda: kinetics("jacrev"),
    "`jacfwd` of its residuals": lambda: kinetics("residuals"),
    "A root's gradient, 100 leaves that `fn` stacks": lambda: leaves(stacked),
    "A root's gradient, 100 leaves with a formula each": lambda: leaves(leaf_by_leaf),
    "The same in one array": lambda: leaves(whole),
}
# The places in that list of each program and of what it is set beside.
PAIRS = {"root": [(0, 1), (2, 3)], "fit": [(4, 6), (5, 6)], "leaves": [(7, 9), (8, 9)]}


def measure(name):
    fn, x = PROGRAMS[name]()
    # Starting the compiler and loading LAPACK are no part of any program.
    jnp.linalg.solve(jnp.eye(2), jnp.ones(2))
    start = time.process_time()
    jax.jit(fn).lower(x).compile()
    return time.process_time() - start


def main(groups):
    names, seconds, rows = list(PROGRAMS), {}, []
    for pair in (pair for group in groups for pair in PAIRS[group]):
        for i in set(pair) - seconds.keys():
            command = [sys.executable, __file__, names[i]]
            seconds[i] = min(float(subprocess.check_output(command)) for _ in range(3))
        ours, other = pair
        rows.append(
            {
                "Program": names[ours],
                "First call": f"{seconds[ours]:.1f} s",
                "Beside": names[other],
                "Its first call": f"{seconds[other]:.1f} s",
                "Ratio": f"{seconds[ours] / seconds[other]:.1f}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in PROGRAMS:
        print(measure(sys.argv[1]))
    else:
        main(sys.argv[1:] or PAIRS)
