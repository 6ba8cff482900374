"""A nonlinear problem, as a solver sees it."""

import equinox as eqx
from jaxtyping import PyTree

from .._core.layout import Layout
from .._core.tolerance import Tolerance
from .._core.tracing import Traced
from .._core.vectors import Vector
from .._linear.backend import Backend


class Problem(eqx.Module):
    """A problem in a flat real vector `y`."""

    fn: Traced
    tolerance: Tolerance
    backend: Backend
    layout: Layout = eqx.field(static=True)

    def residual(self, y: Vector) -> Vector:
        """The condition that is zero at a solution."""
        return self.fn(y)[0]

    def aux(self, y: Vector) -> PyTree:
        return self.fn(y)[1]
