"""Weights that a JAX function reads through `from_torch`, where no gradient reaches."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._tensors import is_inexact
from ._unstable import recording


class _Tracing(threading.local):
    def __init__(self) -> None:
        self.stack: list[LostWeights] = []


_tracing = _Tracing()


class LostWeights:
    """Those of one JAX function."""

    def __init__(self) -> None:
        self._tensors: weakref.WeakValueDictionary[int, Tensor]
        self._tensors = weakref.WeakValueDictionary()

    def collecting(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """That function, which adds to these whenever it is traced."""

        def traced(*args: Any, **kwargs: Any) -> Any:
            _tracing.stack.append(self)
            try:
                return fn(*args, **kwargs)
            finally:
                _tracing.stack.pop()

        return traced

    @staticmethod
    def wanted() -> bool:
        """Whether a function is being traced for Torch to call."""
        return bool(_tracing.stack)

    @staticmethod
    def note(tensors: Iterable[Tensor]) -> None:
        """Tell that function that it reads `tensors`."""
        _tracing.stack[-1]._tensors.update((id(t), t) for t in tensors)

    def guard(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """`outputs`, raising in any backward pass that asks for these gradients."""
        if not self._tensors or not torch.is_grad_enabled() or recording():
            return outputs
        if not (weights := [t for t in self._tensors.values() if t.requires_grad]):
            return outputs
        zero = _NoGradient.apply(*weights)
        return [y + zero.to(y) if is_inexact(y) else y for y in outputs]


class _NoGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*weights: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        raise RuntimeError(
            "A function given to `from_torch` closes over weights that require a "
            "gradient, and only its arguments get one. Pass the weights as arguments, "
            "use a solve from implicit_ad.adapters.torch in place of `to_torch` and "
            "`from_torch`, or freeze them with `requires_grad_(False)`."
        )
