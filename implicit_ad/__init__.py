"""Differentiate through roots, fixed points, fits, stiff ODEs and DAEs."""

from ._core.custom_jvp import fixed_custom_jvp
from ._core.solution import Solution
from ._implicit import implicit_jvp
from ._linear.krylov import Krylov
from ._nonlinear.adjoints import ImplicitAdjoint
from ._nonlinear.solve import root_find
from ._nonlinear.solvers.newton import Newton

__all__ = [
    "ImplicitAdjoint",
    "Krylov",
    "Newton",
    "Solution",
    "fixed_custom_jvp",
    "implicit_jvp",
    "root_find",
]
