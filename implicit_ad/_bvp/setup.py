"""From the user's functions and pytrees to flat vectors, and back to a `Solution`."""

import math
import types
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._analysis.formulas.reading import with_formulas
from .._compile.context import quiet, step_limit
from .._compile.tracing import Traced, trace
from .._core.failure import OnFailure
from .._core.layout import Layout, as_arrays, promote
from .._core.mistakes import calling
from .._core.modes import with_every_mode
from .._core.results import Code, Result
from .._core.solution import Label, Solution
from .._core.tolerance import Tolerance
from .._core.vectors import Scalar, Vector
from .._ode.setup import as_numbers, flat_like_state, weak_time
from .accuracy import DEFAULTS
from .continuation import Outcome
from .gauss import STAGES

# The default `max_nodes`, unless the factors would then take more than these bytes.
_NODES, _BYTES = 8192, 2**28
# Two intervals, for a local estimate, and their halves.
_FEWEST_NODES = 5


def promoted(field: Callable, t: Scalar, y: PyTree, args: PyTree, name: str) -> PyTree:
    """The state `y`, in the precision of the field."""
    with quiet(True), calling(field, "field", "t", "y", "args"):
        slope = lambda y: as_numbers(field(weak_time(t), y, args))
        return promote(as_arrays(y, name), slope, to_complex=True)


def traced(fn: Callable, params: PyTree, *inputs: Array) -> Traced:
    # An inner solve that fails at a trial step must only reject that step.
    with quiet(True):
        return with_formulas(with_every_mode(trace(fn, params, *inputs).pinned()))


def trace_field(
    field: Callable, args: PyTree, layout: Layout, t: Scalar, like: str
) -> Traced:
    def flat(params: tuple, t: Scalar, y: Vector) -> Vector:
        slope = params[0](weak_time(t), layout.unflatten(y), params[1])
        return flat_like_state(slope, layout, "field", like)

    return traced(flat, (field, args), t, jnp.zeros(layout.size, layout.dtype))


def tolerance_of(rtol: Any, atol: Any, layout: Layout) -> Tolerance:
    return Tolerance.of(types.SimpleNamespace(rtol=rtol, atol=atol), layout, DEFAULTS)


def checked_max_nodes(max_nodes: Any, layout: Layout) -> int:
    if max_nodes is None:
        each = (STAGES * layout.size) ** 2 * layout.dtype.itemsize
        max_nodes = min(_NODES, max(_BYTES // each, math.isqrt(_NODES)))
    if not (hasattr(max_nodes, "__index__") and _FEWEST_NODES <= max_nodes < 2**24):
        raise ValueError(
            f"`max_nodes` must be an integer from {_FEWEST_NODES} to 2**24, not "
            f"{max_nodes!r}."
        )
    return step_limit(int(max_nodes))


def to_solution(
    value: PyTree, outcome: Outcome, curve: Callable, **more: Any
) -> Solution:
    stats = {
        "steps": outcome.work.steps,
        "evaluations": outcome.work.evaluations,
        "factorisations": outcome.work.steps,
        "nodes": outcome.spline.count + 1,
        "linear_solver": Label("structured"),
    }
    ok = outcome.code == Code.success
    return Solution(value, ok, Result(outcome.code), stats, _dense=curve, **more)


def report(on_failure: OnFailure, sol: Solution) -> Solution:
    """Act on a failure. This is outside jit, so that an eager call raises plainly."""
    # The end of the span stands for the curve, since `evaluate` always reads it.
    curve = lambda sol: getattr(sol._dense, "curve", sol._dense)
    parts = lambda sol: (sol.value, sol.ok, sol.period, curve(sol).model.end)
    checked = on_failure.report(sol.result.code, parts(sol))
    return eqx.tree_at(parts, sol, checked, is_leaf=lambda x: x is None)
