"""Nonlinear solves of Torch functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

import implicit_ad as iad

from ..._bridge import Exported
from ._callback import Callback, solve
from ._closure import Closure
from ._outward import eager, export
from ._state import as_state
from ._swap import swapped
from ._tensors import constant, torch_dtype
from ._trees import split


def _export(solver: Callable[..., iad.Solution]) -> Exported:
    def run(callbacks: list[Callback], y0: Any, **options: Any) -> iad.Solution:
        return solver(lambda y, fn: fn(y), y0, callbacks[0], **options)

    return export(run)


_ROOT_FIND = _export(iad.root_find)
_FIXED_POINT = _export(iad.fixed_point)


@eager
def root_find(
    fn: Callable[[Any, Any], Any], y0: Any, args: Any = None, **options: Any
) -> iad.Solution:
    """Solve `fn(y, args) = 0` for a function written in Torch.

    Gradients reach the tensors in `args`, the parameters of any `nn.Module` that `fn`
    calls, and the tensors that it closes over. Random operations, such as dropout,
    repeat one draw throughout the solve and its derivatives.

    Args:
        fn: Maps `y` and `args` to a residual with as many elements as `y`.
        y0: The initial guess: a tensor, or a pytree of tensors.
        args: Anything. It is passed to `fn`.
        **options: The keywords of `implicit_ad.root_find`, such as `solver` or `throw`.

    Returns:
        A `Solution` that holds tensors.

    Example:
        ```python
        p = torch.tensor(10.0, requires_grad=True)
        root_find(lambda y, p: y**3 + y - p, torch.tensor(1.0), p).value  # 2
        ```
    """
    return _solve(_ROOT_FIND, fn, y0, args, options)


@eager
def fixed_point(
    fn: Callable[[Any, Any], Any], y0: Any, args: Any = None, **options: Any
) -> iad.Solution:
    """Solve `fn(y, args) = y` for a function written in Torch, such as a network's layer.

    Gradients and random operations behave as in `root_find`.

    Args:
        fn: Maps `y` and `args` to a value like `y`.
        y0: The initial guess: a tensor, or a pytree of tensors.
        args: Anything. It is passed to `fn`.
        **options: The keywords of `implicit_ad.fixed_point`, such as `max_steps` and
            `accept_unconverged`.

    Returns:
        A `Solution` that holds tensors.
    """
    return _solve(_FIXED_POINT, fn, y0, args, options)


def _solve(
    exported: Exported, fn: Any, y0: Any, args: Any, options: dict[str, Any]
) -> iad.Solution:
    if not callable(fn):
        raise TypeError(f"`fn` must be a function, but is a {type(fn).__name__}.")
    has_aux = options.get("has_aux", False)
    tensors, outline = split(jax.tree.map(_from_array, args))

    def bound(y: Any) -> Any:
        return fn(y, outline.unflatten(swapped(tensors)))

    def checked(result: Any, y: Any) -> Any:
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("With `has_aux=True`, `fn` must return a pair (value, aux).")
        for leaf in jax.tree.leaves(result[0] if has_aux else result) or [None]:
            if not isinstance(leaf, Tensor):
                raise TypeError(
                    f"`fn` must return tensors, but returned a {type(leaf).__name__}."
                )
        return jax.tree.map(_from_number, result) if has_aux else result

    y0 = as_state(y0, tensors)
    while True:
        closure = Closure(bound, (y0,), checked)
        wider = _promote(y0, closure, has_aux)
        if wider is None:
            return solve(exported, [closure], y0, **options)
        y0 = wider


def _from_array(leaf: Any) -> Any:
    numeric = isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype.kind in "biufc"
    return constant(leaf) if numeric else leaf


def _from_number(leaf: Any) -> Any:
    if isinstance(leaf, int | float | complex):
        return constant(leaf)
    return _from_array(leaf)


def _promote(y0: Any, closure: Closure, has_aux: bool) -> Any:
    """`y0`, as wide and as complex as the function's value; `None` if it already is."""
    result = closure.result_shape()
    outputs = jax.tree.leaves(result[0] if has_aux else result)
    leaves, treedef = jax.tree.flatten(y0)
    dtypes = [torch_dtype(y.dtype) for y in outputs]
    if [tuple(x.shape) for x in leaves] != [y.shape for y in outputs]:
        dtypes = [functools.reduce(torch.promote_types, dtypes)] * len(leaves)
    wider = [
        x.to(torch.promote_types(x.dtype, dtype))
        for x, dtype in zip(leaves, dtypes, strict=True)
    ]
    same = all(a.dtype == b.dtype for a, b in zip(leaves, wider, strict=True))
    return None if same else jax.tree.unflatten(treedef, wider)
