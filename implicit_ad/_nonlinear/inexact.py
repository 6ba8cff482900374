"""The noise of a function that iterates or calls the host, and so errs beyond rounding.

No program states that noise, so it is measured. High differences of the values along a
line cancel their smooth part, and leave the noise (Moré and Wild, *Estimating
computational noise*, 2011).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.vectors import Flag, Vector, dot, matmul
from .claims import EXPLAINED, Claim, ratio

# Eight points, as Moré and Wild take. Evenly spaced, they could miss a periodic noise.
_MULTIPLES = np.sign(np.arange(-3, 5)) * np.abs(np.arange(-3, 5)) ** 2**0.5


def is_noise(claim: Claim, step: Vector, rows: Vector, rounding: Vector) -> Flag:
    """Whether the noise at a few multiples of `step` accounts for the residual."""

    def values(k: Array) -> tuple[Array, Vector]:
        return claim.evaluate(k * step)[1:]

    merit, residual = map(_noise, jax.lax.map(values, _MULTIPLES.astype(step.dtype)))
    explained = ratio(claim.point.residual, residual + rounding, rows) <= EXPLAINED
    if claim.minimises:
        # A solver cannot see a fall that is less than the objective's own noise.
        fall = dot(jnp.abs(claim.point.residual), jnp.abs(step))
        explained |= fall <= EXPLAINED * merit
    return explained


def _noise(values: Array) -> Array:
    """The size of independent errors in `values` that would give such differences."""
    weights = jnp.asarray(_difference_weights(), values.dtype)
    differences = jnp.abs(matmul(weights, values - values[:1]))
    # Beyond the edge of its domain a function says nothing.
    return jnp.where(jnp.isfinite(differences), differences, 0).max(axis=0)


def _difference_weights() -> np.ndarray:
    """Those of the two divided differences of order six, as rows of unit length."""
    rows = np.eye(len(_MULTIPLES))
    for order in range(1, len(_MULTIPLES) - 1):
        rows = np.diff(rows, axis=0) / (_MULTIPLES[order:] - _MULTIPLES[:-order])[:, None]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
