"""A nonlinear problem, as a solver or an adjoint sees it."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._core.layout import Layout
from .._core.tracing import Traced
from .._core.trees import stop_gradient
from .._core.vectors import Flag, Scalar, Vector, dot, length, matmul
from .._linear.backend import Backend, Factors, Operator, linear_solve
from .accuracy import Accuracy
from .bounds import Box, Mask

# A fit whose Jacobian has more entries than this never holds all of it at once.
_MAX_JACOBIAN_ENTRIES = 2**24


class Problem(eqx.Module):
    """A root, `fn(y) = 0`, in a flat real vector. The other problems are its subclasses.

    Attributes:
        fn: The user's function, which returns a flat output and the aux.
        backend: The linear solver for the Jacobian of `residual`.
        unrolled: The solver's steps will be differentiated.
    """

    fn: Traced
    accuracy: Accuracy
    box: Box | None
    backend: Backend
    layout: Layout = eqx.field(static=True)
    unrolled: bool = eqx.field(static=True, default=False)
    minimises: ClassVar[bool] = False

    def residual(self, y: Vector) -> Vector:
        """The condition that is zero at a solution."""
        return self.fn(y)[0]

    def merit(self, y: Vector) -> Scalar:
        """A number that is lower for a better iterate."""
        return length(self.residual(y))

    def aux(self, y: Vector) -> PyTree:
        """The second output of the user's function."""
        return self.fn(y)[1]

    def tolerance(self, y: Vector) -> Vector:
        """The error in each entry of `y` at which a solver should stop."""
        return jnp.broadcast_to(self.accuracy.aim(y), y.shape)

    def clip(self, y: Vector) -> Vector:
        """The nearest point within the bounds."""
        return y if self.box is None else self.box.clip(y)

    def linearise(self, y: Vector) -> tuple[Vector, Operator]:
        """The residual and its Jacobian."""
        return Operator.jacobian(self.residual, y)

    def settle(self, y: Vector) -> tuple["Problem", Vector]:
        """The smooth problem that holds near a solution `y`, and that solution."""
        return self, y

    def on_bounds(self, y: Vector) -> Vector:
        """`y`, where an entry that a bound holds is that bound, derivative and all."""
        return y

    def factorise(self, operator: Operator) -> Factors:
        """The backend's factors, which carry no derivative."""
        if not self.unrolled:
            return self.backend.factorise(operator)
        return stop_gradient(self.backend).factorise(operator.constant())

    def solve(
        self, factors: Factors, operator: Operator, b: Vector, rtol: Any = None
    ) -> tuple[Vector, Flag]:
        """`x` such that `operator.matvec(x) = b`, and whether it can be trusted."""
        if self.unrolled:
            backend, keep = stop_gradient(self.backend), lambda _, x: x
            x = linear_solve(backend, factors, operator.matvec, b, keep)
            return x, ~factors.singular
        x, ok = self.backend.solve(factors, operator.matvec, b, rtol=rtol)
        return x, ok & ~factors.singular


class FixedPoint(Problem):
    """`y = fn(y)`."""

    def residual(self, y: Vector) -> Vector:
        return y - self.fn(y)[0]


class Quadratic(eqx.Module):
    """A model of an objective about a point. `hessian` may be an approximation."""

    objective: Scalar
    gradient: Vector
    hessian: Operator


class Minimum(Problem):
    """A minimum of `fn(y)`. The residual is its gradient, but zero where a bound holds.

    Attributes:
        held: Once settled, the entries that the lower and the upper bounds hold.
    """

    held: tuple[Mask, Mask] | None = None
    minimises = True

    def merit(self, y: Vector) -> Scalar:
        return self.fn(y)[0]

    def gradient(self, y: Vector) -> Vector:
        return self._merit_and_gradient(y)[1]

    def _merit_and_gradient(self, y: Vector) -> tuple[Scalar, Vector]:
        try:
            return jax.value_and_grad(self.merit)(y)
        except ValueError:
            # `fn` holds a `lax.while_loop`, which has only a forward mode.
            return self.merit(y), jax.jacfwd(self.merit)(y)

    def residual(self, y: Vector) -> Vector:
        if self.held is None:
            gradient = self.gradient(y)
            return jnp.where(self.free(y, gradient), gradient, 0)
        # The Jacobian is the free block of the Hessian beside an identity: symmetric.
        at_bounds = self.on_bounds(y)
        offset = y - jax.lax.stop_gradient(at_bounds)
        return jnp.where(self.held[0] | self.held[1], offset, self.gradient(at_bounds))

    def free(self, y: Vector, gradient: Vector) -> Any:
        """The entries that no bound holds."""
        return True if self.box is None else ~jnp.logical_or(*self.box.holds(y, gradient))

    def linearise(self, y: Vector) -> tuple[Vector, Operator]:
        gradient, hessian = Operator.jacobian(self.gradient, y)
        free = self.free(y, gradient)
        return jnp.where(free, gradient, 0), restrict(hessian, free)

    def model(self, y: Vector) -> Quadratic:
        """The Taylor expansion, whose Hessian is formed if the backend is dense."""
        (objective, gradient), derivative = jax.linearize(self._merit_and_gradient, y)
        hessian = Operator(lambda v: derivative(v)[1], y, (y,))
        if self.backend.dense:
            hessian = hessian.formed()
        return Quadratic(objective, gradient, hessian)

    def settle(self, y: Vector) -> tuple[Problem, Vector]:
        if self.box is None:
            return self, y
        # An interior-point method stops just short of a bound.
        held = self.box.holds(y, self.gradient(y), self.accuracy.allowed(y))
        settled = dataclasses.replace(self, held=held)
        return settled, settled.on_bounds(y)

    def on_bounds(self, y: Vector) -> Vector:
        if self.held is None or self.box is None:
            return y
        y = jnp.where(self.held[0], self.box.lower, y)
        return jnp.where(self.held[1], self.box.upper, y)


class Fit(Minimum):
    """A minimum of half the sum of squares of `fn(y)`."""

    def misfit(self, y: Vector) -> Vector:
        return self.fn(y)[0]

    def merit(self, y: Vector) -> Scalar:
        misfit = self.misfit(y)
        return dot(misfit, misfit) / 2

    def model(self, y: Vector) -> Quadratic:
        """Gauss-Newton's model, which needs only first derivatives."""
        misfit, jvp = jax.linearize(self.misfit, y)
        objective = dot(misfit, misfit) / 2
        if self.backend.dense and misfit.size * y.size <= _MAX_JACOBIAN_ENTRIES:
            columns = jax.vmap(jvp)(jnp.eye(y.size, dtype=y.dtype))
            gradient, gram = matmul(columns, misfit), matmul(columns, columns.T)
            return Quadratic(objective, gradient, Operator.of_matrix(gram, y))
        vjp = lambda r: jax.linear_transpose(jvp, y)(r)[0]
        hessian = Operator(lambda v: vjp(jvp(v)), y, (y,))
        if self.backend.dense:
            gram = jax.lax.map(hessian.matvec, jnp.eye(y.size, dtype=y.dtype))
            hessian = Operator.of_matrix(gram, y)
        return Quadratic(objective, vjp(misfit), hessian)


def restrict(operator: Operator, free: Any) -> Operator:
    """`operator` on the free entries, and the identity on the others."""
    if free is True:
        return operator
    if operator.dense is not None:
        identity = jnp.eye(free.size, dtype=operator.dense.dtype)
        block = jnp.where(free[:, None] & free[None, :], operator.dense, identity)
        return Operator.of_matrix(block, operator.like)
    matvec = lambda v: jnp.where(free, operator.matvec(jnp.where(free, v, 0)), v)
    return dataclasses.replace(operator, matvec=matvec)
