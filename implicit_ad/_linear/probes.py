"""What a few products with pseudo-random vectors reveal about a matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.noise import noise
from .._core.vectors import Flag, Vector, dot, max_norm, nonzero_or_one, norm, zeros_after
from .backend import Matvec

_PROBES = 4
# The probes misjudge a row by a small factor, and scaling by such noise would spread
# the spectrum. So only a row this much smaller than the largest is scaled up to the rest.
_SMALL_ROW = 1 / 200
_ASYMMETRY_IN_EPS = 100


class Survey(NamedTuple):
    """A matrix's scales and symmetry.

    Attributes:
        rows: Multipliers that bring each row to a norm of about one.
        symmetric: Whether it equals its transpose, to rounding.
    """

    rows: Vector
    symmetric: Flag


class _Probing(NamedTuple):
    probe: Vector
    image: Vector
    largest: Array
    symmetric: Flag


def survey(matvec: Matvec, like: Vector) -> Survey:
    """Estimate the sizes of the rows, and test `u . A v = v . A u`."""
    eps = jnp.finfo(like.dtype).eps

    def probe(seed: Array, last: _Probing) -> _Probing:
        v = noise(like, seed)
        image = matvec(v)
        unit = nonzero_or_one(max_norm(image)).astype(like.dtype)
        gap = dot(last.probe, image / unit) - dot(v, last.image / unit)
        agrees = jnp.abs(gap) <= _ASYMMETRY_IN_EPS * eps * norm(image / unit)
        largest = jnp.maximum(last.largest, jnp.abs(image))
        return _Probing(v, image, largest, last.symmetric & agrees)

    zero = zeros_after(like)
    start = _Probing(zero, zero, zero.real, jnp.array(True))
    end = jax.lax.fori_loop(0, _PROBES, probe, start)
    top = nonzero_or_one(max_norm(end.largest))
    sizes = end.largest / top
    small = (sizes < _SMALL_ROW) & (sizes > 0)
    large = (sizes >= _SMALL_ROW).astype(sizes.dtype)
    typical = nonzero_or_one(dot(large, sizes) / nonzero_or_one(dot(large, large)))
    rows = 1 / (top * jnp.where(small, sizes, typical))
    return Survey(rows.astype(like.dtype), end.symmetric)
