"""How much the inverse of a Jacobian magnifies the errors in its equations.

One solve with a random right-hand side tells that to within a small factor, nearly always
(Kenney and Laub, *Small-sample statistical condition estimates*, 1994). Where that leaves
doubt, samples of the rounding error itself are solved for.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._analysis.rounding import rounding_error
from .._compile.devices import place_in_span
from .._compile.trees import when
from .._core.vectors import (
    Flag,
    Scalar,
    Vector,
    dots,
    everywhere,
    matmul,
    maxima,
    noise,
    nonzero_or_one,
    zeros_after,
)
from .backend import Backend, Factors, Matvec, Operator
from .probes import SAMPLES, row_norms

# `solve(b, rtol)` gives `x`, and whether the matrix is regular and the solve converged.
Solve = Callable[[Vector, Any], tuple[Vector, Flag]]
# `sample(seed)` gives a sample of the rounding error in each equation.
Sampler = Callable[[Any], Vector]

# Two correct digits are promised. The largest of the `SAMPLES` is about seven times a
# true error, and by Student's distribution under half of one about once in 10,000 times.
_MARGIN = 2
TWO_DIGITS = 0.01
MAX_NOISE = TWO_DIGITS / _MARGIN


class Linearisation(abc.ABC):
    """A Jacobian `J` at one point, and a way to solve with it.

    Attributes:
        direct: A solve leaves no residual but rounding.
        pins: `truncated` may be given a right-hand side that has no solution.
    """

    direct: bool = True
    pins: bool = True

    @abc.abstractmethod
    def product(self, v: Vector) -> Vector:
        """`J v`."""

    @abc.abstractmethod
    def solve(self, b: Vector, rtol: Any) -> tuple[Vector, Flag]:
        """As `Solve`. An iterative solver may leave a relative residual of `rtol`."""

    @abc.abstractmethod
    def truncated(self, excess: Scalar) -> Solve:
        """A solve that leaves out what is singular to within `excess` times rounding."""

    def row_norms(self, units: Vector) -> Vector:
        """How much each equation changes if the unknowns change by `units`."""
        return row_norms(self.product, units)


@dataclasses.dataclass(frozen=True)
class Factorised(Linearisation):
    """The `factors` are those of `operator`, or of a matrix near it. Its rank is decided
    by the `finer` backend, if there is one."""

    backend: Backend
    operator: Operator
    factors: Factors
    finer: Backend | None = None

    @classmethod
    def of(
        cls, backend: Backend, operator: Operator, finer: Backend | None = None
    ) -> "Factorised":
        return cls(backend, operator, backend.factorise(operator), finer)

    @property
    def direct(self) -> bool:  # type: ignore[override]
        return self.backend.direct

    @property
    def pins(self) -> bool:  # type: ignore[override]
        return self._truncated.pins

    @property
    def _truncated(self) -> Backend:
        return (self.finer or self.backend).truncated(self.operator.like.size)

    def product(self, v: Vector) -> Vector:
        return self._product(v)

    def solve(self, b: Vector, rtol: Any) -> tuple[Vector, Flag]:
        x, ok = self._solve(b, jnp.asarray(rtol, b.dtype))
        return x, ok & ~self.factors.singular

    # These two are jitted so that each is traced once, and is one function of a kernel.
    @functools.cached_property
    def _product(self) -> Callable:
        return jax.jit(lambda v: self.operator.matvec(v))

    @functools.cached_property
    def _solve(self) -> Callable:
        strict, matvec = self.backend.strict(self.operator.like.size), self.product
        return jax.jit(lambda b, rtol: strict.solve(self.factors, matvec, b, False, rtol))

    def truncated(self, excess: Scalar) -> Solve:
        backend = self._truncated
        factors = backend.factorise(
            dataclasses.replace(self.operator, matvec=self.product, excess=excess)
        )
        return lambda b, rtol: backend.solve(factors, self.product, b, False, rtol)

    def row_norms(self, units: Vector) -> Vector:
        if self.operator.dense is not None:
            return matmul(jnp.abs(self.operator.dense), units)
        probe = lambda: row_norms(self.product, units)
        if (known := self.backend.known_row_norms(self.factors)) is None:
            return probe()
        (unit,) = maxima(units)
        return when(~everywhere(units == unit), probe, unit * known)


class Conditioning(NamedTuple):
    """The solution for a random right-hand side.

    Attributes:
        rows: The sizes of that right-hand side: the norms of the Jacobian's rows.
        response: Its solution.
        regular: It has one. Nearly any right-hand side has none if `J` is singular.
    """

    rows: Vector
    response: Vector
    regular: Flag

    @classmethod
    def of(
        cls, jacobian: Linearisation, units: Vector, fit: bool = False
    ) -> "Conditioning":
        """Nothing but this solve can find the weak directions of a `fit`, whose gradient
        has no part along them. So it then has the solver's whole tolerance."""
        rows = nonzero_or_one(jacobian.row_norms(units))
        rtol = 0 if fit else resolution(units)
        response, solved = jacobian.solve(rows * noise(units, -1), rtol)
        return cls(rows, response, solved & (maxima(response)[0] < jnp.inf))

    def level(self, residual: Vector) -> Scalar:
        """How many times the `response` the solution for `residual` may be."""
        return maxima(residual / self.rows)[0]


class Noise(NamedTuple):
    """The most that several samples of the rounding error show.

    Attributes:
        rounding: That of each equation.
        irreducible: The part of it that no change in the unknowns can remove.
        largest: The error to which one leads, that is largest beside the unknowns' sizes.
    """

    rounding: Vector
    irreducible: Vector
    largest: Vector

    @classmethod
    def sample(
        cls, solve: Solve, product: Matvec | None, sampler: Sampler, sizes: Vector
    ) -> "Noise":
        """Without the `product` with the Jacobian, all the rounding is `irreducible`."""

        def add(seed: Array, last: Noise) -> Noise:
            residual = sampler(jnp.int32(0) + seed)  # A weak type would trace it again.
            error, _ = solve(residual, resolution(sizes))
            left = residual if product is None else residual - product(error)
            most = lambda old, new: jnp.maximum(old, jnp.abs(new))
            new, old = maxima(error / sizes, last.largest / sizes)
            return cls(
                rounding=most(last.rounding, residual),
                irreducible=most(last.irreducible, left),
                largest=jnp.where(new > old, error, last.largest),
            )

        zeros = zeros_after(sizes)
        first, count = np.int32(0), np.int32(SAMPLES)
        return jax.lax.fori_loop(first, count, add, cls(zeros, zeros, zeros))


class Deflation(NamedTuple):
    """Makes a solve with a symmetric `matrix` exact along its weakest `direction`.

    A fit's gradient has so small a part there that an iteration would stop without it.
    """

    matrix: Linearisation
    direction: Vector
    image: Vector

    @classmethod
    def of(cls, matrix: Linearisation, weakest: Vector) -> "Deflation":
        direction = weakest / nonzero_or_one(maxima(weakest)[0])
        return cls(matrix, direction, matrix.product(direction))

    def missed(self, b: Vector, x: Vector) -> Vector:
        """What `x` lacks of the solution for `b`."""
        _, direction, image = self
        wanted, found, curvature = dots((direction, b), (image, x), (direction, image))
        return (wanted - found) / curvature * direction

    def solve(self, b: Vector, rtol: Any) -> tuple[Vector, Flag]:
        x, ok = self.matrix.solve(b, rtol)
        return x + self.missed(b, x), ok


def inverts(matrix: Linearisation, weakest: Vector, sizes: Vector, wanted: Flag) -> Flag:
    """Whether it is `wanted`, and refinement recovers the `weakest` direction from its
    product. Factors of a fit's Hessian take all that lies below their own rounding for
    that much, and so understate the error."""
    (size,) = maxima(weakest / sizes)
    left = lambda error: wanted & ~(maxima(error / sizes)[0] <= TWO_DIGITS * size)
    going = lambda last: left(last[0]) & (last[1] < SAMPLES)

    def refine(last: tuple[Vector, Array]) -> tuple[Vector, Array]:
        return last[0] - matrix.solve(matrix.product(last[0]), 0)[0], last[1] + 1

    return wanted & ~left(jax.lax.while_loop(going, refine, (weakest, jnp.int32(0)))[0])


def resolution(like: Vector) -> float:
    """The relative residual below which an iterative solve has seen every direction.

    Along any one, a random vector has about 1 / sqrt(n) of its length. It has less than
    this fraction of that with about this probability.
    """
    return 1 / 400 / spread(like)


def spread(like: Vector) -> float:
    """How much more a vector that lines up with a matrix does than a random one."""
    return (like.size * place_in_span()[1]) ** 0.5


def is_negligible(estimate: Scalar, limit: Any, direct: Any) -> Flag:
    """Whether an `estimate` from one random vector is safely below `limit`.

    It falls short by a factor with about the reciprocal of that as its probability. An
    iterative solver that has converged on it already vouches for some digits.
    """
    return estimate <= limit * jnp.where(direct, 1e-3, 0.05).astype(estimate.dtype)


def sample_rounding(fn: Callable, y: Vector, units: Vector, seed: Any) -> Vector:
    """A sample of the error in `fn(y)`, where `y` is rounded in these `units`."""
    random = lambda like, stream: noise(like, 16 * seed + stream)
    dy = jnp.finfo(y.dtype).eps * units * random(y, 3)
    sample = rounding_error(fn, y, dy, random)
    # An infinite slope at an exact zero gives NaN, which must not explain anything.
    sample = jnp.where(jnp.isfinite(sample), sample, 0)
    return jnp.where(sample == 0, underflow(y) * random(sample, 4), sample)


def underflow(like: Vector) -> float:
    """The least rounding error of any result."""
    return 2 * float(jnp.finfo(like.dtype).tiny)
