"""How far to go. A search is given evaluations, and never calls `fn`."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp

from .._compile.trees import select
from .._core.vectors import Flag, Scalar, Vector, dot, maxima
from .evaluation import Evaluation
from .problem import Problem

# The constants are those of Nocedal and Wright, Numerical Optimization, chapters 3 and 4.
_SUFFICIENT_DECREASE = 1e-4
_POOR, _GOOD = 0.25, 0.75
_MIN_FRACTION = 2.0**-30


class Backtracking(eqx.Module):
    """The trial that is out is `y + fraction * direction`, and each one is half the last.

    Attributes:
        merit: That at `y`.
        shortest: The fraction below which to give up.
    """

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
    def along(
        cls, at: Evaluation, direction: Vector, tolerances: Scalar, sizes: Scalar
    ) -> "Backtracking":
        """From the point of `at`, for a `direction` so many `tolerances` and `sizes` long."""
        # An overshoot by many orders of magnitude needs as many halvings.
        floor = _MIN_FRACTION / jnp.maximum(sizes, 1) + jnp.finfo(sizes.dtype).tiny
        shortest = jnp.clip(1 / tolerances, floor, 1)
        usable = (tolerances > 0) & (sizes < jnp.inf)
        return cls(at.y, at.merit, direction, usable.astype(sizes.dtype), shortest)

    @staticmethod
    def share(fraction: Scalar) -> Scalar:
        """How much of the merit a trial at this fraction may leave, by Armijo's rule."""
        return 1 - jnp.maximum(
            _SUFFICIENT_DECREASE * fraction, jnp.finfo(fraction.dtype).eps
        )

    @property
    def target(self) -> Scalar:
        return self.share(self.fraction) * self.merit

    @property
    def exhausted(self) -> Flag:
        return self.fraction < self.shortest

    def halved(self) -> "Backtracking":
        return eqx.tree_at(lambda search: search.fraction, self, self.fraction / 2)

    def trial(self, problem: Problem) -> Vector:
        """The point to try or, if the search is exhausted, `y`."""
        return jnp.where(
            self.exhausted, self.y, problem.clip(self.y + self.fraction * self.direction)
        )


class TrustRadius(eqx.Module):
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

    @classmethod
    def empty(cls, y: Vector) -> "TrustRadius":
        zero = jnp.zeros((), y.dtype)
        return cls(zero, y, zero, zero, zero, zero, jnp.array(False))

    def judge(self, at: Evaluation) -> tuple[Flag, Scalar]:
        """Whether to accept the trial, and the next radius."""
        ratio = (at.merit - self.merit) / self.predicted
        by_slopes = (
            self.slope + dot(jnp.where(at.y == self.y, 0, at.residual), at.y - self.y)
        ) / 2
        ratio = jnp.where(
            self.hidden & (ratio < _POOR), by_slopes / self.predicted, ratio
        )
        accepted = at.fresh & (self.predicted < 0) & (ratio > _SUFFICIENT_DECREASE)
        grown = jnp.where(
            ratio > _GOOD, jnp.maximum(self.radius, 2 * self.length), self.radius
        )
        shrunk = (
            jnp.where(self.length > 0, jnp.minimum(self.length, self.radius), self.radius)
            / 2
        )
        return accepted, jnp.where(accepted & (ratio >= _POOR), grown, shrunk)

    def trying(
        self,
        problem: Problem,
        step: Vector,
        length: Scalar,
        slope: Scalar,
        predicted: Scalar,
        mendable: Any,
    ) -> tuple["TrustRadius", Any]:
        """Itself with this trial out, and the merit at which that deserves a gradient.

        A poor trial that is `mendable` deserves none.
        """
        noise = problem.accuracy.objective_noise * jnp.abs(self.merit)
        # Over a step this short, curvature is lost in the rounding of any objective.
        short = (
            maxima(jnp.where(step == 0, 0, step / self.y))[0]
            <= 4 * problem.layout.eps**0.5
        )
        hidden = short | (-predicted <= noise)
        share = jnp.where(mendable, _POOR, _SUFFICIENT_DECREASE).astype(step.dtype)
        target = self.merit + jnp.where(hidden, noise, share * predicted)
        target = select(short, jnp.finfo(step.dtype).max, target)
        return TrustRadius(
            self.radius, self.y, self.merit, length, slope, predicted, hidden
        ), target
