"""Calling a JAX function on tensors."""

import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import equinox as eqx
import jax
import torch

from ..._bridge import Exported
from ..._core.solution import Solution
from . import _unstable
from ._autograd import apply
from ._kernel import Hooks
from ._lost import LostWeights
from ._swap import swapped
from ._tensors import constant, describe, prepare, widen
from ._trees import register_containers, split


class Export(Exported):
    """`fn`, ready for `call`. Copies share it, and a pickle holds its code."""

    def __init__(self, fn: Callable[..., Any], kernels: bool = False) -> None:
        super().__init__(fn, describe, constant, kernels)
        self.fn, self.lost = fn, LostWeights()
        self._fn = self.lost.collecting(fn)

    def __deepcopy__(self, memo: Any) -> "Export":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle names a function, which a lambda or a decorated one cannot be.
        return _load, (cloudpickle.dumps(self.fn),)


def _load(code: bytes) -> Export:
    return Export(pickle.loads(code))


def call(
    exported: Export, args: Sequence[Any], kwargs: dict[str, Any], hooks: Hooks = ()
) -> Any:
    """Call a JAX function on pytrees of tensors, as one operation of Torch's."""
    if _unstable.any_autocast():
        args, kwargs = jax.tree.map(widen, (args, kwargs))
    bound, tensors = exported.bind(args, kwargs)
    outputs = apply(bound.program, hooks, prepare(swapped(tensors)), bound.specs)
    result = bound.outline.unflatten(exported.lost.guard(outputs))
    if isinstance(result, torch.Tensor):
        return result
    if _unstable.transforming():
        register_containers(result)
    return jax.tree.map(_bridge_dense_output, result, is_leaf=_has_dense_output)


_EVALUATE = Export(lambda dense, t: dense(t))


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
