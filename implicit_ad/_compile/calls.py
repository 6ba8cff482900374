"""Calls that stay whole until they are lowered, when their batch and device are known.

They serve three ends. When JAX 0.10 differentiates a scan in reverse it inlines the
custom_jvp calls in it, so the next derivative ignores their rules, and it cannot batch a
rule whose output is batched where its function's is not; it does neither to a primitive.
jaxlib splits a large batch of LAPACK calls over its thread pool and blocks a thread while
it waits, so as many such calls at once as there are cores never return. And on a CPU a
tiny solve is quicker as one kernel than as many passes over a batch.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from .context import spanned
from .kernel import as_kernel, fits_one_kernel, has_kernels, without_small_products
from .tracing import Traced, is_staging, trace
from .trees import is_inexact, partial_jvp, replace
from .unstable import Primitive, ad, batching, eval_jaxpr, lowering_target, mlir

# A shorter batch gains too little from a kernel.
_MIN_KERNEL_BATCH = 64


class Schedule(enum.Enum):
    """How a call is compiled. Where it cannot be so, it is inlined."""

    INLINE = enum.auto()
    IN_TURN = enum.auto()
    IN_TURN_ON_ONE_CPU = enum.auto()
    KERNEL_IF_ALONE = enum.auto()
    KERNEL = enum.auto()


def sealed(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, as one equation of whatever program is being traced."""
    if not is_staging():
        return fn()  # There is no program, and `fn` may need concrete values.
    return _call(trace(lambda _: fn(), None), (), Schedule.INLINE)


def in_turn(
    fn: Callable, matrix: PyTree, *others: Array, everywhere: bool = False
) -> PyTree:
    """`fn(matrix, *others)`, in a loop over any batch axis that `matrix` has.

    An axis that only `others` have is mapped as usual, so that one factorisation serves
    many right-hand sides. The loop is for one CPU, unless it is for `everywhere`.
    """
    schedule = Schedule.IN_TURN if everywhere else Schedule.IN_TURN_ON_ONE_CPU
    return _call(trace(fn, matrix, *others), others, schedule)


def one_kernel(fn: Callable[[], PyTree], *, tiny: bool = False) -> PyTree:
    """`fn()`, as one kernel where that is safe. If it is `tiny`, so is a large batch."""
    if not has_kernels():
        return fn()
    tiny = tiny and spanned.value is None
    schedule = Schedule.KERNEL if tiny else Schedule.KERNEL_IF_ALONE
    return _call(trace(lambda _: fn(), None), (), schedule)


def _call(traced: Traced, others: tuple, schedule: Schedule) -> PyTree:
    program = traced.program
    settings = {"jaxpr": program.jaxpr, "own": len(traced.consts), "schedule": schedule}
    outputs = _call_p.bind(*traced.consts, *others, levels=(), **settings)
    arrays = jax.tree.unflatten(jax.tree.structure(program.shape), outputs)
    return eqx.combine(arrays, program.rest)


def _mapped(fn: Callable, levels: tuple, copies: int = 1) -> Callable:
    """`fn` of `copies` lists of inputs, under `vmap`.

    `levels` says which inputs have each batch axis, outermost first. Those axes lead.
    """
    for level in reversed(levels):
        fn = jax.vmap(fn, ([0 if flag else None for flag in level],) * copies)
    return fn


def _looped(fn: Callable, levels: tuple, own: int) -> Callable:
    """The same, with a loop for each axis that one of the first `own` inputs has."""
    if not levels:
        return fn
    level, inner = levels[0], _looped(fn, levels[1:], own)
    if not any(level[:own]):
        return _mapped(inner, (level,))
    batched = [i for i, flag in enumerate(level) if flag]
    return lambda xs: jax.lax.map(
        lambda member: inner(replace(xs, batched, member)), [xs[i] for i in batched]
    )


def _body(jaxpr: Any) -> Callable[[list], list]:
    return lambda inputs: eval_jaxpr(jaxpr, (), *inputs)


def _run(*inputs: Any, jaxpr: Any, own: int, levels: tuple, schedule: Schedule) -> list:
    if schedule is Schedule.IN_TURN:
        return _looped(_body(jaxpr), levels, own)(list(inputs))
    return _mapped(_body(jaxpr), levels)(list(inputs))


def _lower(ctx: Any, *inputs: Any, jaxpr: Any, schedule: Schedule, **params: Any) -> Any:
    platforms, alone, exported = lowering_target(ctx)
    one_cpu, levels = platforms == ("cpu",) and alone, params["levels"]
    kernel = False
    if schedule is Schedule.IN_TURN_ON_ONE_CPU and one_cpu:
        schedule = Schedule.IN_TURN
    # An exported batch may have a symbolic size, which cannot be compared.
    elif schedule is Schedule.KERNEL and one_cpu and not exported:
        members = math.prod(ctx.avals_out[0].shape[: len(levels)])
        if not levels or members >= _MIN_KERNEL_BATCH:
            written_out = without_small_products(jaxpr)
            if kernel := fits_one_kernel(written_out):
                jaxpr, schedule = written_out, Schedule.IN_TURN
    elif schedule is Schedule.KERNEL_IF_ALONE and one_cpu and not exported:
        kernel = not levels and fits_one_kernel(jaxpr)
    run = functools.partial(_run, jaxpr=jaxpr, schedule=schedule, **params)
    if kernel and any(aval.size for aval in ctx.avals_in):
        run = as_kernel(run, ctx.avals_out)  # type: ignore[assignment]
    return mlir.lower_fun(run, multiple_results=True)(ctx, *inputs)


def _abstract(*inputs: Any, jaxpr: Any, levels: tuple, **_: Any) -> tuple[list, Any]:
    if levels and not all(x.sharding.mesh.empty for x in inputs):
        # On a mesh, only JAX knows the types of a batch's results.
        jaxpr, levels = jax.make_jaxpr(_mapped(_body(jaxpr), levels))([*inputs]).jaxpr, ()
    sizes, depths = [], [0] * len(inputs)
    for level in levels:
        first = level.index(True)
        sizes.append(inputs[first].shape[depths[first]])
        depths = [depth + flag for depth, flag in zip(depths, level, strict=True)]
    whole = lambda x: x.sharding.update(spec=(*[None] * len(sizes), *x.sharding.spec))
    batch = lambda x: x.update(shape=(*sizes, *x.shape), sharding=whole(x))
    return [batch(v.aval) for v in jaxpr.outvars], jaxpr.effects


def _batch(inputs: Sequence, axes: Sequence, *, levels: tuple, **params: Any) -> tuple:
    pairs = zip(inputs, axes, strict=True)
    leading = [
        x if axis is None else batching.bdim_at_front(x, axis, 1) for x, axis in pairs
    ]
    level = tuple(axis is not None for axis in axes)
    outputs = _call_p.bind(*leading, levels=(level, *levels), **params)
    return outputs, [0] * len(outputs)


def _jvp(primals: Sequence, tangents: Sequence, **params: Any) -> tuple:
    def push(primals: list, tangents: list) -> tuple[list, list]:
        outputs, dots = partial_jvp(_body(params["jaxpr"]), primals, tangents)
        return outputs, [dot if is_inexact(dot) else None for dot in dots]

    moving = [
        t if is_inexact(t) and not isinstance(t, ad.Zero) else None for t in tangents
    ]
    outputs, dots = _mapped(push, params["levels"], copies=2)(list(primals), moving)
    zero = lambda x: ad.Zero(jax.typeof(x).to_tangent_aval())
    pairs = zip(outputs, dots, strict=True)
    return outputs, [zero(x) if dot is None else dot for x, dot in pairs]


def _transpose(cotangents: Sequence, *inputs: Any, **params: Any) -> list:
    linear = [i for i, x in enumerate(inputs) if ad.is_undefined_primal(x)]
    run = lambda *xs: _run(*replace(inputs, linear, xs), **params)
    pull = jax.linear_transpose(run, *(inputs[i].aval for i in linear))
    pulled = pull([ad.instantiate_zeros(c) for c in cotangents])
    return replace([None] * len(inputs), linear, pulled)


_call_p = Primitive("implicit_ad_call")
_call_p.multiple_results = True
_call_p.def_impl(_run)
_call_p.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_call_p, _lower)
batching.primitive_batchers[_call_p] = _batch
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
