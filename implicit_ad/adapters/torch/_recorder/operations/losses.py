"""The losses whose decompositions lose Torch's derivative, or need Dynamo."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .arguments import Rule, each, typed

# Torch's codes for `reduction`, and the bounds in its kernels for the cross-entropy.
_NONE, _MEAN = 0, 1
_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12


def _reduced(losses: Array, reduction: int) -> Array:
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


def _huber(x: Array, target: Array, reduction: int = _MEAN, delta: Any = 1.0) -> Array:
    error = x - target
    slope = jnp.where(error <= -delta, -delta, error)
    slope = jnp.where(slope >= delta, delta, slope)
    return _reduced(slope * (error - slope / 2), reduction)


@jax.custom_jvp
def _cross_entropy(p: Array, target: Array) -> Array:
    log_p, log_q = (jnp.maximum(x, _LEAST_LOG) for x in (jnp.log(p), jnp.log1p(-p)))
    return (target - 1) * log_q - target * log_p


def _slope(p: Array, target: Array) -> Array:
    return (p - target) / jnp.maximum(p * (1 - p), _LEAST_VARIANCE)


_cross_entropy.defjvps(
    lambda dp, _, p, target: dp * _slope(p, target),
    lambda dtarget, _, p, target: dtarget * (jnp.log1p(-p) - jnp.log(p)),
)


def _binary_cross_entropy(
    p: Array, target: Array, weight: Any = None, reduction: int = _MEAN
) -> Array:
    losses = _cross_entropy(p, target)
    return _reduced(losses if weight is None else weight * losses, reduction)


def _binary_cross_entropy_backward(
    g: Array, p: Array, target: Array, weight: Any = None, reduction: int = _MEAN
) -> Array:
    g = g / p.size if reduction == _MEAN else g
    return (g if weight is None else weight * g) * _slope(p, target)


_LOSSES = {
    "huber_loss": _huber,
    "binary_cross_entropy": _binary_cross_entropy,
    "binary_cross_entropy_backward": _binary_cross_entropy_backward,
}
RULES: dict[str, Rule] = each(typed, _LOSSES)
