"""Compiling a loop over small arrays as one CPU kernel.

XLA's CPU backend compiles each fusion separately and dispatches it at run time, which
for a few unknowns costs several times the arithmetic. jaxlib 0.10.2 can compile a whole
call as one function, but does so only for the tiniest loops, and fails if asked to for an
operation that needs its runtime. So we ask just for programs made of operations known to
work. In any other program each stretch of such operations on small arrays is a kernel,
which compiles in half the time. From 0.12.2 on, XLA makes kernels of short loops unasked,
and of any other call if asked, unless it has large operations that could run at once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
from jaxtyping import Array

from .jaxprs import calling, equations, rewrite, with_code
from .trees import replace
from .unstable import Jaxpr, Literal, eval_jaxpr, set_xla_metadata, with_inputs

OLD_KERNELS = jaxlib.version.__version_info__ == (0, 10, 2)
_NEW_KERNELS = jaxlib.version.__version_info__ >= (0, 12, 2)
HAS_KERNELS = bool(set_xla_metadata) and (OLD_KERNELS or _NEW_KERNELS)
_ELEMENTWISE = """
    abs acos add add_any and asin asinh atan atan2 ceil clamp clz complex conj
    convert_element_type copy cos cosh div eq erf erfc exp exp2 expm1 floor ge gt imag
    integer_pow is_finite le le_to log log1p logistic lt lt_to max min mul ne neg not or
    pow real rem round rsqrt select_n shift_left shift_right_logical sign sin sinh sqrt
    square sub tan tanh xor
"""
_MOVES = """
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice empty2 gather iota
    optimization_barrier pad reshape rev slice split squeeze stack stop_gradient tile
    transpose unstack
"""
_CALLS = """
    closed_call cond custom_jvp_call custom_linear_solve custom_vmap_call
    implicit_ad_call implicit_ad_formulas implicit_ad_shared_max jit scan unvmap_any
    unvmap_max while
"""
_REDUCTIONS = """
    argmax argmin cumprod cumsum reduce reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum
"""
# The new XLA declines what it cannot make a kernel of, so asking is safe.
_NEW = "" if OLD_KERNELS else "call_hi_primitive log2 one_minus_square"
KNOWN = frozenset((_ELEMENTWISE + _MOVES + _CALLS + _REDUCTIONS + _NEW).split())
_ENTERED = "closed_call", "cond", "jit", "scan", "while"
# A shorter stretch compiles faster than the guard around a kernel.
_MIN_OPERATIONS = 100
# From 4,096 entries, a reduction is handed to a library.
_MAX_REDUCTION = 4095
# A matrix product with more terms is better left to the library.
_MAX_TERMS = 512
# By the types of a product's operands and result.
_ALGORITHMS = {
    ("float32",) * 3: jax.lax.DotAlgorithmPreset.F32_F32_F32,
    ("float64",) * 3: jax.lax.DotAlgorithmPreset.F64_F64_F64,
}


def fits_one_kernel(jaxpr: Jaxpr) -> bool:
    return all(_fits(eqn, math.inf) for eqn in equations(jaxpr))


def _fits(eqn: Any, max_size: float) -> bool:
    name, schedule = eqn.primitive.name, eqn.params.get("schedule")
    if name not in KNOWN or eqn.effects or eqn.params.get("levels"):
        return False
    if schedule is not None and schedule.name.startswith("IN_TURN"):
        return False
    limit = _MAX_REDUCTION if name in _REDUCTIONS.split() else max_size
    for aval in (v.aval for v in (*eqn.invars, *eqn.outvars)):
        if aval.size > limit or jnp.issubdtype(aval.dtype, jax.dtypes.extended):
            return False
    return True


def in_one_kernel(jaxpr: Any, consts: list) -> Callable[[list], list]:
    """Its function, for a lowering rule, in as few kernels as it allows."""
    kernels = HAS_KERNELS and any(v.aval.size for v in jaxpr.invars)
    if kernels and fits_one_kernel(jaxpr):
        whole = functools.partial(eval_jaxpr, jaxpr, consts)
        return lambda inputs: as_kernel(whole, [v.aval for v in jaxpr.outvars])(*inputs)
    jaxpr = in_kernels(jaxpr) if kernels and OLD_KERNELS else jaxpr
    return lambda inputs: eval_jaxpr(jaxpr, consts, *inputs)


def in_kernels(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, where each long stretch that fits one kernel is one."""
    enter = lambda e: with_code(e, in_kernels) if e.primitive.name in _ENTERED else e
    eqns, read = list[Any](), {id(v) for v in jaxpr.outvars}
    for i, stage in sorted(_stages(jaxpr).items(), reverse=True):
        eqns[:0] = map(enter, stage) if i % 2 else _as_one_equation(jaxpr, stage, read)
        read |= {id(v) for eqn in stage for v in eqn.invars}
    return jaxpr.replace(eqns=eqns)


def _stages(jaxpr: Jaxpr) -> dict[int, list]:
    """Even stages fit a kernel, and odd ones do not. Each equation comes early."""
    stages, made, flags = dict[int, list](), dict[Any, int](), set[int]()
    for eqn in jaxpr.eqns:
        # XLA drops the selection of `when` only if it sees both of its flags.
        name, seen = eqn.primitive.name, any(id(v) in flags for v in eqn.invars)
        if name == "unvmap_any" or (seen and name == "eq"):
            flags.add(id(eqn.outvars[0]))
        parts = (eqn, *equations(list(eqn.params.values())))
        small = all(_fits(part, _MAX_REDUCTION) for part in parts)
        outside = seen or name == "unvmap_any" or not small
        order = ["effects"] if eqn.effects else []
        stage = max((made.get(v, 0) for v in (*map(id, eqn.invars), *order)), default=0)
        stage += stage % 2 != outside
        made.update(dict.fromkeys((*map(id, eqn.outvars), *order), stage))
        stages.setdefault(stage, []).append(eqn)
    return stages


def _as_one_equation(jaxpr: Jaxpr, eqns: list, wanted: set[int]) -> list:
    made = {id(v): v for eqn in eqns for v in eqn.outvars}
    read = {id(v): v for eqn in eqns for v in eqn.invars if not isinstance(v, Literal)}
    inputs = [v for key, v in read.items() if key not in made]
    outputs = [v for key, v in made.items() if key in wanted]
    body = with_inputs(jaxpr, inputs, eqns, outputs)
    short = len(equations(body)) < _MIN_OPERATIONS
    if short or not (outputs and any(v.aval.size for v in inputs)):
        return eqns
    run = as_kernel(lambda *xs: eval_jaxpr(body, (), *xs), [v.aval for v in outputs])
    return [calling(eqns[0].replace(invars=inputs, outvars=outputs), lambda xs: run(*xs))]


def as_kernel(fn: Callable[..., list], results: Sequence) -> Callable[..., list]:
    """`fn`, which fits one kernel and has these `results`, for a lowering rule."""

    def marked(outputs: list) -> list:
        set_xla_metadata(outputs[0], xla_cpu_small_call="true", inlineable="false")
        return outputs

    if not OLD_KERNELS:
        return lambda *inputs: marked(jax.jit(fn)(*inputs))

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
        return marked(call(*(jax.lax.optimization_barrier(inputs[i]) for i in filled)))

    return run


def unfusing(arrays: Sequence[Array]) -> tuple[list[Array], Callable[[Array], Array]]:
    """`arrays`, and a function for what is made from them. XLA computes each of those
    once, where it would compute it again for each of its readers."""
    if not OLD_KERNELS:
        return jax.lax.optimization_barrier(list(arrays)), jax.lax.optimization_barrier
    # This release fuses across a barrier, but it repeats no division. LLVM drops that if
    # it sees the one, which the arrays keep from being moved out of a loop.
    arrays, one = jax.lax.optimization_barrier((arrays, np.ones((), arrays[0].dtype)))
    keep = lambda x: jax.lax.div(x, one)
    return list(map(keep, arrays)), keep


def without_runtime(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, with other operations, where it can, for those that no kernel makes."""
    return rewrite(jaxpr, lambda eqn: _REPLACED.get(eqn.primitive.name, lambda e: e)(eqn))


def _update_if_one_window(eqn: Any) -> Any:
    """`vmap` makes a scatter of every update, also if the members share its place."""
    (operand, where, update), layout = eqn.invars, eqn.params["dimension_numbers"]
    if where.aval.ndim > 1 or not operand.aval.size:
        return eqn
    shape, sizes = operand.aval.shape, iter(update.aval.shape)
    single = layout.inserted_window_dims
    window = [1 if axis in single else next(sizes) for axis in range(len(shape))]

    def run(inputs: list) -> list:
        x, where, new = inputs[0], inputs[1], inputs[2].reshape(window)
        axes, zero = layout.scatter_dims_to_operand_dims, np.zeros((), where.dtype)
        start = replace([zero] * x.ndim, axes, jnp.unstack(where))
        old = jax.lax.dynamic_slice(x, start, window, allow_negative_indices=False)
        new = old + new if eqn.primitive.name == "scatter-add" else new
        if eqn.params["mode"].name == "FILL_OR_DROP":
            last = np.array([shape[i] - window[i] for i in axes], where.dtype)
            new = jnp.where(((where >= 0) & (where <= last)).all(), new, old)
        return [jax.lax.dynamic_update_slice(x, new, start, allow_negative_indices=False)]

    return calling(eqn, run)


def _write_out_if_small(eqn: Any) -> Any:
    """XLA hands a matrix product to a library."""
    (contracted, _), _ = numbers = eqn.params["dimension_numbers"]
    left, out = eqn.invars[0].aval, eqn.outvars[0].aval
    if out.size * math.prod(left.shape[axis] for axis in contracted) > _MAX_TERMS:
        return _for_the_library(eqn)
    return calling(eqn, lambda xs: [_written_out(xs[0], xs[1], numbers, out)])


def _for_the_library(eqn: Any) -> Any:
    """The new XLA makes a loop, ten times slower, of a product with a vector at the
    highest precision. It does not if that precision is named as an algorithm."""
    types = tuple(v.aval.dtype.name for v in (*eqn.invars, *eqn.outvars))
    full = eqn.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2
    if not (_NEW_KERNELS and full and types in _ALGORITHMS):
        return eqn
    return eqn.replace(params=eqn.params | {"precision": _ALGORITHMS[types]})


def _written_out(a: Array, b: Array, numbers: tuple, out: Any) -> Array:
    def as_matrices(x: Array, contracted: Sequence[int], batch: Sequence[int]) -> Array:
        free = [axis for axis in range(x.ndim) if axis not in (*contracted, *batch)]
        shape = [math.prod(x.shape[i] for i in a) for a in (batch, free, contracted)]
        return x.transpose(*batch, *free, *contracted).reshape(shape).astype(out.dtype)

    a, b = map(as_matrices, (a, b), *numbers)
    return (a[:, :, None] * b[:, None]).sum(axis=-1, dtype=out.dtype).reshape(out.shape)


_REPLACED = {
    "dot_general": _write_out_if_small,
    **dict.fromkeys(("scatter", "scatter-add"), _update_if_one_window),
}
