"""The readers of JAX's loops, branches and calls."""

from collections.abc import Sequence
from typing import Any

from .program import Block, Graph, Op, Type, Unsupported
from .reading import (
    applied,
    called,
    converted,
    read,
    reader,
    reshaped,
    spread,
    type_of,
)
from .reading_arrays import reduced

_CALLS = (
    "jit closed_call core_call call eval_jaxpr remat2 custom_jvp_call custom_vjp_call"
)


@reader(*_CALLS.split(), blind=True)
def _call(graph: Graph, eqn: Any, *xs: int) -> list[int]:
    code = eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]
    return called(graph, read(code), xs)


@reader("platform_index")
def _platform_index(graph: Graph, eqn: Any) -> int:
    serves = [names is None or "cpu" in names for names in eqn.params["platforms"]]
    if True not in serves:
        raise Unsupported("a branch for other platforms")
    return graph.const(serves.index(True), "i32")


@reader("cond", blind=True)
def _cond(graph: Graph, eqn: Any, index: int, *xs: int) -> list[int]:
    branches, maker = eqn.params["branches"], graph.maker(index)
    if platforms := eqn.params.get("branches_platforms"):
        serves = [names is None or "cpu" in names for names in platforms]
        return called(graph, read(branches[serves.index(True)]), xs)
    if (
        maker is not None
        and maker.name == "convert"
        and graph.types[maker.args[0]].kind == "b"
    ):
        index = maker.args[0] if len(branches) == 2 else index
    blocks = tuple(map(read, branches))
    return graph.add(Op("cond", (index, *xs), blocks[0].results, None, blocks))


@reader("while", blind=True)
def _while(graph: Graph, eqn: Any, *xs: int) -> list[int]:
    test, body = read(eqn.params["cond_jaxpr"]), read(eqn.params["body_jaxpr"])
    first, count = eqn.params["cond_nconsts"], len(xs) - len(eqn.outvars)
    inner = [Graph(graph.types[x] for x in xs) for _ in range(2)]
    (going,) = inner[0].inline(test, inner[0].inputs[:first] + inner[0].inputs[count:])
    new = inner[1].inline(body, inner[1].inputs[first:])
    if shape := inner[0].types[going].shape:
        # `vmap` leaves a loop with a test for each member.
        going = reduced(inner[0], "or", going, range(len(shape)))
        new = _masked(inner[1], test, first, count, new)
    return _loop(graph, inner[0].block([going]), inner[1].block(new), xs)


def _masked(
    graph: Graph, test: Block, first: int, count: int, new: Sequence[int]
) -> list[int]:
    old = graph.inputs[count:]
    (going,) = graph.inline(test, graph.inputs[:first] + old)
    axes = range(len(graph.types[going].shape))
    mask = lambda x: spread(graph, going, graph.types[x].shape, axes)
    return [
        applied(graph, "select_n", mask(a), a, b) for a, b in zip(old, new, strict=True)
    ]


def _loop(graph: Graph, test: Block, body: Block, xs: Sequence[int]) -> list[int]:
    """Both blocks take all of `xs`, whose last are the carry. What the body only passes
    on is not carried."""
    count = len(xs) - len(body.outputs)
    moving = [k for k, out in enumerate(body.outputs) if out != count + k]
    carried = [count + k for k in moving]
    order = [*(i for i in range(len(xs)) if i not in carried), *carried]

    def reordered(block: Block, outputs: Sequence[int]) -> Block:
        inner = Graph(block.inputs[i] for i in order)
        places = {i: k for k, i in enumerate(order)}
        results = inner.inline(block, [places[i] for i in range(len(xs))])
        return inner.block(results[k] for k in outputs)

    if order != sorted(order) or len(moving) < len(body.outputs):
        test, body = reordered(test, [0]), reordered(body, moving)
    last = graph.add(
        Op("while", tuple(xs[i] for i in order), body.results, None, (test, body))
    )
    results = dict(zip(carried, last, strict=True))
    return [results.get(i, xs[i]) for i in range(count, len(xs))]


@reader("scan", blind=True)
def _scan(graph: Graph, eqn: Any, *xs: int) -> list[int]:
    """A loop that also carries the stacked results and its counter."""
    step, length = read(eqn.params["jaxpr"]), eqn.params["length"]
    types = [type_of(v.aval) for v in eqn.outvars]
    carried = sum(a == b for a, b in zip(types, step.results, strict=True))
    whole = sum(graph.types[x] == like for x, like in zip(xs, step.inputs, strict=True))
    consts, carry, stacks = xs[: whole - carried], xs[whole - carried : whole], xs[whole:]
    blanks = [spread(graph, graph.const(0, t.kind), t.shape, ()) for t in types[carried:]]
    if not length:
        return [*carry, *blanks]
    args = [*stacks, *consts, *carry, *blanks, graph.const(0, "i64")]
    test, body = (Graph(graph.types[x] for x in args) for _ in range(2))
    counter, zero = len(args) - 1, body.const(0, "i64")
    i = (
        applied(body, "sub", body.const(length - 1, "i64"), counter)
        if eqn.params["reverse"]
        else counter
    )
    at = lambda x: [i] + [zero] * (len(body.types[x].shape) - 1)

    def row(x: int) -> int:
        shape, kind = body.types[x]
        taken = body.one("dynamic_slice", [x, *at(x)], Type((1, *shape[1:]), kind))
        return reshaped(body, taken, shape[1:])

    def put(x: int, new: int) -> int:
        new = reshaped(body, new, (1, *body.types[new].shape))
        return body.one("dynamic_update_slice", [x, new, *at(x)], body.types[x])

    rows = map(row, body.inputs[: len(stacks)])
    outputs = body.inline(step, [*body.inputs[len(stacks) : len(xs)], *rows])
    stacked = map(put, body.inputs[len(xs) : -1], outputs[carried:])
    new = [
        *outputs[:carried],
        *stacked,
        applied(body, "add", counter, body.const(1, "i64")),
    ]
    going = applied(test, "lt", counter, test.const(length, "i64"), kind="b")
    return _loop(graph, test.block([going]), body.block(new), args)[:-1]


@reader("unvmap_any", "unvmap_max", "unvmap_all")
def _unvmap(graph: Graph, eqn: Any, x: int) -> int:
    """Equinox's reductions over every `vmap`, of which the lanes are one."""
    flip = lambda x: applied(graph, "not", x) if eqn.primitive.name == "unvmap_all" else x
    x = flip(converted(graph, x, type_of(eqn.outvars[0].aval).kind))
    x = reduced(graph, "max", x, range(len(graph.types[x].shape)))
    return flip(graph.one("across", [x], graph.types[x]))
