"""The constrained Hock-Schittkowski problems, from their standard starts.

    python benchmarks/hock_schittkowski.py [NAME ...]

An answer that is `ok` counts as false if it is infeasible, or if SciPy's SLSQP finds a
lower feasible point from a start just beside it.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from hock_schittkowski_problems import problems
from jax.flatten_util import ravel_pytree

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)
# Nothing is timed, and most of the run is compilation.
jax.config.update("jax_disable_most_optimizations", True)

RTOL, FEASIBLE, NEARBY = 1e-5, 1e-7, 1e-3


def constraints(problem, y):
    """The equalities, and the inequalities with our sign."""
    flat = lambda x: jnp.zeros(0) if x is None else ravel_pytree(x)[0]
    equalities, inequalities = map(flat, problem.constraint(y))
    return equalities, -inequalities


def solve(problem):
    run = lambda y0: iad.minimise(
        problem.objective,
        y0,
        problem.args,
        equalities=lambda y, _: constraints(problem, y)[0],
        inequalities=lambda y, _: constraints(problem, y)[1],
        bounds=problem.bounds,
        throw=False,
    )
    return jax.jit(run)(jnp.asarray(problem.y0, float))


def is_local_minimum(problem, y, objective):
    rows = jax.jit(lambda y: constraints(problem, y))
    violation = lambda y: np.max(np.r_[0, np.abs(rows(y)[0]), rows(y)[1]])
    reach, unit = NEARBY * (1e-3 + np.abs(y)), max(abs(objective(y)), 1)
    lower, upper = problem.bounds or (-np.inf, np.inf)
    near = np.maximum(lower, y - reach), np.minimum(upper, y + reach)
    found = scipy.optimize.minimize(
        lambda y: objective(y) / unit,
        np.clip(y + reach * np.random.default_rng(0).uniform(-0.5, 0.5, len(y)), *near),
        method="SLSQP",
        bounds=scipy.optimize.Bounds(*near),
        constraints=[
            {"type": "eq", "fun": lambda y: rows(y)[0]},
            {"type": "ineq", "fun": lambda y: -rows(y)[1]},
        ],
        tol=1e-13,
    )
    lower = found.fun < objective(y) / unit - 1e-7 and violation(found.x) < 1e-12
    return violation(y) < FEASIBLE and not lower


def listed_optimum(problem, objective):
    """Its listed value, or else the objective at its listed solution."""
    for read in (
        lambda: float(problem.expected_objective_value),
        lambda: objective(problem.expected_result),
    ):
        try:
            return read()
        except (AttributeError, NotImplementedError, TypeError):
            continue
    return None


def verdict(problem):
    sol, compiled = solve(problem), jax.jit(problem.objective)
    objective = lambda y: float(compiled(y, problem.args))
    if not sol.ok:
        return "failed", sol.result.name
    y, listed = np.asarray(sol.value), listed_optimum(problem, objective)
    note = f"{objective(y):.8g} in {sol.stats['steps']} steps; listed: {listed}"
    if not is_local_minimum(problem, y, objective):
        return "falsely ok", note
    if listed is None:
        return "at a local minimum, with none listed", note
    reached = objective(y) <= listed + RTOL * max(abs(listed), 1)
    return "at or below the listed optimum" if reached else "at a higher minimum", note


if __name__ == "__main__":
    groups = {}
    for problem in problems():
        if problem.name in (sys.argv[1:] or [problem.name]):
            kind, note = verdict(problem)
            groups.setdefault(kind, []).append(problem.name)
            print(f"{problem.name}: {kind} ({note})", flush=True)
            jax.clear_caches()
    for kind, names in groups.items():
        print(f"\n{len(names)} {kind}: {' '.join(names)}")
