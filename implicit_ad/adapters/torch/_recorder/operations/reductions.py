"""Sums, extremes, norms and sorting."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .arguments import Axes, Rule, axes_of, cast, real_only, working
from .pointwise import absolute, away_from_zero, power


def _reduction(fn: Callable[..., Array]) -> Rule:
    """The result's spec already says what `keepdim` and `dtype` ask."""

    def rule(specs: Any, x: Array, dim: Axes = None, *args: Any, **kwargs: Any) -> Array:
        shape, dtype = specs[0]
        return fn(cast(x, working(dtype)), axes_of(x, dim)).reshape(shape)

    return rule


def _truth(fn: Callable[..., Array]) -> Rule:
    def rule(specs: Any, x: Array, dim: Axes = None, keepdim: bool = False) -> Array:
        axes = () if dim == () else axes_of(x, dim)
        return fn(cast(x, bool), axes).reshape(specs[0].shape)

    return rule


def _square(x: Array) -> Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2


def _moments(root: bool, with_mean: bool) -> Rule:
    def rule(
        specs: Any,
        x: Array,
        dim: Axes = None,
        *,
        correction: Any = None,
        keepdim: bool = False,
    ) -> Any:
        x, axes, shape = cast(x, working(x.dtype)), axes_of(x, dim), specs[0].shape
        mean = x.mean(axes, keepdims=True)
        count = math.prod(x.shape[axis] for axis in axes)
        freedom = max(count - (1 if correction is None else correction), 0)
        spread = _square(x - mean).sum(axes).reshape(shape) / freedom
        spread = away_from_zero(jnp.sqrt, spread) if root else spread
        return (spread, mean.reshape(shape)) if with_mean else spread

    return rule


def norm(x: Array, order: Any, axes: tuple[int, ...]) -> Array:
    """As in Torch, it has a derivative of zero at the origin."""
    if order == 2:
        return away_from_zero(jnp.sqrt, _square(x).sum(axes))
    if order == 0:
        return (x != 0).sum(axes)
    if order == 1 or math.isinf(order):
        reduce: Any = jnp.sum if order == 1 else jnp.max if order > 0 else jnp.min
        return reduce(absolute(x), axes)
    terms = away_from_zero(lambda x: power(jnp.abs(x), order), x)
    result = away_from_zero(lambda x: power(x, 1 / order), terms.sum(axes))
    return result if order > 0 else jnp.where((x == 0).any(axes), 0, result)


def _vector_norm(
    specs: Any,
    x: Array,
    order: Any = 2,
    dim: Axes = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Array:
    x = cast(x, working(x.dtype if dtype is None else dtype))
    return norm(x, 2 if order is None else order, axes_of(x, dim)).reshape(specs[0].shape)


def _position(find: Callable[..., Array]) -> Rule:
    def rule(specs: Any, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
        return find(x, dim if x.ndim else None).reshape(specs[0].shape)

    return rule


def _at(specs: Any, x: Array, positions: Array, dim: int) -> tuple[Array, Array]:
    """The values at `positions`, which alone get a derivative, even at a tie."""
    values = jnp.take_along_axis(x, positions, dim, mode="promise_in_bounds")
    return values.reshape(specs[0].shape), positions.reshape(specs[0].shape)


def _extreme(reduce: Callable[..., Array], find: Callable[..., Array]) -> Rule:
    def rule(specs: Any, x: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None:
            return reduce(x)
        x = jnp.atleast_1d(x)
        return _at(specs, x, find(x, dim, keepdims=True), dim)

    return rule


def _order(x: Array, dim: int, descending: bool) -> Array:
    return jnp.argsort(lax.stop_gradient(x), dim, stable=True, descending=descending)


def _sort(
    specs: Any, x: Array, dim: int = -1, descending: bool = False, stable: Any = None
) -> Any:
    x = jnp.atleast_1d(x)
    return _at(specs, x, _order(x, dim, descending), dim)


def _topk(
    specs: Any, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    x = jnp.atleast_1d(x)
    return _at(specs, x, lax.slice_in_dim(_order(x, dim, largest), 0, k, 1, dim), dim)


def _cumulative(fn: Callable[..., Array]) -> Rule:
    def rule(specs: Any, x: Array, dim: int, dtype: Any = None) -> Array:
        x = cast(x, working(specs[0].dtype))
        return fn(x, dim % x.ndim) if x.ndim else x

    return rule


RULES: dict[str, Rule] = {
    "sum": _reduction(jnp.sum),
    "nansum": _reduction(jnp.nansum),
    "mean": _reduction(jnp.mean),
    "prod": _reduction(jnp.prod),
    "amax": _reduction(jnp.max),
    "amin": _reduction(jnp.min),
    "logsumexp": _reduction(jax.nn.logsumexp),
    "all": _truth(jnp.all),
    "any": _truth(jnp.any),
    "count_nonzero": lambda specs, x, dim=None: (x != 0).sum(axes_of(x, dim)),
    "var": _moments(root=False, with_mean=False),
    "std": _moments(root=True, with_mean=False),
    "var_mean": _moments(root=False, with_mean=True),
    "std_mean": _moments(root=True, with_mean=True),
    "linalg_vector_norm": _vector_norm,
    "norm": _vector_norm,
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "argmax": _position(jnp.argmax),
    "argmin": _position(jnp.argmin),
    "sort": _sort,
    "topk": _topk,
    "cumsum": _cumulative(lax.cumsum),
    "cumprod": _cumulative(lax.cumprod),
    "logcumsumexp": _cumulative(real_only(lax.cumlogsumexp)),
}
