"""Choosing the types of the unknowns, so that no precision is dropped."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree


def promote(y0: PyTree, fn: Callable[[PyTree], PyTree], *, to_complex: bool) -> PyTree:
    """`y0`, as wide as `fn(y0)` and, if `to_complex`, complex where that is.

    Weakly typed leaves, such as Python's numbers, take the precision of `fn(y0)`.
    """
    # A leaf that widens can widen another, so repeat until nothing changes.
    while True:
        leaves, treedef = jax.tree.flatten(y0)
        outputs = jax.tree.leaves(_shapes(fn, y0))
        if [x.shape for x in outputs] == [x.shape for x in leaves]:
            groups = [[x] for x in outputs]
        else:
            groups = [outputs] * len(leaves)
        dtypes = [_widest(x, g, to_complex) for x, g in zip(leaves, groups, strict=True)]
        pairs = list(zip(leaves, dtypes, strict=True))
        widened = [jax.lax.convert_element_type(*pair) for pair in pairs]
        y0 = jax.tree.unflatten(treedef, widened)
        if all(x.dtype == dtype for x, dtype in pairs):
            return y0


def _shapes(fn: Callable[[PyTree], PyTree], y0: PyTree) -> PyTree:
    return jax.eval_shape(lambda y: eqx.filter(fn(y), eqx.is_inexact_array), y0)


def _widest(leaf: jax.Array, outputs: list, to_complex: bool) -> jnp.dtype:
    strong = [x.dtype for x in (leaf, *outputs) if not x.weak_type] or [leaf.dtype]
    wide = any(jnp.finfo(dtype).bits == 64 for dtype in strong)
    kinds = [x.dtype.kind for x in (leaf, *(outputs if to_complex else ()))]
    if "c" in kinds:
        return jnp.dtype(jnp.complex128 if wide else jnp.complex64)
    return jnp.dtype(jnp.float64 if wide else jnp.float32)
