"""The two solves of a trip: a predictor, and the step to the barrier that it suggests."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._compile.trees import when
from ..._core.vectors import Flag, Scalar, maxima
from ..._linear.backend import Backend
from .active_set import Guess
from .barrier import Barrier, Point, next_mu
from .expansion import Expansion
from .newton import ROUNDING, Solve, System, Units


class Steps(NamedTuple):
    """Newton's step to a barrier of zero, and that to `mu`.

    Attributes:
        shift: What was added to the Hessian.
        convex: It needed no more than the damping, as far as can be told.
        rough: They come from the quick solve.
        delta: The regularisation of the rows, or zero if it has yet to be found.
    """

    affine: Point
    centred: Point
    mu: Scalar
    shift: Scalar
    convex: Flag
    rough: Flag
    delta: Scalar


@dataclass(frozen=True)
class Stepper:
    """At `point`, towards a barrier of at least `target`."""

    at: Expansion
    units: Units
    point: Point
    barrier: Barrier
    guess: Guess
    target: Scalar

    def steps(
        self, backend: Backend, last_shift: Scalar, delta: Scalar, careful: Flag
    ) -> Steps:
        """A quadratic program in float64 has the quick solve until it is `careful`."""
        at, barrier, guess, system = self.at, self.barrier, self.guess, self.system
        shift = least = jnp.where(guess.on, 0, barrier.damping)
        if backend.dense:
            shift, quick = system.condensed(least, last_shift)
        elif at.hessian.packed is not None:
            # On a fine mesh that test is too strict to have the last word.
            shift = system.band_shift(least, last_shift, ~guess.on)
        quadratic = at.program.quadratic
        exact = quadratic & (shift == 0) & (last_shift == 0) & ~careful

        def accurate() -> tuple:
            # The rows of an active set are not those for which it was found.
            solve, used = system.augmented(backend, shift, jnp.where(guess.on, 0, delta))
            return self.both(solve, exact), used

        quickly = backend.dense and quadratic and not at.program.factored
        if quickly and at.y.dtype == jnp.float64:
            found, rough = (
                when(careful, accurate, (self.both(quick, exact), delta)),
                ~careful,
            )
        else:
            found, rough = accurate(), jnp.array(False)
        (affine, centred, mu), delta = found
        convex = shift == least
        if not backend.dense:
            convex = guess.on | system.curves_up(shift, centred.y, centred.multipliers)
        return Steps(affine, centred, mu, shift, convex, rough, delta)

    @property
    def system(self) -> System:
        on = jnp.where(self.guess.on, self.guess.active, self.at.present)
        compliance = self.point.slacks / self._multipliers + self.barrier.softness
        return System(self.at, self.units, compliance, on)

    def arrives(self, steps: Steps) -> Flag:
        """Whether the centred step, converging quadratically, ends within the
        tolerance."""
        at, point, step = self.at, self.point, steps.centred
        pairs = (step.slacks, point.slacks), (step.multipliers, point.multipliers)
        changes = [jnp.where(at.unequal, dx / x, 0) for dx, x in pairs]
        changes += [
            (at.values + point.slacks) / self.units.rows,
            step.y / self.units.sizes,
        ]
        near = (
            maxima(jnp.concatenate(changes))[0]
            <= at.program.problem.accuracy.tolerance.rtol**0.5
        )
        return near & (steps.mu == self.target) & (self.barrier.damping == 0)

    @property
    def _inside(self) -> Any:
        return self.at.unequal & ~self.guess.on

    @property
    def _multipliers(self) -> Any:
        return jnp.where(self._inside, self.point.multipliers, 1)

    def both(self, solve: Solve, exact: Flag) -> tuple[Point, Point, Scalar]:
        """The affine step, the centred one, and its barrier. Mehrotra's corrector is for
        a model that is `exact` and convex."""
        at, point, inside = self.at, self.point, self._inside
        slacks, multipliers = point.slacks, self._multipliers
        stationarity = at.gradient + at.pull(point.multipliers)
        rows = at.values - self.barrier.softness * point.multipliers

        # What is only rounding must not hold the barrier up.
        rounding = ROUNDING * jnp.finfo(rows.dtype).eps * self.units.rows
        broken = jnp.where(jnp.abs(rows + slacks) > rounding, rows + slacks, 0)

        def one(last: tuple, second: Flag) -> tuple:
            affine = last[1]
            residuals = stationarity, broken
            mu = next_mu(at, point, affine, self.barrier, self.units, exact, residuals)
            corrects, mu = exact & (mu > self.target), jnp.maximum(mu, self.target)
            products = mu - jnp.where(corrects, affine.slacks * affine.multipliers, 0)
            aim = jnp.where(inside & second, products / multipliers, 0)
            dy, dm = solve(stationarity, rows + aim)
            ds = aim - slacks - slacks / multipliers * dm
            if at.bounded:
                ds = jnp.concatenate([at.program.split(ds)[0], dy, -dy])
            return (affine, Point(dy, jnp.where(inside, ds, 0), dm), mu), None

        zero = jax.tree.map(jnp.zeros_like, point)
        start, turns = (zero, zero, self.barrier.mu), jnp.array([False, True])
        return jax.lax.scan(one, start, turns)[0]
