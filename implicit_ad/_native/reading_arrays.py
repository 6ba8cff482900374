"""The readers of JAX's operations on arrays."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import operations  # noqa: F401
from .code import OPERATIONS
from .lanes import Batch
from .program import DTYPES, Block, Graph, Op, Type, Unsupported
from .reading import (
    DEFINITIONS,
    MAX_ENTRIES,
    applied,
    converted,
    limited,
    read,
    reader,
    reshaped,
    spread,
    transposed,
    type_of,
    view,
)

# A product of more terms takes some 50 µs, and gains from XLA's threads.
_MAX_TERMS = 2**21
_REDUCTIONS = {"sum": "add", "prod": "mul"} | {
    x: x for x in ("max", "min", "and", "or", "xor")
}


def _result(eqn: Any) -> Type:
    return type_of(eqn.outvars[0].aval)


@reader(*(OPERATIONS.keys() - {"convert", "bitcast"}), "add_any")
def _pointwise(graph: Graph, eqn: Any, *xs: int) -> int:
    name, like, attrs = eqn.primitive.name, limited(_result(eqn)), None
    if name == "integer_pow":
        attrs = int(eqn.params["y"])
    elif name == "round":
        attrs = eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    elif name == "mul":
        xs = tuple(converted(graph, x, like.kind) for x in xs)
    return graph.one("add" if name == "add_any" else name, xs, like, attrs)


@reader("convert_element_type")
def _convert(graph: Graph, eqn: Any, x: int) -> int:
    return converted(graph, x, _result(eqn).kind)


@reader("bitcast_convert_type")
def _bitcast(graph: Graph, eqn: Any, x: int) -> int:
    if (like := _result(eqn)).shape != graph.types[x].shape:
        raise Unsupported("a bitcast between sizes")
    return graph.one("bitcast", [x], limited(like), like.kind)


@reader("optimization_barrier", blind=True)
def _barrier(graph: Graph, eqn: Any, *xs: int) -> list[int]:
    return [graph.one("barrier", [x], graph.types[x]) for x in xs]


@reader("copy", "device_put", "stop_gradient", "name", blind=True)
def _same(graph: Graph, eqn: Any, *xs: int) -> list[int]:
    return list(xs)


@reader("empty", "empty2", blind=True)
def _empty(graph: Graph, eqn: Any) -> int:
    shape, kind = _result(eqn)
    return spread(graph, graph.const(0, kind), shape, ())


@reader("iota")
def _iota(graph: Graph, eqn: Any) -> int:
    shape, kind = _result(eqn)
    steps = tuple(int(i == eqn.params["dimension"]) for i in range(len(shape)))
    return converted(graph, graph.one("iota", [], Type(shape, "i64"), steps), kind)


@reader("broadcast_in_dim")
def _broadcast(graph: Graph, eqn: Any, x: int) -> int:
    return spread(graph, x, _result(eqn).shape, eqn.params["broadcast_dimensions"])


@reader("transpose")
def _transpose(graph: Graph, eqn: Any, x: int) -> int:
    return transposed(graph, x, eqn.params["permutation"])


@reader("reshape", "squeeze")
def _reshape(graph: Graph, eqn: Any, x: int) -> int:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        x = transposed(graph, x, eqn.params["dimensions"])
    return reshaped(graph, x, _result(eqn).shape)


@reader("slice")
def _slice(graph: Graph, eqn: Any, x: int) -> int:
    shape = _result(eqn).shape
    steps = eqn.params["strides"] or [1] * len(shape)
    return view(graph, x, shape, list(enumerate(steps)), eqn.params["start_indices"])


@reader("rev")
def _reverse(graph: Graph, eqn: Any, x: int) -> int:
    shape, axes = graph.types[x].shape, eqn.params["dimensions"]
    first = [(n - 1) * (i in axes) for i, n in enumerate(shape)]
    return view(
        graph, x, shape, [(i, 1 - 2 * (i in axes)) for i in range(len(shape))], first
    )


def pieces(graph: Graph, x: int, axis: int, shapes: Sequence) -> list[int]:
    """`x` cut along an `axis`, which the `shapes` may lack if it has one entry."""
    rank, start, results = len(graph.types[x].shape), 0, []
    for shape in shapes:
        axes = [(i, 1) for i in range(rank) if i != axis or len(shape) == rank]
        results.append(
            view(graph, x, shape, axes, [start * (i == axis) for i in range(rank)])
        )
        start += shape[axis] if len(shape) == rank else 1
    return results


@reader("split", "unstack")
def _split(graph: Graph, eqn: Any, x: int) -> list[int]:
    return pieces(graph, x, eqn.params["axis"], [v.aval.shape for v in eqn.outvars])


def joined(graph: Graph, xs: Sequence[int], axis: int, like: Type) -> int:
    """`xs` end to end along an `axis`, which is new if they lack it."""
    rank, start, parts, places = len(like.shape), 0, [], []
    for x in xs:
        if len(shape := graph.types[x].shape) < rank:
            x = reshaped(graph, x, (*shape[:axis], 1, *shape[axis:]))
        parts.append(x)
        places.append((tuple(start * (i == axis) for i in range(rank)), (1,) * rank))
        start += graph.types[x].shape[axis]
    return (
        parts[0]
        if len(xs) == 1
        else graph.one("assemble", parts, limited(like), tuple(places))
    )


@reader("concatenate", "stack")
def _concatenate(graph: Graph, eqn: Any, *xs: int) -> int:
    return joined(
        graph, xs, int(eqn.params.get("axis", eqn.params.get("dimension"))), _result(eqn)
    )


@reader("tile")
def _tile(graph: Graph, eqn: Any, x: int) -> int:
    pairs = zip(eqn.params["reps"], graph.types[x].shape, strict=True)
    shape = [int(n) for pair in pairs for n in pair]
    return reshaped(
        graph,
        spread(graph, x, shape, range(1, len(shape), 2)),
        limited(_result(eqn)).shape,
    )


@reader("pad")
def _pad(graph: Graph, eqn: Any, x: int, value: int) -> int:
    like, first, counts, places, steps = limited(_result(eqn)), [], [], [], []
    sizes = zip(
        graph.types[x].shape, like.shape, eqn.params["padding_config"], strict=True
    )
    for n, total, (low, _, gap) in sizes:
        # Negative padding cuts entries off.
        spots = [
            (i, at) for i in range(n) if 0 <= (at := int(low + i * (gap + 1))) < total
        ]
        first.append(spots[0][0] if spots else 0)
        places.append(spots[0][1] if spots else 0)
        counts.append(len(spots))
        steps.append(int(gap + 1))
    kept, rank = (
        view(graph, x, counts, [(i, 1) for i in range(len(counts))], first),
        len(counts),
    )
    if graph.types[kept] == like:
        return kept
    layout = ((0,) * rank, (1,) * rank), (tuple(places), tuple(steps))
    return graph.one(
        "assemble", [spread(graph, value, like.shape, ()), kept], like, layout
    )


@reader("dynamic_slice", "dynamic_update_slice")
def _dynamic(graph: Graph, eqn: Any, *xs: int) -> int:
    updates = eqn.primitive.name == "dynamic_update_slice"
    limited(graph.types[xs[1]] if updates else _result(eqn))
    return graph.one(eqn.primitive.name, xs, _result(eqn))


def _places(
    graph: Graph, operand: Type, indices: int, shape: Sequence[int], numbers: Sequence
) -> tuple[int, int]:
    """For each entry of the windows that a gather reads or a scatter writes, its place in
    the flat `operand` once its window is moved inside, and whether that was inside."""
    window_axes, collapsed, indexed, operand_batch, index_batch = numbers
    strides = [math.prod(operand.shape[i + 1 :]) for i in range(len(operand.shape))]
    spanned = [i for i in range(len(strides)) if i not in (*collapsed, *operand_batch)]
    others = [i for i in range(len(shape)) if i not in window_axes]
    along = dict(zip(spanned, window_axes, strict=True))
    along |= {i: others[k] for i, k in zip(operand_batch, index_batch, strict=True)}
    steps = {k: strides[i] for i, k in along.items()}
    like = limited(Type(tuple(shape), "i64"))
    places = graph.one(
        "iota", [], like, tuple(steps.get(k, 0) for k in range(len(shape)))
    )
    index_shape, kind = graph.types[indices]
    columns = pieces(
        graph, indices, len(index_shape) - 1, [index_shape[:-1]] * len(indexed)
    )
    start, inside = graph.const(0, "i64"), graph.const(True, "b")
    for axis, column in zip(indexed, columns, strict=True):
        most = operand.shape[axis] - (shape[along[axis]] if axis in along else 1)
        column = converted(graph, column, wide := f"{kind[0]}64")
        moved = applied(
            graph, "clamp", graph.const(0, wide), column, graph.const(most, wide)
        )
        inside = applied(
            graph, "and", inside, applied(graph, "eq", moved, column, kind="b")
        )
        term = applied(
            graph,
            "mul",
            converted(graph, moved, "i64"),
            graph.const(strides[axis], "i64"),
        )
        start = applied(graph, "add", start, term)
    start, inside = (
        spread(graph, x, shape, others if indexed else ()) for x in (start, inside)
    )
    return applied(graph, "add", places, start), inside


@reader("gather")
def _gather(graph: Graph, eqn: Any, x: int, indices: int) -> int:
    like, operand, mode = _result(eqn), graph.types[x], eqn.params["mode"].name
    if not operand.size or mode == "ONE_HOT":
        raise Unsupported("a gather from nothing, or by products")
    places, inside = _places(
        graph, operand, indices, like.shape, eqn.params["dimension_numbers"]
    )
    result = graph.one("take", [reshaped(graph, x, [operand.size]), places], like)
    if mode != "FILL_OR_DROP":
        return result
    return applied(
        graph,
        "select_n",
        inside,
        graph.const(eqn.params["fill_value"], like.kind),
        result,
    )


@reader(*(f"scatter{name}" for name in ("", "-add", "-sub", "-mul", "-min", "-max")))
def _scatter(graph: Graph, eqn: Any, x: int, indices: int, updates: int) -> int:
    operand, shape, params = graph.types[x], graph.types[updates].shape, eqn.params
    if not (operand.size and math.prod(shape)):
        return x
    places, inside = _places(graph, operand, indices, shape, params["dimension_numbers"])
    if params["mode"].name == "CLIP":
        inside = spread(graph, graph.const(True, "b"), shape, ())
    if params["update_jaxpr"] is None:
        combine = Graph([Type((), operand.kind)] * 2).block([1])
    else:
        combine = _of_scalars(params["update_jaxpr"])
    flat = reshaped(graph, x, [operand.size])
    op = Op(
        "scatter", (flat, places, inside, updates), (graph.types[flat],), None, (combine,)
    )
    return reshaped(graph, graph.add(op)[0], operand.shape)


def _of_scalars(jaxpr: Any) -> Block:
    if getattr(jaxpr, "constvars", None) and not getattr(jaxpr, "consts", None):
        raise Unsupported("a combination that closes over arrays")
    block = read(jaxpr)
    if not block.names <= {*OPERATIONS, "const"} or any(t.shape for t in block.types):
        raise Unsupported("a combination that is not pointwise")
    return block


def _reduction(
    graph: Graph, xs: Sequence[int], axes: Iterable[int], combine: Block
) -> list[int]:
    like, axes = graph.types[xs[0]], tuple(sorted(map(int, axes)))
    if like.size > 4 * MAX_ENTRIES:
        raise Unsupported("a large reduction")
    shape = tuple(n for i, n in enumerate(like.shape) if i not in axes)
    types = tuple(Type(shape, t.kind) for t in combine.results)
    return graph.add(Op("reduce", tuple(xs), types, axes, (combine,)))


@reader("reduce")
def _reduce(graph: Graph, eqn: Any, *xs: int) -> list[int]:
    return _reduction(
        graph, xs, eqn.params["dimensions"], _of_scalars(eqn.params["jaxpr"])
    )


@reader(*(f"reduce_{name}" for name in _REDUCTIONS))
def _named_reduce(graph: Graph, eqn: Any, x: int) -> int:
    name = _REDUCTIONS[eqn.primitive.name.removeprefix("reduce_")]
    return reduced(graph, name, x, eqn.params["axes"])


def reduced(graph: Graph, name: str, x: int, axes: Sequence[int]) -> int:
    if not axes:
        return x
    kind = graph.types[x].kind
    low, high = {"f": (-np.inf, np.inf), "b": (False, True)}.get(kind[0], (0, 0))
    if kind[0] in "iu":
        low, high = np.iinfo(DTYPES[kind]).min, np.iinfo(DTYPES[kind]).max
    neutral = {"mul": 1, "max": low, "min": high, "and": -1 if kind[0] == "i" else high}
    pair = Graph([Type((), kind)] * 2)
    combine = pair.block([applied(pair, name, *pair.inputs)])
    return _reduction(graph, [x, graph.const(neutral.get(name, 0), kind)], axes, combine)[
        0
    ]


@reader("dot_general")
def _dot(graph: Graph, eqn: Any, *xs: int) -> int:
    (summed, batch), like = eqn.params["dimension_numbers"], limited(_result(eqn))
    if isinstance(eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        raise Unsupported("a product by a named algorithm")
    operands, own = [], []
    for x, last, first in zip(xs, summed, batch, strict=True):
        own.append(
            [i for i in range(len(graph.types[x].shape)) if i not in (*first, *last)]
        )
        operands.append(
            transposed(graph, converted(graph, x, like.kind), [*first, *own[-1], *last])
        )
    terms, shared = (
        math.prod(graph.types[xs[0]].shape[i] for i in summed[0]),
        len(batch[0]),
    )
    if (
        terms * like.size > _MAX_TERMS
        or max(graph.types[x].size for x in xs) > 4 * MAX_ENTRIES
    ):
        raise Unsupported("a large product")
    if terms != 1:
        return graph.one("dot", operands, like, (shared, len(summed[0])))
    middle, rank = shared + len(own[0]), len(like.shape)
    places = range(middle), [*range(shared), *range(middle, rank)]
    pairs = zip(operands, places, strict=True)
    return applied(
        graph, "mul", *(spread(graph, x, like.shape, axes) for x, axes in pairs)
    )


def _for_each_matrix(graph: Graph, eqn: Any, xs: Sequence[int], build: Any) -> list[int]:
    """`build(graph, result types, *matrices)` over any leading axes."""
    sizes = graph.types[xs[0]].shape[:-2]
    if not all(graph.types[x].size for x in xs):
        raise Unsupported("an empty matrix")
    member = lambda t: limited(Type(t.shape[len(sizes) :], t.kind))
    inner, types = (
        Graph(member(graph.types[x]) for x in xs),
        [type_of(v.aval) for v in eqn.outvars],
    )
    block = inner.block(build(inner, tuple(map(member, types)), *inner.inputs))
    if not sizes:
        return graph.inline(block, xs)
    batch = Batch(sizes, ((True,) * len(sizes),) * len(xs), threads=False)
    return graph.add(Op("each", tuple(xs), tuple(types), batch, (block,)))


@reader("lu", "cholesky")
def _factorise(graph: Graph, eqn: Any, x: int) -> list[int]:
    build = lambda inner, types, x: inner.add(Op(eqn.primitive.name, (x,), types))
    return _for_each_matrix(graph, eqn, [x], build)


@reader("triangular_solve")
def _triangular_solve(graph: Graph, eqn: Any, *xs: int) -> list[int]:
    left, unit = eqn.params["left_side"], eqn.params["unit_diagonal"]
    flipped = eqn.params["transpose_a"] == left

    def build(inner: Graph, _: Any, a: int, b: int) -> list[int]:
        turned = lambda x, wanted: transposed(inner, x, (1, 0)) if wanted else x
        a, b = turned(a, flipped), turned(b, not left)
        if inner.types[b].size * inner.types[b].shape[0] > _MAX_TERMS:
            raise Unsupported("a large triangular solve")
        attrs = eqn.params["lower"] != flipped, unit
        return [
            turned(inner.one("triangular_solve", [a, b], inner.types[b], attrs), not left)
        ]

    return _for_each_matrix(graph, eqn, xs, build)


def _cumulative(combine: Any) -> Any:
    def define(x: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
        limited(type_of(jax.typeof(x)))
        if x.shape[axis] < 2:
            return x
        rows = jnp.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
        later = lax.scan(
            lambda total, row: (combine(total, row),) * 2, rows[0], rows[1:]
        )[1]
        return jnp.moveaxis(
            jnp.concatenate([rows[:1], later])[:: -1 if reverse else 1], 0, axis
        )

    return define


def _sort(
    *xs: jax.Array, dimension: int, is_stable: bool, num_keys: int
) -> list[jax.Array]:
    """Each entry goes after as many as precede it. NaN is last."""
    n = xs[0].shape[dimension]
    if n * xs[0].size > MAX_ENTRIES or any(x.dtype.kind == "c" for x in xs):
        raise Unsupported("a long sort, or one of complex numbers")
    rows = [jnp.moveaxis(x, dimension, -1) for x in xs]
    index = lambda axis: lax.broadcasted_iota(
        np.int32, (*rows[0].shape, n), xs[0].ndim + axis
    )
    precedes = index(0) < index(-1)
    for key in reversed(rows[:num_keys]):
        a, b = key[..., None, :], key[..., None]
        less, equal = (a < b) | ((a == a) & (b != b)), (a == b) | ((a != a) & (b != b))
        precedes = less | (equal & precedes)
    ranks = precedes.sum(axis=-1, dtype=np.int32)
    order = jnp.where(ranks[..., None, :] == index(-1), index(0), 0).sum(
        axis=-1, dtype=np.int32
    )
    pick = lambda row: jnp.take_along_axis(row, order, -1, mode="promise_in_bounds")
    return [jnp.moveaxis(pick(row), -1, dimension) for row in rows] if n > 1 else list(xs)


def _top_k(x: jax.Array, *, k: int, axis: int = -1, **_: Any) -> list[jax.Array]:
    """The first of equal entries comes first."""
    axis %= x.ndim
    index = lax.broadcasted_iota(np.int32, x.shape, axis)
    values, places = lax.sort([x, -index], axis, num_keys=2)
    first = lambda x: lax.slice_in_dim(jnp.flip(x, axis), 0, k, axis=axis)
    return [first(values), -first(places)]


DEFINITIONS.update(
    cumsum=_cumulative(lax.add),
    cumprod=_cumulative(lax.mul),
    cummax=_cumulative(lax.max),
    cummin=_cumulative(lax.min),
    sort=_sort,
    top_k=_top_k,
)
