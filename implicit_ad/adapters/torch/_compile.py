"""What Dynamo traces in place of a call to JAX.

Only Dynamo imports this module, since loading Dynamo takes a second or more.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._bridge import Exported
from ._outward import call
from ._trees import from_recipe, to_recipe
from ._unstable import nonstrict_trace

# The objects that compiled graphs refer to, by a number, since graphs hold no objects.
_objects: list[Any] = []


@torch.compiler.assume_constant_result
def _number(value: Any) -> int:
    _objects.append(value)
    return len(_objects) - 1


@torch.compiler.assume_constant_result
def _look_up(number: int) -> Any:
    return _objects[number]


def _encode(recipe: tuple[Any, ...]) -> tuple[Any, ...]:
    how, value, keys, parts = recipe
    if value is None or type(value) in (bool, int, float, str):
        return how, (False, value), keys, tuple([_encode(part) for part in parts])
    id(value)  # makes Dynamo guard on the object's identity
    return how, (True, _number(value)), keys, tuple([_encode(part) for part in parts])


def _decode(code: tuple[Any, ...]) -> tuple[Any, ...]:
    how, (numbered, value), keys, parts = code
    value = _look_up(value) if numbered else value
    return how, value, keys, tuple([_decode(part) for part in parts])


@nonstrict_trace
def _call(code: tuple[Any, ...], tensors: list[Tensor]) -> Any:
    exported, args, kwargs = from_recipe(_decode(code), iter(tensors))
    outputs: list[Tensor] = []
    recipe = to_recipe(call(exported, args, kwargs), outputs)
    return outputs, _encode(recipe)


def call_in_graph(exported: Exported, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`call`, as one node of Dynamo's graph."""
    tensors: list[Tensor] = []
    code = _encode(to_recipe((exported, args, kwargs), tensors))
    outputs, result = _call(code, tensors)
    return from_recipe(_decode(result), iter(outputs))


@torch.compiler.disable(reason="A solver calls a Torch function as often as it needs.")
def call_outside_graph(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `fn` eagerly, with a graph break."""
    return fn(*args, **kwargs)
