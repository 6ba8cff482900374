"""The programs that solve the drawn problems. All that differs between draws is data.

Each is differentiated in a `shift` of its right-hand sides, at zero.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np

import implicit_ad as iad
from tests.nonlinear.draws import RELAXATION

# The number of unknowns, and the linear solver.
BACKENDS = {
    "tiny": (3, None),
    "dense": (12, None),
    "krylov": (12, iad.Krylov()),
    "sparse": (12, iad.SparseLU()),
    "lineax": (12, lx.LU()),
    "vmap": (3, None),
}
# As for a large problem, which has no factorisation in reserve.
UNAIDED = {"unaided": (12, iad.Krylov(max_steps=200))}
ANDERSON_STEPS = 4096


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What the library gave, with each unknown divided by its unit."""

    ok: bool
    result: str
    x: np.ndarray
    forward: np.ndarray
    reverse: np.ndarray


def bent(y, data):
    x = y / data["units"]
    return x + data["bend"] * x * x * x


def straight(y, data):
    return y / data["units"]


def horner(coefficients, z):
    return functools.reduce(lambda total, c: total * z + c, coefficients.T[::-1])


def residual(y, shift, data):
    z = data["matrix"] @ bent(y, data) - data["right"]
    return data["mix"] @ (horner(data["polynomials"], z) - shift)


def bowl(u, shift, data):
    return u @ (data["matrix"] @ u / 2 - data["right"] - shift)


def bounds(data):
    return data["lower"] * data["units"], data["upper"] * data["units"]


def root(y0, shift, data, **options):
    fn = lambda y, shift: data["weights"][: len(y)] * residual(y, shift, data)
    return iad.root_find(fn, y0, shift, **options)


def fixed_point(y0, shift, data, **options):
    fn = lambda y, shift: y - RELAXATION * data["units"] * residual(y, shift, data)
    return iad.fixed_point(fn, y0, shift, **options)


def minimum(y0, shift, data, **options):
    def fn(y, shift):
        u = bent(y, data)
        quartics = horner(data["polynomials"], u).sum()
        return data["weights"][0] * (bowl(u, shift, data) + quartics)

    return iad.minimise(fn, y0, shift, **options)


def fit(y0, shift, data, **options):
    def fn(y, shift):
        misfit = data["matrix"] @ bent(y, data) - data["right"] - shift
        return data["weights"][0] * misfit

    return iad.least_squares(fn, y0, shift, **options)


def capped_fit(y0, shift, data, **options):
    """The cap never binds, but the constrained method has to find that out."""
    cap = lambda y, _: data["weights"][1] * (bent(y, data)[0] - data["cap"])
    return fit(y0, shift, data, inequalities=cap, **options)


def constrained(y0, shift, data, variable=bent, **options):
    n, n_equal = len(y0), len(data["targets"])

    def fn(y, shift):
        return data["weights"][0] * bowl(variable(y, data), shift[:n], data)

    def equalities(y, shift):
        targets = data["targets"] + data["moves"] @ shift[n : n + n_equal]
        gaps = data["equal"] @ variable(y, data) - targets
        return data["weights"][1 : 1 + n_equal] * gaps

    def inequalities(y, shift):
        gaps = data["unequal"] @ variable(y, data) - data["limits"] - shift[n + n_equal :]
        return data["weights"][-len(gaps) :] * gaps

    options |= {"equalities": equalities, "inequalities": inequalities}
    return iad.minimise(fn, y0, shift, bounds=bounds(data), **options)


def complementarity(y0, shift, data, **options):
    def fn(y, shift):
        forces = data["matrix"] @ bent(y, data) - data["right"] - shift
        return data["weights"][: len(y)] * forces

    return iad.complementarity(fn, y0, shift, bounds=bounds(data), **options)


# Each kind's solve, and the solver that gives it a linear solver.
KINDS = {
    "root": (root, iad.Robust),
    "fixed_point": (
        functools.partial(fixed_point, max_steps=ANDERSON_STEPS),
        iad.Anderson,
    ),
    "robust_fixed_point": (fixed_point, iad.Robust),
    "minimum": (minimum, iad.Newton),
    "fit": (fit, iad.Newton),
    "capped_fit": (capped_fit, iad.Newton),
    "constrained": (constrained, iad.Newton),
    # Without the cube, the library can recognise a quadratic program.
    "quadratic": (functools.partial(constrained, variable=straight), iad.Newton),
    "complementarity": (complementarity, iad.Robust),
}


@functools.cache
def program(kind, backend):
    solve, method = KINDS[kind]
    linear_solver = (BACKENDS | UNAIDED)[backend][1]
    default = linear_solver is None and kind != "robust_fixed_point"
    solver = None if default else method(linear_solver=linear_solver)

    def run(data):
        def x(shift):
            y0 = data["guess"] * data["units"]
            sol = solve(y0, shift, data, solver=solver, throw=False)
            return sol.value / data["units"], (sol.ok, sol.result)

        # Both modes share one solve, which halves the time to compile.
        shift = jnp.zeros_like(data["tangent"])
        value, linear, (ok, result) = jax.linearize(x, shift, has_aux=True)
        (reverse,) = jax.linear_transpose(linear, shift)(data["cotangent"])
        return ok, result, value, linear(data["tangent"]), reverse

    return jax.jit(jax.vmap(run) if backend == "vmap" else run)


def outcomes(kind, backend, draws):
    run = program(kind, backend)
    if backend == "vmap":
        stacked = jax.tree.map(lambda *a: np.stack(a), *(draw.data for draw in draws))
        batch = jax.device_get(run(stacked))
        results = [jax.tree.map(lambda a, i=i: a[i], batch) for i in range(len(draws))]
    else:
        results = [jax.device_get(run(draw.data)) for draw in draws]
    return [
        Outcome(
            ok=bool(ok),
            result=result.name,
            x=x.astype(float),
            forward=forward.astype(float),
            reverse=reverse.astype(float),
        )
        for ok, result, x, forward, reverse in results
    ]
