"""Calling NumPy code from a compiled program, at full precision.

`jax.enable_x64` is local to a thread, and on any other JAX narrows the 64-bit arrays of
a callback. So those travel as 32-bit words.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .unstable import (
    Primitive,
    ShapedArray,
    batching,
    lowering_target,
    mlir,
    on_one_cpu,
    primitive,
)

HostFunction = Callable[..., Sequence[np.ndarray]]


def direct_callback(fn: HostFunction, results: Sequence, *arrays: Array) -> list[Array]:
    """`fn(*arrays)`, with the shapes and types of `results`, for a lowering rule.

    `jax.pure_callback` first makes JAX arrays of the operands, which is slow, and waits
    on the threads that are running this very program. Here `fn` gets read-only views.
    """
    avals = tuple(ShapedArray(x.shape, x.dtype) for x in results)
    words = _callback_p.bind(*arrays, fn=fn, results=avals)
    return list(map(_from_words, words, avals))


def pure_callback(fn: HostFunction, results: Sequence, *arrays: Array) -> list[Array]:
    """The same through JAX's own callback, which gathers what is on several devices,
    and takes the members of a batch in turn."""
    inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]

    def run(*words: Any) -> list[np.ndarray]:
        return list(map(_host_words, fn(*map(_host_values, words, inputs)), outputs))

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(_words_like, outputs)]
    packed = map(_to_words, arrays)
    words = jax.pure_callback(run, shapes, *packed, vmap_method="sequential")
    return list(map(_from_words, words, outputs))


def _is_wide(x: Any) -> bool:
    return x.dtype.kind in "iufc" and x.dtype.itemsize == 8 << (x.dtype.kind == "c")


def _words_like(x: Any) -> ShapedArray:
    if not _is_wide(x):
        return ShapedArray(x.shape, x.dtype)
    tail = (2, 2) if x.dtype.kind == "c" else (2,)
    return ShapedArray((*x.shape, *tail), np.dtype(np.uint32))


def _to_words(x: Array) -> Array:
    if not _is_wide(x):
        return x
    parts = jnp.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x
    return jax.lax.bitcast_convert_type(parts, np.uint32)


def _from_words(words: Array, like: Any) -> Array:
    if not _is_wide(like):
        return words
    if like.dtype.kind != "c":
        return jax.lax.bitcast_convert_type(words, like.dtype)
    parts = jax.lax.bitcast_convert_type(words, np.float64)
    return jax.lax.complex(parts[..., 0], parts[..., 1])


def _host_words(x: np.ndarray, like: Any) -> np.ndarray:
    return _reinterpret(np.asarray(x, like.dtype), _words_like(like))


def _host_values(words: Any, like: Any) -> np.ndarray:
    return _reinterpret(np.asarray(words), like)


def _reinterpret(x: np.ndarray, like: Any) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1).view(like.dtype).reshape(like.shape)


def _lower(ctx: Any, *operands: Any, fn: HostFunction, results: tuple) -> list:
    run = lambda *arrays: tuple(map(_host_words, fn(*arrays), results))
    types = ctx.avals_in, ctx.avals_out
    outputs, _, _ = mlir.emit_python_callback(
        ctx, run, None, list(operands), *types, has_side_effect=False, returns_token=False
    )
    return list(outputs)


_callback_p = Primitive("implicit_ad_callback")
_callback_p.multiple_results = True
_callback_p.def_abstract_eval(lambda *_, fn, results: list(map(_words_like, results)))
# On TPU each callback needs a channel of its own, which a cached lowering would share.
mlir.register_lowering(_callback_p, _lower, cacheable=False)


def call_host(fn: Callable, *arrays: Array, optional: bool) -> list[Array]:
    """`fn(*arrays)`, which is like the last array, and whether it was called.

    Under `vmap` every array gains a leading axis, of length one if it is shared. An
    `optional` call is only made by a program that runs on one CPU device in this
    process, and is zero in any other. `fn` must be hashable.
    """
    return _host_p.bind(*arrays, fn=fn, optional=optional)


def members(arrays: Sequence[np.ndarray], depth: int) -> Iterator[tuple[list, tuple]]:
    """On the host, under `depth` levels of `vmap`: each member's own `arrays`, and the
    part of the batch that shares them."""
    shape = np.broadcast_shapes(*(x.shape[:depth] for x in arrays))
    for index in np.ndindex(*shape):
        own = lambda x, index=index: x[tuple(map(operator.mod, index, x.shape))]
        part = (i if n > 1 else slice(None) for i, n in zip(index, shape, strict=True))
        yield list(map(own, arrays)), tuple(part)


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    leading = [batching.bdim_at_front(x, axis, 1) for x, axis in pairs[:-1]]
    last = batching.bdim_at_front(*pairs[-1], size)
    return _host_p.bind(*leading, last, **params), (0, None)


def _lower_host(ctx: Any, *operands: Any, fn: Callable, optional: bool) -> list:
    _, alone, _ = lowering_target(ctx)
    if optional and not on_one_cpu(ctx):
        staged = lambda *xs: (jnp.zeros_like(xs[-1]), jnp.array(False))
    else:
        call = direct_callback if alone else pure_callback
        run = lambda *xs: [fn(*xs)]
        staged = lambda *xs: (*call(run, xs[-1:], *xs), jnp.array(True))
    return mlir.lower_fun(staged, multiple_results=True)(ctx, *operands)


def _run_eagerly(*arrays: Array, **params: Any) -> list:
    with jax.disable_jit(False), jax.debug_nans(False):
        return _eager(*arrays, **params)


_host_types = lambda *xs, **_: [xs[-1], ShapedArray((), np.dtype(bool))]
_host_p = primitive("host", _run_eagerly, _host_types, None, None, _batch)
_eager = jax.jit(_host_p.bind, static_argnames=("fn", "optional"))
mlir.register_lowering(_host_p, _lower_host, cacheable=False)
