"""The protocol of a nonlinear solver."""

import abc
from typing import Any

import equinox as eqx
from jaxtyping import PyTree

from ..._core.vectors import Flag, Vector
from ..problem import Problem


class AbstractNonlinearSolver(eqx.Module):
    """The base class of nonlinear solvers."""

    rtol: Any = None
    atol: PyTree = None
    linear_solver: Any = None

    @abc.abstractmethod
    def init(self, problem: Problem, y: Vector) -> PyTree:
        """The state before the first step."""

    @abc.abstractmethod
    def step(
        self, problem: Problem, y: Vector, state: PyTree
    ) -> tuple[Vector, PyTree, Flag]:
        """The next iterate and state, and whether to stop."""
