"""Running a graph: a small one as straight-line code, and a large one from a table."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..calls import one_kernel
from ..kernel import unfusing
from ..mapping import Levels, mapped
from ..trees import take
from .graph import OPERATIONS, Graph

Parts = Sequence[np.ndarray]

# Straight-line code is six times as quick as the table, but XLA takes up to a millisecond
# to compile each operation, and a gradient holds about fifteen graphs.
MAX_STRAIGHT = 1500
# What a trip of the table's loop costs beside its operations, in operations.
_TRIP = 2


def straight(
    graph: Graph, arrays: list[Array], parts: Parts, levels: Levels, cpu: bool
) -> list[Array]:
    """The values at the places in each of `parts`, from flat `arrays` under `levels` of
    `vmap`. The batch goes last while they are computed, so that it is contiguous."""
    arrays = [jnp.moveaxis(x, -1, 0) for x in arrays]
    arrays, keep = unfusing(arrays) if cpu else (arrays, lambda x: x)
    entries = [(k, i) for k, x in enumerate(arrays) for i in range(len(x))]
    read = [entries[node[1]] for node in graph.nodes if node[0] == "input"]
    read += [(k, 0) for k in range(len(arrays))]  # Each batch axis must have an input.
    inputs = [jax.lax.index_in_dim(arrays[k], i, keepdims=False) for k, i in read]
    runs = [[(i, len([*run])) for i, run in itertools.groupby(part)] for part in parts]

    def compute(inputs: list[Array]) -> list[list[Array]]:
        values = _values(graph, iter(inputs), keep, inputs[0].dtype)
        return [[values[i] for i, _ in part] for part in runs]

    def joined(values: list[Array], part: list) -> Array:
        rows = (jax.lax.broadcast(x, [n]) for x, (_, n) in zip(values, part, strict=True))
        return jnp.moveaxis(jax.lax.concatenate(list(rows), 0), 0, -1)

    levels = tuple(tuple(level[k] for k, _ in read) for level in levels)
    return list(map(joined, mapped(compute, levels)(inputs), runs))


def _values(graph: Graph, inputs: Iterator, keep: Callable, dtype: Any) -> list:
    reads = collections.Counter(graph.outputs)
    reads.update(i for name, *xs in graph.nodes if name in OPERATIONS for i in {*xs})
    values: list[Any] = []
    for place, (name, *operands) in enumerate(graph.nodes):
        if name == "input":
            value = next(inputs)
        elif name == "number":
            value = np.asarray(float(operands[0]), dtype)
        else:
            value = OPERATIONS[name](*(values[i] for i in operands))
            shared = reads[place] > 1 and name in ("add", "sub", "mul")
            value = keep(value) if shared else value
        values.append(value)
    return values


def tabulated(graph: Graph, parts: Parts, arrays: list[Array]) -> list[Array]:
    """The same by a loop, each of whose trips makes several operations of one kind."""
    table, dtype = _table(graph, sum(x.size for x in arrays)), arrays[0].dtype
    known: list[Any] = [*arrays, table.numbers.astype(dtype)]
    *_, start = ends = list(itertools.accumulate(x.size for x in known))
    (trips, _, width), signs = table.operands.shape, table.signs.astype(dtype)

    def trip(i: Array, values: Array) -> Array:
        operands, sign, kind = take((table.operands, signs, table.kind), i)
        a, b, c = (_pick(values, places) for places in operands)
        kinds = [functools.partial(_apply, name, sign, a, b, c) for name in table.kinds]
        new = jax.lax.switch(kind, kinds)
        return jax.lax.dynamic_update_slice(
            values, new, [start + width * i], allow_negative_indices=False
        )

    def run() -> Array:
        # XLA would make a padding of these updates, which takes longer than the loop.
        values = jax.lax.optimization_barrier(jnp.zeros(start + trips * width, dtype))
        for x, end in zip(known, ends, strict=True):
            values = jax.lax.dynamic_update_slice(values, x, [np.int32(end - x.size)])
        values = jax.lax.fori_loop(np.int32(0), np.int32(trips), trip, values)
        return _pick(values, table.outputs)

    return list(jax.lax.split(one_kernel(run), list(map(len, parts))))


def _apply(kind: str, sign: Array, a: Array, b: Array, c: Array) -> Array:
    if kind == "product":
        return sign * a * b + c
    count = 3 if kind == "select_n" else 2 if kind in _BINARY else 1
    return OPERATIONS[kind](*(a, b, c)[:count])


_BINARY = "div", "pow", "max", "min", "lt", "le", "gt", "ge", "eq", "ne"


def _pick(values: Array, places: Any) -> Array:
    layout = jax.lax.GatherDimensionNumbers((), (0,), (0,))
    return jax.lax.gather(values, places[:, None], layout, (1,), mode="promise_in_bounds")


@dataclasses.dataclass(frozen=True)
class _Table:
    """The values are the inputs, the `numbers`, and then the results of each trip. A trip
    has a `kind` among the `kinds`, and three `operands` and a sign for each result."""

    numbers: np.ndarray
    kinds: tuple[str, ...]
    kind: np.ndarray
    operands: np.ndarray
    signs: np.ndarray
    outputs: np.ndarray


@functools.lru_cache(maxsize=64)
def _table(graph: Graph, count: int) -> _Table:
    nodes = (*graph.nodes, ("number", "1.0"), ("number", "-0.0"))
    steps = _steps(nodes, graph.outputs)
    depths, batches = dict[int, int](), collections.defaultdict(list)
    for place, (kind, _, *operands) in steps.items():
        depths[place] = 1 + max(depths.get(i, 0) for i in operands)
        batches[depths[place], kind].append(place)
    cost = lambda w: sum(-(-len(x) // w) for x in batches.values()) * (w + _TRIP)
    width = min((1, 2, 4, 8, 16, 32), key=cost)
    trips = [
        np.resize(batch[i : i + width], width).tolist()
        for _, batch in sorted(batches.items())
        for i in range(0, len(batch), width)
    ]
    numbers = [i for i, node in enumerate(nodes) if node[0] == "number"]
    slots = np.array([node[1] if node[0] == "input" else 0 for node in nodes], np.uint32)
    filled = np.concatenate([numbers, *trips])
    slots[filled] = count + np.arange(len(filled))
    rows = np.array([[steps[i][1:] for i in trip] for trip in trips]).transpose(0, 2, 1)
    kinds, kind = np.unique([steps[trip[0]][0] for trip in trips], return_inverse=True)
    return _Table(
        numbers=np.array([float(nodes[i][1]) for i in numbers]),
        kinds=tuple(kinds.tolist()),
        kind=kind.astype(np.int32),
        operands=slots[rows[:, 1:]],
        signs=rows[:, 0].astype(np.int8),
        outputs=slots[list(graph.outputs)],
    )


def _steps(nodes: Sequence[tuple], outputs: Sequence[int]) -> dict[int, tuple]:
    """Each operation's kind, sign and three operands. Sums and products are all one kind,
    `sign * a * b + c`. The last two nodes are one and zero."""
    one, zero = len(nodes) - 2, len(nodes) - 1
    reads = collections.Counter(outputs)
    reads.update(i for name, *xs in nodes if name in OPERATIONS for i in xs)
    absorbs = lambda i: nodes[i][0] == "mul" and reads[i] == 1
    steps: dict[int, tuple] = {}
    for place, (name, *xs) in enumerate(nodes):
        if name in ("add", "sub"):
            total, term = xs[::-1] if name == "add" and absorbs(xs[0]) else xs
            factors = steps.pop(term)[2:4] if absorbs(term) else (term, one)
            steps[place] = "product", 1 if name == "add" else -1, *factors, total
        elif name in ("mul", "neg"):
            steps[place] = "product", 1 if name == "mul" else -1, *(*xs, one)[:2], zero
        elif name in OPERATIONS:
            steps[place] = name, 1, *(*xs, one, one)[:3]
    return steps
