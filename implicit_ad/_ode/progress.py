"""A progress bar for a solve that may be running under jit."""

import threading
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._core.extras import require
from .._core.unstable import unvmap_max
from .._core.vectors import Flag, Scalar

_lock = threading.Lock()
_bars: list[Any] = []  # The open bar, if any. Solves that overlap share it.


def _show(percent: Any, close: bool) -> None:
    with _lock:
        if not _bars:
            tqdm = require("tqdm.auto", "progress").tqdm
            layout = "{l_bar}{bar}| {elapsed}<{remaining}"
            _bars.append(tqdm(total=100, desc="odeint", bar_format=layout))
        _bars[0].update(max(int(percent) - _bars[0].n, 0))
        if close:
            _bars.pop().close()


def report(shown: Int[Array, ""], fraction: Scalar, running: Flag) -> Int[Array, ""]:
    """Show the progress of the slowest running member, if it has passed `shown`."""
    percent = jnp.where(running, jnp.floor(100 * fraction), 100).astype(jnp.int32)
    percent = -unvmap_max(-percent)
    update = lambda: jax.debug.callback(lambda p: _show(p, False), percent)
    jax.lax.cond((percent > shown) & (percent < 100), update, lambda: None)
    return jnp.maximum(percent, shown)


def close(succeeded: Flag) -> None:
    percent = -unvmap_max(jnp.where(succeeded, -100, 0))
    jax.debug.callback(lambda p: _show(p, True), percent)
