"""Finding a field's switches in its jaxpr."""

import dataclasses
from typing import Any

import numpy as np

from ..._compile.jaxprs import equations, fingerprint, has_code
from ..._compile.tracing import Program
from ..._compile.unstable import Literal
from .continuity import Value, is_continuous
from .kinds import EQUALITIES, Kind, bodies, is_real, kind_of

_REPEATING = "sin", "cos", "tan", "rem", "floor", "ceil", "round"


@dataclasses.dataclass(frozen=True)
class Site:
    """One operation with `size` switches. `path` numbers the equations, and the bodies,
    that lead to it. It is `timed` if it reads the time alone, and has a last change."""

    path: tuple[int, ...]
    size: int
    kind: Kind
    jump: bool
    timed: bool


def find_sites(program: Program) -> tuple[Site, ...]:
    """The switches of `program(*consts, t, y)` that can change along a solution."""
    if not any(map(kind_of, equations(program.jaxpr))):
        return ()
    graph = _Graph()
    known = lambda v: graph.number(program.numbers[v]) if v in program.numbers else None
    consts = [known(v) or graph.add(Value()) for v in program.jaxpr.invars[:-2]]
    state = [graph.add(Value(moves=True, reads=frozenset(name))) for name in "ty"]
    outputs = graph.call(program.jaxpr, consts + state, ())
    order = _needed(list(graph.values.values()), outputs)
    switches = [s for s in graph.switches if s[1] and s[3] in order]
    zero = graph.number(0)
    boundary = lambda value: frozenset(value.inputs) - {zero}
    jumps = {
        value
        for _, _, kind, value in switches
        if not (value.name in EQUALITIES or kind.continuous)
        and not is_continuous(value, kind, order, outputs)
    }
    # An equality is a switch only beside a jump, since a solve is cut where it holds.
    cuts = set(map(boundary, jumps))
    jumps |= {v for *_, v in switches if v.name in EQUALITIES and boundary(v) in cuts}
    return tuple(
        Site(path, size, kind, value in jumps, value.reads == {"t"})
        for path, size, kind, value in switches
        if value in jumps or value.name not in EQUALITIES
    )


class _Graph:
    def __init__(self) -> None:
        self.values: dict[Any, Value] = {}
        self.switches: list[tuple[tuple[int, ...], int, Kind, Value]] = []

    def add(self, value: Value, key: Any = None) -> Value:
        return self.values.setdefault(value if key is None else key, value)

    def number(self, x: Any) -> Value:
        if np.ndim(x) or np.iscomplexobj(x):
            return self.add(Value())
        return self.add(Value("number", params=float(x)), float(x))

    def call(self, closed: Any, inputs: list[Value], path: tuple) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = {v: self.add(Value()) for v in jaxpr.constvars}
        known.update(zip(jaxpr.invars, inputs, strict=True))
        read = lambda v: self.number(v.val) if isinstance(v, Literal) else known[v]
        for i, eqn in enumerate(jaxpr.eqns):
            outputs = self._apply(eqn, list(map(read, eqn.invars)), (*path, i))
            known.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: Any, inputs: list[Value], path: tuple) -> list[Value]:
        name, kind, code = eqn.primitive.name, kind_of(eqn), bodies(eqn)
        if name == "cond":
            index, *rest = inputs
            branches = [self.call(body, rest, (*path, k)) for k, body in enumerate(code)]
            choose = lambda *xs: self._node("select_n", (index, *xs), {}, True, ())
            return list(map(choose, *branches))
        if code:
            return self.call(code[0], inputs, (*path, 0))
        constant = kind is not None and not (kind.continuous or name == "rem")
        holds_code = has_code([*eqn.params.values()])
        key = id(eqn) if holds_code else fingerprint(list(eqn.params.items()))
        outputs = [
            self._node(name, tuple(inputs), eqn.params, is_smooth, (key, k))
            for k, v in enumerate(eqn.outvars)
            for is_smooth in [not constant and _is_inexact(v)]
        ]
        if kind is not None and any(x.moves for x in inputs):
            self.switches.append((path, eqn.outvars[0].aval.size, kind, outputs[0]))
        return outputs

    def _node(self, name: str, inputs: tuple, params: Any, smooth: bool, key: Any) -> Any:
        reads = frozenset[str]().union(*(x.reads for x in inputs))
        reads |= {"repeats"} if reads and name in _REPEATING else set()
        moves = smooth and any(x.moves for x in inputs)
        return self.add(Value(name, inputs, params, moves, reads), (name, inputs, key))


def _is_inexact(variable: Any) -> bool:
    dtype = getattr(variable.aval, "dtype", None)
    return is_real(variable) or getattr(dtype, "kind", "") == "c"


def _needed(values: list[Value], outputs: list[Value]) -> dict[Value, None]:
    """The values on which the outputs depend, in order."""
    needed = set(outputs)
    for value in reversed(values):
        if value in needed:
            needed.update(value.inputs)
    return dict.fromkeys(value for value in values if value in needed)
