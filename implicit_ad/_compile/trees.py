"""Small pytree helpers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, PyTree

from .unstable import Tracer, convert_element_type_p, unvmap_any

_NO_WRAP: Any = {"allow_negative_indices": False}


def is_tracer(x: Any) -> bool:
    return isinstance(x, Tracer)


def is_inexact(x: Any) -> bool:
    """Whether `x` is an array of a type that can carry a derivative."""
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def is_key(x: Any) -> bool:
    """Whether `x` is an array of typed random keys, which only JAX can hold."""
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def stop_gradient(tree: PyTree) -> PyTree:
    """`lax.stop_gradient` for a pytree that may hold Python objects."""
    # Outside jit it may give a Python number, which would become part of a program.
    stopped = lambda x: jnp.asarray(jax.lax.stop_gradient(x)) if is_tracer(x) else x
    return jax.tree.map(stopped, tree)


def select(condition: Bool[Array, ""], a: PyTree, b: PyTree) -> PyTree:
    """`a` if `condition` holds, and otherwise `b`."""
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(condition, x, y), a, b)


def when(condition: Any, compute: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """`compute()` if `condition` holds. A batch runs it only if a member needs it."""
    wanted = unvmap_any(condition)
    result = jax.lax.cond(wanted, compute, lambda: otherwise)
    # Outside a batch this compares a flag with itself, and the compiler drops it.
    return select(condition == wanted, result, otherwise)


def without_zeros(tangents: Sequence[Any]) -> list[Array | None]:
    """A rule's tangents, with `None` for each that is symbolically zero."""
    zero = lambda t: isinstance(t, SymbolicZero) or not is_inexact(t)
    return [None if zero(t) else t for t in tangents]


def partial_jvp(fn: Callable, primals: Sequence, tangents: Sequence, **aux: Any) -> tuple:
    """`jax.jvp` of `fn(primals)` in just those that have a tangent.

    A zero tangent would not do for the others: it turns an infinite partial derivative
    that nobody asked for into NaN.
    """
    active = [i for i, t in enumerate(tangents) if t is not None]
    xs, ts = ([items[i] for i in active] for items in (primals, tangents))
    return jax.jvp(lambda *xs: fn(replace(primals, active, xs)), xs, ts, **aux)


def replace(items: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list:
    """A copy of `items` with `new` at `positions`."""
    result = list(items)
    for i, x in zip(positions, new, strict=True):
        result[i] = x
    return result


def floats(tree: PyTree) -> list[Array]:
    """The leaves of `tree` that can carry a derivative."""
    return [x for x in jax.tree.leaves(tree) if is_inexact(x)]


def with_floats(tree: PyTree, new: Sequence[Any]) -> PyTree:
    """`tree`, with `new` in place of `floats(tree)`."""
    remaining = iter(new)
    return jax.tree.map(lambda x: next(remaining) if is_inexact(x) else x, tree)


def take(tree: PyTree, i: Any) -> PyTree:
    """Row `i` of each leaf, or the nearest that it has."""
    row = lambda x: jax.lax.dynamic_index_in_dim(x, i, 0, False, **_NO_WRAP)
    return jax.tree.map(row, tree)


def put(tree: PyTree, i: Any, row: PyTree) -> PyTree:
    """`tree`, with `row` as row `i` of each leaf."""
    update = lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, i, 0, **_NO_WRAP)
    return jax.tree.map(update, tree, row)


def rows_like(tree: PyTree, count: int) -> PyTree:
    """Zeros for `count` rows shaped as `tree`."""
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), tree)


def blank(fn: Callable[[], PyTree]) -> PyTree:
    """Zeros like `fn()`, which is not run."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(fn))


def weakly(x: Any, kind: type = float) -> Any:
    """`x` in that `kind`'s default type, but weakly typed, as Python's numbers are."""
    dtype = jax.dtypes.canonicalize_dtype(kind)
    return convert_element_type_p.bind(x, new_dtype=dtype, weak_type=True, sharding=None)
