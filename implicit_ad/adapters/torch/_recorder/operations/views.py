"""Views, and the operations that only move entries: joining, padding and reordering."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax

from ..record import Unrecordable
from .arguments import Rule, axes_of, cast, each, plain, transposed


def _same(x: Array, *args: Any, **kwargs: Any) -> Array:
    return x


def _reshape(specs: Any, x: Array, *args: Any) -> Array:
    if x.dtype != specs[0].dtype and args and isinstance(args[0], np.dtype):
        raise Unrecordable("views a tensor's bits as another dtype")
    return lax.reshape(x, specs[0].shape)


def _transpose(x: Array, a: int, b: int) -> Array:
    return jnp.swapaxes(x, a, b) if x.ndim else x


def _select(x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


def _slice(
    x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    if (start, end, step) == (0, x.shape[dim], 1):
        return x
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


def _split(specs: Any, x: Array, sizes: Any, dim: int = 0) -> Sequence[Array]:
    return lax.split(x, [spec.shape[dim] for spec in specs], dim % x.ndim)


def _unbind(x: Array, dim: int = 0) -> list[Array]:
    dim %= x.ndim
    parts = lax.split(x, [1] * x.shape[dim], dim) if x.shape[dim] else ()
    return [lax.squeeze(part, [dim]) for part in parts]


def _diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    """A strided slice of the flat matrix, whose transpose needs no scatter."""
    x = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    *batch, m, n = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    length = min(m - row, n - column)
    start = row * n + column
    end = start + (length - 1) * (n + 1) + 1 if length > 0 else 0
    return _slice(x.reshape(*batch, m * n), -1, start, end, n + 1)


def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x.reshape(1)[:size]
    dim %= x.ndim
    windows = np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    taken = x.at[(slice(None),) * dim + (windows,)].get(mode="promise_in_bounds")
    return jnp.moveaxis(taken, dim + 1, -1)


def _view_as_complex(x: Array) -> Array:
    return lax.complex(_select(x, -1, 0), _select(x, -1, 1))


def written(view: Callable[[Array], Array], whole: Array, part: Array) -> Array:
    """`whole`, with `part` for its `view`. A view only selects entries, so its transpose
    puts them back in their places."""
    placed = transposed(view, whole.shape, part)
    if part.size == whole.size:
        return placed
    return jnp.where(
        transposed(view, whole.shape, jnp.ones(part.shape, bool)), placed, whole
    )


def _scatter(view: Callable[..., Array]) -> Rule:
    return lambda specs, x, part, *args: written(
        lambda x: view(x, *args), x, cast(part, x.dtype)
    )


def _backward(view: Callable[..., Array]) -> Rule:
    return lambda specs, g, shape, *args: transposed(lambda x: view(x, *args), shape, g)


def _diag_embed(
    specs: Any, x: Array, offset: int = 0, dim1: int = -2, dim2: int = -1
) -> Array:
    zeros = jnp.zeros(specs[0].shape, x.dtype)
    return written(lambda y: _diagonal(y, offset, dim1, dim2), zeros, x)


def _cat(specs: Any, xs: Sequence[Array], dim: int = 0) -> Array:
    shape, dtype = specs[0]
    # An empty vector may be joined to a tensor of any shape.
    parts = [cast(x, dtype) for x in xs if x.size]
    return lax.concatenate(parts, dim % len(shape)) if parts else jnp.zeros(shape, dtype)


def _stack(specs: Any, xs: Sequence[Array], dim: int = 0) -> Array:
    return jnp.stack([cast(x, specs[0].dtype) for x in xs], dim)


def _roll(x: Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> Array:
    return jnp.roll(x, shifts, dims or None) if x.ndim else x


def _flip(x: Array, dims: Sequence[int]) -> Array:
    return lax.rev(x, axes_of(x, dims)) if dims else x


def _pixel_shuffle(x: Array, r: int) -> Array:
    *batch, c, h, w = x.shape
    blocks = x.reshape(math.prod(batch), c // r**2, r, r, h, w)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(*batch, c // r**2, h * r, w * r)


def _pixel_unshuffle(specs: Any, x: Array, r: int) -> Array:
    return transposed(lambda y: _pixel_shuffle(y, r), specs[0].shape, x)


def _block_diag(specs: Any, xs: Sequence[Array]) -> Array:
    return jax.scipy.linalg.block_diag(*(cast(x, specs[0].dtype) for x in xs))


def _widths(x: Array, pad: Sequence[int]) -> list[tuple[int, int]]:
    """Torch lists the last axis first."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


def _constant_pad(x: Array, pad: Sequence[int], value: Any = 0) -> Array:
    return lax.pad(x, cast(value, x.dtype), [(*pair, 0) for pair in _widths(x, pad)])


def _pad(mode: str) -> Callable[..., Array]:
    def padded(x: Array, pad: Sequence[int]) -> Array:
        x = jnp.pad(x, _widths(x, [max(n, 0) for n in pad]), mode)
        return _constant_pad(x, [min(n, 0) for n in pad]) if min(pad) < 0 else x

    return padded


def _pad_backward(mode: str) -> Callable[..., Array]:
    return lambda g, x, pad: transposed(lambda x: _pad(mode)(x, pad), x.shape, g)


_SAME = "alias detach"
_RESHAPES = "view _unsafe_view _reshape_alias squeeze unsqueeze"
_SPLITS = "split split_with_sizes unsafe_split unsafe_split_with_sizes"
_PADS = {
    f"{name}_pad{n}d": mode
    for name, mode in (("reflection", "reflect"), ("replication", "edge"))
    for n in (1, 2, 3)
}
_PARTS: dict[str, Any] = {"select": _select, "slice": _slice, "diagonal": _diagonal}
_MOVES = {
    **dict.fromkeys(_SAME.split(), _same),
    **_PARTS,
    **{name: _pad(mode) for name, mode in _PADS.items()},
    **{f"{name}_backward": _pad_backward(mode) for name, mode in _PADS.items()},
    "t": jnp.transpose,
    "transpose": _transpose,
    "permute": jnp.transpose,
    "diagonal_copy": _diagonal,
    "unbind": _unbind,
    "unfold": unfold,
    "_conj": jnp.conj,
    "_neg_view": jnp.negative,
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
    "view_as_complex": _view_as_complex,
    "constant_pad_nd": _constant_pad,
    "repeat": jnp.tile,
    "roll": _roll,
    "flip": _flip,
    "rot90": jnp.rot90,
    "pixel_shuffle": _pixel_shuffle,
    "tril": jnp.tril,
    "triu": jnp.triu,
}

RULES: dict[str, Rule] = {
    **each(plain, _MOVES),
    **dict.fromkeys(_RESHAPES.split(), _reshape),
    **dict.fromkeys(_SPLITS.split(), _split),
    **{f"{name}_scatter": _scatter(view) for name, view in _PARTS.items()},
    **{f"{name}_backward": _backward(view) for name, view in _PARTS.items()},
    "unfold_backward": _backward(unfold),
    "expand": lambda specs, x, *args, **kwargs: jnp.broadcast_to(x, specs[0].shape),
    "diag_embed": _diag_embed,
    "pixel_unshuffle": _pixel_unshuffle,
    "block_diag": _block_diag,
    "cat": _cat,
    "stack": _stack,
}
