"""The Newton system of the optimality conditions, with a Hessian that is made convex.

    (H + shift) dy + J' dm = -a        J dy - D dm = -b

`D` is a row's compliance: slack over multiplier in the interior, and zero on the active
set. The bounds are eliminated, so they only add to the diagonal of `H`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._compile.trees import when
from ..._core.vectors import Flag, Mask, Scalar, Vector, matmul, maxima
from ..._linear.backend import Backend, Operator
from ..._linear.cholesky import cholesky
from ..._linear.saddle import Regularised
from ..._linear.sparse.band import Condensed
from ..._linear.sparse.packed import Packed
from .expansion import Expansion

Solve = Callable[[Vector, Vector], tuple[Vector, Vector]]

# The schedule of shifts is that of Wächter and Biegler (2006), in `Units`.
_FIRST_SHIFT, _MIN_SHIFT, _MAX_SHIFT, _GROWTH, _DECAY = 1e-4, 1e-12, 1e12, 8, 3
# A sum is taken for zero within this many rounding errors of its terms.
ROUNDING = 10
# Steps that took rows for independent where the test of success does not would leave it
# huge multipliers. So they need this much more evidence.
_CAUTION = 32
# The relative residual that an iterative solver may leave in a step.
_FORCING = 1e-6


class Units(NamedTuple):
    """The `sizes` of the unknowns, and how much the rows and the Lagrangian change over
    those. Every constant of the method is relative to these."""

    sizes: Vector
    rows: Vector
    objective: Scalar

    @classmethod
    def at(cls, at: Expansion, sizes: Vector, otherwise: "Units") -> "Units":
        rows, reach = at.norms(sizes), sizes
        if at.bounded and not at.program.quadratic:
            # The curvature beside a bound may be a pole's, and says nothing further off.
            _, below, above = at.program.split(
                jnp.where(at.values < 0, -at.values, jnp.inf)
            )
            reach = jnp.minimum(sizes, jnp.minimum(below, above))
        slope, curvature = maxima(sizes * at.gradient, reach * at.hessian.norms(reach))
        objective = jnp.maximum(
            jnp.where(slope > 0, slope, otherwise.objective), curvature
        )
        return cls(sizes, jnp.where(rows > 0, rows, otherwise.rows), objective)

    @property
    def curvature(self) -> Vector:
        return self.objective / self.sizes / self.sizes

    @property
    def compliance(self) -> Vector:
        return self.rows / self.objective * self.rows


def next_shift(shift: Scalar, last: Scalar) -> Scalar:
    """The shift to try after one that was too small. The `last` step needed that one."""
    first = jnp.where(last > 0, jnp.maximum(last / _DECAY, _MIN_SHIFT), _FIRST_SHIFT)
    return jnp.where(shift > 0, _GROWTH * shift, first)


def _first_positive(
    factorise: Callable[[Scalar], tuple[Any, Flag]],
    blank: Any,
    least: Scalar,
    last: Scalar,
) -> tuple[Scalar, Any]:
    """The first shift from `least` on whose factors are positive, and those factors."""

    def again(state: tuple) -> tuple:
        shift = jnp.where(state[0] < 0, least, next_shift(state[0], last))
        factors, positive = factorise(shift)
        return shift, factors, ~positive & (shift < _MAX_SHIFT)

    start = jnp.full_like(least, -1), blank, jnp.array(True)
    return jax.lax.while_loop(lambda state: state[2], again, start)[:2]


def equilibration(
    units: Units, diagonal: Vector, free: Any, compliance: Vector, on: Mask
) -> Vector:
    """The scales of `Regularised`, where an unknown that is not `free` and a general row
    that is not `on` have the identity for their equations."""
    unknowns = jnp.where(free, units.curvature + diagonal, 1)
    rows = jnp.where(on, units.compliance[: on.size] + compliance, 1)
    return jax.lax.rsqrt(jnp.concatenate([unknowns, rows]))


@dataclasses.dataclass(frozen=True)
class System:
    """The rows that are not `on` keep their multipliers. A bound that is on, with no
    `compliance`, holds its unknown."""

    at: Expansion
    units: Units
    compliance: Vector
    on: Mask

    def _bounds(self) -> tuple[Any, Any, Any]:
        """Each row's weight on the diagonal, their sums, and which unknowns are free."""
        if not self.at.bounded:
            return None, 0, True
        split, rigid = self.at.program.split, self.compliance == 0
        weights = jnp.where(self.on & ~rigid, 1 / self.compliance, 0)
        (_, lower, upper), (_, below, above) = split(weights), split(self.on & rigid)
        return weights, lower + upper, ~(below | above)

    def _diagonal(self, shift: Scalar) -> Vector:
        # Even with no shift, a step along a flat direction has to be finite.
        least = 100 * jnp.finfo(shift.dtype).eps
        # A fit's Hessian is known through its factor, and so to the square of rounding.
        if self.at.program.factored and self.at.hessian.entries is not None:
            least = least**2
        return self._bounds()[1] + (shift + least) * self.units.curvature

    def _general(self, rows: Vector) -> Vector:
        return rows[: len(self.at.program.rows)]

    @property
    def _weights(self) -> Vector:
        """Those of the general rows once they are eliminated, which keep half the digits
        of the Hessian."""
        eps = jnp.finfo(self.compliance.dtype).eps
        softened = self.compliance + eps**0.5 * self.units.compliance
        return self._general(jnp.where(self.on, 1 / softened, 0))

    @property
    def _rounding(self) -> float:
        """That of Cholesky's factorisation, relative to the diagonal."""
        return 4 * self.at.y.size**0.5 * float(jnp.finfo(self.at.y.dtype).eps)

    def band_shift(self, least: Scalar, last: Scalar, wanted: Flag) -> Scalar:
        """The shift of `condensed`, for packed matrices, or `least` if not `wanted`."""
        hessian, jacobian = self.at.hessian.packed, self.at.jacobian.packed
        assert hessian is not None and jacobian is not None

        def search() -> Scalar:
            matrix = Condensed.of(hessian[0], jacobian[0], self._weights)
            rounding = self._rounding * jnp.abs(matrix.diagonal)
            more = jnp.where(self._bounds()[2], rounding, jnp.inf)
            test = lambda shift: (None, matrix.is_positive(more + self._diagonal(shift)))
            return _first_positive(test, None, least, last)[0]

        return when(wanted, search, least)

    def condensed(self, least: Scalar, last: Scalar) -> tuple[Scalar, Solve]:
        """A shift of at `least` so much that makes the Hessian convex along the
        constraints, and a quick solve that keeps half the digits. It is for matrices.

        With every row eliminated, that is so if Cholesky's factorisation exists.
        """
        at, free, weights = self.at, self._bounds()[2], self._weights
        weighted, n = at.jacobian.columns * weights[None], at.y.size
        matrix = at.hessian.entries + matmul(weighted, at.jacobian.entries)
        identity = jnp.eye(n, dtype=bool)
        kept = jnp.outer(free, free) if at.bounded else True
        rounding = self._rounding * jnp.abs(matrix)

        def factorise(shift: Scalar) -> tuple[Any, Flag]:
            more = jnp.where(identity, rounding + self._diagonal(shift)[None], 0)
            shifted = jnp.where(kept, matrix + more, identity.astype(matrix.dtype))
            return (factor := cholesky(shifted)), factor.positive

        blank = type(jax.eval_shape(factorise, least)[0])(jnp.zeros_like(matrix))
        shift, factor = _first_positive(factorise, blank, least, last)

        def solve(a: Vector, b: Vector) -> tuple[Vector, Vector]:
            right = jnp.where(free, a + at.jacobian.transposed(weights * b), 0)
            dy = -factor.solve(right)
            return dy, weights * (b + at.jacobian.times(dy))

        return shift, self._with_bounds(solve)

    def augmented(
        self, backend: Backend, shift: Scalar, delta: Any
    ) -> tuple[Solve, Scalar]:
        """An accurate solve by any `backend`, and its `Regularised.delta`."""
        at, free, n = self.at, self._bounds()[2], self.at.y.size
        diagonal = self._diagonal(shift)
        on, compliance = self._general(self.on), self._general(self.compliance)

        def matvec(v: Vector) -> Vector:
            dy, dm = jnp.where(free, v[:n], 0), jnp.where(on, v[n:], 0)
            top = at.hessian.times(dy) + diagonal * dy + at.jacobian.transposed(dm)
            rows = jnp.where(on, at.jacobian.times(dy) - compliance * dm, -v[n:])
            return jnp.concatenate([jnp.where(free, top, v[:n]), rows])

        scales, packed = equilibration(self.units, diagonal, free, compliance, on), None
        if at.hessian.packed is not None and at.jacobian.packed is not None:
            moving = jnp.concatenate([jnp.broadcast_to(free, n), on])
            own = jnp.where(free, diagonal, 1), jnp.where(on, -compliance, -1)
            packed = Packed.saddle(at.hessian.packed[0], *at.jacobian.packed)
            packed = packed.scaled(moving.astype(scales.dtype), jnp.concatenate(own))
        backend = Regularised(backend.name, backend, scales, n, delta, _CAUTION)
        factors = backend.factorise(Operator(matvec, scales, (at.y,), packed=packed))

        def solve(a: Vector, b: Vector) -> tuple[Vector, Vector]:
            right = jnp.concatenate([jnp.where(free, a, 0), jnp.where(on, b, 0)])
            x, _ = backend.solve(factors, matvec, -right, False, _FORCING)
            return jnp.where(free, x[:n], 0), jnp.where(on, x[n:], 0)

        return self._with_bounds(solve), factors.data.delta

    def _with_bounds(self, solve: Solve) -> Solve:
        """From a solve in the general rows, one in them all."""
        if not self.at.bounded:
            return solve
        at, (weights, _, _), split = self.at, self._bounds(), self.at.program.split

        def whole(a: Vector, b: Vector) -> tuple[Vector, Vector]:
            _, lower, upper = split(weights * b)
            dy, dm = solve(a - lower + upper, self._general(b))
            # What holds an unknown balances the rest of its equation.
            rest = a + at.hessian.times(dy) + at.jacobian.transposed(dm)
            rigid = self.on & (self.compliance == 0)
            moved = jnp.concatenate([dm, -dy, dy])
            bounds = jnp.where(rigid, jnp.concatenate([dm, rest, -rest]), 0)
            return dy, jnp.where(
                at.program.general, moved, bounds + weights * (b + moved)
            )

        return whole

    def curves_up(self, shift: Scalar, dy: Vector, dm: Vector) -> Flag:
        """The test that stands in for the inertia (Chiang and Zavala, 2016)."""
        along = dy * (self.at.hessian.times(dy) + self._diagonal(shift) * dy)
        return along.sum() + self._general(self.compliance * dm * dm).sum() >= 0
