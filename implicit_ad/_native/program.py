"""What a kernel is made from: a block of operations on numbered arrays.

A block is a pure function. Its values are numbered in order: first its inputs, and then
the results of each operation. Equal blocks are one object, so they
are compiled once however often they were traced.
"""

import dataclasses
import functools
import hashlib
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]

DTYPES = {
    "b": np.dtype(bool),
    **{f"{k}{8 * n}": np.dtype(f"{k}{n}") for k in "iu" for n in (1, 2, 4, 8)},
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
KINDS = {dtype: kind for kind, dtype in DTYPES.items()}
# An array of at most so many entries is held in registers, with an instruction for each.
SMALL = 12
# About how many instructions it takes to write a loop.
_LOOP = 12


class Unsupported(Exception):
    """A program that stays with XLA."""


class Type(NamedTuple):
    shape: Shape
    kind: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.kind].itemsize


class Op(NamedTuple):
    name: str
    args: tuple[int, ...]
    types: tuple[Type, ...]
    attrs: Any = None
    blocks: tuple["Block", ...] = ()


@dataclasses.dataclass(eq=False, repr=False)
class Block:
    inputs: tuple[Type, ...]
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    # What analyses have found, by their own keys.
    facts: dict = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return self.digest

    @functools.cached_property
    def digest(self) -> str:
        """The same in every process."""
        rows = [(*op[:2], *map(tuple, op.types), *op[3:]) for op in self.ops]
        text = repr((tuple(map(tuple, self.inputs)), rows, self.outputs))
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    @functools.cached_property
    def types(self) -> list[Type]:
        """Of every value."""
        return [*self.inputs, *(t for op in self.ops for t in op.types)]

    @property
    def results(self) -> tuple[Type, ...]:
        return tuple(self.types[i] for i in self.outputs)

    @functools.cached_property
    def last_uses(self) -> list[int]:
        """For each value, the last operation that reads it. Outputs outlast them all."""
        last = [-1] * len(self.types)
        for position, op in enumerate(self.ops):
            for i in op.args:
                last[i] = position
        for i in self.outputs:
            last[i] = len(self.ops)
        return last

    @functools.cached_property
    def weight(self) -> int:
        """About how many instructions it takes, without the functions that it calls."""
        return sum(map(_weight, self.ops))

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Those of its operations, at any depth."""
        inner = (block.names for op in self.ops for block in op.blocks)
        return frozenset(op.name for op in self.ops).union(*inner)


def _weight(op: Op) -> int:
    if op.name in ("const", "iota", "view", "reshape"):
        return 0
    if op.name == "scalars":
        return len(op.attrs.nodes)
    own = sum(min(t.size, _LOOP) for t in op.types)
    if op.name == "call":
        return own + len(op.args)
    return own + sum(block.weight for block in op.blocks)


_blocks = weakref.WeakValueDictionary[tuple, Block]()


def _interned(inputs: Sequence[Type], ops: Sequence[Op], outputs: Iterable[int]) -> Block:
    parts = tuple(inputs), tuple(ops), tuple(outputs)
    return _blocks.setdefault(parts, Block(*parts))


class Graph:
    """A block in the making. It makes each operation once."""

    def __init__(self, inputs: Iterable[Type]) -> None:
        self.types = list(inputs)
        self.inputs = list(range(len(self.types)))
        self._results: dict[Op, list[int]] = {}
        self._makers: dict[int, Op] = {}

    def add(self, op: Op) -> list[int]:
        if (results := self._results.get(op)) is None:
            first = len(self.types)
            results = self._results[op] = list(range(first, first + len(op.types)))
            self.types += op.types
            self._makers[first] = op
        return results

    def one(self, name: str, args: Iterable[int], like: Type, attrs: Any = None) -> int:
        """An operation with one result."""
        return self.add(Op(name, tuple(args), (like,), attrs))[0]

    def maker(self, x: int) -> Op | None:
        """The operation whose first result is `x`."""
        return self._makers.get(x)

    def const(self, value: Any, kind: str) -> int:
        array = np.asarray(value, DTYPES[kind])
        return self.one("const", (), Type(array.shape, kind), array.tobytes())

    def inline(self, block: Block, args: Sequence[int]) -> list[int]:
        values = list(args)
        for op in block.ops:
            values += self.add(Op(op.name, tuple([values[i] for i in op.args]), *op[2:]))
        return [values[i] for i in block.outputs]

    def block(self, outputs: Iterable[int]) -> Block:
        return _interned(self.types[: len(self.inputs)], list(self._results), outputs)


def rebuilt(
    block: Block,
    inputs: Sequence[int],
    ops: Sequence[tuple[Op, Sequence[int]]],
    outputs: Any,
) -> Block:
    """A block of some of the values of `block`: each operation comes with its results."""
    new = {old: i for i, old in enumerate(inputs)}
    renumbered = []
    for op, results in ops:
        renumbered.append(Op(op.name, tuple([new[i] for i in op.args]), *op[2:]))
        for i in results:
            new[i] = len(new)
    types = [block.types[i] for i in inputs]
    return _interned(types, renumbered, (new[i] for i in outputs))
