"""Boundary value problems: our value and gradient, against SciPy's value alone.

python benchmarks/boundary_values.py

Both start from a straight line, and take the loosest tolerance that gives an error of
1e-8 of the solution's peak. SciPy gets exact Jacobians. The T's are Cash and Mazzia's.
"""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from comparison import relative_error
from scipy.integrate import solve_bvp
from summary import record
from timing import print_table, race

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

ERROR, TOLERANCES = 1e-8, 10.0 ** -np.arange(1, 12)


class Problem(NamedTuple):
    """`y'' = curvature(xp, x, y, y', e)`, whose `partials` in `y` and `y'` SciPy gets."""

    curvature: Callable
    partials: Callable
    exact: Callable
    span: tuple[float, float]
    e: float

    @property
    def places(self):
        """Evenly spread, and ever closer to the ends and the middle."""
        near = np.geomspace(1e-7, 0.1, 13)
        shares = np.unique([*np.linspace(0, 1, 21), *near, *(0.5 + near), *(1 - near)])
        return self.span[0] + shares * (self.span[1] - self.span[0])

    @property
    def ends(self):
        return self.exact(np.array(self.span, float), self.e)


def layers(e):
    return Problem(
        lambda xp, x, y, p, e: (y - (e * np.pi**2 + 1) * xp.cos(np.pi * x)) / e,
        lambda x, y, p, e: (1 / e, 0),
        lambda x, e: (
            np.cos(np.pi * x) + np.exp((x - 1) / e**0.5) + np.exp(-(x + 1) / e**0.5)
        ),
        (-1, 1),
        e,
    )


def waves(count):
    return Problem(
        lambda xp, x, y, p, e: -(e**2) * y,
        lambda x, y, p, e: (-(e**2), 0),
        lambda x, e: np.sin(e * x),
        (0, 1),
        (2 * count + 0.5) * np.pi,
    )


PROBLEMS = {
    "Bratu": Problem(
        lambda xp, x, y, p, e: -8 * (e / xp.cosh(e)) ** 2 * xp.exp(y),
        lambda x, y, p, e: (-8 * (e / np.cosh(e)) ** 2 * np.exp(y), 0),
        lambda x, e: 2 * np.log(np.cosh(e) / np.cosh(e * (2 * x - 1))),
        (0, 1),
        0.5,
    ),
    "T4": Problem(
        lambda xp, x, y, p, e: ((1 + e) * y - p) / e,
        lambda x, y, p, e: ((1 + e) / e, -1 / e),
        lambda x, e: np.exp(x - 1) + np.exp(-(1 + e) * (1 + x) / e),
        (-1, 1),
        1e-6,
    ),
    "T9": Problem(
        lambda xp, x, y, p, e: -(4 * x * p + 2 * y) / (e + x**2),
        lambda x, y, p, e: (-2 / (e + x**2), -4 * x / (e + x**2)),
        lambda x, e: 1 / (e + x**2),
        (-1, 1),
        1e-4,
    ),
    "T11": layers(1e-6)._replace(exact=lambda x, e: np.cos(np.pi * x)),
    "T14": layers(1e-8),
    "Ten waves": waves(10),
}


def ours(problem):
    """From the tolerance, to the solution, its mesh's size and a gradient."""
    field = lambda x, y, p: jnp.array([y[1], problem.curvature(jnp, x, *y, p[0])])
    conditions = lambda first, last, p: jnp.array([first[0], last[0]]) - p[1]
    slope = np.diff(problem.ends)[0] / np.diff(problem.span)[0]
    line = lambda x: jnp.array([problem.ends[0] + slope * (x - problem.span[0]), 0])

    def loss(p, rtol):
        sol = iad.boundary_value(field, conditions, line, problem.places, p, rtol=rtol)
        return (sol.value[:, 0] ** 2).mean(), (sol.value[:, 0], sol.stats["nodes"])

    both = jax.jit(jax.grad(loss, has_aux=True))
    point = jax.device_put((np.float64(problem.e), problem.ends))
    return lambda rtol: both(point, rtol)[::-1]


def by_scipy(problem, tolerance):
    ends, e = problem.ends, problem.e
    field = lambda x, y: np.stack([y[1], problem.curvature(np, x, *y, e)])

    def jacobian(x, y):
        matrix = np.zeros((2, 2, len(x)))
        matrix[0, 1], (matrix[1, 0], matrix[1, 1]) = 1, problem.partials(x, *y, e)
        return matrix

    sol = solve_bvp(
        field,
        lambda first, last: np.array([first[0], last[0]]) - ends,
        np.linspace(*problem.span, 11),
        np.stack([np.linspace(*ends, 11), np.zeros(11)]),
        fun_jac=jacobian,
        bc_jac=lambda *_: (np.array([[1, 0], [0, 0]]), np.array([[0, 0], [1, 0]])),
        tol=tolerance,
        max_nodes=30000,
    )
    return (sol.sol(problem.places)[0], len(sol.x)), None


def error_of(problem, result):
    return relative_error(result[0][0], problem.exact(problem.places, problem.e))


def loosest(problem, run):
    """`run` at the first tolerance that is accurate enough, or else at its best."""
    errors = {}
    for tolerance in TOLERANCES:
        errors[tolerance] = error_of(problem, run(tolerance))
        if errors[tolerance] <= ERROR:
            break
    return functools.partial(run, min(errors, key=errors.get))


def contest(name, problem):
    solve, start = ours(problem), time.process_time()
    jax.block_until_ready(solve(TOLERANCES[0]))
    first = time.process_time() - start
    runs = {"ours": solve, "SciPy": functools.partial(by_scipy, problem)}
    timings = race({key: loosest(problem, run) for key, run in runs.items()}, rounds=9)
    shown = {"ours": timings["ours"], "SciPy, value alone": timings["SciPy"]}
    record(f"Boundary values: {name}", shown)
    show = lambda t: f"{1e3 * t.warm:.3g} ms, error {error_of(problem, t.result):.0e}"
    return {
        "problem": name,
        "ours, with a gradient": show(timings["ours"]),
        "SciPy, value alone": show(timings["SciPy"]),
        "ours over SciPy's": f"{timings['ours'].warm / timings['SciPy'].warm:.2f}",
        "our first call, CPU": f"{first:.1f} s",
    }


def growth():
    runs = {count: functools.partial(ours(waves(count)), 1e-8) for count in (8, 80)}
    return [
        {
            "waves": str(count),
            "nodes": str(t.result[0][1]),
            "warm": f"{1e3 * t.warm:.3g} ms",
        }
        for count, t in race(runs).items()
    ]


if __name__ == "__main__":
    print_table([contest(name, problem) for name, problem in PROBLEMS.items()])
    print("\nTen times the mesh\n")
    print_table(growth())
