"""A short cut for a large batch of tiny roots, whose time would go into bookkeeping.

These are the first attempt's own steps, with no fallback and no probe. A member is settled
only by Kantorovich's theorem: if the Jacobian hardly changed over the last step, there is a
simple root within about the next correction. The others start again in the one loop.
"""

import equinox as eqx
import jax
import jax.numpy as jnp

from .._compile.trees import select
from .._compile.unstable import unvmap_any
from .._core.results import Code
from .._core.vectors import Flag, Scalar, Vector, dots, maxima
from .._linear.backend import Operator
from .._linear.regularity import MAX_DRIFT
from .driver import Count, Outcome
from .problem import Problem
from .searches import Backtracking

# Every member waits for the slowest, so a slow one is left to the loop.
_MAX_TRIALS = 16


class _State(eqx.Module):
    """The next trial is this `fraction` of Newton's step from `y`."""

    y: Vector
    fraction: Scalar
    settled: Flag
    steps: Count
    trials: Count


def plain_newton(problem: Problem, y0: Vector, max_steps: int) -> tuple[Outcome, Flag]:
    """The outcome, and whether it is settled."""
    backend = problem.backend

    def trial(state: _State) -> _State:
        residual, jacobian = Operator.jacobian(problem.residual, state.y)
        factors = backend.factorise(jacobian)
        solve = lambda b: backend.solve(factors, jacobian.matvec, b)[0]
        step = solve(-residual)
        y = state.y + state.fraction * step
        there, image = jax.jvp(problem.residual, (y,), (step,))
        correction, drift = solve(-there), solve(image) - step
        weights = 1 / problem.accuracy.at(state.y).size
        *lengths, error, largest = maxima(
            *(weights * x for x in (step, correction, drift)),
            correction / problem.tolerance(y),
            residual,
        )
        whole, left, bent = lengths
        before, after = dots(
            *((x, x) for x in (x * (1 / largest) for x in (residual, there)))
        )
        lower = after <= Backtracking.share(state.fraction) ** 2 * before
        accepted = lower | (left <= (1 - state.fraction / 2) * whole)
        accepted &= ~factors.singular & (left < jnp.inf)
        settled = (
            accepted & (state.fraction == 1) & (error <= 1) & (bent < MAX_DRIFT * whole)
        )
        new = _State(
            jnp.where(accepted, y + jnp.where(settled, correction, 0), state.y),
            jnp.where(accepted, 1, state.fraction / 2),
            settled,
            state.steps + accepted.astype(jnp.int32),
            state.trials + 1,
        )
        return select(going(state), new, state)

    going = lambda state: ~state.settled & (state.trials < min(_MAX_TRIALS, max_steps))
    start = _State(
        y0, jnp.ones((), y0.dtype), jnp.array(False), jnp.int32(0), jnp.int32(0)
    )
    end = jax.lax.while_loop(lambda state: unvmap_any(going(state)), trial, start)
    (norm,) = maxima(problem.residual(end.y))
    stats = {
        "steps": end.steps,
        "evaluations": 2 * end.trials + 1,
        "factorisations": end.trials,
        "residual_norm": norm,
    }
    outcome = Outcome(
        end.y, jnp.int32(Code.success), end.steps + 1, stats, 0 * y0, None, None
    )
    return outcome, end.settled & (norm < jnp.inf) & problem.accuracy.tolerance.valid
