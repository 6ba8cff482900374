"""Compiling a loop over small arrays as one CPU kernel.

XLA's CPU backend compiles each fusion separately and dispatches it at run time, which
for a few unknowns costs several times the arithmetic. jaxlib 0.10.2 can compile a whole
call as one function, but does so only for the tiniest loops, and fails if asked to for an
operation that needs its runtime. So we ask just for programs made of operations known to
work. Later releases do this unasked.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
from jaxtyping import Array, PyTree

from .rewriting import rewrite
from .tracing import trace
from .trees import replace
from .unstable import (
    Jaxpr,
    Primitive,
    batching,
    eval_jaxpr,
    jaxprs_in_params,
    lowering_target,
    mlir,
    set_xla_metadata,
)

_ELEMENTWISE = """
    abs add add_any and atan2 clamp clz complex conj convert_element_type cos div eq exp
    expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max min mul ne
    neg not or pow real rem rsqrt select_n shift_left shift_right_logical sign sin sqrt
    square sub tanh xor
"""
_MOVES = """
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather iota pad
    reshape rev slice split squeeze stack stop_gradient transpose unstack
"""
_CALLS = """
    closed_call cond custom_jvp_call custom_linear_solve implicit_ad_sealed jit scan
    unvmap_any unvmap_max while implicit_ad_product
"""
_REDUCTIONS = """
    argmax cumprod reduce_and reduce_max reduce_min reduce_or reduce_sum
"""
KNOWN = frozenset((_ELEMENTWISE + _MOVES + _CALLS + _REDUCTIONS).split())
# From 4,096 entries, a reduction is handed to a library.
_MAX_REDUCTION = 4095
# A matrix product with more terms is better left to the library.
_MAX_TERMS = 512


def has_kernels() -> bool:
    return jaxlib.version.__version__ == "0.10.2"


def one_kernel(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, as one kernel where that is safe. It must never be differentiated."""
    if not has_kernels():
        return fn()
    traced = trace(lambda _: fn(), None)
    outputs = _kernel_p.bind(*traced.consts, jaxpr=traced.program.jaxpr)
    return jax.tree.unflatten(jax.tree.structure(traced.program.shape), outputs)


def fits_one_kernel(jaxpr: Jaxpr) -> bool:
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name not in KNOWN or eqn.params.get("vmaps"):
            return False
        if name in _REDUCTIONS.split() and eqn.invars[0].aval.size > _MAX_REDUCTION:  # type: ignore[attr-defined]
            return False
        if not all(map(fits_one_kernel, jaxprs_in_params(eqn.params))):
            return False
    keys = any(jnp.issubdtype(v.aval.dtype, jax.dtypes.extended) for v in jaxpr.invars)  # type: ignore[attr-defined]
    return not (keys or jaxpr.effects)


def _run(*inputs: Any, jaxpr: Jaxpr) -> list:
    return eval_jaxpr(jaxpr, (), *inputs)


def _run_as_kernel(*inputs: Any, jaxpr: Jaxpr) -> list:
    filled = [i for i, x in enumerate(inputs) if x.size]
    blank = [None if x.size else np.zeros(x.shape, x.dtype) for x in inputs]

    @jax.jit
    def call(*xs: Any) -> list:
        # XLA aborts on a kernel with an argument that it has optimised away. So every
        # output hangs on a test that reads them all, and that it cannot see is false.
        entries = [jnp.real(x.ravel()[0]).astype(jnp.float32) for x in xs]
        total = sum(entries[1:], entries[0])
        return jax.lax.cond(
            total + 1 < total,
            lambda: [jnp.zeros(v.aval.shape, v.aval.dtype) for v in jaxpr.outvars],  # type: ignore[attr-defined]
            lambda: _run(*replace(blank, filled, xs), jaxpr=jaxpr),
        )

    # Nor may it fold a constant argument into the call.
    outputs = call(*(jax.lax.optimization_barrier(inputs[i]) for i in filled))
    set_xla_metadata(outputs[0], xla_cpu_small_call="true", inlineable="false")
    return outputs


def _lower(ctx: Any, *inputs: Any, jaxpr: Jaxpr) -> Any:
    platforms, alone, for_export = lowering_target(ctx)
    here = platforms == ("cpu",) and alone and not for_export
    reads = any(aval.size for aval in ctx.avals_in)
    run = _run_as_kernel if here and reads and fits_one_kernel(jaxpr) else _run
    return mlir.lower_fun(run, multiple_results=True)(ctx, *inputs, jaxpr=jaxpr)


def _batch(inputs: Sequence, axes: Sequence, *, jaxpr: Jaxpr) -> tuple[list, list]:
    # A batch fills each kernel with enough work.
    outputs = jax.vmap(lambda *xs: _run(*xs, jaxpr=jaxpr), tuple(axes))(*inputs)
    return outputs, [0] * len(outputs)


_kernel_p = Primitive("implicit_ad_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_run)
_kernel_p.def_effectful_abstract_eval(
    lambda *_, jaxpr: ([v.aval for v in jaxpr.outvars], jaxpr.effects)
)
mlir.register_lowering(_kernel_p, _lower)
batching.primitive_batchers[_kernel_p] = _batch


def without_small_products(jaxpr: Jaxpr) -> Jaxpr:
    """A kernel cannot call the library that XLA hands matrix products to."""
    return rewrite(jaxpr, _mark_small_product)


def _mark_small_product(eqn: Any) -> Any:
    if eqn.primitive.name != "dot_general":
        return eqn
    (contracted, _), _ = numbers = eqn.params["dimension_numbers"]
    left, out = eqn.invars[0].aval, eqn.outvars[0].aval
    if out.size * math.prod(left.shape[axis] for axis in contracted) > _MAX_TERMS:
        return eqn
    return eqn.replace(primitive=_product_p, params={"numbers": numbers, "out": out})


def _written_out(a: Array, b: Array, *, numbers: tuple, out: Any) -> Array:
    def as_matrices(x: Array, contracted: Sequence[int], batch: Sequence[int]) -> Array:
        free = [axis for axis in range(x.ndim) if axis not in (*contracted, *batch)]
        shape = [
            math.prod(x.shape[i] for i in axes) for axes in (batch, free, contracted)
        ]
        return x.transpose(*batch, *free, *contracted).reshape(shape).astype(out.dtype)

    a, b = map(as_matrices, (a, b), *numbers)
    return (a[:, :, None] * b[:, None]).sum(axis=-1, dtype=out.dtype).reshape(out.shape)


_product_p = Primitive("implicit_ad_product")
_product_p.def_abstract_eval(lambda a, b, numbers, out: out)
mlir.register_lowering(_product_p, mlir.lower_fun(_written_out, multiple_results=False))
