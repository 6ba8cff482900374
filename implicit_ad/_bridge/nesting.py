"""Running a JAX program from inside another's host callback, without deadlock.

A callback blocks a thread of the CPU client's pool. If the program that it starts needs
that pool too, a few such callbacks leave no thread to run it. So each depth of nesting
has a client, and so a pool, of its own, made when it is first needed.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._compile.unstable import make_cpu_client


class _Running(threading.local):
    # The client whose callback this thread is in, if any.
    client: Any = None


running = _Running()
_below: dict[Any, Any] = {}
_lock = threading.Lock()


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
