"""Keeping a custom rule intact under `lax.scan` and `vmap`.

When JAX 0.10 differentiates a scan in reverse, it inlines the custom_jvp calls in it, so
the next derivative silently ignores their rules. And when it batches a call that is
staged, it fails if the rule's output is batched where the function's is not. It does
neither to a primitive.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from .tracing import is_staging, trace
from .trees import is_inexact, partial_jvp, replace
from .unstable import Jaxpr, Primitive, ad, batching, eval_jaxpr, mlir


def sealed(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, as one equation of whatever program is being traced."""
    if not is_staging():
        return fn()  # There is no program, and `fn` may need concrete values.
    traced = trace(lambda _: fn(), None)
    jaxpr = traced.program.jaxpr
    outputs = _sealed_p.bind(*traced.consts, jaxpr=jaxpr, vmaps=())
    return jax.tree.unflatten(jax.tree.structure(traced.program.shape), outputs)


def _mapped(fn: Callable, vmaps: tuple, copies: int = 1) -> Callable:
    """`fn` of `copies` lists of inputs, under `vmaps`: their axes, innermost first."""
    for axes in vmaps:
        fn = jax.vmap(fn, (list(axes),) * copies)
    return fn


def _run(*inputs: Any, jaxpr: Jaxpr, vmaps: tuple) -> list:
    return _mapped(lambda xs: eval_jaxpr(jaxpr, (), *xs), vmaps)(list(inputs))


def _abstract(*inputs: Any, jaxpr: Jaxpr, vmaps: tuple) -> tuple[list, Any]:
    if vmaps:
        run = functools.partial(_run, jaxpr=jaxpr, vmaps=vmaps)
        jaxpr = jax.make_jaxpr(run)(*inputs).jaxpr
    return [v.aval for v in jaxpr.outvars], jaxpr.effects


def _jvp(primals: Sequence, tangents: Sequence, *, jaxpr: Jaxpr, vmaps: tuple) -> tuple:
    def push(primals: list, tangents: list) -> tuple[list, list]:
        outputs, dots = partial_jvp(
            lambda xs: eval_jaxpr(jaxpr, (), *xs), primals, tangents
        )
        return outputs, [dot if is_inexact(dot) else None for dot in dots]

    moving = [
        t if is_inexact(t) and not isinstance(t, ad.Zero) else None for t in tangents
    ]
    outputs, dots = _mapped(push, vmaps, copies=2)(list(primals), moving)
    zero = lambda x: ad.Zero(jax.typeof(x).to_tangent_aval())
    pairs = zip(outputs, dots, strict=True)
    return outputs, [zero(x) if dot is None else dot for x, dot in pairs]


def _transpose(cotangents: Sequence, *inputs: Any, **params: Any) -> list:
    linear = [i for i, x in enumerate(inputs) if ad.is_undefined_primal(x)]
    run = lambda *xs: _run(*replace(inputs, linear, xs), **params)
    pull = jax.linear_transpose(run, *(inputs[i].aval for i in linear))
    pulled = pull([ad.instantiate_zeros(c) for c in cotangents])
    return replace([None] * len(inputs), linear, pulled)


def _batch(inputs: Sequence, axes: Sequence, *, jaxpr: Jaxpr, vmaps: tuple) -> tuple:
    outputs = _sealed_p.bind(*inputs, jaxpr=jaxpr, vmaps=(*vmaps, tuple(axes)))
    return outputs, [0] * len(outputs)


_sealed_p = Primitive("implicit_ad_sealed")
_sealed_p.multiple_results = True
_sealed_p.def_impl(_run)
_sealed_p.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_sealed_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_sealed_p] = _jvp
ad.primitive_transposes[_sealed_p] = _transpose
batching.primitive_batchers[_sealed_p] = _batch
