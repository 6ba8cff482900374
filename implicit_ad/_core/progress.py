"""Progress bars for solves that may be running under jit."""

import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._compile.unstable import unvmap_any, unvmap_max
from .extras import require
from .vectors import Flag, Scalar

_lock = threading.Lock()
_bars: dict[str, Any] = {}  # Solves of one kind that overlap share a bar.


def _show(name: str, total: int, layout: str, count: Any, residual: Any = None) -> None:
    with _lock:
        if name not in _bars:
            tqdm = require("tqdm.auto", "progress").tqdm
            _bars[name] = tqdm(total=total, desc=name, bar_format=layout)
        if residual is not None:
            _bars[name].set_postfix_str(f"residual {float(residual):.2e}", refresh=False)
        _bars[name].update(max(int(count) - _bars[name].n, 0))


def _show_percent(name: str, percent: Any) -> None:
    _show(name, 100, "{l_bar}{bar}| {elapsed}<{remaining}", percent)


def _close(name: str) -> None:
    with _lock:
        _bars.pop(name).close()


def report_fraction(
    name: str, shown: Int[Array, ""], fraction: Scalar, running: Flag
) -> Int[Array, ""]:
    """Show the progress of the slowest running member, if it has passed `shown`."""
    percent = jnp.where(running, jnp.floor(100 * fraction), 100).astype(jnp.int32)
    percent = -unvmap_max(-percent)
    update = lambda: jax.debug.callback(functools.partial(_show_percent, name), percent)
    jax.lax.cond((percent > shown) & (percent < 100), update, lambda: None)
    return jnp.maximum(percent, shown)


def close(name: str, succeeded: Flag) -> None:
    """End a bar of `report_fraction`."""
    percent = -unvmap_max(jnp.where(succeeded, -100, 0))
    jax.debug.callback(lambda p: (_show_percent(name, p), _close(name))[1], percent)


def report_steps(
    name: str, total: int, steps: Array, residual: Scalar, due: Flag, last: bool = False
) -> None:
    """If any member is `due`, show the most steps and the largest residual of those."""

    def show(steps: Any, residual: Any) -> None:
        _show(
            name,
            total,
            "{desc}: {bar}| {n}/{total} steps, {elapsed}{postfix}",
            steps,
            residual,
        )
        if last:
            _close(name)

    shown = unvmap_max(steps), unvmap_max(jnp.where(due, residual, 0))
    jax.lax.cond(unvmap_any(due), lambda: jax.debug.callback(show, *shown), lambda: None)
