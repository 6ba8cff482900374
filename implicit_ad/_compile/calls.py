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
import numpy as np
from jaxtyping import PyTree

from .context import spanned
from .kernel import HAS_KERNELS, as_kernel, fits_one_kernel, in_kernels, without_products
from .tracing import Traced, is_staging, trace
from .trees import is_inexact, partial_jvp, replace
from .unstable import ad, batching, eval_jaxpr, lowering_target, mlir, primitive, pruned

# A shorter batch gains too little from a kernel.
_MANY = 64
# A group of this many members fills the vector registers, and stays in the first cache.
_GROUP = 32


class Schedule(enum.Enum):
    """How a call is compiled. Where it cannot be so, it is inlined."""

    INLINE = enum.auto()
    IN_TURN = enum.auto()
    IN_TURN_ON_ONE_CPU = enum.auto()
    KERNEL_IF_ALONE = enum.auto()
    KERNEL = enum.auto()
    IN_GROUPS = enum.auto()


_FOR_SPEED = Schedule.KERNEL_IF_ALONE, Schedule.KERNEL, Schedule.IN_GROUPS


def sealed(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, as one equation of whatever program is being traced."""
    if not is_staging():
        return fn()  # There is no program, and `fn` may need concrete values.
    return _call(trace(lambda _: fn(), None), (), Schedule.INLINE)


def in_turn(fn: Callable, matrix: Any, *others: Any, everywhere: bool = False) -> Any:
    """`fn(matrix, *others)`, in a loop over any batch axis that `matrix` has.

    An axis that only `others` have is mapped as usual, so that one factorisation serves
    many right-hand sides. The loop is for one CPU, unless it is for `everywhere`.
    """
    schedule = Schedule.IN_TURN if everywhere else Schedule.IN_TURN_ON_ONE_CPU
    return _call(trace(fn, matrix, *others), others, schedule)


def one_kernel(fn: Callable[[], PyTree], *, tiny: bool = False) -> PyTree:
    """`fn()`, in as few kernels as is safe. If it is `tiny`, a large batch is one too."""
    if not HAS_KERNELS:
        return fn()
    tiny = tiny and spanned.value is None
    schedule = Schedule.KERNEL if tiny else Schedule.KERNEL_IF_ALONE
    return _call(trace(lambda _: fn(), None), (), schedule)


def in_groups(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, a loop over tiny arrays. On one CPU a batch runs it group by group."""
    return _call(trace(lambda _: fn(), None), (), Schedule.IN_GROUPS)


def unless_many(fn: Callable, for_many: Callable, *args: PyTree) -> PyTree:
    """`fn(*args)` or, for each member of a large batch, `for_many(*args)`.

    Neither may close over a traced array, or be differentiated.
    """
    arrays, static = eqx.partition(args, eqx.is_array)
    on_arrays = lambda f: lambda *arrays: f(*eqx.combine(arrays, static))
    call = jax.custom_batching.custom_vmap(on_arrays(fn))

    @call.def_vmap
    def batched(size: Any, flags: list, *arrays: PyTree) -> tuple:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(flags))
        few, many = (jax.vmap(on_arrays(f), axes) for f in (fn, for_many))
        large = isinstance(size, int) and size >= _MANY
        out = many(*arrays) if large else unless_many(few, many, *arrays)
        return out, jax.tree.map(lambda _: True, out)

    return call(*arrays)


def _call(traced: Traced, others: tuple, schedule: Schedule) -> PyTree:
    program = traced.program
    settings = {"jaxpr": program.jaxpr, "own": len(traced.consts), "schedule": schedule}
    outputs = _call_p.bind(*traced.consts, *others, levels=(), **settings)
    return program.assemble(outputs)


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
    member = lambda xs: lambda parts: inner(replace(xs, batched, parts))
    return lambda xs: jax.lax.map(member(xs), [xs[i] for i in batched])


def _grouped(fn: Callable, levels: tuple) -> Callable:
    """The same, with a loop over groups for each long axis."""
    if not levels:
        return fn
    inner = _mapped(_grouped(fn, levels[1:]), levels[:1])
    batched = [i for i, flag in enumerate(levels[0]) if flag]

    def run(xs: list) -> list:
        size = len(xs[batched[0]])
        if size < _MANY:
            return inner(xs)
        members = np.resize(np.arange(size), (-(-size // _GROUP), _GROUP))
        group = lambda parts: inner(replace(xs, batched, parts))
        outputs = jax.lax.map(group, [xs[i][members] for i in batched])
        return [x.reshape(members.size, *x.shape[2:])[:size] for x in outputs]

    return run


def _body(jaxpr: Any) -> Callable[[list], list]:
    return lambda inputs: eval_jaxpr(jaxpr, (), *inputs)


def _run(*inputs: Any, jaxpr: Any, own: int, levels: tuple, schedule: Schedule) -> list:
    if schedule is Schedule.IN_TURN:
        return _looped(_body(jaxpr), levels, own)(list(inputs))
    return _mapped(_body(jaxpr), levels)(list(inputs))


def _lower(ctx: Any, *inputs: Any, schedule: Schedule, **params: Any) -> Any:
    platforms, alone, exported = lowering_target(ctx)
    one_cpu = platforms == ("cpu",) and alone
    if schedule is Schedule.IN_TURN_ON_ONE_CPU and one_cpu:
        schedule = Schedule.IN_TURN
    run: Callable = functools.partial(_run, schedule=schedule, **params)
    # An exported batch may have a symbolic size, which cannot be compared.
    if schedule in _FOR_SPEED and one_cpu and not exported:
        run = _on_cpu(ctx, schedule, **params)
    return mlir.lower_fun(run, multiple_results=True)(ctx, *inputs)


def _on_cpu(ctx: Any, schedule: Schedule, jaxpr: Any, own: int, levels: tuple) -> Any:
    tiny, grouped = schedule != Schedule.KERNEL_IF_ALONE, schedule == Schedule.IN_GROUPS
    jaxpr = without_products(pruned(jaxpr)) if tiny else pruned(jaxpr)
    body, many = _body(jaxpr), math.prod(ctx.avals_out[0].shape[: len(levels)]) >= _MANY
    loop = _grouped(body, levels) if grouped else _looped(body, levels, own)
    whole = HAS_KERNELS and any(x.size for x in ctx.avals_in) and fits_one_kernel(jaxpr)
    if whole and (not levels or (tiny and many)):
        return as_kernel(lambda *inputs: loop(list(inputs)), ctx.avals_out)
    if grouped:
        return lambda *inputs: loop(list(inputs))
    if not levels:
        return functools.partial(eval_jaxpr, in_kernels(jaxpr), ())
    batch = jax.make_jaxpr(_mapped(body, levels))(list(ctx.avals_in))
    return functools.partial(eval_jaxpr, in_kernels(batch.jaxpr), batch.consts)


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
    leading = [x if i is None else batching.bdim_at_front(x, i, 1) for x, i in pairs]
    level = tuple(axis is not None for axis in axes)
    outputs = _call_p.bind(*leading, levels=(level, *levels), **params)
    return outputs, [0] * len(outputs)


def _jvp(primals: Sequence, tangents: Sequence, **params: Any) -> tuple:
    def push(primals: list, tangents: list) -> tuple[list, list]:
        outputs, dots = partial_jvp(_body(params["jaxpr"]), primals, tangents)
        return outputs, [dot if is_inexact(dot) else None for dot in dots]

    moving = [None if type(t) is ad.Zero or not is_inexact(t) else t for t in tangents]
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


_call_p = primitive("call", _run, None, _jvp, _transpose, _batch)
_call_p.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_call_p, _lower)
