"""Dropping what no result needs, inside loops, branches and calls too."""

from collections.abc import Iterable, Sequence
from typing import Any

from .program import Block, Op, rebuilt

Positions = tuple[int, ...]


def without_dead_code(block: Block) -> Block:
    return pruned(
        block, tuple(range(len(block.outputs))), tuple(range(len(block.inputs)))
    )


def pruned(block: Block, outputs: Positions, inputs: Positions) -> Block:
    """`block` with just these `outputs` and `inputs`, which include all that it needs."""
    key = "pruned", outputs, inputs
    if key not in block.facts:
        ops = [(_narrowed(*entry), entry[3]) for entry in _needed(block, outputs)[1]]
        new = rebuilt(block, inputs, ops, [block.outputs[i] for i in outputs])
        block.facts[key] = None if new is block else new  # which would never be freed
    return block.facts[key] or block


def needed_inputs(block: Block, outputs: Positions) -> Positions:
    return _needed(block, outputs)[0]


def _needed(block: Block, outputs: Positions) -> tuple[Positions, list]:
    """The inputs, and each operation with the positions of the arguments and results
    that it keeps, and the numbers of those results."""
    if (key := ("needed", outputs)) not in block.facts:
        live, kept, end = {block.outputs[i] for i in outputs}, [], len(block.types)
        for op in reversed(block.ops):
            end -= len(op.types)
            used = tuple([i for i in range(len(op.types)) if end + i in live])
            if used:
                args, results = _kept(op, used)
                live.update(op.args if args is None else _at(op.args, args))
                kept.append((op, args, results, [end + i for i in results]))
        inputs = tuple(i for i in range(len(block.inputs)) if i in live)
        block.facts[key] = inputs, kept[::-1]
    return block.facts[key]


def _kept(op: Op, used: Positions) -> tuple[Positions | None, Positions]:
    """The arguments, or `None` for all, and the results that `op` must keep."""
    if op.name in ("call", "each", "together"):
        return needed_inputs(op.blocks[0], used), used
    if op.name == "cond":
        read = _union(needed_inputs(block, used) for block in op.blocks)
        return (0, *(i + 1 for i in read)), used
    if op.name != "while":
        return None, tuple(range(len(op.types)))
    (test, body), shared = op.blocks, len(op.args) - len(op.types)
    while True:
        own = [shared + i for i in used]
        read = _union([needed_inputs(test, (0,)), needed_inputs(body, used), own])
        carried = tuple(i - shared for i in read if i >= shared)
        if carried == used:
            return read, used
        used = carried


def _narrowed(op: Op, args: Positions | None, results: Positions, _: Any) -> Op:
    if args is None:
        return op
    attrs, inputs = op.attrs, args
    if op.name == "cond":
        inputs = tuple(i - 1 for i in args[1:])
    if op.name in ("each", "together"):
        attrs = attrs._replace(batched=_at(attrs.batched, args))
    outputs = [(0,), results] if op.name == "while" else [results] * len(op.blocks)
    blocks = tuple(pruned(*pair, inputs) for pair in zip(op.blocks, outputs, strict=True))
    return Op(op.name, _at(op.args, args), _at(op.types, results), attrs, blocks)


def _at(items: Sequence, positions: Positions) -> tuple:
    return tuple([items[i] for i in positions])


def _union(groups: Iterable[Iterable[int]]) -> Positions:
    return tuple(sorted(set().union(*groups)))
