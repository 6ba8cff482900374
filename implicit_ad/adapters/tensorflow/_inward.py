"""A TensorFlow function as a JAX function."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import tensorflow as tf

from ..._bridge import Cache, Imported, flatten
from ._audit import Audit, Impure
from ._framework import TensorFlow
from ._host import graph_is_waiting
from ._tensors import densify, describe
from ._unstable import functions_inlined, is_taped


def from_tf(fn: Callable[..., Any] | None = None, *, result_shape: Any = None) -> Any:
    """Make a TensorFlow function a JAX function. It is also a decorator.

    The result works under `jax.jit` and `jax.vmap`, and in both modes to any order, so
    it can be a solver's residual or field. It runs `fn` eagerly, on the host. Variables
    that `fn` closes over are read at each call, and get no derivative.

    Args:
        fn: A function on pytrees of tensors, which gives the same result for the same
            arguments. Arrays and Python floats reach it as tensors, and other leaves as
            they are. If it has no gradient, only differentiating it is an error.
        result_shape: A pytree like the result, of `jax.ShapeDtypeStruct`s or
            `tf.TensorSpec`s, or a function of the arguments that returns one. By default
            `fn` is called to find out, on stand-in values if JAX is tracing.

    Example:
        ```python
        jax.grad(from_tf(lambda x: x * tf.exp(x)))(0.0)  # 1
        ```
    """
    if fn is None:
        return functools.partial(from_tf, result_shape=result_shape)
    if not callable(fn):
        raise TypeError(f"Expected a TensorFlow function, but got a {type(fn).__name__}.")
    framework = TensorFlow()
    imported = Imported(_audited(fn, framework), framework, _as_structs(result_shape))

    # A plain function is a static leaf of an Equinox module, and binds as a method.
    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(_as_array, densify((args, kwargs)))
        return imported(*args, **kwargs)

    return wrapped


def _as_array(leaf: Any) -> Any:
    return leaf.numpy() if isinstance(leaf, tf.Tensor) else leaf


def _as_structs(result_shape: Any) -> Any:
    if callable(result_shape):
        return lambda *args, **kwargs: _as_structs(result_shape(*args, **kwargs))

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, tf.TensorSpec):
            return leaf
        if not leaf.shape.is_fully_defined():
            raise ValueError(f"result_shape needs every size, but has {leaf.shape}.")
        return jax.ShapeDtypeStruct(tuple(leaf.shape), leaf.dtype.as_numpy_dtype)

    return jax.tree.map(convert, result_shape)


def _split(tree: Any) -> tuple[list[tf.Tensor], Any]:
    return flatten(tree, lambda leaf: isinstance(leaf, tf.Tensor))


def _audited(fn: Callable[..., Any], framework: TensorFlow) -> Callable[..., Any]:
    """`fn`, raising where it would be silently wrong."""
    audits: Cache[Audit] = Cache()
    refusals: dict[str, Impure] = {}

    def run(args: Any, kwargs: Any) -> Any:
        # A graph that is waiting for JAX holds threads of TensorFlow's pool, perhaps all
        # of them. A `tf.function` would then wait for ever.
        inline = graph_is_waiting() and tf.executing_eagerly()
        with functions_inlined() if inline else contextlib.nullcontext():
            return densify(fn(*args, **kwargs))

    def audited(*args: Any, **kwargs: Any) -> Any:
        result = run(args, kwargs)
        if not tf.executing_eagerly():
            # The bridge traces `fn` if a call on stand-ins fails. That cures no refusal.
            if refusal := refusals.pop("last", None):
                raise refusal
            return result
        inputs, outline = _split((args, kwargs))

        def flat(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            args, kwargs = outline.unflatten(tensors)
            return _split(run(args, kwargs))[0]

        key = (outline.key(), *map(describe, inputs))
        try:
            audit = audits.get(key, lambda: Audit(flat, inputs, _split(result)[0]))
        except Impure as error:
            refusals["last"] = error
            raise
        framework.transparent &= audit.transparent
        framework.single_use |= audit.single_use
        audit.require_gradient(
            inputs, tuple(i for i, x in enumerate(inputs) if is_taped(x))
        )
        return result

    return audited
