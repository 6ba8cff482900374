"""Symmetric systems `[[H, J'], [J, -D]]` with a diagonal `D >= 0`, as constraints give.

Dependent rows of `J` make such a matrix singular, though they leave the first block of
the solution unique. A little more of `D` makes it regular, and refinement or Newton's
method takes that back (Friedlander and Orban, 2012). They cannot if rows are only nearly
dependent, as those of a fine mesh are, so then less is added.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from .._compile.trees import blank
from .._core.vectors import (
    Count,
    Flag,
    Scalar,
    Vector,
    length,
    matmul,
    maxima,
    noise,
    nonzero_or_one,
)
from .backend import SLACK, Backend, Factors, Matvec, Operator, map_products
from .probes import SAMPLES
from .spectrum import null_tolerance, rank_tolerance

# What is added is at first the precision to the power of two thirds, well above the
# rounding of a factorisation. Each of these reductions takes a further third.
_MAX_REDUCTIONS = 4


class _Regularisation(NamedTuple):
    """The `inner` factors of the matrix with `delta` added. It is `tested` unless an
    iteration could not solve with them. `weakest` combines the rows that lowered it."""

    inner: Factors
    delta: Scalar
    tested: Flag
    weakest: Vector


class _Stall(NamedTuple):
    """What refinement has left of a random `residual` in the rows, after some `steps`."""

    residual: Vector
    solved: Flag
    steps: Count


class _Trial(NamedTuple):
    """Of several such `samples`: whether refinement stalled on the last `residual`, and
    whether that was on independent rows."""

    residual: Vector
    stalled: Flag
    felt: Flag
    solved: Flag
    samples: Count


class Regularised(Backend):
    """Solves such a system, whose first block has `n` unknowns, by the `inner` backend.

    Attributes:
        scales: Multipliers of rows and columns that bring the entries to about one.
        delta: What to add to `D` in those units. If it is zero, that is found by trial.
        caution: Rows are independent only if they are so by this many times rounding.
    """

    name: str = eqx.field(static=True)  # type: ignore[misc]
    inner: Backend
    scales: Vector
    n: int = eqx.field(static=True)
    delta: Any = 0.0
    caution: float = eqx.field(static=True, default=1.0)

    @property
    def direct(self) -> bool:  # type: ignore[override]
        return self.inner.direct

    @property
    def pins(self) -> bool:  # type: ignore[override]
        return self.inner.pins

    def strict(self, size: int) -> Backend:
        return replace(self, inner=self.inner.strict(size))

    def truncated(self, size: int) -> Backend:
        return replace(self, inner=self.inner.truncated(size), delta=self._most)

    def accuracy(self, dtype: Any) -> Any:
        # The multipliers may be far larger than the unknowns, whose digits count too.
        return (
            float(jnp.finfo(dtype).eps)
            if self.direct
            else self.inner.accuracy(dtype) / SLACK
        )

    def factorise(self, operator: Operator) -> Factors:
        eps, searches = float(jnp.finfo(self.scales.dtype).eps), self.delta == 0
        delta = jnp.where(searches, self._most, self.delta).astype(self.scales.dtype)

        point = operator.point if self.scales.size == self.n else ()

        def factorised(delta: Scalar) -> _Regularisation:
            matvec = self._scaled(operator.matvec, delta)
            scaled = Operator(matvec, self.scales, point)
            scaled = replace(scaled, unit_terms=True, excess=operator.excess)
            if operator.packed is not None:
                packed = operator.packed.scaled(self._balanced(delta), -self._more(delta))
                scaled = replace(scaled, packed=packed)
            inner, none = self.inner.factorise(scaled), jnp.zeros_like(self.scales)
            return _Regularisation(inner, delta, jnp.array(True), none)

        def attempt(last: tuple[_Regularisation, Count, Flag]) -> tuple:
            reductions = last[1] + 1
            found = factorised(
                jnp.where(reductions > 0, eps ** (1 / 3) * last[0].delta, delta)
            )
            wanted = searches & (reductions < _MAX_REDUCTIONS)
            trial = self._try(found, operator.matvec, wanted)
            weakest = jnp.where(trial.felt, self.scales * trial.residual, last[0].weakest)
            found = found._replace(tested=trial.solved, weakest=weakest)
            return found, reductions, trial.felt

        if self.scales.size == self.n:
            found = factorised(delta)
        else:
            start = blank(lambda: factorised(delta)), jnp.int32(-1), jnp.array(True)
            found = jax.lax.while_loop(lambda last: last[2], attempt, start)[0]
        return Factors(found, found.inner.singular | ~found.tested)

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        inner, delta = factors.data.inner, factors.data.delta
        scales, scaled = self._balanced(delta), self._scaled(matvec, delta)
        x, ok = self.inner.solve(inner, scaled, scales * b, False, rtol)
        return scales * x, ok

    def negative_curvature(self, factors: Factors, n: int, like: Vector) -> tuple:
        direction, known = self.inner.negative_curvature(factors.data.inner, n, like)
        return self.scales * direction, known

    def is_doubtful(self, factors: Factors) -> Flag:
        """Whether some rows may be independent by under half the digits."""
        (_, delta, tested, _), eps = factors.data, jnp.finfo(self.scales.dtype).eps
        # A factorisation pins a row with so little added, and so hides it from the test.
        pinned = jnp.sqrt(delta * self._most) < SLACK * rank_tolerance(1, eps)
        return ~tested | pinned | (delta < eps / 2)

    @property
    def _most(self) -> float:
        return float(jnp.finfo(self.scales.dtype).eps) ** (2 / 3)

    @property
    def _rows(self) -> Any:
        return jnp.arange(self.scales.size) >= self.n

    def _balanced(self, delta: Scalar) -> Vector:
        """Scales that shrink `H` as `delta` falls. Elimination then takes its pivots from
        `J`, and does not square its condition number (Björck, 1967)."""
        root = (delta / self._most) ** 0.25
        return self.scales * jnp.where(self._rows, 1 / root, root)

    def _more(self, delta: Scalar) -> Vector:
        """What is added to `D`, in the balanced scales."""
        ratios = self._balanced(delta) / self.scales
        return jnp.where(self._rows, delta * ratios**2, 0)

    def _scaled(self, matvec: Matvec, delta: Scalar) -> Matvec:
        scales, more = self._balanced(delta), self._more(delta)
        return lambda v: scales * matvec(scales * v) - more * v

    def _try(self, found: _Regularisation, matvec: Matvec, wanted: Flag) -> _Trial:
        """Whether refinement stalls on rows that are independent beyond rounding.

        Dependent rows stall it too, and may by chance hide the others in one sample.
        """
        eps, factors = jnp.finfo(self.scales.dtype).eps, Factors(found, jnp.array(False))
        remains = lambda residual: maxima(residual)[0] > eps**0.6

        def refine(last: _Stall) -> _Stall:
            x, ok = self.solve(factors, matvec, last.residual / self.scales, False, None)
            residual = jnp.where(self._rows, found.delta * x / self.scales, 0)
            return _Stall(residual, ok, last.steps + 1)

        def sample(last: _Trial) -> _Trial:
            start = jnp.where(self._rows, noise(self.scales, 2 + last.samples), 0)
            going = lambda x: remains(x.residual) & x.solved & (x.steps < SAMPLES)
            first = _Stall(start, jnp.array(True), jnp.int32(0))
            residual, solved, _ = jax.lax.while_loop(going, refine, first)
            force = jnp.where(self._rows, 0, self.scales * matvec(self.scales * residual))
            pull, size = length(force), length(residual)
            stalled = solved & remains(residual) & (size < jnp.inf)
            # Both the rows and the residual have been rounded.
            least = 2 * self.caution * null_tolerance(self.n, eps)
            felt = stalled & (pull > least * size)
            return _Trial(residual, stalled, felt, solved, last.samples + 1)

        going = lambda last: last.stalled & ~last.felt & (last.samples < SAMPLES)
        no, none = jnp.array(False), jnp.zeros_like(self.scales)
        start = _Trial(none, wanted, no, ~no, jnp.int32(0))
        return jax.lax.while_loop(going, sample, start)


class Reduced(Backend):
    """A `dense` backend for at most `2 n` equations, however many constraints there are.

    Eliminating a row adds its square over its `D` to `H`, which costs digits where `D` is
    small. So the `n` stiffest rows stay.
    """

    name: str = eqx.field(static=True)  # type: ignore[misc]
    dense = True
    inner: Backend
    n: int = eqx.field(static=True)

    @property
    def pins(self) -> bool:  # type: ignore[override]
        return self.inner.pins

    def truncated(self, size: int) -> Backend:
        return replace(self, inner=self.inner.truncated(min(size, 2 * self.n)))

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

        def matvec(v: Vector) -> Vector:
            """The product with `matrix`, as exact as the operator's own."""
            top = operator.matvec(jnp.zeros_like(like).at[:n].set(v[:n]))[:n]
            if eliminated is not None:
                _, weights, rows = eliminated
                top += matmul(weights * matmul(rows, v[:n]), rows)
            rest = matmul(jacobian, v[:n]) - d * v[n:]
            return jnp.concatenate([top + matmul(v[n:], jacobian), rest])

        reduced = Operator(matvec, matrix[0], (), matrix)
        reduced = replace(reduced, unit_terms=operator.unit_terms, excess=operator.excess)
        factors = self.inner.factorise(reduced)
        return Factors((factors, eliminated), factors.singular)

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
