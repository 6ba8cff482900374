"""The spectrum of a Gram matrix, from its factor, so that no digits are squared away."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._compile.calls import in_turn
from .._core.vectors import Flag, Vector

_MAX_SWEEPS = 30
# With no more columns, rotations are about as quick as the library, and fit a kernel.
_MAX_ROTATED = 16


def spectrum(factor: Array, matrix: Array, gram: Flag, plain: bool) -> tuple:
    """The eigenvalues and, as rows, the eigenvectors of `factor.T @ factor` if `gram`,
    and otherwise of `matrix`. With `plain`, no library is called.

    A value that rounding cannot tell from zero is exactly zero.
    """
    n = len(matrix)
    # Shifted to be positive, its eigenvalues are its singular values.
    shift = jnp.abs(matrix).sum(axis=0).max()
    shifted = matrix + shift * jnp.eye(n, dtype=matrix.dtype)
    either = jnp.where(gram, factor, jnp.pad(shifted, ((0, len(factor) - n), (0, 0))))
    either = jnp.where(jnp.isfinite(either), either, 0)
    library = lambda x: jax.lax.linalg.svd(x, full_matrices=False)[1:]
    rotated = plain or n <= _MAX_ROTATED
    sigma, vectors = jacobi(either)[:2] if rotated else in_turn(library, either)
    values = jnp.where(gram, sigma, sigma - shift)
    least = rank_tolerance(n, jnp.finfo(values.dtype).eps) * sigma.max()
    values = jnp.where(jnp.abs(values) <= least, 0, values)
    return jnp.where(gram, values**2, values), vectors


def null_tolerance(n: int, eps: Any) -> Any:
    """The most that an error of `eps` in each entry moves a singular value of `n`
    columns, beside the largest (Weyl). An answer leaves out only smaller ones."""
    return n**0.5 * eps


def rank_tolerance(n: int, eps: Any) -> Any:
    """The same with the rounding of a factorisation, which may make a pivot of a zero."""
    return 4 * null_tolerance(n, eps)


def jacobi(matrix: Array) -> tuple[Vector, Array, Array]:
    """The singular values and, as rows, the right vectors and their images.

    It rotates pairs of columns until they are orthogonal (Hestenes, 1958), in the order
    of a round-robin (Brent and Luk, 1985).
    """
    (m, n), eps = matrix.shape, jnp.finfo(matrix.dtype).eps
    half = (n + 1) // 2

    def rotate(_: Array, state: tuple[Array, Flag]) -> tuple[Array, Flag]:
        upper, lower = state[0][:half], state[0][half:]
        u, v = upper[:, :m], lower[:, :m]
        a, b, overlap = (jnp.sum(x, axis=1) for x in (u * u, v * v, u * v))
        # A column that is rounding beside the other would never become orthogonal to it.
        skew = jnp.abs(overlap) > eps * (jnp.sqrt(m * a * b) + eps * (a + b))
        ratio = (b - a) / (2 * overlap)
        tangent = jnp.where(ratio < 0, -1, 1) / (jnp.abs(ratio) + jnp.sqrt(1 + ratio**2))
        tangent = jnp.where(skew, tangent, 0)[:, None]
        cosine = jax.lax.rsqrt(1 + tangent**2)
        turned = upper - tangent * lower, lower + tangent * upper
        upper, lower = (cosine * x for x in turned)
        seats = [upper[:1], lower[:1], upper[1:-1], lower[1:], upper[-1:]]
        return jnp.concatenate(seats[: 5 if half > 1 else 2]), state[1] | skew.any()

    def sweep(state: tuple[Array, Flag, Array]) -> tuple:
        start = state[0], jnp.array(False)
        return *jax.lax.fori_loop(0, 2 * half - 1, rotate, start), state[2] + 1

    rows = jnp.concatenate([matrix.T, jnp.eye(n, dtype=matrix.dtype)], axis=1)
    start = jnp.pad(rows, ((0, n % 2), (0, 0))), jnp.array(n > 1), jnp.int32(0)
    rows = jax.lax.while_loop(lambda s: s[1] & (s[2] < _MAX_SWEEPS), sweep, start)[0][:n]
    return jnp.sqrt(jnp.sum(rows[:, :m] ** 2, axis=1)), rows[:, m:], rows[:, :m]
