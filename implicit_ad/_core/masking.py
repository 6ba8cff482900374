"""Derivatives that are NaN when they are used, and exactly zero when they are not."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._compile.custom_jvp import fixed_custom_jvp
from .._compile.trees import floats, is_inexact, is_key, without_zeros
from .._compile.unstable import ShapedArray, ad, batching, primitive
from .vectors import Flag


def undefined_derivative(failed: Flag, inputs: PyTree, outputs: PyTree) -> PyTree:
    """`outputs`, whose every derivative in `inputs` is NaN if `failed`."""
    # One at a time first, so that an input which a batch shares is never broadcast.
    zero = _unknown_function(*map(_unknown_function, floats(inputs)))
    add = lambda x: x + taint(failed, [zero], x) if is_inexact(x) else x
    return jax.tree.map(add, outputs)


@fixed_custom_jvp
def _unknown_function(*inputs: Array) -> Array:
    """Zero, with NaN derivatives of every order."""
    return jnp.zeros((), jnp.float32)


@functools.partial(_unknown_function.defjvp, symbolic_zeros=True)
def _unknown_function_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    zero = _unknown_function(*primals)
    moving = [t for t in without_zeros(tangents) if t is not None]
    terms = [taint(np.True_, [1 + zero, t], zero) for t in moving]
    return zero, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(zero)


def taint(failed: Any, factors: Sequence[Array], like: Any) -> Array:
    """An array shaped as `like`: NaN if `failed`, unless a factor is all zeros.

    This is an unknown multilinear function of the factors, with `0 * NaN = 0`. If
    `failed` has axes, they are batch axes that lead every other array.
    """
    return _taint_p.bind(failed, *factors, shape=like.shape, dtype=like.dtype)


def _taint(failed: Array, *factors: Array, shape: tuple, dtype: np.dtype) -> Array:
    rank = jnp.ndim(failed)
    for factor in factors:
        failed &= jnp.any(factor != 0, axis=range(rank, jnp.ndim(factor)))
    value = jnp.where(failed, jnp.nan, 0).astype(dtype)
    return jax.lax.broadcast_in_dim(value, shape, range(rank))


def _taint_jvp(primals: Sequence, tangents: Sequence, **params: Any) -> tuple:
    terms = [
        _taint_p.bind(*primals[:i], t, *primals[i + 1 :], **params)
        for i, t in enumerate(tangents)
        if not isinstance(t, ad.Zero)
    ]
    return _taint_p.bind(*primals, **params), functools.reduce(jnp.add, terms)


def _taint_transpose(cotangent: Any, failed: Array, *factors: Any, **_: Any) -> list:
    known = [x for x in factors if not ad.is_undefined_primal(x)]
    wanted = lambda x: ad.is_undefined_primal(x) and not isinstance(cotangent, ad.Zero)
    pulled = lambda x: taint(failed, [cotangent, *known], x.aval)
    return [None] + [pulled(x) if wanted(x) else None for x in factors]


def _taint_batch(args: Sequence, axes: Sequence, *, shape: tuple, dtype: Any) -> tuple:
    pairs = list(zip(args, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    args = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
    return _taint_p.bind(*args, shape=(size, *shape), dtype=dtype), 0


_taint_type = lambda *_, shape, dtype: ShapedArray(shape, dtype)
_taint_rules = _taint_jvp, _taint_transpose, _taint_batch
_taint_p = primitive("taint", _taint, _taint_type, *_taint_rules, many=False)


def borrow(ok: Flag, tree: PyTree) -> PyTree:
    """`tree`; but under `vmap`, members that are not `ok` get the values of one that is.

    Tangents pass unchanged, and what the batch shares stays shared.
    """
    leaves, treedef = jax.tree.flatten(tree)
    return jax.tree.unflatten(treedef, _borrow_p.bind(ok, *leaves))


def _borrow_batch(args: Sequence, axes: Sequence) -> tuple:
    (ok, *arrays), (ok_axis, *array_axes) = args, axes
    if ok_axis is None:
        return _borrow_p.bind(ok, *arrays), array_axes
    lender = jnp.arange(ok.size) == jnp.argmax(ok)

    def lend(x: Array, axis: int | None) -> Array:
        if axis is None or is_key(x):
            return x
        along = lambda mask: jax.lax.broadcast_in_dim(mask, x.shape, (axis,))
        # A sum, since indexing would gather a batch that is sharded.
        masked = jnp.where(along(lender), x, jnp.zeros_like(x))
        loan = masked.sum(axis, keepdims=True).astype(x.dtype)
        return jnp.where(along(ok), x, jax.lax.stop_gradient(loan))

    arrays = [lend(x, axis) for x, axis in zip(arrays, array_axes, strict=True)]
    return _borrow_p.bind(ok.any(), *arrays), array_axes


_same, _borrow_jvp = lambda ok, *xs: xs, lambda xs, ts: (_borrow_p.bind(*xs), ts[1:])
_borrow_p: Any = primitive("borrow", _same, _same, _borrow_jvp, None, _borrow_batch)
