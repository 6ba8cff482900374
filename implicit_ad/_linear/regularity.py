"""Whether the Jacobian at a computed root is regular, as a derivative needs it to be."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.trees import when
from .._core.vectors import Flag, Vector, max_norm, zeros_after
from .backend import Backend, Factors, Matvec, Operator

# Over the Newton correction, the Jacobian changes by a half at a double root, by more
# at a higher one, and by next to nothing at a simple one.
_MAX_JACOBIAN_DRIFT = 0.25
_DRIFT_RTOL = 0.03


def factorise_at_root(backend: Backend, fn: Matvec, y: Vector) -> tuple[Factors, Flag]:
    """The factors of the Jacobian of `fn` at `y`, and whether that root is singular."""
    value, jacobian = Operator.jacobian(fn, y)
    if backend.dense:
        jacobian = jacobian.formed()
    factors = backend.certify(backend.factorise(jacobian), jacobian)
    multiple = _is_multiple_root(fn, jacobian, value, backend, factors)
    return factors, factors.singular | multiple


def _is_multiple_root(
    fn: Matvec, jacobian: Operator, value: Vector, backend: Backend, factors: Factors
) -> Flag:
    """Whether the Jacobian is regular only because `y` is not quite the root.

    This is Kantorovich's test: how much it changes over one more Newton correction.
    """
    y, eps = jacobian.like, jnp.finfo(value.dtype).eps

    def correct(b: Vector, _: None) -> tuple[Vector, tuple[Array, Flag]]:
        x, found = backend.solve(factors, jacobian.matvec, b, rtol=_DRIFT_RTOL)
        size = max_norm(x)
        resolved = size > 100 * eps * max_norm(y)
        suspect = found & resolved & (size < 8 * eps**0.25 * (1 + max_norm(y)))
        change = lambda: jax.jvp(fn, (y - x,), (x,))[1] - jacobian.matvec(x)
        # An iterative solver spends nothing on a right-hand side of zero.
        return when(suspect, change, zeros_after(x)), (size, suspect)

    if backend.direct:
        value = _unrounded(fn, jacobian, value)
    # The correction, and then its drift. As a loop, an iterative solver compiles once.
    _, (sizes, suspect) = jax.lax.scan(correct, value, length=2, unroll=backend.direct)
    return suspect[0] & (sizes[1] > _MAX_JACOBIAN_DRIFT * sizes[0])


def _unrounded(fn: Matvec, jacobian: Operator, value: Vector) -> Vector:
    """`value`, or about what it would be if it had not been rounded to zero.

    Round a multiple root there is a plateau, where `fn` cancels or underflows.
    """
    y, limits = jacobian.like, jnp.finfo(value.dtype)
    nearby = when(max_norm(value) == 0, lambda: fn(y + 1000 * limits.eps * y), value)
    hidden = jacobian.matvec(4 * limits.eps**0.5 * y) + 1000 * limits.tiny
    return jnp.where(max_norm(nearby) == 0, hidden, value)
