"""Convolutions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .arguments import Rule, per_axis, pulled, typed

Sizes = Sequence[int]


def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Array:
    n = x.ndim - 2
    stride, padding, dilation = (per_axis(s, n) for s in (stride, padding, dilation))
    pads, spread = [(p, p) for p in padding], (1,) * n
    if transposed:
        kernel = weight.shape[2:]
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = lax.rev(grouped.reshape(-1, *grouped.shape[2:]), range(2, 2 + n))
        sides = zip(kernel, dilation, padding, per_axis(extra, n), strict=True)
        pads = [(d * (k - 1) - p, d * (k - 1) - p + e) for k, d, p, e in sides]
        stride, spread = spread, stride
    y = lax.conv_general_dilated(x, weight, stride, pads, spread, dilation, None, groups)
    return y if bias is None else y + lax.broadcast_in_dim(bias, y.shape, [1])


def _convolution_backward(
    g: Array, x: Array, weight: Array, _: Any, *options: Any
) -> Any:
    convolve = lambda x, weight: _convolution(x, weight, None, *options[:-1])
    wanted = options[-1]
    return (
        pulled(lambda x: convolve(x, weight), g, x)[0] if wanted[0] else None,
        pulled(lambda w: convolve(x, w), g, weight)[0] if wanted[1] else None,
        jnp.sum(g, (0, *range(2, g.ndim))) if wanted[2] else None,
    )


RULES: dict[str, Rule] = {
    "convolution": typed(_convolution),
    "convolution_backward": typed(_convolution_backward),
}
