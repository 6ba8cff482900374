"""The path of a constrained problem: trace, iterate, differentiate."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..._compile.calls import as_solve
from ..._compile.context import spanned, step_limit
from ..._compile.trees import select, stop_gradient
from ..._core.failure import OnFailure
from ..._core.layout import Layout
from ..._core.results import Code, ConstrainedResult, first_failure
from ..._core.solution import Label, Solution
from ..._core.vectors import Vector
from ..._linear.backend import Backend, System
from ..._linear.choice import choose, dense_backend
from ..._linear.saddle import Reduced, Regularised
from ..accuracy import Accuracy
from ..adjoints import ImplicitAdjoint, Run, differentiable
from ..bounds import Box
from ..flatten import flatten, smoothing_of
from ..solvers.newton import Newton, Robust
from .attempts import Best
from .conditions import Conditions
from .loop import Loop
from .newton import equilibration
from .program import Program

# Matrices are formed for so many unknowns, or for any up to so many entries if not
# sparse.
_MAX_DENSE, _MAX_ENTRIES = 256, 2**24


def solve_constrained(kind: Any, fn: Any, y0: PyTree, args: Any, given: Any) -> Solution:
    """Minimise under the constraints and other keywords that are `given`."""
    solver, adjoint = Newton() if given.solver is None else given.solver, given.adjoint
    _validate(solver, adjoint)
    on_failure, functions = (
        OnFailure.of(given.throw),
        (given.equalities, given.inequalities),
    )
    traced, y, layout = flatten(kind, fn, y0, args, given.has_aux)
    box, smoothing = Box.of(given.bounds, layout), smoothing_of(given.smoothing, y)
    typical = y if box is None else box.typical(y)
    accuracy = Accuracy.of(
        solver, layout, typical, solver._default_rtol(True, y.size), None
    )
    program = Program.of(kind(traced, accuracy, box, None, layout), functions, args, y)
    if not len(program.rows) and box is None:
        # The loop needs a row, and one of minus infinity never binds.
        program = replace(
            program, problem=replace(program.problem, box=Box.of((None, None), layout))
        )
    unset: Any = None  # The backend is chosen from the conditions.
    fn = program.problem.fn
    conditions = Conditions(fn, accuracy, None, unset, layout, program=program)
    backend = derivative = _backend(solver.linear_solver, conditions, y)
    if adjoint.linear_solver is not None:
        derivative = _backend(adjoint.linear_solver, conditions, y)

    steps = int(given.max_steps) if given.history else step_limit(int(given.max_steps))
    settings = steps, bool(given.history), bool(given.progress)
    inputs = stop_gradient((program, backend, derivative, y, smoothing))
    found, code, worst, stats, history = _iterate(inputs, settings)
    z, correction, binding, exact, regularised = found
    near = replace(conditions, backend=regularised, binding=binding)
    near = replace(near, smoothing=smoothing, exact=exact)
    ok = code == Code.success
    usable = ok | (given.accept_unconverged & (code == Code.max_steps))
    run = Run(on_failure is OnFailure.RAISE, None, correction)
    z, aux = differentiable((adjoint, near, z, run), usable, given.has_aux)
    result = ConstrainedResult.of(code, worst, program.rows.names)
    failure = jnp.where(usable, 0, result._key)
    z, aux, ok = on_failure.report(failure, (z, aux, ok), result._messages)
    stats = vars(stats) | {"linear_solver": Label(backend.name)}
    value, multipliers = (
        layout.unflatten(z[: y.size]),
        program.rows.unflatten(z[y.size :]),
    )
    return Solution(
        value, ok, result, stats, aux, history=history, multipliers=multipliers
    )


def _backend(linear_solver: Any, conditions: Conditions, y: Vector) -> Backend:
    program: Any = conditions.program
    n, m = y.size, len(program.rows)
    if getattr(linear_solver, "preconditioner", None) is not None:
        raise ValueError(
            "With constraints a `preconditioner` has no use, since the matrix holds the "
            "multipliers too and changes with the active set. Leave `linear_solver` out."
        )
    fits = linear_solver is None and n * (n + m) <= _MAX_ENTRIES
    if not (fits and n <= _MAX_DENSE):
        z, whole = jnp.zeros(n + m, y.dtype), replace(conditions, binding=program.general)
        backend = choose(linear_solver, System(whole.residual, z, Layout.of(z)))
        if backend.name in ("multigrid", "sparse") or not fits:
            return backend
    z = jnp.zeros(n + min(n, m), y.dtype)
    inner = dense_backend(System(lambda z: z, z, Layout.of(z)))
    return Reduced(inner.name, inner, n)


# Compiled apart from the derivative, so that outside jit every mode shares the loop.
@eqx.filter_jit
def _iterate(inputs: tuple, settings: tuple) -> tuple:
    program, backend, derivative, y, smoothing = inputs
    size, problem = y.size + len(program.rows), program.problem
    valid = problem.accuracy.tolerance.valid & (
        True if smoothing is None else smoothing >= 0
    )
    bounded = True if problem.box is None else problem.box.valid
    unsound = first_failure(
        (~valid, Code.bad_settings), (~jnp.array(bounded), Code.bad_bounds)
    )

    def stage(last: tuple, target: Any) -> tuple:
        y, skip = last
        end = Loop(program, backend, y, target, *settings).run(skip)
        return (end.best.y, end.attempt.code != 0), (
            end.best,
            end.attempt.code,
            end.stats,
            end.history,
        )

    def run() -> tuple:
        if smoothing is None:
            _, outcome = stage((y, unsound != 0), None)
            return outcome, outcome[0], jnp.array(True)
        # One place in the program serves the solution and the smoothed point.
        targets = jnp.stack([0 * smoothing, smoothing])
        both: Any = jax.lax.scan(stage, (y, unsound != 0), targets)[1]
        outcome, (centre, code, *_) = (
            jax.tree.map(lambda x, i=i: x[i], both) for i in (0, 1)
        )
        smoothed = (code == 0) & (smoothing > 0)
        return outcome, select(smoothed, centre, outcome[0]), smoothed | (smoothing == 0)

    (best, code, stats, history), centre, sound = as_solve(run)
    joined = lambda best: jnp.concatenate([best.y, program.split(best.multipliers)[0]])
    correction = jnp.zeros(size, y.dtype).at[: y.size].set(centre.correction)
    scales = _scales(program, centre, smoothing)
    regularised = Regularised(derivative.name, derivative, scales, y.size)
    exact = None if smoothing is None else joined(best)
    found = joined(centre), correction, centre.binding, exact, regularised
    code = first_failure(
        (unsound != 0, unsound), (code != 0, code), (~sound, Code.no_centre)
    )
    return found, code, best.worst, stats, jax.tree.map(lambda x: x[:-1], history)


def _scales(program: Program, point: Best, smoothing: Any) -> Vector:
    """Those of the Jacobian of `Conditions`."""
    k = jnp.zeros_like(point.objective) if smoothing is None else smoothing
    soft = point.binding & ~program.equal & (k > 0)
    compliance = jnp.where(soft, k / point.multipliers**2, 0)
    diagonal, free = jnp.zeros_like(point.y), True
    if program.problem.box is not None:
        _, lower, upper = program.split(jnp.where(soft, 1 / compliance, 0))
        _, below, above = program.split(point.binding & ~soft)
        diagonal, free = lower + upper, ~(below | above)
    general = (program.split(x)[0] for x in (compliance, point.binding))
    return equilibration(point.units, diagonal, free, *general)


def _validate(solver: Any, adjoint: Any) -> None:
    if type(solver) not in (Newton, Robust):
        raise TypeError(
            f"`{type(solver).__name__}` cannot take constraints or `smoothing`. Leave "
            "`solver` out, or pass `iad.Newton(...)` to set the tolerances."
        )
    if not isinstance(adjoint, ImplicitAdjoint):
        raise TypeError(
            f"`{type(adjoint).__name__}` cannot take constraints or `smoothing`. Leave "
            "`adjoint` out, or pass `iad.ImplicitAdjoint(...)`."
        )
    if spanned.value:
        raise ValueError(
            "Constraints and `smoothing` cannot span the devices of a `shard_map`. "
            "Use `jit` with a `NamedSharding`."
        )
