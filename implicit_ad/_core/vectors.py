"""Reductions over a solver's vectors. Every one that steers a solve goes through here."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from .devices import max_over_span, place_in_span, sum_over_span

Vector = Inexact[Array, " n"]
Scalar = Float[Array, ""]
Flag = Bool[Array, ""]

_MAX_FUSED_PRODUCT = 2048


def dot(a: Vector, b: Vector) -> Inexact[Array, ""]:
    # On the CPU a long product is several times quicker than a long sum of products.
    if a.ndim == 1 and a.size > _MAX_FUSED_PRODUCT and a.shape == b.shape:
        return sum_over_span(jnp.vdot(a, b, precision="highest"))
    return sum_over_span(jnp.sum(jnp.conj(a) * b))


def max_norm(x: Vector) -> Scalar:
    """The largest magnitude, or NaN if any entry is."""
    # On the CPU, XLA's maximum of a large array skips NaN. Its sum does not.
    total = sum_over_span(jnp.sum(jnp.abs(x)))
    largest = max_over_span(jnp.max(jnp.abs(x), initial=0))
    return jnp.where(jnp.isnan(total), jnp.nan, largest)


def norm(x: Vector) -> Scalar:
    """The 2-norm, for vectors whose squares neither overflow nor underflow."""
    return jnp.sqrt(dot(x, x).real)


def length(x: Vector) -> Scalar:
    """The 2-norm, for vectors of any size."""
    largest = nonzero_or_one(max_over_span(jnp.max(jnp.abs(x), initial=0)))
    return largest * norm(x / largest)


def rms(x: Vector) -> Scalar:
    return norm(x) / max(x.size * place_in_span()[1], 1) ** 0.5


def all_finite(x: Array) -> Flag:
    return everywhere(jnp.isfinite(x))


def everywhere(mask: Bool[Array, "..."]) -> Flag:
    here = jnp.all(mask)
    return here if place_in_span()[1] == 1 else sum_over_span((~here).astype(int)) == 0


def any_of(mask: Bool[Array, " n"]) -> Flag:
    return ~everywhere(~mask)


def nonzero_or_one(x: Array) -> Array:
    """A safe denominator."""
    return jnp.where(x == 0, 1, x)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for vectors and matrices, at full precision on every device.

    A small product is written out, so that it fuses with its neighbours.
    """
    if a.size * math.prod(b.shape[1:]) > _MAX_FUSED_PRODUCT:
        return jnp.matmul(a, b, precision="highest")
    columns = (None,) * (b.ndim - 1)
    return jnp.sum(a[..., *columns] * b[(None,) * (a.ndim - 1)], axis=a.ndim - 1)
