"""Which values differ from lane to lane. The rest are computed once for all lanes.

A value's lanes are their number if it does, and otherwise one.
"""

from .program import Block, Op

Lanes = tuple[int, ...]


def output_lanes(block: Block, inputs: Lanes) -> Lanes:
    if max(inputs, default=1) == 1:
        return (1,) * len(block.outputs)
    if (key := ("lanes", inputs)) not in block.facts:
        values = list(inputs)
        for op in block.ops:
            values += lanes_of(op, tuple([values[i] for i in op.args]))
        block.facts[key] = tuple(values[i] for i in block.outputs)
    return block.facts[key]


def lanes_of(op: Op, args: Lanes) -> Lanes:
    if op.name in ("call", "each"):
        return output_lanes(op.blocks[0], args)
    if op.name == "while":
        return carried_lanes(op, args)[0]
    if op.name == "cond":
        branches = (output_lanes(block, args[1:]) for block in op.blocks)
        return tuple(max(args[0], *lanes) for lanes in zip(*branches, strict=True))
    if op.name in ("across", "fail"):
        return (1,)
    if op.name == "shared_max":
        return (min(args),)
    return args[:1] if op.name == "only_rows" else (max(args, default=1),) * len(op.types)


def carried_lanes(op: Op, args: Lanes) -> tuple[Lanes, bool]:
    """Those of a loop's carry, and whether lanes may stop at different times."""
    (test, body), count = op.blocks, len(args) - len(op.types)
    while True:
        (stops,), new = output_lanes(test, args), output_lanes(body, args)
        carry = tuple(max(*pair, stops) for pair in zip(args[count:], new, strict=True))
        if carry == args[count:]:
            return carry, stops > 1
        args = args[:count] + carry
