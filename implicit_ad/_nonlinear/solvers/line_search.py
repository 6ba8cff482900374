"""A backtracking search for a lower residual, which may go on with chord steps."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..._core.trees import select
from ..._core.vectors import (
    Flag,
    Scalar,
    Vector,
    all_finite,
    length,
    max_norm,
    max_ratio,
    nonzero_or_one,
)
from ..problem import Problem

_SUFFICIENT_DECREASE = 1e-4
_MIN_FRACTION, _MIN_FRACTION_IF_IMPATIENT = 2.0**-30, 2.0**-3
# A factorisation serves further steps while each cuts the error to this fraction.
_REUSE_RATE = 0.5
# Up to this size a factorisation costs little more than a step with an old one.
_SMALL, _MOVES_IF_SMALL, _MOVES_IF_LARGE = 16, 4, 40


class Search(eqx.Module):
    """The moves made so far. The next trial is `y + fraction * direction`.

    `excess` is by how much `direction`, taken for an error, misses the tolerance.
    """

    y: Vector
    value: Vector
    merit: Scalar
    direction: Vector
    excess: Scalar
    fraction: Scalar
    moves: Int[Array, ""]
    trials: Int[Array, ""]
    over: Flag


def backtrack(
    problem: Problem,
    y: Vector,
    value: Vector,
    direction: Vector,
    *,
    correct: Callable[[Vector], Vector] | None = None,
    undamped: Any = False,
    monotone: Any = False,
    persistent: Any = True,
) -> Search:
    """Halve the step along `direction` until it is accepted.

    Args:
        problem: What to solve.
        y: Where to start.
        value: The residual there.
        direction: The full step.
        correct: Maps a residual to its correction. With it, a step that shortens the
            correction is accepted too, and further ones follow while they are fast.
            Without it, the `fraction` of the result is that of the move made.
        undamped: Accept any finite residual.
        monotone: Accept only a lower residual.
        persistent: Do not give up after a few halvings.
    """
    excess = lambda direction: problem.accuracy.excess(y, direction)
    max_moves = _MOVES_IF_SMALL if y.size <= _SMALL else _MOVES_IF_LARGE
    undamped, natural = jnp.asarray(undamped), ~jnp.asarray(monotone)
    initial = excess(direction)
    # An overshoot by many orders of magnitude needs as many halvings.
    floor = _MIN_FRACTION / jnp.maximum(initial, 1) + jnp.finfo(y.dtype).tiny
    floor = jnp.where(persistent, floor, _MIN_FRACTION_IF_IMPATIENT)
    negligible = 1 / max_ratio(direction, problem.accuracy.aim(y))

    def attempt(last: Search) -> Search:
        trial = problem.clip(last.y + last.fraction * last.direction)
        value = problem.residual(trial)
        merit, first, before = length(value), last.moves == 0, last.excess
        accept = merit < (1 - _SUFFICIENT_DECREASE * last.fraction) * last.merit
        accept |= first & (undamped | (before == 0))
        direction, after, more = last.direction, before, jnp.array(False)
        if correct is None:
            # Noise in some equations may hide what a very short step gains in others.
            relative = max_norm(direction / nonzero_or_one(y))
            accept |= relative < problem.accuracy.noise_level
        else:
            direction = correct(value)
            after = excess(direction)
            accept |= natural & (after <= (1 - last.fraction / 2) * before)
            fast = (last.fraction == 1) & (after < _REUSE_RATE * before) & (after > 0)
            more = fast & natural & ~undamped & (last.moves + 1 < max_moves)
        accept &= all_finite(trial) & all_finite(value)
        moves, trials = last.moves + 1, last.trials + 1
        point = trial, value, merit, direction, after
        moved = Search(*point, last.fraction, moves, trials, ~more)
        shorter = last.fraction / 2
        over = ~first | (shorter < floor) | (shorter <= negligible)
        fraction = jnp.where(over, 0, shorter)
        stayed = dataclasses.replace(last, fraction=fraction, trials=trials, over=over)
        return select(accept, moved, stayed)

    zero, idle = jnp.int32(0), ~(all_finite(direction) & (max_norm(direction) > 0))
    fraction = jnp.where(idle, 0, 1).astype(y.dtype)
    point = y, value, length(value), direction, initial
    start = Search(*point, fraction, zero, zero, idle)
    return jax.lax.while_loop(lambda search: ~search.over, attempt, start)
