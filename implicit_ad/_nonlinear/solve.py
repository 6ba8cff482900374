"""The path that every nonlinear problem takes: trace, iterate, check, differentiate."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.context import quiet
from .._core.failure import OnFailure, differentiate_if
from .._core.layout import Layout, as_arrays
from .._core.promotion import promote
from .._core.results import Code, Result, first_failure
from .._core.solution import Label, Solution
from .._core.tolerance import Tolerance
from .._core.tracing import trace
from .._core.trees import stop_gradient
from .._core.vectors import Vector, all_finite, max_norm
from .._implicit import square_residual
from .._linear.backend import System
from .._linear.choice import choose
from .adjoints import ImplicitAdjoint
from .problem import Problem
from .solvers.newton import Newton

_DEFAULT_TOLERANCES = {"float64": (1e-9, 1e-12), "float32": (1e-5, 1e-6)}


def root_find(
    fn: Callable,
    y0: PyTree,
    args: PyTree = None,
    *,
    solver: Any = None,
    adjoint: Any = None,
    has_aux: bool = False,
    max_steps: int = 256,
    throw: bool = True,
) -> Solution:
    """Solve `fn(y, args) = 0`."""
    on_failure = OnFailure.of(throw)
    solver, adjoint = solver or Newton(), adjoint or ImplicitAdjoint()
    pair = lambda out: out if has_aux else (out, None)

    def flat_fn(params: tuple, y: Vector) -> tuple[Vector, PyTree]:
        out, aux = pair(params[0](layout.unflatten(y), params[1]))
        return square_residual(out, layout, "fn"), aux

    # An inner solve that fails at a trial point must only reject that point.
    with quiet(True):
        y0 = promote(as_arrays(y0, "y0"), lambda y: pair(fn(y, args))[0], to_complex=True)
        layout = Layout.of(y0)
        y = layout.flatten(y0)
        traced = trace(flat_fn, (fn, args), y)
    backend = choose(
        solver.linear_solver, System(lambda y: traced(y)[0], y, layout, args)
    )
    tolerance = Tolerance.of(solver, layout, _DEFAULT_TOLERANCES)
    problem = Problem(traced, tolerance, backend, layout)
    y, aux, code, stats = _solve(problem, y, solver, adjoint, max_steps, on_failure)
    # Outside jit, so that an eager call raises a plain Python error.
    y, aux, ok = on_failure.report(code, (y, aux, code == Code.success))
    return Solution(layout.unflatten(y), ok, Result(code), stats, aux)


@eqx.filter_jit
def _solve(
    problem: Problem,
    y0: Vector,
    solver: Any,
    adjoint: Any,
    max_steps: int,
    on_failure: OnFailure,
) -> tuple[Vector, PyTree, Array, dict]:
    frozen, y0, solver = stop_gradient((problem, y0, solver))

    def step(carry: tuple) -> tuple:
        return *solver.step(frozen, *carry[:2]), carry[3] + 1

    y, _, done, steps = jax.lax.while_loop(
        lambda carry: ~carry[2] & (carry[3] < max_steps),
        step,
        (y0, solver.init(frozen, y0), jnp.array(False), 0),
    )
    code = first_failure((~all_finite(y), Code.diverged), (~done, Code.max_steps))
    ok = code == Code.success

    def attach(inputs: tuple[Problem, Vector]) -> tuple[Vector, PyTree]:
        y = adjoint.attach(*inputs, throw=on_failure is OnFailure.RAISE)
        return y, inputs[0].aux(y)

    if on_failure is OnFailure.RAISE:
        y_out, aux = attach((problem, y))
    else:
        y_out, aux = differentiate_if(ok, attach, (problem, y), (y, frozen.aux(y)))
    stats = {
        "steps": steps,
        "residual_norm": max_norm(frozen.residual(y)),
        "linear_solver": Label(problem.backend.name),
    }
    return y_out, aux, code, stats
