"""The program to second order at a point: by matrices or, if it is large, by products."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import scipy
from jaxtyping import Array

from ..._core.vectors import Mask, Scalar, Vector, dot, matmul
from ..._linear.backend import Backend, Matvec, Operator, map_products
from ..._linear.probes import row_norms
from ..._linear.sparse.band import BandLU
from ..._linear.sparse.packed import Packed
from ..._linear.sparse.pattern import Pattern
from ..problem import hessian_product, value_and_gradient
from .program import Program


class Linear(NamedTuple):
    """A matrix `A`. If it is formed, these are its `entries` and those of its transpose:
    on the CPU a sum down the columns is several times quicker than one along the rows.
    A sparse one may be `packed` instead, as its transpose then is."""

    times: Matvec
    transposed: Matvec
    entries: Any = None
    columns: Any = None
    packed: tuple[Packed, Packed] | None = None

    @classmethod
    def of(cls, a: Array, columns: Array) -> "Linear":
        return cls(lambda v: matmul(v, columns), lambda v: matmul(v, a), a, columns)

    @classmethod
    def of_packed(cls, a: Packed, transposed: Packed) -> "Linear":
        return cls(a.times, transposed.times, packed=(a, transposed))

    @property
    def formed(self) -> bool:
        return self.entries is not None or self.packed is not None

    @property
    def T(self) -> "Linear":
        if self.packed is not None:
            return Linear.of_packed(*self.packed[::-1])
        return Linear(self.transposed, self.times, self.columns, self.entries)

    def scaled(self, weight: Scalar) -> "Linear":
        """A symmetric one that is formed, times `weight`."""
        if self.packed is not None:
            a = self.packed[0]._replace(entries=weight * self.packed[0].entries)
            return Linear.of_packed(a, a)
        times = lambda v: weight * self.times(v)
        return Linear(times, times, *[weight * self.entries] * 2)

    def norms(self, v: Vector) -> Vector:
        """The length of each row of `A diag(v)`, or an estimate from random signs."""
        if self.entries is not None:
            return jnp.sqrt(jnp.sum((self.columns * v[:, None]) ** 2, axis=0))
        if self.packed is not None:
            return self.packed[0].norms(v)
        return row_norms(self.times, v)


@dataclasses.dataclass(frozen=True)
class Expansion:
    """At `y`: the objective, its gradient, and the `values` of the rows that are
    `present`.

    Attributes:
        jacobian: That of the general rows.
        hessian: That of the Lagrangian.
    """

    program: Program
    y: Vector
    objective: Scalar
    gradient: Vector
    values: Vector
    present: Mask
    jacobian: Linear
    hessian: Linear

    @classmethod
    def of(
        cls,
        program: Program,
        y: Vector,
        objective: Scalar,
        gradient: Vector,
        general: Vector,
        jacobian: Linear,
        hessian: Linear,
    ) -> "Expansion":
        """From the values of the `general` rows."""
        rows = program.with_bounds(general, y)
        present = (rows != -jnp.inf) | program.equal
        values = jnp.where(present, rows, 0)
        return cls(program, y, objective, gradient, values, present, jacobian, hessian)

    @property
    def bounded(self) -> bool:
        return self.program.problem.box is not None

    @property
    def unequal(self) -> Mask:
        return self.present & ~self.program.equal

    @property
    def violations(self) -> Vector:
        c = self.values
        return jnp.where(self.program.equal, jnp.abs(c), jnp.maximum(c, 0))

    def change(self, step: Vector) -> Vector:
        """That of every row."""
        general = self.jacobian.times(step)
        return jnp.concatenate([general, -step, step]) if self.bounded else general

    def pull(self, multipliers: Vector) -> Vector:
        """The rows' gradients, weighted and summed."""
        general, lower, upper = self.program.split(multipliers)
        total = self.jacobian.transposed(general)
        return total - lower + upper if self.bounded else total

    def norms(self, sizes: Vector) -> Vector:
        """How much each row changes if the unknowns change by `sizes`."""
        general = self.jacobian.norms(sizes)
        return jnp.concatenate([general, sizes, sizes]) if self.bounded else general


def expander(
    program: Program, backend: Backend, like: Vector
) -> Callable[..., Expansion]:
    """`expand(y, multipliers, weight)`, where the objective's `weight` is zero or one.

    A quadratic program's matrices are formed here, once.
    """
    zeros = jnp.zeros(len(program.rows), like.dtype)
    once = program.quadratic and (backend.dense or isinstance(backend, BandLU))
    constant = _derivatives(program, like, zeros, 1, backend)[2:] if once else None

    def expand(y: Vector, multipliers: Vector, weight: Scalar) -> Expansion:
        if constant is None:
            general = program.split(multipliers)[0]
            found = _derivatives(program, y, general, weight, backend)
            (objective, rows), gradient, jacobian, hessian = found
        else:
            objective, gradient = program.problem.merit_and_gradient(y)
            objective, gradient = weight * objective, weight * gradient
            rows = program.constraints(y)
            jacobian, hessian = constant[0], constant[1].scaled(weight)
        return Expansion.of(program, y, objective, gradient, rows, jacobian, hessian)

    return expand


def _derivatives(
    program: Program, y: Vector, multipliers: Vector, weight: Any, backend: Backend
) -> tuple:
    problem, factored = program.problem, backend.dense and program.factored

    def first(y: Vector) -> tuple:
        if factored:
            misfit, gradient = problem.split_gradient(y)  # type: ignore[attr-defined]
            objective = dot(misfit, misfit) / 2
        else:
            misfit, (objective, gradient) = y[:0], problem.merit_and_gradient(y)
        objective, gradient, misfit = (
            jnp.where(weight > 0, x, 0) for x in (objective, gradient, misfit)
        )
        if program.linear:
            return (program.constraints(y), gradient, misfit), (objective, gradient)
        weighted = lambda y: (dot(multipliers, rows := program.constraints(y)), rows)
        (_, rows), pull = value_and_gradient(weighted, y, has_aux=True)
        return (rows, gradient + pull, misfit), (objective, gradient)

    (rows, _, _), linear, (objective, gradient) = jax.linearize(first, y, has_aux=True)
    if backend.dense:
        columns, second, slopes = map_products(linear, jnp.eye(y.size, dtype=y.dtype))
        jacobian, hessian = Linear.of(columns.T, columns), Linear.of(second, second)
        if factored:
            product = functools.partial(hessian_product, slopes.T, second)
            hessian = Linear(product, product, *[matmul(slopes, slopes.T) + second] * 2)
    elif isinstance(backend, BandLU):
        jacobian, hessian = _by_colours(backend.pattern, linear, y)
    else:
        _, times = jax.linearize(program.constraints, y)
        jacobian = Linear(times, lambda v: jax.linear_transpose(times, y)(v)[0])
        curvature = lambda v: linear(v)[1]
        hessian = Linear(curvature, curvature)
    return (objective, rows), gradient, jacobian, hessian


def _by_colours(whole: Pattern, linear: Callable, y: Vector) -> tuple[Linear, Linear]:
    """The Jacobian and the Hessian, within the `whole` pattern of the Newton system.

    A trip makes some fifty products with them, and one for each colour gives them both.
    """
    n, pattern = y.size, _first_columns(whole, y.size)

    def product(v: Vector) -> Vector:
        rows, gradient, _ = linear(v[:n])
        return jnp.concatenate([gradient, rows])

    like = jnp.zeros(pattern.size, y.dtype)
    numbers = pattern.compress(Operator(product, like, ())).ravel()
    layout = pattern.matrix.indices, pattern.matrix.indptr
    places = scipy.sparse.csr_array((pattern.sources, *layout), pattern.matrix.shape)
    parts = places[n:, :n], places[n:, :n].T.tocsr(), places[:n, :n]
    jacobian, transposed, hessian = (Packed.of(numbers, x) for x in parts)
    return Linear.of_packed(jacobian, transposed), Linear.of_packed(hessian, hessian)


@functools.lru_cache(maxsize=8)
def _first_columns(pattern: Pattern, n: int) -> Pattern:
    entries = pattern.matrix[:, :n]
    entries.resize(pattern.matrix.shape)
    return Pattern.of(entries, given=False)
