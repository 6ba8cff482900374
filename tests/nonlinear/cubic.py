"""The cubic x^3 + x = p, posed as each kind of problem, and the solvers for each."""

import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize

import implicit_ad as iad


def exact(p):
    """Cardano's formula."""
    return 2 / np.sqrt(3) * jnp.sinh(jnp.arcsinh(1.5 * np.sqrt(3) * p) / 3)


def cubic(x, p):
    return x**3 + x - p


POSED = {
    iad.root_find: cubic,
    iad.fixed_point: lambda x, p: x - cubic(x, p) / 20,
    iad.minimise: lambda x, p: x**4 / 4 + x**2 / 2 - p * x,
    # The residuals stay large, so Gauss-Newton's Hessian would give the wrong derivative.
    iad.least_squares: lambda x, p: jnp.array(
        [jnp.exp(cubic(x, p) / 20), jnp.exp(-cubic(x, p) / 20)]
    ),
}


def as_kind(solve, residual):
    """A function for `solve` whose solution is the root of `residual`."""
    return {
        iad.root_find: residual,
        iad.fixed_point: lambda y, args: y - residual(y, args),
        iad.minimise: lambda y, args: jnp.sum(jnp.abs(residual(y, args) ** 2)),
        iad.least_squares: residual,
    }[solve]


def scipy_root(y0, p):
    return scipy.optimize.brentq(cubic, -10, 10, args=(p,), xtol=1e-14)


DEFAULTS = {solve.__name__: (solve, {}) for solve in POSED}
SOLVERS = DEFAULTS | {
    "newton": (iad.root_find, {"solver": iad.Newton()}),
    "broyden": (iad.root_find, {"solver": iad.Broyden()}),
    "anderson": (iad.root_find, {"solver": iad.Anderson()}),
    "brent": (iad.root_find, {"solver": iad.Brent(), "bounds": (0, 12)}),
    "bisection": (
        iad.root_find,
        {"solver": optx.Bisection(1e-11, 1e-11), "bounds": (0, 12)},
    ),
    "dogleg": (iad.root_find, {"solver": optx.Dogleg(1e-10, 1e-10)}),
    "bfgs": (iad.minimise, {"solver": optx.BFGS(1e-10, 1e-10)}),
}
