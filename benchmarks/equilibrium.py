"""Large fixed points, value and gradient: the time beside JAXopt's, and the memory.

python benchmarks/equilibrium.py [layer] [memory]
"""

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
        solver = jaxopt.AndersonAcceleration(
            fn, history, maxiter=500, tol=tol, implicit_diff_solve=backward
        )
        return gradient(lambda w: solver.run(z0, w).params, w)

    settings = [
        (m, *tols) for m in (3, 5) for tols in [(1e-3, 1e-3), (1e-3, 1e-4), (3e-4, 3e-4)]
    ]
    with jax.enable_x64(False):
        peers = {f"JAXopt Anderson, BiCGStab {s}": peer(*s) for s in settings}
        timings = race(peers, rounds=5)
        sound = [k for k in peers if relative_error(timings[k].result, exact) <= 1e-3]
        best = min(sound, key=lambda name: timings[name].warm)
        print(f"The fastest that is accurate to 1e-3: {best}")
        runs = {
            "ours": gradient(lambda w: iad.fixed_point(fn, z0, w).value, w),
            "JAXopt Anderson, BiCGStab": peer(*settings[list(peers).index(best)]),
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
