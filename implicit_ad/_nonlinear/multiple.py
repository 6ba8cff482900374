"""Roots of high multiplicity, near which the Jacobian says little of the error.

Rounding of size `e` blurs a root of multiplicity `m` over `e ** (1 / m)`. So these tests
look at the residual itself, where the answer's second digit would differ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._compile.trees import when
from .._core.vectors import Count, Flag, Scalar, Vector, dots, length, maxima
from .._linear.conditioning import TWO_DIGITS, Solve, resolution
from .accuracy import REACH
from .claims import FOLD, Claim, is_explained


def flattens(claim: Claim, step: Vector) -> Flag:
    """Whether the residual changes plainly less than the Jacobian says, over `step` or
    its opposite. That is so on the way to a multiple root."""
    relative = step / claim.scale.size

    def share(side: Scalar) -> Scalar:
        change = claim.evaluate(side * step).residual - claim.point.residual
        foreseen = claim.jacobian.solve(change, resolution(step))[0] / claim.scale.size
        along, square = dots((foreseen, relative), (relative, relative))
        return jnp.abs(along) / square

    return (jax.lax.map(share, jnp.array([1, -1], step.dtype)) < 1 - FOLD).any()


class _Chord(NamedTuple):
    step: Vector
    size: Scalar
    solved: Flag
    going: Flag


def is_a_blur(
    claim: Claim, solve: Solve, along: Vector, rounding: Vector, wanted: Flag
) -> Flag:
    """Whether what seems a set of solutions reaches the second digit `along` it, but
    ends soon after. The `solve` is with the rest of the Jacobian."""
    (size,) = maxima(along / claim.scale.size)
    multiples = jnp.array([REACH, -REACH, 1, -1], along.dtype)

    def chord(last: _Chord) -> _Chord:
        residual = claim.evaluate(last.step).residual
        solved, size = is_explained(residual, rounding), length(residual / rounding)
        going = ~solved & (size < last.size / 2)
        onward = lambda: last.step - solve(residual, resolution(along))[0]
        return _Chord(when(going, onward, last.step), size, solved, going)

    def trial(last: tuple[Count, Flag]) -> tuple[Count, Flag]:
        step = multiples[last[0]] * TWO_DIGITS / size * along
        start = _Chord(step, jnp.full_like(size, jnp.inf), ~last[1], ~last[1])
        return last[0] + 1, jax.lax.while_loop(lambda x: x.going, chord, start).solved

    going = lambda last: wanted & (size > 0) & ~last[1] & (last[0] < len(multiples))
    trials, solved = jax.lax.while_loop(going, trial, (jnp.int32(0), jnp.array(False)))
    return solved & (trials > 2)
