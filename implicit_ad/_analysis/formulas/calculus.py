"""Derivatives of graphs, with JAX's conventions at kinks."""

import functools
from collections.abc import Callable, Sequence

from .errors import Errors
from .graph import OPERATIONS, Builder, Graph

# For each node, the derivative's place under the name of each direction that moves it.
Slopes = dict[int, dict[int, int]]


def _power(f: Builder, out: int, a: int, b: int) -> tuple[int, int]:
    lower = f("pow", a, f("sub", b, f.one))
    base = f("select_n", f("eq", a, f.zero), a, f.one)
    return f("mul", b, lower), f("mul", f("log", base), out)


def _extreme(f: Builder, out: int, a: int, b: int) -> tuple[int, int]:
    """Each side has half of a tie."""
    share = lambda x, y: f("div", f("eq", x, out), f("add", f.one, f("eq", y, out)))
    return share(a, b), share(b, a)


_EXACT = "abs", "max", "min", "neg"
_over = lambda f, a: f("div", f.one, a)
_PARTIALS: dict[str, Callable[..., Sequence[int]]] = {
    "add": lambda f, out, a, b: (f.one, f.one),
    "sub": lambda f, out, a, b: (f.one, f("neg", f.one)),
    "neg": lambda f, out, a: [f("neg", f.one)],
    "mul": lambda f, out, a, b: (b, a),
    "div": lambda f, out, a, b: (f.one, f("neg", out)),
    "exp": lambda f, out, a: [out],
    "expm1": lambda f, out, a: [f("add", out, f.one)],
    "log": lambda f, out, a: [_over(f, a)],
    "log1p": lambda f, out, a: [_over(f, f("add", a, f.one))],
    "sqrt": lambda f, out, a: [f("div", f.number(0.5), out)],
    "sin": lambda f, out, a: [f("cos", a)],
    "cos": lambda f, out, a: [f("neg", f("sin", a))],
    "tanh": lambda f, out, a: [f("mul", f("add", f.one, out), f("sub", f.one, out))],
    "logistic": lambda f, out, a: [f("mul", out, f("sub", f.one, out))],
    "abs": lambda f, out, a: [f("select_n", f("ge", a, f.zero), f("neg", f.one), f.one)],
    "pow": _power,
    "max": _extreme,
    "min": _extreme,
}


def _common_factor(f: Builder, name: str, operands: Sequence[int]) -> int:
    """What `_PARTIALS` leaves out. The slope of `a / b` is `(da - (a / b) db) / b`, which
    stays in range where `a / b**2` would not."""
    return _over(f, operands[1]) if name == "div" else f.one


def _add_term(f: Builder, total: int, factor: int, x: int) -> int:
    """`total + factor * x`, where a minus sign costs no operation."""
    sign = "add"
    for _ in range(2):
        if f.nodes[factor][0] == "neg" or factor == f.number(-1):
            sign, factor = "sub" if sign == "add" else "add", f("neg", factor)
        factor, x = x, factor
    term = f("mul", factor, x)
    return f("neg", term) if sign == "sub" and total == f.zero else f(sign, total, term)


def slopes(
    f: Builder,
    outputs: Sequence[int],
    seeds: Slopes,
    error: Callable[[int], int] | None = None,
) -> list[dict[int, int]]:
    """Forward mode in many directions at once, each kept only where it is not zero.

    Each node that moves and rounds adds its own `error(place)`, if that is given.
    """
    found = dict(seeds)
    for place in f.needed(outputs):
        name, *operands = f.nodes[place]
        if name not in OPERATIONS or not any(found.get(x) for x in operands):
            continue
        found[place] = new = dict[int, int]()
        if name == "select_n":
            a, b = (found.get(x, {}) for x in operands[1:])
            for key in a | b:
                new[key] = f(name, operands[0], a.get(key, f.zero), b.get(key, f.zero))
        elif name in _PARTIALS:
            factors = _PARTIALS[name](f, place, *operands)
            for x, factor in zip(operands, factors, strict=True):
                for key, slope in found.get(x, {}).items():
                    new[key] = _add_term(f, new.get(key, f.zero), factor, slope)
            common = _common_factor(f, name, operands)
            new.update({key: f("mul", common, slope) for key, slope in new.items()})
            if error is not None and name not in _EXACT:
                new.update({key: f("add", x, error(place)) for key, x in new.items()})
    return [found.get(place, {}) for place in outputs]


@functools.lru_cache(maxsize=256)
def tangent(
    graph: Graph, count: int, moving: tuple[int, ...], errors: Errors | None = None
) -> Graph:
    """Its inputs are the `count` of `graph`, and then the tangents of those `moving`."""
    f = Builder()
    inputs = [f.input(i) for i in range(count + len(moving))]
    places = f.insert(graph, inputs)
    seeds = {inputs[i]: {0: dot} for i, dot in zip(moving, inputs[count:], strict=True)}
    error = errors.of_nodes(f, inputs[:count]) if errors else None
    found = slopes(f, [places[i] for i in graph.outputs], seeds, error)
    return f.graph([slope.get(0, f.zero) for slope in found])


@functools.lru_cache(maxsize=256)
def transposed(
    graph: Graph, count: int, linear: tuple[int, ...], given: tuple[int, ...]
) -> Graph:
    """The cotangents of the `linear` inputs. Its own inputs are the rest of the `count`,
    and then the cotangents of the `given` outputs."""
    f = Builder()
    order = [*sorted({*range(count)} - {*linear}), *(-1 - i for i in given), *linear]
    inputs = {key: f.input(i) for i, key in enumerate(order)}
    places = f.insert(graph, [inputs[i] for i in range(count)])
    needed, varying = f.needed(places), {inputs[i] for i in linear}
    for place in needed:
        name, *operands = f.nodes[place]
        if name in OPERATIONS and not varying.isdisjoint(operands):
            varying.add(place)
    bars: dict[int, int] = {}

    def add(place: int, factor: int, bar: int) -> None:
        bars[place] = _add_term(f, bars.get(place, f.zero), factor, bar)

    for i in given:
        add(places[graph.outputs[i]], f.one, inputs[-1 - i])
    for place in reversed(needed):
        name, *operands = f.nodes[place]
        if place not in varying or place not in bars or name == "input":
            continue
        if name == "select_n":
            add(operands[1], f.one, f(name, operands[0], bars[place], f.zero))
            add(operands[2], f.one, f(name, operands[0], f.zero, bars[place]))
            continue
        bar = f("mul", _common_factor(f, name, operands), bars[place])
        for x, factor in zip(operands, _PARTIALS[name](f, place, *operands), strict=True):
            if x in varying:
                add(x, factor, bar)
    return f.graph([bars.get(inputs[i], f.zero) for i in linear])
