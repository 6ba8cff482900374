"""The two solves of a trip: a predictor, and the step to the barrier that it suggests."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._compile.trees import when
from ..._core.vectors import Flag, Scalar, maxima, noise
from ..._linear.backend import Backend
from .active_set import Guess
from .barrier import Barrier, Point, next_mu
from .expansion import Expansion
from .newton import Solve, System, Units


class Steps(NamedTuple):
    """Newton's step to a barrier of zero, and that to `mu`.

    Attributes:
        shift: What was added to the Hessian.
        convex: It needed no more than the damping, as far as can be told.
        rough: They come from the quick solve.
    """

    affine: Point
    centred: Point
    mu: Scalar
    shift: Scalar
    convex: Flag
    rough: Flag


@dataclass(frozen=True)
class Stepper:
    """At `point`, towards a barrier of at least `target`."""

    at: Expansion
    units: Units
    point: Point
    barrier: Barrier
    guess: Guess
    target: Scalar

    def steps(self, backend: Backend, last_shift: Scalar, careful: Flag) -> Steps:
        """A quadratic program in float64 has the quick solve, until it must be
        `careful`."""
        at, barrier, guess, quadratic = (
            self.at,
            self.barrier,
            self.guess,
            self.at.program.quadratic,
        )
        on = jnp.where(guess.on, guess.active, at.present)
        compliance = self.point.slacks / self._multipliers + barrier.softness
        system = System(at, self.units, compliance, on)
        shift = least = jnp.where(guess.on, 0, barrier.damping)
        if backend.dense:
            shift, quick = system.condensed(least, last_shift)
        exact = quadratic & (shift == 0) & (last_shift == 0) & ~careful
        probes = guess.on & (not backend.dense)
        accurate = lambda: self._both(system.augmented(backend, shift), exact, probes)
        if backend.dense and quadratic and at.y.dtype == jnp.float64:
            found, rough = (
                when(careful, accurate, self._both(quick, exact, probes)),
                ~careful,
            )
        else:
            found, rough = accurate(), jnp.array(False)
        affine, centred, mu = found
        y, _, multipliers = centred
        convex = (
            shift == least if backend.dense else system.curves_up(shift, y, multipliers)
        )
        return Steps(affine, centred, mu, shift, convex, rough)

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

    def _both(
        self, solve: Solve, exact: Flag, probes: Flag
    ) -> tuple[Point, Point, Scalar]:
        """The corrector is for a model that is `exact` and convex. If it `probes`, the
        second solve looks for negative curvature instead."""
        at, point, inside, multipliers = (
            self.at,
            self.point,
            self._inside,
            self._multipliers,
        )
        stationarity = at.gradient + at.pull(point.multipliers)
        rows = at.values - self.barrier.softness * point.multipliers
        random = self.units.objective * noise(at.y, 0) / self.units.sizes

        def one(last: tuple, second: Flag) -> tuple:
            affine, probe, slacks = last[1], second & probes, point.slacks
            mu = next_mu(
                at, point, affine, self.barrier, exact, (stationarity, rows + slacks)
            )
            corrects, mu = exact & (mu > self.target), jnp.maximum(mu, self.target)
            products = mu - jnp.where(corrects, affine.slacks * affine.multipliers, 0)
            aim = jnp.where(inside & second, products / multipliers, 0)
            dy, dm = solve(
                jnp.where(probe, random, stationarity), jnp.where(probe, 0, rows + aim)
            )
            ds = aim - slacks - slacks / multipliers * dm
            if at.bounded:
                ds = jnp.concatenate([at.program.split(ds)[0], dy, -dy])
            return (affine, Point(dy, jnp.where(inside, ds, 0), dm), mu), None

        zero = jax.tree.map(jnp.zeros_like, point)
        return jax.lax.scan(one, (zero, zero, self.barrier.mu), jnp.array([False, True]))[
            0
        ]
