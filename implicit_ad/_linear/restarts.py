"""Krylov cycles, restarted from the true residual until that is small."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._compile.devices import place_in_span
from .._compile.unstable import unvmap_any
from .._core.vectors import Count, Flag, Scalar, Vector, maxima, norm, zeros_after
from .backend import ROUGH, Matvec
from .iterations import Cycle, conjugate_gradients, conjugate_residuals, short_residuals

# Up to each number of unknowns, the basis holds this many vectors; beyond, the last few.
_BASES = ((2**13, 256), (2**15, 32), (2**17, 16), (2**19, 8))
MIN_BASIS = 3
# A cycle that leaves more of the residual than this has stalled.
_STALLED = 0.999


class Scaled(NamedTuple):
    """A matrix `A` as the iterations see it: `weights * A(right(v))` is well scaled.

    Attributes:
        matvec: The product with `A`.
        weights: The weight of each equation in the norm of the residual.
        right: The right preconditioner of conjugate residuals.
        precondition: The preconditioner of conjugate gradients.
        symmetric: Whether to start with conjugate gradients; `False` if known not to.
        basis: How many vectors conjugate residuals keep.
        short: To start with `short_residuals`, and never use conjugate gradients.
    """

    matvec: Matvec
    weights: Vector
    right: Matvec
    precondition: Matvec
    symmetric: Flag | bool
    basis: int
    short: bool = False


class _Restart(NamedTuple):
    x: Vector
    residual: Vector
    size: Scalar
    steps: Count
    conjugate: Flag
    excused: Flag
    active: Flag


def basis_size(like: Vector) -> int:
    n = like.size * place_in_span()[1]
    size = next((kept for most, kept in _BASES if n <= most), MIN_BASIS)
    # Large problems in float32 are well conditioned or hopeless, so few vectors will do.
    single = jnp.finfo(like.dtype).bits == 32 and n > _BASES[0][0]
    return min(n, MIN_BASIS if single else size)


def iterate(matrix: Scaled, b: Vector, rtol: Any, max_steps: Any) -> tuple[Vector, Flag]:
    """The best `x` found for `A x = b`, and whether its relative residual meets `rtol`.

    A residual that only rounding keeps above `rtol` passes too, if it is small.
    """
    (unit,) = maxima(matrix.weights * b)
    unit = jnp.where(unit > 0, unit, 1).astype(b.dtype)
    b = b / unit
    size = norm(matrix.weights * b)
    target = jnp.asarray(rtol, size.dtype) * size
    small, rough = jnp.finfo(b.dtype).eps ** (1 / 3) * size, ROUGH * size

    def restart(state: _Restart) -> _Restart:
        budget = jnp.where(state.active, max_steps - state.steps, 0)
        cycle, was_conjugate = _cycle(matrix, state, 0.9 * target, budget)
        x = state.x + cycle.x
        residual = b - matrix.matvec(x)
        size = norm(matrix.weights * residual)
        # In exact arithmetic the recurrence and the true residual agree.
        rounded = (size > state.size / 2) & (size > 1.5 * cycle.claimed)
        # They also part where conjugate gradients nearly break down.
        broke = rounded & was_conjugate & ~(state.size <= small)
        rounded &= ~broke
        # Rounding asks for a small correction, and a singular matrix for a huge one.
        so_far, more = maxima(state.x, cycle.x)
        slight = jnp.where(
            state.size <= small, 1, jnp.where(state.size <= rough, ROUGH, 0)
        )
        excused = jnp.where(
            state.active, rounded & (more < slight * so_far), state.excused
        )
        progress = size < _STALLED * state.size
        steps = state.steps + cycle.steps
        conjugate = was_conjugate & (cycle.claimed <= target) & ~broke
        keep = lambda new, old: jnp.where(state.active & (size < state.size), new, old)
        size = keep(size, state.size)
        active = state.active & (size > target) & (steps < max_steps) & ~rounded
        active &= progress | (was_conjugate & ~conjugate)
        x, residual = keep(x, state.x), keep(residual, state.residual)
        return _Restart(x, residual, size, steps, conjugate, excused, active)

    no, steps, x = jnp.zeros_like(size, bool), jnp.int32(0), zeros_after(b)
    start = _Restart(
        x, b, size, steps, no | matrix.symmetric | matrix.short, no, size > target
    )
    end = jax.lax.while_loop(lambda s: unvmap_any(s.active), restart, start)
    ok = jnp.isfinite(size) & ((end.size <= target) | end.excused)
    return jnp.where(jnp.isfinite(size), end.x * unit, jnp.nan), ok


def _cycle(matrix: Scaled, state: _Restart, target: Scalar, budget: Count) -> tuple:
    """A correction to `state.x`, and whether it came from a short recurrence."""
    weights = matrix.weights

    def scaled(method: Callable[..., Cycle], setting: Any) -> Cycle:
        matvec = lambda v: weights * matrix.matvec(matrix.right(v))
        cycle = method(matvec, weights * state.residual, target, budget, setting)
        return cycle._replace(x=matrix.right(cycle.x))

    def conjugate() -> Cycle:
        if matrix.short:
            return scaled(short_residuals, matrix.symmetric)
        system = matrix.matvec, matrix.precondition, state.residual
        return conjugate_gradients(*system, weights, target, budget)

    minimal = lambda: scaled(conjugate_residuals, matrix.basis)
    if matrix.symmetric is False and not matrix.short:
        return minimal(), state.conjugate
    symmetric = ~unvmap_any(state.active & ~state.conjugate)
    return jax.lax.cond(symmetric, conjugate, minimal), symmetric & state.conjugate
