"""Reductions over a solver's vectors. Every one that steers a solve goes through here."""

import math

import jax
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
    total = dot(x, x) if _is_long(x) else sum_over_span(jnp.sum(jnp.abs(x)))
    return jnp.where(jnp.isnan(total), jnp.nan, _largest(x))


def max_ratio(x: Vector, scale: Scalar | Vector) -> Scalar:
    """`max_norm(x / scale)`, for a positive `scale`."""
    return max_norm(x / scale) if jnp.ndim(scale) else max_norm(x) / scale


def norm(x: Vector) -> Scalar:
    """The 2-norm, for vectors whose squares neither overflow nor underflow."""
    return jnp.sqrt(dot(x, x).real)


def length(x: Vector) -> Scalar:
    """The 2-norm, for vectors of any size."""

    def scaled() -> Scalar:
        largest = nonzero_or_one(_largest(x))
        return largest * norm(x / largest)

    if not _is_long(x):
        return scaled()
    plain, limits = norm(x), jnp.finfo(x.dtype)
    safe = (plain > limits.tiny**0.5 / limits.eps) & (plain < jnp.inf)
    return jax.lax.cond(safe, lambda: plain, scaled)


def _is_long(x: Vector) -> bool:
    """A library reduces such a vector, which must first be written out in full."""
    return x.ndim == 1 and x.size > _MAX_FUSED_PRODUCT and x.dtype.kind == "f"


def _largest(x: Vector) -> Scalar:
    if _is_long(x):
        return max_over_span(jnp.maximum(jnp.max(x), -jnp.min(x)))
    return max_over_span(jnp.max(jnp.abs(x), initial=0))


def rms(x: Vector) -> Scalar:
    return norm(x) / max(x.size * place_in_span()[1], 1) ** 0.5


def all_finite(x: Array) -> Flag:
    return everywhere(jnp.isfinite(x))


def everywhere(mask: Bool[Array, "..."]) -> Flag:
    here = jnp.all(mask)
    return here if place_in_span()[1] == 1 else sum_over_span((~here).astype(int)) == 0


def any_of(mask: Bool[Array, " n"]) -> Flag:
    return ~everywhere(~mask)


def zeros_after(x: Vector) -> Vector:
    """Zeros like `x`, to start a loop. Constant ones would be allocated, and hold their
    memory, from the start of the program."""
    return jax.lax.stop_gradient(jnp.where(jnp.isfinite(x), 0 * x, 0))


def nonzero_or_one(x: Array) -> Array:
    """A safe denominator."""
    return jnp.where(x == 0, 1, x)


def diagonal(matrix: Array) -> Vector:
    """That of a square matrix, as one slice."""
    return matrix.ravel()[:: len(matrix) + 1]


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for vectors and matrices, at full precision on every device.

    A small product is written out, so that it fuses with its neighbours.
    """
    if a.size * math.prod(b.shape[1:]) > _MAX_FUSED_PRODUCT:
        return jnp.matmul(a, b, precision="highest")
    columns = (None,) * (b.ndim - 1)
    return jnp.sum(a[..., *columns] * b[(None,) * (a.ndim - 1)], axis=a.ndim - 1)
