"""A nonlinear problem, as a solver or an adjoint sees it."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from .._compile.tracing import Traced
from .._core.layout import Layout
from .._core.vectors import Scalar, Vector, dot, length, matmul
from .._linear.backend import Backend, Matvec, Operator
from .accuracy import Accuracy
from .bounds import Box, Held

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
    is_gradient: ClassVar[bool] = False
    name: ClassVar[str] = "root_find"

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
        return jnp.broadcast_to(self.accuracy.at(y).stop_tol, y.shape)

    def clip(self, y: Vector) -> Vector:
        """The nearest point within the bounds."""
        return y if self.box is None else self.box.clip(y)

    def on_bounds(self, y: Vector) -> Vector:
        """`y`, where an entry that a bound holds is that bound, derivative and all."""
        return y

    def own_form(self, y: Vector) -> Any:
        """The problem as it stands at a solution `y`, if it is solved in another form."""
        return None

    @property
    def linearise_for_rule(self) -> Callable | None:
        """`Rule.linearise`, if the Jacobian has a better form than JAX's."""
        return None

    @property
    def is_fit(self) -> bool:
        """Whether its objective is a sum of squares."""
        return isinstance(self, Fit)


class FixedPoint(Problem):
    """`y = fn(y)`."""

    name = "fixed_point"

    def residual(self, y: Vector) -> Vector:
        return y - self.fn(y)[0]


class Minimum(Problem):
    """A minimum of `fn(y)`. The residual is its gradient, but zero where a bound holds.

    Attributes:
        held: Once it is solved, the entries that the bounds hold.
    """

    held: Held | None = None
    minimises = is_gradient = True
    name = "minimise"

    def merit(self, y: Vector) -> Scalar:
        return self.fn(y)[0]

    def merit_and_gradient(self, y: Vector) -> tuple[Scalar, Vector]:
        return value_and_gradient(self.merit, y)

    def residual(self, y: Vector) -> Vector:
        at_bounds = self.on_bounds(y)
        _, gradient = self.merit_and_gradient(at_bounds)
        if self.box is None:
            return gradient
        if self.held is None:
            return jnp.where(self.box.holds(y, gradient).free, gradient, 0)
        # The Jacobian is the free block of the Hessian beside an identity: symmetric.
        return jnp.where(self.held.free, gradient, y - jax.lax.stop_gradient(at_bounds))

    def on_bounds(self, y: Vector) -> Vector:
        return y if self.box is None or self.held is None else self.box.snap(y, self.held)


class Fit(Minimum):
    """A minimum of half the sum of squares of `fn(y)`."""

    name = "least_squares"

    def misfit(self, y: Vector) -> Vector:
        return self.fn(y)[0]

    def merit(self, y: Vector) -> Scalar:
        misfit = self.misfit(y)
        return dot(misfit, misfit) / 2

    @property
    def jacobian_fits(self) -> bool:
        return self.fn.program.shape[0].size * self.layout.size <= _MAX_JACOBIAN_ENTRIES

    @property
    def holds_jacobian(self) -> bool:
        return self.backend.dense and self.jacobian_fits

    @property
    def linearise_for_rule(self) -> Callable | None:
        return eqx.Partial(Fit.hessian_in_parts, self) if self.holds_jacobian else None

    def split_gradient(self, y: Vector) -> tuple[Vector, Vector]:
        """The residuals and the gradient. Their Jacobians are `J`, and the part of the
        Hessian that `J' J` leaves out."""

        def weighted(y: Vector) -> tuple[Scalar, Vector]:
            misfit = self.misfit(self.on_bounds(y))
            return dot(misfit, jax.lax.stop_gradient(misfit)), misfit

        (_, misfit), gradient = value_and_gradient(weighted, y, has_aux=True)
        return misfit, gradient

    def hessian_in_parts(self, y: Vector, negligible: float | None = None) -> Operator:
        """The Hessian as `J' J + S`, whose products are more exact than its entries.

        An `S` that is not finite, or is `negligible` beside `J' J`, may be left out.
        """
        jacobian, second = jax.jacfwd(self.split_gradient)(y)
        if negligible is not None:
            second = jnp.where(jnp.isfinite(second), second, 0)
            second = jnp.where(is_first_order(jacobian, second, negligible), 0, second)
        if self.held is not None:
            second += jnp.diag(~self.held.free).astype(y.dtype)
        matrix = matmul(jacobian.T, jacobian) + second
        matvec = Partial(hessian_product, jacobian, second)
        return Operator(matvec, y, (y,), matrix, factored=True)


def is_first_order(jacobian: Array, second: Array, negligible: float) -> Array:
    """Whether the `second` part of a fit's Hessian is `negligible` beside `J' J`.

    So small a part may come from the point's own error, and yet be far larger than the
    least curvature of `J' J`. It would then hide that the fit is ill-conditioned.
    """
    lengths = jnp.sqrt(jnp.sum(jacobian**2, axis=0))
    return jnp.all(jnp.abs(second) <= negligible * jnp.outer(lengths, lengths))


def hessian_product(jacobian: Array, second: Array, v: Vector) -> Vector:
    return matmul(matmul(jacobian, v), jacobian) + matmul(second, v)


def value_and_gradient(fn: Callable, y: Vector, has_aux: bool = False) -> tuple:
    try:
        return jax.value_and_grad(fn, has_aux=has_aux)(y)
    except ValueError:
        # `fn` holds a `lax.while_loop`, which has only a forward mode.
        gradient = jax.jacfwd(fn)(y)
        return fn(y), gradient[0] if has_aux else gradient


def restrict(matvec: Matvec, free: Any) -> Matvec:
    """`matvec` on the free entries, and the identity on the others."""
    if free is True:
        return matvec
    return lambda v: jnp.where(free, matvec(jnp.where(free, v, 0)), v)
