"""Deciding that a trajectory has reached a steady state, in any units of time."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._compile.trees import select
from .._core.vectors import Flag, Scalar, Vector, max_norm, noise
from .equation import Equation
from .mass import row_scales

# A state has settled if it stays within `_SLACK` tolerances while the time grows by
# `_WINDOW`, and if moving it as far could make each entry of the field zero.
_WINDOW = 4
_SLACK = 10
# How many more windows the sensitivity gets, once the state has settled.
_PATIENCE = 24


class Settling(eqx.Module):
    """The time and the watched vectors at the start of the present window."""

    t: Scalar
    marks: tuple[Vector, ...]
    settled: Flag
    waited: Int[Array, ""]

    @classmethod
    def start(cls, t: Scalar, watched: tuple[Vector, ...]) -> "Settling":
        return cls(t, watched, jnp.array(False), jnp.int32(0))

    @property
    def given_up(self) -> Flag:
        return self.waited > _PATIENCE

    def update(
        self,
        equation: Equation,
        t: Scalar,
        watched: tuple[Vector, ...],
        slopes: tuple[Vector, ...],
        scales: tuple[Vector, ...],
    ) -> "Settling":
        """`watched` is the state and perhaps its tangent, each with its field and with
        the error allowed in it."""
        field = lambda y: equation.field(t, y)

        def reach(scale: Vector) -> Vector:
            """An estimate of `|J| @ scale`."""
            tangents = jnp.stack([scale * noise(scale, seed) for seed in range(3)])
            images = jax.vmap(lambda v: jax.jvp(field, watched[:1], (v,))[1])(tangents)
            return jnp.abs(images).max(axis=0)

        reaches = [reach(scale) for scale in scales]
        rows = 1 if equation.mass is None else row_scales(equation.mass)
        rate = max_norm(rows * reaches[0] / scales[0])
        # Before the fastest time scale has passed, nothing has had time to move.
        due = (t >= _WINDOW * self.t) & ((t * rate.astype(t.dtype) >= 0.5) | ~(rate > 0))
        still = [
            (max_norm((x - mark) / scale) <= _SLACK)
            & (max_norm(jnp.maximum(jnp.abs(slope) - _SLACK * limit, 0)) == 0)
            for x, mark, slope, scale, limit in zip(
                watched, self.marks, slopes, scales, reaches, strict=True
            )
        ]
        waited = jnp.where(still[0], self.waited + 1, self.waited)
        return select(due, Settling(t, watched, jnp.stack(still).all(), waited), self)
