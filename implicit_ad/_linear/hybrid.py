"""Krylov iterations on a budget, with a dense factorisation in reserve."""

import dataclasses
from typing import Any

import equinox as eqx

from .._compile.calls import in_turn
from .._compile.tracing import trace
from .._compile.trees import when
from .._core.vectors import Flag, Vector
from .backend import Backend, Factors, Matvec, Operator, System
from .krylov import Iterative, Krylov

# The budget is about what the factorisation would cost.
_MIN_STEPS = 100
_UNKNOWNS_PER_STEP = 5


class Hybrid(Backend):
    """For a matrix that fits in memory, but that a few products may be enough for."""

    name: str = eqx.field(static=True)  # type: ignore[misc]
    direct = False
    iterative: Iterative
    reserve: Backend

    @classmethod
    def of(cls, system: System, reserve: Backend) -> "Hybrid":
        steps = max(_MIN_STEPS, system.y.size // _UNKNOWNS_PER_STEP)
        strict = dataclasses.replace(system, lenient=False)
        iterative = Iterative.of(Krylov(max_steps=steps), strict)
        return cls("krylov+dense", iterative, reserve, stepper=system.stepper)

    def factorise(self, operator: Operator) -> Factors:
        return self.iterative.factorise(operator)

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        x, ok = self.iterative.solve(factors, matvec, b, transpose, rtol)
        needed = ~ok & ~factors.singular

        def member(matvec: Matvec, needed: Flag, x: Vector, ok: Flag, b: Vector) -> tuple:
            def solve() -> tuple[Vector, Flag]:
                dense = self.reserve.factorise(Operator(matvec, b, ()))
                x, ok = self.reserve.solve(dense, matvec, b, False, None)
                return x, ok & ~dense.singular

            return when(needed, solve, (x, ok))

        product = trace(lambda _, v: matvec(v), None, b)
        return in_turn(member, product, needed, x, ok, b, everywhere=True)

    def strict(self, size: int) -> Backend:
        iterative = dataclasses.replace(self.iterative, exact=True)
        return dataclasses.replace(self, iterative=iterative)

    def truncated(self, size: int) -> Backend:
        return self.reserve.truncated(size)

    def known_row_norms(self, factors: Factors) -> Vector | None:
        return self.iterative.known_row_norms(factors)

    def accuracy(self, dtype: Any) -> Any:
        return self.iterative.accuracy(dtype)
