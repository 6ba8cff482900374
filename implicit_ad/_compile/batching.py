"""Operations that act otherwise under `vmap` than member by member."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .. import _native as native
from .trees import is_inexact, partial_jvp
from .unstable import ShapedArray, ad, batching, primitive


def shared_max(x: Array, anchor: Array) -> Array:
    """The largest `x` among the members of a batch that share the scalar `anchor`.

    So a choice that depends on `x` leaves unbatched whatever those members share.
    """
    return _shared_max_p.bind(x, anchor)


def _shared_max_batch(args: Sequence, axes: Sequence) -> tuple:
    (x, anchor), (axis, anchor_axis) = args, axes
    if anchor_axis is None:
        return shared_max(x.max(axis), anchor), None
    size = anchor.shape[anchor_axis]
    return shared_max(batching.bdim_at_front(x, axis, size), anchor), 0


_first = lambda x, _: x
_shared_max_p = primitive(
    "shared_max", _first, _first, None, None, _shared_max_batch, many=False
)


@native.reader(_shared_max_p.name)
def _read_shared_max(graph: native.Graph, _: Any, x: int, anchor: int) -> int:
    return graph.one("shared_max", [x, anchor], graph.types[x])


def folding(fn: Callable[[PyTree, Array], Array], tree: PyTree, x: Array) -> Array:
    """`fn(tree, x)`, whose leading axes are those of `x`. A `vmap` over `x` alone makes
    one call, on a larger array."""
    leaves, treedef = jax.tree.flatten(tree)
    flat = jax.jit(lambda *xs: fn(jax.tree.unflatten(treedef, xs[:-1]), xs[-1]))
    return _folding_p.bind(*leaves, x, fn=flat)


def _folding_type(*inputs: Any, fn: Any) -> ShapedArray:
    return jax.make_jaxpr(fn)(*inputs).out_avals[0]


def _folding_jvp(primals: Sequence, tangents: Sequence, *, fn: Callable) -> tuple:
    moving = [None if type(t) is ad.Zero or not is_inexact(t) else t for t in tangents]
    return partial_jvp(lambda inputs: fn(*inputs), primals, moving)


def _folding_batch(inputs: Sequence, axes: Sequence, *, fn: Callable) -> tuple:
    if any(axis is not None for axis in axes[:-1]):
        return jax.vmap(fn, tuple(axes))(*inputs), 0
    x = jnp.moveaxis(inputs[-1], axes[-1], 0)
    return _folding_p.bind(*inputs[:-1], x, fn=fn), 0


_call = lambda *inputs, fn: fn(*inputs)
_folding_p = primitive(
    "folding", _call, _folding_type, _folding_jvp, None, _folding_batch, many=False
)
