"""Tables, plots, and progress bars for solves that may be running under jit."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._compile.unstable import unvmap_any, unvmap_max
from .mistakes import require
from .vectors import Count, Flag, Scalar

_PERCENT = "{l_bar}{bar}| {elapsed}<{remaining}"
_STEPS = "{desc}: {bar}| {n}/{total} steps, {elapsed}{postfix}"
_lock = threading.Lock()
_bars: dict[str, Any] = {}  # Solves of one kind that overlap share a bar.


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Left-aligned columns. The last cell of a short row may run on."""
    lines = [header, *rows]
    full = [line for line in lines if len(line) == len(header)]
    widths = [max(map(len, column)) for column in zip(*full, strict=True)]
    widths[0] = max(len(line[0]) for line in lines)
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def subplots(columns: int, *size: float, **options: Any) -> tuple[Any, Any]:
    pyplot = require("matplotlib.pyplot", "plot")
    return pyplot.subplots(1, columns, figsize=size, layout="constrained", **options)


def _show(name: str, total: int, last: bool, count: Any, residual: Any = None) -> None:
    with _lock:
        if name not in _bars:
            tqdm = require("tqdm.auto", "progress").tqdm
            layout = _PERCENT if residual is None else _STEPS
            _bars[name] = tqdm(total=total, desc=name, bar_format=layout)
        if residual is not None:
            _bars[name].set_postfix_str(f"residual {float(residual):.2e}", refresh=False)
        _bars[name].update(max(int(count) - _bars[name].n, 0))
        if last:
            _bars.pop(name).close()


def _show_if(due: Flag, bar: tuple[str, int, bool], *numbers: Any) -> None:
    show = functools.partial(_show, *bar)
    jax.lax.cond(due, lambda: jax.debug.callback(show, *numbers), lambda: None)


def report_fraction(name: str, shown: Count, fraction: Scalar, running: Flag) -> Count:
    """Show the progress of the slowest running member, if it has passed `shown`."""
    percent = jnp.where(running, jnp.floor(100 * fraction), 100).astype(jnp.int32)
    percent = -unvmap_max(-percent)
    _show_if((percent > shown) & (percent < 100), (name, 100, False), percent)
    return jnp.maximum(percent, shown)


def report_end(name: str, succeeded: Flag) -> None:
    """End a bar of `report_fraction`."""
    percent = -unvmap_max(jnp.where(succeeded, -100, 0))
    jax.debug.callback(functools.partial(_show, name, 100, True), percent)


def report_steps(bar: tuple, steps: Count, norm: Scalar, due: Any) -> None:
    """If any member is `due`, show the most steps and the largest residual. The `bar` is
    a name, the most steps that there may be, and whether this is its end."""
    largest = unvmap_max(jnp.where(due, norm, 0))
    _show_if(unvmap_any(due), bar, unvmap_max(steps), largest)
