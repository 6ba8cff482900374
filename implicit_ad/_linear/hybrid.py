"""Krylov iterations on a budget, with a dense factorisation in reserve."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.tracing import trace
from .._core.unstable import unvmap_any
from .._core.vectors import Flag, Vector, all_finite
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
        product = trace(lambda _, v: matvec(v), None, b)

        def factorise_and_solve(consts: list[Array], b: Vector) -> tuple[Vector, Flag]:
            operator = Operator(product.with_consts(consts), b, ())
            dense = self.reserve.factorise(operator)
            return self.reserve.solve(dense, operator.matvec, b)[0], ~dense.singular

        needed = ~ok & ~factors.singular & all_finite(b)
        exact, regular = _if_needed(factorise_and_solve)(needed, product.consts, b)
        return jnp.where(needed, exact, x), ok | (needed & regular)


def _if_needed(solve: Callable) -> Callable:
    """`solve(consts, b)`, run only if `needed`, for one matrix of a batch at a time."""

    def skip(consts: list[Array], b: Vector) -> tuple[Vector, Flag]:
        return b, all_finite(b)

    def run(needed: Flag, consts: list[Array], b: Vector) -> tuple[Vector, Flag]:
        return jax.lax.cond(unvmap_any(needed), solve, skip, consts, b)

    return _matrices_in_turn(run)


def _matrices_in_turn(run: Callable) -> Callable:
    wrapped = jax.custom_batching.custom_vmap(run)

    @wrapped.def_vmap
    def rule(size: int, batched: list, *inputs: Any) -> tuple:
        if not any(batched[1]):
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
            shared = _matrices_in_turn(jax.vmap(run, in_axes=axes, axis_size=size))
            return shared(*inputs), (True, True)

        def member(i: Array) -> tuple[Vector, Flag]:
            pick = lambda flag, x: x[i] if flag else x
            return wrapped(*jax.tree.map(pick, tuple(batched), inputs))

        return jax.lax.map(member, jnp.arange(size)), (True, True)

    return wrapped
