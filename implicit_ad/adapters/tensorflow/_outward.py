"""A JAX function as a TensorFlow function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ._autodiff import apply
from ._call import Binder
from ._tensors import register_containers


@tf.autograph.experimental.do_not_convert
def invoke(binder: Binder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a JAX function on pytrees of tensors, as one operation of TensorFlow's."""
    call, tensors, outline = binder.bind(args, kwargs)
    result = outline.unflatten(apply(call, tensors))
    if not tf.executing_eagerly():
        register_containers(result)
    return result


def to_tf(fn: Callable[..., Any] | None = None, *, portable: bool = False) -> Any:
    """Make a JAX function a native TensorFlow function. It is also a decorator.

    The result works eagerly and in `tf.function`, with `GradientTape`s to any order,
    `tape.jacobian`, `ForwardAccumulator` and `tf.vectorized_map`. Like `jax.jit` it
    compiles once for each structure and shape of its arguments, so wrap a function
    once, outside the training loop.

    Args:
        fn: A pure JAX function on pytrees. Tensors and variables reach it as JAX arrays
            of the same dtype, also where JAX's x64 is off. Other leaves, such as
            integers and strings, reach it as they are.
        portable: Whether to put `fn` into the graph instead of calling back into JAX.
            It then runs under `jit_compile=True`, and from a SavedModel without JAX.
            Such a graph cannot raise: a failed solve gives NaN.

    Example:
        ```python
        cube = to_tf(lambda x: x**3)
        x = tf.Variable(2.0)
        with tf.GradientTape() as tape:
            y = cube(x)
        tape.gradient(y, x)  # 12
        ```
    """
    if fn is None:
        return functools.partial(to_tf, portable=portable)
    binder = Binder(fn, portable)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return invoke(binder, args, kwargs)

    return tf.autograph.experimental.do_not_convert(wrapped)
