"""What a few products with pseudo-random vectors reveal about a matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.vectors import (
    Flag,
    Scalar,
    Vector,
    dots,
    everywhere,
    maxima,
    noise,
    nonzero_or_one,
    zeros_after,
)
from .backend import Matvec

# How many random vectors make an estimate. `conditioning.py` says how good it is.
SAMPLES = 4
# The probes misjudge a row by a small factor, and scaling by such noise would spread
# the spectrum. So only a row this much smaller than the largest is scaled up to the rest.
_SMALL_ROW = 1 / 200
_ASYMMETRY_IN_EPS = 100


class Survey(NamedTuple):
    """A matrix's scales and symmetry.

    Attributes:
        norms: As `row_norms` gives them.
        typical: That of most rows.
        small: Below this, a row is scaled by its own.
        symmetric: Whether it equals its transpose, to rounding.
        finite: Whether its products are.
        sloping: Whether no row is zero.
    """

    norms: Array
    typical: Scalar
    small: Scalar
    symmetric: Flag
    finite: Flag
    sloping: Flag

    @property
    def rows(self) -> Array:
        """Multipliers that bring each row to a norm of about one."""
        own = (self.norms < self.small) & (self.norms > 0)
        return 1 / jnp.where(own, self.norms, self.typical)


class _Probing(NamedTuple):
    probe: Vector
    image: Vector
    largest: Array
    symmetric: Flag


def row_norms(matvec: Matvec, sizes: Vector) -> Array:
    """About the length of each row of the matrix times `diag(sizes)`."""
    probe = lambda seed: jnp.abs(matvec(sizes * noise(sizes, seed)))
    return jax.lax.map(probe, jnp.arange(SAMPLES)).max(axis=0)


def survey(matvec: Matvec, like: Vector, units: Vector | None = None) -> Survey:
    """Estimate the sizes of the rows, and test `u . A v = v . A u`.

    Given the `units` of the unknowns, each row is scaled by itself, in those.
    """
    eps = jnp.finfo(like.dtype).eps

    def probe(seed: Array, last: _Probing) -> _Probing:
        v = noise(like, seed) if units is None else units * noise(like, seed)
        image = matvec(v)
        unit = nonzero_or_one(maxima(image)[0]).astype(like.dtype)
        now, before = image / unit, last.image / unit
        terms = now if units is None else units * now
        there, back, square = dots((last.probe, now), (v, before), (terms, terms))
        agrees = jnp.abs(there - back) <= _ASYMMETRY_IN_EPS * eps * jnp.sqrt(square.real)
        largest = jnp.maximum(last.largest, jnp.abs(image))
        return _Probing(v, image, largest, last.symmetric & agrees)

    zero = zeros_after(like)
    start = _Probing(zero, zero, zero.real, jnp.array(True))
    end = jax.lax.fori_loop(0, SAMPLES, probe, start)
    top = nonzero_or_one(maxima(end.largest)[0])
    sizes = end.largest / top
    small = top * (_SMALL_ROW if units is None else jnp.inf)
    large = (sizes >= _SMALL_ROW).astype(sizes.dtype)
    total, count = dots((large, sizes), (large, large))
    typical = nonzero_or_one(total / nonzero_or_one(count))
    finite, sloping = top < jnp.inf, everywhere(sizes > 0)
    return Survey(end.largest, top * typical, small, end.symmetric, finite, sloping)
