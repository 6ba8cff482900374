"""Running a JAX program without deadlock: inside another's host callback, or a fork.

A callback blocks a thread of the CPU client's pool. If the program that it starts needs
that pool too, a few such callbacks leave no thread to run it. So each depth of nesting
has a client, and so a pool, of its own, made when it is first needed.
"""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._compile.unstable import backends_are_initialized, make_cpu_client


class _Running(threading.local):
    # The client whose callback this thread is in, if any.
    client: Any = None


running = _Running()
_below: dict[Any, Any] = {}
_lock = threading.Lock()


class _Process:
    # Whether it was forked from one in which JAX had started its threads.
    forked = False
    # Whether it has run one of our programs: all that we know, if JAX cannot say more.
    started = False


def _after_fork() -> None:
    known = bool(backends_are_initialized)
    _Process.forked = backends_are_initialized() if known else _Process.started


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_after_fork)


def refuse_after_fork() -> None:
    """A fork copies JAX's thread pools without their threads, so a call would hang."""
    if _Process.forked:
        raise RuntimeError(
            "JAX cannot run in a process that was forked after JAX had started. Start "
            'the workers with "spawn", as in DataLoader(..., '
            'multiprocessing_context="spawn"), or make this call in the main process.'
        )
    _Process.started = True


def in_callback() -> bool:
    """Whether this thread is in a callback. It should then give programs NumPy arrays."""
    return running.client is not None


def run_nested(fn: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """Call a jitted function on the CPU client one level below this callback's."""
    with _lock:
        if running.client not in _below:
            _below[running.client] = make_cpu_client(asynchronous=False)
        device = _below[running.client].local_devices()[0]
    here = [x if getattr(x, "device", None) is device else np.asarray(x) for x in arrays]
    with jax.default_device(device):
        return fn(*here)
