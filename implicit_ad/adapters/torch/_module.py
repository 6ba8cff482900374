"""An Equinox module as a Torch module."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from ..._bridge import Weights
from ._call import Export
from ._outward import call_anywhere
from ._tensors import from_numpy, to_numpy


class TorchModule(torch.nn.Module):
    """An Equinox module whose arrays are Torch parameters and buffers.

    Floating-point and complex arrays become parameters, named by their paths, such as
    `fn.layers.0.weight`. Integer and boolean arrays, and a layer's array options such
    as `mass`, become buffers. The arrays are copied, and `module` is left as it was.
    After `eval()` it runs in Equinox's inference mode.

    Args:
        module: A callable Equinox module, such as one of this library's layers.

    Example:
        ```python
        layer = TorchModule(eqx.nn.Linear(2, 3, key=jax.random.key(0)))
        list(layer.state_dict())  # weight, bias
        ```
    """

    def __init__(self, module: Callable[..., Any]) -> None:
        super().__init__()
        if isinstance(module, torch.nn.Module | type) or not callable(module):
            raise TypeError(
                f"Expected an instance of a callable Equinox module, but got {module!r}."
            )
        weights, arrays = Weights.split(module)
        self._exported, self._has_modes = Export(weights.call), weights.has_modes
        self._wrapped_name = type(module).__name__
        self._paths = [_attribute_names(path) for path in weights.paths]
        entries = zip(self._paths, arrays, weights.trainable, strict=True)
        for path, array, trainable in entries:
            owner: Any = self
            for name in path[:-1]:
                if not hasattr(owner, name):
                    owner.add_module(name, torch.nn.Module())
                owner = getattr(owner, name)
            tensor = from_numpy(np.array(array, order="C"))
            if trainable:
                owner.register_parameter(path[-1], torch.nn.Parameter(tensor))
            else:
                owner.register_buffer(path[-1], tensor)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the Equinox module, as `to_torch` would, with the current weights."""
        return self._call_method("__call__", args, kwargs)

    def solve(self, *args: Any, **kwargs: Any) -> Any:
        """Call a layer's `solve`, which returns the whole `Solution`."""
        return self._call_method("solve", args, kwargs)

    def to_equinox(self) -> Any:
        """The Equinox module, with copies of the current weights."""
        arrays = [to_numpy(tensor) for tensor in self._tensors()]
        weights: Weights = self._exported.fn.__self__  # type: ignore[attr-defined]
        return weights.combine([jnp.array(x, x.dtype) for x in arrays])

    def extra_repr(self) -> str:
        return self._wrapped_name

    def _call_method(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        infer = self._has_modes and not self.training
        arguments = name, self._tensors(), args, kwargs, infer
        return call_anywhere(self._exported, arguments, {})

    def _tensors(self) -> list[torch.Tensor]:
        # Looked up afresh, since `functional_call` and parametrisations replace them.
        tensors = []
        for path in self._paths:
            found: Any = self
            for attribute in path:
                found = getattr(found, attribute)
            tensors.append(found)
        return tensors


_RESERVED = {*dir(torch.nn.Module()), *vars(TorchModule)}
_RESERVED |= {"_exported", "_has_modes", "_paths", "_wrapped_name"}


def _attribute_names(path: tuple[str, ...]) -> tuple[str, ...]:
    """`path` in names that Torch allows: `train` gains a trailing underscore."""
    names = [name.replace(".", "_") for name in path]
    return tuple(f"{n}_" if n in _RESERVED or not n else n for n in names)
