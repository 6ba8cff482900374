"""From a jaxpr to a block, or to `Unsupported` if it is better left to XLA."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .program import KINDS, Block, Graph, Op, Type, Unsupported
from .unstable import Literal, ShapedArray, definition_in_jax

# XLA's threads and libraries are quicker for an operation that makes more entries.
MAX_ENTRIES = 2**16
# A shorter function is written into its caller, where constants and zeros simplify it.
_INLINED = 150

# By a primitive's name: from the graph, the equation and its values, to its results.
READERS: dict[str, Callable[..., Any]] = {}
# The same, for an equation with complex numbers.
COMPLEX_READERS: dict[str, Callable[..., Any]] = {}
# By a primitive's name: what it means, as a function of its arrays and parameters.
DEFINITIONS: dict[str, Callable] = {}

_read = weakref.WeakKeyDictionary[Any, Block | str]()
_defined = contextvars.ContextVar[dict | None]("defined", default=None)


def reader(*names: str, blind: bool = False) -> Callable[[Callable], Callable]:
    """One that is `blind` never looks at an entry, and so serves complex numbers too."""

    def register(fn: Callable) -> Callable:
        READERS.update(dict.fromkeys(names, fn))
        COMPLEX_READERS.update(dict.fromkeys(names if blind else (), fn))
        return fn

    return register


def type_of(aval: Any) -> Type:
    """A complex array has a last axis for its two parts, as it has in memory."""
    if not isinstance(aval, ShapedArray) or not all(type(n) is int for n in aval.shape):
        raise Unsupported(f"an array of type {aval}")
    dtype = np.dtype(bool) if aval.dtype == jax.dtypes.float0 else aval.dtype
    if (kind := KINDS.get(dtype)) is not None:
        return Type(aval.shape, kind)
    if getattr(dtype, "kind", None) == "c":
        return Type((*aval.shape, 2), f"f{4 * dtype.itemsize}")
    raise Unsupported(f"an array of type {aval}")


def read(code: Any) -> Block:
    """The block of a jaxpr, which may be closed."""
    if code not in _read:
        try:
            _read[code] = _block(code)
        except Unsupported as error:
            _read[code] = str(error)
    if isinstance(found := _read[code], str):
        raise Unsupported(found)
    return found


def _block(code: Any) -> Block:
    jaxpr, consts = getattr(code, "jaxpr", code), getattr(code, "consts", ())
    graph = Graph(type_of(v.aval) for v in jaxpr.invars)
    values: dict[Any, int] = dict(zip(jaxpr.invars, graph.inputs, strict=True))
    for v, x in zip(jaxpr.constvars, consts, strict=True):
        values[v] = constant(graph, x, v.aval)
    value = lambda v: constant(graph, v.val, v.aval) if type(v) is Literal else values[v]
    for eqn in _needed(jaxpr):
        results = read_equation(graph, eqn, list(map(value, eqn.invars)))
        values.update(zip(eqn.outvars, results, strict=True))
    return graph.block(list(map(value, jaxpr.outvars)))


def _needed(jaxpr: Any) -> list:
    """Defining an equation that nothing reads may take as long as a solve's trace."""
    live, eqns = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects:
            raise Unsupported(f"the effect of {eqn.primitive.name}")
        if not live.isdisjoint(map(id, eqn.outvars)):
            live.update(map(id, eqn.invars))
            eqns.append(eqn)
    return eqns[::-1]


def constant(graph: Graph, x: Any, aval: Any) -> int:
    like = type_of(aval)
    if isinstance(x, jax.core.Tracer) or like.size > 16 * MAX_ENTRIES:
        raise Unsupported("a large constant")
    array = (
        np.zeros(aval.shape)
        if aval.dtype == jax.dtypes.float0
        else np.asarray(x, aval.dtype)
    )
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if array.size > 1 and array.tobytes() == array.flat[:1].tobytes() * array.size:
        return spread(graph, graph.const(array.flat[0], like.kind), like.shape, ())
    return graph.const(array, like.kind)


def read_equation(graph: Graph, eqn: Any, xs: list[int]) -> list[int]:
    name, avals = eqn.primitive.name, [v.aval for v in (*eqn.invars, *eqn.outvars)]
    read_it = READERS.get(name)
    if any(getattr(getattr(x, "dtype", None), "kind", None) == "c" for x in avals):
        if name in READERS and name not in COMPLEX_READERS:
            raise Unsupported(f"the operation {name} on complex numbers")
        read_it = COMPLEX_READERS.get(name)
    if read_it is not None:
        results = read_it(graph, eqn, *xs)
        return [results] if type(results) is int else results
    if (fn := DEFINITIONS.get(name) or definition_in_jax(eqn.primitive)) is None:
        raise Unsupported(f"the operation {name}")
    inputs = tuple(avals[: len(xs)])
    key = eqn.primitive, tuple(eqn.params.items()), inputs
    return called(graph, defined(lambda *xs: fn(*xs, **eqn.params), inputs, key), xs)


@contextlib.contextmanager
def remembering_definitions() -> Iterator[None]:
    """Within this, an equation is defined once, however often it is read."""
    token = _defined.set({} if _defined.get() is None else _defined.get())
    try:
        yield
    finally:
        _defined.reset(token)


def defined(fn: Callable, avals: Sequence, key: Any) -> Block:
    """The block of a function of arrays, which `key` identifies."""
    known = _defined.get()
    try:
        code = known and known.get(key)
        hash(key)
    except TypeError:
        known = code = None
    code = code or jax.make_jaxpr(fn)(*avals)
    if known is not None:
        known[key] = code
    return read(code)


def called(graph: Graph, block: Block, xs: Sequence[int]) -> list[int]:
    if block.weight <= _INLINED + len(block.inputs) + len(block.outputs):
        return graph.inline(block, xs)
    return graph.add(Op("call", tuple(xs), block.results, None, (block,)))


def limited(like: Type) -> Type:
    if like.size > MAX_ENTRIES:
        raise Unsupported(f"an operation on {like.size:,} entries")
    return like


def view(
    graph: Graph, x: int, shape: Sequence[int], axes: Sequence, first: Any = None
) -> int:
    """Each new axis has the one that it runs along and its step, from `first` on."""
    like = graph.types[x]
    first = (0,) * len(like.shape) if first is None else tuple(map(int, first))
    axes = tuple((int(i), int(step)) for i, step in axes)
    if tuple(shape) == like.shape and axes == tuple((i, 1) for i in range(len(shape))):
        return x
    return graph.one("view", [x], Type(tuple(shape), like.kind), (first, axes))


def spread(graph: Graph, x: int, shape: Sequence[int], places: Sequence[int]) -> int:
    """`x` broadcast to `shape`, with its axes in these `places`."""
    axes = [(places.index(i), 1) if i in places else (0, 0) for i in range(len(shape))]
    return view(graph, x, shape, axes)


def transposed(graph: Graph, x: int, order: Sequence[int]) -> int:
    shape = graph.types[x].shape
    return view(graph, x, [shape[i] for i in order], [(i, 1) for i in order])


def reshaped(graph: Graph, x: int, shape: Sequence[int]) -> int:
    like = Type(tuple(shape), graph.types[x].kind)
    return x if like == graph.types[x] else graph.one("reshape", [x], like)


def converted(graph: Graph, x: int, kind: str) -> int:
    shape, own = graph.types[x]
    return (
        x if own == kind else graph.one("convert", [x], limited(Type(shape, kind)), kind)
    )


def applied(graph: Graph, name: str, *xs: int, kind: str = "") -> int:
    """A pointwise operation, whose result is like its last operand unless told."""
    shape = np.broadcast_shapes(*(graph.types[x].shape for x in xs))
    return graph.one(name, xs, limited(Type(shape, kind or graph.types[xs[-1]].kind)))
