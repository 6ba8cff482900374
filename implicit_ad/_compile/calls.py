"""Calls that stay whole until they are lowered, when their batch and device are known.

They serve three ends. When JAX 0.10 differentiates a scan in reverse it inlines the
custom_jvp calls in it, so the next derivative ignores their rules, and it cannot batch a
rule whose output is batched where its function's is not; it does neither to a primitive.
jaxlib splits a large batch of LAPACK calls over its thread pool and blocks a thread while
it waits, so as many such calls at once as there are cores never return. And on a CPU a
solve becomes a kernel, which runs a batch in its lanes and threads.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .. import _native as native
from .context import spanned
from .convolutions import has_convolution, with_fast_convolutions
from .interpreter import builds_programs
from .jaxprs import fingerprint
from .kernels import has_kernels, lower_plainly, lower_with_kernels
from .mapping import Levels, batch_shape, mapped
from .memory import nbytes, refuse_unless_fits, spare_bytes, working_bytes
from .schedules import MANY, Job, Schedule, by_xla, in_kernel
from .tracing import Traced, is_staging, trace
from .trees import is_inexact, partial_jvp, replace
from .unstable import ad, batching, lowering_target, mlir, primitive, with_inputs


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


def one_kernel(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, as a kernel where there are any."""
    return _call(trace(lambda _: fn(), None), (), Schedule.EVEN)


def as_solve(
    fn: Callable[[], PyTree], anchor: Array | None = None, spare: bool = False
) -> PyTree:
    """`fn()`, a loop whose length differs from member to member.

    Given an `anchor`, those that share it are one member, with several tangents. With
    `spare`, `fn` gives a pair, whose second part is NaN unless the batch `can_keep` it.
    """
    schedule = Schedule.SOLVE if spanned.value is None else Schedule.EVEN
    if anchor is not None:
        traced = trace(lambda *_: fn(), None, anchor)
        return _call(traced, (anchor,), schedule, own=(len(traced.consts),))
    traced = trace(lambda _: fn(), None)
    count = len(jax.tree.leaves(traced.program.shape[1])) if spare else 0
    return _call(traced, (), schedule, spare=count)


def can_keep(tree: PyTree, members: Any) -> bool:
    each = nbytes(jax.tree.leaves(tree))
    return not isinstance(members, int) or members == 1 or members * each <= spare_bytes()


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
        large = isinstance(size, int) and size >= MANY
        out = many(*arrays) if large else unless_many(few, many, *arrays)
        return out, jax.tree.map(lambda _: True, out)

    return call(*arrays)


def _call(
    traced: Traced, others: tuple, schedule: Schedule, own: Any = None, spare: int = 0
) -> PyTree:
    own = tuple(range(len(traced.consts))) if own is None else own
    settings = {"jaxpr": traced.program.jaxpr, "own": own, "schedule": schedule}
    outputs = _call_p.bind(*traced.consts, *others, levels=(), spare=spare, **settings)
    return traced.program.assemble(outputs)


def _job(jaxpr: Any, own: tuple, levels: Levels, **_: Any) -> Job:
    return Job(jaxpr, own, levels)


def _run(*inputs: Any, **params: Any) -> list:
    return _job(**params).plain(params["schedule"])(list(inputs))


@dataclasses.dataclass(frozen=True)
class _Settings:
    """The parameters of a call, which compare by what it computes."""

    key: Hashable
    params: dict[str, Any] = dataclasses.field(compare=False)


def _run_eagerly(*inputs: Any, **params: Any) -> list:
    """Outside jit, a kernel is still one program, which an equal call finds again.

    Run by equations, each of its loops would be compiled anew at every call.
    """
    if params["schedule"] not in (Schedule.EVEN, Schedule.SOLVE):
        return _run(*inputs, **params)
    # Derivatives have been taken by now, so custom rules no longer matter.
    key = fingerprint(sorted(params.items()), order=0)
    return _run_compiled(_Settings(key, params), *map(jnp.asarray, inputs))


@eqx.filter_jit
def _run_compiled(settings: _Settings, *inputs: Array) -> list:
    # JAX runs this function itself under `disable_jit`, and to locate a NaN.
    run = _call_p.bind if is_staging() else _run
    return run(*inputs, **settings.params)


def _lower(ctx: Any, *inputs: Any, schedule: Schedule, **params: Any) -> Any:
    (platforms, alone, exported), job = lowering_target(ctx), _job(**params)
    cpu, members = platforms == ("cpu",), math.prod(batch_shape(ctx.avals_in, job.levels))
    # An exported batch may have a symbolic size, which cannot be compared.
    if alone and not exported:
        # An input may be a broadcast, which takes no room.
        size = max(nbytes(ctx.avals_out), working_bytes(job.jaxpr))
        refuse_unless_fits(size, members, cpu)

    def for_xla() -> Callable[[list], list]:
        own_way = alone and (not exported or schedule is Schedule.IN_TURN_ON_ONE_CPU)
        run = by_xla(job, schedule, ctx.avals_in, cpu) if own_way else job.plain(schedule)
        return with_fast_convolutions(run) if cpu and has_convolution(job.jaxpr) else run

    if not has_kernels(ctx):
        return lower_plainly(ctx, inputs, for_xla())
    return lower_with_kernels(
        ctx, inputs, lambda xs: in_kernel(job, schedule, xs), members, for_xla
    )


def _in_kernel(*inputs: Any, **params: Any) -> list:
    return in_kernel(_job(**params), params["schedule"], list(inputs))


def _abstract(*inputs: Any, **params: Any) -> tuple[list, Any]:
    jaxpr, sizes = params["jaxpr"], batch_shape(inputs, params["levels"])
    if sizes and not all(x.sharding.mesh.empty for x in inputs):
        # On a mesh, only JAX knows the types of a batch's results.
        run = _job(**params).plain(Schedule.INLINE)
        jaxpr, sizes = jax.make_jaxpr(run)([*inputs]).jaxpr, []
    whole = lambda x: x.sharding.update(spec=(*[None] * len(sizes), *x.sharding.spec))
    batch = lambda x: x.update(shape=(*sizes, *x.shape), sharding=whole(x))
    return [batch(v.aval) for v in jaxpr.outvars], jaxpr.effects


def _batch(inputs: Sequence, axes: Sequence, **params: Any) -> tuple:
    pairs = zip(inputs, axes, strict=True)
    leading = [x if i is None else batching.bdim_at_front(x, i, 1) for x, i in pairs]
    params["levels"] = tuple(axis is not None for axis in axes), *params["levels"]
    jaxpr, shape = params["jaxpr"], batch_shape(leading, params["levels"])
    kept = len(jaxpr.outvars) - params["spare"]
    spare = [v.aval for v in jaxpr.outvars[kept:]]
    if can_keep(spare, _job(**params).members(leading)):
        return _call_p.bind(*leading, **params), [0] * len(jaxpr.outvars)
    jaxpr = with_inputs(jaxpr, jaxpr.invars, jaxpr.eqns, jaxpr.outvars[:kept])
    outputs = _call_p.bind(*leading, **params | {"jaxpr": jaxpr, "spare": 0})
    lost = lambda x: jnp.nan if is_inexact(x) else 0
    outputs += [jnp.full((*shape[1:], *x.shape), lost(x), x.dtype) for x in spare]
    return outputs, [0] * kept + [None] * len(spare)


@builds_programs
def _jvp(primals: Sequence, tangents: Sequence, **params: Any) -> tuple:
    def push(primals: list, tangents: list) -> tuple[list, list]:
        outputs, dots = partial_jvp(_job(**params).member, primals, tangents)
        return outputs, [dot if is_inexact(dot) else None for dot in dots]

    moving = [None if type(t) is ad.Zero or not is_inexact(t) else t for t in tangents]
    outputs, dots = mapped(push, params["levels"], copies=2)(list(primals), moving)
    zero = lambda x: ad.Zero(jax.typeof(x).to_tangent_aval())
    pairs = zip(outputs, dots, strict=True)
    return outputs, [zero(x) if dot is None else dot for x, dot in pairs]


def _transpose(cotangents: Sequence, *inputs: Any, **params: Any) -> list:
    linear = [i for i, x in enumerate(inputs) if ad.is_undefined_primal(x)]
    run = lambda *xs: _run(*replace(inputs, linear, xs), **params)
    pull = lambda bars: jax.linear_transpose(run, *(inputs[i].aval for i in linear))(bars)
    pulled = sealed(lambda: pull([ad.instantiate_zeros(c) for c in cotangents]))
    return replace([None] * len(inputs), linear, pulled)


_call_p = primitive("call", _run, None, _jvp, _transpose, _batch)
_call_p.def_impl(_run_eagerly)
_call_p.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_call_p, _lower)
native.DEFINITIONS[_call_p.name] = _in_kernel
