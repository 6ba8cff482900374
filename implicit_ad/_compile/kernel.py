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
from jaxtyping import Array

from .jaxprs import calling, rewrite
from .trees import replace
from .unstable import Jaxpr, jaxprs_in_params, set_xla_metadata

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
    closed_call cond custom_jvp_call custom_linear_solve implicit_ad_call jit scan
    unvmap_any unvmap_max while
"""
_REDUCTIONS = """
    argmax cumprod reduce reduce_and reduce_max reduce_min reduce_or reduce_sum
"""
KNOWN = frozenset((_ELEMENTWISE + _MOVES + _CALLS + _REDUCTIONS).split())
# From 4,096 entries, a reduction is handed to a library.
_MAX_REDUCTION = 4095
# A matrix product with more terms is better left to the library.
_MAX_TERMS = 512


def has_kernels() -> bool:
    return jaxlib.version.__version__ == "0.10.2"


def fits_one_kernel(jaxpr: Jaxpr) -> bool:
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        own_schedule = (
            "schedule" in eqn.params and eqn.params["schedule"].name != "INLINE"
        )
        if name not in KNOWN or own_schedule or eqn.params.get("levels"):
            return False
        if name in _REDUCTIONS.split() and eqn.invars[0].aval.size > _MAX_REDUCTION:  # type: ignore[attr-defined]
            return False
        if not all(map(fits_one_kernel, jaxprs_in_params(eqn.params))):
            return False
    keys = any(jnp.issubdtype(v.aval.dtype, jax.dtypes.extended) for v in jaxpr.invars)  # type: ignore[attr-defined]
    return not (keys or jaxpr.effects)


def as_kernel(fn: Callable[..., list], results: Sequence) -> Callable[..., list]:
    """`fn`, which fits one kernel and has these `results`, for a lowering rule."""

    def run(*inputs: Array) -> list:
        filled = [i for i, x in enumerate(inputs) if x.size]
        blank = [None if x.size else np.zeros(x.shape, x.dtype) for x in inputs]

        @jax.jit
        def call(*xs: Any) -> list:
            # XLA aborts on a kernel with an argument that it has optimised away. So each
            # output hangs on a test that reads them all, and that it cannot see is false.
            entries = [jnp.real(x.ravel()[0]).astype(jnp.float32) for x in xs]
            total = sum(entries[1:], entries[0])
            return jax.lax.cond(
                total + 1 < total,
                lambda: [jnp.zeros(x.shape, x.dtype) for x in results],
                lambda: fn(*replace(blank, filled, xs)),
            )

        # Nor may it fold a constant argument into the call.
        outputs = call(*(jax.lax.optimization_barrier(inputs[i]) for i in filled))
        set_xla_metadata(outputs[0], xla_cpu_small_call="true", inlineable="false")
        return outputs

    return run


def without_small_products(jaxpr: Jaxpr) -> Jaxpr:
    """A kernel cannot call the library that XLA hands matrix products to."""
    return rewrite(jaxpr, _write_out_if_small)


def _write_out_if_small(eqn: Any) -> Any:
    if eqn.primitive.name != "dot_general":
        return eqn
    (contracted, _), _ = numbers = eqn.params["dimension_numbers"]
    left, out = eqn.invars[0].aval, eqn.outvars[0].aval
    if out.size * math.prod(left.shape[axis] for axis in contracted) > _MAX_TERMS:
        return eqn
    return calling(eqn, lambda xs: [_written_out(xs[0], xs[1], numbers, out)])


def _written_out(a: Array, b: Array, numbers: tuple, out: Any) -> Array:
    def as_matrices(x: Array, contracted: Sequence[int], batch: Sequence[int]) -> Array:
        free = [axis for axis in range(x.ndim) if axis not in (*contracted, *batch)]
        shape = [
            math.prod(x.shape[i] for i in axes) for axes in (batch, free, contracted)
        ]
        return x.transpose(*batch, *free, *contracted).reshape(shape).astype(out.dtype)

    a, b = map(as_matrices, (a, b), *numbers)
    return (a[:, :, None] * b[:, None]).sum(axis=-1, dtype=out.dtype).reshape(out.shape)
