"""The gradient of a mean over 1,024 paths of an SDE, beside Diffrax.

    python benchmarks/stochastic.py [euler] [accurate] [memory]

The equation is dy = a (1 - y^2) o dW, whose solution is tanh(a W + artanh y0). `euler`
takes 256 steps of its Ito form. In `accurate`, each method takes the fewest steps, in
powers of two, whose mean error at the end is under 1e-3. Diffrax has its quickest path,
`UnsafeBrownianPath`, which has forward mode only, and its tree in reverse mode.
"""

import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from comparison import peak_gigabytes
from summary import record
from timing import once, print_table, race

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

KEYS, POINT = jax.random.split(jax.random.key(0), 1024), jnp.array([1.0, 0.1])


def diffusion(t, y, a):
    return a * (1 - y * y)


def ito_drift(t, y, a):
    return -a * y * diffusion(t, y, a)


def ours(stepper):
    def solve(point, key, steps):
        solver = stepper and stepper(dt=1 / steps)
        a, y0 = point
        options = {"key": key, "solver": solver, "throw": False}
        sol = iad.sdeint(ito_drift, diffusion, y0, [0, 1], a, **options)
        return sol.value[-1], sol.brownian[-1]

    return solve


def by_diffrax(solver, adjoint, tree=False):
    """The second entry of its state is the path, which only the calibration reads."""
    ito = isinstance(solver, diffrax.AbstractItoSolver)
    area = getattr(solver, "minimal_levy_area", diffrax.BrownianIncrement)
    area = area if area is diffrax.BrownianIncrement else diffrax.SpaceTimeLevyArea

    def solve(point, key, steps, entries=1):
        path = diffrax.UnsafeBrownianPath((), key, area)
        if tree:
            path = diffrax.VirtualBrownianTree(0, 1, 0.5 / steps, (), key, area)
        drift = lambda t, y, a: jnp.stack([ito * ito_drift(t, y[0], a), 0][:entries])
        noise = lambda t, y, a: jnp.stack([diffusion(t, y[0], a), 1][:entries])
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(drift), diffrax.ControlTerm(noise, path)
        )
        y0, options = jnp.stack([point[1], 0][:entries]), {"max_steps": steps}
        options["throw"] = False
        sol = diffrax.diffeqsolve(
            terms, solver, 0, 1, 1 / steps, y0, point[0], adjoint=adjoint, **options
        )
        return sol.ys[0, 0], sol.ys[0, -1]

    return solve


def gradient(solve, steps, jacobian=jax.jacrev):
    mean = lambda point: jax.vmap(lambda key: solve(point, key, steps)[0])(KEYS).mean()
    both = jax.jit(jacobian(lambda point: (mean(point),) * 2, has_aux=True))
    return lambda: both(POINT)


def error(solve, steps, **options):
    final, path = jax.jit(jax.vmap(lambda key: solve(POINT, key, steps, **options)))(KEYS)
    return abs(final - np.tanh(POINT[0] * path + np.arctanh(POINT[1]))).mean()


def fewest(solve, **options):
    return next(2**k for k in range(4, 14) if error(solve, 2**k, **options) < 1e-3)


def in_each_way(name, solver, steps):
    forward, kept = diffrax.ForwardMode(), diffrax.RecursiveCheckpointAdjoint(steps)
    return {
        f"Diffrax {name}, forward": gradient(
            by_diffrax(solver, forward), steps, jax.jacfwd
        ),
        f"Diffrax {name}, reverse": gradient(by_diffrax(solver, kept, tree=True), steps),
    }


def show(title, runs):
    print(f"\n{title}\n")
    timings = race(runs, rounds=7)
    record(title, timings)
    print_table(
        [
            {
                "Method": name,
                "First, s": f"{x.first:.1f}",
                "Warm, ms": f"{1e3 * x.warm:.1f}",
            }
            for name, x in timings.items()
        ]
    )


def euler():
    solve = ours(iad.EulerMaruyama)
    runs = {
        "ours": gradient(solve, 256),
        "ours, forward": gradient(solve, 256, jax.jacfwd),
    }
    show(
        "1,024 paths of an SDE, 256 Euler steps",
        runs | in_each_way("Euler", diffrax.Euler(), 256),
    )


def accurate():
    steps, default = fewest(ours(iad.SOSRI)), ours(None)
    runs = {"ours": gradient(ours(iad.SOSRI), steps)}
    runs["ours, with no settings"] = gradient(default, 1)
    print(f"SOSRI takes {steps} steps. The default's error is {error(default, 1):.0e}.")
    solver = diffrax.SlowRK()
    steps = fewest(by_diffrax(solver, diffrax.ForwardMode()), entries=2)
    title = "1,024 paths of an SDE, to an error of 1e-3"
    show(title, runs | in_each_way(f"SlowRK, {steps} steps", solver, steps))


def memory(steps=10**6):
    """Run it alone, since it reads the process's peak."""

    def loss(y):
        options = {"solver": iad.EulerMaruyama(dt=1 / steps), "max_steps": steps}
        sol = iad.sdeint(ito_drift, diffusion, y, [0, 1], 1.0, key=KEYS[0], **options)
        return sol.value[-1].sum()

    seconds, _ = once(lambda: jax.grad(loss)(jnp.zeros(1000)))
    peak = peak_gigabytes()
    print(f"{steps:,} steps of 1,000 states: {seconds:.0f} s, {peak:.2f} GB")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["euler", "accurate"]:
        {"euler": euler, "accurate": accurate, "memory": memory}[name]()
