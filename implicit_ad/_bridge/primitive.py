"""The JAX primitive that calls a foreign function.

Every operand has `depth` leading batch axes, each of the batch's size or of size 1.
Keeping the batch outside of the function lets the transpose rule see a derivative for
what it is, and answer with the opposite mode and not with a higher order.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._compile.callback import direct_callback
from .._compile.errors import hold
from .._compile.trees import replace
from .._compile.unstable import (
    Primitive,
    ShapedArray,
    ad,
    batching,
    eval_context,
    mlir,
    varying_axes,
    with_varying_axes,
)
from .foreign import Foreign
from .nesting import running
from .program import conjugate

foreign_p = Primitive("foreign")
foreign_p.multiple_results = True


def _evaluate(*arrays: Any, function: Foreign, depth: int) -> list[jax.Array]:
    with eval_context():
        return [jnp.array(y) for y in function(arrays, depth)]


def _abstract(*avals: Any, function: Foreign, depth: int) -> list[ShapedArray]:
    batch = np.broadcast_shapes(*[aval.shape[:depth] for aval in avals])
    results = [ShapedArray(batch + spec.shape, spec.dtype) for spec in function.out_specs]
    # Under `shard_map`, each device makes its own call.
    axes = frozenset().union(*map(varying_axes, avals))
    return [with_varying_axes(y, axes) for y in results] if axes else results


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, function: Foreign, depth: int
) -> tuple[list[Any], list[Any]]:
    outputs = foreign_p.bind(*primals, function=function, depth=depth)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]
    wrt = tuple(
        i
        for i, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and function.specs[i].inexact
    )
    used = tuple(i for i, spec in enumerate(function.out_specs) if spec.inexact)
    if not wrt or not used:
        return outputs, zeros
    jvp = function.derive("jvp", wrt, used)
    pushed = foreign_p.bind(
        *primals, *[tangents[i] for i in wrt], function=jvp, depth=depth
    )
    return outputs, replace(zeros, used, pushed)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, function: Foreign, depth: int
) -> list[Any]:
    n, parent = function.n_primals, function.parent
    unknown = tuple(i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    if parent is None or unknown[0] < n:
        raise NotImplementedError(
            f"JAX cannot tell that a {function.framework.name} function is linear, so "
            "cannot transpose it. Use jax.vjp."
        )
    given = [i for i, ct in enumerate(cotangents) if type(ct) is not ad.Zero]
    result: list[Any] = [None] * len(operands)
    if not given:
        return result
    takes, gives = [i - n for i in unknown], given
    if function.mode == "vjp":
        takes, gives = gives, takes
    transposed = parent.derive(
        "vjp" if function.mode == "jvp" else "jvp",
        tuple(function.wrt[i] for i in takes),
        tuple(function.used[i] for i in gives),
    )
    pulled = foreign_p.bind(
        *operands[:n],
        *conjugate([cotangents[i] for i in given]),
        function=transposed,
        depth=depth,
    )
    for i, ct in zip(unknown, conjugate(pulled), strict=True):
        shared = [axis for axis in range(depth) if operands[i].aval.shape[axis] == 1]
        result[i] = jnp.sum(ct, shared, keepdims=True)
    return result


def _batch(
    operands: Sequence[Any], axes: Sequence[Any], *, function: Foreign, depth: int
) -> tuple[list[Any], list[int]]:
    moved = [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    outputs = foreign_p.bind(*moved, function=function, depth=depth + 1)
    return outputs, [0] * len(outputs)


def _lower(ctx: Any, *operands: Any, function: Foreign, depth: int) -> Any:
    client = ctx.module_context.get_backend()

    def callback(*arrays: np.ndarray) -> list[np.ndarray]:
        outer, running.client = running.client, client
        try:
            return function(arrays, depth)
        except BaseException as error:
            raise hold(error) from None
        finally:
            running.client = outer

    staged = lambda *arrays: direct_callback(callback, ctx.avals_out, *arrays)
    return mlir.lower_fun(staged, multiple_results=True)(ctx, *operands)


foreign_p.def_impl(_evaluate)
foreign_p.def_abstract_eval(_abstract)
ad.primitive_jvps[foreign_p] = _jvp
ad.primitive_transposes[foreign_p] = _transpose
batching.primitive_batchers[foreign_p] = _batch
# On TPU each callback needs a channel of its own, which a cached lowering would share.
mlir.register_lowering(foreign_p, _lower, cacheable=False)
