"""Symmetric systems `[[H, J'], [J, -D]]` with a diagonal `D >= 0`, as constraints give.

Dependent rows of `J` make such a matrix singular, though they leave the first block of
the solution unique. A little more of `D` makes it regular, and refinement then takes that
back (Friedlander and Orban, 2012).
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.vectors import Flag, Scalar, Vector, matmul, maxima, nonzero_or_one
from .backend import Backend, Factors, Matvec, Operator, map_products

_MIN_GAIN = 0.7


class Regularised(Backend):
    """Solves such a system, whose first block has `n` unknowns, by the `inner` backend.

    Attributes:
        scales: Multipliers of rows and columns that bring the entries to at most about
            one.
    """

    name: str = eqx.field(static=True)  # type: ignore[misc]
    inner: Backend
    scales: Vector
    n: int = eqx.field(static=True)

    def _scaled(self, matvec: Matvec) -> Matvec:
        # Well above the rounding of a factorisation, which must not take it for zero.
        delta = jnp.finfo(self.scales.dtype).eps ** (2 / 3)
        more = jnp.where(jnp.arange(self.scales.size) < self.n, 0, delta)
        return lambda v: self.scales * matvec(self.scales * v) - more * v

    def factorise(self, operator: Operator) -> Factors:
        scaled = Operator(self._scaled(operator.matvec), operator.like, operator.point)
        return self.inner.factorise(scaled)

    def certify(self, factors: Factors) -> Factors:
        return self.inner.certify(factors)

    def once(
        self, factors: Factors, matvec: Matvec, b: Vector, rtol: Any = None
    ) -> tuple:
        """The regularised system's solution, and whether that solve converged."""
        scaled = self._scaled(matvec)
        x, ok = self.inner.solve(factors, scaled, self.scales * b, False, rtol)
        return self.scales * x, ok

    def solve_at_root(
        self, factors: Factors, matvec: Matvec, test: Vector, b: Vector, transpose: bool
    ) -> tuple[Vector, Vector, Flag]:
        rights = self.scales * test, self.scales * b
        z, x, ok = self.inner.solve_at_root(factors, self._scaled(matvec), *rights, False)
        x, refined = self._refine(factors, matvec, b, self.scales * x)
        return self.scales * z, x, ok & refined

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        return self._refine(factors, matvec, b, jnp.zeros_like(b))

    def _refine(self, factors: Factors, matvec: Matvec, b: Vector, x: Vector) -> tuple:
        """`x`, improved, and whether the system is consistent and solved."""
        eps, (size,) = jnp.finfo(b.dtype).eps, maxima(self.scales * b)

        def improve(last: tuple[Vector, Scalar, Flag]) -> tuple[Vector, Scalar, Flag]:
            residual = b - matvec(last[0])
            (error,) = maxima(self.scales * residual)
            going = (error < _MIN_GAIN * last[1]) & (error > eps**0.5 * size)
            return last[0] + self.once(factors, matvec, residual)[0], error, going

        start = x, jnp.full_like(size, jnp.inf), jnp.array(True)
        x, error, _ = jax.lax.while_loop(lambda last: last[2], improve, start)
        return x, error <= eps ** (1 / 3) * size


class Reduced(Backend):
    """A `dense` backend for at most `2 n` equations, however many constraints there are.

    Eliminating a row adds its square over its `D` to `H`, which costs digits where `D` is
    small. So the `n` stiffest rows stay.
    """

    name: str = eqx.field(static=True)  # type: ignore[misc]
    dense = True
    inner: Backend
    n: int = eqx.field(static=True)

    def factorise(self, operator: Operator) -> Factors:
        n, like = self.n, operator.like
        last = (jnp.arange(like.size) >= n).astype(like.dtype)
        seeds = jnp.concatenate([jnp.eye(n, like.size, dtype=like.dtype), last[None]])
        products = map_products(operator.matvec, seeds)
        hessian, jacobian, d = products[:n, :n], products[:n, n:].T, -products[n, n:]
        eliminated = None
        if len(d) > n:
            squares = jnp.sum(jacobian**2, axis=1)
            _, kept = jax.lax.top_k(squares / d, n)
            softened = jnp.maximum(d, jnp.finfo(d.dtype).eps ** 0.5 * squares)
            weights = (1 / nonzero_or_one(softened)).at[kept].set(0)
            hessian += matmul(jacobian.T * weights[None], jacobian)
            eliminated, jacobian, d = (kept, weights, jacobian), jacobian[kept], d[kept]
        matrix = jnp.block([[hessian, jacobian.T], [jacobian, -jnp.diag(d)]])
        factors = self.inner.factorise(Operator(lambda v: v, matrix[0], (), matrix))
        return Factors((factors, eliminated), factors.singular)

    def solve_at_root(
        self, factors: Factors, matvec: Matvec, test: Vector, b: Vector, transpose: bool
    ) -> tuple[Vector, Vector, Flag]:
        solve = lambda b: self.solve(factors, matvec, b, transpose, None)
        (z, x), ok = jax.vmap(solve)(jnp.stack([test, b]))
        return z, x, ok[1]

    def solve(self, factors: Factors, _: Any, b: Vector, __: Any, ___: Any) -> tuple:
        (inner, eliminated), n = factors.data, self.n
        solve = lambda b: self.inner.solve(inner, lambda v: v, b, False, None)
        if eliminated is None:
            return solve(b)
        (kept, weights, jacobian), top, rest = eliminated, b[:n], b[n:]
        x, ok = solve(
            jnp.concatenate([top + matmul(weights * rest, jacobian), rest[kept]])
        )
        others = weights * (matmul(jacobian, x[:n]) - rest)
        return jnp.concatenate([x[:n], others.at[kept].set(x[n:])]), ok
