"""What only a comparison with the guess can show about the end of a solve."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.noise import irregular
from .._core.trees import put
from .._core.vectors import Flag, Vector, all_finite, max_norm
from .problem import Problem

# A residual has fallen far enough at this many noise levels of the guess's.
_FALLEN = 10
_GROWN, _FLAT = 10, 0.01


class Hindsight(eqx.Module):
    """The guess and an answer, side by side.

    Attributes:
        merits: Those of the two.
        residual_norms: Their largest residuals.
        sound_start: The guess is finite, and so is the problem there.
        ran_away: The answer lies so far along a direction in which the problem is flat
            that rounding hides a residual as large as the guess's. Equations that
            contradict each other, and objectives with no floor, end that way.
    """

    merits: Float[Array, " 2"]
    residual_norms: Float[Array, " 2"]
    sound_start: Flag
    ran_away: Flag


class _Seen(eqx.Module):
    """Measures at the answer, at the guess, and a nudge from the answer: towards the
    origin, and in no special direction. `changes` are from the answer's `residual`."""

    merits: Float[Array, " 4"]
    norms: Float[Array, " 4"]
    changes: Float[Array, " 4"]
    residual: Vector


def has_grown(y0: Vector, y: Vector) -> Flag:
    return max_norm(y) > _GROWN * max_norm(y0)


def look_back(problem: Problem, y0: Vector, y: Vector, suspect: Flag) -> Hindsight:
    """Compare `y` with `y0`. Only a `suspect` one is probed for having run away."""
    nudge = problem.accuracy.noise_level

    def measure(k: Array, seen: _Seen) -> _Seen:
        inward = jnp.where(k == 0, 0, jnp.where(k == 2, 1, irregular(y)))
        point = jnp.where(k == 1, y0, problem.clip(y - nudge * inward * y))
        residual = problem.residual(point)
        return _Seen(
            put(seen.merits, k, problem.merit(point)),
            put(seen.norms, k, max_norm(residual)),
            put(seen.changes, k, max_norm(residual - seen.residual)),
            jnp.where(k == 0, residual, seen.residual),
        )

    blank = jnp.zeros(4, y.dtype)
    start = _Seen(blank, blank, blank, y)
    seen = jax.lax.fori_loop(0, jnp.where(suspect, 4, 2), measure, start)
    at_answer, at_guess = seen.norms[:2]
    radial, sideways = seen.changes[2:]
    hidden = jnp.maximum(at_answer, problem.layout.eps / nudge * sideways)
    ran_away = (radial < _FLAT * sideways) & (hidden > _FALLEN * nudge * at_guess)
    sound = all_finite(y0) & jnp.isfinite(seen.merits[1]) & jnp.isfinite(at_guess)
    return Hindsight(seen.merits[1::-1], seen.norms[1::-1], sound, ran_away)
