"""Calling NumPy code from a compiled program.

`jax.pure_callback` copies each argument into a JAX array, which costs more than a
banded solve, and calls JAX from inside a running program. Nor can it be left out of a
program that turns out to be exported, sharded or for an accelerator.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._core.unstable import Primitive, ShapedArray, batching, lowering_target, mlir
from ..._core.vectors import Flag


def call_host(fn: Callable, *arrays: Array, optional: bool) -> tuple[Array, Flag]:
    """`fn(*arrays)`, which is like the last array, and whether it was called.

    Under `vmap` every array gains a leading axis, of length one if it is shared. An
    `optional` call is only made by a program that runs on one CPU device in this
    process, and is NaN in any other. `fn` must be hashable.
    """
    result, called = _host_p.bind(*arrays, fn=fn, optional=optional)
    return result, called


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    leading = [batching.bdim_at_front(x, axis, 1) for x, axis in pairs[:-1]]
    last = batching.bdim_at_front(*pairs[-1], size)
    return _host_p.bind(*leading, last, **params), (0, None)


def _lower(ctx: Any, *operands: Any, fn: Callable, optional: bool) -> list:
    platforms, alone, exported = lowering_target(ctx)
    if optional and (platforms != ("cpu",) or exported or not alone):
        staged = lambda *xs: (jnp.full_like(xs[-1], jnp.nan), jnp.array(False))
    else:
        call = _direct_callback if alone else _sharded_callback
        staged = lambda *xs: (_from_words(call(fn, *xs), xs[-1]), jnp.array(True))
    return mlir.lower_fun(staged, multiple_results=True)(ctx, *operands)


# `jax.enable_x64` is local to a thread, and on any other JAX narrows the 64-bit arrays
# of a callback. So they travel as 32-bit words.
def _words_like(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape, x.dtype.itemsize // 4), np.uint32)


def _host_words(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.asarray(x, dtype, order="C")[..., None].view(np.uint32)


def _to_words(x: Array) -> Array:
    parts = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
    return jax.lax.bitcast_convert_type(parts, np.uint32).reshape(_words_like(x).shape)


def _from_words(words: Array, like: Array) -> Array:
    if jnp.iscomplexobj(like):
        halves = jnp.split(words, 2, axis=-1)
        return jax.lax.complex(*(_from_words(half, like.real) for half in halves))
    return jax.lax.bitcast_convert_type(words, like.dtype).reshape(like.shape)


def _direct_callback(fn: Callable, *arrays: Array) -> Array:
    return _emit_p.bind(*arrays, fn=fn)


def _emit(ctx: Any, *operands: Any, fn: Callable) -> list:
    run = lambda *arrays: [_host_words(fn(*arrays), arrays[-1].dtype)]
    types = ctx.avals_in, ctx.avals_out
    results, _, _ = mlir.emit_python_callback(
        ctx, run, None, list(operands), *types, has_side_effect=False, returns_token=False
    )
    return list(results)


def _sharded_callback(fn: Callable, *arrays: Array) -> Array:
    """JAX's own callback, which knows how to gather what is on several devices."""
    dtypes = [x.dtype for x in arrays]

    def run(*words: Any) -> np.ndarray:
        pairs = zip(words, dtypes, strict=True)
        inputs = [np.ascontiguousarray(x).view(dtype)[..., 0] for x, dtype in pairs]
        return _host_words(fn(*inputs), dtypes[-1])

    return jax.pure_callback(run, _words_like(arrays[-1]), *map(_to_words, arrays))


@functools.partial(jax.jit, static_argnames=("fn", "optional"))
def _eager(*arrays: Array, fn: Callable, optional: bool) -> list:
    return _host_p.bind(*arrays, fn=fn, optional=optional)


def _run_eagerly(*arrays: Array, **params: Any) -> list:
    with jax.disable_jit(False), jax.debug_nans(False):
        return _eager(*arrays, **params)


_host_p = Primitive("implicit_ad_host")
_host_p.multiple_results = True
_host_p.def_impl(_run_eagerly)
_host_p.def_abstract_eval(lambda *xs, **_: [xs[-1], ShapedArray((), np.dtype(bool))])
batching.primitive_batchers[_host_p] = _batch
mlir.register_lowering(_host_p, _lower, cacheable=False)

_emit_p = Primitive("implicit_ad_emit")
_emit_p.def_abstract_eval(
    lambda *xs, fn: ShapedArray(_words_like(xs[-1]).shape, np.dtype(np.uint32))
)
mlir.register_lowering(_emit_p, _emit, cacheable=False)
