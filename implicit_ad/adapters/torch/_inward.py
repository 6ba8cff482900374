"""A Torch function as a JAX function."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from ..._bridge import Imported
from ._framework import Torch
from ._random import Draw, default_generators
from ._tensors import CPU
from ._trees import plain_containers, split


def _device_of(fn: Any) -> torch.device:
    module = getattr(fn, "__self__", fn)
    if isinstance(module, torch.nn.Module):
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            return tensor.device
    return CPU


def from_torch(fn: Callable[..., Any], *, result_shape: Any = None) -> Callable[..., Any]:
    """Make a Torch function a JAX function. It is also a decorator.

    The result works under `jit` and `vmap`, in forward and reverse mode, to any order,
    so it can be a solver's residual or field. It runs in a host callback, and Torch's
    autograd gives its derivatives. Only its arguments get derivatives: to train tensors
    that it closes over, use this adapter's `root_find`, `fixed_point` or `odeint`.

    Args:
        fn: A deterministic function on pytrees of tensors. Arrays and Python floats
            reach it as tensors, on the CPU or, if it is an `nn.Module`, on its device.
        result_shape: A `jax.ShapeDtypeStruct` or a pytree of them, like the result, or
            a function of the arguments that returns one. By default `fn` is called once
            for each shape of its arguments, on stand-in values if they are traced.

    Example:
        ```python
        jax.grad(from_torch(torch.sin))(0.0)  # 1
        ```
    """
    if not callable(fn):
        raise TypeError(f"Expected a Torch function, but got a {type(fn).__name__}.")

    def checked(*args: Any, **kwargs: Any) -> Any:
        device = _device_of(fn)
        tensors, outline = split((args, kwargs))

        def evaluate() -> Any:
            # Copies, since a leaf of the graph cannot be changed in place.
            moved, named = outline.unflatten(t.to(device, copy=True) for t in tensors)
            return fn(*moved, **named)

        draw = Draw(default_generators(device))
        result = evaluate()
        if draw.was_used(evaluate):
            raise RuntimeError(
                "The Torch function draws random numbers, as dropout does, so its value "
                "and its derivative would disagree. Call `.eval()` on the module, pass "
                "the noise as an argument, or use the solvers in "
                "implicit_ad.adapters.torch, which hold one draw for a whole solve."
            )
        return plain_containers(result)

    imported = Imported(checked, Torch(), result_shape)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return imported(*args, **kwargs)

    return wrapped
