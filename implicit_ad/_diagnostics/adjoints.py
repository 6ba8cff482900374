"""Comparing adjoints on a user's own loss."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from .._compile.errors import guarded
from .._compile.trees import floats, with_floats
from .._core.display import subplots, table
from .points import as_point

_MAX_REPEATS, _MAX_SECONDS = 20, 1.0


@dataclasses.dataclass(frozen=True)
class AdjointRow:
    """One adjoint's measurements. If it failed they are NaN, and `reason` says why.

    Attributes:
        name: The adjoint.
        error: Of the gradient, in the 2-norm, relative to the reference.
        time: Seconds for the value and the gradient, compiled: a median.
        compile_time: Seconds to trace and compile them.
        memory: Bytes of working memory, as the compiler plans it.
        reason: Why it failed, or `None`.
    """

    name: str
    error: float = np.nan
    time: float = np.nan
    compile_time: float = np.nan
    memory: float = np.nan
    reason: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class AdjointComparison:
    """What `compare_adjoints` found: `rows`, one for each. It prints as a table."""

    rows: tuple[AdjointRow, ...]
    reference: str

    def __repr__(self) -> str:
        header = "Adjoint", "gradient error", "time, ms", "compile time, s", "memory, MB"
        body = table(header, [_cells(row) for row in self.rows])
        return f"{body}\nErrors are relative to {self.reference}."

    def plot(self) -> Any:
        """A Matplotlib figure with a panel for each measure (the `plot` extra)."""
        panels = {
            "gradient error": [row.error for row in self.rows],
            "time, ms": [1e3 * row.time for row in self.rows],
            "compile time, s": [row.compile_time for row in self.rows],
            "memory, MB": [row.memory / 1e6 for row in self.rows],
        }
        figure, axes = subplots(4, 12, 1 + 0.45 * len(self.rows), sharey=True)
        for panel, (title, values) in zip(axes, panels.items(), strict=True):
            panel.bar_label(panel.barh(range(len(values)), values), fmt=" %.2g")
            panel.set_title(title)
            panel.margins(x=0.35)
            positive = [value for value in values if value > 0]
            if title == "gradient error" and positive:
                panel.set(xscale="log", xlim=(min(positive) / 30, max(positive) * 30))
        names = [row.name + ("\n(failed)" if row.reason else "") for row in self.rows]
        axes[0].set_yticks(range(len(names)), names)
        axes[0].set_ylim(len(names) - 0.5, -0.5)
        return figure


def _cells(row: AdjointRow) -> tuple[str, ...]:
    if row.reason is not None:
        return row.name, f"failed: {row.reason}"
    costs = 1e3 * row.time, row.compile_time, row.memory / 1e6
    return row.name, f"{row.error:.1e}", *(f"{cost:.3g}" for cost in costs)


def compare_adjoints(
    loss: Callable[[PyTree, Any], Any],
    x: PyTree,
    adjoints: Sequence[Any] | Mapping[str, Any],
    *,
    reference: PyTree = None,
) -> AdjointComparison:
    """Measure the gradient's error, time, compile time and memory for each adjoint.

    Args:
        loss: `loss(x, adjoint)`, a real scalar that passes `adjoint` to a solve.
        x: What to differentiate in: any pytree, such as a module.
        adjoints: The adjoints, or a dict that names them. One that fails gives a row
            with its reason.
        reference: The true gradient, like `x`. `None` takes that of `loss(x, None)`,
            the default adjoint. To see its error too, pass a closed form or the
            gradient at tighter tolerances.

    Returns:
        A result with `.rows` and `.plot()`, which prints as a table.

    Example:
        ```python
        def loss(k, adjoint):
            decay = lambda t, y, k: -k * y
            return iad.odeint(decay, 1.0, [0, 1], k, adjoint=adjoint).value[-1]

        print(iad.compare_adjoints(loss, 2.0, [iad.BacksolveAdjoint()]))
        ```
    """
    if isinstance(adjoints, Mapping):
        named = list(adjoints.items())
    else:
        named = [(_name(adjoint), adjoint) for adjoint in adjoints]
    x = as_point(x)
    measured = [_measure(name, loss, x, adjoint) for name, adjoint in named]
    if reference is None:
        default = _measure("the default adjoint", loss, x, None)
        row, truth = next((m for m in [default, *measured] if not m[0].reason), default)
        source = row.name
    else:
        source, truth = "the given reference", _flat(as_point(reference, "reference"))
    size = np.linalg.norm(truth) or 1.0
    rows = [
        row
        if row.reason
        else dataclasses.replace(row, error=float(np.linalg.norm(g - truth) / size))
        for row, g in measured
    ]
    return AdjointComparison(tuple(rows), source)


def _measure(
    name: str, loss: Callable, x: PyTree, adjoint: Any
) -> tuple[AdjointRow, np.ndarray]:
    point = floats(x)
    fn = jax.jit(jax.value_and_grad(lambda point: loss(with_floats(x, point), adjoint)))
    try:
        start = time.perf_counter()
        compiled = fn.lower(point).compile()
        compile_time = time.perf_counter() - start
        run = lambda: jax.block_until_ready(compiled(point))
        gradient = _flat(guarded(run)[1])
    except Exception as error:  # Whatever it is, it is this adjoint's row.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return AdjointRow(name, reason=reason), np.empty(0)
    if not np.isfinite(gradient).all():
        reason = "The gradient is not finite. With `throw=True` the solve says why."
        return AdjointRow(name, reason=reason), gradient
    times: list[float] = []
    while len(times) < _MAX_REPEATS and sum(times) < _MAX_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    memory = getattr(compiled.memory_analysis(), "temp_size_in_bytes", np.nan)
    return AdjointRow(
        name, np.nan, statistics.median(times), compile_time, memory
    ), gradient


def _name(adjoint: Any) -> str:
    if adjoint is None:
        return "default"
    return eqx.tree_pformat(adjoint, width=10**6).removesuffix("()")


def _flat(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in floats(tree)])
