"""The interface between a solver and its linear algebra."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, PyTree

from .._analysis.rounding import rounding_error
from .._compile.devices import with_plain_arrays
from .._compile.jaxprs import equations
from .._compile.mapping import grouped
from .._core.layout import Layout
from .._core.samples import Samples
from .._core.vectors import Flag, Vector, matmul, noise
from .sparse.packed import Packed

Matvec = Callable[[Vector], Vector]

# The relative residual of a solve whose result need only be of the right size.
ROUGH = 0.03
# A result may be off by this many times the tolerance of the solver that found it.
SLACK = 10
# The intermediate arrays of the products made at once hold at most this many numbers.
_MAX_ENTRIES, _ALWAYS_AT_ONCE = 2**27, 64


@dataclasses.dataclass(frozen=True)
class System:
    """What is known at trace time about the matrices that a solve will meet.

    Attributes:
        fn: A function of a flat vector whose Jacobian has their sparsity.
        y: A point at which `fn` can be traced.
        layout: How that vector maps to the user's pytree.
        args: The user's `args`, for a preconditioner.
        stepper: The matrices are a stepper's `mass - shift * J`.
        shrinks: They are `1 - shift * J`, and a poor step is tried again, shorter.
        contracts: They are `1 - J` for a map that is iterated, so well conditioned.
        lenient: An iterative solve that runs out of steps is to count as converged.
        samples: An iterative solve is to converge for each of these.
    """

    fn: Matvec
    y: Vector
    layout: Layout
    args: PyTree = None
    stepper: bool = False
    shrinks: bool = False
    contracts: bool = False
    lenient: bool = False
    samples: Samples | None = None


@dataclasses.dataclass(frozen=True)
class Operator:
    """A square matrix, known by its products. It is complex only for `Radau5`.

    Attributes:
        matvec: The product with a vector.
        like: A vector of the right shape and type.
        point: The flat `(y,)`, or `(t, y, shift)` for a stepper, for a preconditioner.
        dense: The matrix itself, if the caller already has it.
        entries: Those on a `SymbolicLU`'s pattern.
        factored: `matvec` goes through factors, and so is more exact than `dense`.
        packed: The sparse matrix itself, which a `BandLU` needs.
        unit_terms: The terms of each entry are at most about one, so that an entry as
            small as their rounding has cancelled.
        excess: Its entries are uncertain by this many times their rounding.
    """

    matvec: Matvec
    like: Vector
    point: tuple[Array, ...]
    dense: Inexact[Array, "n n"] | None = None
    entries: Array | None = None
    factored: bool = False
    packed: Packed | None = None
    unit_terms: bool = False
    excess: Any = 1

    @classmethod
    def of(cls, matrix: Inexact[Array, "n n"]) -> "Operator":
        return cls(lambda v: matmul(matrix, v), matrix[0], (), matrix)

    @classmethod
    def jacobian(cls, fn: Matvec, y: Vector) -> tuple[Vector, "Operator"]:
        """`fn(y)` and its Jacobian there."""
        value, matvec = jax.linearize(fn, y)
        return value, cls(matvec, y, (y,))

    def formed(self) -> "Operator":
        """The same as a dense matrix, whose products do not call `fn`."""
        if self.dense is not None:
            return self
        return dataclasses.replace(Operator.of(self.matrix()), point=self.point)

    def rounding(self, v: Vector, seed: Any) -> Vector:
        """A sample of the rounding error in the product with `v`."""
        random = lambda like, stream: noise(like, 16 * seed + stream)
        if self.factored:
            return rounding_error(self.matvec, v, jnp.zeros_like(v), random)
        terms = jnp.abs(self.matvec(v * random(v, 6)))
        return jnp.finfo(v.dtype).eps * terms * random(v, 7)

    def matrix(self) -> Inexact[Array, "n n"]:
        """The dense matrix, by forward mode as in `jax.jacfwd`."""
        if self.dense is not None:
            return self.dense
        basis = jnp.eye(self.like.size, dtype=self.like.dtype)
        return map_products(self.matvec, basis).T


class Factors(eqx.Module):
    """A factorisation or a preconditioner, as arrays that a loop can carry."""

    data: Any
    singular: Flag


class Backend(eqx.Module):
    """A linear solver that has been set up for a `System`. It is never differentiated.

    Attributes:
        name: What `sol.stats["linear_solver"]` reports.
        direct: Whether a solve is cheap and exact once the matrix is factorised.
        dense: Whether it forms the whole matrix.
        pins: Whether it solves with a singular matrix too, by holding some unknowns.
        checked: Whether a derivative by it is tested. An approximate one is not.
        stepper: As in `System`. Error control vouches for such solves, so the
            implicit rule adds no checks of its own.
    """

    name: eqx.AbstractClassVar[str]
    direct: ClassVar[bool] = True
    dense: ClassVar[bool] = False
    pins: ClassVar[bool] = False
    checked: ClassVar[bool] = True
    stepper: bool = eqx.field(static=True, default=False, kw_only=True)

    @abc.abstractmethod
    def factorise(self, operator: Operator) -> Factors:
        """The part of the work that all right-hand sides share."""

    @property
    def tiny(self) -> bool:
        """Whether it is plain JAX on a few unknowns."""
        return self.name == "tiny"

    def for_steps(self, dtype: Any) -> "Backend":
        """One for a loop that factorises at every step, and keeps its matrix regular."""
        return self

    def strict(self, size: int) -> "Backend":
        """Itself, for a test of a matrix of this `size`, which its factors also serve.

        Its solve fails if the matrix is singular, and not for a user's limit on steps.
        """
        return self

    def truncated(self, size: int) -> "Backend":
        """One that best solves with a singular matrix of this `size`."""
        return self

    def negative_curvature(self, factors: Factors, n: int, like: Vector) -> tuple:
        """A direction in which a symmetric matrix curves down, or zeros if there is none,
        and whether the backend can tell.

        The unknowns after the first `n` are the multipliers of constraints, along which
        the direction is to lie.
        """
        return jnp.zeros_like(like), jnp.array(False)

    def known_row_norms(self, factors: Factors) -> Vector | None:
        """About the length of each row of the matrix, if factorising it found that."""
        return None

    def accuracy(self, dtype: Any) -> Any:
        """The relative error at which the refinement of a solution stops."""
        return near_rounding(jnp.finfo(dtype).eps)

    @abc.abstractmethod
    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        """`x` such that `matvec(x) = b`, and whether the solve converged.

        With `transpose`, `matvec` is the transpose of what was factorised. An `rtol`
        permits an iterative solver a looser residual than its own. A direct solver
        may ignore `matvec`, and so solves with the matrix that it factorised.
        """


def near_rounding(eps: Any) -> float:
    """A relative error that leaves three quarters of the digits."""
    return float(eps**0.75)


def linear_solve(backend: Backend, factors: Factors, matvec: Matvec, b: Vector) -> Vector:
    """`x` such that `matvec(x) = b`, differentiable in every mode through `matvec`.

    It is NaN if this solve, or one that its derivatives make, does not converge.
    """

    def solve(matvec: Matvec, b: Vector, transpose: bool) -> Vector:
        x, ok = backend.solve(factors, matvec, b, transpose, None)
        return jnp.where(ok, x, jnp.nan)

    return differentiable_solve(solve, matvec, b)


def differentiable_solve(solve: Callable, matvec: Matvec, b: Vector) -> Vector:
    """`solve(matvec, b, False)`, whose derivatives call `solve` too."""
    forward, backward = (functools.partial(solve, transpose=t) for t in (False, True))
    return jax.lax.custom_linear_solve(with_plain_arrays(matvec, b), b, forward, backward)


def map_products(matvec: Callable, vectors: Inexact[Array, "k n"]) -> Array:
    """`vmap(matvec)(vectors)`, in pieces if the intermediate arrays are large.

    Those of a function over all pairs of n unknowns would hold n^3 numbers in all.
    """
    if len(vectors) > _ALWAYS_AT_ONCE:
        each = _entries(matvec, vectors[:3]) - _entries(matvec, vectors[:2])
        if each * len(vectors) > _MAX_ENTRIES:
            most = max(1, _MAX_ENTRIES // each)
            pieces = grouped(
                lambda xs: jax.tree.leaves(matvec(*xs)), ((True,),), [0], most
            )
            structure = jax.tree.structure(jax.eval_shape(matvec, vectors[0]))
            return jax.tree.unflatten(structure, pieces([vectors]))
    return jax.vmap(matvec)(vectors)


def _entries(matvec: Callable, vectors: Array) -> int:
    jaxpr = jax.make_jaxpr(jax.vmap(matvec))(vectors)
    outputs = (v.aval for eqn in equations(jaxpr) for v in eqn.outvars)
    return sum(getattr(x, "size", 0) for x in outputs)
