"""What Dynamo traces in place of a call to JAX.

Only Dynamo imports this module, since loading Dynamo takes a second or more.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._call import Export, call
from ._recipes import Recipe, from_recipe, to_recipe
from ._unstable import nonstrict_trace

# A graph holds only tensors and numbers, so it refers to any other object by its place
# in this list. Both stores grow only when Dynamo compiles, which it limits.
_objects: list[Any] = []
# How to rebuild each call's result. Dynamo reads an attribute when it is first used,
# whereas it would take a snapshot of a dict.
_recipes = types.SimpleNamespace()


@torch.compiler.assume_constant_result
def _store(value: Any) -> int:
    _objects.append(value)
    return len(_objects) - 1


def _number(value: Any) -> int:
    """Store `value`, while tracing. Dynamo guards on its identity."""
    return _store(value) + 0  # the sum is a plain constant, on which no guard is tried


def _encode(recipe: Recipe) -> tuple[Any, ...]:
    how, value, keys, parts = recipe
    encoded = tuple([_encode(part) for part in parts])
    if how == "static" and type(value) in (int, float):  # perhaps a symbolic one
        return "number", value, _number(keys), encoded
    return how, _number(value), _number(keys), encoded


def _decode(code: tuple[Any, ...]) -> Recipe:
    how, value, keys, parts = code
    if how == "number":
        kind = int if isinstance(value, int | torch.SymInt) else float
        return "static", kind(value), (), ()
    return how, _objects[value], _objects[keys], tuple(map(_decode, parts))


@nonstrict_trace
def _call(name: str, code: tuple[Any, ...], tensors: list[Tensor]) -> list[Tensor]:
    exported, args, kwargs = from_recipe(_decode(code), iter(tensors))
    outputs: list[Tensor] = []
    vars(_recipes).setdefault(name, to_recipe(call(exported, args, kwargs), outputs))
    return outputs


def call_in_graph(exported: Export, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`call`, as one node of Dynamo's graph."""
    tensors: list[Tensor] = []
    code = _encode(to_recipe((exported, args, kwargs), tensors))
    name = f"call{_number(None)}"
    outputs = _call(name, code, tensors)
    return from_recipe(getattr(_recipes, name), iter(outputs))


@torch.compiler.disable(reason="This call to implicit_ad cannot be part of a graph.")
def call_outside_graph(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `fn` eagerly, with a graph break."""
    return fn(*args, **kwargs)
