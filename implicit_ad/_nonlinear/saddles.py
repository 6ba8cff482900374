"""Looking for a way down from a stationary point, by evaluations alone.

Conjugate gradients on a random right-hand side either converge or meet negative curvature
(Royer, O'Neill and Wright, 2020). Here their products are differences of gradients. A walk
both ways along the direction that they find, or else a flat one, lets the objective judge.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._compile.devices import place_in_span
from .._compile.trees import select
from .._core.noise import noise
from .._core.vectors import Flag, Scalar, Vector, dot, dots, matmul, maxima
from .evaluation import Evaluation, Request
from .problem import Problem

_MAX_PRODUCTS = 32
# The right-hand side has about one along any direction. This much of it may be left.
_UNSEEN = 0.01
_STRIDE = 4
# Noise does not make an objective fall twice as far at this many strides in a row.
_STREAK = 3


class _Conjugate(eqx.Module):
    residual: Vector
    direction: Vector
    count: Int[Array, ""]


class _Walk(eqx.Module):
    """The probe that is out is `distance` along `direction`. `change` was the last one's."""

    direction: Vector
    distance: Scalar
    change: Scalar
    streak: Int[Array, ""]


class Descent(eqx.Module):
    """The search. If the objective `falls`, `lower` is a point on the way down."""

    conjugate: _Conjugate
    walk: _Walk
    walking: Flag
    falls: Flag
    lower: Vector

    @classmethod
    def start(cls, y: Vector) -> "Descent":
        b, zero, no = noise(y, 1), jnp.zeros((), y.dtype), jnp.array(False)
        walk = _Walk(jnp.zeros_like(y), zero, zero, jnp.int32(0))
        return cls(_Conjugate(b, b, jnp.int32(0)), walk, no, no, y)

    def receive(
        self, problem: Problem, claim: Any, at: Evaluation, start: Flag
    ) -> tuple["Descent", Request, Flag]:
        """The search after a probe or at its `start`, the next probe, and whether it ends."""
        basis, h = _Basis(claim, at.model), problem.accuracy.noise_level
        conjugate, downward, settled = self._conjugated(basis, at, h**0.5)
        fresh = Descent.start(claim.y)
        flat, flat_known = basis.least_curved(fresh.conjugate.direction)
        turned = jnp.where(
            downward, basis.unit(self.conjugate.direction)[0], self.walk.direction
        )
        walk = _Walk(
            jnp.where(start, flat, turned),
            jnp.full_like(at.merit, h),
            fresh.walk.change,
            fresh.walk.streak,
        )
        searching = Descent(
            select(start, fresh.conjugate, conjugate),
            walk,
            jnp.where(start, flat_known, downward | settled),
            fresh.falls,
            claim.y,
        )
        walked, over = self._walked(claim, at, h)
        walks = self.walking & ~start
        new = select(walks, walked, searching)
        probe = h**0.5 * basis.unit(new.conjugate.direction)[0]
        step = jnp.where(new.walking, new.walk.distance * new.walk.direction, probe)
        return (
            new,
            Request.at(problem.clip(claim.y + step), gradient=~new.walking),
            walks & over,
        )

    def _conjugated(self, basis: "_Basis", at: Evaluation, h: float) -> tuple:
        """The next iterate, whether the curvature is not positive, and whether to stop."""
        old, claim = self.conjugate, basis.claim
        image = basis.pull(at.residual - claim.residual) * (
            basis.unit(old.direction)[1] / h
        )
        curvature, square = dots((old.direction, image), (old.residual, old.residual))
        residual = old.residual - square / curvature * image
        left, n = dot(residual, residual), claim.y.size * place_in_span()[1]
        new = _Conjugate(
            residual, residual + left / square * old.direction, old.count + 1
        )
        settled = ~(left > _UNSEEN**2) | (new.count >= min(n, _MAX_PRODUCTS))
        return new, curvature <= 0, settled

    def _walked(self, claim: Any, at: Evaluation, h: float) -> tuple["Descent", Flag]:
        old, change = self.walk, at.merit - claim.merit
        # The point is a minimum only to its tolerance, and to the noise of the objective.
        margin = h * jnp.abs(claim.merit) + jnp.abs(dot(claim.residual, claim.correction))
        streak = jnp.where((change < 0) & (change < 2 * old.change), old.streak + 1, 0)
        falls = (streak >= _STREAK) & (change < -margin)
        onward = falls | (self.falls & (change < old.change))
        ends = (
            (change > margin)
            | (self.falls & ~onward)
            | (_STRIDE * jnp.abs(old.distance) > 1)
        )
        distance = jnp.where(ends, -h, _STRIDE * old.distance)
        walk = _Walk(
            old.direction,
            distance,
            jnp.where(ends, 0, change),
            jnp.where(ends, 0, streak),
        )
        lower, falls = jnp.where(onward, at.y, self.lower), self.falls | falls
        new = dataclasses.replace(self, walk=walk, falls=falls, lower=lower)
        return new, ends & (falls | (old.distance < 0))


@dataclasses.dataclass(frozen=True)
class _Basis:
    """Coordinates in which a dense model is the identity, or else relative ones."""

    claim: Any
    model: Any

    def _free(self, v: Vector) -> Vector:
        return v if self.claim.free is None else jnp.where(self.claim.free, v, 0)

    @property
    def _lengths(self) -> Vector:
        values = self.model.spectrum.values
        return jnp.where(values > 0, values, jnp.inf) ** -0.5

    def _normalised(self, step: Vector) -> tuple[Vector, Scalar]:
        (size,) = maxima(step / self.claim.size)
        return jnp.where(size > 0, step / size, 0), size

    def unit(self, z: Vector) -> tuple[Vector, Scalar]:
        """The step along `z` that changes some unknown by its size, and `z` over that."""
        if self.model is None:
            return self._normalised(self._free(self.claim.size * z))
        return self._normalised(self.model.combine(self._lengths * z))

    def pull(self, gradient: Vector) -> Vector:
        if self.model is None:
            return self._free(self.claim.size * gradient)
        scaled = self._free(gradient) / self.model.scale
        return self._lengths * matmul(self.model.spectrum.vectors, scaled)

    def least_curved(self, z: Vector) -> tuple[Vector, Flag]:
        """A unit step that leans to where it curves least, and whether that is not upwards."""
        if self.model is None:
            return self.unit(z)[0], jnp.array(False)
        values = self.model.spectrum.values
        flat = self._normalised(
            self.model.combine(jnp.where(values == values.min(), z, 0))
        )
        return flat[0], values.min() <= 0
