"""Keeping a custom rule alive inside `lax.scan`.

When JAX 0.10 differentiates a scan in reverse, it inlines the custom_jvp calls in it, so
the next derivative silently ignores their rules. It leaves a primitive alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from .tracing import trace
from .trees import is_inexact, is_tracer, partial_jvp, replace
from .unstable import Jaxpr, Primitive, ad, batching, eval_jaxpr, mlir


def sealed(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, as one equation of whatever program is being traced."""
    if not is_tracer(jax.lax.neg(np.float32(0))):
        return fn()  # There is no program, and `fn` may need concrete values.
    traced = trace(lambda _: fn(), None)
    outputs = _sealed_p.bind(*traced.consts, jaxpr=traced.program.jaxpr)
    return jax.tree.unflatten(jax.tree.structure(traced.program.shape), outputs)


def _run(*inputs: Any, jaxpr: Jaxpr) -> list:
    return eval_jaxpr(jaxpr, (), *inputs)


def _jvp(primals: Sequence, tangents: Sequence, *, jaxpr: Jaxpr) -> tuple[list, list]:
    moving = [
        t if is_inexact(t) and not isinstance(t, ad.Zero) else None for t in tangents
    ]
    outputs, dots = partial_jvp(lambda xs: _run(*xs, jaxpr=jaxpr), primals, moving)
    zero = lambda x: ad.Zero(jax.typeof(x).to_tangent_aval())
    pairs = zip(outputs, dots, strict=True)
    return outputs, [dot if is_inexact(x) else zero(x) for x, dot in pairs]


def _transpose(cotangents: Sequence, *inputs: Any, jaxpr: Jaxpr) -> list:
    linear = [i for i, x in enumerate(inputs) if ad.is_undefined_primal(x)]
    run = lambda *xs: _run(*replace(inputs, linear, xs), jaxpr=jaxpr)
    pull = jax.linear_transpose(run, *(inputs[i].aval for i in linear))
    pulled = pull([ad.instantiate_zeros(c) for c in cotangents])
    return replace([None] * len(inputs), linear, pulled)


def _batch(inputs: Sequence, axes: Sequence, *, jaxpr: Jaxpr) -> tuple[list, list]:
    run = jax.vmap(functools.partial(_run, jaxpr=jaxpr), tuple(axes))
    outputs = sealed(lambda: run(*inputs))
    return outputs, [0] * len(outputs)


_sealed_p = Primitive("implicit_ad_sealed")
_sealed_p.multiple_results = True
_sealed_p.def_impl(_run)
_sealed_p.def_effectful_abstract_eval(
    lambda *_, jaxpr: ([v.aval for v in jaxpr.outvars], jaxpr.effects)
)
mlir.register_lowering(_sealed_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_sealed_p] = _jvp
ad.primitive_transposes[_sealed_p] = _transpose
batching.primitive_batchers[_sealed_p] = _batch
