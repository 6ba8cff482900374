"""Taking a pytree apart, and rebuilding it, in a way that Dynamo can trace.

JAX rebuilds a pytree in C++, which Dynamo cannot follow. A recipe says the same in
plain Python data.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The kind of node, its class or static value, its keys, and its children's recipes.
Recipe = tuple[str, Any, tuple[Any, ...], tuple[Any, ...]]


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
