"""Running a graph as JAX's own operations, where there is no kernel to run it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._compile.mapping import Levels, mapped
from .graph import OPERATIONS, Graph

# XLA takes up to a millisecond to compile each operation, and a gradient holds about
# fifteen graphs. So it should be given none that is longer.
MAX_STRAIGHT = 1500


def straight(
    graph: Graph, arrays: list[Array], parts: Sequence[np.ndarray], levels: Levels
) -> list[Array]:
    """The values at the places in each of `parts`, from flat `arrays` under `levels` of
    `vmap`. The batch goes last while they are computed, so that it is contiguous."""
    arrays = [jnp.moveaxis(x, -1, 0) for x in arrays]
    entries = [(k, i) for k, x in enumerate(arrays) for i in range(len(x))]
    read = [entries[node[1]] for node in graph.nodes if node[0] == "input"]
    read += [(k, 0) for k in range(len(arrays))]  # Each batch axis must have an input.
    inputs = [jax.lax.index_in_dim(arrays[k], i, keepdims=False) for k, i in read]
    runs = [[(i, len([*run])) for i, run in itertools.groupby(part)] for part in parts]

    def compute(inputs: list[Array]) -> list[list[Array]]:
        values = _values(graph, iter(inputs), inputs[0].dtype)
        return [[values[i] for i, _ in part] for part in runs]

    def joined(values: list[Array], part: list) -> Array:
        rows = (jax.lax.broadcast(x, [n]) for x, (_, n) in zip(values, part, strict=True))
        return jnp.moveaxis(jax.lax.concatenate(list(rows), 0), 0, -1)

    levels = tuple(tuple(level[k] for k, _ in read) for level in levels)
    return list(map(joined, mapped(compute, levels)(inputs), runs))


def _values(graph: Graph, inputs: Iterator, dtype: Any) -> list:
    values: list[Any] = []
    for name, *operands in graph.nodes:
        if name == "input":
            values.append(next(inputs))
        elif name == "number":
            values.append(np.asarray(float(operands[0]), dtype))
        else:
            values.append(OPERATIONS[name](*(values[i] for i in operands)))
    return values
