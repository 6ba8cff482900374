"""A short cut for a large batch of tiny roots, whose time would go into bookkeeping.

These are the first attempt's own steps, with no fallback and no probe. Only Kantorovich's
theorem settles a member: if the Jacobian hardly changed over the last step, there is a
simple root within about the next correction, and rounding must plainly not matter. The
others start again in the one pipeline.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._compile.trees import select
from .._compile.unstable import unvmap_any
from .._core.vectors import Count, Flag, Scalar, Vector, dots, maxima
from .._linear.backend import Operator, near_rounding
from .._linear.conditioning import (
    MAX_NOISE,
    Conditioning,
    Factorised,
    is_negligible,
    sample_rounding,
)
from .._linear.regularity import MAX_CHANGE, Evidence
from .accuracy import PATIENCE
from .driver import Outcome, Stats
from .problem import Problem
from .searches import armijo


class _State(NamedTuple):
    """The next trial is this `fraction` of Newton's step from `y`."""

    y: Vector
    fraction: Scalar
    settled: Flag
    steps: Count
    trials: Count


def plain_newton(problem: Problem, y0: Vector, max_steps: int) -> tuple[Outcome, Flag]:
    """The outcome, and whether it is settled."""
    backend, accuracy = problem.backend, problem.accuracy
    # Every member waits for the slowest, so a slow one is left to the loop.
    going = lambda state: ~state.settled & (state.trials < min(PATIENCE, max_steps))

    def trial(state: _State) -> _State:
        here, jacobian = Operator.jacobian(problem.residual, state.y)
        factors, fraction = backend.factorise(jacobian), state.fraction
        solve = lambda b: backend.solve(factors, jacobian.matvec, b, False, None)[0]
        step, weights = solve(-here), 1 / accuracy.at(state.y).size
        y = state.y + fraction * step
        there, image = jax.jvp(problem.residual, (y,), (step,))
        correction = solve(-there)
        sized = (weights * x for x in (step, correction, solve(image) - step))
        missed = correction / problem.tolerance(y)
        whole, left, bent, error, top = maxima(*sized, missed, here)
        before, after = dots(*((x, x) for x in (here * (1 / top), there * (1 / top))))
        lower = after <= armijo(fraction) ** 2 * before
        accepted = lower | (left <= (1 - fraction / 2) * whole)
        accepted &= ~factors.singular & (left < jnp.inf)
        settled = accepted & (fraction == 1) & (error <= 1) & (bent < MAX_CHANGE * whole)
        # The derivative changes by as much over the error that the correction leaves.
        settled &= (bent / whole) ** 2 * left <= accuracy.tolerance.rtol * whole
        y = jnp.where(accepted, y + jnp.where(settled, correction, 0), state.y)
        counts = state.steps + jnp.int32(accepted), state.trials + 1
        new = _State(y, jnp.where(accepted, 1, fraction / 2), settled, *counts)
        return select(going(state), new, state)

    zero = jnp.int32(0)
    start = _State(y0, jnp.ones((), y0.dtype), jnp.array(False), zero, zero)
    end = jax.lax.while_loop(lambda state: unvmap_any(going(state)), trial, start)
    residual, jacobian = Operator.jacobian(problem.residual, end.y)
    scale, at = accuracy.at(end.y).spread(), Factorised.of(backend, jacobian.formed())
    conditioning = Conditioning.of(at, scale.unit)
    level = conditioning.level(sample_rounding(problem.residual, end.y, scale.unit, 0))
    noise = level * conditioning.response
    norm, relative = maxima(residual, noise / scale.size)
    settled = end.settled & (norm < jnp.inf) & accuracy.tolerance.valid
    settled &= conditioning.regular & is_negligible(relative, MAX_NOISE, direct=True)
    settled &= level <= near_rounding(scale.eps)
    stats = Stats(end.steps, 2 * end.trials + 2, end.trials + 1, norm)
    evidence = Evidence.of(
        jnp.zeros_like(noise), noise, scale.unit, scale.size, conditioning, at.factors
    )
    return Outcome(end.y, zero, end.steps + 1, stats, evidence), settled
