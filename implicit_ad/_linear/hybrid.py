"""Krylov iterations on a budget, with a dense factorisation in reserve."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .._core.tracing import trace
from .._core.unstable import unvmap_any
from .._core.vectors import Flag, Vector, all_finite
from .backend import Backend, Factors, Matvec, Operator, System
from .batches import Loop, in_turn
from .krylov import Iterative, Krylov

# The budget is about what the factorisation would cost.
_MIN_STEPS = 100
_UNKNOWNS_PER_STEP = 5
# Above this condition number a small residual no longer vouches for a small error.
_MAX_CONDITION = {"float64": 1e3, "float32": 10.0}


class Hybrid(Backend):
    """For a matrix that fits in memory, but that a few products may be enough for."""

    name = "krylov+dense"
    direct = False
    iterative: Iterative
    reserve: Backend

    @classmethod
    def of(cls, system: System, reserve: Backend) -> "Hybrid":
        steps = max(_MIN_STEPS, system.y.size // _UNKNOWNS_PER_STEP)
        strict = dataclasses.replace(system, lenient=False)
        return cls(
            Iterative.of(Krylov(max_steps=steps), strict), reserve, stepper=system.stepper
        )

    def factorise(self, operator: Operator) -> Factors:
        return self.iterative.factorise(operator)

    def certify(self, factors: Factors, operator: Operator) -> Factors:
        condition = self.iterative.condition(factors, operator, self.iterative.max_steps)
        limit = _MAX_CONDITION[condition.dtype.name]
        return self.iterative.distrust(factors, ~(condition < limit))

    def solve(
        self,
        factors: Factors,
        matvec: Matvec,
        b: Vector,
        *,
        transpose: bool = False,
        rtol: Any = None,
    ) -> tuple[Vector, Flag]:
        x, ok = self.iterative.solve(factors, matvec, b, transpose=transpose, rtol=rtol)
        needed = ~ok & ~factors.singular & all_finite(b)
        product = trace(lambda _, v: matvec(v), None, b)
        exact, regular = in_turn(self._if_needed, product, needed, b, loop=Loop.ALWAYS)
        return jnp.where(needed, exact, x), ok | (needed & regular)

    def _if_needed(self, matvec: Matvec, needed: Flag, b: Vector) -> tuple[Vector, Flag]:
        def solve() -> tuple[Vector, Flag]:
            dense = self.reserve.factorise(Operator(matvec, b, ()))
            x, ok = self.reserve.solve(dense, matvec, b)
            return x, ok & ~dense.singular

        return jax.lax.cond(unvmap_any(needed), solve, lambda: (b, needed))
