"""Krylov iterations on a budget, with a dense factorisation in reserve."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._compile.calls import in_turn
from .._compile.tracing import trace
from .._compile.trees import when
from .._core.vectors import Flag, Vector
from .backend import Backend, Factors, Matvec, Operator, System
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
        iterative = Iterative.of(Krylov(max_steps=steps), strict)
        return cls(iterative, reserve, stepper=system.stepper)

    def factorise(self, operator: Operator) -> Factors:
        return self.iterative.factorise(operator)

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        x, ok = self.iterative.solve(factors, matvec, b, transpose, rtol)
        xs, ok = self._redone(matvec, ~ok & ~factors.singular, x[None], ok, b[None])
        return xs[0], ok

    def solve_at_root(
        self, factors: Factors, matvec: Matvec, test: Vector, b: Vector, transpose: bool
    ) -> tuple[Vector, Vector, Flag]:
        steps = self.iterative.max_steps
        xs, ok, gain = self.iterative.probed(factors, matvec, test, b, transpose, steps)
        ok &= gain < _MAX_CONDITION[gain.dtype.name]
        needed = ~ok & ~factors.singular
        xs, ok = self._redone(matvec, needed, xs, ok, jnp.stack([test, b]))
        return xs[0], xs[1], ok

    def _redone(self, matvec: Any, needed: Flag, xs: Array, ok: Flag, bs: Array) -> Any:
        """`xs` and `ok` or, if `needed`, the reserve's for the right-hand sides `bs`."""

        def member(matvec: Matvec, needed: Flag, xs: Array, ok: Flag, bs: Array) -> Any:
            def solve() -> tuple[Array, Flag]:
                dense = self.reserve.factorise(Operator(matvec, bs[0], ()))
                one = lambda b: self.reserve.solve(dense, matvec, b, False, None)
                xs, oks = jax.vmap(one)(bs)
                return xs, oks[-1] & ~dense.singular

            return when(needed, solve, (xs, ok))

        product = trace(lambda _, v: matvec(v), None, bs[0])
        return in_turn(member, product, needed, xs, ok, bs, everywhere=True)
