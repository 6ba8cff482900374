"""A call to the host that takes a whole batch at once, and that can be left out of a
program that turns out to be exported, sharded or for an accelerator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._compile.callback import direct_callback, pure_callback
from ..._compile.unstable import Primitive, ShapedArray, batching, lowering_target, mlir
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
        call = direct_callback if alone else pure_callback
        run = lambda *xs: [fn(*xs)]
        staged = lambda *xs: (*call(run, xs[-1:], *xs), jnp.array(True))
    return mlir.lower_fun(staged, multiple_results=True)(ctx, *operands)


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
