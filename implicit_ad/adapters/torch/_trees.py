"""Results that Torch can take apart, such as a `Solution` under `vmap` or Dynamo.

JAX rebuilds a pytree in C++, which Dynamo cannot follow. A recipe says the same in
plain Python data.
"""

import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from ..._bridge import Layout, flatten
from ._unstable import pytree

# The kind of node, its class or static value, its keys, and its children's recipes.
Recipe = tuple[str, Any, tuple[Any, ...], tuple[Any, ...]]

_lock = threading.Lock()


def split(tree: Any) -> tuple[list[Tensor], Layout]:
    """The tensors in a pytree, and the layout of the rest."""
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


def to_recipe(tree: Any, tensors: list[Tensor]) -> Recipe:
    """Append the tensors in `tree` to `tensors`, and return how to rebuild it."""
    kind = type(tree)
    if isinstance(tree, Tensor | np.ndarray):  # Dynamo traces NumPy arrays as tensors
        tensors.append(tree if isinstance(tree, Tensor) else torch.as_tensor(tree))
        return "tensor", None, (), ()
    if isinstance(tree, dict):
        how, keys, children = "dict", tuple(tree), list(tree.values())
    elif isinstance(tree, tuple | list):
        how = "namedtuple" if hasattr(tree, "_fields") else "sequence"
        keys, children = (), list(tree)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        keys = tuple([field.name for field in dataclasses.fields(tree)])
        how, children = "dataclass", [getattr(tree, key) for key in keys]
    else:
        return "static", tree, (), ()
    return how, kind, keys, tuple([to_recipe(child, tensors) for child in children])


def from_recipe(recipe: Recipe, tensors: Iterator[Tensor]) -> Any:
    """The inverse of `to_recipe`."""
    how, kind, keys, parts = recipe
    if how == "tensor":
        return next(tensors)
    if how == "static":
        return kind
    children = [from_recipe(part, tensors) for part in parts]
    if how == "sequence":
        return kind(children)
    if how == "namedtuple":
        return kind(*children)
    if how == "dict":
        return kind(zip(keys, children, strict=True))
    instance = object.__new__(kind)
    for key, child in zip(keys, children, strict=True):
        object.__setattr__(instance, key, child)
    return instance
