"""One cycle of conjugate residuals or of conjugate gradients, from zero.

Each loop runs for as long as any member of a batch needs it, and masks the others by
hand. A loop with a flag for each member would copy its whole state at every step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from .._compile.devices import place_in_span, sum_over_span
from .._compile.trees import put, take
from .._compile.unstable import unvmap_any
from .._core.vectors import Count, Flag, Scalar, Vector, dot, dots, matmul, norm
from .backend import ROUGH, Matvec, near_rounding

# How many vectors of the basis are projected out at once.
_BLOCK = 8
# A short basis slides for this many steps before the true residual is looked at.
_MIN_CYCLE = 64
# After a step that gains less of the squared residual than this, the residual is too
# near the last one to extend the basis (Jiránek and Rozložník, 2010).
_STAGNANT = 1e-4

_Pair = tuple[Array, Array]


class Cycle(NamedTuple):
    """A cycle's answer, the residual norm that its recurrence claims, and its length."""

    x: Vector
    claimed: Scalar
    steps: Count


class _Minimal(NamedTuple):
    """`images` are orthonormal, and are the products with `directions`."""

    x: Vector
    residual: Vector
    search: Vector
    directions: Inexact[Array, "rows n"]
    images: Inexact[Array, "rows n"]
    claimed: Scalar
    trips: Count
    steps: Count
    active: Flag


def conjugate_residuals(
    matvec: Matvec, b: Vector, target: Scalar, budget: Any, size: int
) -> Cycle:
    """Generalised conjugate residuals (Eisenstat, Elman and Schultz, 1983).

    The iterates are those of GMRES until the basis holds `size` vectors. After that each
    new vector replaces the oldest.
    """
    block, eps = min(size, _BLOCK), jnp.finfo(b.dtype).eps
    longest = min(b.size * place_in_span()[1], max(size, _MIN_CYCLE))

    def step(state: _Minimal) -> _Minimal:
        pair, bases = (
            (state.search, matvec(state.search)),
            (state.directions, state.images),
        )
        direction, image = _orthogonalised(pair, bases, state.trips)
        r = state.residual
        pairs = (image, image), (image, r), (r, r), (pair[1], pair[1])
        square, overlap, before, whole = dots(*pairs)
        # Where the space is invariant, what is left of the image is less than its own
        # rounding, and is no longer the product with `direction`.
        independent = square.real > eps**2 * whole.real
        active = state.active & independent & jnp.isfinite(square)
        unit = jnp.where(active, jax.lax.rsqrt(square), 0)
        direction, image = (jnp.where(active, unit * v, 0) for v in (direction, image))
        distance = jnp.where(active, unit * overlap, 0)
        gain, residual = jnp.abs(distance) ** 2, r - distance * image
        claimed = _length_after(before.real, gain)
        steps = state.steps + state.active.astype(jnp.int32)
        slot = jax.lax.rem(state.trips, jnp.int32(len(rows)))
        search = jnp.where(gain > _STAGNANT * before.real, residual, image)
        active &= (claimed > target) & (steps < jnp.minimum(budget, longest))
        bases = put(bases, slot, (direction, image))
        x, counts = state.x + distance * direction, (state.trips + 1, steps)
        return _Minimal._make([x, residual, search, *bases, claimed, *counts, active])

    length, rows = norm(b), jnp.zeros_like(b, shape=(size + -size % block, b.size))
    target = _attainable(target, length)
    zero, active = jnp.int32(0), (length > target) & (budget > 0)
    start = _Minimal(jnp.zeros_like(b), b, b, rows, rows, length, zero, zero, active)
    end = jax.lax.while_loop(lambda s: unvmap_any(s.active), step, start)
    return Cycle(end.x, end.claimed, end.steps)


def _length_after(square: Scalar, gain: Scalar) -> Scalar:
    """That of a residual whose `square` falls by `gain`, as far as rounding can tell."""
    return jnp.sqrt(jnp.maximum(square - gain, 4 * jnp.finfo(square.dtype).eps * square))


def _attainable(target: Scalar, length: Scalar) -> Scalar:
    """Beyond this reduction the recurrence is rounding, and a restart does better."""
    return jnp.maximum(target, 8 * jnp.finfo(length.dtype).eps * length)


def _orthogonalised(pair: _Pair, bases: _Pair, filled: Count) -> _Pair:
    """A direction and its image, less their parts along the first `filled` of `bases`.

    A CPU takes the blocks that are in use, by modified Gram-Schmidt. An accelerator would
    wait for the host at each, so it takes the whole basis, twice for stability.
    """

    def project(pair: _Pair, bases: _Pair) -> _Pair:
        overlap = sum_over_span(matmul(jnp.conj(bases[1]), pair[1]))
        return pair[0] - matmul(overlap, bases[0]), pair[1] - matmul(overlap, bases[1])

    def block(k: Array, pair: _Pair) -> _Pair:
        part = lambda rows: take(rows.reshape(-1, _BLOCK, rows.shape[1]), k)
        less = lambda: project(pair, (part(bases[0]), part(bases[1])))
        return jax.lax.cond(k * _BLOCK < filled, less, lambda: pair)

    if len(bases[0]) <= _BLOCK:
        return project(pair, bases)
    count = np.int32(len(bases[0]) // _BLOCK)
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.fori_loop(np.int32(0), count, block, pair),
        default=lambda: project(project(pair, bases), bases),
    )


class _Short(NamedTuple):
    """`image` is the product with `direction`, and `square` is its squared length."""

    x: Vector
    residual: Vector
    direction: Vector
    image: Vector
    square: Scalar
    claimed: Scalar
    steps: Count
    active: Flag


def short_residuals(
    matvec: Matvec, b: Vector, target: Scalar, budget: Any, symmetric: Any
) -> Cycle:
    """Conjugate residuals that keep one direction, or Orthomin(1), for a real matrix.

    Its steps make half the passes over memory that the shortest basis does. It is
    optimal if the matrix is symmetric, and nearly so for most contractions. On any other
    matrix it gives up as soon as it gains little.
    """
    least_gain, eps = jnp.where(symmetric, _STAGNANT, ROUGH), jnp.finfo(b.dtype).eps

    def step(state: _Short) -> _Short:
        r, product = state.residual, matvec(state.residual)
        along = jnp.where(state.active, dot(state.image, product) / state.square, 0)
        direction, image = r - along * state.direction, product - along * state.image
        square, overlap, before = dots((image, image), (image, r), (r, r))
        # Where the space is invariant, what is left of the image is only rounding.
        active = state.active & (square > eps * along**2 * state.square)
        active &= jnp.isfinite(square)
        distance = jnp.where(active, overlap / square, 0)
        gain = jnp.where(active, distance * overlap, 0)
        x = jnp.where(active, state.x + distance * direction, state.x)
        residual = jnp.where(active, r - distance * image, r)
        claimed = _length_after(before, gain)
        steps = state.steps + state.active.astype(jnp.int32)
        active &= (claimed > target) & (steps < budget) & (gain > least_gain * before)
        return _Short(x, residual, direction, image, square, claimed, steps, active)

    length, zero = norm(b), jnp.zeros_like(b)
    target = _attainable(target, length)
    active, one = (length > target) & (budget > 0), jnp.ones_like(length)
    start = _Short(zero, b, zero, zero, one, length, jnp.int32(0), active)
    end = jax.lax.while_loop(lambda s: unvmap_any(s.active), step, start)
    return Cycle(end.x, end.claimed, end.steps)


class _Conjugate(NamedTuple):
    x: Vector
    residual: Vector
    direction: Vector
    product: Inexact[Array, ""]
    claimed: Scalar
    steps: Count
    active: Flag


def conjugate_gradients(
    matvec: Matvec, precondition: Any, b: Vector, weights: Any, target: Any, budget: Any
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
    ceiling = size / near_rounding(jnp.finfo(b.dtype).eps)
    one, active = jnp.ones_like(size, b.dtype), (size > target) & (budget > 0)
    start = _Conjugate(zero, b, zero, one, size, jnp.zeros_like(size, jnp.int32), active)
    end = jax.lax.while_loop(lambda s: unvmap_any(s.active), step, start)
    return Cycle(end.x, end.claimed, end.steps)
