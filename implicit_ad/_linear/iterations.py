"""One cycle of GMRES or of conjugate gradients, from zero.

Each loop runs for as long as any member of a batch needs it, and masks the others by
hand. A loop with a flag for each member would copy its whole state at every step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, Int

from .._core.unstable import unvmap_any
from .._core.vectors import Flag, Scalar, Vector, dot, nonzero_or_one, norm
from .backend import Matvec


class Cycle(NamedTuple):
    """A cycle's answer, the residual norm that its recurrence claims, and its length."""

    x: Vector
    claimed: Scalar
    steps: Int[Array, ""]


class _Arnoldi(NamedTuple):
    """`A V = V H`, with `H` reduced to a triangle by Givens rotations.

    Row `j` of `columns` is column `j` of that triangle, and `rhs` is the rotated
    right-hand side.
    """

    j: Int[Array, ""]
    basis: Inexact[Array, "m+1 n"]
    columns: Inexact[Array, "m+1 m+1"]
    rotations: Inexact[Array, "m+1 2"]
    rhs: Inexact[Array, " m+1"]
    claimed: Scalar
    steps: Int[Array, ""]
    active: Flag


def gmres(matvec: Matvec, b: Vector, target: Scalar, budget: Any, size: int) -> Cycle:
    """Up to `size` steps of GMRES (Saad and Schultz, 1986), until `target` is met."""
    length = norm(b).astype(b.dtype)
    eps = jnp.finfo(b.dtype).eps
    # Beyond this reduction the basis is no longer orthogonal, and a restart does better.
    target = jnp.maximum(target, 8 * eps * length.real)

    def step(state: _Arnoldi) -> _Arnoldi:
        j = state.j
        w, h = _orthogonalise(state.basis, matvec(state.basis[j]), j, state.rhs)
        below = norm(w).astype(b.dtype)
        h = _rotate(state.rotations, h, j)
        pivot = jnp.hypot(jnp.abs(h[j]), below.real).astype(b.dtype)
        # A pivot lost in rounding means that the matrix is singular on this space.
        active = state.active & (pivot.real > eps * jnp.linalg.norm(h))
        c, s = jnp.stack([h[j], below]) / nonzero_or_one(pivot)
        rotated = jnp.stack([jnp.conj(c), -s]) * state.rhs[j]
        rotated = jnp.where(active, rotated, 0)
        claimed = jnp.where(active, jnp.abs(rotated[1]), state.claimed)
        steps = state.steps + state.active.astype(jnp.int32)
        return _Arnoldi(
            j + 1,
            _set(state.basis, j + 1, jnp.where(active, w / nonzero_or_one(below), 0)),
            _set(state.columns, j, jnp.where(active, _set(h, j, pivot), 0)),
            _set(state.rotations, j, jnp.stack([c, s])),
            jax.lax.dynamic_update_slice(state.rhs, rotated, (j,)),
            claimed,
            steps,
            active & (claimed > target) & (steps < budget),
        )

    zeros = lambda *shape: jnp.zeros_like(length, shape=(size + 1, *shape))
    first = b / nonzero_or_one(length)
    start = _Arnoldi(
        jnp.int32(0),
        _set(jnp.zeros_like(b, shape=(size + 1, b.size)), jnp.int32(0), first),
        zeros(size + 1),
        zeros(2),
        zeros().at[0].set(length),
        length.real,
        jnp.zeros_like(length, jnp.int32),
        (length.real > target) & (budget > 0),
    )
    end = jax.lax.while_loop(lambda s: unvmap_any(s.active) & (s.j < size), step, start)
    return Cycle(_combine(end, b), end.claimed, end.steps)


def _set(array: Array, index: Array, value: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, value, index, 0)


def _orthogonalise(basis: Array, w: Vector, j: Array, like: Array) -> tuple[Array, Array]:
    """Modified Gram-Schmidt against rows 0 to `j`: what is left, and the coefficients."""

    def remove(i: Array, carry: tuple[Vector, Array]) -> tuple[Vector, Array]:
        w, h = carry
        coefficient = dot(basis[i], w)
        return w - coefficient * basis[i], _set(h, i, coefficient)

    return jax.lax.fori_loop(jnp.int32(0), j + 1, remove, (w, jnp.zeros_like(like)))


def _rotate(rotations: Array, h: Array, j: Array) -> Array:
    """A new column of the Hessenberg matrix, after the first `j` rotations."""

    def apply(i: Array, h: Array) -> Array:
        (c, s), (upper, lower) = rotations[i], jax.lax.dynamic_slice(h, (i,), (2,))
        pair = jnp.stack([jnp.conj(c) * upper + s * lower, c * lower - s * upper])
        return jax.lax.dynamic_update_slice(h, pair, (i,))

    return jax.lax.fori_loop(jnp.int32(0), j, apply, h)


def _combine(state: _Arnoldi, like: Vector) -> Vector:
    """The least-squares solution in the basis, by back substitution."""

    def substitute(k: Array, carry: tuple[Vector, Array]) -> tuple[Vector, Array]:
        x, rhs = carry
        i = state.j - 1 - k
        column = state.columns[i]
        weight = jnp.where(column[i] == 0, 0, rhs[i] / nonzero_or_one(column[i]))
        return x + weight * state.basis[i], rhs - weight * column

    start = jnp.zeros_like(like), state.rhs
    return jax.lax.fori_loop(jnp.int32(0), state.j, substitute, start)[0]


class _Conjugate(NamedTuple):
    x: Vector
    residual: Vector
    direction: Vector
    product: Inexact[Array, ""]
    claimed: Scalar
    steps: Int[Array, ""]
    active: Flag


def conjugate_gradients(
    matvec: Matvec,
    precondition: Matvec,
    b: Vector,
    weights: Vector,
    target: Scalar,
    budget: Any,
) -> Cycle:
    """Conjugate gradients, until the norm of `weights` times the residual is `target`.

    The products are not conjugated, since a stepper's complex matrix is symmetric and
    not Hermitian.
    """
    product = lambda u, v: dot(jnp.conj(u), v)

    def step(state: _Conjugate) -> _Conjugate:
        z = precondition(state.residual)
        rz = product(state.residual, z)
        direction = z + jnp.where(state.active, rz / state.product, 0) * state.direction
        image = matvec(direction)
        length = rz / product(direction, image)
        active = state.active & jnp.isfinite(length) & (length != 0)
        length = jnp.where(active, length, 0)
        residual = state.residual - length * image
        claimed = norm(weights * residual)
        steps = state.steps + state.active.astype(jnp.int32)
        active &= (claimed > target) & (claimed < ceiling) & (steps < budget)
        x = state.x + length * direction
        return _Conjugate(x, residual, direction, rz, claimed, steps, active)

    size, zero = norm(weights * b), jnp.zeros_like(b)
    ceiling = size / jnp.finfo(b.dtype).eps ** 0.75
    start = _Conjugate(
        zero,
        b,
        zero,
        jnp.ones_like(size, b.dtype),
        size,
        jnp.zeros_like(size, jnp.int32),
        (size > target) & (budget > 0),
    )
    end = jax.lax.while_loop(lambda s: unvmap_any(s.active), step, start)
    return Cycle(end.x, end.claimed, end.steps)
