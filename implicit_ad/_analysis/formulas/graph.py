"""Graphs of scalar operations on one type of number. A truth value is zero or one."""

import dataclasses
import functools
import hashlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

# ("input", key), ("number", its repr), or an operation's name and its operands' places.
Node = tuple


def _test(compare: Any) -> Any:
    return lambda a, b: lax.convert_element_type(compare(a, b), a.dtype)


_SMOOTH = "add sub mul div neg exp expm1 log log1p sqrt pow sin cos tanh logistic"
_FOLDED = "add", "sub", "mul", "neg"
OPERATIONS = {
    **{name: getattr(lax, name) for name in f"{_SMOOTH} abs max min sign".split()},
    **{name: _test(getattr(lax, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "select_n": lambda which, a, b: lax.select(which != jnp.zeros_like(which), b, a),
    "stop_gradient": lambda a: a,
}


@dataclasses.dataclass(frozen=True)
class Graph:
    """Its `outputs` are places in `nodes`, each of which reads only earlier ones. An
    input's key is its position among all the inputs."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Graph({self.size} operations, {self._digest})"

    @functools.cached_property
    def _digest(self) -> str:
        text = repr((self.nodes, self.outputs))
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.nodes, self.outputs))

    @functools.cached_property
    def size(self) -> int:
        return sum(node[0] in OPERATIONS for node in self.nodes)

    def inputs_read(self) -> list[frozenset[int]]:
        """Those on which each output depends."""
        found: list[frozenset[int]] = []
        for name, *operands in self.nodes:
            parts = [found[i] for i in operands] if name in OPERATIONS else []
            found.append(frozenset(operands if name == "input" else ()).union(*parts))
        return [found[i] for i in self.outputs]


class Builder:
    """Makes each node once. Its methods take and give the nodes' places."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._places: dict[Node, int] = {}
        self.zero, self.one = self.number(0), self.number(1)

    def input(self, key: Any) -> int:
        return self._place(("input", key))

    def number(self, value: Any) -> int:
        return self._place(("number", repr(float(value) + 0.0)))

    def __call__(self, name: str, *operands: int) -> int:
        """An operation. A zero that was written as a number annuls even infinity."""
        a, b = operands[0], operands[-1]
        numbers = [self.nodes[i][1] for i in operands if self.nodes[i][0] == "number"]
        if name in _FOLDED and len(numbers) == len(operands):
            return self.number(getattr(operator, name)(*map(float, numbers)))
        if name == "pow" and self.nodes[b] in (("number", "1.0"), ("number", "2.0")):
            return a if b == self.one else self("mul", a, a)
        if name in ("add", "mul") and b < a:
            operands = a, b = b, a
        if name == "mul" and a in (self.zero, self.one):
            return b if a == self.one else a
        if name == "add" and a == self.zero:
            return b
        if (name, b) in (("sub", self.zero), ("div", self.one)):
            return a
        if name == "select_n" and operands[1] == b:
            return b
        if name == "neg" and self.nodes[a][0] == "neg":
            return self.nodes[a][1]
        return self._place((name, *operands))

    def _place(self, node: Node) -> int:
        place = self._places.setdefault(node, len(self.nodes))
        if place == len(self.nodes):
            self.nodes.append(node)
        return place

    def insert(self, graph: Graph, inputs: Sequence[int]) -> list[int]:
        """The place of each node of `graph`, on these `inputs`."""
        places: list[int] = []
        for name, *operands in graph.nodes:
            if name == "input":
                places.append(inputs[operands[0]])
            elif name == "number":
                places.append(self._place((name, *operands)))
            else:
                places.append(self(name, *(places[i] for i in operands)))
        return places

    def needed(self, outputs: Iterable[int]) -> list[int]:
        """The places on which `outputs` depend, in order."""
        found = set(outputs)
        for place in range(max(found, default=0), -1, -1):
            if place in found and self.nodes[place][0] in OPERATIONS:
                found.update(self.nodes[place][1:])
        return sorted(found)

    def graph(self, outputs: Sequence[int], position: Any = lambda key: key) -> Graph:
        """What `outputs` need. `position` numbers the inputs by their keys."""
        places = {old: new for new, old in enumerate(self.needed(outputs))}

        def renumbered(name: str, *operands: Any) -> Node:
            if name == "input":
                return name, position(*operands)
            return name, *(operands if name == "number" else map(places.get, operands))

        nodes = tuple(renumbered(*self.nodes[place]) for place in places)
        return Graph(nodes, tuple(places[place] for place in outputs))


@functools.lru_cache(maxsize=16)
def in_real_parts(graph: Graph) -> Graph:
    """A graph of complex arithmetic, on each number's real and imaginary parts."""
    f, values = Builder(), list[tuple[int, int]]()

    def product(a: int, b: int, c: int, d: int) -> tuple[int, int]:
        return f("sub", f("mul", a, c), f("mul", b, d)), f(
            "add", f("mul", a, d), f("mul", b, c)
        )

    def reciprocal(a: int, b: int) -> tuple[int, int]:
        """Scaled, so that no square overflows."""
        unit = f("div", f.one, f("max", f("abs", a), f("abs", b)))
        a, b = f("mul", a, unit), f("mul", b, unit)
        factor = f("div", unit, f("add", f("mul", a, a), f("mul", b, b)))
        return f("mul", a, factor), f("neg", f("mul", b, factor))

    for name, *xs in graph.nodes:
        if name == "input":
            values.append((f.input(2 * xs[0]), f.input(2 * xs[0] + 1)))
        elif name == "number":
            values.append((f.number(xs[0]), f.zero))
        elif name in ("mul", "div"):
            right = values[xs[1]] if name == "mul" else reciprocal(*values[xs[1]])
            values.append(product(*values[xs[0]], *right))
        else:
            assert name in ("add", "sub", "neg")
            real, imag = zip(*(values[i] for i in xs), strict=True)
            values.append((f(name, *real), f(name, *imag)))
    return f.graph([part for i in graph.outputs for part in values[i]])
