"""Batches: members in the lanes of vectors, and groups of them on several threads.

A group computes what `vmap` would for its members. The last one is filled with copies of
the last member. The groups do not depend on the number of threads, so no result does.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .arrays import Array
from .code import Scalar
from .control import prepare_call
from .frames import Frame, rule
from .operations import across, any_lane, cost_of
from .pointwise import mapped
from .program import DTYPES, Block, Graph, Op, Shape, Type
from .varying import lanes_of

# What each member of a group reads of an input of up to this size is gathered once.
_GATHERED = 1024
# A member with larger arrays fills the vectors by itself. In lanes, its group would leave
# the first cache and, if it has loops, wait for the slowest member. That takes longest if
# there are too few groups to share among the threads.
_MAX_IN_LANES, _MAX_IN_LANES_IF_FEW, _FEW = 512, 100, 64
# An operation takes this many cycles, in which others may start. Members that have fewer
# entries each, and so fewer operations that are independent, fill several vectors.
_IN_FLIGHT = 4
# The members that must run `together` are at most so many.
MAX_TOGETHER = 16
# Moving a number into a lane or out of one takes as long as so many operations.
_MOVE = 3
_IN_PARALLEL = "@implicit_ad_in_parallel"
_ARITHMETIC = "add", "sub", "mul", "div", "dot", "scalars", "lu", "cholesky"


class Batch(NamedTuple):
    """The `sizes` of its axes, and for each input which of those lead it."""

    sizes: Shape
    batched: tuple[tuple[bool, ...], ...]
    threads: bool


@rule("each", "together")
def _each(frame: Frame, op: Op, *args: Array) -> list[Array]:
    code, lanes = frame.code, tuple(x.lanes for x in args)
    width = _width(op, lanes, frame.function.vector_bytes)
    groups = -(-math.prod(op.attrs.sizes) // width)
    if op.attrs.threads and groups > 1:
        graph = Graph(Type(x.shape, x.kind) for x in args)
        alone = graph.block(graph.add(op._replace(args=tuple(graph.inputs))))
        callee = frame.function.callee(alone, lanes, True)
        arena, results = prepare_call(frame, op, args, lanes_of(op, lanes), callee)
        types = "ptr, ptr, ptr, i64, i64, i64"
        code.declared[f"declare void {_IN_PARALLEL}({types})"] = None
        job = f"ptr %call, ptr @{callee.name}, ptr {arena}, i64 {callee.arena}"
        counts = f"i64 {len(args) + len(results)}, i64 {groups}"
        code.write(f"call void {_IN_PARALLEL}({job}, {counts})")
        return results
    frame.fix(args)
    pairs = zip(args, op.attrs.batched, strict=True)
    inputs = [frame.in_memory(x) if any(own) and x.size else x for x, own in pairs]
    results = [
        frame.empty(*t, n) for t, n in zip(op.types, lanes_of(op, lanes), strict=True)
    ]
    code.count_to(groups, lambda group, _: run_group(frame, op, inputs, results, group))
    return results


def run_group(
    frame: Frame, op: Op, inputs: Sequence[Array], results: Sequence[Array], group: Scalar
) -> None:
    (block,), sizes, count = op.blocks, op.attrs.sizes, math.prod(op.attrs.sizes)
    width = _width(op, tuple(x.lanes for x in inputs), frame.function.vector_bytes)
    rest = group * width + frame.code.ramp(width)
    rest, index = rest.min(count - 1) if count % width else rest, list[Scalar]()
    for size in sizes[:0:-1]:
        rest, index = rest / size, [rest % size, *index]

    def own(x: Array, batched: Sequence[bool]) -> Array:
        along = [i for i, flag in zip([rest, *index], batched, strict=True) if flag]
        terms = [i * stride for i, stride in zip(along, x.strides, strict=False)]
        shift = sum(terms[1:], terms[0]) if terms and x.size else None
        return x.view(x.shape[len(along) :], x.strides[len(along) :], shift=shift)

    inner, members = Frame(frame.function), list(map(own, inputs, op.attrs.batched))
    inner.store([x for x in members if x.scattered and x.size <= _GATHERED])
    outputs = inner.run(block, members)
    inner.assign([own(x, [True] * len(sizes)) for x in results], outputs)


def _width(op: Op, lanes: Sequence[int], vector_bytes: int) -> int:
    """How many members run at once."""
    (block,), count = op.blocks, math.prod(op.attrs.sizes)
    enough = 1 << (count - 1).bit_length()
    if op.name == "together":
        return enough
    largest, itemsize = _extent(block)
    most = (
        _MAX_IN_LANES_IF_FEW if count < _FEW and "while" in block.names else _MAX_IN_LANES
    )
    if max(lanes, default=1) > 1 or "together" in block.names or largest > most:
        return 1
    width = min(enough, vector_bytes // itemsize)
    if "while" in block.names:
        vectors = _IN_FLIGHT // max(largest, 1) if count >= _FEW * width else 1
        return width * max(vectors, 1)
    groups, pairs = -(-count // width), zip(block.inputs, op.attrs.batched, strict=True)
    moved = sum(t.size for t in (*(t for t, own in pairs if any(own)), *block.results))
    return (
        width if (count - groups) * _work(block) > _MOVE * groups * width * moved else 1
    )


def _work(block: Block) -> int:
    """About how many operations on single numbers a block with no loop makes."""

    def of(op: Op) -> int:
        if op.name == "scalars":
            return sum(cost_of(node[0]) for node in op.attrs.nodes)
        entries = sum(t.size for t in op.types) * (
            op.name not in ("const", "view", "reshape")
        )
        return entries * cost_of(op.name) + sum(map(_work, op.blocks))

    return sum(map(of, block.ops))


def _extent(block: Block) -> tuple[int, int]:
    """The most entries that one operation computes, and the size of its widest float."""
    if "extent" not in block.facts:
        made = [t for op in block.ops if op.name in _ARITHMETIC for t in op.types]
        sizes = [DTYPES[t.kind].itemsize for t in made if t.kind[0] == "f"]
        own = max([0, *(t.size for t in made)]), max([4, *sizes])
        inner = [_extent(part) for op in block.ops for part in op.blocks]
        block.facts["extent"] = tuple(map(max, zip(own, *inner, strict=True)))
    return block.facts["extent"]


@rule("across")
def _across(frame: Frame, op: Op, x: Array) -> Array:
    """The largest in any lane."""
    return mapped(frame, _largest, [frame.in_registers(x)], *op.types[0])


@rule("shared_max")
def _shared_max(frame: Frame, op: Op, x: Array, anchor: Array) -> Array:
    """The same, but only if the lanes share `anchor`."""
    if x.lanes == 1 or anchor.lanes > 1:
        return x
    return frame.in_registers(mapped(frame, _largest, [x], *op.types[0]))


def _largest(x: Scalar) -> Scalar:
    return any_lane(x) if x.kind == "b" else across(x, Scalar.max)
