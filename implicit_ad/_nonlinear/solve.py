"""The path that every nonlinear problem takes: trace, iterate, check, differentiate."""

import numbers
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._compile.calls import as_solve, one_kernel, unless_many
from .._compile.context import cannot_tighten, step_limit
from .._compile.trees import stop_gradient, take, when
from .._core.failure import OnFailure
from .._core.mistakes import require, wrong_kind
from .._core.results import Code, Result, first_failure
from .._core.samples import Samples
from .._core.solution import Label, Solution
from .._core.vectors import Vector
from .._linear.backend import System
from .._linear.choice import choose
from .._linear.whitening import Whitened
from .accuracy import Accuracy
from .adjoints import AbstractNonlinearAdjoint, ImplicitAdjoint, Run, differentiable
from .batches import plain_newton
from .bounds import Box
from .complementarity import Complementarity
from .constrained.path import follow
from .constrained.solve import solve_constrained
from .driver import Driver, Outcome
from .flatten import flatten, smoothing_of
from .problem import Fit, FixedPoint, Problem
from .solvers.anderson import Anderson
from .solvers.base import Method
from .solvers.choice import as_method, choose_solver
from .solvers.external import Answer, External
from .solvers.newton import Newton, Robust

_CONSTRAINED = "equalities", "inequalities", "smoothing", "multipliers"
# With no more unknowns, Newton's method soon finds the active set by itself.
_MAX_WITHOUT_PATH = 32


def solve(kind: Any, fn: Callable, y0: PyTree, args: Any, **keywords: Any) -> Solution:
    """Solve a problem of the given `kind`. The other arguments are `root_find`'s."""
    given = SimpleNamespace(**keywords)
    on_failure, lenient = OnFailure.of(given.throw), given.accept_unconverged
    adjoint = ImplicitAdjoint() if given.adjoint is None else given.adjoint
    _validate(adjoint, given.max_steps)
    if not isinstance(adjoint, ImplicitAdjoint):
        cannot_tighten(
            f"No tolerance controls the error of `{type(adjoint).__name__}`. Check with "
            "the default `adjoint`, and measure this one with `compare_adjoints`."
        )
    if given.progress:
        require("tqdm", "progress")
    if adjoint.unrolls and keywords.get("smoothing") is not None:
        raise ValueError("`smoothing` cannot be unrolled. Leave `adjoint` out.")
    if kind.minimises and any(keywords[name] is not None for name in _CONSTRAINED):
        given.adjoint = adjoint
        return solve_constrained(kind, fn, y0, args, given)
    traced, y, layout = flatten(kind, fn, y0, args, given.has_aux)
    axis = keywords.get("batch_axis")
    samples = None if axis is None else Samples.along(axis, layout)
    box, throw = Box.of(given.bounds, layout), on_failure is OnFailure.RAISE
    solver = choose_solver(given.solver, kind, y.size, box is not None, adjoint.unrolls)
    if isinstance(solver, External):
        solver = Answer.of(solver, y, layout, args, throw)
    rtols = solver._default_rtol(kind.minimises, y.size)
    typical = y if box is None else box.typical(y)
    accuracy = Accuracy.of(solver, layout, typical, rtols, samples)

    problem = kind(traced, accuracy, None, None, layout, adjoint.unrolls)
    contracts = kind is FixedPoint and isinstance(solver, Anderson)
    system = System(
        problem.residual, y, layout, args, contracts=contracts, samples=samples
    )
    backend = derivative = choose(solver.linear_solver, system)
    # The derivative may have a linear solver of its own, and only it may be lenient.
    requested = getattr(adjoint, "linear_solver", None)
    if requested is not None or (lenient and not backend.direct):
        requested = solver.linear_solver if requested is None else requested
        derivative = choose(requested, replace(system, lenient=lenient))
    problem, method = replace(problem, box=box, backend=backend), as_method(solver, kind)
    # These hold a row for each step, so a check gives them no more unless it must.
    fixed = adjoint.unrolls or (given.history and not lenient)
    steps = int(given.max_steps) if fixed else step_limit(int(given.max_steps))
    settings = steps, bool(given.history), bool(given.progress)
    if kind is Complementarity:
        smoothing = smoothing_of(given.smoothing, y)
        inputs = stop_gradient((problem, method, y, smoothing))
        outcome, found = _complement(inputs, settings)
        problem = replace(problem, **found)
    else:
        outcome = _iterate(stop_gradient((problem, method, y)), settings)

    evidence = outcome.evidence
    # What the test found of the Jacobian holds only if the rule has the same one.
    modelled = kind in (Fit, Complementarity) or (kind.minimises and backend.dense)
    if modelled or lenient or derivative is not backend:
        evidence = replace(evidence, conditioning=None, factors=None)
    if kind is Fit and derivative.dense:
        derivative = Whitened(derivative.name, derivative, y.size)
    near = replace(problem, backend=derivative)
    replay = eqx.Partial(_replay, stop_gradient(method), y, outcome.reached, settings[0])
    run = Run(throw, replay if adjoint.unrolls else None, evidence)
    ok = outcome.code == Code.success
    usable = ok | (lenient & (outcome.code == Code.max_steps))
    near = near if outcome.held is None else replace(near, held=outcome.held)
    y, aux = differentiable((adjoint, near, outcome.y, run), usable, given.has_aux)
    # Outside jit, so that an eager call raises a plain Python error.
    y, aux, ok = on_failure.report(jnp.where(usable, 0, outcome.code), (y, aux, ok))
    stats = vars(outcome.stats) | {"linear_solver": Label(backend.name)}
    result, history = Result(outcome.code), outcome.history
    return Solution(layout.unflatten(y), ok, result, stats, aux, history=history)


# Compiled apart from the derivative, so that outside jit every mode shares the loop.
@eqx.filter_jit
def _iterate(inputs: tuple[Problem, Method, Vector], settings: tuple) -> Outcome:
    (problem, solver, _), (steps, *watched) = inputs, settings

    def run(inputs: Any, skip: Any = False) -> Outcome:
        driver = Driver(*inputs, *settings)
        return as_solve(lambda: driver.run(skip))

    def run_many(inputs: Any) -> Outcome:
        outcome, settled = one_kernel(lambda: plain_newton(inputs[0], inputs[2], steps))
        return when(~settled, lambda: run(inputs, settled), outcome)

    plain = type(solver) in (Newton, Robust) and problem.box is None
    if plain and problem.backend.tiny and not (any(watched) or problem.unrolled):
        return unless_many(run, run_many, inputs)
    return run(inputs)


@eqx.filter_jit
def _complement(inputs: tuple, settings: tuple) -> tuple[Outcome, dict]:
    """The outcome, and the fields that the problem needs for its derivative."""
    problem, solver, y, smoothing = inputs
    problem = problem.weighted(problem.clip(y))

    def stage(y: Vector, k: Any) -> tuple[Vector, Outcome]:
        smoothed, steps = replace(problem, smoothing=k), 0
        if type(solver) is Robust and not problem.unrolled and y.size > _MAX_WITHOUT_PATH:
            y, steps = as_solve(lambda: follow(smoothed, y, settings[0], k))
        outcome = _iterate((smoothed, solver, y), settings)
        counts = {"factorisations": outcome.stats.factorisations + steps}
        return outcome.y, replace(outcome, stats=replace(outcome.stats, **counts))

    if smoothing is None:
        outcome, exact = stage(y, None)[1], None
    else:
        # One place in the program serves the solution and the smoothed point.
        _, both = jax.lax.scan(stage, y, jnp.stack([0 * smoothing, smoothing]))
        outcome, centre = take(both, 0), take(both, 1)
        held = problem.solved(outcome.y).held
        ok, valid = outcome.code == Code.success, smoothing >= 0
        exact = jnp.where(ok, problem.box.snap(outcome.y, held), outcome.y)
        code = first_failure(
            (~valid, Code.bad_settings),
            (~ok, outcome.code),
            (centre.code != Code.success, Code.no_centre),
        )
        y = jnp.where(code == Code.success, centre.y, exact)
        outcome = replace(outcome, y=y, code=code, evidence=centre.evidence)
    noise = outcome.evidence.noise.astype(y.dtype) * outcome.evidence.units
    solved = replace(problem, smoothing=smoothing).solved(outcome.y, noise)
    found = {"weights": problem.weights, "held": solved.held}
    return outcome, found | {"smoothing": smoothing, "exact": exact}


def _replay(solver: Method, y0: Vector, steps: Array, most: int, problem: Any) -> Vector:
    """The iterate after `steps` steps, from a loop that every mode can differentiate."""
    problem = replace(problem, held=None) if hasattr(problem, "held") else problem

    @jax.checkpoint
    def body(carry: tuple, k: Array) -> tuple[tuple, None]:
        return when(k < steps, lambda: solver.step(problem, *carry)[:2], carry), None

    start = problem.clip(y0), solver.init(problem, problem.clip(y0))
    return jax.lax.scan(body, start, jnp.arange(most, dtype=jnp.int32))[0][0]


def _validate(adjoint: Any, steps: Any) -> None:
    if not isinstance(adjoint, AbstractNonlinearAdjoint):
        wanted = "a nonlinear adjoint of implicit_ad, such as `iad.ImplicitAdjoint()`"
        raise wrong_kind("adjoint", wanted, adjoint)
    if not (isinstance(steps, numbers.Integral) and 0 <= int(steps) < 2**31):
        raise ValueError(f"`max_steps` must be a Python integer from zero: {steps!r}.")
