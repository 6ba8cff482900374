"""Large fixed points, value and gradient: the time beside JAXopt's, and the memory.

python benchmarks/equilibrium.py [layer] [memory]
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from comparison import compare, peak_gigabytes, relative_error
from timing import once, race

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)


def gradient(solve, x):
    run = jax.jit(jax.value_and_grad(lambda x: jnp.sum(solve(x) ** 2)))
    return lambda: run(x)[1]


def layer(batch=128, width=256):
    import jaxopt

    rng = np.random.default_rng(0)
    basis, _ = np.linalg.qr(rng.normal(size=(width, width)))
    w = jnp.float32(basis * np.linspace(-0.98, 0.98, width) @ basis.T)
    x = jnp.float32(0.03 * rng.normal(size=(batch, width)))
    fn, z0 = lambda z, w: jnp.tanh(z @ w + x), jnp.zeros_like(x)
    # Plain iteration in float64, differentiated step by step.
    step = lambda w: lambda _, z: fn(z, w)
    plain = lambda w: jax.lax.fori_loop(0, 600, step(w), jnp.float64(z0))
    exact = np.asarray(gradient(plain, jnp.float64(w))())

    def peer(history, tol, backward_tol):
        backward = lambda matvec, b: jaxopt.linear_solve.solve_bicgstab(
            matvec, b, tol=backward_tol
        )
        # Its default ridge makes it several times slower.
        solver = jaxopt.AndersonAcceleration(
            fn, history, maxiter=500, tol=tol, ridge=1e-9, implicit_diff_solve=backward
        )
        return gradient(lambda w: solver.run(z0, w).params, w)

    def ours(rtol, backward_rtol):
        solver = iad.Anderson(rtol, linear_solver=iad.Krylov(backward_rtol))
        return gradient(lambda w: iad.fixed_point(fn, z0, w, solver=solver).value, w)

    def fastest(name, make, *settings):
        runs = {s: make(*s) for s in itertools.product(*settings)}
        timings = race(runs, rounds=5)
        sound = [s for s in runs if relative_error(timings[s].result, exact) <= 1e-3]
        best = min(sound, key=lambda s: timings[s].warm)
        print(f"{name}: the fastest that is accurate to 1e-3 has {best}")
        return make(*best)

    with jax.enable_x64(False):
        runs = {
            "ours": fastest("Ours", ours, (0.2, 0.05), (2e-3, 1e-3)),
            "JAXopt Anderson, BiCGStab": fastest(
                "JAXopt", peer, (3, 5), (2e-3, 1e-3, 5e-4), (3e-4, 1e-4)
            ),
            "ours, with no settings": ours(None, None),
        }
        compare(f"Equilibrium layer, {batch} × {width}", runs, exact)


def memory(n=1_000_000):
    """Run this alone: the figure is the peak of the whole process."""
    p = jnp.asarray(np.random.default_rng(0).normal(size=n))
    fn = lambda y, p: jnp.tanh(0.45 * (jnp.roll(y, 1) + jnp.roll(y, -1)) + p)
    seconds, _ = once(gradient(lambda p: iad.fixed_point(fn, 0 * p, p).value, p))
    print(
        f"\nA fixed point of {n:,} unknowns: {peak_gigabytes():.2f} GB, {seconds:.0f} s"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["layer"]:
        {"layer": layer, "memory": memory}[name]()
