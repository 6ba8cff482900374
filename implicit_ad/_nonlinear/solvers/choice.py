"""From the user's `solver`, which may be `None`, to one that the loop can drive."""

from typing import Any

import optimistix as optx

from ..._core.mistakes import wrong_kind
from ..problem import FixedPoint, Minimum, Problem
from .anderson import Anderson
from .base import AbstractNonlinearSolver, Method
from .brent import Brent
from .external import External
from .newton import Newton, Robust
from .optimistix import BRACKETING, DERIVATIVE_FREE, Optimistix, innermost
from .stepping import Stepper
from .trust_region import TrustRegion


def choose_solver(solver: Any, kind: Any, n: int, bounded: bool, unrolled: bool) -> Any:
    """The solver for this job, or an error that says why the user's cannot do it."""
    core = innermost(solver)
    name = type(core).__name__
    if isinstance(core, (Brent, *BRACKETING)):
        if n != 1:
            raise ValueError(
                f"`{name}` solves for one real scalar, but `y0` holds {n} real "
                "numbers. Use `jax.vmap` for a batch, or another solver for a system."
            )
        if not bounded:
            raise ValueError(f"`{name}` needs a bracket: pass `bounds=(lower, upper)`.")
    if kind is Minimum and isinstance(core, optx.AbstractLeastSquaresSolver):
        raise TypeError(f"`{name}` needs residuals: use it with `least_squares`.")
    if kind is not FixedPoint and isinstance(core, optx.AbstractFixedPointSolver):
        raise TypeError(f"`{name}` needs a map: use it with `fixed_point`.")
    if unrolled and isinstance(core, (Brent, External, *DERIVATIVE_FREE)):
        raise ValueError(
            f"`UnrolledAdjoint` cannot differentiate the steps of `{name}`. Use "
            "`ImplicitAdjoint`."
        )
    if solver is None:
        solver = Anderson() if kind is FixedPoint else Robust()
    if kind.minimises and type(solver) in (Newton, Robust):
        # A root of the gradient might as well be a maximum.
        return TrustRegion(solver.rtol, solver.atol, solver.linear_solver)
    if isinstance(solver, optx.AbstractIterativeSolver):
        return Optimistix.of(solver)
    if not isinstance(solver, AbstractNonlinearSolver | External):
        wanted = (
            "a nonlinear solver such as `iad.Newton()`, an Optimistix solver, or a "
            "function wrapped in `External`"
        )
        raise wrong_kind("solver", wanted, solver)
    return solver


def as_method(solver: AbstractNonlinearSolver, kind: type[Problem]) -> Method:
    """`solver`, or what drives it by its `step`.

    That is for a user's solver, also one that changes one of ours, and for a root finder
    that is given an objective.
    """
    ours = type(solver).step.__module__.startswith(__package__)
    if ours and isinstance(solver, Method) and kind.minimises == solver._gauss_newton:
        return solver
    return Stepper(solver=solver)
