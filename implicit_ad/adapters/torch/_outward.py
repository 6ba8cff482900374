"""A JAX function as a Torch function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import torch

from ..._bridge import Exported
from . import _unstable
from ._autograd import apply
from ._kernel import Hooks
from ._swap import swapped
from ._tensors import constant, describe, prepare, widen
from ._trees import register_containers

P = ParamSpec("P")
T = TypeVar("T")


def export(fn: Callable[..., Any]) -> Exported:
    """`fn`, ready for `call`."""
    return Exported(fn, describe, constant)


def call(
    exported: Exported, args: Sequence[Any], kwargs: dict[str, Any], hooks: Hooks = ()
) -> Any:
    """Call a JAX function on pytrees of tensors, as one operation of Torch's."""
    if _unstable.any_autocast():
        args, kwargs = jax.tree.map(widen, (args, kwargs))
    bound, tensors = exported.bind(args, kwargs)
    outputs = apply(bound.program, hooks, prepare(swapped(tensors)), bound.specs)
    result = bound.layout.unflatten(outputs)
    if _unstable.transforming():
        register_containers(result)
    return result


def eager(fn: Callable[P, T]) -> Callable[P, T]:
    """Keep `torch.compile` out of `fn`, which then breaks the graph."""

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():
            from ._compile import call_outside_graph

            return call_outside_graph(fn, *args, **kwargs)
        return fn(*args, **kwargs)

    return wrapped


def to_torch(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make a JAX function a native Torch function. It is also a decorator.

    The result works with `backward`, `autograd.grad` to any order, forward mode,
    `torch.func` (except `functionalize`) and `torch.compile(fullgraph=True)`. Like
    `jax.jit` it compiles once for each structure and shape of its arguments, so wrap a
    function once, outside the training loop.

    Args:
        fn: A pure JAX function. Its arguments and results are pytrees. Tensors reach it
            as JAX arrays of the same dtype, also where JAX's x64 is off. Other leaves,
            such as integers, booleans and strings, reach it as they are.

    Returns:
        A function with the same arguments, whose result has tensors, on the inputs'
        device, in the places of arrays.

    Example:
        >>> cube = to_torch(lambda x: x**3)
        >>> torch.func.grad(cube)(torch.tensor(2.0))
        tensor(12.)
    """
    exported = export(fn)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from ._compile import call_in_graph

            return call_in_graph(exported, args, kwargs)
        return call(exported, args, kwargs)

    return wrapped
