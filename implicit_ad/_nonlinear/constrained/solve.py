"""The path of a constrained problem: trace, iterate, differentiate."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..._compile.calls import as_solve
from ..._compile.context import spanned, step_limit
from ..._compile.trees import select, stop_gradient, take
from ..._core.failure import OnFailure
from ..._core.layout import Layout
from ..._core.results import Code, ConstrainedResult, first_failure
from ..._core.solution import History, Label, Solution
from ..._core.vectors import Count, Flag, Scalar, Vector
from ..._linear.backend import Backend, System
from ..._linear.choice import choose, dense_backend
from ..._linear.dense import MAX_DENSE
from ..._linear.saddle import Reduced, Regularised
from ..._linear.whitening import Whitened
from ..accuracy import Accuracy
from ..adjoints import ImplicitAdjoint, Run, differentiable
from ..bounds import Box
from ..driver import Stats
from ..flatten import flatten, smoothing_of
from ..solvers.newton import Newton, Robust
from .check import Tested
from .conditions import Conditions
from .loop import Loop
from .program import Program
from .warm import Warm, free_fit, without_rounding

# Matrices that are not sparse are formed up to so many entries.
_MAX_ENTRIES = 2**24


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
    # The accuracy and the backend are chosen once the constraints have been traced.
    unset: Any = None
    program = Program.of(kind(traced, unset, box, unset, layout), functions, args, y)
    if len(program.rows):
        y = without_rounding(
            stop_gradient(program.constraints), stop_gradient(y), layout.eps
        )
    typical, rtols = (
        y if box is None else box.typical(y),
        solver._default_rtol(True, y.size),
    )
    accuracy = Accuracy.of(solver, layout, typical, rtols, None)
    program = replace(program, problem=replace(program.problem, accuracy=accuracy))
    if not len(program.rows) and box is None:
        # The loop needs a row, and one of minus infinity never binds.
        program = replace(
            program, problem=replace(program.problem, box=Box.of((None, None), layout))
        )
    fn = program.problem.fn
    conditions = Conditions(fn, accuracy, None, unset, layout, program=program)
    backend = derivative = _backend(solver.linear_solver, conditions, y)
    if adjoint.linear_solver is not None:
        derivative = _backend(adjoint.linear_solver, conditions, y)

    steps = int(given.max_steps) if given.history else step_limit(int(given.max_steps))
    settings = steps, bool(given.history), bool(given.progress)
    warm = None
    if given.multipliers is not None:
        warm = program.rows.flatten(given.multipliers, y.dtype)
    free = None
    if warm is None and smoothing is None:
        free = free_fit(program, traced, y)
    inputs = stop_gradient((program, backend, y, warm, free, smoothing))
    found = _iterate(inputs, settings)
    code, z, evidence = found.code, found.centre.z, found.centre.evidence
    if derivative is not backend:
        evidence = replace(evidence, conditioning=None, factors=None)
    regularised = Regularised(derivative.name, derivative, found.centre.scales, y.size)
    near = replace(conditions, backend=regularised, binding=found.centre.binding)
    near = replace(near, smoothing=smoothing, exact=found.exact)
    ok = code == Code.success
    usable = ok | (given.accept_unconverged & (code == Code.max_steps))
    run = Run(on_failure is OnFailure.RAISE, None, evidence)
    z, aux = differentiable((adjoint, near, z, run), usable, given.has_aux)
    result = ConstrainedResult.of(code, found.worst, program.rows.names)
    failure = jnp.where(usable, 0, result._key)
    z, aux, ok = on_failure.report(failure, (z, aux, ok), result._messages)
    stats = vars(found.stats) | {"linear_solver": Label(backend.name)}
    value, multipliers = (
        layout.unflatten(z[: y.size]),
        program.rows.unflatten(z[y.size :]),
    )
    return Solution(
        value, ok, result, stats, aux, history=found.history, multipliers=multipliers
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
    if not (fits and n <= MAX_DENSE):
        z, whole = jnp.zeros(n + m, y.dtype), replace(conditions, binding=program.general)
        backend = choose(linear_solver, System(whole.residual, z, Layout.of(z)))
        if backend.name in ("multigrid", "sparse") or not fits:
            return backend
    z = jnp.zeros(n + min(n, m), y.dtype)
    inner = dense_backend(System(lambda z: z, z, Layout.of(z)))
    if program.factored:
        inner = Whitened(inner.name, inner, n)
    return Reduced(inner.name, inner, n)


class _Outcome(NamedTuple):
    """The derivative is taken at the `centre`. With smoothing, the value is `exact`."""

    centre: Tested
    exact: Vector | None
    code: Count
    worst: Count
    stats: Stats
    history: History | None


# Compiled apart from the derivative, so that outside jit every mode shares the loop.
@eqx.filter_jit
def _iterate(inputs: tuple, settings: tuple) -> _Outcome:
    program, backend, y0, multipliers, free, smoothing = inputs
    unsound, warm = _unsound(program, multipliers, smoothing), None
    if multipliers is not None:
        warm = Warm(jnp.array(True), program.problem.clip(y0), multipliers, None)
    if free is not None:
        warm = Warm.by_fitting(program, free, y0, settings)

    def stage(last: tuple[Vector, Flag], target: Scalar | None) -> tuple:
        end, tested = Loop(program, backend, last[0], warm, target, *settings).run(
            last[1]
        )
        rows = jax.tree.map(lambda x: x[:-1], end.history)
        outcome = _Outcome(
            tested, None, end.attempt.code, end.best.worst, end.stats, rows
        )
        return (end.best.y, outcome.code != 0), outcome

    def run() -> _Outcome:
        if smoothing is None:
            return stage((y0, unsound != 0), None)[1]
        # One place in the program serves the solution and the smoothed point.
        targets = jnp.stack([0 * smoothing, smoothing])
        both: _Outcome = jax.lax.scan(stage, (y0, unsound != 0), targets)[1]
        sharp, smooth = take(both, 0), take(both, 1)
        smoothed = (smooth.code == 0) & (smoothing > 0)
        lost = ~smoothed & (smoothing != 0), Code.no_centre
        return sharp._replace(
            centre=select(smoothed, smooth.centre, sharp.centre),
            exact=sharp.centre.z,
            code=first_failure((sharp.code != 0, sharp.code), lost),
        )

    found = as_solve(run)
    # A solve that was not started holds its guess.
    guess = found.centre.z.at[: y0.size].set(program.problem.clip(y0))
    unstarted = found._replace(centre=found.centre._replace(z=guess), code=unsound)
    if found.exact is not None:
        unstarted = unstarted._replace(exact=guess)
    return select(unsound != 0, unstarted, found)


def _unsound(program: Program, warm: Vector | None, smoothing: Scalar | None) -> Count:
    """The code of any setting that is out of range."""
    problem, usable = program.problem, jnp.array(True)
    valid = problem.accuracy.tolerance.valid & (smoothing is None or smoothing >= 0)
    if warm is not None:
        signed = jnp.arange(warm.size) < program.rows.sizes[0]
        usable = jnp.all(jnp.isfinite(warm) & (signed | (warm >= 0)))
    return first_failure(
        (~valid, Code.bad_settings),
        (problem.box is not None and ~problem.box.valid, Code.bad_bounds),
        (~usable, Code.bad_multipliers),
    )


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
