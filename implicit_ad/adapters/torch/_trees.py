"""Pytrees of tensors, in containers that only one of JAX and Torch knows."""

import threading
from typing import Any

import jax
from torch import Tensor

from ..._bridge import Outline, flatten
from ._unstable import pytree

_lock = threading.Lock()


def split(tree: Any) -> tuple[list[Tensor], Outline]:
    """The tensors in a pytree, and the outline of the rest."""
    return flatten(tree, lambda leaf: isinstance(leaf, Tensor))


def plain_containers(tree: Any) -> Any:
    """`tree` with tuples for what `torch.sort` and the like return, unknown to JAX."""
    if isinstance(tree, Tensor):
        return tree
    return jax.tree.map(
        lambda x: tuple(x) if type(x).__module__ == "torch.return_types" else x, tree
    )


def register_containers(tree: Any) -> None:
    """Let `torch.func` see inside the classes in `tree` that only JAX knows."""
    for leaf in pytree.tree_leaves(tree):
        if leaf is None or jax.tree_util.all_leaves([leaf]):
            continue
        with _lock:
            if type(leaf) not in pytree.SUPPORTED_NODES:
                pytree.register_pytree_node(
                    type(leaf),
                    jax.tree.flatten,
                    lambda leaves, treedef: treedef.unflatten(leaves),
                )
