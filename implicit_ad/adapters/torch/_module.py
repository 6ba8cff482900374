"""An Equinox module as a Torch module."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._bridge import Weights
from ._outward import call, export
from ._tensors import from_numpy


class TorchModule(torch.nn.Module):
    """An Equinox module whose arrays are Torch parameters and buffers.

    Floating-point and complex arrays become parameters, named by their paths, such as
    `fn.layers.0.weight`. Integer and boolean arrays, and a layer's array options such
    as `mass`, become buffers. The arrays are copied, and `module` is left as it was.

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
        self._exported = export(weights.call)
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

    def extra_repr(self) -> str:
        return self._wrapped_name

    def _call_method(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        # Looked up afresh, since `functional_call` and parametrisations replace them.
        tensors = []
        for path in self._paths:
            found: Any = self
            for attribute in path:
                found = getattr(found, attribute)
            tensors.append(found)
        if torch.compiler.is_dynamo_compiling():
            from ._compile import call_in_graph

            return call_in_graph(self._exported, (name, tensors, args, kwargs), {})
        return call(self._exported, (name, tensors, args, kwargs), {})


_RESERVED = {*dir(torch.nn.Module()), *vars(TorchModule)}
_RESERVED |= {"_exported", "_paths", "_wrapped_name"}


def _attribute_names(path: tuple[str, ...]) -> tuple[str, ...]:
    """`path` in names that Torch allows: `train` gains a trailing underscore."""
    names = [name.replace(".", "_") for name in path]
    return tuple(f"{n}_" if n in _RESERVED or not n else n for n in names)
