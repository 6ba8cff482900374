"""The path that every nonlinear problem takes: trace, iterate, check, differentiate."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._compile.calls import in_groups, one_kernel, unless_many
from .._compile.trees import stop_gradient, when
from .._core.extras import require
from .._core.failure import OnFailure, differentiate_if
from .._core.mistakes import wrong_kind
from .._core.results import Code, Result
from .._core.solution import Label, Solution
from .._core.vectors import Vector
from .._linear.backend import Backend, System
from .._linear.choice import choose
from .._linear.refinement import refined
from .accuracy import Accuracy
from .adjoints import AbstractNonlinearAdjoint, ImplicitAdjoint, Run
from .batches import plain_newton
from .bounds import Box
from .driver import Driver, Outcome, Settings
from .flatten import flatten
from .problem import Problem
from .solvers.base import AbstractNonlinearSolver, Method
from .solvers.choice import as_method, choose_solver, require_suitable
from .solvers.external import Answer, External
from .solvers.newton import Newton, Robust


@dataclasses.dataclass(frozen=True)
class Options:
    """The user's keywords, as `root_find` describes them."""

    solver: Any
    adjoint: Any
    bounds: Any
    has_aux: bool
    accept_unconverged: bool
    settings: Settings


class _Plan(eqx.Module):
    """How to solve a problem and differentiate it. `backend` is the derivative's."""

    solver: Method
    adjoint: AbstractNonlinearAdjoint
    backend: Backend
    max_steps: int = eqx.field(static=True)
    has_aux: bool = eqx.field(static=True)
    accept_unconverged: bool = eqx.field(static=True)
    on_failure: OnFailure = eqx.field(static=True)


def solve(
    kind: type[Problem],
    fn: Callable,
    y0: PyTree,
    args: PyTree,
    options: Options,
    throw: bool,
) -> Solution:
    """Solve a problem of the given `kind`. The arguments are those of `root_find`."""
    on_failure = OnFailure.of(throw)
    adjoint = ImplicitAdjoint() if options.adjoint is None else options.adjoint
    _validate(adjoint, options.settings.max_steps)
    if options.settings.progress:
        require("tqdm", "progress")
    traced, y, layout = flatten(kind, fn, y0, args, options.has_aux)
    box = Box.of(options.bounds, layout)
    require_suitable(options.solver, kind, y.size, box is not None, adjoint.unrolls)
    solver = choose_solver(options.solver, kind)
    if isinstance(solver, External):
        solver = Answer.of(solver, y, layout, args, on_failure is OnFailure.RAISE)
    rtols = solver._default_rtol(kind.minimises, y.size)
    accuracy = Accuracy.of(
        solver, layout, y if box is None else box.typical(y), rtols, solver._zero
    )

    unbounded = kind(traced, accuracy, None, None, layout)  # type: ignore[arg-type]
    system = System(unbounded.residual, y, layout, args)
    backends = _backends(solver, adjoint, system, options.accept_unconverged)
    problem = kind(traced, accuracy, box, backends[0], layout, adjoint.unrolls)
    derivative = refined(backends[1]) if kind.minimises else backends[1]
    method, settings = as_method(solver, kind), options.settings
    flags = options.has_aux, options.accept_unconverged
    plan = _Plan(method, adjoint, derivative, int(settings.max_steps), *flags, on_failure)
    outcome = _iterate(*stop_gradient((problem, method, y)), settings)
    y, aux = _differentiable(problem, y, outcome, plan)
    code, stats = outcome.code, outcome.stats | {"linear_solver": Label(backends[0].name)}

    # Outside jit, so that an eager call raises a plain Python error.
    failure = jnp.where(_is_acceptable(code, options.accept_unconverged), 0, code)
    y, aux, ok = on_failure.report(failure, (y, aux, code == Code.success))
    return Solution(
        layout.unflatten(y), ok, Result(code), stats, aux, history=outcome.history
    )


def _backends(
    solver: AbstractNonlinearSolver, adjoint: Any, system: System, lenient: bool
) -> tuple[Backend, Backend]:
    """The linear solvers for the solve, which is never lenient, and the derivative."""
    backend = choose(solver.linear_solver, system)
    requested = getattr(adjoint, "linear_solver", None)
    if requested is None and (backend.direct or not lenient):
        return backend, backend
    requested = solver.linear_solver if requested is None else requested
    return backend, choose(requested, dataclasses.replace(system, lenient=lenient))


# Compiled apart from the derivative, so that outside jit every mode shares the loop.
@eqx.filter_jit
def _iterate(problem: Problem, solver: Method, y0: Vector, settings: Settings) -> Outcome:
    def run(problem: Problem, solver: Method, y0: Vector, skip: Any = False) -> Outcome:
        driver = Driver(problem, solver, y0, settings)
        return one_kernel(lambda: driver.run(skip), tiny=problem.backend.tiny)

    def run_many(problem: Problem, solver: Method, y0: Vector) -> Outcome:
        newton = lambda: plain_newton(problem, y0, settings.max_steps)
        outcome, settled = in_groups(newton)
        return when(~settled, lambda: run(problem, solver, y0, settled), outcome)

    watched = settings.history or settings.progress or problem.unrolled
    plain = type(solver) in (Newton, Robust) and problem.box is None and not watched
    if plain and problem.backend.tiny:
        return unless_many(run, run_many, problem, solver, y0)
    return run(problem, solver, y0)


@eqx.filter_jit
def _differentiable(
    problem: Problem, y0: Vector, outcome: Outcome, plan: _Plan
) -> tuple[Vector, PyTree]:
    """The answer and the aux there, with their derivatives."""
    frozen, solver = stop_gradient((problem, plan.solver))
    near = dataclasses.replace(problem, backend=plan.backend)
    if outcome.held is not None:
        near = dataclasses.replace(near, held=outcome.held)  # type: ignore[call-arg]
    replay = _Replay(solver, y0, outcome.reached, plan.max_steps)
    throw = plan.on_failure is OnFailure.RAISE
    run = Run(throw, replay if plan.adjoint.unrolls else None, outcome.correction)

    def attach(inputs: tuple) -> tuple[Vector, PyTree]:
        adjoint, problem, y, run = inputs
        y = problem.on_bounds(adjoint.attach(problem, y, run))
        return y, problem.aux(y) if plan.has_aux else None

    inputs = plan.adjoint, near, outcome.y, run
    if throw:
        return attach(inputs)
    fallback = outcome.y, frozen.aux(outcome.y) if plan.has_aux else None
    usable = _is_acceptable(outcome.code, plan.accept_unconverged)
    return differentiate_if(usable, attach, inputs, fallback)


class _Replay(eqx.Module):
    """The iterate after `steps` steps, from a loop that every mode can differentiate."""

    solver: Method
    y0: Vector
    steps: Array
    max_steps: int = eqx.field(static=True)

    def __call__(self, problem: Problem) -> Vector:
        if getattr(problem, "held", None) is not None:
            problem = dataclasses.replace(problem, held=None)  # type: ignore[call-arg]

        @jax.checkpoint
        def body(carry: tuple, k: Array) -> tuple[tuple, None]:
            advance = lambda: self.solver.step(problem, *carry)[:2]
            return when(k < self.steps, advance, carry), None

        y0 = problem.clip(self.y0)
        start = y0, self.solver.init(problem, y0)
        return jax.lax.scan(body, start, jnp.arange(self.max_steps, dtype=jnp.int32))[0][
            0
        ]


def _is_acceptable(code: Array, accept_unconverged: bool) -> Array:
    return (code == Code.success) | (accept_unconverged & (code == Code.max_steps))


def _validate(adjoint: Any, max_steps: Any) -> None:
    if not isinstance(adjoint, AbstractNonlinearAdjoint):
        wanted = "a nonlinear adjoint of implicit_ad, such as `iad.ImplicitAdjoint()`"
        raise wrong_kind("adjoint", wanted, adjoint)
    if not (isinstance(max_steps, numbers.Integral) and 0 <= int(max_steps) < 2**31):
        raise ValueError(
            f"`max_steps` must be a Python integer, zero or more, but is {max_steps!r}."
        )
