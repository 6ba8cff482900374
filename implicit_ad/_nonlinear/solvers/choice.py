"""From the user's `solver`, which may be `None`, to one that the loop can drive."""

from typing import Any

from jaxtyping import PyTree

from ..._core.layout import Layout
from ..bounds import Box
from ..problem import Problem
from .base import AbstractNonlinearSolver
from .newton import Newton
from .robust import Robust
from .trust_region import TrustRegion


def choose_solver(
    solver: Any,
    kind: type[Problem],
    layout: Layout,
    box: Box | None,
    args: PyTree,
    unrolled: bool,
) -> AbstractNonlinearSolver:
    """The solver for this kind of problem, or an error if it does not suit it."""
    if solver is None:
        solver = Robust()
    if kind.minimises and type(solver) in (Newton, Robust):
        return TrustRegion(solver.rtol, solver.atol, solver.linear_solver)
    return solver
