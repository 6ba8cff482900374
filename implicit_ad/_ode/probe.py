"""Error control for derivatives.

A grid that suits the solution can be far too coarse for its sensitivity. So a solve that
is being differentiated carries one fixed pseudo-random tangent, and a step must meet the
tolerance for that too. The true tangent is never looked at, so the derivative stays
linear in it.
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._compile.trees import select
from .._core.tolerance import Tolerance
from .._core.vectors import Flag, Scalar, Vector, all_finite, max_norm, noise, rms

# The tangent has no scale of its own, so its error is judged against its own size. If
# that is only rounding noise, no step satisfies it. Each step in a row that it rejects is
# a strike, and a wide miss is two. After this many, if its error is a negligible share
# of `atol`, it may have that share.
_STRIKES_FOR_NOISE = 6
_WIDE_MISS = 10
_NEGLIGIBLE = 1e-4
# After this many, a tangent that is still not finite is given up. So is the derivative.
_STRIKES_FOR_NAN = 16


def probe_direction(point: list[Array], active: tuple[int, ...]) -> list[Array | None]:
    """A tangent for the `active` inputs: relative for large entries, else absolute."""

    def tangent(i: int, x: Array) -> Array:
        size = jnp.where(jnp.isfinite(x), jnp.maximum(jnp.abs(x), 1), 0).astype(x.dtype)
        if jnp.iscomplexobj(x):
            return size * (noise(x, i) + 1j * noise(x, len(point) + i))
        return size * noise(x, i)

    return [tangent(i, x) if i in active else None for i, x in enumerate(point)]


class Probe(eqx.Module):
    """How the tangent `s` of the state is judged."""

    largest_s: Scalar
    largest_y: Scalar
    strikes: Int[Array, ""]
    noisy: Flag
    abandoned: Flag

    @classmethod
    def start(cls, y: Vector, s: Vector) -> "Probe":
        no = jnp.array(False)
        return cls(max_norm(s), max_norm(y), jnp.int32(0), no, no)

    def scale(self, tolerance: Tolerance, y: Vector, s: Vector) -> Vector:
        """The error allowed in `s`: as for `y`, with `atol` in proportion to its size."""
        info = jnp.finfo(y.dtype)
        unit = jnp.maximum(self.largest_y, jnp.max(tolerance.atol) / tolerance.rtol)
        share = jnp.maximum(self.largest_s, max_norm(s)) / (unit + info.tiny)
        share = jnp.maximum(share, jnp.where(self.noisy, _NEGLIGIBLE, info.eps))
        rounding = 16 * info.eps * jnp.abs(y) + info.tiny
        return tolerance.atol * share + tolerance.rtol * jnp.abs(s) + rounding

    def judge(
        self, tolerance: Tolerance, y: Vector, s: Vector, error: Vector, y_passes: Flag
    ) -> tuple["Probe", Scalar]:
        """The probe after a step that left this `error` in `s`, and its relative size."""
        ratio = rms(error / self.scale(tolerance, y, s))
        finite = all_finite(s) & all_finite(error)
        ratio = jnp.where(self.abandoned, 0, jnp.where(finite, ratio, jnp.inf))
        strikes = jnp.where(ratio < _WIDE_MISS, self.strikes + 1, self.strikes + 2)
        strikes = jnp.where(y_passes & ~(ratio <= 1), strikes, 0)
        negligible = max_norm(error / tolerance.scale(y)) < _NEGLIGIBLE
        sizes = self.largest_s, self.largest_y
        grown = tuple(map(jnp.maximum, sizes, (max_norm(s), max_norm(y))))
        largest_s, largest_y = select(y_passes & finite & (ratio <= 1), grown, sizes)
        return Probe(
            largest_s=largest_s,
            largest_y=largest_y,
            strikes=strikes,
            noisy=self.noisy | (negligible & (strikes >= _STRIKES_FOR_NOISE)),
            abandoned=self.abandoned | (~finite & (strikes >= _STRIKES_FOR_NAN)),
        ), ratio
