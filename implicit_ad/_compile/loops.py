"""A loop whose state holds many scalars."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .trees import replace


def while_loop(running: Callable, body: Callable, start: PyTree) -> PyTree:
    """`lax.while_loop`, with the state's scalars carried in a few vectors.

    XLA compiles a kernel for each array that a loop carries, which takes far longer than
    a scalar's arithmetic ever will.
    """
    import os
    if not os.environ.get("PACK"): return jax.lax.while_loop(running, body, start)
    leaves, treedef = jax.tree.flatten(start)
    groups: dict[np.dtype, list[int]] = {}
    for i, x in enumerate(leaves):
        if x.ndim == 0:
            groups.setdefault(np.dtype(np.int32) if x.dtype == bool else x.dtype, []).append(i)

    def pack(state: PyTree) -> tuple[list, list]:
        rest, vectors = jax.tree.leaves(state), []
        for dtype, members in groups.items():
            # Selections fuse into one kernel, where a concatenation would not.
            index = jax.lax.iota(np.int32, len(members))
            vector = jnp.zeros(len(members), dtype)
            for k, i in enumerate(members):
                entry = jax.lax.broadcast(rest[i].astype(dtype), index.shape)
                vector, rest[i] = jax.lax.select(index == k, entry, vector), None
            vectors.append(vector)
        return vectors, rest

    def unpack(packed: tuple[list, list]) -> PyTree:
        vectors, rest = packed
        for vector, members in zip(vectors, groups.values(), strict=True):
            pairs = zip(jnp.unstack(vector), members, strict=True)
            rest = replace(rest, members, [x.astype(leaves[i].dtype) for x, i in pairs])
        return jax.tree.unflatten(treedef, rest)

    step = lambda packed: pack(body(unpack(packed)))
    return unpack(jax.lax.while_loop(lambda p: running(unpack(p)), step, pack(start)))
