"""Pooling over the last `n` axes. The number of windows is read from Torch's result."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..record import Unrecordable
from .arguments import Rule, cast, per_axis, transposed, working
from .products import matmul

Sizes = Sequence[int]


def _adaptive_windows(size: int, count: int) -> list[range]:
    return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


def _average(
    x: Array,
    counts: Sizes,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    n = len(counts)
    kernel, stride, padding = (
        per_axis(s, n) for s in (kernel, stride or kernel, padding)
    )
    pads, lengths = [(0, 0)] * (x.ndim - n), []
    for size, count, k, s, p in zip(
        x.shape[-n:], counts, kernel, stride, padding, strict=True
    ):
        starts, margin = np.arange(count) * s - p, p * count_padding
        pads.append((p, max(int(starts[-1]) + k - size, 0)))
        lengths.append(
            np.minimum(starts + k, size + margin) - np.maximum(starts, -margin)
        )
    ones = (1,) * (x.ndim - n)
    total = lax.reduce_window(x, 0.0, lax.add, ones + kernel, ones + stride, pads)
    return total / np.asarray(divisor or math.prod(np.ix_(*lengths)), x.dtype)


def _adaptive_average(x: Array, counts: Sizes, *_: Any) -> Array:
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        weights = np.zeros((x.shape[axis], count), x.dtype)
        for i, window in enumerate(_adaptive_windows(x.shape[axis], count)):
            weights[window, i] = 1 / len(window)
        x = matmul(x.swapaxes(axis, -1), jnp.asarray(weights)).swapaxes(axis, -1)
    return x


def _averaged(
    pool: Callable[..., Array], n: int, specs: Any, x: Array, *args: Any
) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise Unrecordable("takes an average of integers")
    return pool(cast(x, working(x.dtype)), specs[0].shape[-n:], *args)


def _averaged_backward(
    pool: Callable[..., Array], n: int, specs: Any, g: Array, x: Array, *args: Any
) -> Array:
    linear = lambda x: pool(x, g.shape[-n:], *args)
    return transposed(linear, x.shape, cast(g, working(g.dtype)))


def _largest(x: Array, windows: Sequence[Sequence[Sequence[int]]]) -> tuple[Array, Array]:
    """The first largest entry of each window, and its flat position. `windows` has, for
    each axis and each result along it, the positions that it covers."""
    n, table = len(windows), np.zeros((1, 1), np.int32)
    for size, along in zip(x.shape[-n:], windows, strict=True):
        width = max(map(len, along))
        rows = np.array([[*w, *[w[-1]] * (width - len(w))] for w in along], np.int32)
        table = table[:, None, :, None] * size + rows[:, None, :]
        table = table.reshape(len(table) * len(rows), -1)
    flat = x.reshape(*x.shape[:-n], math.prod(x.shape[-n:]))
    best = jnp.argmax(lax.stop_gradient(flat)[..., table], -1)
    positions = jnp.asarray(table)[np.arange(len(table)), best]
    values = jnp.take_along_axis(flat, positions, -1, mode="promise_in_bounds")
    shape = *x.shape[:-n], *map(len, windows)
    return values.reshape(shape), positions.reshape(shape)


def _max(
    n: int,
    specs: Any,
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    options = (per_axis(s, n) for s in (kernel, stride or kernel, padding, dilation))
    windows = []
    for size, count, k, s, p, d in zip(
        x.shape[-n:], specs[0].shape[-n:], *options, strict=True
    ):
        spans = (range(i * s - p, i * s - p + k * d, d) for i in range(count))
        windows.append([[j for j in span if 0 <= j < size] for span in spans])
    if not all(map(all, windows)):
        raise Unrecordable("pools over a window that holds only padding")
    return _largest(x, windows)


def _adaptive_max(n: int, specs: Any, x: Array, counts: Sizes) -> Any:
    return _largest(x, list(map(_adaptive_windows, x.shape[-n:], specs[0].shape[-n:])))


def _max_backward(n: int, specs: Any, g: Array, x: Array, *args: Any) -> Array:
    rows = math.prod(x.shape[:-n])
    where = np.arange(rows)[:, None], args[-1].reshape(rows, -1)
    zeros = jnp.zeros_like(g, shape=(rows, math.prod(x.shape[-n:])))
    return zeros.at[where].add(g.reshape(rows, -1)).reshape(x.shape)


_POOLS: dict[str, Any] = {
    "avg_pool{}d": functools.partial(_averaged, _average),
    "avg_pool{}d_backward": functools.partial(_averaged_backward, _average),
    "_adaptive_avg_pool{}d": functools.partial(_averaged, _adaptive_average),
    "_adaptive_avg_pool{}d_backward": functools.partial(
        _averaged_backward, _adaptive_average
    ),
    "max_pool{}d_with_indices": _max,
    "max_pool{}d_with_indices_backward": _max_backward,
    "adaptive_max_pool{}d": _adaptive_max,
    "adaptive_max_pool{}d_backward": _max_backward,
}
RULES: dict[str, Rule] = {
    name.format(n): functools.partial(pool, n)
    for name, pool in _POOLS.items()
    for n in (2, 3)
}
