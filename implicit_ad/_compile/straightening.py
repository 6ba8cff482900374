"""Taking the branches and short loops out of a batch of small solves, for a GPU.

There the host launches each fused operation, and waits for the device at every branch and
every test of a loop. Nothing is fused across those. A step of a few unknowns costs far
less than that, so it is better to compute both branches, and every trip that a short loop
might make. The results are the same.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, PyTree

from .. import _native as native
from .jaxprs import calling, with_code
from .trees import select
from .unstable import Jaxpr, eval_jaxpr, primitive

# A card computes about so many entries in the time that it takes to launch the hundred or
# so operations which copy a step's arrays into a branch and out of it.
_MAX_ENTRIES = 2**31
# A choice between larger arrays, such as logs, would pass over memory.
_MAX_CHOSEN = 256
# XLA compiles so many equations in a few seconds.
_MAX_EQUATIONS = 4000
# More trips that may not be needed would take longer to launch than a wait does.
_MAX_TRIPS = 2
# These wait, call a library or the host, or hold code of their own.
_OPAQUE = """while cond dot_general conv_general_dilated fft sort lu cholesky qr svd
    eig eigh triangular_solve tridiagonal_solve pure_callback ffi_call"""
_OURS = "implicit_ad_"
_PLAIN = "at_most", "call", "formulas", "only_rows"


def short_loop(trips: int, more: Callable, body: Callable, start: PyTree) -> PyTree:
    """A `while_loop` that is known to make at most so many `trips`."""
    marked = lambda state: _at_most_p.bind(more(state), trips=trips)
    return jax.lax.while_loop(marked if trips <= _MAX_TRIPS else more, body, start)


_same = lambda flag, trips: flag
_batch = lambda flags, axes, trips: (_at_most_p.bind(*flags, trips=trips), axes[0])
_at_most_p: Any = primitive("at_most", _same, _same, None, None, _batch, many=False)


@native.reader(_at_most_p.name)
def _read(graph: native.Graph, _: Any, flag: int) -> int:
    return flag


class _Size(NamedTuple):
    """That of straight code: its equations, and the entries that one member computes."""

    equations: float
    entries: float


def straightened(jaxpr: Jaxpr, members: int) -> Jaxpr:
    """`jaxpr`, with each branch and short loop in line that is cheap for so many."""

    def cheap(code: Any, times: int = 1) -> bool:
        size = _size(code)
        short = times * size.equations <= _MAX_EQUATIONS
        return short and times * members * size.entries <= _MAX_ENTRIES

    def rule(eqn: Any) -> Any:
        eqn = with_code(eqn, functools.partial(straightened, members=members))
        name, params = eqn.primitive.name, eqn.params
        if any(v.aval.size > _MAX_CHOSEN for v in eqn.outvars):
            return eqn
        if name == "scan" and params["length"] and cheap([eqn]):
            return eqn.replace(params=params | {"unroll": params["length"]})
        at_run_time = name == "cond" and params.get("branches_platforms") is None
        if at_run_time and cheap([part for x in params["branches"] for part in x.eqns]):
            return calling(eqn, functools.partial(_every_branch, eqn))
        trips = _most_trips(eqn) if name == "while" else None
        if trips and cheap(params["body_jaxpr"].eqns, trips):
            return calling(eqn, functools.partial(_every_trip, eqn, trips))
        return eqn

    return jaxpr.replace(eqns=list(map(rule, jaxpr.eqns)))


def _size(eqns: list) -> _Size:
    count = entries = 0.0
    for eqn in eqns:
        name = eqn.primitive.name
        foreign = name.startswith(_OURS) and name.removeprefix(_OURS) not in _PLAIN
        if name in _OPAQUE.split() or foreign or eqn.effects:
            return _Size(math.inf, math.inf)
        inner = [_size(x.eqns) for x in eqn.params.values() if hasattr(x, "eqns")]
        own = _Size(1, sum(v.aval.size for v in (*eqn.invars, *eqn.outvars)))
        if name == "custom_linear_solve":
            inner = [_size(eqn.params["jaxprs"].solve.eqns)]
        if name == "implicit_ad_formulas":
            inner = [_Size(*[eqn.params["call"].graph.size] * 2)]
        times = eqn.params["length"] if name == "scan" else 1
        count += times * sum(x.equations for x in inner or [own])
        entries += times * sum(x.entries for x in inner or [own])
    return _Size(count, entries)


def _most_trips(eqn: Any) -> int | None:
    last = eqn.params["cond_jaxpr"].eqns[-1:]
    return next((x.params["trips"] for x in last if x.primitive is _at_most_p), None)


def _run(closed: Any, *inputs: Array) -> list[Array]:
    return eval_jaxpr(closed.jaxpr, closed.consts, *inputs)


def _every_branch(eqn: Any, inputs: list) -> list:
    index, *operands = inputs
    outputs, *others = (_run(branch, *operands) for branch in eqn.params["branches"])
    for k, other in enumerate(others, 1):
        outputs = select(index >= k, other, outputs)
    return outputs


def _every_trip(eqn: Any, trips: int, inputs: list) -> list:
    first = eqn.params["cond_nconsts"]
    last = first + eqn.params["body_nconsts"]
    tested, shared, state = inputs[:first], inputs[first:last], inputs[last:]
    for _ in range(trips):
        (more,) = _run(eqn.params["cond_jaxpr"], *tested, *state)
        state = select(more, _run(eqn.params["body_jaxpr"], *shared, *state), state)
    return state
