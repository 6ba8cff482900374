"""Layer, group and batch normalisation.

A backward kernel is also given the forward one's statistics. Torch differentiates it as
if those were functions of the input, so the rules here compute them again.
"""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from .arguments import Rule, each, typed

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


RULES: dict[str, Rule] = each(
    typed, {"native_layer_norm": _layer_norm, "native_group_norm": _group_norm}
)
