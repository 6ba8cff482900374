"""How a nonlinear solve is differentiated."""

from typing import Any

import equinox as eqx

from .._core.vectors import Vector
from .._implicit import implicit_jvp
from .problem import Problem


class ImplicitAdjoint(eqx.Module):
    """The implicit function theorem: exact, in every mode and to any order."""

    linear_solver: Any = None

    def attach(self, problem: Problem, y: Vector, throw: bool) -> Vector:
        return implicit_jvp(
            lambda _, y: (y, None),
            lambda y, _, problem, __: problem.residual(y),
            problem,
            y,
            linear_solver=problem.backend,
            throw=throw,
        )[0]
