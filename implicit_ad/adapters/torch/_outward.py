"""A JAX function as a Torch function."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import torch

from ..._bridge import Exported
from ..._core.solution import Solution
from . import _unstable
from ._autograd import apply
from ._kernel import Hooks
from ._swap import swapped
from ._tensors import constant, describe, prepare, widen
from ._trees import register_containers, split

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
    result = bound.outline.unflatten(outputs)
    if isinstance(result, torch.Tensor):
        return result
    if _unstable.transforming():
        register_containers(result)
    return jax.tree.map(_bridge_dense_output, result, is_leaf=_has_dense_output)


_EVALUATE = export(lambda dense, t: dense(t))


class _DenseOutput(eqx.Module):
    """What `Solution.evaluate` calls. The interpolant is JAX code that holds tensors."""

    interpolant: Any

    def __call__(self, t: Any) -> Any:
        if not split(self.interpolant)[0]:  # it has crossed back into JAX
            return self.interpolant(t)
        return call(_EVALUATE, (self.interpolant, t), {})


def _has_dense_output(node: Any) -> bool:
    return type(node) is Solution and node._dense is not None


def _bridge_dense_output(node: Any) -> Any:
    if not _has_dense_output(node):
        return node
    return dataclasses.replace(node, _dense=_DenseOutput(node._dense))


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
        ```python
        cube = to_torch(lambda x: x**3)
        torch.func.grad(cube)(torch.tensor(2.0))  # 12
        ```
    """
    exported = export(fn)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from ._compile import call_in_graph

            return call_in_graph(exported, args, kwargs)
        return call(exported, args, kwargs)

    return wrapped
