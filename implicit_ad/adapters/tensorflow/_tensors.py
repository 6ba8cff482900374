"""Tensors and their containers, as JAX sees them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from ..._bridge import Spec
from ..._core.solution import Solution

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "bfloat16 float16 float32 float64 complex64 complex128"
)
_DTYPES = {tf.as_dtype(name): jnp.dtype(name) for name in _NAMES.split()}


def densify(tree: Any) -> Any:
    """`tree`, with its variables read and its containers of kinds that JAX knows."""
    return jax.tree.map(_densify, tree)


def _densify(leaf: Any) -> Any:
    if isinstance(leaf, tf.Tensor):
        return leaf
    if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
        if isinstance(leaf, tf.RaggedTensor):
            kind, remedy = "ragged", "tensor.to_tensor()"
        else:
            kind, remedy = "sparse", "tf.sparse.to_dense(tensor)"
        raise TypeError(
            f"JAX cannot take a {kind} tensor ({type(leaf).__name__}). Make it dense "
            f"with {remedy}, or pass its values and indices separately."
        )
    if tf.is_tensor(leaf) or hasattr(leaf, "__tf_tensor__"):
        return tf.convert_to_tensor(leaf)
    # A `tf.Module` or a Keras layer swaps the containers it holds for its own kinds.
    if isinstance(leaf, Mapping):
        return densify(dict(leaf))
    if isinstance(leaf, list):
        return densify(list(leaf))
    if isinstance(leaf, tuple) and hasattr(leaf, "__wrapped__"):
        return densify(leaf.__wrapped__)
    return leaf


def describe(leaf: Any) -> Spec | None:
    """A tensor's spec, with `None` for an unknown size, or `None` for another leaf."""
    if not isinstance(leaf, tf.Tensor):
        return None
    if leaf.dtype not in _DTYPES:
        raise TypeError(f"JAX cannot take a tensor of dtype {leaf.dtype.name}.")
    shape = leaf.shape
    if shape.rank is None:
        raise ValueError(
            "A tensor of unknown rank cannot be passed to JAX. Give its rank in the "
            "input_signature or with tf.ensure_shape; its sizes may stay None."
        )
    return Spec(tuple(shape), _DTYPES[leaf.dtype])


def constant(array: Any) -> tf.Tensor:
    """A tensor of an array that its owner may go on to change."""
    return tf.convert_to_tensor(np.array(array))


def inexact(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Those of `tensors` that can carry a derivative."""
    return [x for x in tensors if x.dtype.is_floating or x.dtype.is_complex]


def probe(like: tf.Tensor) -> tf.Tensor:
    """Values near one, with no pattern that a derivative could cancel."""
    values = 1 + np.sin(np.arange(1, 1 + like.shape.num_elements())) / 2
    return constant(values.reshape(like.shape).astype(like.dtype.as_numpy_dtype))


def nudged(x: tf.Tensor, steps: int) -> tf.Tensor:
    """`x` after some steps of about a hundredth, each of which moves every entry."""
    return x + 0.01 * steps * probe(x) * (1 + tf.cast(tf.abs(x), x.dtype))


def is_zero(tensor: tf.Tensor) -> bool:
    """Whether `tensor` is zero whatever the graph's inputs are."""
    if not tf.is_symbolic_tensor(tensor):
        return not np.asarray(tensor).any()
    op = tensor.op
    if op.type == "Fill":
        return is_zero(op.inputs[1])
    if op.type == "Const":
        return not np.any(tf.get_static_value(tensor))
    return op.type == "ZerosLike"


def register_containers(tree: Any) -> None:
    """Let `tf.function` return the dataclasses in `tree` that only JAX can take apart."""
    for node in jax.tree.leaves(tree, is_leaf=dataclasses.is_dataclass):
        if not jax.tree_util.all_leaves([node]):
            _register(type(node))


def _register(kind: Any) -> None:
    if not hasattr(kind, "__tf_flatten__"):
        kind.__tf_flatten__ = _flatten
        kind.__tf_unflatten__ = classmethod(_unflatten)


def _flatten(container: Any) -> tuple[Any, tuple[Any, ...]]:
    # TensorFlow fills a container with its own stand-ins too, such as specs and indices,
    # so every leaf must be a child.
    leaves, treedef = jax.tree.flatten(container, lambda leaf: leaf is None)
    return treedef, tuple(leaves)


def _unflatten(cls: type, treedef: Any, leaves: tuple[Any, ...]) -> Any:
    return treedef.unflatten(leaves)


# At once, because TensorFlow remembers its first verdict on a class.
_register(Solution)
