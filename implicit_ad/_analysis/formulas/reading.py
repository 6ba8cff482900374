"""Finding the scalar formulas in a jaxpr.

Arithmetic on single numbers becomes nodes of a graph, and so does whatever only picks
such numbers from arrays or puts them in. The rest stays as it is. The two alternate in as
few stages as they can, with one call of the graph in each.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._compile.jaxprs import as_function, interpret
from ..._compile.tracing import Traced
from ..._compile.trees import is_tracer
from ..._compile.unstable import eval_context, eval_jaxpr, with_inputs
from .calculus import slopes
from .call import Call, evaluate, formulas_p
from .graph import OPERATIONS, Builder

# Fewer operations are as quick to trace and to compile one by one.
_MIN_OPERATIONS = 12
# The entries of a larger array are not numbered.
_MAX_ENTRIES = 4096
# An array is put together in the graph if at most so many entries only pass through.
_MAX_PASSING = 32
_SAME = {"add_any": "add", "and": "min", "or": "max", "xor": "ne"}
_MOVES: dict[str, Any] = {
    "squeeze": lambda p, x: [x.squeeze(p["dimensions"])],
    "reshape": lambda p, x: [x.reshape(p["new_sizes"])],
    "concatenate": lambda p, *xs: [np.concatenate(xs, p["dimension"])],
    "stack": lambda p, *xs: [np.stack(xs, p["axis"])],
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "transpose": lambda p, x: [x.transpose(p["permutation"])],
    "slice": lambda p, x: [_sliced(x, **p)],
    "broadcast_in_dim": lambda p, x: [_broadcast(x, **p)],
}
_JOINS = "concatenate", "stack"
_INDEXING = "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add"


def with_formulas(fn: Traced) -> Traced:
    """`fn`, which runs with its formulas gathered. Its jaxpr stays as it was written."""
    program = copy.copy(fn.program)
    program.run = jax.jit(functools.partial(_run, program.jaxpr))
    return Traced(program, fn.consts)


def _run(jaxpr: Any, *inputs: Array) -> list[Array]:
    reader = _Reader(jaxpr)
    operations = sum(node[0] in OPERATIONS for node in reader.f.nodes)
    if operations >= _MIN_OPERATIONS or reader.joins_many:
        return reader.run(inputs, reader.outputs)
    return eval_jaxpr(jaxpr, (), *inputs)


class Jacobian:
    """The `entries` of the Jacobian of `fn` that can be non-zero, if it is formulas."""

    def __init__(self, fn: Callable[[Array], Array], y: Array) -> None:
        closed = jax.make_jaxpr(fn)(y)
        self._inputs = [*closed.consts, y]
        self._reader = reader = _Reader(closed.jaxpr)
        (out,), state = reader.outputs, reader.inputs[-1]
        self.entries: dict[tuple[int, int], int] | None = None
        if reader.places(out) is None or reader.places(state) is None:
            return
        out = dataclasses.replace(out, computed=True)
        if state in reader.sources([x for s in reader.schedule([out]) for x in s.inputs]):
            return
        seeds = {x: {j: reader.f.one} for j, x in enumerate(state.places.tolist())}
        rows = enumerate(slopes(reader.f, out.places.tolist(), seeds))
        self.entries = {(i, j): x for i, row in rows for j, x in row.items()}

    def values(self, where: Sequence[tuple[int, int]]) -> Array:
        """Those at these rows and columns, if `entries` were found."""
        assert self.entries is not None
        places = np.array([self.entries.get(key, self._reader.f.zero) for key in where])
        aval = jax.ShapeDtypeStruct(places.shape, self._reader.dtype)
        return self._reader.run(self._inputs, [_Value(aval, places, computed=True)])[0]


@dataclasses.dataclass(eq=False)
class _Value:
    """An array, with the `places` of its entries if it is in the graph. Unless it is
    `computed` there, it is an input, a `constant` or the result of a `step`."""

    aval: Any
    places: Any = None
    computed: bool = False
    step: "_Step | None" = None
    constant: Any = None
    stage: int = 0


@dataclasses.dataclass(eq=False)
class _Step:
    """An equation that may have to run as it is."""

    eqn: Any
    inputs: list[_Value]
    outputs: list[_Value]
    stage: int


class _Reader:
    def __init__(self, jaxpr: Any) -> None:
        self.f, self.steps = Builder(), list[_Step]()
        self.dtype: Any = next((v.aval.dtype for v in jaxpr.outvars), None)
        self.inputs = [_Value(v.aval) for v in (*jaxpr.constvars, *jaxpr.invars)]
        self._last_effect = 0
        # Whether it puts an array together from many pieces, as from a pytree's leaves.
        self.joins_many = False
        bare = with_inputs(jaxpr, [*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns)
        self.outputs = self._call(bare, self.inputs)

    def _call(self, closed: Any, inputs: list[_Value]) -> list[_Value]:
        constant = lambda x: _Value(jax.typeof(x), constant=x)
        return interpret(closed, inputs, self._equation, constant)

    def _equation(self, _: int, eqn: Any, inputs: list[_Value]) -> list[_Value]:
        if eqn.primitive.name == "jit":
            return self._call(eqn.params["jaxpr"], inputs)
        avals, stage = [v.aval for v in eqn.outvars], max([0, *(x.stage for x in inputs)])
        computed, places = any(x.computed for x in inputs), None
        if avals and all(map(self._holds, avals)):
            joins = eqn.primitive.name in _JOINS and len(inputs) >= _MIN_OPERATIONS
            self.joins_many |= joins
            if joins and (whole := self._rejoined(eqn, inputs)) is not None:
                return [whole]
            places = self._arithmetic(eqn, inputs)
            if places is None and (computed or (joins and avals[0].size == len(inputs))):
                places = self._assembled(eqn, inputs)
        if places is not None:
            pairs = zip(avals, map(np.asarray, places), strict=True)
            return [_Value(*pair, computed=True, stage=stage) for pair in pairs]
        step = _Step(eqn, inputs, [], max(stage + computed, self._last_effect))
        step.outputs = [_Value(aval, step=step, stage=step.stage) for aval in avals]
        self._last_effect = step.stage if eqn.effects else self._last_effect
        self.steps.append(step)
        return step.outputs

    def _holds(self, aval: Any) -> bool:
        """Whether the graph can hold such an array."""
        dtype, shape = getattr(aval, "dtype", None), getattr(aval, "shape", ())
        if dtype not in (self.dtype, bool) or not jnp.issubdtype(self.dtype, np.floating):
            return False
        sized = all(isinstance(n, int) for n in shape) and 0 < aval.size <= _MAX_ENTRIES
        return sized and aval.sharding.mesh.empty

    def places(self, x: _Value) -> Any:
        """Those of its entries, traced back through whatever only moved them."""
        if x.places is not None or not self._holds(x.aval):
            return x.places
        step = x.step
        if step and (moved := self._moved(step.eqn, step.inputs)) is not None:
            for output, places in zip(step.outputs, moved, strict=True):
                output.places = np.asarray(places)
        elif x.constant is None or x.aval.shape or is_tracer(x.constant):
            entries = [self.f.input((x, i)) for i in range(x.aval.size)]
            x.places = np.reshape(entries, x.aval.shape)
        else:
            x.places = np.asarray(self.f.number(x.constant))
        return x.places

    def _arithmetic(self, eqn: Any, inputs: list[_Value]) -> list | None:
        f, name, out = self.f, eqn.primitive.name, eqn.outvars[0].aval
        single = all(x.aval.size == 1 for x in inputs) and out.size == 1
        if not (single or eqn.primitive is formulas_p) or not inputs:
            return None
        if not all(self._holds(x.aval) for x in inputs):
            return None
        if eqn.primitive is formulas_p:
            return self._inserted(eqn.params["call"], inputs)
        xs = [self.places(x).item() for x in inputs]
        if name == "integer_pow":
            place = _whole_power(f, xs[0], eqn.params["y"])
        elif name == "square":
            place = f("mul", *xs, *xs)
        elif name == "mul" and f.zero in xs:
            # It has no slope, but is NaN unless the other factor is finite.
            place = f("stop_gradient", f("sub", max(xs), max(xs)))
        elif name == "not":
            place = f("eq", *xs, f.zero)
        elif name == "convert_element_type":
            place = f("ne", *xs, f.zero) if out.dtype != self.dtype else xs[0]
        elif name in (*OPERATIONS, *_SAME) and eqn.params.get("accuracy") is None:
            place = f(_SAME.get(name, name), *xs)
        else:
            return None
        return [np.full(out.shape, place)]

    def _inserted(self, call: Call, inputs: list[_Value]) -> list | None:
        if call.batched[0]:
            return None
        entries = [i for x in inputs for i in self.places(x).ravel().tolist()]
        outputs = np.array(self.f.insert(call.graph, entries))[list(call.graph.outputs)]
        parts = np.split(outputs, np.cumsum(list(map(math.prod, call.outputs)))[:-1])
        return list(map(np.reshape, parts, call.outputs))

    def _assembled(self, eqn: Any, inputs: list[_Value]) -> list | None:
        """An array that is made of formulas, and is not just filled with one."""
        if eqn.primitive.name == "broadcast_in_dim" and eqn.outvars[0].aval.size > 1:
            return None
        passing = lambda x: sum(
            self.f.nodes[i][0] == "input" for i in self.places(x).flat
        )
        others = [x for x in inputs if not x.computed and self._holds(x.aval)]
        moved = self._moved(eqn, inputs)
        return (
            moved if moved and max([0, *map(passing, others)]) <= _MAX_PASSING else None
        )

    def _rejoined(self, eqn: Any, pieces: list[_Value]) -> _Value | None:
        """The array that was cut into `pieces`, if `eqn` only puts it back together."""
        if (moved := self._moved(eqn, pieces)) is None:
            return None
        name, *key = self.f.nodes[moved[0].flat[0]]
        whole = key[0][0] if name == "input" else None
        if whole is None or whole.aval.dtype != eqn.outvars[0].aval.dtype:
            return None
        return whole if np.array_equal(whole.places, moved[0]) else None

    def _moved(self, eqn: Any, inputs: list[_Value]) -> list | None:
        name = eqn.primitive.name
        permutes = name == "reshape" and eqn.params["dimensions"] is not None
        if permutes or name not in (*_MOVES, *_INDEXING):
            return None
        data = [x for x in inputs if not jnp.issubdtype(x.aval.dtype, np.integer)]
        if not all(self._holds(x.aval) for x in (*data, *eqn.outvars)):
            return None
        if name in _MOVES:
            return _MOVES[name](eqn.params, *map(self.places, inputs))
        return self._indexed(eqn, inputs, data)

    def _indexed(self, eqn: Any, inputs: list[_Value], data: list[_Value]) -> list | None:
        """An operation with fixed indices, which is run on the entries' places."""
        operands = [self.places(x) if x in data else _known(x) for x in inputs]
        if any(x is None for x in operands):
            return None
        if "fill_value" in eqn.params:
            fill = eqn.params["fill_value"]
            fill = self.f.number(np.nan if fill is None else fill)
            eqn = eqn.replace(params=eqn.params | {"fill_value": fill})
        run = lambda *xs: np.array(as_function(eqn)(list(xs))[0])
        with eval_context():
            if eqn.primitive.name != "scatter-add":
                return [run(*(x.astype(np.int32) for x in operands))]
            total, where, updates = operands
            if updates.size > 1:
                return None
            like = lambda x, value: np.full(x.shape, value, self.dtype)
            hit, total = run(like(total, 0), where, like(updates, 1)) > 0, total.copy()
        total[hit] = [self.f("add", x, updates.item()) for x in total[hit].tolist()]
        return [total]

    def sources(self, values: Sequence[_Value]) -> list[_Value]:
        """The arrays outside the graph from which `values` are made."""
        places = [i for x in values if x.computed for i in x.places.ravel().tolist()]
        nodes = (self.f.nodes[i] for i in (self.f.needed(places) if places else ()))
        read = [node[1][0] for node in nodes if node[0] == "input"]
        return list(dict.fromkeys([*read, *(x for x in values if not x.computed)]))

    def schedule(self, outputs: Sequence[_Value]) -> list[_Step]:
        """The steps that `outputs` or an effect need, stage by stage."""
        live = {step for step in self.steps if step.eqn.effects}
        wanted = [*outputs, *(x for step in live for x in step.inputs)]
        while wanted:
            new = {x.step for x in self.sources(wanted) if x.step is not None} - live
            live, wanted = live | new, [x for step in new for x in step.inputs]
        return sorted((s for s in self.steps if s in live), key=lambda s: s.stage)

    def run(self, inputs: Sequence[Array], outputs: Sequence[_Value]) -> list[Array]:
        arrays: dict[_Value, Any] = dict(zip(self.inputs, inputs, strict=True))
        read = lambda x: arrays.get(x, x.constant)
        steps = self.schedule(outputs)
        for stage in sorted({step.stage for step in steps}):
            due = [step for step in steps if step.stage == stage]
            self._compute([x for step in due for x in step.inputs], arrays)
            for step in due:
                results = as_function(step.eqn)(list(map(read, step.inputs)))
                arrays.update(zip(step.outputs, results, strict=True))
        self._compute(outputs, arrays)
        return list(map(read, outputs))

    def _compute(self, wanted: Sequence[_Value], arrays: dict[_Value, Any]) -> None:
        wanted = [x for x in dict.fromkeys(wanted) if x.computed and x not in arrays]
        if not wanted:
            return
        sources = self.sources(wanted)
        ends = np.cumsum([0, *(x.aval.size for x in sources)]).tolist()
        starts = dict(zip(sources, ends, strict=False))
        places = [i for x in wanted for i in x.places.ravel().tolist()]
        graph = self.f.graph(places, lambda key: starts[key[0]] + key[1])
        given = [jnp.asarray(arrays.get(x, x.constant), self.dtype) for x in sources]
        given = given or [jnp.zeros((), self.dtype)]
        results = evaluate(graph, given, *(x.aval.shape for x in wanted))
        for x, result in zip(wanted, results, strict=True):
            arrays[x] = result if x.aval.dtype == self.dtype else result != 0


def _known(x: _Value) -> Any:
    """The value of an array that depends on no input, or `None`."""
    if x.step is None or x.step.eqn.effects:
        return (
            None if x.constant is None or is_tracer(x.constant) else np.array(x.constant)
        )
    if x.constant is None:
        operands = list(map(_known, x.step.inputs))
        if any(operand is None for operand in operands):
            return None
        with eval_context():
            results = as_function(x.step.eqn)(operands)
        x.constant = np.array(results[x.step.outputs.index(x)])
    return x.constant


def _whole_power(f: Builder, x: int, n: int) -> int:
    if n < 0:
        return f("div", f.one, _whole_power(f, x, -n))
    half = _whole_power(f, x, n // 2) if n > 1 else f.one
    return f("mul", f("mul", half, half), x if n % 2 else f.one)


def _sliced(x: Any, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _broadcast(x: Any, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)
