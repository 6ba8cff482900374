"""Under `vmap`, working through a batch one member at a time.

There are two reasons to. jaxlib splits a large batch of LAPACK calls over its thread
pool, and blocks a thread of that pool while it waits, so that as many such calls at once
as there are cores never return. And on a CPU, a tiny solve is quicker as one kernel that
stays in the cache and stops when it is done, than as many passes over the whole batch.
Such a kernel uses one core: XLA runs several of them in turn, so splitting gains nothing.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from .._core.context import spanned
from .._core.kernel import (
    fits_one_kernel,
    has_kernels,
    one_kernel,
    without_small_products,
)
from .._core.tracing import Traced, trace
from .._core.trees import is_inexact, partial_jvp
from .._core.unstable import Primitive, ad, batching, eval_jaxpr, lowering_target, mlir

# A shorter batch gains too little from a kernel.
_MIN_KERNEL_BATCH = 64


class Loop(enum.Enum):
    """Where a batch becomes a loop."""

    ALWAYS = enum.auto()
    ON_ONE_CPU = enum.auto()
    AS_ONE_KERNEL = enum.auto()


def in_turn(
    fn: Callable, matrix: PyTree, *others: Array, loop: Loop = Loop.ON_ONE_CPU
) -> PyTree:
    """`fn(matrix, *others)`, in a loop over any batch axis that `matrix` has.

    An axis that only `others` have is mapped as usual, so that one factorisation serves
    many right-hand sides.
    """
    return _bind(trace(fn, matrix, *others), others, loop)


def per_member(fn: Callable[[], PyTree], backend: Any, *, long: bool = False) -> PyTree:
    """`fn()`. For a tiny `backend`, one call or a large batch is a kernel if it can be.

    So is one call of a `long` program, whatever its backend.
    """
    tiny = backend is not None and backend.name == "tiny"
    if not (tiny and has_kernels() and spanned.value is None):
        return one_kernel(fn) if long else fn()
    traced = trace(lambda _: fn(), None)
    if not fits_one_kernel(without_small_products(traced.program.jaxpr)):
        return traced()
    return _bind(traced, (), Loop.AS_ONE_KERNEL)


def _bind(traced: Traced, others: tuple, loop: Loop) -> PyTree:
    program = traced.program
    settings = {"jaxpr": program.jaxpr, "own": len(traced.consts), "loop": loop}
    outputs = _in_turn_p.bind(*traced.consts, *others, levels=(), **settings)
    arrays = jax.tree.unflatten(jax.tree.structure(program.shape), outputs)
    return eqx.combine(arrays, program.rest)


def _run(*inputs: Any, jaxpr: Any, own: int, levels: tuple, loop: Loop) -> list:
    """`levels` says which inputs have each batch axis, outermost first. Those lead."""
    if not levels:
        return eval_jaxpr(jaxpr, (), *inputs)
    inner = functools.partial(_run, jaxpr=jaxpr, own=own, levels=levels[1:], loop=loop)
    if not (loop is Loop.ALWAYS and any(levels[0][:own])):
        return jax.vmap(inner, [0 if flag else None for flag in levels[0]])(*inputs)

    def member(batched: list) -> list:
        pairs = zip(inputs, batched, strict=True)
        return inner(*(x if y is None else y for x, y in pairs))

    pairs = zip(inputs, levels[0], strict=True)
    return jax.lax.map(member, [x if flag else None for x, flag in pairs])


def _lower(ctx: Any, *inputs: Any, jaxpr: Any, loop: Loop, **params: Any) -> Any:
    platforms, alone, exported = lowering_target(ctx)
    one_cpu, levels = platforms == ("cpu",) and alone, params["levels"]
    members = math.prod(ctx.avals_out[0].shape[: len(levels)])
    # An exported batch may have a symbolic size, which cannot be compared.
    kernel = loop is Loop.AS_ONE_KERNEL and one_cpu and not exported
    kernel = kernel and (not levels or members >= _MIN_KERNEL_BATCH)
    if kernel:
        jaxpr = without_small_products(jaxpr)
    if kernel or (loop is Loop.ON_ONE_CPU and one_cpu):
        loop = Loop.ALWAYS

    def run(*xs: Any) -> list:
        call = lambda: _run(*xs, jaxpr=jaxpr, loop=loop, **params)
        return one_kernel(call) if kernel else call()

    return mlir.lower_fun(run, multiple_results=True)(ctx, *inputs)


def _abstract(*inputs: Any, jaxpr: Any, levels: tuple, **_: Any) -> tuple[list, Any]:
    sizes, depths = [], [0] * len(inputs)
    for level in levels:
        first = level.index(True)
        sizes.append(inputs[first].shape[depths[first]])
        depths = [depth + flag for depth, flag in zip(depths, level, strict=True)]
    whole = lambda x: x.sharding.update(spec=(*[None] * len(sizes), *x.sharding.spec))
    avals = [v.aval for v in jaxpr.outvars]
    return [
        x.update(shape=(*sizes, *x.shape), sharding=whole(x)) for x in avals
    ], jaxpr.effects


def _batch(inputs: Sequence, axes: Sequence, *, levels: tuple, **params: Any) -> tuple:
    pairs = zip(inputs, axes, strict=True)
    leading = [
        x if axis is None else batching.bdim_at_front(x, axis, 1) for x, axis in pairs
    ]
    level = tuple(axis is not None for axis in axes)
    outputs = _in_turn_p.bind(*leading, levels=(level, *levels), **params)
    return outputs, [0] * len(outputs)


def _jvp(primals: Sequence, tangents: Sequence, **params: Any) -> tuple:
    moving = [
        t if is_inexact(t) and not isinstance(t, ad.Zero) else None for t in tangents
    ]
    return partial_jvp(lambda xs: _run(*xs, **params), primals, moving)


_in_turn_p = Primitive("implicit_ad_in_turn")
_in_turn_p.multiple_results = True
_in_turn_p.def_impl(_run)
_in_turn_p.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_in_turn_p, _lower)
batching.primitive_batchers[_in_turn_p] = _batch
ad.primitive_jvps[_in_turn_p] = _jvp
