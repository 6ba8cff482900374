"""The optimality conditions at a solution, as the root that the rule differentiates."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..._core.vectors import Mask, Scalar, Vector, nonzero_or_one
from ..bounds import Held
from ..problem import Problem
from .program import Program


class Conditions(Problem):
    """The unknowns are `y` and then the general rows' multipliers.

    Attributes:
        binding: The rows that hold as equations. The others have no multiplier.
        smoothing: If positive, each inequality's slack times its multiplier.
        exact: With `smoothing`, the value that is to be returned.
    """

    program: Program | None = None
    binding: Mask | None = None
    smoothing: Scalar | None = None
    exact: Vector | None = None
    is_gradient = True

    @property
    def is_fit(self) -> bool:
        return self.program is not None and self.program.problem.is_fit

    def held(self) -> Held | None:
        program: Any = self.program
        if program.problem.box is None:
            return None
        rigid: Any = self.binding
        if self.smoothing is not None:
            rigid &= program.equal | (self.smoothing == 0)
        return Held(*program.split(rigid)[1:])

    def _placed(self, y: Vector) -> Vector:
        """`y`, where an entry that a bound holds moves with that."""
        if (held := self.held()) is None:
            return y
        bound = self.program.problem.box.snap(jnp.zeros_like(y), held)  # type: ignore[union-attr]
        return jnp.where(held.free, y, _fixed(y) + (bound - _fixed(bound)))

    def residual(self, z: Vector) -> Vector:
        program: Any = self.program
        n, k, held = self.layout.size, self.smoothing, self.held()
        y, (on, *sides) = self._placed(z[:n]), program.split(self.binding)
        multipliers = jnp.where(on, z[n:], 0)
        gradient, rows = program.lagrangian(multipliers)(y), program.constraints(y)
        if k is not None:
            unequal = on & ~program.split(program.equal)[0]
            rows += jnp.where(unequal, k / nonzero_or_one(multipliers), 0)
        if k is not None and held is not None:
            box = program.problem.box
            for side, bound in zip(sides, (box.lower, box.upper), strict=True):
                inside = side & held.free & (k > 0)
                gradient += jnp.where(inside, k / jnp.where(inside, bound - y, 1), 0)
        if held is not None:
            gradient = jnp.where(held.free, gradient, z[:n] - _fixed(z[:n]))
        return jnp.concatenate([gradient, jnp.where(on, rows, -z[n:])])

    def on_bounds(self, z: Vector) -> Vector:
        z = jnp.concatenate([self._placed(z[: self.layout.size]), z[self.layout.size :]])
        return z if self.exact is None else self.exact + (z - _fixed(z))

    def aux(self, z: Vector) -> PyTree:
        return self.fn(z[: self.layout.size])[1]


_fixed = jax.lax.stop_gradient
