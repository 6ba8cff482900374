"""Layer, RMS, group and batch normalisation.

A backward kernel is also given the forward one's statistics. Torch differentiates it as
if those were functions of the input, so the rules here compute them again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .arguments import UNUSED, Rule, each, pulled, typed

Affine = Array | None
Normalised = tuple[Array, Any, Any]


def _standardised(x: Array, axes: Sequence[int], eps: Any) -> Normalised:
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    scale = lax.rsqrt((centred**2).mean(axes, keepdims=True) + eps)
    return centred * scale, mean, scale


def _affine(x: Array, weight: Affine, bias: Affine) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _channels(x: Array, *vectors: Any) -> list[Any]:
    return [v if v is None else lax.expand_dims(v, _others(x)) for v in vectors]


def _others(x: Array) -> tuple[int, ...]:
    return 0, *range(2, x.ndim)


def _layer_norm(
    x: Array, shape: Sequence[int], weight: Affine, bias: Affine, eps: Any
) -> Normalised:
    y, mean, scale = _standardised(x, range(x.ndim - len(shape), x.ndim), eps)
    return _affine(y, weight, bias), mean, scale


def _rms_norm(
    x: Array, shape: Sequence[int], weight: Affine, eps: Any
) -> tuple[Array, Array]:
    axes = range(x.ndim - len(shape), x.ndim)
    eps = jnp.finfo(x.dtype).eps if eps is None else eps
    scale = lax.rsqrt((x**2).mean(axes, keepdims=True) + eps)
    return _affine(x * scale, weight, None), scale


def _group_norm(
    x: Array,
    weight: Affine,
    bias: Affine,
    n: int,
    c: int,
    size: int,
    groups: int,
    eps: Any,
) -> Normalised:
    y, mean, scale = _standardised(x.reshape(n, groups, c // groups * size), [2], eps)
    y = _affine(y.reshape(x.shape), *_channels(x, weight, bias))
    return y, mean.reshape(n, groups), scale.reshape(n, groups)


def _batch_norm(
    x: Array,
    weight: Affine,
    bias: Affine,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: Any,
    eps: Any,
) -> Normalised:
    if training:
        y, mean, scale = _standardised(x, _others(x), eps)
        saved = mean.ravel(), scale.ravel()
    else:
        mean, scale = _channels(x, mean, lax.rsqrt(variance + eps))
        y, saved = (x - mean) * scale, (UNUSED, UNUSED)
    return _affine(y, *_channels(x, weight, bias)), *saved


def _eps(x: Array, scale: Array) -> Array:
    """The `eps` that gave `scale`, for each run of entries that shares one."""
    rows = lax.stop_gradient(x).reshape(scale.size, -1)
    return lax.stop_gradient(scale) ** -2 - rows.var(1).reshape(scale.shape)


def _gradients(
    norm: Callable[..., Sequence[Array]],
    g: Array,
    x: Array,
    weight: Affine,
    shape: Sequence[int],
) -> Any:
    weight = jnp.ones(shape, x.dtype) if weight is None else weight
    return pulled(lambda *xs: norm(*xs)[0], g, x, weight, jnp.zeros_like(weight))


def _layer_norm_backward(
    g: Array,
    x: Array,
    shape: Sequence[int],
    mean: Array,
    scale: Array,
    weight: Affine,
    *_: Any,
) -> Any:
    eps = _eps(x, scale).reshape(x.shape[: x.ndim - len(shape)] + (1,) * len(shape))
    norm = lambda x, weight, bias: _layer_norm(x, shape, weight, bias, eps)
    return _gradients(norm, g, x, weight, shape)


def _rms_norm_backward(
    g: Array, x: Array, shape: Sequence[int], scale: Array, weight: Affine, _: Any
) -> Any:
    axes = range(x.ndim - len(shape), x.ndim)
    eps = lax.stop_gradient(scale**-2 - (x**2).mean(axes, keepdims=True))
    norm = lambda x, weight, _: _rms_norm(x, shape, weight, eps)
    return _gradients(norm, g, x, weight, shape)[:2]


def _group_norm_backward(
    g: Array, x: Array, mean: Array, scale: Array, weight: Affine, *sizes: Any
) -> Any:
    n, c, size, groups, _ = sizes
    eps = _eps(x, scale)[..., None]
    norm = lambda x, weight, bias: _group_norm(x, weight, bias, n, c, size, groups, eps)
    return _gradients(norm, g, x, weight, [c])


def _batch_norm_backward(g: Array, x: Array, weight: Affine, *rest: Any) -> Any:
    mean, variance, _, _, training, eps, _ = rest
    norm = lambda x, w, b: _batch_norm(x, w, b, mean, variance, training, 0, eps)
    return _gradients(norm, g, x, weight, [x.shape[1]])


_NORMS = {
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_group_norm_backward": _group_norm_backward,
    "native_batch_norm_backward": _batch_norm_backward,
}
RULES: dict[str, Rule] = each(typed, _NORMS)
