"""Many products with one matrix, in bounded memory."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Inexact

from .._compile.jaxprs import equations

# The intermediate arrays of the products made at once hold at most this many numbers.
_MAX_ENTRIES = 2**27
_ALWAYS_AT_ONCE = 64


def map_products(matvec: Callable, vectors: Inexact[Array, "k n"]) -> Array:
    """`vmap(matvec)(vectors)`, in pieces if the intermediate arrays are large.

    Those of a function over all pairs of n unknowns would hold n^3 numbers in all.
    """
    if len(vectors) > _ALWAYS_AT_ONCE:
        each = _entries(matvec, vectors[:3]) - _entries(matvec, vectors[:2])
        if each * len(vectors) > _MAX_ENTRIES:
            return jax.lax.map(matvec, vectors, batch_size=max(1, _MAX_ENTRIES // each))
    return jax.vmap(matvec)(vectors)


def _entries(matvec: Callable, vectors: Array) -> int:
    jaxpr = jax.make_jaxpr(jax.vmap(matvec))(vectors)
    return sum(
        getattr(v.aval, "size", 0) for eqn in equations(jaxpr) for v in eqn.outvars
    )
