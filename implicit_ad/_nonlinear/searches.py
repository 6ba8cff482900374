"""How far to go. A search is given evaluations, and never calls `fn`.

The constants are those of Nocedal and Wright, Numerical Optimization, chapters 3 and 4.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from .._core.vectors import Flag, Scalar, Vector, dot, maxima
from .evaluation import Evaluation
from .problem import Problem

SUFFICIENT_DECREASE, _POOR, _GOOD = 1e-4, 0.25, 0.75
_MIN_FRACTION = 2.0**-30


def armijo(fraction: Scalar) -> Scalar:
    """How much of the residual a trial at this `fraction` of a step may leave."""
    return 1 - jnp.maximum(SUFFICIENT_DECREASE * fraction, jnp.finfo(fraction.dtype).eps)


class Backtracking(NamedTuple):
    """The trial that is out is `y + fraction * direction`, and each one is half the last,
    down to `shortest`. `merit` is that at `y`."""

    y: Vector
    merit: Scalar
    direction: Vector
    fraction: Scalar
    shortest: Scalar

    @classmethod
    def empty(cls, y: Vector) -> "Backtracking":
        zero = jnp.zeros((), y.dtype)
        return cls(y, zero, jnp.zeros_like(y), zero, zero)

    @classmethod
    def along(cls, at: Evaluation, step: Vector, tolerances: Any, sizes: Any) -> Any:
        """From the point of `at`, for a `step` so many `tolerances` and `sizes` long."""
        # An overshoot by many orders of magnitude needs as many halvings.
        floor = _MIN_FRACTION / jnp.maximum(sizes, 1) + jnp.finfo(sizes.dtype).tiny
        usable = ((tolerances > 0) & (sizes < jnp.inf)).astype(sizes.dtype)
        return cls(at.y, at.merit, step, usable, jnp.clip(1 / tolerances, floor, 1))

    @property
    def target(self) -> Scalar:
        return armijo(self.fraction) * self.merit

    @property
    def exhausted(self) -> Flag:
        return self.fraction < self.shortest

    def halved(self) -> "Backtracking":
        return self._replace(fraction=self.fraction / 2)

    def trial(self, problem: Problem) -> Vector:
        """The point to try or, if the search is exhausted, `y`."""
        point = problem.clip(self.y + self.fraction * self.direction)
        return jnp.where(self.exhausted, self.y, point)


class TrustRadius(NamedTuple):
    """The trial that is out is a step from `y`, `length` long in the region's metric.

    Attributes:
        merit: That at `y`.
        slope: The gradient there times the step.
        predicted: The model's change in the objective.
        hidden: Noise may hide that. The slopes at both ends of the step then judge it
            (Hager and Zhang, 2005).
    """

    radius: Scalar
    y: Vector
    merit: Scalar
    length: Scalar
    slope: Scalar
    predicted: Scalar
    hidden: Flag

    def judge(self, at: Evaluation) -> tuple[Flag, Scalar]:
        """Whether to accept the trial, and the next radius."""
        ratio, step = (at.merit - self.merit) / self.predicted, at.y - self.y
        change = (self.slope + dot(jnp.where(step == 0, 0, at.residual), step)) / 2
        ratio = jnp.where(self.hidden & (ratio < _POOR), change / self.predicted, ratio)
        accepted = at.fresh & (self.predicted < 0) & (ratio > SUFFICIENT_DECREASE)
        grown = jnp.maximum(self.radius, jnp.where(ratio > _GOOD, 2 * self.length, 0))
        shrunk = jnp.fmin(jnp.where(self.length > 0, self.length, jnp.inf), self.radius)
        return accepted, jnp.where(accepted & (ratio >= _POOR), grown, shrunk / 2)

    def trying(self, problem: Problem, step: Vector, mendable: Any) -> tuple[Any, Scalar]:
        """Itself with `step` out, and the merit at which that deserves a gradient.

        A poor trial that is `mendable` deserves none.
        """
        noise = problem.accuracy.objective_noise * jnp.abs(self.merit)
        # Over a step this short, curvature is lost in the rounding of any objective.
        (relative,) = maxima(jnp.where(step == 0, 0, step / self.y))
        short = relative <= 4 * problem.layout.eps**0.5
        hidden = short | (-self.predicted <= noise)
        share = jnp.where(mendable, _POOR, SUFFICIENT_DECREASE).astype(step.dtype)
        target = self.merit + jnp.where(hidden, noise, share * self.predicted)
        target = jnp.where(short, jnp.finfo(step.dtype).max, target)
        return self._replace(hidden=hidden), target
