"""Lowering a function for the CPU with as much of it as possible in kernels.

XLA spends 10 to 25 ms on compiling each group of small operations, and dispatches each at
run time. A kernel is one call. What no kernel can hold stays with XLA, which then runs
the loops around it, with a kernel for each stretch in between.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _native as native
from .interpreter import builds_programs
from .jaxprs import with_code
from .memory import nbytes, refuse_unless_fits
from .unstable import Jaxpr, Literal, Var, eval_jaxpr, mlir, on_one_cpu

Function = Callable[[list], list]

ENABLED = os.environ.get("IMPLICIT_AD_KERNELS") != "0"
# XLA makes one fusion of fewer operations, and may fuse that with its neighbours.
_MIN_OPERATIONS = 6
# A kernel must copy an input to change it. In a loop, XLA changes a larger one in place.
_MAX_COPIED = 1024
# A loop of more instructions makes up for such a copy.
_LONG_LOOP = 500
_UPDATES = frozenset(("dynamic_update_slice", "scatter", "while", "cond", "only_rows"))
_ENTERED = "closed_call cond custom_jvp_call custom_linear_solve jit scan while"

if ENABLED:
    # A program may be loaded, as by `serialize_executable`, before any is lowered.
    native.runtime()


def has_kernels(ctx: Any) -> bool:
    """Whether the program that is being lowered may hold any."""
    return ENABLED and on_one_cpu(ctx)


@builds_programs
def lower_plainly(ctx: Any, operands: Sequence, fn: Function) -> Any:
    return mlir.lower_fun(lambda *xs: fn(list(xs)), multiple_results=True)(ctx, *operands)


@builds_programs
def lower_with_kernels(
    ctx: Any,
    operands: Sequence,
    fn: Function,
    members: int,
    otherwise: Callable[[], Function] | None = None,
) -> Any:
    """`fn` as one kernel if it can be, and else `otherwise()`, or `fn`, in several."""
    traced = lambda fn: jax.make_jaxpr(fn)(list(ctx.avals_in))
    with native.remembering_definitions():
        if (block := _whole(lambda: traced(fn))) is not None:
            kernel = native.kernel(block)
            refuse_unless_fits(kernel.arena + nbytes(ctx.avals_out), members, cpu=True)
            return native.lower(ctx, operands, kernel)
        closed = traced(otherwise() if otherwise else fn)
        jaxpr, consts = _in_kernels(closed.jaxpr, False), closed.consts
        return lower_plainly(ctx, operands, lambda xs: eval_jaxpr(jaxpr, consts, *xs))


def _whole(trace: Callable[[], Any]) -> native.Block | None:
    """A block with a loop. Without one, XLA may do better with its large arrays."""
    try:
        block = native.read(trace())
    except native.Unsupported:
        return None
    return None if block.names.isdisjoint(("while", "each", "fail")) else block


def _in_kernels(jaxpr: Jaxpr, in_loop: bool) -> Jaxpr:
    """`jaxpr`, where each stretch that a kernel can hold is one equation."""

    def entered(eqn: Any) -> Any:
        name = eqn.primitive.name
        inside = lambda inner: _in_kernels(inner, in_loop or name in ("scan", "while"))
        return with_code(eqn, inside) if name in _ENTERED.split() else eqn

    jaxpr = jaxpr.replace(eqns=[part for eqn in jaxpr.eqns for part in _parts(eqn)])
    blocks = {id(eqn): _block(eqn, in_loop) for eqn in jaxpr.eqns}
    eqns, wanted = list[Any](), {id(v) for v in jaxpr.outvars}
    for i, stage in sorted(_stages(jaxpr, blocks).items(), reverse=True):
        eqns[:0] = map(entered, stage) if i % 2 else _as_kernel(stage, blocks, wanted)
        wanted |= {id(v) for eqn in stage for v in eqn.invars}
    return jaxpr.replace(eqns=eqns)


def _parts(eqn: Any) -> list:
    """XLA follows LAPACK's LU with a loop that turns its pivots into a permutation, at
    six dispatches a row. As an equation of its own, that loop goes into a kernel."""
    if eqn.primitive.name != "lu" or _block(eqn, False) is not None:
        return [eqn]
    factors, pivots, order = eqn.outvars
    # The pivots may have been dropped, and then have no variable to be read by.
    pivots = pivots if type(pivots) is Var else Var(pivots.aval)
    return [
        eqn.replace(outvars=[factors, pivots, Var(order.aval)]),
        eqn.replace(
            primitive=jax.lax.linalg.lu_pivots_to_permutation_p,
            params={"permutation_size": order.aval.shape[-1]},
            invars=[pivots],
            outvars=[order],
        ),
    ]


def _block(eqn: Any, in_loop: bool) -> native.Block | None:
    """That of one equation, if it should go into a kernel."""
    try:
        graph = native.Graph(native.type_of(v.aval) for v in eqn.invars)
        block = graph.block(native.read_equation(graph, eqn, graph.inputs))
    except native.Unsupported:
        return None
    if "call" in block.names or ("while" in block.names and block.weight > _LONG_LOOP):
        return block
    if in_loop and not block.names.isdisjoint(_UPDATES):
        most = _MAX_COPIED
    else:
        # XLA fuses a broadcast into its reader, where a kernel would store it.
        most = native.MAX_ENTRIES if block.weight else _MAX_COPIED
    return block if all(t.size <= most for t in block.results) else None


def _stages(jaxpr: Jaxpr, blocks: dict) -> dict[int, list]:
    """Even stages fit a kernel, and odd ones do not. Each equation comes early."""
    stages, made = dict[int, list](), dict[Any, int]()
    for eqn in jaxpr.eqns:
        order = ["effects"] if eqn.effects else []
        stage = max((made.get(v, 0) for v in (*map(id, eqn.invars), *order)), default=0)
        stage += stage % 2 != (blocks[id(eqn)] is None)
        made.update(dict.fromkeys((*map(id, eqn.outvars), *order), stage))
        stages.setdefault(stage, []).append(eqn)
    return stages


def _as_kernel(eqns: list, blocks: dict, wanted: set[int]) -> list:
    made = {id(v): v for eqn in eqns for v in eqn.outvars}
    read = {id(v): v for eqn in eqns for v in eqn.invars if not isinstance(v, Literal)}
    inputs = [v for key, v in read.items() if key not in made]
    outputs = [v for key, v in made.items() if key in wanted]
    graph = native.Graph(native.type_of(v.aval) for v in inputs)
    values = dict(zip(map(id, inputs), graph.inputs, strict=True))
    for eqn in eqns:
        constant = lambda v: native.constant(graph, v.val, v.aval)
        xs = [
            constant(v) if isinstance(v, Literal) else values[id(v)] for v in eqn.invars
        ]
        values.update(
            zip(map(id, eqn.outvars), graph.inline(blocks[id(eqn)], xs), strict=True)
        )
    block = native.without_dead_code(graph.block(values[id(v)] for v in outputs))
    working = [op for op in block.ops if op.name not in ("const", "view", "reshape")]
    if len(working) < _MIN_OPERATIONS and block.names.isdisjoint(
        ("call", "while", "fail")
    ):
        return eqns
    params = {"block": block, "results": tuple(v.aval for v in outputs)}
    return [
        eqns[0].replace(
            primitive=native.kernel_p, params=params, invars=inputs, outvars=outputs
        )
    ]
