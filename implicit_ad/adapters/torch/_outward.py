"""A JAX function as a Torch function."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from ._call import Export, call
from ._unstable import GRAPHS_HOLD_OBJECTS

P = ParamSpec("P")
T = TypeVar("T")


def call_anywhere(exported: Export, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`call`, also under `torch.compile`."""
    if torch.compiler.is_dynamo_compiling():
        from ._compile import call_in_graph, call_outside_graph

        if not GRAPHS_HOLD_OBJECTS:
            return call_outside_graph(call, exported, args, kwargs)
        return call_in_graph(exported, args, kwargs)
    return call(exported, args, kwargs)


class _Function:
    """Like a Python function, but for being pickled with the model that holds it."""

    def __init__(self, exported: Export) -> None:
        functools.update_wrapper(self, exported.fn, updated=())
        self._exported = exported

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_anywhere(self._exported, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Function, (self._exported,)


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
    `torch.func` (except `functionalize`) and `torch.compile`, where before Torch 2.13 it
    breaks the graph. Like `jax.jit` it compiles once for each structure and shape of its
    arguments, so wrap a function once, outside the training loop.

    Args:
        fn: A pure JAX function. Its arguments and results are pytrees. Tensors reach it
            as JAX arrays of the same dtype, also where JAX's x64 is off. Other leaves,
            such as booleans and strings, reach it as they are. So does a Python number,
            until it changes: then it is traced, if `fn` allows.

    Returns:
        A function with the same arguments, whose result has tensors, on the inputs'
        device, in the places of arrays.

    Example:
        ```python
        cube = to_torch(lambda x: x**3)
        torch.func.grad(cube)(torch.tensor(2.0))  # 12
        ```
    """
    return _Function(Export(fn))
