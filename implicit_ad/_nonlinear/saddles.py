"""Looking for a way down from a stationary point, by evaluations alone.

Conjugate gradients on a random right-hand side either converge or meet negative curvature
(Royer, O'Neill and Wright, 2020). Here their products are differences of gradients. A
walk both ways along the direction that they find, or else along a flat one, lets the
objective judge.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp

from .._compile.devices import place_in_span
from .._compile.trees import select
from .._core.vectors import Count, Flag, Scalar, Vector, dot, dots, matmul, maxima, noise
from .evaluation import Evaluation, Request

_MAX_PRODUCTS, _STRIDE = 32, 4
# The right-hand side has about one along any direction. This much of it may be left.
_UNSEEN = 0.01
# Noise does not make an objective fall twice as far at this many strides in a row.
_STREAK = 3


class _Walk(NamedTuple):
    """The probe that is out is `distance` along `direction`. The last made `change`."""

    direction: Vector
    distance: Scalar
    change: Scalar
    streak: Count


class Descent(eqx.Module):
    """The search. If the objective `falls`, `lower` is a point on the way down."""

    residual: Vector
    direction: Vector
    products: Count
    walk: _Walk
    walking: Flag
    falls: Flag
    lower: Vector

    @classmethod
    def start(cls, y: Vector) -> "Descent":
        b, zero, no = noise(y, 1), jnp.zeros((), y.dtype), jnp.array(False)
        return cls(b, b, jnp.int32(0), _Walk(b, zero, zero, jnp.int32(0)), no, no, y)

    def receive(self, problem: Any, claim: Any, at: Evaluation, start: Flag) -> tuple:
        """Itself after a probe or at its `start`, the next probe, and whether it ends."""
        basis, h = _Basis(claim, at.model), problem.accuracy.noise_level
        fresh, (conjugated, downward) = Descent.start(claim.y), self._next(basis, at, h)
        flat, is_flat = basis.least_curved(fresh.direction)
        probed = basis.normalised(at.y - claim.y)[0]
        turned = jnp.where(downward, probed, self.walk.direction)
        turned, distance = jnp.where(start, flat, turned), jnp.full_like(at.merit, h)
        walk = fresh.walk._replace(direction=turned, distance=distance)
        searching = select(start, replace(fresh, walking=is_flat), conjugated)
        (walked, over), walks = self._walked(claim, at, h), self.walking & ~start
        new = select(walks, walked, replace(searching, walk=walk))
        probe = h**0.5 * basis.unit(new.direction)[0]
        step = jnp.where(new.walking, new.walk.distance * new.walk.direction, probe)
        request = Request.at(claim.moved(problem, step), gradient=~new.walking)
        return new, request, walks & over

    def _next(self, basis: "_Basis", at: Evaluation, h: float) -> tuple["Descent", Flag]:
        """A step of conjugate gradients, and whether its curvature was not positive."""
        r, p, claim = self.residual, self.direction, basis.claim
        change = claim.restrict(at.residual - claim.residual)
        image = basis.pull(change) * (basis.unit(p)[1] / h**0.5)
        # At a bound the probe was turned inwards, and `along` is its own curvature.
        curvature, square, along = dots((p, image), (r, r), (at.y - claim.y, change))
        r, products = r - square / curvature * image, self.products + 1
        left, most = dot(r, r), min(r.size * place_in_span()[1], _MAX_PRODUCTS)
        ends = (along <= 0) | ~(left > _UNSEEN**2) | (products >= most)
        new = replace(self, residual=r, direction=r + left / square * p)
        return replace(new, products=products, walking=ends), along <= 0

    def _walked(self, claim: Any, at: Evaluation, h: float) -> tuple["Descent", Flag]:
        old, change = self.walk, at.merit - claim.merit
        # The point is a minimum only to its tolerance, and to the noise of the objective.
        margin = h * jnp.abs(claim.merit) + jnp.abs(dot(claim.residual, claim.correction))
        streak = jnp.where((change < 0) & (change < 2 * old.change), old.streak + 1, 0)
        falls, distance = (streak >= _STREAK) & (change < -margin), _STRIDE * old.distance
        onward = falls | (self.falls & (change < old.change))
        ends = (change > margin) | (self.falls & ~onward) | (jnp.abs(distance) > 1)
        walk = _Walk(old.direction, *select(ends, (-h, 0, 0), (distance, change, streak)))
        lower, falls = jnp.where(onward, at.y, self.lower), self.falls | falls
        new = replace(self, walk=walk, falls=falls, lower=lower)
        return new, ends & (falls | (old.distance < 0))


class _Basis(NamedTuple):
    """Coordinates in which a dense model is the identity, or else relative ones."""

    claim: Any
    model: Any

    @property
    def lengths(self) -> Vector:
        return jnp.where(self.model.values > 0, self.model.values, 1) ** -0.5

    def normalised(self, step: Vector) -> tuple[Vector, Scalar]:
        (size,) = maxima(step / self.claim.size)
        return jnp.where(size > 0, step / size, 0), size

    def unit(self, z: Vector) -> tuple[Vector, Scalar]:
        """The step along `z` that changes some unknown by its size, and `z` over that."""
        if self.model is None:
            return self.normalised(self.claim.restrict(self.claim.size * z))
        return self.normalised(self.model.combine(self.lengths * z))

    def pull(self, gradient: Vector) -> Vector:
        if self.model is None:
            return self.claim.size * gradient
        return self.lengths * matmul(self.model.vectors, gradient / self.model.scale)

    def least_curved(self, z: Vector) -> tuple[Vector, Flag]:
        """A unit step that curves down, or else least, and whether to walk at once."""
        if self.model is None:
            return self.unit(z)[0], jnp.array(False)
        values = self.model.values
        chosen = jnp.where(values.min() < 0, values < 0, values == values.min())
        step = self.model.combine(jnp.where(chosen, z, 0))
        # Where Gauss-Newton's model is flat, the objective may well curve down.
        exact = self.model.secant is None
        return self.normalised(step)[0], exact & (values.min() <= 0)
