"""A solver's state and times, and values that must be like the state."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
import torch
from torch import Tensor

from ._tensors import CPU, constant, describe, is_inexact, is_plain

# An event may be any time away, but a solve needs a finite end.
HORIZON = 1e20


def as_state(y0: Any, others: Sequence[Tensor]) -> Any:
    """A solver's start as inexact tensors. Numbers and integers follow `others`."""
    if isinstance(y0, Tensor) and is_plain(y0) and is_inexact(y0):
        return y0
    given = [x for x in (*jax.tree.leaves(y0), *others) if isinstance(x, Tensor)]
    device = next((x.device for x in given if not x.is_cpu), CPU)
    wide = any(x.dtype in (torch.float64, torch.complex128) for x in given)
    real = torch.float64 if wide else torch.get_default_dtype()

    def convert(leaf: Any) -> Tensor:
        if isinstance(leaf, np.ndarray | np.generic | jax.Array):
            leaf = constant(leaf).to(device)
        elif isinstance(leaf, int | float | complex):
            dtype = real.to_complex() if isinstance(leaf, complex) else real
            return torch.tensor(leaf, dtype=dtype, device=device)
        if not isinstance(leaf, Tensor):
            raise TypeError(f"`y0` must hold tensors, but holds a {type(leaf).__name__}.")
        describe(leaf)
        return leaf if is_inexact(leaf) else leaf.to(real)

    # A solver of ours is a pytree, so it would be taken apart before it was noticed.
    return jax.tree.map(convert, y0, is_leaf=lambda x: hasattr(x, "rtol"))


def real_dtype(y: Any) -> torch.dtype:
    """The precision of a state."""
    if isinstance(y, Tensor):
        return y.dtype.to_real()
    dtypes = [x.dtype for x in jax.tree.leaves(y)]
    return functools.reduce(torch.promote_types, dtypes).to_real()


def like_state(result: Any, t: Tensor, y: Any, source: str = "`func`") -> Any:
    """`result` with the structure, the shapes and the dtypes of `y`."""
    alone = isinstance(result, Tensor) and isinstance(y, Tensor)
    if alone and result.shape == y.shape and result.dtype is y.dtype:
        return result
    states, treedef = jax.tree.flatten(y)
    found = jax.tree.leaves(result)

    def conform(part: Any, state: Tensor) -> Tensor:
        if not isinstance(part, Tensor):
            raise mismatch()
        if part.shape != state.shape:
            if part.squeeze().shape != state.squeeze().shape:
                raise mismatch()
            part = part.reshape(state.shape)
        if part.dtype == state.dtype:
            return part
        if part.is_complex() and not state.is_complex():
            raise TypeError(f"{source} returned complex values, so `y0` must be complex.")
        return part.to(state.dtype)

    def mismatch() -> ValueError:
        return ValueError(
            f"{source} must return tensors shaped like `y0`, {_shapes(states)}, but "
            f"returned {_shapes(found)}."
        )

    if len(found) != len(states):
        raise mismatch()
    return jax.tree.unflatten(treedef, map(conform, found, states))


def _shapes(leaves: list[Any]) -> list[Any]:
    return [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in leaves]


def padded(t: Tensor) -> Tensor:
    """`t` with its last time repeated up to a power of two, so that grids of many
    lengths share a few programs."""
    extra = (1 << (len(t) - 1).bit_length()) - len(t)
    return torch.cat([t, t[-1:].expand(extra)]) if extra else t


def never_crossed(limit: str = "") -> NoReturn:
    raise RuntimeError(f"`event_fn` never crossed zero{limit}, so there was no event.")
