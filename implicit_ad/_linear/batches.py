"""Under `vmap`, working through a batch of matrices one at a time.

jaxlib splits a large batch of LAPACK calls over its thread pool, and blocks a thread of
that pool while it waits. As many such calls at once as there are cores never return.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array, PyTree

from .._core.tracing import trace
from .._core.trees import is_inexact, partial_jvp
from .._core.unstable import Primitive, ad, batching, eval_jaxpr, lowering_target, mlir


def in_turn(fn: Callable, matrix: PyTree, *others: Array, always: bool = False) -> PyTree:
    """`fn(matrix, *others)`, in a loop over any batch axis that `matrix` has.

    An axis that only `others` have is mapped as usual, so that one factorisation serves
    many right-hand sides. Unless `always`, so is every axis on an accelerator or a mesh.
    """
    traced = trace(fn, matrix, *others)
    settings = {
        "jaxpr": traced.program.jaxpr,
        "own": len(traced.consts),
        "always": always,
    }
    outputs = _in_turn_p.bind(*traced.consts, *others, levels=(), **settings)
    return jax.tree.unflatten(jax.tree.structure(traced.program.shape), outputs)


def _run(*inputs: Any, jaxpr: Any, own: int, levels: tuple, always: bool) -> list:
    """`levels` says which inputs have each batch axis, outermost first. Those lead."""
    if not levels:
        return eval_jaxpr(jaxpr, (), *inputs)
    inner = functools.partial(
        _run, jaxpr=jaxpr, own=own, levels=levels[1:], always=always
    )
    if not (always and any(levels[0][:own])):
        return jax.vmap(inner, [0 if flag else None for flag in levels[0]])(*inputs)

    def member(batched: list) -> list:
        return inner(
            *(x if y is None else y for x, y in zip(inputs, batched, strict=True))
        )

    pairs = zip(inputs, levels[0], strict=True)
    return jax.lax.map(member, [x if flag else None for x, flag in pairs])


def _lower(ctx: Any, *inputs: Any, always: bool, **params: Any) -> Any:
    platforms, alone, _ = lowering_target(ctx)
    run = functools.partial(_run, always=always or (platforms == ("cpu",) and alone))
    return mlir.lower_fun(run, multiple_results=True)(ctx, *inputs, **params)


def _abstract(*inputs: Any, jaxpr: Any, levels: tuple, **params: Any) -> tuple[list, Any]:
    if levels:
        run = functools.partial(_run, jaxpr=jaxpr, levels=levels, **params)
        jaxpr = jax.make_jaxpr(run)(*inputs).jaxpr
    return [v.aval for v in jaxpr.outvars], jaxpr.effects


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
