"""What the test of success is given, and what it finds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.vectors import Flag, Scalar, Vector, length, rms
from .._linear.conditioning import Linearisation
from .accuracy import Scale

# A residual is put down to rounding if it is within this many samples' worth of it. True
# errors are a fifth of a sample, and the largest of four is seldom under a tenth of one.
EXPLAINED = 4
# If a Newton step leaves at most this much of the residual, a root exists (Kantorovich).
# It leaves just so much at a double root, and more at a near miss.
FOLD = 1 / 4


class Point(NamedTuple):
    """The `residual` of a minimum is its gradient, but zero where a bound holds."""

    y: Vector
    merit: Scalar
    residual: Vector


class Claim(NamedTuple):
    """A point that a solver offers, and the problem around it.

    Attributes:
        correction: Newton's, from `point`.
        start: Where the solver began.
        stalled: It can do no better.
        slack: How many times the tolerance its error may be.
        polishes: It goes on from the corrected point, which may also be returned.
        evaluate: `evaluate(step)` is the `Point` that far off, within any bounds.
        rounding: `rounding(y, seed)` is a sample of the residual's rounding error there.
            Unless `seed` is positive, a field's tiny entries are rounded as they are.
        inexact: The residual comes from a solve or from the host, and so is noisy.
        minimises: It is a gradient.
        fit: It is that of a sum of squares.
        linear: It is known to be, so that it has no pole or fold.
    """

    point: Point
    correction: Vector
    scale: Scale
    start: Vector
    stalled: Flag
    slack: float
    polishes: bool
    jacobian: Linearisation
    evaluate: Callable[[Vector], Point]
    rounding: Callable[[Vector, Any], Vector]
    inexact: bool
    minimises: bool
    fit: bool
    linear: bool = False

    @property
    def tolerance(self) -> Vector:
        return self.slack * self.scale.accept_tol


class Bound(NamedTuple):
    """How far a claim is from a solution.

    Attributes:
        answer: The point to return or to go on from.
        correction: Newton's, from the claim to the nearest solution.
        rounding: That of each equation.
        noise: The error to which it leads.
        determined: That leaves two correct digits.
        located: The claim's own error is within the tolerance, or within that.
        isolated: The Jacobian is regular to within rounding.
        ran_away: The point has drifted so far that rounding could hide a contradiction.
        flat: For a minimum, the directions that curve least. Some may be zero.
    """

    answer: Point
    correction: Vector
    rounding: Vector
    noise: Vector
    determined: Flag
    located: Flag
    isolated: Flag
    ran_away: Flag
    flat: Float[Array, "directions n"] | None


@jax.jit
def is_explained(residual: Vector, rounding: Vector) -> Flag:
    """Whether rounding accounts for `residual`.

    It is judged in the mean square, since a solve that pins an unknown leaves the sum of
    all the equations' rounding in one.
    """
    return rms(jnp.where(residual == 0, 0, residual / rounding)) <= EXPLAINED


@jax.jit
def ratio(residual: Vector, other: Vector, rows: Vector) -> Scalar:
    """The length of `residual` over that of the `other`, both in units of `rows`."""
    size = length(residual / rows)
    return jnp.where(size == 0, 0, size / length(other / rows))
